"""The mock's walk of NVIDIA's page tables, on tables built by hand from the bit positions in dev_mmu.h."""

import struct
from types import SimpleNamespace

import pytest

from baregpu.core.units import KIB, MIB
from baregpu.mockgpu.diagnostics import KernelLog
from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory, Unreachable
from baregpu.mockgpu.nv.pci.walker import Translator
from baregpu.mockgpu.pages import GARBAGE_WORD
from baregpu.mockgpu.pci.bus import Bus, DmaWindow, Domain
from baregpu.mockgpu.pci.storage import Storage
from baregpu.mockgpu.pci.vram import Vram

VRAM_BYTES, WPR2 = 1024 * MIB, range(900 * MIB, 902 * MIB)
HOST, BAR1 = 0x4000_0000_0000, range(0x20_0000_0000, 0x20_1000_0000)
BASE = 0x12_4000_0000
COHERENT, NOT_COHERENT, PEER = 2, 3, 1


class Tables:
    def __init__(self, version):
        self.version, self.vram, self.host = version, Vram(VRAM_BYTES, Storage(None)), Vram(2 * MIB, Storage(None))
        domain = Domain("nothing is there")
        domain.add([DmaWindow(HOST, HOST + 2 * MIB, self.host.address)])
        bus = Bus("card", KernelLog(), domain)
        bus.connect(SimpleNamespace(bus_master=True, change_listeners=[]))
        self.memory = PhysicalMemory(self.vram, bus, lambda: BAR1, lambda: WPR2)
        self.space = Translator(0, self.memory, version, (Aperture.VRAM, 0), lambda: None)
        self.tables = {}

    def address_field(self, address):
        return address >> 4 if self.version == 2 else address

    def page(self, physical, aperture=0, kind=6, read_only=False, privileged=False):
        flags = read_only << 6 | privileged << 5 | kind << 56
        if self.version == 3:
            flags = (read_only << 2 | privileged << 1) << 3 | kind << 8
        return 1 | aperture << 1 | self.address_field(physical) | flags

    def below(self, place):
        """The table that the entry at `place` points to."""
        if place not in self.tables:
            self.tables[place] = (len(self.tables) + 1) * 4 * KIB
            self.vram.write(place, struct.pack("Q", 1 << 1 | self.address_field(self.tables[place])))
        return self.tables[place]

    def put(self, address, shift, entry):
        table = 0
        for level in (56, 47, 38, 29)[self.version == 2 :]:
            place = table + (address >> level & 511) * 8
            table = self.below(place) if level > shift else None
        if shift <= 21:
            place = table + (address >> 21 & 255) * 16
        if shift < 21:
            place = self.below(place + 8 * (shift == 12)) + (address % (2 * MIB) >> shift) * 8
        self.vram.write(place, struct.pack("Q", entry))

    def miss(self, address, access=Access.READ):
        with pytest.raises(MemoryFault):
            self.space.find(address, access)
        return self.space.misses.get(address)


@pytest.fixture(params=[2, 3])
def tables(request):
    return Tables(request.param)


@pytest.mark.parametrize("shift", [12, 16, 21, 29])
def test_each_size_of_page(tables, shift):
    tables.put(BASE, shift, tables.page(512 * MIB))
    tables.space.write(BASE + 4091, b"hello")
    assert tables.vram.read(512 * MIB + 4091, 5) == b"hello"
    assert tables.space.resolve(BASE + (1 << shift) - 1) == (Aperture.VRAM, 512 * MIB + (1 << shift) - 1)
    assert not tables.miss(BASE + (1 << shift)).mistake


def test_a_mapping_covers_just_the_pages_that_continue_each_other(tables):
    for number, page in enumerate([7, 8, 9, 10, 3]):
        tables.put(BASE + number * 4 * KIB, 12, tables.page(MIB + page * 4 * KIB, read_only=page == 7))
    assert tables.space.find(BASE + 8 * KIB, Access.WRITE)[:2] == (BASE + 4 * KIB, BASE + 16 * KIB)
    assert tables.space.find(BASE, Access.READ)[:2] == (BASE, BASE + 4 * KIB)
    assert tables.miss(BASE, Access.WRITE) is None


def test_the_tlb_is_stale_until_it_is_cleared(tables):
    tables.put(BASE, 21, tables.page(2 * MIB))
    tables.space.store32(BASE, 5)
    tables.put(BASE, 21, 0)
    assert tables.space.load32(BASE) == 5
    tables.space.clear()
    assert tables.miss(BASE).kind == "PDE"


def test_host_memory_and_the_cards_own_bar(tables):
    tables.put(BASE, 12, tables.page(HOST + 8 * KIB, COHERENT))
    tables.space.write(BASE, b"host")
    assert tables.host.read(8 * KIB, 4) == b"host"
    tables.space.forget_dma(HOST, 2 * MIB)
    assert not tables.space.known_spans(BASE, 4)
    tables.memory.write(Aperture.SYSTEM, BAR1.start + MIB, b"own")
    assert tables.vram.read(MIB, 3) == b"own"


@pytest.mark.parametrize(
    ("shift", "page", "kind", "reason"),
    [
        (12, {"physical": MIB, "privileged": True}, "PRIV_VIOLATION", "privileged"),
        (12, {"physical": MIB, "kind": 7}, "UNSUPPORTED_KIND", "0x7"),
        (12, {"physical": MIB, "aperture": PEER}, "UNSUPPORTED_APERTURE", "no peer"),
        (12, {"physical": HOST, "aperture": NOT_COHERENT}, "UNSUPPORTED_APERTURE", "not snooped"),
        (12, {"physical": HOST - MIB, "aperture": COHERENT}, "REGION_VIOLATION", "nothing is there"),
        (12, {"physical": WPR2.start}, "REGION_VIOLATION", "WPR2"),
        (12, {"physical": VRAM_BYTES}, "REGION_VIOLATION", "beyond"),
        (21, {"physical": MIB}, "PTE", "starts at 0x100000"),
    ],
)
def test_pages_that_fault(tables, shift, page, kind, reason):
    tables.put(BASE, shift, tables.page(**page))
    miss = tables.miss(BASE)
    assert miss.kind == kind and reason in str(miss)


def test_a_large_page_ends_at_wpr2(tables):
    tables.put(BASE, 29, tables.page(512 * MIB))
    assert tables.space.find(BASE, Access.READ).end == BASE + WPR2.start - 512 * MIB
    with pytest.raises(Unreachable):
        tables.memory.read(Aperture.VRAM, WPR2.start - 2, 4)


def test_big_and_small_pages_under_one_entry(tables):
    tables.put(BASE, 16, tables.page(MIB))
    for page in (0, 16, 32):
        tables.put(BASE + page * 4 * KIB, 12, tables.page(2 * MIB))
    tables.put(BASE + 128 * KIB, 16, 1 << 5 if tables.version == 2 else 3 << 3)
    assert "both" in str(tables.miss(BASE))
    assert tables.space.resolve(BASE + 64 * KIB) == (Aperture.VRAM, 2 * MIB)
    assert tables.miss(BASE + 128 * KIB).kind == "PTE"


def test_a_table_that_was_not_cleared(tables):
    tables.put(BASE, 12, tables.page(MIB))
    tables.put(BASE + MIB, 12, GARBAGE_WORD << 32 | GARBAGE_WORD)
    assert "garbage" in str(tables.miss(BASE))
