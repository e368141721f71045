"""Rules that undo how `build.reduce` merges axes and cuts them into chunks, which would cross the parts' edges."""

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind
from baregpu.compiler.graph.sharding.layout import Partial
from baregpu.compiler.graph.sharding.values import Parts, Value
from baregpu.compiler.index import Shape, capacity
from baregpu.compiler.ops import Op


def whole_reduction(value: Value) -> Parts | None:
    op, x = value.node.arg, value.sources[0]
    while x.node.op is Kind.REDUCE and x.node.arg is op and x.users == 1:
        x = x.sources[0]
    return _reduced(value, op, x)


def chunks_and_tail(value: Value) -> Parts | None:
    """The last step of a long reduction, which combines the result of its chunks with that of the rest."""
    each, tail = value.node, value.sources[1]
    if tail.node.op not in (Kind.REDUCE, Kind.RESHAPE) or tail.sources[0].node.op is not Kind.SLICE:
        return None
    x = tail.sources[0].sources[0]
    assert isinstance(each.op, Op)
    if not x.node.shape or build.reduce(each.op, x.node, [len(x.node.shape) - 1]) is not each:
        return None
    return _reduced(value, each.op, x)


def _reduced(value: Value, op: Op, x: Value) -> Parts | None:
    """`value` reduces the last axes of `x`. If one of them was split before a reshape, each device reduces its own."""
    if x.node.op is Kind.RESHAPE:
        x = x.sources[0]
    if x.split is None:
        return None
    shape, old = value.node.shape, x.node.shape
    kept = next((rank for rank in range(x.split.axis + 1) if _same_elements(old[:rank], shape)), None)
    if kept is None:
        return None
    return Partial(op), [build.reshape(build.reduce(op, part, range(kept, len(old))), shape) for part in x.parts]


def _same_elements(first: Shape, second: Shape) -> bool:
    symbolic = [[size for size in shape if not isinstance(size, int)] for shape in (first, second)]
    return capacity(first) == capacity(second) and symbolic[0] == symbolic[1]
