"""A booted card's memory: the VRAM that the GSP leaves, and the address space of all our channels."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import GIB, MIB, align_up, format_bytes
from baregpu.drivers.nv.pci.page_tables import Page, Tables
from baregpu.drivers.nv.pci.vram import Vram
from baregpu.drivers.nv.transport import ADDRESS_LIMIT
from baregpu.hcq.allocator import Window
from baregpu.hcq.bare_memory import (
    CONSOLE_BYTES,
    HUGE_PAGE_BYTES,
    SMALL_PAGE_BYTES,
    TABLE_POOL_BYTES,
    Addresses,
    BareMemory,
)
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.host.memory import Mapping
from baregpu.host.pci.function import PciFunction
from baregpu.host.pci.sysfs import scan

FIRST_ADDRESS = 32 * GIB
"""Nothing of ours lies below, so small numbers fault."""
STAGGER_BYTES = 56 * GIB
STAGGERED_CARDS = 8
"""Cards start apart, so that an address of one faults on another. Eight large ones cannot share 40 bits."""
VISIBLE_BYTES = 2 * MIB
"""Kept for what the CPU writes for each channel."""


def usable_regions(info: Any) -> list[Run]:
    """Of the GSP's NV2080_CTRL_CMD_FB_GET_FB_REGION_INFO_PARAMS, as r535_gsp_get_static_info_fb chooses them."""
    return [
        Run(region.base, region.limit + 1 - region.base)
        for region in info.fbRegion[: info.numFBRegions]
        if not region.reserved and not region.bProtected and region.supportCompressed and region.supportISO
    ]


class Memory(BareMemory[Page]):
    in_vram, on_bus = Page(), Page(on_bus=True)
    tables: Tables

    def __init__(self, vram: Vram, regions: Sequence[Run]) -> None:
        self.vram = vram
        heap = _heap_over(regions, vram.size)
        self.total_bytes = heap.free_bytes
        vram.open_bar()
        try:
            own = heap.allocate(TABLE_POOL_BYTES + VISIBLE_BYTES, HUGE_PAGE_BYTES, below=vram.visible)
        except OutOfMemory:
            raise DeviceUnavailable(
                f"its BAR shows {format_bytes(vram.visible)} of {format_bytes(vram.size)} of VRAM, and the GSP leaves "
                "no room there for page tables; enable Above 4G Decoding and Resizable BAR in the BIOS"
            ) from None
        vram.check_bar(own.address)
        self._table_pool = RangeAllocator(own.address, TABLE_POOL_BYTES)
        self._visible = Run(own.end - VISIBLE_BYTES, VISIBLE_BYTES)
        self._visible_pool = RangeAllocator(*self._visible)
        start = FIRST_ADDRESS + _card_number(vram.function) % STAGGERED_CARDS * STAGGER_BYTES
        # No two regions share a 2 MiB entry, so each gets the largest pages, and a guard of at least that size.
        addresses = Addresses(
            Run(start, ADDRESS_LIMIT - start),
            guard=HUGE_PAGE_BYTES,
            least_alignment=HUGE_PAGE_BYTES,
            most_alignment=HUGE_PAGE_BYTES,
        )
        super().__init__(vram.function, vram.mmio.lock, Tables(vram, self._table_pool), heap, addresses)

    def whole_bar(self) -> tuple[Mapping, int] | None:
        return (self.vram.bar, self.vram.bar_address) if self.vram.visible == self.vram.size else None

    def contiguous(
        self, size: int, alignment: int = SMALL_PAGE_BYTES, *, visible: bool = False, zero: bool = True
    ) -> Run:
        """VRAM that the GSP is given by its physical address. `visible` is for a few pages that `vram.view` shows."""
        size, alignment = align_up(size, SMALL_PAGE_BYTES), max(alignment, SMALL_PAGE_BYTES)
        with self._lock, ExitStack() as undo:
            # What must be cleared goes low, where a small BAR is likely to show it.
            run = (self._visible_pool if visible else self.heap).allocate(size, alignment, high=not zero)
            undo.callback(self.release, run)
            if zero:
                self.vram.clear(run)
                self.vram.flush()
            undo.pop_all()
        return run

    def release(self, run: Run) -> None:
        with self._lock:
            visible = self._visible.address <= run.address < self._visible.end
            (self._visible_pool if visible else self.heap).free(run)

    def map_vram(
        self,
        run: Run,
        alignment: int = SMALL_PAGE_BYTES,
        *,
        privileged: bool = False,
        read_only: bool = False,
        tables: Tables | None = None,
    ) -> Window:
        """What `contiguous` gave, in our own address space or in `tables`. Close the window before either goes."""
        with self._lock, ExitStack() as undo:
            start = self._addresses.take(run.size, undo, alignment).address
            page = Page(privileged=privileged, read_only=read_only)
            return self._map_window(tables or self.tables, start, [run], page, undo)

    def new_tables(self) -> Tables:
        """Another address space, which none of our buffers is in."""
        with self._lock:
            return Tables(self.vram, self._table_pool)


def _card_number(function: PciFunction) -> int:
    cards = scan(function.host, function.info.vendor)
    return sum(card.address < function.info.address and card.address.endswith(".0") for card in cards)


def _heap_over(regions: Sequence[Run], size: int) -> RangeAllocator:
    heap = RangeAllocator(0, size)
    end = taken = 0
    for region in sorted(regions):
        if region.size <= 0 or region.address < end or region.end > size:
            raise DeviceUnavailable(
                f"the GSP offers VRAM from {region.address:#x} to {region.end:#x}, "
                f"which is empty, overlaps another region, or lies beyond the card's {format_bytes(size)}"
            )
        start, end = max(region.address, CONSOLE_BYTES), region.end
        if start < end:
            if taken < start:
                heap.reserve(taken, start - taken)
            taken = end
    if taken < size:
        heap.reserve(taken, size - taken)
    return heap
