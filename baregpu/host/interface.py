"""What a driver may ask of a machine. Failures are `OSError`s with the errno that Linux gives."""

import ctypes
import errno
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from baregpu.core.units import CpuAddress, GpuAddress
from baregpu.host.clock import Clock
from baregpu.host.memory import (
    MAP_PRIVATE_ANONYMOUS,
    PAGE_BYTES,
    PROT_NONE,
    PROT_READ_WRITE,
    Mapping,
    Registers,
    map_anonymous,
    map_pages,
)


class DeviceFile(ABC):
    """An open device node, or a file of sysfs, procfs or tmpfs. Each kind takes only some of these calls."""

    fd: int
    """The descriptor, for ioctls on other files that name this one."""

    @abstractmethod
    def ioctl(self, request: int, argument: ctypes.Structure | ctypes.Union) -> int:
        """One ioctl, which may change `argument`. Other threads run meanwhile. EINTR is the caller's to retry."""

    @abstractmethod
    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        """A shared, writable mapping. `at` lies in a range from `Host.reserve`."""

    def map_registers(self, offset: int, size: int, at: CpuAddress | None = None) -> Registers:
        """As `map`, for doorbells and MMIO."""
        return Registers(self.map(offset, size, at))

    def ioctl_value(self, request: int, value: int = 0) -> int:
        """An ioctl whose argument is a number, and not a pointer."""
        raise _error(errno.ENOTTY)

    def ioctl_open(self, request: int, name: str) -> "DeviceFile":
        """An ioctl that takes a string and returns a new file."""
        raise _error(errno.ENOTTY)

    def read(self, offset: int, size: int) -> bytes:
        """pread(2), which may return less."""
        raise _error(errno.EINVAL)

    def write(self, offset: int, data: bytes) -> int:
        """pwrite(2), which may write less."""
        raise _error(errno.EINVAL)

    def grow(self, size: int) -> None:
        """fallocate(2): give the file `size` bytes, with pages behind them."""
        raise _error(errno.ENODEV)

    def try_lock(self, *, shared: bool = False) -> bool:
        """flock(2), without waiting. The lock lasts until every process has closed this file."""
        raise _error(errno.ENOLCK)

    def wait_readable(self, seconds: float) -> bool:
        """poll(2) for input. Other threads run meanwhile."""
        raise _error(errno.ENOSYS)

    @abstractmethod
    def close(self) -> None: ...


