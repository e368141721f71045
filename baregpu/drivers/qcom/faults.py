"""Page faults. KGSL tells of one only in the kernel's log and, unless root has said otherwise, lets the GPU go on."""

import re
import threading

from baregpu.host.interface import Host

PAGE_FAULT = re.compile(r"GPU PAGE FAULT: addr = ([0-9A-Fa-f]+)")


class PageFaults:
    def __init__(self, host: Host) -> None:
        self.address: int | None = None
        """Of the first one since the last recovery."""
        self._host = host
        self._seen = host.kernel_log()
        self._lock = threading.Lock()

    def poll(self) -> bool:
        with self._lock:
            lines = self._host.kernel_log()
            if self.address is None and lines != self._seen:
                found = (PAGE_FAULT.search(line) for line in _beyond(self._seen, lines))
                self.address = next((int(match[1], 16) for match in found if match), None)
            self._seen = lines
            return self.address is not None

    def forget(self) -> None:
        with self._lock:
            self.address, self._seen = None, self._host.kernel_log()


def _beyond(earlier: list[str], lines: list[str]) -> list[str]:
    """The new lines of a log that may have lost its oldest ones."""
    kept = next(len(earlier) - n for n in range(len(earlier) + 1) if earlier[n:] == lines[: len(earlier) - n])
    return lines[kept:]
