"""A caching allocator: asking a kernel driver for memory takes several system calls, so blocks are kept."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from baregpu.core.units import GIB, KIB, MIB, CpuAddress, GpuAddress, align_up

if TYPE_CHECKING:
    from baregpu.hcq.device import Device

ALIGNMENT = 256
"""Of every block, and so of every buffer."""
SLAB_BYTES = 2 * MIB
LARGEST_SLAB_BLOCK = 128 * KIB
LARGE_GRANULE = 64 * KIB
CLASSES_PER_DOUBLING = 16
CACHE_LIMIT = 1 * GIB
"""Beyond this many idle bytes, a miss drops the cache before it asks for more."""
QUARANTINE_BLOCKS = 256
QUARANTINE_BYTES = 64 * MIB


class Window(NamedTuple):
    """A region as a device other than its owner sees it."""

    address: GpuAddress
    close: Callable[[], None]
    flush_register: GpuAddress | None = None
    """Where that device must store a word before the owner is sure to see what it wrote."""


@dataclass(eq=False, slots=True)
class Region:
    """Memory from a driver, which may subclass this to remember its handles."""

    address: GpuAddress
    size: int
    cpu_address: CpuAddress | None
    """Set only where CPU access is fast and coherent with the device."""
    windows: dict[Device, Window] = field(default_factory=dict, kw_only=True)
    """Opened on first use, and closed before the region goes."""


@dataclass(eq=False, slots=True)
class Block:
    region: Region
    address: GpuAddress
    cpu_address: CpuAddress | None
    size: int
    free_list: list[Block]

    def release(self) -> None:
        """One atomic step and no lock, because the garbage collector may call it anywhere."""
        self.free_list.append(self)


class Quarantine:
    """Freed blocks wait here under a sanitizer, which can tell a use after free only until the block is used again."""

    def __init__(self) -> None:
        self._blocks: deque[Block] = deque()
        self._lock = threading.Lock()

    def add(self, block: Block) -> None:
        """Takes no lock, as `Block.release`."""
        self._blocks.append(block)

    def shorten(self) -> None:
        """The newest block stays, whatever its size."""
        with self._lock:
            size = sum(block.size for block in self._blocks.copy())
            while len(self._blocks) > (1 if size > QUARANTINE_BYTES else QUARANTINE_BLOCKS):
                size -= (block := self._blocks.popleft()).size
                block.release()

    def empty(self) -> None:
        with self._lock:
            while self._blocks:
                self._blocks.popleft().release()


def size_class(size: int) -> int:
    if size <= LARGEST_SLAB_BLOCK:
        return max(ALIGNMENT, 1 << (size - 1).bit_length())
    return align_up(size, max(LARGE_GRANULE, (1 << (size.bit_length() - 1)) // CLASSES_PER_DOUBLING))


class Allocator:
    """Blocks of one kind of memory. Small ones are cut from slabs; each large one is a region of its own."""

    def __init__(self, allocate: Callable[[int], Region], free: Callable[[Region], None]) -> None:
        self._allocate = allocate
        self._free = free
        self._lock = threading.Lock()
        self._free_lists: defaultdict[int, list[Block]] = defaultdict(list)
        self._blocks_cut: dict[Region, int] = {}
        self._cut_bytes = 0
        self._open_slabs: dict[int, Region] = {}

    def take_cached(self, size: int) -> Block | None:
        try:
            return self._free_lists[size_class(size)].pop()
        except IndexError:
            return None

    def take(self, size: int) -> Block:
        """Raises whatever the driver raises, usually OutOfMemory."""
        if block := self.take_cached(size):
            return block
        if self.cached_bytes() > CACHE_LIMIT:
            self.trim()
        size = size_class(size)
        with self._lock:
            region = self._slab_with_room(size) if size <= LARGEST_SLAB_BLOCK else self._allocate(size)
            number = self._blocks_cut.get(region, 0)
            self._blocks_cut[region] = number + 1
            self._cut_bytes += size
        offset = number * size
        cpu_address = None if region.cpu_address is None else CpuAddress(region.cpu_address + offset)
        return Block(region, GpuAddress(region.address + offset), cpu_address, size, self._free_lists[size])

    def cached_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._free_lists.copy().items())

    def used_bytes(self) -> int:
        return self._cut_bytes - self.cached_bytes()

    def held_bytes(self) -> int:
        """All that the driver has given us, in use or cached."""
        return sum(region.size for region in self._blocks_cut.copy())

    def trim(self) -> None:
        """Give every idle region back to the driver."""
        with self._lock:
            idle = []
            for size in list(self._free_lists):
                while block := self.take_cached(size):
                    idle.append(block)
            counts = Counter(block.region for block in idle)
            unused = {region for region, count in counts.items() if count == self._blocks_cut[region]}
            for block in idle:
                if block.region not in unused:
                    block.release()
            self._cut_bytes -= sum(block.size for block in idle if block.region in unused)
            self._open_slabs = {size: slab for size, slab in self._open_slabs.items() if slab not in unused}
            for region in unused:
                del self._blocks_cut[region]
                self._free(region)

    def _slab_with_room(self, size: int) -> Region:
        slab = self._open_slabs.get(size)
        if slab is None or self._blocks_cut.get(slab, 0) * size == SLAB_BYTES:
            slab = self._open_slabs[size] = self._allocate(SLAB_BYTES)
        return slab
