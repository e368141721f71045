"""One page directory's view of memory. The formats are dev_mmu.h's; kern_gmmu_fmt_{gp10x,gh10x}.c give the levels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from baregpu.autogen import nv_mmu
from baregpu.core.registers import BitFields
from baregpu.mockgpu.memory import Access, Mapping
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory, Unreachable
from baregpu.mockgpu.pci.tlb import GARBAGE_ENTRY, Miss, Tlb, mapping_around, stretch_around

SMALL_SHIFT, BIG_SHIFT, DUAL_SHIFT, LARGEST_SHIFT = 12, 16, 21, 29
"""Of the bytes that an entry maps. A dual entry points to a table of small pages and to one of big pages."""
BIG_TABLE_SHIFT = 8
ENTRY_BYTES = 8
PLAIN_KINDS = (nv_mmu.NV_MMU_PTE_KIND_PITCH, nv_mmu.NV_MMU_PTE_KIND_GENERIC_MEMORY)
DIRECTORY_APERTURES = (None, Aperture.VRAM, Aperture.SYSTEM, Aperture.SYSTEM)
PAGE_APERTURES = (Aperture.VRAM, None, Aperture.SYSTEM, Aperture.SYSTEM)
NOT_COHERENT = 3
PCF_PRIVILEGE, PCF_READ_ONLY, PCF_NO_SMALL_PAGES = 2, 4, 3

Entries = npt.NDArray[np.uint64]


class Format(NamedTuple):
    version: int
    address_bits: int
    directory_shifts: tuple[int, ...]
    """From the root down to the level above the dual entries."""
    page: BitFields
    directory: BitFields
    dual: BitFields

    def table(self, layout: BitFields, entry: int, which: str = "") -> tuple[Aperture, int] | None:
        """Where a directory entry points, or half of a dual one."""
        if (aperture := DIRECTORY_APERTURES[layout[f"APERTURE{which}"].decode(entry)]) is None:
            return None
        width = "" if self.version == 3 else "_VID" if aperture is Aperture.VRAM else "_SYS"
        shift = BIG_TABLE_SHIFT if which == "_BIG" else SMALL_SHIFT
        return aperture, layout[f"ADDRESS{which}{width}"].decode(entry) << shift

    def is_privileged(self, entry: int) -> bool:
        return bool(
            self.page["PCF"].decode(entry) & PCF_PRIVILEGE if self.version == 3 else self._bit("PRIVILEGE", entry)
        )

    def is_read_only(self, entry: int) -> bool:
        return bool(
            self.page["PCF"].decode(entry) & PCF_READ_ONLY if self.version == 3 else self._bit("READ_ONLY", entry)
        )

    def hides_small_pages(self, invalid: int) -> bool:
        """What unmapped_pte_* make for a big page, in uvm_pascal_mmu.c and uvm_hopper_mmu.c."""
        return (
            self.page["PCF"].decode(invalid) == PCF_NO_SMALL_PAGES if self.version == 3 else self.is_privileged(invalid)
        )

    def _bit(self, name: str, entry: int) -> int:
        return self.page[name].decode(entry)


FORMATS = {
    2: Format(2, 49, (47, 38, 29), nv_mmu.VER2_PTE, nv_mmu.VER2_PDE, nv_mmu.VER2_DUAL_PDE),
    3: Format(3, 57, (56, 47, 38, 29), nv_mmu.VER3_PTE, nv_mmu.VER3_PDE, nv_mmu.VER3_DUAL_PDE),
}


class _Leaf(NamedTuple):
    entries: Entries
    """The table that has it."""
    position: int
    shift: int

    @property
    def entry(self) -> int:
        return int(self.entries[self.position])

    @property
    def is_valid(self) -> bool:
        """In a directory, the same bit tells a page from a table."""
        return bool(self.entry & 1)


class Translator(Tlb):
    """A miss's kind is that of NV_PFAULT_FAULT_TYPE_*."""

    def __init__(
        self, gpu: int, memory: PhysicalMemory, version: int, root: tuple[Aperture, int], check: Callable[[], None]
    ) -> None:
        """`check` may raise Miss before each walk."""
        super().__init__(gpu)
        self._memory, self._format, self._root, self._check = memory, FORMATS[version], root, check

    def resolve(self, address: int) -> tuple[Aperture, int]:
        """As firmware would, with every privilege and no TLB. Raises Miss."""
        return self._target(self._find_leaf(address), address)

    def _translate(self, address: int) -> Mapping:
        self._check()
        leaf, form = self._find_leaf(address), self._format
        aperture, physical = self._target(leaf, address)
        if form.is_privileged(leaf.entry):
            raise Miss("PRIV_VIOLATION", "the page is for privileged channels", mistake=False)
        if (kind := form.page["KIND"].decode(leaf.entry)) not in PLAIN_KINDS:
            raise Miss("UNSUPPORTED_KIND", f"the page's kind {kind:#x} is for depth or compression, or is invalid")
        try:
            window = self._memory.window(aperture, physical)
        except Unreachable as error:
            raise Miss("REGION_VIOLATION", str(error)) from None
        if form.page["APERTURE"].decode(leaf.entry) == NOT_COHERENT and window.place < 0:
            raise Miss("UNSUPPORTED_APERTURE", "the page is cached host memory, but is not snooped (gf100_vmm_aper)")
        first, last = self._run(leaf)
        within = address % (1 << leaf.shift)
        below, above = ((leaf.position - first) << leaf.shift) + within, ((last - leaf.position) << leaf.shift) - within
        allowed = Access.READ | Access.EXECUTE | (0 if form.is_read_only(leaf.entry) else Access.WRITE)
        if aperture is Aperture.SYSTEM:
            return self._in_window(address, window, physical, below, above, allowed)
        below, above = min(below, physical - window.start), min(above, window.end - physical)
        return mapping_around(address, window.host_address + physical - window.start, below, above, allowed)

    def _target(self, leaf: _Leaf, address: int) -> tuple[Aperture, int]:
        page, size = self._format.page, 1 << leaf.shift
        if (aperture := PAGE_APERTURES[page["APERTURE"].decode(leaf.entry)]) is None:
            raise Miss("UNSUPPORTED_APERTURE", "no peer has been set up for the peer aperture (kbusCreateP2PMapping)")
        start = page["ADDRESS_VID" if aperture is Aperture.VRAM else "ADDRESS_SYS"].decode(leaf.entry) << SMALL_SHIFT
        if start % size:
            raise Miss("PTE", f"a page of {size:#x} bytes starts at {start:#x} (uvm_mmu.h, make_pte)")
        return aperture, start + address % size

    def _run(self, leaf: _Leaf) -> tuple[int, int]:
        """The entries around a leaf that continue it: the first, and the end."""
        step = self._format.page["ADDRESS_SYS"].encode(1 << leaf.shift - SMALL_SHIFT)
        alike = leaf.entries - np.arange(len(leaf.entries), dtype=np.uint64) * np.uint64(step)
        return stretch_around(alike == alike[leaf.position], leaf.position)

    def _find_leaf(self, address: int) -> _Leaf:
        form = self._format
        if address >> form.address_bits:
            raise Miss("VA_LIMIT_VIOLATION", f"addresses have {form.address_bits} bits", mistake=False)
        table, above = self._root, form.address_bits
        for shift in form.directory_shifts:
            leaf = self._entry(table, address, shift, above)
            if leaf.is_valid:
                if shift > LARGEST_SHIFT:
                    raise Miss("PDE", f"the entry {leaf.entry:#x} is a page, which no directory of its level can hold")
                return leaf
            if (following := form.table(form.directory, leaf.entry)) is None:
                raise Miss("PDE", f"the directory at {table[1]:#x} has no entry {leaf.position}", mistake=False)
            table, above = following, shift
        halves = self._read_table(table, 2 << above - DUAL_SHIFT)
        leaf = _Leaf(halves[::2], address % (1 << above) >> DUAL_SHIFT, DUAL_SHIFT)
        return (
            leaf if leaf.is_valid else self._below_dual(int(halves[2 * leaf.position + 1]) << 64 | leaf.entry, address)
        )

    def _below_dual(self, dual: int, address: int) -> _Leaf:
        form = self._format
        big, small = (
            None
            if (table := form.table(form.dual, dual, which)) is None
            else self._entry(table, address, shift, DUAL_SHIFT)
            for which, shift in (("_BIG", BIG_SHIFT), ("_SMALL", SMALL_SHIFT))
        )
        if big is None and small is None:
            raise Miss("PDE", "the dual entry has neither table", mistake=False)
        if big is not None and not big.is_valid and form.hides_small_pages(big.entry):
            small = None
        valid = [leaf for leaf in (big, small) if leaf is not None and leaf.is_valid]
        if not valid:
            raise Miss("PTE", "the page's entry is not valid", mistake=False)
        if len(valid) > 1:
            raise Miss("PTE", "both a big page and a small one are valid there (nvkm_vmm_ref_sptes)")
        return valid[0]

    def _entry(self, table: tuple[Aperture, int], address: int, shift: int, above: int) -> _Leaf:
        return _Leaf(self._read_table(table, 1 << above - shift), address % (1 << above) >> shift, shift)

    def _read_table(self, table: tuple[Aperture, int], count: int) -> Entries:
        try:
            entries = np.frombuffer(self._memory.read(*table, count * ENTRY_BYTES), np.uint64)
        except Unreachable as error:
            raise Miss("PDE", f"a page table is out of reach: {error}") from None
        if (entries == GARBAGE_ENTRY).any():
            raise Miss("PDE", f"the table at {table[1]:#x} still holds garbage: it was not cleared (nvkm_mmu_ptc_get)")
        return entries
