"""What a driver may ask of a machine. Failures are `OSError`s with the errno that Linux gives."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from baregpu.core.units import CpuAddress, GpuAddress
from baregpu.host.clock import Clock
from baregpu.host.memory import PAGE_BYTES, PROT_NONE, Mapping, Registers, map_anonymous


class DeviceFile(ABC):
    """An open character device."""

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

    @abstractmethod
    def close(self) -> None: ...


class Temporary(NamedTuple):
    """A part of a buffer that holds one value, between two commands of a command buffer (both included)."""

    name: str
    offset: int
    size: int
    first_command: int
    last_command: int


class BufferNotes:
    """Each buffer's exact range, name and lifetime, as hcq reports them. A real host ignores them.

    They may arrive from any thread, and from the garbage collector.
    """

    def created(self, device: str, address: GpuAddress, size: int, name: str) -> None:
        """A buffer now lives here, perhaps in memory that another one used before."""

    def planned(self, device: str, address: GpuAddress, temporaries: Sequence[Temporary]) -> None:
        """The next submission that uses the buffer at `address` divides it like this."""

    def released(self, device: str, address: GpuAddress) -> None:
        """No queued work uses the buffer any more, and none may."""


class Host(ABC):
    clock = Clock()
    buffers = BufferNotes()

    @abstractmethod
    def open(self, path: str) -> DeviceFile:
        """Open a device node for reading and writing."""

    @abstractmethod
    def may_open(self, path: str) -> bool:
        """Whether this user has the permission to `open` it."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def read_text(self, path: str) -> str:
        """A file of sysfs or procfs."""

    @abstractmethod
    def list_dir(self, path: str) -> list[str]:
        """The names in a folder, sorted."""

    def read_bytes(self, path: str, limit: int) -> bytes:
        """The first `limit` bytes of a regular file."""
        raise NotImplementedError

    def kernel_log(self) -> list[str]:
        """What the kernel driver said about this process's failures, oldest first, where that can be read."""
        return []

    def reserve(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        """Address space with no memory behind it, so that a GPU address can be kept free on the CPU too."""
        return map_anonymous(size, alignment, PROT_NONE)

    def allocate(self, size: int, alignment: int = PAGE_BYTES) -> Mapping:
        """Ordinary zeroed memory."""
        return map_anonymous(size, alignment)
