"""Writes the kernels of a `LoopSchedule`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from baregpu.compiler.index import Dim, Shape, capacity, flatten, unflatten
from baregpu.compiler.templates.schedule import GPU_BLOCK, power_of_two_above
from baregpu.compiler.templates.teams import combine_lanes, combine_neighbours
from baregpu.compiler.tile.expr import TRUE, Array, Expr, all_of, below, lanes, load, nth, part, where
from baregpu.compiler.tile.functions import compute
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div

if TYPE_CHECKING:
    from baregpu.compiler.templates.loops import LoopSchedule

GPU_PARTIAL_TOTALS = 8
"""Enough to keep a thread's arithmetic busy. More would take registers, and time to combine."""


def _partial_totals(fused: Fused, splits: int) -> Workspace:
    assert fused.reduction is not None
    return Workspace("partial totals", fused.reduction.dtype, splits * capacity(fused.shape))


def combine_splits(fused: Fused, splits: int) -> TileKernel:
    """Always in the same order, so that a result does not depend on which workgroup came first."""
    count = capacity(fused.shape)
    threads = min(count, GPU_BLOCK)
    kernel = TileKernel(f"combine_{fused.name}", (ceil_div(count, threads), 1, 1), (threads, 1, 1))
    kernel.auxiliary = True
    elements, parts = fused.bind(kernel), kernel.workspace(_partial_totals(fused, splits))
    place = kernel.group() * threads + kernel.thread()
    indices = unflatten(place, fused.shape)
    with kernel.when(all_of([below(place, count), inside(indices, fused.shape)])):
        total = load(parts, place)
        for split in range(1, splits):
            total = compute(elements.op, total, load(parts, split * count + place))
        elements.finish(indices, total)
    return kernel


