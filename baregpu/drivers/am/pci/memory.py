"""A card's address space: VRAM and host memory behind page tables (amdgpu_vm_pt.c, gmc_v11_0.c, gmc_v12_0.c)."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from baregpu.autogen import amd_vm
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GIB, KIB, GpuAddress
from baregpu.drivers.am.pci.chip import HDP_MEMORY_FLUSH, Chip
from baregpu.drivers.am.pci.hubs import END_ADDRESS, FIRST_ADDRESS, PAGE_SHIFT, Hub
from baregpu.drivers.am.pci.models import REGISTER_BAR, VRAM_BAR
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES
from baregpu.hcq.allocator import Window
from baregpu.hcq.bare_memory import Addresses, BareMemory, PciRegion
from baregpu.hcq.page_tables import Format, Level, PageTables, TableMemory
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.host.pci.function import PciFunction

FRAGMENT_FIELD_SHIFT = 7
MAX_FRAGMENT = 31
ANY_ACCESS = (
    amd_vm.AMDGPU_PTE_VALID | amd_vm.AMDGPU_PTE_READABLE | amd_vm.AMDGPU_PTE_WRITEABLE | amd_vm.AMDGPU_PTE_EXECUTABLE
)

# One for all cards, so that an address of one card faults on another.
_addresses = Addresses(
    Run(FIRST_ADDRESS + GIB, END_ADDRESS - FIRST_ADDRESS - GIB),
    guard=64 * KIB,
    least_alignment=GPU_PAGE_BYTES,
    most_alignment=GIB,
)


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


class AddressSpace(BareMemory[bool]):
    in_vram, on_bus = False, True
    first_address = FIRST_ADDRESS

    def __init__(self, chip: Chip, function: PciFunction, hubs: Sequence[Hub], bar: Mapping) -> None:
        tables = PageTables(Entries(chip), TablePool(chip, hubs))
        super().__init__(function, chip.mmio.lock, tables, RangeAllocator(*chip.layout.heap), _addresses)
        self._chip = chip
        self._bar = bar
        self._flush_registers: dict[PciFunction, GpuAddress] = {}
        self._flush_registers_lock = threading.Lock()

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

    def whole_bar(self) -> tuple[Mapping, int] | None:
        vram = self._chip.vram
        return (self._bar, self.function.info.bars[VRAM_BAR].address) if vram.visible == vram.size else None

    def map_peer(self, peer: BareMemory[Any], region: PciRegion) -> Window:
        register = self._flush_register_of(peer.function)
        return super().map_peer(peer, region)._replace(flush_register=register)

    def _flush_register_of(self, peer: PciFunction) -> GpuAddress:
        """Its page holds nothing else, which is why Linux moves it there too, and lets processes map it."""
        with self._flush_registers_lock:
            if peer not in self._flush_registers:
                offset = HDP_MEMORY_FLUSH.offset * WORD_BYTES
                page = peer.map_registers(REGISTER_BAR, offset, PAGE_BYTES).mapping
                physical = peer.info.bars[REGISTER_BAR].address + offset
                grant = self.function.reach_bar(Mapping(page.address, page.size), physical)
                self._flush_registers[peer] = self.open_window([grant]).address
            return self._flush_registers[peer]
