"""What the open files of the PCI side have in common."""

import errno
import fcntl
import os

from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockFile, MockHost
from baregpu.mockgpu.ioctl import Argument
from baregpu.mockgpu.pci.storage import Memory


class PlainFile(MockFile):
    """It refuses whatever a subclass does not add."""

    def __init__(self, host: MockHost, name: str) -> None:
        super().__init__(host, name)
        self._opener = os.getpid()

    @property
    def opened_here(self) -> bool:
        return self._opener == os.getpid()

    def ioctl(self, request: int, argument: Argument) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            raise Refusal(errno.ENOTTY, "this file has no such ioctl")

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        raise Refusal(errno.ENODEV, "this file cannot be mapped")

    def close(self) -> None:
        # A forked child closes only its copy, and the parent's keeps the file open.
        if self.fd >= 0 and self.opened_here:
            self.release()
        super().close()

    def release(self) -> None:
        """The last descriptor has been closed."""


class FileLock:
    """A real flock on a stored file, so that it holds among the processes that share `state=DIR`."""

    def __init__(self, memory: Memory) -> None:
        self._fd = memory.reopen()

    def take(self, *, shared: bool = False, wait: bool = False) -> bool:
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
