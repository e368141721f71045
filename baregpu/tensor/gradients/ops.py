"""The gradients of the elementwise operations. A rule is asked only about floating-point results."""

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import Gradients, Rule
from baregpu.compiler.graph.node import Node
from baregpu.compiler.ops import Op
from baregpu.tensor.arithmetic import Operand, apply, select


def _times(a: Operand, b: Operand) -> Node:
    return apply(Op.MULTIPLY, a, b)


def _divide(y: Node, g: Node) -> Gradients:
    scaled = apply(Op.DIVIDE, g, y.sources[1])
    return scaled, apply(Op.NEGATE, _times(scaled, y))


def _abs(y: Node, g: Node) -> Gradients:
    (x,) = y.sources
    return [select(apply(Op.LESS, 0, x), g, select(apply(Op.LESS, x, 0), apply(Op.NEGATE, g), 0))]


def _extreme(y: Node, g: Node) -> Gradients:
    """Equal operands share the gradient."""
    a, b = y.sources
    share = select(apply(Op.EQUAL, a, b), _times(g, 0.5), g)
    losers = [(a, b), (b, a)] if y.op is Op.MAXIMUM else [(b, a), (a, b)]
    return [select(apply(Op.LESS, *pair), 0, share) for pair in losers]


RULES: dict[Op, Rule] = {
    Op.ADD: lambda y, g: (g, g),
    Op.SUBTRACT: lambda y, g: (g, apply(Op.NEGATE, g)),
    Op.MULTIPLY: lambda y, g: (_times(g, y.sources[1]), _times(g, y.sources[0])),
    Op.DIVIDE: _divide,
    Op.NEGATE: lambda y, g: [apply(Op.NEGATE, g)],
    Op.ABS: _abs,
    Op.SQRT: lambda y, g: [apply(Op.DIVIDE, g, _times(y, 2))],
    Op.MULTIPLY_ADD: lambda y, g: (_times(g, y.sources[1]), _times(g, y.sources[0]), g),
    Op.WHERE: lambda y, g: (None, select(y.sources[0], g, 0), select(y.sources[0], 0, g)),
    Op.CAST: lambda y, g: [build.cast(g, y.sources[0].dtype)],
    Op.MAXIMUM: _extreme,
    Op.MINIMUM: _extreme,
    Op.EXP: lambda y, g: [_times(g, y)],
    Op.LOG: lambda y, g: [apply(Op.DIVIDE, g, y.sources[0])],
    Op.TANH: lambda y, g: [_times(g, apply(Op.SUBTRACT, 1, _times(y, y)))],
}
