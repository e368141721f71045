"""Writes the kernel of a `RowSchedule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from baregpu.compiler.graph.build import identity, position_dtype
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, flatten, lower, unflatten, upper
from baregpu.compiler.ops import Op
from baregpu.compiler.templates.passes import REGISTERS, Passes
from baregpu.compiler.templates.teams import combine_lanes, combine_neighbours
from baregpu.compiler.tile.expr import (
    TRUE,
    Array,
    Computed,
    Expr,
    Form,
    all_of,
    below,
    constant,
    index_value,
    join,
    lanes,
    load,
    part,
    where,
)
from baregpu.compiler.tile.functions import compute
from baregpu.compiler.tile.fused import Fused, operation, reshaped
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div

if TYPE_CHECKING:
    from baregpu.compiler.templates.rows import RowSchedule

Visit = Callable[[Callable[[Node], Expr], Dim, Dim, Expr], None]
"""Takes what gives a node's value at a place in the row, the number of an accumulator, that place, and its mask."""


class RowKernel:
    def __init__(self, fused: Fused, schedule: RowSchedule, chip: Chip) -> None:
        self.fused, self.schedule, self.passes = fused, schedule, Passes(fused)
        self.along, self.across = schedule.vector_shape(self.passes)
        self.items = schedule.items(self.passes)
        groups = ceil_div(self.items, schedule.rows_per_group * schedule.rows_per_team)
        kernel = self.kernel = TileKernel(fused.name, (groups, 1, 1), (schedule.rows_per_group * schedule.team, 1, 1))
        self.elements, self.lane = fused.bind(kernel), kernel.lane(schedule.width)
        self.in_row: Dim = self.lane.index if self.across == 1 else 0
        self.beside: Dim = self.lane.index - self.in_row
        seating = (schedule.rows_per_group // schedule.abreast, schedule.team, schedule.abreast)
        band, self.member, self.neighbour = unflatten(kernel.thread(), seating)
        self.seat = band * schedule.abreast + self.neighbour
        self.shuffled = schedule.in_wave(chip)
        self.wave_size = chip.wave_size
        self.accumulators = schedule.unroll if chip.vendor == "cpu" and schedule.keep != REGISTERS else 1
        """The cpu has no other waves to run while it waits for an addition."""
        self.kept = self.passes.kept(schedule.keep, chip)
        self.known: dict[Node, Expr] = {}
        """Values for the whole row."""

    def storage(self, each: Node) -> Array:
        if self.schedule.keep == REGISTERS:
            return self.kernel.zeros(each.dtype, self.schedule.vectors(self.passes), self.lane)
        return self.kernel.shared(each.dtype, self.schedule.rows_per_group * upper(self.fused.depth) * self.across)

    def build(self) -> TileKernel:
        kernel, schedule = self.kernel, self.schedule
        with kernel.loop(schedule.rows_per_team) as turn:
            wanted = self.locate((kernel.group() * schedule.rows_per_team + turn) * schedule.rows_per_group + self.seat)
            self.stores = {each: self.storage(each) for each in self.kept}
            # A team that has no row must still reach the shuffles of a wave that it shares.
            shares_wave = schedule.team > 1 and self.shuffled < self.wave_size
            self.wanted = wanted if shares_wave else TRUE
            with kernel.when(TRUE if shares_wave else wanted):
                for number, reductions in enumerate(self.passes.reductions):
                    self.reduce(number, reductions)
                self.finish()
                if schedule.team > self.shuffled and schedule.rows_per_team > 1:
                    kernel.barrier()
        return kernel

    def locate(self, item: Dim) -> Expr:
        """Finds the row, or the rows of a vector's elements, and gives whether there may be any."""
        passes, shape = self.passes, self.fused.shape
        self.outer, vector = unflatten(item, (passes.rows // passes.spacing, ceil_div(passes.spacing, self.across)))
        if not isinstance(vector, int):
            # Opaque, or its remainders would simplify, and no longer join with its quotients into one address.
            vector = Computed(index_value(vector, position_dtype(upper(vector))), upper(vector)).index
        self.inner = vector * self.across + self.beside
        row = zip(self.indices(0, 1, shape), shape, strict=True)
        conditions = [below(item, self.items), below(self.inner, passes.spacing)]
        conditions += [below(index, size) for index, size in row if not isinstance(size, int)]
        self.present = all_of(each for each in conditions if lanes(each.variables))
        return all_of(each for each in conditions if not lanes(each.variables))

    def indices(self, column: Dim, count: int, shape: Shape) -> Shape:
        """In a node of `shape`, which has `count` values for each row."""
        spacing = self.passes.spacing
        return reshaped((self.outer, column, self.inner), (self.passes.rows // spacing, count, spacing), shape)

    def reduce(self, number: int, reductions: list[Node]) -> None:
        kernel, terms = self.kernel, [self.passes.operands(each)[0] for each in reductions]
        self.hoist(terms)
        totals = [kernel.registers(each.dtype, self.accumulators, self.lane) for each in reductions]
        for each, array in zip(reductions, totals, strict=True):
            with kernel.loop(self.accumulators, unrolled=True) as slot:
                kernel.store(array, slot, constant(identity(each.arg, each.dtype), each.dtype))

        def accumulate(value: Callable[[Node], Expr], slot: Dim, _: Dim, mask: Expr) -> None:
            for each, term, array in zip(reductions, terms, totals, strict=True):
                total = load(array, slot)
                kernel.store(array, slot, where(mask, compute(each.arg, total, value(term)), total))

        self.sweep(number, accumulate)
        for each, array in zip(reductions, totals, strict=True):
            total = load(array, 0)
            for slot in range(1, self.accumulators):
                total = compute(each.arg, total, load(array, slot))
            if self.across == 1:
                total = combine_lanes(kernel, each.arg, total, self.lane)
            self.remember(each, self.combine_members(each.arg, total, self.shuffled))
        if self.schedule.team > self.shuffled:
            self.combine_waves(reductions)

    def combine_members(self, op: Op, total: Expr, members: int) -> Expr:
        if members == 1:
            return total
        rows = [part(total, self.lane, at) for at in range(self.across)] if self.across > 1 else [total]
        return join([combine_neighbours(op, each, members, self.schedule.abreast) for each in rows], self.lane)

    def combine_waves(self, reductions: list[Node]) -> None:
        kernel, waves = self.kernel, self.schedule.team // self.shuffled
        layout, readers = (waves, self.schedule.rows_per_group, self.across), min(waves, self.shuffled)

        def place(wave: Dim) -> Dim:
            return flatten((wave, self.seat, self.beside), layout)

        parts = [kernel.shared(each.dtype, capacity(layout)) for each in reductions]
        with kernel.when(below(self.member % self.shuffled, 1)):
            for each, shared in zip(reductions, parts, strict=True):
                kernel.store(shared, place(self.member // self.shuffled), self.known[each])
        kernel.barrier()
        for each, shared in zip(reductions, parts, strict=True):
            total, *others = (load(shared, place(first + self.member % readers)) for first in range(0, waves, readers))
            for other in others:
                total = compute(each.arg, total, other)
            self.remember(each, self.combine_members(each.arg, total, readers))

    def finish(self) -> None:
        shape, result, last = self.fused.value.shape, self.passes.result, len(self.passes.reductions)
        if not self.passes.fills_rows:
            with self.kernel.when(all_of([self.wanted, below(self.member, 1)])):
                value = self.values(last, 0, 0, TRUE)(result)
                self.elements.write(self.indices(0, 1, shape), shape, value, self.present)
            return

        def write(value: Callable[[Node], Expr], _: Dim, column: Dim, mask: Expr) -> None:
            indices = self.indices(column, upper(self.fused.depth), shape)
            self.elements.write(indices, shape, value(result), all_of([mask, self.present]))

        self.hoist([result])
        self.sweep(last, write)

    def remember(self, each: Node, value: Expr) -> None:
        self.known[each] = self.kernel.kept(value)

    def hoist(self, roots: list[Node]) -> None:
        value = self.values(0, 0, 0, self.wanted)
        for each in self.passes.row_values(roots):
            if each not in self.known and value(each).op is not Form.CONSTANT:
                self.remember(each, value(each))

    def sweep(self, number: int, visit: Visit) -> None:
        """One pass. Only the vectors that may reach past the end of the row are masked."""
        kernel, schedule, length = self.kernel, self.schedule, self.fused.depth
        stride = schedule.team * self.along
        own = self.member * self.along + self.in_row

        def take(vector: Dim, slot: Dim, mask: Expr) -> None:
            column = vector * stride + own
            value = self.values(number, vector, column, mask)
            for each, first in self.kept.items():
                if first == number:
                    index, guard = self.place(vector, column, mask)
                    kernel.store(self.stores[each], index, value(each), guard)
            visit(value, slot, column, mask)

        with kernel.when(self.wanted):
            if schedule.keep == REGISTERS:
                whole = lower(length) // stride
                with kernel.loop(whole, unrolled=True) as vector:
                    take(vector, 0, TRUE)
                with kernel.loop(schedule.vectors(self.passes) - whole, unrolled=True) as rest:
                    take(whole + rest, 0, below((whole + rest) * stride + own, length))
                return
            turns, left = length // (stride * schedule.unroll), length % (stride * schedule.unroll)
            with kernel.loop(turns) as turn, kernel.loop(schedule.unroll, unrolled=True) as slot:
                take(turn * schedule.unroll + slot, slot if self.accumulators > 1 else 0, TRUE)
            with kernel.loop((left + stride - 1) // stride) as rest:
                take(turns * schedule.unroll + rest, 0, below(rest * stride + own, left))

    def place(self, vector: Dim, column: Dim, mask: Expr) -> tuple[Dim, Expr]:
        """Where a kept value lies, and the mask for it. No thread reads another's, so no barrier is needed."""
        if self.schedule.keep == REGISTERS:
            return vector, TRUE
        abreast = self.schedule.abreast
        layout = (self.schedule.rows_per_group // abreast, upper(self.fused.depth), abreast, self.across)
        return flatten((self.seat // abreast, column, self.neighbour, self.beside), layout), mask

    def values(self, number: int, vector: Dim, column: Dim, mask: Expr) -> Callable[[Node], Expr]:
        """What gives each node's value at one place in the row, during pass `number`."""
        found = {
            each: load(self.stores[each], *self.place(vector, column, mask))
            for each, first in self.kept.items()
            if first < number
        } | self.known

        def value(each: Node) -> Expr:
            if each not in found:
                operands = [value(operand) for operand in self.passes.operands(each)]
                found[each] = operation(each, operands) if operands else self.leaf(each, column, mask)
            return found[each]

        return value

    def leaf(self, each: Node, column: Dim, mask: Expr) -> Expr:
        count = capacity(each.shape) // self.passes.rows
        indices = self.indices(column // (upper(self.fused.depth) // count) if count > 1 else 0, count, each.shape)
        return self.elements.read(each, indices, all_of([mask if count > 1 else self.wanted, self.present]))
