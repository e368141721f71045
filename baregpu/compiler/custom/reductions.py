"""Reduces a tile: within each thread, then across its wave by shuffles, then across waves in shared memory."""

import functools
import math

from baregpu.compiler.custom.layout import Digit, Layout, reduced_source, vector_width
from baregpu.compiler.custom.steps import squeezed
from baregpu.compiler.custom.tiles import Tiles
from baregpu.compiler.graph.build import identity
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Shape, flatten, unflatten
from baregpu.compiler.ops import Op
from baregpu.compiler.templates.teams import combine_lanes
from baregpu.compiler.tile.expr import Expr, Lane, all_of, constant, load, nth, part, vector_lane, where
from baregpu.compiler.tile.functions import compute, shuffle

CHAINS = 4
"""A cpu keeps so many vectors of totals along a row, since each step must wait for the one before."""


def reduce_tile(tiles: Tiles, each: Node) -> None:
    """Every thread that held a part of a row gets the row's total."""
    kernel, op, source = tiles.kernel, each.arg, reduced_source(each)
    kept = tiles.layouts.of(each)
    reduced = tuple(axis for axis in tiles.layouts.as_it_lies(source) if axis.size > 1)[len(squeezed(each.shape)) :]
    reduced = _in_chains(reduced) if tiles.alone else reduced
    distances = [digit.below << bit for axis in reduced for digit in axis.threads for bit in range(_bits(digit))]
    lane = vector_lane(max(vector_width(kept), vector_width(reduced)))
    with tiles.sweep(kept) as (outer, wanted):
        totals = kernel.registers(each.dtype, 1, lane)
        kernel.store(totals, 0, constant(identity(op, each.dtype), each.dtype))
        with tiles.sweep(reduced) as (inner, within):
            longer = iter([*(at for at, size in zip(outer, each.shape, strict=True) if size != 1), *inner])
            indices = tuple(0 if size == 1 else next(longer) for size in source.shape)
            value, total = tiles.reader().read(source, indices, all_of([wanted, within])), load(totals, 0)
            kernel.store(totals, 0, where(within, compute(op, total, value), total))
        total = load(totals, 0)
        if vector_width(reduced) > 1:
            total, lane = combine_lanes(kernel, op, total, lane), vector_lane(1)
        near = [distance for distance in distances if tiles.shuffles and distance < tiles.layouts.wave_size]
        tiles.write(each, outer, _across_wave(op, total, lane, near), wanted)
    if far := [Digit(2, 0, distance) for distance in distances if distance not in near]:
        _across_waves(tiles, each, kept, far)


def _bits(digit: Digit) -> int:
    return digit.values.bit_length() - 1


def _in_chains(layout: Layout) -> Layout:
    def widened(digit: Digit) -> Digit:
        return Digit(digit.values // CHAINS, digit.stride * CHAINS)

    return tuple(
        axis._replace(slots=(widened(axis.slots[0]),), width=axis.width * CHAINS)
        if axis.width > 1 and axis.size % (axis.width * CHAINS) == 0 and axis.size > axis.width * CHAINS
        else axis
        for axis in layout
    )


def _across_wave(op: Op, vector: Expr, lane: Lane, distances: list[int]) -> Expr:
    """A shuffle moves one element at a time."""

    def combined(value: Expr) -> Expr:
        return functools.reduce(lambda total, distance: compute(op, total, shuffle(total, distance)), distances, value)

    if not distances or not lane.hi:
        return combined(vector)
    return nth(lane.index, [combined(part(vector, lane, position)) for position in range(lane.hi + 1)])


def _across_waves(tiles: Tiles, each: Node, layout: Layout, digits: list[Digit]) -> None:
    kernel, counts, extents = tiles.kernel, [digit.values for digit in digits], [axis.extent for axis in layout]
    parts = tiles.shared(each.dtype, math.prod(counts + extents))
    own = [digit.of(kernel.thread()) for digit in digits]
    tiles.before_writing(parts)
    with kernel.when(tiles.is_first_copy(layout, digits)), tiles.sweep(layout) as (indices, mask):
        kernel.store(parts, flatten([*own, *indices], counts + extents), tiles.reader().read(each, indices, mask))
    tiles.before_reading([parts])

    def total(indices: Shape, _: Expr) -> Expr:
        places = (flatten([*unflatten(wave, counts), *indices], counts + extents) for wave in range(math.prod(counts)))
        return functools.reduce(functools.partial(compute, each.arg), (load(parts, place) for place in places))

    tiles.fill(each, total)
    tiles.release(parts)
