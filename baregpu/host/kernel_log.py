"""Linux's log, as far as it is about this process's work on a GPU."""

import contextlib
import os
import re
import threading
from collections import deque

KMSG = "/dev/kmsg"
RECORD_BYTES = 8192
"""The longest that Linux hands out."""
KEPT_LINES = 64


class KernelLog:
    """From now on. It stays empty for a user who may not read the log."""

    def __init__(self, path: str = KMSG) -> None:
        # KGSL names the process in one way for a page fault (kgsl_iommu.c), and in another for a hang.
        self._ours = re.compile(rf"kgsl.*(pid= {os.getpid()}\b|\[{os.getpid()}\]: )")
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._lock = threading.Lock()
        self._fd: int | None = None
        with contextlib.suppress(OSError):
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._fd, 0, os.SEEK_END)

    @property
    def readable(self) -> bool:
        return self._fd is not None

    def lines(self) -> list[str]:
        with self._lock:
            while record := self._next_record():
                # "priority,number,time,flags;text", and then a line for each property.
                head, _, text = record.decode(errors="replace").partition("\n")[0].partition(";")
                if self._ours.search(text):
                    # The number tells a fault from an earlier one at the same address.
                    self._lines.append(f"[{head.split(',')[1]}] {text}")
            return list(self._lines)

    def _next_record(self) -> bytes:
        while self._fd is not None:
            try:
                return os.read(self._fd, RECORD_BYTES)
            except BrokenPipeError:  # Records were overwritten; the next read gives the oldest that is left.
                continue
            except OSError:
                break
        return b""
