"""Generates the check of several cells at once. It settles the usual cases, and leaves the rest to conflicts.py."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import U64, Value, where
from baregpu.mockgpu.sanitizer.cells import BLOCK_CELLS, Cell, Routine, Side
from baregpu.mockgpu.sanitizer.state import CELL_BYTES, CLOCK, LANE, SERIAL, SLOPE, WAVE, Distance

THREAD_BITS = WAVE.at(-1) | SLOPE.at(-1) | LANE.at(-1)


class Block(NamedTuple):
    place: Value  # Its offset in an array
    inside: Value  # Which of its cells the range touches

    def load(self, cells: Value) -> Cell:
        words = cells.builder.load(cells + self.place, U64, 2 * BLOCK_CELLS)
        return Cell(*(words.shuffle(range(first, words.lanes, 2)) for first in (0, 1)))

    def store(self, cells: Value, chosen: Value, new: Cell, old: Cell) -> None:
        owners, stamps = (where(chosen & self.inside, *pair) for pair in zip(new, old, strict=True))
        order = [cell + half for cell in range(BLOCK_CELLS) for half in (0, BLOCK_CELLS)]
        cells.builder.store(cells + self.place, owners.shuffle(order, stamps))

    def any(self, condition: Value) -> Value:
        return (condition & self.inside).to_mask().ne(0)


@contextmanager
def each_block(b: Routine, first: Value, last: Value) -> Iterator[Block]:
    with b.between(first >> BLOCK_CELLS.bit_length() - 1, (last >> BLOCK_CELLS.bit_length() - 1) + 1) as block:
        indexes = b.vector(range(BLOCK_CELLS), U64).signed + block * BLOCK_CELLS
        yield Block(block * (BLOCK_CELLS * CELL_BYTES), (indexes >= first) & (indexes <= last))


class Estimates(NamedTuple):
    """From the access `own`. `settled` is the serial number of an operation that is known to come first."""

    own: Cell
    passed: Value
    synced: Value
    settled: Value | None  # None in shared memory, where any other owner has ended

    def distances(self, cells: Cell) -> Value:
        """Never too small. OPERATIONS only means that the cell is another operation's."""
        time, difference = CLOCK.of(cells.stamp).signed, cells.stamp ^ self.own.stamp
        in_wave = (time >= self.synced) & (difference & THREAD_BITS).ne(0)
        in_group = where(WAVE.of(difference).eq(0), in_wave.to(U64) * Distance.LANES, Distance.WAVES)
        in_group = where(time < self.passed, Distance.ORDERED, in_group)
        beyond: Value | int = Distance.ORDERED
        if self.settled is not None:
            serial = SERIAL.of(cells.owner)
            is_past = serial.eq(self.settled) | serial.eq(0)
            beyond = where(
                serial.eq(SERIAL.of(self.own.owner)), Distance.GROUPS, (~is_past).to(U64) * Distance.OPERATIONS
            )
        return where(cells.owner.eq(self.own.owner), in_group, beyond).signed

    def record(self, side: Side, block: Block, shared: bool, unsettled: str) -> None:
        b, cells = side.b, side.page[side.name]
        last = block.load(cells)
        distances = self.distances(last)
        with b.when(block.any(distances.ne(Distance.ORDERED))):
            others = side.other_cells(shared)
            other = block.load(others)
            rivals = self.distances(other)
            is_foreign = distances.eq(Distance.OPERATIONS) | rivals.eq(Distance.OPERATIONS)
            b.jump_if(block.any(is_foreign) | b.watcher["acquired"].ne(0), unsettled, rarely=True)
            block.store(others, distances > rivals, last, other)
        block.store(cells, block.inside, self.own, last)
