"""The host memory that stands for a device's memory."""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from typing import Protocol

from baregpu.core.units import GIB, MIB, CpuAddress
from baregpu.host.memory import MAP_NORESERVE, PAGE_BYTES, PROT_READ_WRITE, Mapping, map_anonymous, map_pages
from baregpu.mockgpu.diagnostics import Refusal

GARBAGE_WORD = 0x7FFB7FAD
"""A NaN in every float format of 16 bits or more, and neither a valid address nor a packet."""

HUGE_PAGE_BYTES = 2 * MIB
MREMAP_MAYMOVE = 1
MREMAP_FIXED = 2
SHARED_FILE_NAME = "mockgpu-device-memory"

# Garbage makes a page resident, so large buffers get it at their ends only; and once the process holds much
# VRAM, only a page of it, or filling the card would fill the real machine.
ALL_GARBAGE_BYTES = 32 * MIB
GENEROUS_GARBAGE_VRAM_BYTES = 2 * GIB
LEAST_GARBAGE_BYTES = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mremap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)
_libc.mremap.restype = ctypes.c_ssize_t


class Rememberer(Protocol):
    def forget(self, host_address: int, size: int) -> None: ...


rememberers: weakref.WeakSet[Rememberer] = weakref.WeakSet()
"""Sanitizers, which know memory by its host address."""


def forget(host_address: int, size: int) -> None:
    """The memory is about to go, and whatever comes there next must not inherit its history."""
    for each in list(rememberers) if size else ():
        each.forget(host_address, size)


class SharedFile(Mapping):
    """Pages for another process to map. It stands in for a mapping, and owns the descriptor.

    Its address is where they must go, or zero for anywhere.
    """

    def __init__(self, fd: int, offset: int, size: int, at: CpuAddress | None = None) -> None:
        super().__init__(at or CpuAddress(0), size)
        self.fd, self.offset = fd, offset

    def unmap(self) -> None:
        if self.size:
            os.close(self.fd)
        self.size = 0


class Pages:
    """Zeroed memory that costs nothing until it is touched, at an `address` that holds until `release`.

    The CPU gets second mappings of it, which the client may unmap at will without harm to a running engine.
    That takes shared memory, which Linux rarely backs with huge pages; so pages that the CPU is not
    expected to map start out private.
    """

    for_another_process = False
    """Set in a server of `mock run`. Shared pages then lie in files, and `map_for_cpu` gives a SharedFile."""

    def __init__(self, size: int, *, shared: bool) -> None:
        self.size = size
        self._fd = -1
        self._shared = shared
        try:
            alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else PAGE_BYTES
            self._mapping = self._map_shared() if shared else map_anonymous(size, alignment)
        except OSError as error:
            raise Refusal(errno.ENOMEM, f"the real machine cannot map {size} bytes: {error.strerror}") from None
        self._mapping.advise(mmap.MADV_DONTFORK)  # Second mappings inherit this.
        self.address = self._mapping.address

    def prefer_huge_pages(self) -> None:
        self._mapping.advise(mmap.MADV_HUGEPAGE)

    def fill_with_garbage(self, offset: int, size: int) -> None:
        start = self.address + offset
        ctypes.c_uint32.from_address(start).value = GARBAGE_WORD
        filled = ctypes.sizeof(ctypes.c_uint32)
        while filled < size:
            step = min(filled, size - filled, MIB)  # A small source stays in the cache.
            ctypes.memmove(start + filled, start, step)
            filled += step

    def map_for_cpu(self, size: int, at: CpuAddress | None, offset: int = 0) -> Mapping:
        if not self._shared:
            self._become_shared()
        if self._fd >= 0 and self.for_another_process:
            return SharedFile(os.dup(self._fd), offset, size, at)
        if self._fd >= 0:
            mapping = map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED, self._fd, offset, at)
            mapping.advise(mmap.MADV_DONTFORK)
            return mapping
        # With an old size of zero, mremap makes a second mapping of the same pages.
        return Mapping(_remap(self.address + offset, 0, size, at), size)

    def release(self) -> None:
        """Drop the device's mapping. The pages go when the CPU's mappings have gone too."""
        forget(self.address, self._mapping.size)
        self._mapping.unmap()
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _map_shared(self) -> Mapping:
        if not self.for_another_process and _can_map_twice():
            return map_pages(self.size, PROT_READ_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        self._fd = os.memfd_create(SHARED_FILE_NAME)
        try:
            os.ftruncate(self._fd, self.size)
            return map_pages(self.size, PROT_READ_WRITE, mmap.MAP_SHARED, self._fd)
        except OSError:
            os.close(self._fd)
            self._fd = -1
            raise

    def _become_shared(self) -> None:
        """Swap in a shared copy. A device's write that races with this is lost."""
        copy, zeros = self._map_shared(), bytes(HUGE_PAGE_BYTES)
        copy.advise(mmap.MADV_DONTFORK)
        for offset in range(0, self.size, HUGE_PAGE_BYTES):
            chunk = ctypes.string_at(self.address + offset, min(HUGE_PAGE_BYTES, self.size - offset))
            if not zeros.startswith(chunk):
                ctypes.memmove(copy.address + offset, chunk, len(chunk))
        _remap(copy.address, self.size, self.size, self.address)
        self._shared = True


def fresh_vram(size: int, vram_used: int, *, shared: bool) -> Pages:
    """Pages with garbage in them, for a process that holds `vram_used` bytes of the card."""
    pages = Pages(size, shared=shared)
    edge = LEAST_GARBAGE_BYTES
    if vram_used <= GENEROUS_GARBAGE_VRAM_BYTES:
        edge = size if size <= ALL_GARBAGE_BYTES else HUGE_PAGE_BYTES
        pages.prefer_huge_pages()
    pages.fill_with_garbage(0, edge)
    if edge < size:
        pages.fill_with_garbage(size - edge, edge)
    pages.prefer_huge_pages()
    return pages


@functools.cache
def _can_map_twice() -> bool:
    """Whether mremap can. QEMU's user mode cannot, so there the pages lie in a file, which costs a descriptor."""
    first = map_pages(PAGE_BYTES, PROT_READ_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
    try:
        Mapping(_remap(first.address, 0, PAGE_BYTES, None), PAGE_BYTES).unmap()
    except Refusal:
        return False
    finally:
        first.unmap()
    return True


def _remap(address: int, old_size: int, size: int, at: CpuAddress | None) -> CpuAddress:
    result = _libc.mremap(address, old_size, size, MREMAP_MAYMOVE | (0 if at is None else MREMAP_FIXED), at or 0)
    if result == -1:
        raise Refusal(ctypes.get_errno(), f"cannot map {size} bytes" + ("" if at is None else f" at {at:#x}"))
    return CpuAddress(result)
