"""Writing through indices, with no atomics: the indices are sorted, and each output collects what is meant for it."""

from baregpu.compiler.graph import build, sorting
from baregpu.compiler.graph.build import combine
from baregpu.compiler.graph.history import with_gradient
from baregpu.compiler.graph.node import Kind, Node, untracked
from baregpu.compiler.index import Dim, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import int64, uint64

FEW_INDICES = 16
"""Up to so many on the axis, it is cheaper for each output to look at them all than to sort them."""
MANY_INDICES = 1 << 14
"""Beyond so many, the values for one output are added in pieces."""


def clamped(indices: Node, length: Dim) -> Node:
    """The positions that TAKE and GATHER read: negative counts from the end, and none lies outside."""
    wide = uint64 if indices.dtype is uint64 else int64
    indices, size = build.cast(indices, wide), build.broadcast(build.size_value(length, wide), indices.shape)
    indices = build.choose(combine(Op.LESS, indices, 0), combine(Op.ADD, indices, size), indices)
    indices = combine(Op.MAXIMUM, combine(Op.MINIMUM, indices, combine(Op.SUBTRACT, size, 1)), 0)
    return build.cast(indices, build.position_dtype(length))


def scatter(base: Node, indices: Node, values: Node, axis: int, add: bool) -> Node:
    """`base` with each value added at its index, in a fixed order, or else put there, where the last one stays.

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
    ordered = build.gather(indices, order, axis)
    bounds = sorting.search(ordered, edges, axis)
    if add and upper(count) > MANY_INDICES:
        total = _added_in_pieces(untracked(base), untracked(values), ordered, order, bounds, axis)
        total = with_gradient(total, [base, values], lambda g, *_: [g, build.gather(g, indices, axis)])
        return build.cast(total, dtype)
    sources = (base, values, indices, order, bounds)
    return build.cast(build.derive(Kind.SCATTER, base.dtype, base.shape, sources, (axis, add)), dtype)


def _added_in_pieces(base: Node, values: Node, ordered: Node, order: Node, bounds: Node, axis: int) -> Node:
    """One thread would take long over millions of equal indices, and its float32 count would stop at 2^24.

    So the sorted values are also cut at regular places, about the root of their number apart. A piece's number is
    its index plus the cuts before it.
    """
    count = upper(values.shape[axis])
    shift = count.bit_length() // 2
    pieces = base.shape[axis] + (count >> shift)
    dtype = build.position_dtype(pieces + count)

    def counting(size: Dim) -> Node:
        return build.positions(build.resized(order.shape, axis, size), axis, dtype)

    def piece(index: Node, place: Node) -> Node:
        return combine(Op.ADD, build.cast(index, dtype), combine(Op.SHIFT_RIGHT, build.cast(place, dtype), shift))

    def added(start: Node, terms: Node, order: Node, bounds: Node) -> Node:
        # Only a gradient reads the indices, so the order stands in for them.
        return build.derive(Kind.SCATTER, start.dtype, start.shape, (start, terms, order, order, bounds), (axis, True))

    nothing = build.constant(-0.0 if base.dtype.is_float else 0, base.dtype, build.resized(base.shape, axis, pieces))
    cuts = sorting.search(piece(ordered, counting(order.shape[axis])), counting(pieces + 1), axis)
    sums = added(nothing, values, order, cuts)
    return added(base, sums, counting(pieces), piece(counting(bounds.shape[axis]), bounds))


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
