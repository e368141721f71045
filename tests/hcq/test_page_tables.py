"""The walker against a plain model, read back as hardware would: from the bytes in the tables."""

import random

import pytest

from baregpu.core.errors import OutOfMemory
from baregpu.core.units import GIB, KIB, MIB
from baregpu.hcq.page_tables import Format, Level, PageTables, TableMemory
from baregpu.hcq.ranges import RangeAllocator, Run

PAGE = 4 * KIB
TABLE, LEAF = 1, 2
FOUR_LEVELS = [Level(39, 9, False), Level(30, 9, True), Level(21, 9, True), Level(12, 9, True)]
UNEVEN_LEVELS = [
    Level(47, 2, False),
    Level(38, 9, False),
    Level(29, 9, False),
    Level(21, 8, True, 16),
    Level(12, 9, True),
]


class PlainFormat(Format):
    def __init__(self, levels):
        self.levels = levels

    def table_entry(self, depth, table):
        return table | TABLE

    def page_entry(self, depth, physical, fragment_shift, attributes):
        return attributes << 56 | physical | fragment_shift << 2 | LEAF


class Memory(TableMemory):
    def __init__(self, tables=4096):
        self.content = bytearray(b"\xff" * (tables * PAGE))
        self.room = RangeAllocator(0, tables * PAGE)
        self.flushed = True

    def allocate(self, size):
        return self.room.allocate(size, PAGE).address

    def free(self, address, size):
        assert self.flushed
        self.room.free(Run(address, size))
        self.content[address : address + size] = b"\xff" * size

    def write(self, address, entries):
        self.content[address : address + len(entries)] = entries
        self.flushed = False

    def flush(self):
        self.flushed = True


class Machine:
    def __init__(self, levels=FOUR_LEVELS, tables=4096):
        self.levels, self.memory = levels, Memory(tables)
        self.tables = PageTables(PlainFormat(levels), self.memory)
        self.room_when_empty = self.memory.room.free_bytes

    def walk(self, virtual):
        """(physical address, attributes, fragment size, page size), or None."""
        table = self.tables.root
        for level in self.levels:
            at = table + (virtual >> level.shift) % (1 << level.index_bits) * level.entry_bytes
            entry = int.from_bytes(self.memory.content[at : at + level.entry_bytes], "little")
            table = entry % (1 << 56) // PAGE * PAGE
            if entry % 4 == LEAF:
                assert level.holds_pages
                return table + virtual % (1 << level.shift), entry >> 56, 1 << (entry >> 2) % 64, 1 << level.shift
            if entry == 0:
                return None
            assert entry % 4 == TABLE
        raise AssertionError("a table below the last level")


def modelled(model, virtual):
    """(physical address, attributes, the virtual range that is contiguous with it), or None."""
    for start, (runs, attributes) in model.items():
        for physical, size in runs:
            if start <= virtual < start + size:
                return physical + virtual - start, attributes, Run(start, size)
            start += size
    return None


