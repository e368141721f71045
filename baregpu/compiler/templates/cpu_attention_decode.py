"""Attention on cpu for a few queries, as in decoding: keys and values are read once, in place, along their width."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from baregpu.compiler.graph.attention import Attention
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, flatten, unflatten, upper
from baregpu.compiler.ops import Op
from baregpu.compiler.templates import microkernel
from baregpu.compiler.templates.attention_operands import (
    Sizes,
    settled_peak,
    settled_total,
    training_problem,
    weight,
)
from baregpu.compiler.templates.cpu_attention_blocks import (
    MAX_BLOCK,
    MAX_SPLITS,
    Block,
    Workgroup,
    cpu_operands,
    splits_for,
)
from baregpu.compiler.templates.packing import pieces
from baregpu.compiler.templates.schedule import Schedule
from baregpu.compiler.templates.teams import combine_lanes
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import Expr, Lane, below, constant, load, part, where
from baregpu.compiler.tile.functions import convert
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.maths.floats import at_least
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.core.chips import Chip
from baregpu.core.units import align_up

FEW_QUERIES = 0.75
"""Of a vector's lanes. With more, vectors along the queries are full enough to be quicker."""
MAX_ROWS = 128
"""Queries times the heads that share their keys."""
KEYS = 128
PEAK, TOTAL, FADING, STATES = range(4)


