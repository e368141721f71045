"""Writing through indices, with no atomics: the indices are sorted, and each output collects what is meant for it."""

from baregpu.compiler.graph import build, sorting
from baregpu.compiler.graph.build import combine
from baregpu.compiler.graph.node import Kind, Node
from baregpu.compiler.index import Dim, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import int64, uint64

FEW_INDICES = 16
"""Up to so many on the axis, it is cheaper for each output to look at them all than to sort them."""


def clamped(indices: Node, length: Dim) -> Node:
    """The positions that TAKE and GATHER read: negative counts from the end, and none lies outside."""
    wide = uint64 if indices.dtype is uint64 else int64
    indices, size = build.cast(indices, wide), build.broadcast(build.size_value(length, wide), indices.shape)
    indices = build.choose(combine(Op.LESS, indices, 0), combine(Op.ADD, indices, size), indices)
    indices = combine(Op.MAXIMUM, combine(Op.MINIMUM, indices, combine(Op.SUBTRACT, size, 1)), 0)
    return build.cast(indices, build.position_dtype(length))


def scatter(base: Node, indices: Node, values: Node, axis: int, add: bool) -> Node:
    """`base` with each value added at its index, in order, or else put there, where the last one stays.

    All three have one rank. `values` matches `base` off the axis, and `indices` broadcasts to `values`.
    """
    if 0 in values.shape or 0 in base.shape:
        return build.unaffected(base, values)
    length, count = base.shape[axis], values.shape[axis]
    indices = clamped(build.broadcast(indices, build.resized(indices.shape, axis, count)), length)
    dtype = base.dtype
    if add:
        base, values = build.widened(base), build.widened(values)
    if count == 1 or (add and upper(count) <= FEW_INDICES):
        return build.cast(_compared(base, indices, values, axis, add), dtype)
    order = sorting.argsort(indices, axis)
    edges = build.positions(build.resized(indices.shape, axis, length + 1), axis, indices.dtype)
    bounds = sorting.search(build.gather(indices, order, axis), edges, axis)
    sources = (base, values, indices, order, bounds)
    return build.cast(build.derive(Kind.SCATTER, base.dtype, base.shape, sources, (axis, add)), dtype)


def _compared(base: Node, indices: Node, values: Node, axis: int, add: bool) -> Node:
    pairs = (*base.shape[: axis + 1], *values.shape[axis:])
    indices, values = (
        build.broadcast(build.reshape(each, (*each.shape[:axis], 1, *each.shape[axis:])), pairs)
        for each in (indices, values)
    )
    hit = combine(Op.EQUAL, indices, build.positions(pairs, axis, indices.dtype))
    if add:
        return combine(Op.ADD, base, build.reduce(Op.ADD, build.choose(hit, values, 0), [axis + 1]))
    return build.choose(build.reshape(hit, base.shape), build.reshape(values, base.shape), base)