class LoopKernel:
    def __init__(self, fused: Fused, schedule: LoopSchedule, chip: Chip) -> None:
        self.fused = fused
        self.schedule = schedule
        self.extents = schedule.extents(fused.shape)
        self.items = math.prod(self.extents)
        grid = (ceil_div(self.items, schedule.items_per_group * schedule.items_per_thread), schedule.splits, 1)
        self.kernel = TileKernel(fused.name, grid, (schedule.items_per_group * schedule.team, 1, 1))
        self.elements = fused.bind(self.kernel)
        self.parts: Array | None = None
        if schedule.splits > 1:
            self.parts = self.kernel.workspace(_partial_totals(fused, schedule.splits), writable=True)
        self.lane = self.kernel.lane(schedule.width)
        self.slots = math.prod(schedule.tile)
        self.along_rows = schedule.vector_axis is None
        if self.along_rows:
            self.seat, self.member = unflatten(self.kernel.thread(), (schedule.items_per_group, schedule.team))
        else:
            self.member, self.seat = unflatten(self.kernel.thread(), (schedule.team, schedule.items_per_group))
        parts = max(GPU_PARTIAL_TOTALS // power_of_two_above(self.slots), 1)
        folded = self.along_rows and chip.vendor != "cpu" and schedule.width > parts
        self.total_lane = self.kernel.lane(parts) if folded else self.lane
        self.wave_size = chip.wave_size
        shuffles = self.along_rows and chip.shuffles and not chip.plain_kernels
        self.shuffled = min(schedule.team, chip.wave_size) if shuffles else 1
        """So many members of a team combine their parts by shuffles; the rest is done in shared memory."""

    def build(self) -> TileKernel:
        kernel, schedule = self.kernel, self.schedule
        with kernel.loop(schedule.items_per_thread) as turn:
            item = (kernel.group() * schedule.items_per_thread + turn) * schedule.items_per_group + self.seat
            corner = tuple(at * schedule.span(axis) for axis, at in enumerate(unflatten(item, self.extents)))
            wanted = all_of([below(item, self.items), inside(corner, self.fused.shape)])
            if self.fused.reduction is None:
                with kernel.when(wanted):
                    self.elements.finish(self.indices(corner, (0,) * len(corner)))
            elif schedule.team == self.shuffled and self.shuffled in (1, self.wave_size):
                with kernel.when(wanted):
                    self.finish(corner, self.reduce(corner, TRUE))
            else:
                # Threads with nothing to do must still reach their wave's shuffles, and the barriers.
                totals = self.reduce(corner, wanted)
                if schedule.team > self.shuffled:
                    totals = self.combine_in_shared(totals)
                with kernel.when(wanted):
                    self.finish(corner, totals)
        return kernel

    def indices(self, corner: Shape, offsets: Shape) -> Shape:
        return tuple(
            start + (offset * self.schedule.width + self.lane.index if axis == self.schedule.vector_axis else offset)
            for axis, (start, offset) in enumerate(zip(corner, offsets, strict=True))
        )

    @contextlib.contextmanager
    def each_slot(self) -> Iterator[tuple[Dim, Shape]]:
        with contextlib.ExitStack() as loops:
            offsets = tuple(loops.enter_context(self.kernel.loop(size, unrolled=True)) for size in self.schedule.tile)
            yield flatten(offsets, self.schedule.tile), offsets

    def reduce(self, corner: Shape, wanted: Expr) -> Array:
        """Registers with this thread's totals, or its wave's. In a round, each thread takes a vector or a pair."""
        kernel, schedule, depth = self.kernel, self.schedule, self.fused.depth
        totals = kernel.registers(self.elements.reduction.dtype, self.slots, self.total_lane)
        with self.each_slot() as (slot, _):
            kernel.store(totals, slot, self.elements.identity())
        threads, own = schedule.team * schedule.splits, kernel.group(1) * schedule.team + self.member
        stride = threads * (schedule.width if self.along_rows else 1) * (2 if schedule.gap else 1)
        turns, left = depth // (stride * schedule.unroll), depth % (stride * schedule.unroll)
        with kernel.when(wanted):
            with kernel.loop(turns) as turn, kernel.loop(schedule.unroll, unrolled=True) as inner:
                self.take(corner, totals, self.start((turn * schedule.unroll + inner) * threads + own), TRUE)
            with kernel.loop((left + stride - 1) // stride) as rest:
                exact = isinstance(left, int) and left % stride == 0
                mask = TRUE if exact else below(self.start(rest * threads + own), left)
                step = self.start((turns * schedule.unroll + rest) * threads + own)
                # One branch around all the loads, where the whole vector agrees, lets them overlap.
                uniform = not lanes(mask.variables)
                with kernel.when(mask if uniform else TRUE):
                    self.take(corner, totals, step, TRUE if uniform else mask)
        return self.combine_in_wave(totals) if self.along_rows else totals

    def start(self, number: Dim) -> Dim:
        """The steps in a vector, or in the first of a pair."""
        width, gap = self.schedule.width, self.schedule.gap
        if not self.along_rows:
            return number
        if not gap:
            return number * width + self.lane.index
        return number // (gap // width) * 2 * gap + number % (gap // width) * width + self.lane.index

    def take(self, corner: Shape, totals: Array, start: Dim, mask: Expr) -> None:
        kernel, narrow = self.kernel, self.total_lane
        with kernel.loop(2 if self.schedule.gap else 1, unrolled=True) as second, self.each_slot() as (slot, offsets):
            factors = self.elements.factors(self.indices(corner, offsets), start + second * self.schedule.gap, mask)
            with kernel.loop(self.schedule.width // (narrow.hi + 1), unrolled=True) as piece:
                if narrow is not self.lane:
                    at = piece * (narrow.hi + 1) + narrow.index
                    mask, *factors = (self.piece_of(each, at) for each in (mask, *factors))
                total = load(totals, slot)
                kernel.store(totals, slot, where(mask, self.elements.accumulate(total, factors), total))

    def piece_of(self, value: Expr, at: Dim) -> Expr:
        return part(value, self.lane, at) if self.lane in value.variables else value

    def combine_in_wave(self, vectors: Array) -> Array:
        totals, op = self.kernel.registers(vectors.dtype, self.slots), self.elements.op
        with self.each_slot() as (slot, _):
            total = combine_lanes(self.kernel, op, load(vectors, slot), self.total_lane)
            self.kernel.store(totals, slot, combine_neighbours(op, total, self.shuffled))
        return totals

    def combine_in_shared(self, totals: Array) -> Array:
        kernel, schedule = self.kernel, self.schedule
        parts, width = schedule.team // self.shuffled, 1 if self.along_rows else schedule.width
        layout = (parts, self.slots, schedule.items_per_group, width)
        shared = kernel.shared(totals.dtype, math.prod(layout))
        lane = 0 if self.along_rows else self.lane.index
        with kernel.when(below(self.member % self.shuffled, 1)), self.each_slot() as (slot, _):
            place = flatten((self.member // self.shuffled, slot, self.seat, lane), layout)
            kernel.store(shared, place, load(totals, slot))
        kernel.barrier()
        with kernel.when(below(self.member, self.slots)):
            with self.each_slot() as (slot, _):
                kernel.store(totals, slot, self.elements.identity())
            with kernel.loop(parts) as number, self.each_slot() as (slot, _):
                other = load(shared, flatten((number, slot, self.seat, lane), layout))
                kernel.store(totals, slot, compute(self.elements.op, load(totals, slot), other))
        if schedule.items_per_thread > 1:
            kernel.barrier()
        return totals

    def finish(self, corner: Shape, totals: Array) -> None:
        """The team's members take one slot each, so the code after the reduction is written only once."""
        kernel, shape = self.kernel, self.fused.shape
        with kernel.loop(ceil_div(self.slots, self.schedule.team)) as turn:
            slot = turn * self.schedule.team + self.member
            total = nth(slot, [load(totals, number) for number in range(self.slots)])
            indices = self.indices(corner, unflatten(slot, self.schedule.tile))
            with kernel.when(below(slot, self.slots)):
                if self.parts is None:
                    self.elements.finish(indices, total)
                else:
                    place = kernel.group(1) * capacity(shape) + flatten(indices, shape)
                    kernel.store(self.parts, place, total, inside(indices, shape))