@dataclass(frozen=True)
class CpuDecodeSchedule(Schedule):
    """A workgroup takes all the queries that share one head's keys past every `splits`-th block of those."""

    keys: int
    splits: int = 1

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "CpuDecodeSchedule | None":
        if (given := cpu_operands(fused, chip, Attention)) is None:
            return None
        sizes = Sizes.of(given)
        schedule = cls(KEYS, splits_for(capacity(sizes.batch), upper(sizes.keys) // KEYS))
        few = upper(sizes.queries) <= FEW_QUERIES * microkernel.vector_lanes(given.working)
        return schedule if few and schedule.problem(fused, chip) is None else None

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if (given := cpu_operands(fused, chip, Attention)) is None or capacity(given.rows[-2:]) > MAX_ROWS:
            return f"it serves attention's forward pass on cpu, with up to {MAX_ROWS} queries for each head of keys"
        if not 0 < self.keys <= MAX_BLOCK or self.keys % microkernel.vector_lanes(given.working):
            return f"a block has whole vectors of keys, and at most {MAX_BLOCK} keys"
        return training_problem(fused) if 1 <= self.splits <= MAX_SPLITS else f"the keys are split in 1 to {MAX_SPLITS}"

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator["CpuDecodeSchedule"]:
        yield from (replace(self, keys=keys) for keys in (self.keys // 2, self.keys * 2))
        yield replace(self, splits=2 * self.splits)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        decode = _Decode(fused, self)
        return [decode.build(), *([_combine(fused, decode.workspace, decode.layout)] if self.splits > 1 else [])]


class _Decode(Workgroup):
    def __init__(self, fused: Fused, schedule: CpuDecodeSchedule) -> None:
        super().__init__(fused, (*fused.root.sources[0].shape[:-3], schedule.splits))
        sizes, self.schedule, self.batch = self.sizes, schedule, self.item[:-1]
        self.rows = sizes.group * upper(sizes.queries)
        self.tile = microkernel.register_tile(self.dtype, self.rows, sizes.value_width)
        self.padded = align_up(self.rows, self.tile.rows)
        self.queries, self.scores = self.block(self.rows, sizes.width), self.block(self.padded, schedule.keys)
        self.outputs = self.block(self.padded, align_up(sizes.value_width, self.tile.columns))
        self.states = self.block(self.padded, STATES)
        self.layout = (*sizes.batch, self.rows, schedule.splits, self.outputs.columns + self.lanes)
        """Each split's output, before its division, and then its peak and its total."""
        self.workspace = Workspace("splits", self.dtype, capacity(self.layout))

    def row(self, number: Dim) -> Shape:
        return (*self.batch, *unflatten(number, self.given.rows[-2:]))

    def existing(self, source: Node, key: Dim, column: Dim) -> Expr:
        """Of a key that is known to exist."""
        within = below(column, source.shape[-1])
        found = convert(self.reader.elements.read(source, (*self.batch, key, column), within), self.dtype)
        return where(within, found, found.like(0))

    def build(self) -> TileKernel:
        kernel, reader, schedule, split = self.kernel, self.reader, self.schedule, self.item[-1]

        def scaled(number: Dim, column: Dim) -> Expr:
            return reader.widened(self.given.query, (*self.row(number), column)) * reader.scale

        with kernel.when(self.exists):
            self.fill(self.queries, self.rows, scaled)
            self.fill(self.outputs, self.padded, 0)
            least, zero = constant(-math.inf, self.dtype), constant(0, self.dtype)
            self.fill(self.states, self.padded, lambda _, column: where(below(column, TOTAL), least, zero))
            self.fill(self.scores._replace(start=self.rows * self.scores.columns), self.padded - self.rows, 0)
            seen = reader.keys_seen_by_any(self.sizes.queries)
            with kernel.loop(pieces(pieces(seen, schedule.keys) - split, schedule.splits)) as turn:
                start = (turn * schedule.splits + split) * schedule.keys
                self.take_keys(start, clamped(seen - start, schedule.keys))
            with kernel.loop(self.rows) as number:
                (self.finish if schedule.splits == 1 else self.hand_over)(number)
        return kernel

    def take_keys(self, start: Dim, count: Dim) -> None:
        with self.kernel.loop(pieces(count, self.lanes)) as chunk, self.kernel.loop(self.rows) as number:
            self.score(number, start, chunk * self.lanes, count)
        with self.kernel.loop(self.rows) as number:
            self.weigh(number, start, count)
        self.multiply(
            self.tile,
            (self.rows, self.sizes.value_width, count),
            self.scores.at,
            lambda key, column: self.existing(self.given.value, start + key, column),
            self.outputs,
            lambda number, column: self.outputs.at(number, column) * self.states.at(number, FADING),
        )

    def score(self, number: Dim, start: Dim, first: Dim, count: Dim) -> None:
        """One vector of scores. Each key gives a vector of terms, and they are summed across their lanes together."""
        kernel, terms, total = self.kernel, self.block(1, self.lanes), self.kernel.registers(self.dtype, 1, self.lane)
        present = clamped(count - first, self.lanes)
        with kernel.when(below(present, self.lanes)):
            self.fill(terms, self.lanes, 0)
        with kernel.loop(present) as key:
            kernel.store(total, 0, constant(0, self.dtype))
            with self.each_vector(self.sizes.width) as column:
                factor = self.existing(self.given.key, start + first + key, column)
                kernel.store(total, 0, self.queries.at(number, column).times_plus(factor, load(total, 0)))
            self.put(terms)(key, self.lane.index, load(total, 0))
        key = first + self.lane.index
        sums = _row_sums([terms.at(each, self.lane.index) for each in range(self.lanes)], self.lane)
        self.put(self.scores)(number, key, self.reader.score(sums, self.row(number), start + key))

    def weigh(self, number: Dim, start: Dim, count: Dim) -> None:
        kernel, scores, states = self.kernel, self.scores, self.states
        vector, peak = kernel.registers(self.dtype, 1, self.lane), kernel.registers(self.dtype)
        kernel.store(vector, 0, states.at(number, PEAK))
        with self.each_vector(count) as key:
            kernel.store(vector, 0, at_least(load(vector, 0), scores.at(number, key)))
        kernel.store(peak, 0, combine_lanes(kernel, Op.MAXIMUM, load(vector, 0), self.lane))
        settled = settled_peak(load(peak, 0))
        self.put(states)(number, FADING, weight(states.at(number, PEAK), settled))
        self.put(states)(number, PEAK, load(peak, 0))
        kernel.store(vector, 0, settled.like(0))
        with self.each_vector(count) as key:
            own = weight(scores.at(number, key), settled)
            kernel.store(vector, 0, load(vector, 0) + own)
            self.put(scores)(number, key, self.reader.dropped(own, self.row(number), start + key))
        added = combine_lanes(kernel, Op.ADD, load(vector, 0), self.lane)
        self.put(states)(number, TOTAL, states.at(number, TOTAL).times_plus(states.at(number, FADING), added))

    def finish(self, number: Dim) -> None:
        row, total = self.row(number), settled_total(self.states.at(number, TOTAL))
        with self.each_vector(self.sizes.value_width) as column:
            self.reader.write(0, (*row, column), self.outputs.at(number, column) / total)
        self.reader.write(1, row, settled_peak(self.states.at(number, PEAK)))
        self.reader.write(2, row, total)

    def hand_over(self, number: Dim) -> None:
        start = flatten((*self.batch, number, self.item[-1], 0), self.layout)
        put = self.put(Block(self.kernel.workspace(self.workspace, writable=True), 0, start))
        with self.each_vector(self.sizes.value_width) as column:
            put(0, column, self.outputs.at(number, column))
        for state in (PEAK, TOTAL):
            put(0, self.outputs.columns + state, self.states.at(number, state))


def _row_sums(rows: list[Expr], lane: Lane) -> Expr:
    """The sums of as many vectors as there are lanes, as one vector. Each round folds two vectors into one."""
    while half := len(rows) // 2:
        odd = lane.index // half % 2
        even, partner = below(odd, 1), lane.index + half - odd * (2 * half)
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [where(even, a, b) + part(where(even, b, a), lane, partner) for a, b in pairs]
    return rows[0]


def _combine(fused: Fused, workspace: Workspace, layout: Shape) -> TileKernel:
    *batch, rows, splits, columns = layout
    group = Workgroup(fused, tuple(batch), "combine_")
    kernel, reader, state = group.kernel, group.reader, columns - group.lanes
    kernel.auxiliary = True
    array, shares = kernel.workspace(workspace), group.block(1, upper(splits))
    sums, vector = kernel.registers(group.dtype, 2), kernel.registers(group.dtype, 1, group.lane)
    with kernel.when(group.exists), kernel.loop(rows) as number:
        parts = Block(array, upper(columns), flatten((*group.item, number, 0, 0), layout))
        row = (*group.item, *unflatten(number, group.given.rows[-2:]))
        kernel.store(sums, PEAK, constant(-math.inf, group.dtype))
        kernel.store(sums, TOTAL, constant(0, group.dtype))
        with kernel.loop(splits) as split:
            kernel.store(sums, PEAK, at_least(load(sums, PEAK), parts.at(split, state + PEAK)))
        peak, total = settled_peak(load(sums, PEAK)), settled_total(load(sums, TOTAL))
        with kernel.loop(splits) as split:
            group.put(shares)(0, split, weight(parts.at(split, state + PEAK), peak))
            kernel.store(sums, TOTAL, shares.at(0, split).times_plus(parts.at(split, state + TOTAL), load(sums, TOTAL)))
        with group.each_vector(group.sizes.value_width) as column:
            kernel.store(vector, 0, total.like(0))
            with kernel.loop(splits) as split:
                kernel.store(vector, 0, shares.at(0, split).times_plus(parts.at(split, column), load(vector, 0)))
            reader.write(0, (*row, column), load(vector, 0) / total)
        reader.write(1, row, peak)
        reader.write(2, row, total)
    return kernel
