"""NVIDIA's page tables, and the TLBs that cache them (nouveau's vmmgp100.c, vmmgh100.c and vmmtu102.c).

Version 2, of Ampere and Ada, translates 49 bits. Version 3, from Hopper on, translates 57.
"""

from abc import abstractmethod
from typing import NamedTuple

from baregpu.autogen import nv_mmu as mmu
from baregpu.autogen import nv_regs as regs
from baregpu.core.units import GIB, MIB
from baregpu.drivers.nv.pci.vram import Vram
from baregpu.hcq.bare_memory import SMALL_PAGE_BYTES
from baregpu.hcq.page_tables import Format, Level, PageTables, TableMemory
from baregpu.hcq.ranges import RangeAllocator, Run

PAGE_SHIFT = 12
BIG_TABLE_SHIFT = 8
"""A table of 64 KiB pages has 32 entries, and is aligned only to its 256 bytes."""
SERVER_RANGE = Run(4 * GIB, 512 * MIB)
"""Addresses that the GSP maps for itself, in a space that it does not take as externally owned."""

LOWER_LEVELS = (
    Level(38, 9, False),
    SERVER_LEVEL := Level(29, 9, False),
    DUAL_LEVEL := Level(21, 8, True, entry_bytes=16),
    BIG_LEVEL := Level(16, 5, True, beside_next=True),
    Level(PAGE_SHIFT, 9, True),
)


class Page(NamedTuple):
    on_bus: bool = False
    """In host memory or a peer's BAR. The L2 does not cache it, for nothing would tell it of other writers."""
    privileged: bool = False
    """Out of a kernel's reach."""
    read_only: bool = False


class Entries(Format[Page]):
    """Tables lie in VRAM. No page is compressed or tiled, and none is looked up through ATS."""

    address_shift: int
    """How far a PTE's address field lies to the right of the address."""

    def __init__(self) -> None:
        self._flags: dict[Page, int] = {}

    def page_entry(self, depth: int, physical: int, fragment_shift: int, attributes: Page) -> int:
        if attributes not in self._flags:
            self._flags[attributes] = self.flags(attributes)
        return physical >> self.address_shift | self._flags[attributes]

    @abstractmethod
    def flags(self, page: Page) -> int:
        """A PTE without its address."""


class Version2(Entries):
    levels = (Level(47, 2, False), *LOWER_LEVELS)
    address_shift = PAGE_SHIFT - mmu.VER2_PTE["ADDRESS_SYS"].shift

    def table_entry(self, depth: int, table: int) -> int:
        if self.levels[depth] is DUAL_LEVEL:
            return mmu.VER2_DUAL_PDE.encode(APERTURE_BIG="VIDEO_MEMORY", ADDRESS_BIG_VID=table >> BIG_TABLE_SHIFT)
        if self.levels[depth] is BIG_LEVEL:
            return mmu.VER2_DUAL_PDE.encode(APERTURE_SMALL="VIDEO_MEMORY", ADDRESS_SMALL_VID=table >> PAGE_SHIFT)
        return mmu.VER2_PDE.encode(APERTURE="VIDEO_MEMORY", ADDRESS_VID=table >> PAGE_SHIFT)

    def flags(self, page: Page) -> int:
        return mmu.VER2_PTE.encode(
            VALID=1,
            APERTURE=_aperture(page),
            VOL=page.on_bus,
            PRIVILEGE=page.privileged,
            READ_ONLY=page.read_only,
            KIND=mmu.NV_MMU_PTE_KIND_GENERIC_MEMORY,
        )