@pytest.mark.parametrize("levels", [FOUR_LEVELS, UNEVEN_LEVELS])
@pytest.mark.parametrize("seed", range(6))
def test_random_maps_and_unmaps_follow_the_model(levels, seed):
    chance, machine, model, probes = random.Random(seed), Machine(levels), {}, []

    def aligned(limit):
        unit = chance.choice([PAGE, 64 * KIB, 2 * MIB, GIB])
        return chance.randrange(limit // unit) * unit

    for _ in range(60):
        if model and chance.random() < 0.4:
            machine.tables.unmap(start := chance.choice(list(model)))
            del model[start]
        else:
            start, runs = chance.choice([0, 510 * GIB]) + aligned(4 * GIB), []
            for number in range(chance.randint(1, 3)):
                runs.append((number * 64 * GIB + aligned(8 * GIB), PAGE * chance.choice([1, 17, 512, 1024, 1300])))
            if chance.random() < 0.1:
                start, runs = start - start % (2 * MIB), [(aligned(8 * GIB) // GIB * GIB, GIB)]
            end = start + sum(size for _, size in runs)
            if any(other < end and start < other + sum(s for _, s in model[other][0]) for other in model):
                with pytest.raises(ValueError, match="overlap"):
                    machine.tables.map(start, runs, 0)
                continue
            model[start] = runs, chance.randrange(256)
            machine.tables.map(start, *model[start])
            probes += [max(start - 1, 0), start, end - 1, end, *(chance.randrange(start, end) for _ in range(4))]
        assert machine.memory.flushed
        for virtual in probes[-8:] + chance.sample(probes, min(len(probes), 60)):
            found, wanted = machine.walk(virtual), modelled(model, virtual)
            assert (found and found[:2]) == (wanted and wanted[:2])
            if found:
                physical, _, fragment, page = found
                assert fragment >= page
                assert physical % fragment == virtual % fragment
                assert wanted[2].address <= virtual - virtual % fragment <= wanted[2].end - fragment
    for start in model:
        machine.tables.unmap(start)
    assert machine.memory.room.free_bytes == machine.room_when_empty


def test_two_mebibytes_at_an_odd_address_beside_one_page():
    machine = Machine()
    machine.tables.map(0x10000, [(0x7000, PAGE)], 1)
    machine.tables.map(0x11000, [(2 * MIB, 2 * MIB)], 2)
    assert machine.walk(0x10000) == (0x7000, 1, PAGE, PAGE)
    for offset in range(0, 2 * MIB, PAGE):
        assert machine.walk(0x11000 + offset) == (2 * MIB + offset, 2, PAGE, PAGE)


def test_a_gibibyte_takes_few_entries():
    machine = Machine()
    machine.tables.map(GIB + 2 * MIB, [(6 * MIB, GIB)], 0)
    assert machine.tables.entries_written == 512 + 3
    machine.tables.map(8 * GIB, [(4 * GIB + offset, MIB) for offset in range(0, GIB, MIB)], 0)
    assert machine.tables.entries_written == 512 + 3 + 1


def test_a_map_that_runs_out_of_tables_leaves_nothing():
    machine = Machine(tables=6)
    with pytest.raises(OutOfMemory):
        machine.tables.map(PAGE, [(0, 16 * MIB)], 0)
    assert machine.walk(PAGE) is None
    assert machine.memory.room.free_bytes == machine.room_when_empty
    machine.tables.map(0, [(0, 16 * MIB)], 0)


def test_a_map_that_is_interrupted_after_a_write_leaves_nothing():
    machine = Machine()
    machine.tables.map(0, [(0, PAGE)], 0)

    def write_then_interrupt(address, entries):
        del machine.memory.write
        machine.memory.write(address, entries)
        raise KeyboardInterrupt

    machine.memory.write = write_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        machine.tables.map(PAGE, [(MIB, PAGE)], 0)
    assert machine.walk(0) is not None
    assert machine.walk(PAGE) is None


@pytest.mark.parametrize(
    ("virtual", "runs"),
    [(1, [(0, PAGE)]), (0, [(1, PAGE)]), (0, [(0, 1)]), (0, []), (-PAGE, [(0, PAGE)]), (1 << 48, [(0, PAGE)])],
)
def test_bad_mappings_are_refused(virtual, runs):
    with pytest.raises(ValueError, match="mapping"):
        Machine().tables.map(virtual, runs, 0)


def test_a_mapping_whose_flush_is_interrupted_is_taken_back(monkeypatch):
    machine = Machine()

    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(machine.memory, "flush", interrupt)
    with pytest.raises(KeyboardInterrupt):
        machine.tables.map(GIB, [(0, PAGE)], 0)
    assert machine.walk(GIB) is None
    assert machine.memory.room.free_bytes == machine.room_when_empty
