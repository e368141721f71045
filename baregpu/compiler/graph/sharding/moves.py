"""Rules for the nodes that rearrange a split axis. Each gives None to leave the node to its ties."""

import math
from collections.abc import Sequence

from baregpu.compiler.graph import build, windows
from baregpu.compiler.graph.node import Node
from baregpu.compiler.graph.sharding import indexed
from baregpu.compiler.graph.sharding.collectives import Spread, fetched, redistributed
from baregpu.compiler.graph.sharding.layout import Split, balanced, between, part_shapes
from baregpu.compiler.graph.sharding.ties import cut_axes, ties
from baregpu.compiler.graph.sharding.values import Parts, Value
from baregpu.compiler.index import Dim, Shape, capacity
from baregpu.core.dtypes import int64
from baregpu.core.units import ceil_div


def reshape(value: Value) -> Parts | None:
    """Free if the split axis is the outermost of those that are regrouped, and its cuts fall between the new rows.

    Otherwise the cuts move to the nearest such places, or to that outermost axis.
    """
    (x,), new = value.sources, value.node.shape
    old, split = x.node.shape, x.split
    if split is None or old[split.axis] == 1:
        return None
    axis = split.axis
    while (target := _axis_after(new, capacity(old[:axis]))) is None or old[axis] == 1:
        axis -= 1
    length = capacity([old[axis]])
    if axis != split.axis:
        split = Split(axis, balanced(length, len(split.sizes)))
    old_row, new_row = capacity(old[axis + 1 :]), capacity(new[target + 1 :])
    unit = new_row // math.gcd(old_row, new_row)
    edges = [*((start + unit // 2) // unit * unit for start, _ in split.ranges), length]
    layout = Split(target, between([edge * old_row // new_row for edge in edges]))
    parts = x.laid_out(Split(axis, between(edges))).parts
    return layout, list(map(build.reshape, parts, part_shapes(new, layout, len(parts))))


def _axis_after(shape: Shape, elements: int) -> int | None:
    """The axis, longer than 1, before which the shape has so many elements."""
    return next(
        (axis for axis, size in enumerate(shape) if capacity(shape[:axis]) == elements < capacity(shape[: axis + 1])),
        None,
    )


def _cut_split(value: Value) -> Split | None:
    split = value.sources[0].split
    return split if split is not None and split.axis in cut_axes(value.node) else None


def _with(region: build.Region, axis: int, start: Dim, step: int) -> build.Region:
    return (*region[:axis], (start, step), *region[axis + 1 :])


def _shares(split: Split, start: int, step: int, count: int) -> Split:
    """How many of the indices start + i * step, which rise, each part holds."""
    edges = [min(max(ceil_div(edge - start, step), 0), count) for edge, _ in split.ranges]
    return Split(split.axis, between([*edges, count]))


def _flipped(x: Spread, axis: int) -> Spread:
    parts = [windows.flip(part, [axis]) for part in x.parts]
    if x.layout is None or x.layout.axis != axis:
        return x._replace(parts=parts)
    return Spread(x.devices[::-1], parts[::-1], Split(axis, x.layout.sizes[::-1]))


def slice_of(value: Value) -> Parts | None:
    """Each device keeps what it has of the slice."""
    if (split := _cut_split(value)) is None:
        return None
    each, x, axis = value.node, value.sources[0], split.axis
    (start, step), count = each.arg[axis], each.shape[axis]
    if not isinstance(count, int):
        return None
    if not isinstance(start, int):  # only the devices know which of them has the rows
        region = _with(each.arg, axis, 0, 1)
        rows = [build.slice_of(part, region, build.resized(each.shape, axis, part.shape[axis])) for part in x.parts]
        indices = [build.arange(start, step, (count,), int64)] * len(rows)
        return None, indexed.looked_up(value, Spread(x.devices, rows, split), indices, build.take)
    lowest = min(start, start + (count - 1) * step)
    layout = _shares(split, lowest, abs(step), count)
    parts = [
        build.slice_of(
            part,
            _with(each.arg, axis, lowest + before * abs(step) - first, abs(step)),
            build.resized(each.shape, axis, size),
        )
        for part, (first, _), (before, size) in zip(x.parts, split.ranges, layout.ranges, strict=True)
    ]
    if step < 0:
        parts = list(redistributed(_flipped(Spread(x.devices, parts, layout), axis), x.devices, layout).parts)
    return layout, parts


def pad(value: Value) -> Parts | None:
    """Each device pads its own part, as far as the next one's."""
    if (split := _cut_split(value)) is None:
        return None
    each, (x, fill), axis = value.node, value.sources, split.axis
    (start, step), length = each.arg[axis], each.shape[axis]
    if not (isinstance(start, int) and isinstance(length, int)):
        return None
    firsts = [start + first * step for first, _ in split.ranges]
    layout = Split(axis, between([0, *(min(first, length) for first in firsts[1:]), length]))
    parts = []
    for part, scalar, first, (edge, size) in zip(x.parts, fill.spread.parts, firsts, layout.ranges, strict=True):
        shape, region = build.resized(each.shape, axis, size), _with(each.arg, axis, first - edge, step)
        padded = build.derive(each.op, each.dtype, shape, (part, scalar), region)
        parts.append(build.broadcast(scalar, shape) if 0 in part.shape else padded)
    return layout, parts


def concat(value: Value) -> Parts | None:
    """Along the split axis, the result is balanced anew."""
    each, axis = value.node, value.node.arg
    splits = [source.split for source in value.sources if source.split is not None]
    lengths = [source.node.shape[axis] for source in value.sources]
    if not splits or any(split.axis != axis for split in splits) or not all(isinstance(size, int) for size in lengths):
        return None
    layout = Split(axis, balanced(capacity([each.shape[axis]]), len(value.devices)))
    spans = Split(axis, tuple(capacity([size]) for size in lengths)).ranges
    parts = []
    for device, (start, size) in zip(value.devices, layout.ranges, strict=True):
        pieces = []
        for source, (first, length) in zip(value.sources, spans, strict=True):
            low, high = max(start, first), min(start + size, first + length)
            pieces.append(fetched(source.spread, device, axis, low - first, max(high - low, 0)))
        parts.append(build.concat(pieces, axis))
    return layout, parts


def update(value: Value) -> Parts:
    """The result has the old value's layout, so that each part can be written in place."""
    each, (x, new) = value.node, value.sources
    if x.split is None:
        return None, value.replicated()
    split, axis = x.split, x.split.axis
    if axis not in cut_axes(each):
        return value.along(next(tie for tie in ties(each) if tie.result == axis), split.sizes)
    (start, step), count = each.arg[axis], new.node.shape[axis]
    if not (isinstance(start, int) and isinstance(count, int)):
        return split, redistributed(Spread(x.devices, value.replicated()), x.devices, split).parts
    lowest = min(start, start + (count - 1) * step)
    shares = _shares(split, lowest, abs(step), count)
    given = new.laid_out(shares) if step > 0 else redistributed(_flipped(new.spread, axis), x.devices, shares)
    parts: Sequence[Node] = [
        build.update(part, _with(each.arg, axis, lowest + before * abs(step) - first, abs(step)), own)
        for part, own, (first, _), (before, _) in zip(x.parts, given.parts, split.ranges, shares.ranges, strict=True)
    ]
    return split, parts
