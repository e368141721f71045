"""A mock kernel's view of the calling process's memory. A bad pointer is an errno, never a crash."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal

# PyDLL keeps the GIL: these calls take a microsecond, and winning it back from a busy queue takes far longer.
_libc = ctypes.PyDLL(None)
for _function in (_libc.pread, _libc.pwrite):
    _function.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
    _function.restype = ctypes.c_ssize_t


class Caller(Protocol):
    """The process that makes system calls: this one, or a client of `mock run`."""

    def read(self, address: int, size: int) -> bytes:
        """copy_from_user"""

    def write(self, address: int, data: bytes) -> None:
        """copy_to_user"""

    def pin(self, address: int, size: int, *, writable: bool = True) -> Mapping:
        """get_user_pages: where the mock reaches these pages, until it unmaps the result."""

    def regions(self) -> Iterator["Region"]:
        """What it has mapped, from the lowest address up."""

    def signal_pending(self) -> bool:
        """Whether a call that sleeps must end with EINTR."""

    def allocated(self, address: int, size: int, name: str) -> None:
        """For the sanitizer: the driver has given it this range of GPU addresses."""

    def freed(self, address: int, size: int) -> None: ...

    def close(self) -> None: ...


class UserMemory:
    """This process as the caller. The bytes pass through a file, so that Linux checks the pointer."""

    def __init__(self) -> None:
        self._file = os.memfd_create("mockgpu-user-copy")
        self._lock = threading.RLock()

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        if not self._copy(data, address, size):
            raise Refusal(errno.EFAULT, f"cannot read {size} bytes at {address:#x}")
        return data.raw

    def write(self, address: int, data: bytes) -> None:
        if not self._copy(address, data, len(data)):
            raise Refusal(errno.EFAULT, f"cannot write {len(data)} bytes at {address:#x}")

    def pin(self, address: int, size: int, *, writable: bool = True) -> Mapping:
        check_pinnable(address, size, writable=writable)
        return _Borrowed(CpuAddress(address), size)

    def regions(self) -> Iterator["Region"]:
        return read_regions()

    def signal_pending(self) -> bool:
        return False  # Python runs the handlers inside the wait.

    def allocated(self, address: int, size: int, name: str) -> None:
        """In its own process, baregpu tells of each buffer."""

    def freed(self, address: int, size: int) -> None:
        pass

    def close(self) -> None:
        os.close(self._file)
        self._file = -1

    def _copy(self, destination: object, source: object, size: int) -> bool:
        with self._lock:
            stored: int = _libc.pwrite(self._file, source, size, 0)
            return stored == size and bool(_libc.pread(self._file, destination, size, 0) == size)


class _Borrowed(Mapping):
    def unmap(self) -> None:
        self.size = 0


class Region(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    permissions: bytes
    offset: int
    inode: int
    name: bytes


def read_regions(pid: int | str = "self") -> Iterator[Region]:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _, inode, name = line.split(b" ", 5)
            start, end = span.split(b"-")
            yield Region(int(start, 16), int(end, 16), permissions, int(offset, 16), int(inode), name.strip())


def check_pinnable(address: int, size: int, regions: Iterable[Region] | None = None, *, writable: bool = True) -> None:
    """Refuse a range that hmm_range_fault could not fault in (mm/hmm.c)."""
    end = address + size
    for region in read_regions() if regions is None else regions:
        if region.end <= address:
            continue
        if region.start > address or not region.permissions.startswith(b"r"):
            break
        if writable and not region.permissions.startswith(b"rw"):
            raise Refusal(errno.EPERM, f"the user pages at {address:#x} are read-only (mm/hmm.c)")
        address = region.end
        if address >= end:
            return
    raise Refusal(errno.EFAULT, f"the process has no memory at {address:#x} (amdgpu_ttm_tt_get_user_pages)")


class UnmapNotifier:
    """An MMU notifier for the mappings that the host hands out: listeners hear of a range before it goes."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[int, int], None]] = []

    def watch(self, mapping: Mapping) -> Mapping:
        return _WatchedMapping(mapping, self)

    def announce(self, address: int, size: int) -> None:
        for listener in self.listeners:
            listener(address, size)


class _WatchedMapping(Mapping):
    def __init__(self, mapping: Mapping, notifier: UnmapNotifier) -> None:
        super().__init__(mapping.address, mapping.size)
        self._mapping = mapping
        self._notifier = notifier

    def unmap(self) -> None:
        if self.size:
            self._notifier.announce(self.address, self.size)
            self._mapping.unmap()  # Its own way: a window onto a card's memory must leave that memory alone.
        self.size = 0