class PinTable(ABC):
    """Slots that each hold a long-term pin: Linux neither moves, swaps nor reuses those pages."""

    MAX_SLOTS = 1 << 14
    MAX_SLOT_BYTES = 1 << 30

    @abstractmethod
    def pin(self, slot: int, address: CpuAddress, size: int) -> None: ...

    @abstractmethod
    def unpin(self, slot: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """The pins go once every process has closed the table."""


class Temporary(NamedTuple):
    """A part of a buffer that holds one value, between two commands of a command buffer (both included)."""

    name: str
    offset: int
    size: int
    first_command: int
    last_command: int


class LaunchNote(NamedTuple):
    """What a dispatch's registers round off or leave out."""

    offsets: range
    """Of its arguments, in the data of its command buffer."""
    kernel: str
    shared_bytes: int
    command: int
    """How many dispatches and copies precede it, as a Temporary counts them."""


class BufferNotes:
    """Each buffer's exact range, name and lifetime, and what the CPU does with it, as hcq reports them.

    A real host ignores them. They may arrive from any thread, and from the garbage collector.
    """

    wanted = False
    """Whether a sanitizer listens. Only then does hcq pad buffers, delay their reuse, and make the costlier notes."""

    def created(self, device: str, address: GpuAddress, size: int, name: str) -> None:
        """A buffer now lives here, perhaps in memory that another one used before."""

    def guarded(self, device: str, address: GpuAddress, room: int, cpu_address: CpuAddress | None) -> None:
        """The buffer just created has `room` bytes to itself, of which it may use only its own."""

    def returned(self, device: str, address: GpuAddress, size: int) -> None:
        """These addresses went back to the driver, and may become anything."""

    def shared(self, device: str, address: GpuAddress, owner: str, owners_address: GpuAddress, size: int) -> None:
        """From now on, `device` sees this memory of another device at `address`."""

    def unshared(self, device: str, address: GpuAddress) -> None:
        """It no longer does."""

    def polled(self, device: str, address: GpuAddress) -> None:
        """A queue of `device` is going to wait for the signal that its owner has at `address`."""

    def launches(self, device: str, address: GpuAddress, launches: Sequence[LaunchNote]) -> None:
        """The data of a command buffer lies at `address`, and holds the arguments of these."""

    def planned(self, device: str, address: GpuAddress, temporaries: Sequence[Temporary]) -> None:
        """The next submission that uses the buffer at `address` divides it like this."""

    def released(self, device: str, address: GpuAddress) -> None:
        """No queued work uses the buffer any more, and none may."""

    def accessed(self, device: str, address: GpuAddress, size: int, *, write: bool) -> None:
        """The CPU is about to read or write this range."""

    def signalled(self, device: str, address: GpuAddress) -> None:
        """The CPU is about to set this signal."""

    def awaited(self, device: str, address: GpuAddress) -> None:
        """The CPU has read this signal, and may go on to rely on what preceded its value."""

    def check(self) -> None:
        """Raise SanitizerError, once, if the host has caught a bug."""


class Host(ABC):
    clock = Clock()
    buffers = BufferNotes()

    @abstractmethod
    def open(self, path: str) -> DeviceFile:
        """Open a device node for reading and writing."""

    @abstractmethod
    def may_open(self, path: str) -> bool:
        """Whether this user has the permission to read and write it."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def read_text(self, path: str) -> str:
        """A file of sysfs or procfs."""

    @abstractmethod
    def list_dir(self, path: str) -> list[str]:
        """The names in a folder, sorted."""

    def optional_text(self, path: str) -> str:
        """A file that not every kernel has or shows to everyone, stripped; otherwise nothing."""
        try:
            return self.read_text(path).strip()
        except OSError:
            return ""

    def read_bytes(self, path: str, limit: int) -> bytes:
        """The first `limit` bytes of a regular file."""
        raise _error(errno.ENOSYS)

    def read_link(self, path: str) -> str:
        raise _error(errno.ENOSYS)

    def write_text(self, path: str, text: str) -> None:
        """Set an attribute in sysfs, in one write."""
        raise _error(errno.ENOSYS)

    def open_for_reading(self, path: str) -> DeviceFile:
        raise _error(errno.ENOSYS)

    def create(self, path: str) -> DeviceFile:
        """A new file that only this user may open. The name must be unused."""
        raise _error(errno.ENOSYS)

    def link(self, path: str, new_path: str) -> None:
        """Give a file a second name."""
        raise _error(errno.ENOSYS)

    def remove(self, path: str) -> None:
        raise _error(errno.ENOSYS)

    def open_pin_table(self, slots: int) -> PinTable:
        raise _error(errno.ENOSYS)

    def find_function(self, library: str, name: str) -> CpuAddress:
        """dlopen(3) and dlsym(3). The error is ENOENT without the library, and ENOSYS without the function."""
        raise _error(errno.ENOENT)

    def kernel_log(self) -> list[str]:
        """What the kernel driver said about this process's failures, oldest first, where that can be read.

        It may begin only at the first call, and may lose its oldest lines.
        """
        return []

    def may_read_kernel_log(self) -> bool:
        return True

    def reserve(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        """Address space with no memory behind it, so that a GPU address can be kept free on the CPU too."""
        return map_anonymous(size, alignment, PROT_NONE)

    def allocate(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        """Ordinary zeroed memory."""
        return map_anonymous(size, alignment)

    def allocate_at(self, at: CpuAddress, size: int) -> Mapping:
        """As `allocate`, in a range from `reserve`."""
        return map_pages(size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, at=at)

    def allocate_pinnable(self, at: CpuAddress, size: int) -> Mapping:
        """As `allocate_at`, for pages that drivers will pin. A fork would otherwise copy them, or take them away."""
        mapping = self.allocate_at(at, size)
        mapping.advise(mmap.MADV_DONTFORK)
        return mapping


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
