"""Page faults. KGSL tells of one only in the kernel's log and, unless root has said otherwise, lets the GPU go on."""

import re
import threading

from baregpu.core.errors import DeviceFault
from baregpu.host.interface import Host

PAGE_FAULT = re.compile(r"GPU PAGE FAULT: addr = ([0-9A-Fa-f]+)")


class PageFaults:
    def __init__(self, host: Host, device_name: str) -> None:
        self.first: DeviceFault | None = None
        """Since the last recovery."""
        self._host, self._device_name = host, device_name
        self._seen = host.kernel_log()
        self._lock = threading.Lock()

    @property
    def address(self) -> int | None:
        return first.address if (first := self.first) else None

    def poll(self) -> bool:
        with self._lock:
            lines = self._host.kernel_log()
            if self.first is None and lines != self._seen:
                found = (PAGE_FAULT.search(line) for line in _beyond(self._seen, lines))
                if (address := next((int(match[1], 16) for match in found if match), None)) is not None:
                    self.first = DeviceFault(f"{self._device_name}: page fault at {address:#x}", address=address)
            self._seen = lines
            return self.first is not None

    def forget(self) -> None:
        with self._lock:
            self.first, self._seen = None, self._host.kernel_log()


def _beyond(earlier: list[str], lines: list[str]) -> list[str]:
    """The new lines of a log that may have lost its oldest ones."""
    kept = next(len(earlier) - n for n in range(len(earlier) + 1) if earlier[n:] == lines[: len(earlier) - n])
    return lines[kept:]
