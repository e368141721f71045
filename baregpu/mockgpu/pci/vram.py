"""A card's own memory."""

import ctypes
import mmap
import os

from baregpu.core.units import MIB, CpuAddress
from baregpu.host.memory import (
    MAP_NORESERVE,
    MAP_PRIVATE_ANONYMOUS,
    PAGE_BYTES,
    PROT_READ_WRITE,
    Mapping,
    map_anonymous,
    map_pages,
)
from baregpu.mockgpu.pages import GARBAGE_WORD, HUGE_PAGE_BYTES
from baregpu.mockgpu.pci.storage import Memory, Storage

GARBAGE_BYTES = 32 * MIB
"""At the bottom of VRAM, where drivers start to allocate. Garbage makes pages resident, so the rest is zeros."""


class Vram:
    def __init__(self, size: int, storage: Storage) -> None:
        self.size = size
        span = 1 << (size - 1).bit_length()  # All that a BAR can show.
        self.memory = storage.memory("vram", span) if storage.folder else _PrivateMemory(span)
        self.address = self.memory.address

    def holds(self, host_address: int) -> bool:
        return 0 <= host_address - self.address < self.size

    def read(self, offset: int, size: int) -> bytes:
        return ctypes.string_at(self.address + offset, size)

    def write(self, offset: int, data: bytes) -> None:
        ctypes.memmove(self.address + offset, data, len(data))

    def lose_contents(self, *, keep_zeros: bool) -> None:
        """Linux counts on nothing after a reset (amdgpu_device_check_vram_lost). But tinygrad clears its first page
        table before it resets a card, and works on real ones; so there a page of zeros stays one."""
        blank = bytes(PAGE_BYTES)
        pages = range(0, GARBAGE_BYTES, PAGE_BYTES) if keep_zeros else ()
        cleared = [offset for offset in pages if self.read(offset, PAGE_BYTES) == blank]
        self.memory.discard()
        garbage = GARBAGE_WORD.to_bytes(4, "little") * (MIB // 4)
        for offset in range(0, GARBAGE_BYTES, len(garbage)):
            self.write(offset, garbage)
        for offset in cleared:
            self.write(offset, blank)


class _Window(Mapping):
    """The CPU's view of memory that the card goes on using at the same address."""

    def advise(self, advice: int) -> bool:
        return True

    def unmap(self) -> None:
        self.size = 0


class _PrivateMemory(Memory):
    """Linux rarely backs shared memory with huge pages, which kernels need for speed. So this memory is private,
    and the CPU uses the card's own mapping. Only pages that it wants at an address of its choice move to a file."""

    def __init__(self, size: int) -> None:
        self.fd = os.memfd_create("mockgpu-vram")
        os.ftruncate(self.fd, size)
        self.size, self.fresh = size, True
        self._mapping = map_anonymous(size, HUGE_PAGE_BYTES)
        self._mapping.advise(mmap.MADV_HUGEPAGE)
        self._mapping.advise(mmap.MADV_DONTFORK)
        self.address = self._mapping.address
        self._in_file = mmap.mmap(-1, size // PAGE_BYTES, MAP_PRIVATE_ANONYMOUS)  # A byte for each page.

    def map_for_cpu(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        if at is None:
            return _Window(CpuAddress(self.address + offset), size)
        page, end = offset // PAGE_BYTES, (offset + size) // PAGE_BYTES
        while (first := self._in_file.find(b"\0", page, end)) >= 0:
            following = self._in_file.find(b"\1", first, end)
            page = end if following < 0 else following
            self._move_to_file(first * PAGE_BYTES, (page - first) * PAGE_BYTES)
            self._in_file[first:page] = b"\1" * (page - first)
        return super().map_for_cpu(offset, size, at)

    def discard(self, offset: int = 0, size: int | None = None) -> None:
        size = self.size - offset if size is None else size
        Mapping(CpuAddress(self.address + offset), size).advise(mmap.MADV_DONTNEED)
        file = super().map_for_cpu(offset, size, None)
        file.advise(mmap.MADV_REMOVE)
        file.unmap()

    def _move_to_file(self, offset: int, size: int) -> None:
        zeros = bytes(min(size, HUGE_PAGE_BYTES))
        for start in range(offset, offset + size, HUGE_PAGE_BYTES):
            chunk = ctypes.string_at(self.address + start, min(HUGE_PAGE_BYTES, offset + size - start))
            if not zeros.startswith(chunk):
                os.pwrite(self.fd, chunk, start)
        at = CpuAddress(self.address + offset)
        map_pages(size, PROT_READ_WRITE, mmap.MAP_SHARED | MAP_NORESERVE, self.fd, offset, at).advise(
            mmap.MADV_DONTFORK
        )
