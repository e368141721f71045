"""The template for elementwise kernels, reductions, matrix-vector products and the cpu's matmul."""

import contextlib
import math
from collections.abc import Iterator

from baregpu.compiler.index import Dim, Shape, flatten, unflatten
from baregpu.compiler.tile.expr import TRUE, Array, Expr, Lane, all_of, below, load, part, where
from baregpu.compiler.tile.functions import compute, shuffle
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.schedule import LoopSchedule
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div


def build_loops(fused: Fused, schedule: LoopSchedule, chip: Chip) -> TileKernel:
    return _Loops(fused, schedule, chip).build()


class _Loops:
    def __init__(self, fused: Fused, schedule: LoopSchedule, chip: Chip) -> None:
        self.fused = fused
        self.schedule = schedule
        self.extents = schedule.extents(fused.shape)
        self.items = math.prod(self.extents)
        groups = ceil_div(self.items, schedule.items_per_group * schedule.items_per_thread)
        self.kernel = TileKernel(fused.name, (groups, 1, 1), (schedule.items_per_group * schedule.team, 1, 1))
        self.elements = fused.bind(self.kernel)
        self.lane = self.kernel.lane(schedule.width)
        self.slots = math.prod(schedule.tile)
        self.along_rows = schedule.vector_axis is None
        if self.along_rows:
            self.seat, self.member = unflatten(self.kernel.thread(), (schedule.items_per_group, schedule.team))
        else:
            self.member, self.seat = unflatten(self.kernel.thread(), (schedule.team, schedule.items_per_group))
        self.wave_size = chip.wave_size
        self.shuffled = min(schedule.team, chip.wave_size) if self.along_rows and not chip.plain_kernels else 1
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
        """Registers with this thread's totals, or its wave's."""
        kernel, elements, depth = self.kernel, self.elements, self.fused.depth
        totals = kernel.registers(elements.reduction.dtype, self.slots, self.lane)
        with self.each_slot() as (slot, _):
            kernel.store(totals, slot, elements.identity())
        stride = self.schedule.team * (self.schedule.width if self.along_rows else 1)
        own = self.member * self.schedule.width + self.lane.index if self.along_rows else self.member

        def take_step(step: Dim, mask: Expr) -> None:
            with self.each_slot() as (slot, offsets):
                total = load(totals, slot)
                factors = elements.factors(self.indices(corner, offsets), step, mask)
                kernel.store(totals, slot, where(mask, elements.accumulate(total, factors), total))

        with kernel.when(wanted):
            with kernel.loop(depth // stride) as turn:
                take_step(turn * stride + own, TRUE)
            with kernel.when(below(0, depth % stride)):
                take_step(depth // stride * stride + own, below(own, depth % stride))
        return self.combine_in_wave(totals) if self.along_rows else totals

    def combine_in_wave(self, vectors: Array) -> Array:
        totals = self.kernel.registers(vectors.dtype, self.slots)
        with self.each_slot() as (slot, _):
            total = self.combine_lanes(load(vectors, slot), self.lane)
            for level in range(self.shuffled.bit_length() - 1):
                total = compute(self.elements.op, total, shuffle(total, 1 << level))
            self.kernel.store(totals, slot, total)
        return totals

    def combine_lanes(self, vector: Expr, lane: Lane) -> Expr:
        while lane.hi:
            half = self.kernel.lane((lane.hi + 1) // 2)
            low, high = part(vector, lane, half.index), part(vector, lane, half.index + half.hi + 1)
            vector, lane = compute(self.elements.op, low, high), half
        return vector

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
        with self.kernel.loop(ceil_div(self.slots, self.schedule.team)) as turn:
            slot = turn * self.schedule.team + self.member
            total = load(totals, self.slots - 1)
            for number in reversed(range(self.slots - 1)):
                total = where(below(slot, number + 1), load(totals, number), total)
            with self.kernel.when(below(slot, self.slots)):
                self.elements.finish(self.indices(corner, unflatten(slot, self.schedule.tile)), total)
