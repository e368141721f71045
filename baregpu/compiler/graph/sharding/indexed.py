"""Rules for reading and writing through indices, along a split axis."""

from collections.abc import Callable, Sequence

from baregpu.compiler.graph import build, scatter, windows
from baregpu.compiler.graph.build import combine
from baregpu.compiler.graph.node import Kind, Node
from baregpu.compiler.graph.sharding.collectives import Spread, all_reduce
from baregpu.compiler.graph.sharding.layout import Partial
from baregpu.compiler.graph.sharding.values import Parts, Value
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import DType, integer


def lookup(value: Value) -> Parts | None:
    """As for a split vocabulary: the result travels, and the table stays."""
    x, indices = value.sources
    if x.split is None or x.split.axis != value.node.arg or indices.split is not None:
        return None
    read = build.take if value.node.op is Kind.TAKE else build.gather
    return None, looked_up(value, x.spread, indices.spread.parts, read)


def looked_up(
    value: Value, table: Spread, indices: Sequence[Node], read: Callable[[Node, Node, int], Node]
) -> Sequence[Node]:
    """Each device gives the elements that it has, and zero bits for the others. An OR of those changes no value."""
    assert table.layout is not None
    dtype, shape, axis = value.node.dtype, value.node.shape, table.layout.axis
    bits = integer(dtype.bits, signed=False) if dtype.is_float else dtype
    terms = []
    for part, wanted, (start, size) in zip(table.parts, indices, table.layout.ranges, strict=True):
        if size == 0:
            terms.append(build.constant(0, bits, shape))
            continue
        own = combine(Op.SUBTRACT, scatter.clamped(wanted, table.shape[axis]), start)
        inside = combine(Op.AND, combine(Op.LESS, own, size), combine(Op.NOT_EQUAL, combine(Op.MINIMUM, own, -1), own))
        if len(own.shape) < len(shape):
            inside = build.reshape(inside, build.resized((1,) * len(shape), axis, shape[axis]))
        terms.append(build.choose(inside, _bitcast(read(part, own, axis), bits), 0))
    totals = all_reduce(Spread(table.devices, terms), Partial(Op.OR), value.peers)
    return [_bitcast(total, dtype) for total in totals.parts]


def _bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else build.derive(Op.BITCAST, dtype, x.shape, (x,))


def scatter_of(value: Value) -> Parts | None:
    """Values that are split, as by batch, are added where they are, and give terms."""
    each, (base, values, indices, *_), (axis, add) = value.node, value.sources, value.node.arg
    if base.split is not None:
        return (base.split, value.scattered(base.split)) if base.split.axis == axis else None
    summed = Partial(Op.ADD)
    if not add or not (values.layout == summed or (values.split is not None and values.split.axis == axis)):
        return None
    nothing = build.constant(-0.0 if each.dtype.is_float else 0, each.dtype, each.shape)
    bases = [base.spread.parts[0], *[nothing] * (len(value.devices) - 1)]
    if each.sources[2] is not each.sources[3]:
        if values.split is None:
            return None
        sources = zip(bases, indices.laid_out(values.split).parts, values.parts, strict=True)
        return summed, [scatter.scatter(*own, axis, add=True) for own in sources]
    # A step of a sum in pieces, which has only the order of all the indices. The others' values count as zeros.
    terms = values.parts
    if values.split is not None:
        length = values.node.shape[axis]
        spans = zip(terms, values.split.ranges, strict=True)
        terms = [windows.pad_axis(term, axis, start, length - start - size) for term, (start, size) in spans]
    rest = zip(bases, terms, *(source.laid_out(None).parts for source in value.sources[2:]), strict=True)
    return summed, [build.derive(each.op, each.dtype, each.shape, own, each.arg) for own in rest]
