"""The bytes of the tables, against bit positions taken from nouveau and not from our bindings."""

import random
from unittest.mock import Mock

import pytest

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, KIB, MIB
from baregpu.drivers.nv.pci.memory import Memory
from baregpu.drivers.nv.pci.page_tables import Page, Tables
from baregpu.hcq.ranges import RangeAllocator, Run

POOL = 2 * MIB
UPPER_LEVELS = {2: [(47, 2), (38, 9), (29, 9)], 3: [(56, 1), (47, 9), (38, 9), (29, 9)]}


class Card:
    """As much of `Vram` as the tables use."""

    def __init__(self, version):
        self.version, self.mmio, self.content = version, Mock(), bytearray(b"\xff" * POOL)
        self.pool = RangeAllocator(0, POOL)
        self.tables = Tables(self, self.pool)

    def store_entries(self, offset, entries):
        self.content[offset : offset + len(entries)] = entries

    def flush(self):
        pass

    def word(self, address):
        return int.from_bytes(self.content[address : address + 8], "little")

    def target(self, entry, alignment=4 * KIB):
        address = entry % (1 << 54) << 4 if self.version == 2 else entry % (1 << 52)
        return address - address % alignment

    def entry(self, virtual):
        """The valid PTE for an address, and the size of its page; or None."""
        table = self.tables.root
        for shift, bits in UPPER_LEVELS[self.version]:
            entry = self.word(table + (virtual >> shift) % (1 << bits) * 8)
            if not entry:
                return None
            assert entry % 8 == 2  # A directory in VRAM
            table = self.target(entry)
        big, small = (self.word(table + (virtual >> 21) % 256 * 16 + half) for half in (0, 8))
        if big & 1:
            return big, 2 * MIB
        found = []
        for half, size, table_bytes in ((big, 64 * KIB, 256), (small, 4 * KIB, 4 * KIB)):
            if half:
                assert half % 8 == 2
                found.append((self.word(self.target(half, table_bytes) + virtual % (2 * MIB) // size * 8), size))
        valid = [each for each in found if each[0]]
        assert len(valid) <= 1
        return valid[0] if valid else None

    def translate(self, virtual):
        found = self.entry(virtual)
        return found and self.target(found[0]) + virtual % found[1]


@pytest.mark.parametrize(
    ("version", "page", "entry"),
    [
        (2, Page(), 0x0600_0000_1234_5001),
        (2, Page(on_bus=True), 0x0600_0000_1234_500D),
        (2, Page(privileged=True, read_only=True), 0x0600_0000_1234_5061),
        (3, Page(), 0x1_2345_0681),
        (3, Page(on_bus=True), 0x1_2345_068D),
        (3, Page(privileged=True, read_only=True), 0x1_2345_06B1),
    ],
)
def test_an_entry(version, page, entry):
    card = Card(version)
    card.tables.map(GIB, [(0x1_2345_0000, 4 * KIB)], page)
    assert card.entry(GIB) == (entry, 4 * KIB)


@pytest.mark.parametrize("version", [2, 3])
def test_each_part_gets_the_largest_page_that_fits(version):
    card = Card(version)
    card.tables.map(GIB, [(8 * GIB, 2 * MIB + 68 * KIB)], Page())
    sizes = [card.entry(GIB + offset)[1] for offset in (0, 2 * MIB, 2 * MIB + 64 * KIB)]
    assert sizes == [2 * MIB, 64 * KIB, 4 * KIB]
    assert card.entry(GIB + 2 * MIB + 68 * KIB) is None


@pytest.mark.parametrize(("version", "bits"), [(2, 49), (3, 57)])
def test_random_mappings_that_share_dual_entries(version, bits):
    chance, card, model = random.Random(version), Card(version), {}
    empty = card.pool.free_bytes
    bases = [0, (1 << bits) - 8 * MIB]
    for _ in range(120):
        unit = chance.choice([4 * KIB, 64 * KIB, 64 * KIB, 2 * MIB])
        size = unit * chance.randint(1, 2)
        start = chance.choice(bases) + chance.randrange((8 * MIB - size) // unit + 1) * unit
        clashes = [other for other, (_, length) in model.items() if other < start + size and start < other + length]
        for other in clashes:
            card.tables.unmap(other)
            assert card.translate(other) is card.translate(other + model.pop(other)[1] - 1) is None
        model[start] = chance.randrange(64 * GIB // unit) * unit, size
        card.tables.map(start, [model[start]], Page())
        for other, (physical, length) in model.items():
            offset = chance.randrange(length)
            assert card.translate(other + offset) == physical + offset
    for start in model:
        card.tables.unmap(start)
    assert card.pool.free_bytes == empty
    with pytest.raises(ValueError, match="leave the address space"):
        card.tables.map(1 << bits, [(0, 4 * KIB)], Page())


@pytest.mark.parametrize("version", [2, 3])
def test_directories_lent_to_the_gsp_stay_until_the_space_is_destroyed(version):
    card = Card(version)
    levels = card.tables.server_levels()
    assert [(level.shift, level.size) for level in levels] == [(at, 8 << bits) for at, bits in UPPER_LEVELS[version]]
    card.tables.map(32 * GIB, [(0, 4 * KIB)], Page())
    card.tables.unmap(32 * GIB)
    addresses = [level.address for level in levels]
    assert [card.tables.root, *(card.target(card.word(address)) for address in addresses[:-1])] == addresses
    card.tables.destroy()
    assert card.pool.free_bytes == POOL


@pytest.mark.parametrize("regions", [[(0, 2 * GIB)], [(0, 0)], [(0, 512 * MIB), (256 * MIB, 512 * MIB)]])
def test_nonsense_from_the_gsp_is_refused(regions):
    with pytest.raises(DeviceUnavailable, match="the GSP offers VRAM from"):
        Memory(Mock(size=GIB), [Run(*region) for region in regions])


def test_a_bar_that_shows_none_of_the_usable_vram_names_the_remedy():
    with pytest.raises(DeviceUnavailable, match=r"no room there for page tables; enable Above 4G"):
        Memory(Mock(size=GIB, visible=256 * MIB), [Run(256 * MIB, 512 * MIB)])
