"""One VMID's view of memory through a hub: apertures, the walk of its page tables, and the TLB."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from baregpu.autogen import amd_vm as vm
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.memory import ADDRESS_LIMIT, READ_WRITE, Access, Mapping
from baregpu.mockgpu.pci.bus import DmaFault
from baregpu.mockgpu.pci.tlb import GARBAGE_ENTRY, REMEMBERED, Miss, Tlb, mapping_around, stretch_around

PAGE_SHIFT = 12
LEVEL_BITS = 9
ENTRIES = 1 << LEVEL_BITS
ENTRY_BYTES = 8
ADDRESS_MASK = (1 << 48) - 1
UPPER_HALF = ADDRESS_LIMIT - 1 - ADDRESS_MASK
PAGE_MASK = ADDRESS_MASK & -(1 << PAGE_SHIFT)
TABLE_MASK = ADDRESS_MASK & -64
FRAGMENT_SHIFT, FRAGMENT_MASK = 7, 0x1F  # AMDGPU_PTE_FRAG
BLOCK_SIZE_SHIFTS = {11: 59, 12: 58}  # AMDGPU_PDE_BFS
FB_SHIFT = 24
APERTURE_SHIFT = 18
NOT_IN_APERTURE_MODE = 3  # SYSTEM_ACCESS_MODE: the tables translate whatever lies outside the system aperture.
_PERMISSIONS = (
    (vm.AMDGPU_PTE_READABLE, Access.READ),
    (vm.AMDGPU_PTE_WRITEABLE, Access.WRITE),
    (vm.AMDGPU_PTE_EXECUTABLE, Access.EXECUTE),
)
_INDICES = np.arange(ENTRIES, dtype=np.int64)

Entries = npt.NDArray[np.int64]


class _Leaf(NamedTuple):
    entries: Entries
    """The page of the table that has it."""
    position: int
    shift: int
    """Each entry maps 2**shift bytes."""

    @property
    def entry(self) -> int:
        return int(self.entries[self.position]) % ADDRESS_LIMIT

    def target(self, offset: int) -> int:
        return (self.entry & PAGE_MASK) + offset % (1 << self.shift)


class Translator(Tlb):
    def __init__(self, core: Core, hub: str, vmid: int) -> None:
        super().__init__(core.slot.bus.number)
        self._core, self._registers, self._hub, self._vmid = core, core.registers, hub, vmid
        self._context = f"{hub}VM_CONTEXT{vmid}"
        self._source = "gfxhub_v3_0" if hub == "GC" else "mmhub_v3_0"
        self._gfx12 = core.asic.generation >= 12
        self._leaf_bit = vm.AMDGPU_PDE_PTE_GFX12 if self._gfx12 else vm.AMDGPU_PDE_PTE
        self._seen: dict[int, tuple[int, Entries]] = {}  # Tables in VRAM as last read, and the HDP flushes until then

    def _translate(self, address: int) -> Mapping:
        self._core.counters.tlb_misses += 1
        registers, hub = self._registers, self._hub
        tlb = f"{hub}MC_VM_MX_L1_TLB_CNTL"
        if (
            not registers.field(tlb, "ENABLE_L1_TLB")
            or registers.field(tlb, "SYSTEM_ACCESS_MODE") != NOT_IN_APERTURE_MODE
        ):
            raise Miss("RANGE", f"{tlb} needs ENABLE_L1_TLB and SYSTEM_ACCESS_MODE 3 ({self._source}_init_tlb_regs)")
        if address & ~ADDRESS_MASK not in (0, UPPER_HALF):
            raise Miss("RANGE", "the address lies in the hole above 48 bits", mistake=False)
        low = registers.get(f"{hub}MC_VM_SYSTEM_APERTURE_LOW_ADDR") << APERTURE_SHIFT
        high = registers.get(f"{hub}MC_VM_SYSTEM_APERTURE_HIGH_ADDR") + 1 << APERTURE_SHIFT
        if self._vmid == 0 and low <= address & ADDRESS_MASK < high:
            return self._through_aperture(address, low, high)
        return self._through_tables(address)

    def _through_aperture(self, address: int, low: int, high: int) -> Mapping:
        """VMID 0 reaches VRAM, and through the AGP window the bus, without page tables."""
        get, place, everything = self._registers.get, address & ADDRESS_MASK, READ_WRITE | Access.EXECUTE
        mc = f"{self._hub}MC_VM_"
        base, end = get(mc + "FB_LOCATION_BASE") << FB_SHIFT, get(mc + "FB_LOCATION_TOP") + 1 << FB_SHIFT
        if base <= place < end:
            return self._in_vram(address, place - base, place - max(low, base), min(high, end) - place, everything)
        base, end = get(mc + "AGP_BOT") << FB_SHIFT, get(mc + "AGP_TOP") + 1 << FB_SHIFT
        if base <= place < end:
            dma = place - base + (get(mc + "AGP_BASE") << FB_SHIFT)
            return self._on_bus(address, dma, place - max(low, base), min(high, end) - place, everything)
        raise Miss("RANGE", "the system aperture has neither VRAM nor the AGP window there", mistake=False)

    def _through_tables(self, address: int) -> Mapping:
        registers, context, hub = self._registers, self._context, self._hub
        if not registers.field(f"{context}_CNTL", "ENABLE_CONTEXT"):
            aperture = "" if self._vmid else "the address is outside the system aperture, and "
            raise Miss("RANGE", f"{aperture}{context}_CNTL.ENABLE_CONTEXT is clear ({self._source}_gart_enable)")
        if not registers.field(f"{hub}VM_L2_CNTL", "ENABLE_L2_CACHE"):
            raise Miss("RANGE", f"{hub}VM_L2_CNTL.ENABLE_L2_CACHE is clear ({self._source}_init_cache_regs)")
        if registers.field(f"{context}_CNTL", "PAGE_TABLE_BLOCK_SIZE"):
            raise Miss("PDE0", f"the mock does not model {context}_CNTL.PAGE_TABLE_BLOCK_SIZE")
        start = self._table_register("START") << PAGE_SHIFT
        span = (self._table_register("END") + 1 << PAGE_SHIFT) - start
        offset = (address & ADDRESS_MASK) - start
        if not 0 <= offset < span:
            raise Miss("RANGE", f"{context} covers only {start:#x} to {start + span:#x}", mistake=False)
        leaf = self._find_leaf(offset, span)
        first, last = self._run(leaf, offset, span)
        within = offset % (1 << leaf.shift)
        below = ((leaf.position - first) << leaf.shift) + within
        above = min(((last - leaf.position) << leaf.shift) - within, span - offset)
        entry = leaf.entry
        permissions = Access(sum(access for bit, access in _PERMISSIONS if entry & bit))
        if not entry & vm.AMDGPU_PTE_SYSTEM:
            physical = leaf.target(offset) - (registers.get(f"{hub}MC_VM_FB_OFFSET") << FB_SHIFT)
            return self._in_vram(address, physical, below, above, permissions)
        if not entry & vm.AMDGPU_PTE_SNOOPED:
            raise Miss("VALID", f"the entry {entry:#x} maps cached host memory unsnooped (amdgpu_ttm_tt_pde_flags)")
        return self._on_bus(address, leaf.target(offset), below, above, permissions)

    def _table_register(self, which: str) -> int:
        name = f"{self._context}_PAGE_TABLE_{which}_ADDR"
        return self._registers.pair(f"{name}_LO32", f"{name}_HI32")

    def _find_leaf(self, offset: int, span: int) -> _Leaf:
        entry = self._table_register("BASE")
        if not entry & vm.AMDGPU_PTE_VALID:
            raise Miss("PDE0", f"{self._context}_PAGE_TABLE_BASE_ADDR lacks the valid bit (amdgpu_gmc_pd_addr)")
        shift = PAGE_SHIFT + LEVEL_BITS * self._registers.field(f"{self._context}_CNTL", "PAGE_TABLE_DEPTH")
        # The root is as long as the context's range needs (amdgpu_vm_pt_num_entries).
        page, position = divmod(offset >> shift, ENTRIES)
        count = min(((span - 1) >> shift) + 1 - page * ENTRIES, ENTRIES)
        while True:
            table = (entry & TABLE_MASK) + page * ENTRIES * ENTRY_BYTES
            leaf = _Leaf(self._read_table(table, count, position, entry & vm.AMDGPU_PTE_SYSTEM), position, shift)
            entry = leaf.entry
            if not entry & vm.AMDGPU_PTE_VALID:
                kind = "VALID" if shift == PAGE_SHIFT or entry & self._leaf_bit else "PDE0"
                raise Miss(kind, f"entry {position} of the table at {table:#x} is not valid", mistake=False)
            if shift == PAGE_SHIFT and self._gfx12 and not entry & vm.AMDGPU_PTE_IS_PTE:
                raise Miss("VALID", f"the entry {entry:#x} lacks bit 63, which marks a page (AMDGPU_PTE_IS_PTE)")
            if shift == PAGE_SHIFT or entry & self._leaf_bit:
                return leaf
            if entry >> BLOCK_SIZE_SHIFTS[self._core.asic.generation] & FRAGMENT_MASK:
                raise Miss("PDE0", f"the directory entry {entry:#x} sets a block size, which the mock does not model")
            shift -= LEVEL_BITS
            page, position, count = 0, (offset >> shift) % ENTRIES, ENTRIES

    def _read_table(self, table: int, count: int, position: int, on_bus: int) -> Entries:
        size = count * ENTRY_BYTES
        flushes = self._core.counters.hdp_flushes  # Before the table, which the CPU may write and flush meanwhile.
        if on_bus:
            try:
                data = self._core.slot.bus.read(table, size)
            except DmaFault as fault:
                raise Miss("PDE0", f"a page table is out of reach: {fault}") from None
        else:
            reach = self._in_vram(0, table, 0, size, Access.READ)
            if reach.end < size:
                raise Miss("PDE0", f"the table at {table:#x} runs into VRAM that is not the driver's")
            data = ctypes.string_at(reach.host_address, size)
        entries = np.frombuffer(data, np.int64)
        if (entries == GARBAGE_ENTRY).any():
            raise Miss("PDE0", f"the table at {table:#x} still holds garbage: it was not cleared (amdgpu_vm_pt_clear)")
        if not on_bus:
            self._check_flushed(table, entries, position, flushes)
        return entries

    def _check_flushed(self, table: int, entries: Entries, position: int, flushes: int) -> None:
        """The CPU's writes reach the mock at once. But an entry that changed with no flush since betrays itself."""
        before, old = self._seen.get(table, (-1, entries))
        if before == flushes and len(old) == len(entries) and old[position] != entries[position]:
            raise Miss("VALID", f"the table at {table:#x} was written with no HDP flush since (amdgpu_vm_cpu_commit)")
        if len(self._seen) >= REMEMBERED:
            self._seen.clear()
        self._seen[table] = flushes, entries

    def _run(self, leaf: _Leaf, offset: int, span: int) -> tuple[int, int]:
        """The entries around a leaf that continue it and whose fragments tell the truth: the first, and the end."""
        entries, position, shift = leaf
        indices = _INDICES[: len(entries)]
        alike = (entries & ~(FRAGMENT_MASK << FRAGMENT_SHIFT)) - (indices << shift)
        first, last = stretch_around(alike == alike[position], position)
        # A fragment lets the TLB use this one entry for the whole aligned block around it (amdgpu_vm_pte_fragment).
        bits = np.maximum((entries >> FRAGMENT_SHIFT & FRAGMENT_MASK) - (shift - PAGE_SHIFT), 0)
        starts = indices >> bits << bits
        honest = (starts >= first) & (starts + (1 << bits) <= last)
        if honest[position]:
            return stretch_around(honest & (indices >= first) & (indices < last), position)
        size = 1 << int(bits[position]) + shift
        if (first, last) == (0, ENTRIES) and self._spans_tables(leaf, offset, size, span):
            return first, last
        raise Miss(
            "VALID",
            f"the entry {leaf.entry:#x} promises a fragment of {size} bytes, but the aligned block of that size "
            "is not all mapped, contiguous and alike (amdgpu_vm_pte_fragment)",
        )

    def _spans_tables(self, leaf: _Leaf, offset: int, size: int, span: int) -> bool:
        """Whether a fragment larger than a table holds at both of its ends."""
        distance = leaf.target(offset) - offset
        try:
            ends = offset & -size, offset | size - 1
            return all(end < span and self._find_leaf(end, span).target(end) - end == distance for end in ends)
        except Miss:
            return False

    def _in_vram(self, address: int, physical: int, below: int, above: int, permissions: Access) -> Mapping:
        """`address` is at `physical`, and the same goes on for so many bytes below and above it."""
        vram, state = self._core.vram, self._core.state
        if not 0 <= physical < vram.size:
            raise Miss("VALID", f"{physical:#x} is beyond VRAM: entries hold offsets (amdgpu_gmc_vram_mc2pa)")
        below, above = min(below, physical), min(above, vram.size - physical)
        for start, end, owner in (
            (state["tmr start"], state["tmr end"], "the PSP's trusted region (psp_tmr_init)"),
            (state["reserved start"], vram.size, "what the boot firmware reserves (amdgpu_ttm_init_fw_resv_region)"),
        ):
            if physical >= end:
                below = min(below, physical - end)
            elif physical < start:
                above = min(above, start - physical)
            else:
                raise Miss("VALID", f"VRAM offset {physical:#x} lies in {owner}")
        return mapping_around(address, vram.address + physical, below, above, permissions)

    def _on_bus(self, address: int, dma: int, below: int, above: int, permissions: Access) -> Mapping:
        try:
            window = self._core.slot.bus.translate(dma)
        except DmaFault as fault:
            raise Miss("VALID", str(fault)) from None
        return self._in_window(address, window, dma, below, above, permissions)