class Version3(Entries):
    levels = (Level(56, 1, False), Level(47, 9, False), *LOWER_LEVELS)
    address_shift = PAGE_SHIFT - mmu.VER3_PTE["ADDRESS"].shift

    def table_entry(self, depth: int, table: int) -> int:
        control = "VALID_CACHED_ATS_NOT_ALLOWED"
        if self.levels[depth] is DUAL_LEVEL:
            return mmu.VER3_DUAL_PDE.encode(
                APERTURE_BIG="VIDEO_MEMORY", PCF_BIG=control, ADDRESS_BIG=table >> BIG_TABLE_SHIFT
            )
        if self.levels[depth] is BIG_LEVEL:
            return mmu.VER3_DUAL_PDE.encode(
                APERTURE_SMALL="VIDEO_MEMORY", PCF_SMALL=control, ADDRESS_SMALL=table >> PAGE_SHIFT
            )
        return mmu.VER3_PDE.encode(APERTURE="VIDEO_MEMORY", PCF=control, ADDRESS=table >> PAGE_SHIFT)

    def flags(self, page: Page) -> int:
        user = "PRIVILEGE" if page.privileged else "REGULAR"
        access = "RO" if page.read_only else "RW"
        caching = "UNCACHED" if page.on_bus else "CACHED"
        return mmu.VER3_PTE.encode(
            VALID=1,
            APERTURE=_aperture(page),
            PCF=f"{user}_{access}_ATOMIC_{caching}_ACD",  # ACD: without access counters
            KIND=mmu.NV_MMU_PTE_KIND_GENERIC_MEMORY,
        )


def _aperture(page: Page) -> str:
    return "SYSTEM_COHERENT_MEMORY" if page.on_bus else "VIDEO_MEMORY"


class TablePool(TableMemory):
    """The tables of one address space, in a part of VRAM that the BAR shows."""

    def __init__(self, vram: Vram, ranges: RangeAllocator) -> None:
        self._vram = vram
        self._ranges = ranges
        self._tables: dict[int, Run] = {}
        """The root comes first."""

    def allocate(self, size: int) -> int:
        whole = size if size == 1 << BIG_TABLE_SHIFT else SMALL_PAGE_BYTES
        run = self._ranges.allocate(whole, whole)
        self._tables[run.address] = run
        return run.address

    def free(self, address: int, size: int) -> None:
        self._ranges.free(self._tables.pop(address))

    def free_all(self) -> None:
        while self._tables:
            self._ranges.free(self._tables.popitem()[1])

    def write(self, address: int, entries: bytes) -> None:
        self._vram.store_entries(address, entries)

    def flush(self) -> None:
        """In kgmmuInvalidateTlb_GM107's order. The barrier is tinygrad's: NVIDIA's driver needs it only on Turing."""
        mmio, invalidate = self._vram.mmio, regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE
        root = regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE_PDB
        upper, lower = divmod(next(iter(self._tables)) >> PAGE_SHIFT, 1 << root["ADDR"].width)
        self._vram.flush()
        mmio.wait(invalidate, what="an earlier TLB invalidation", TRIGGER=0)  # Ctrl-C may have ended its wait.
        mmio.write(root, APERTURE="VID_MEM", ADDR=lower)
        mmio.write(regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE_UPPER_PDB, ADDR=upper)
        mmio.write(invalidate, ALL_VA=1, SYS_MEMBAR=1, TRIGGER=1)
        mmio.wait(invalidate, what="the TLB invalidation", TRIGGER=0)


class Directory(NamedTuple):
    address: int
    size: int
    shift: int


class Tables(PageTables[Page]):
    """The caller holds the card's lock."""

    def __init__(self, vram: Vram, pool: RangeAllocator) -> None:
        self._pool = TablePool(vram, pool)
        super().__init__(Version3() if vram.version == 3 else Version2(), self._pool)
        self.root_entries = 1 << self._levels[0].index_bits
        vram.flush()

    def server_levels(self) -> list[Directory]:
        """The directories above `SERVER_RANGE`, from the root down. The GSP writes the last one's entry for it."""
        tables = self.lend(self._levels.index(SERVER_LEVEL), SERVER_RANGE.address)
        return [
            Directory(table, self._table_bytes(depth), self._levels[depth].shift) for depth, table in enumerate(tables)
        ]

    def destroy(self) -> None:
        """Once the GSP has freed the address space that used these tables, and all its channels."""
        self._pool.write(self.root, bytes(self._table_bytes(0)))
        self._pool.flush()
        self._pool.free_all()
