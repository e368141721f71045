"""The gradients of everything but the elementwise operations. A rule is asked only about floating-point results."""

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import Gradients, Rule, zeros_like
from baregpu.compiler.graph.node import Kind, Node
from baregpu.compiler.index import Dim
from baregpu.compiler.ops import Op
from baregpu.tensor.arithmetic import apply, select, working_dtype


def _broadcast(y: Node, g: Node) -> Gradients:
    (x,) = y.sources
    axes = [axis for axis, size in enumerate(x.shape) if size != y.shape[axis]]
    total = build.reduce(Op.ADD, build.cast(g, working_dtype(g.dtype)), axes)
    return [build.cast(build.reshape(total, x.shape), g.dtype)]


def _concat(y: Node, g: Node) -> Gradients:
    start: Dim = 0
    parts = []
    for part in y.sources:
        parts.append(build.narrow(g, y.arg, start, part.shape[y.arg]))
        start += part.shape[y.arg]
    return parts


def _reduce(y: Node, g: Node) -> Gradients:
    (x,) = y.sources

    def spread(each: Node) -> Node:
        return build.broadcast(build.reshape(each, (*y.shape, 1)), x.shape)

    if y.arg is Op.ADD:
        return [spread(g)]
    # Equal extremes share the gradient.
    chosen = apply(Op.OR, apply(Op.EQUAL, x, spread(y)), apply(Op.NOT_EQUAL, x, x))
    count = build.reduce(Op.ADD, build.cast(chosen, g.dtype), [len(y.shape)])
    return [select(chosen, spread(apply(Op.DIVIDE, g, count)), 0)]


def _transposed(x: Node) -> Node:
    rank = len(x.shape)
    return build.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _update(y: Node, g: Node) -> Gradients:
    value = y.sources[1]
    return build.update(g, y.arg, zeros_like(value)), build.slice_of(g, y.arg, value.shape)


RULES: dict[Kind, Rule] = {
    Kind.RESHAPE: lambda y, g: [build.reshape(g, y.sources[0].shape)],
    Kind.PERMUTE: lambda y, g: [build.permute(g, [y.arg.index(axis) for axis in range(len(y.arg))])],
    Kind.BROADCAST: _broadcast,
    Kind.SLICE: lambda y, g: [build.update(zeros_like(y.sources[0]), y.arg, g)],
    Kind.CONCAT: _concat,
    Kind.REDUCE: _reduce,
    Kind.MATMUL: lambda y, g: (build.matmul(g, _transposed(y.sources[1])), build.matmul(_transposed(y.sources[0]), g)),
    Kind.UPDATE: _update,
    Kind.STORED: lambda y, g: [g],
}
