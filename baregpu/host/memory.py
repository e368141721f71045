"""Ranges of this process's address space: bulk memory, and registers."""

import mmap
import os

from baregpu.core.units import CpuAddress, align_up
from baregpu.native.fence import memory_fence
from baregpu.native.loader import ffi, view_of

PAGE_BYTES = mmap.PAGESIZE

# <sys/mman.h>: the same on x86-64 and AArch64, and missing from Python's mmap module.
PROT_NONE = 0
PROT_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MAP_FAILED = -1
MAP_PRIVATE_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE

ffi.cdef("""
    intptr_t mmap(uintptr_t address, size_t size, int protection, int flags, int fd, int64_t offset);
    int munmap(uintptr_t address, size_t size);
    int madvise(uintptr_t address, size_t size, int advice);
    int ioctl(int fd, unsigned long request, ...);
""")
libc = ffi.dlopen(None)


def os_error() -> OSError:
    """The error of the libc call that just failed."""
    return OSError(ffi.errno, os.strerror(ffi.errno))


class Mapping:
    """Bulk memory, accessed in any width. It stays until `unmap`, after which no view of it may be used."""

    def __init__(self, address: CpuAddress, size: int) -> None:
        self.address = address
        self.size = size

    def view(self) -> memoryview:
        return view_of(self.address, self.size)

    def advise(self, advice: int) -> bool:
        """madvise(2). False if this kernel does not take the advice."""
        return bool(libc.madvise(self.address, self.size, advice) == 0)

    def unmap(self) -> None:
        if self.size and libc.munmap(self.address, self.size):
            raise os_error()
        self.size = 0


class Registers:
    """Memory-mapped registers or doorbells: each access is one aligned load or store of a fixed width.

    A store reaches the device after all earlier writes to memory, so a doorbell never overtakes its ring.
    """

    def __init__(self, mapping: Mapping) -> None:
        self.mapping = mapping
        self._words = ffi.cast("uint32_t *", mapping.address)
        self._quads = ffi.cast("uint64_t *", mapping.address)

    def read32(self, offset: int) -> int:
        return int(self._words[self._index(offset, 4)])

    def write32(self, offset: int, value: int) -> None:
        memory_fence()
        self._words[self._index(offset, 4)] = value

    def write64(self, offset: int, value: int) -> None:
        memory_fence()
        self._quads[self._index(offset, 8)] = value

    def unmap(self) -> None:
        self.mapping.unmap()

    def _index(self, offset: int, width: int) -> int:
        if offset % width or not 0 <= offset <= self.mapping.size - width:
            raise IndexError(f"no {width}-byte register at {offset:#x} in a window of {self.mapping.size:#x} bytes")
        return offset // width


def map_pages(
    size: int, protection: int, flags: int, fd: int = -1, offset: int = 0, at: CpuAddress | None = None
) -> Mapping:
    """mmap(2). With `at`, the pages replace whatever is there, which must be the caller's own reservation."""
    address = libc.mmap(at or 0, size, protection, flags | (0 if at is None else MAP_FIXED), fd, offset)
    if address == MAP_FAILED:
        raise os_error()
    return Mapping(CpuAddress(address), size)


def map_anonymous(size: int, alignment: int = PAGE_BYTES, protection: int = PROT_READ_WRITE) -> Mapping:
    """Zeroed private memory that costs nothing until it is touched."""
    size = align_up(size, PAGE_BYTES)
    padded = map_pages(size + max(alignment - PAGE_BYTES, 0), protection, MAP_PRIVATE_ANONYMOUS)
    start = align_up(padded.address, alignment)
    Mapping(padded.address, start - padded.address).unmap()
    Mapping(CpuAddress(start + size), padded.address + padded.size - start - size).unmap()
    return Mapping(CpuAddress(start), size)
