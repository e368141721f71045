"""A card's address space: VRAM and host memory behind page tables (amdgpu_vm_pt.c, gmc_v11_0.c, gmc_v12_0.c)."""

import contextlib
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from baregpu.autogen import amd_vm
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, KIB, MIB, GpuAddress, align_up
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.hubs import END_ADDRESS, FIRST_ADDRESS, PAGE_SHIFT, Hub
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.page_tables import Format, Level, PageTables, TableMemory
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.host.pci.dma import DmaMemory, DmaRun
from baregpu.host.pci.function import PciFunction

HUGE_PAGE_BYTES = 2 * MIB
FRAGMENT_BYTES = 64 * KIB
"""The smallest fragment that the TLB keeps in its large partition."""
GUARD_BYTES = 64 * KIB
"""Left unmapped after each region, so that running off its end faults."""
FRAGMENT_FIELD_SHIFT = 7
MAX_FRAGMENT = 31
ANY_ACCESS = (
    amd_vm.AMDGPU_PTE_VALID | amd_vm.AMDGPU_PTE_READABLE | amd_vm.AMDGPU_PTE_WRITEABLE | amd_vm.AMDGPU_PTE_EXECUTABLE
)

# One for all cards, so that an address of one card faults on another.
_addresses = RangeAllocator(FIRST_ADDRESS + GIB, END_ADDRESS - FIRST_ADDRESS - GIB)
_addresses_lock = threading.Lock()


class Entries(Format[bool]):
    """A page's one attribute is whether it lies on the bus: in host memory, or in a peer's BAR."""

    levels = (Level(39, 9, False), Level(30, 9, True), Level(21, 9, True), Level(PAGE_SHIFT, 9, True))

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        family = chip.family
        uncached = family.soc.MTYPE_UC * (family.memory_type_mask & -family.memory_type_mask)
        self._host_flags: int = amd_vm.AMDGPU_PTE_SYSTEM | amd_vm.AMDGPU_PTE_SNOOPED | uncached
        self._leaf_flags = (*[family.huge_page_flag] * (len(self.levels) - 1), family.page_flag)

    def table_entry(self, depth: int, table: int) -> int:
        return self._chip.physical_address(table) | amd_vm.AMDGPU_PTE_VALID

    def page_entry(self, depth: int, physical: int, fragment_shift: int, attributes: bool) -> int:
        place = physical | self._host_flags if attributes else self._chip.physical_address(physical)
        fragment = min(fragment_shift - PAGE_SHIFT, MAX_FRAGMENT)
        return place | ANY_ACCESS | fragment << FRAGMENT_FIELD_SHIFT | self._leaf_flags[depth]

    def empty_entry(self, depth: int) -> int:
        """Marked as a page, so that the hub reports "not valid" and walks no further (amdgpu_vm_pt_clear)."""
        return self._leaf_flags[depth] | (amd_vm.AMDGPU_PTE_EXECUTABLE if depth == len(self.levels) - 1 else 0)


class TablePool(TableMemory):
    """A part of VRAM that the BAR always shows, and that no buffer can take."""

    def __init__(self, chip: Chip, hubs: Sequence[Hub]) -> None:
        self._chip = chip
        self._hubs = hubs
        self._ranges = RangeAllocator(*chip.layout.page_tables)

    def allocate(self, size: int) -> int:
        return self._ranges.allocate(size, GPU_PAGE_BYTES).address

    def free(self, address: int, size: int) -> None:
        self._ranges.free(Run(address, size))

    def write(self, address: int, entries: bytes) -> None:
        np.frombuffer(self._chip.vram.view(address, len(entries)), np.uint64)[:] = np.frombuffer(entries, np.uint64)

    def flush(self) -> None:
        self._chip.flush_hdp()
        for hub in self._hubs:
            if hub.enabled:
                hub.invalidate()


@dataclass(eq=False, slots=True)
class PciRegion(Region):
    reservation: Run
    vram: Sequence[Run]
    dma: DmaMemory | None


class AddressSpace:
    def __init__(self, chip: Chip, function: PciFunction, hubs: Sequence[Hub]) -> None:
        self._chip = chip
        self._function = function
        self.tables = PageTables(Entries(chip), TablePool(chip, hubs))
        self.heap = RangeAllocator(*chip.layout.heap)

    def keep_out_of(self, reserved: Iterable[Run]) -> None:
        """VRAM that firmware uses. The ranges are sorted."""
        layout = self._chip.layout
        taken = layout.heap.address
        for run in reserved:
            if run.address < layout.heap.address and layout.psp_staging.address < run.end:
                raise DeviceUnavailable(f"the firmware keeps VRAM at {run.address:#x}, where the driver's own lies")
            start, end = max(run.address, taken), min(run.end, layout.heap.end)
            if start < end:
                taken = self.heap.reserve(start, end - start).end

    def allocate(self, size: int, host: bool) -> PciRegion:
        with self._chip.mmio.lock, contextlib.ExitStack() as undo:
            dma, vram = None, []
            if host:
                dma = self._function.allocate_dma(size)
                undo.callback(dma.free)
                size = dma.size
            else:
                # From the top, which leaves the part that the BAR shows for as long as possible.
                granule = FRAGMENT_BYTES if size >= FRAGMENT_BYTES else GPU_PAGE_BYTES
                size = align_up(size, granule)
                alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else granule
                vram = self.heap.allocate_pieces(size, alignment, granule, high=True)
                undo.callback(self._free_vram, vram)
            reservation = _reserve(size, undo)
            self.tables.map(reservation.address - FIRST_ADDRESS, dma.runs if dma else vram, host)
            undo.pop_all()
        cpu_address = dma.mapping.address if dma else None
        return PciRegion(GpuAddress(reservation.address), size, cpu_address, reservation, vram, dma)

    def free(self, region: PciRegion) -> None:
        with self._chip.mmio.lock:
            self.tables.unmap(region.address - FIRST_ADDRESS)
            self._free_vram(region.vram)
        if region.dma:
            region.dma.free()
        _release(region.reservation)

    def open_window(self, parts: Iterable[DmaMemory], address: GpuAddress | None = None) -> Window:
        """Map memory on the bus that is somebody else's: at the address that another bare card has for it, if any."""
        with self._chip.mmio.lock, contextlib.ExitStack() as undo:
            runs: list[DmaRun] = []
            for part in parts:
                undo.callback(part.free)
                runs += part.runs
            start = address or GpuAddress(_reserve(sum(run.size for run in runs), undo).address)
            self.tables.map(start - FIRST_ADDRESS, runs, True)
            grants = undo.pop_all()

        def close() -> None:
            with self._chip.mmio.lock:
                self.tables.unmap(start - FIRST_ADDRESS)
            grants.close()

        return Window(start, close)

    def _free_vram(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self.heap.free(run)


def _reserve(size: int, undo: contextlib.ExitStack) -> Run:
    # Pages and fragments are only as large as both addresses are aligned.
    with _addresses_lock:
        reservation = _addresses.allocate(size + GUARD_BYTES, min(1 << size.bit_length() - 1, GIB))
    undo.callback(_release, reservation)
    return reservation


def _release(reservation: Run) -> None:
    with _addresses_lock:
        _addresses.free(reservation)
