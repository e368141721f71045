"""The gradients of the elementwise operations. A rule is asked only about floating-point results."""

import math
from collections.abc import Callable

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import Gradients, Rule, zeros_like
from baregpu.compiler.graph.node import Kind, Node, untracked
from baregpu.compiler.ops import ROUNDINGS, Op
from baregpu.tensor.arithmetic import Operand, apply, select


def _times(a: Operand, b: Operand) -> Node:
    return apply(Op.MULTIPLY, a, b)


def _over(a: Operand, b: Operand) -> Node:
    return apply(Op.DIVIDE, a, b)


def _plus(a: Operand, b: Operand) -> Node:
    return apply(Op.ADD, a, b)


def _minus(a: Operand, b: Operand) -> Node:
    return apply(Op.SUBTRACT, a, b)


def _negated(x: Node) -> Node:
    return apply(Op.NEGATE, x)


def _is_zero(x: Node) -> Node:
    return apply(Op.EQUAL, x, 0)


def _one_minus_square(x: Node) -> Node:
    """With no cancellation near 1."""
    return _times(_minus(1, x), _plus(1, x))


def _scaled_by(derivative: Callable[[Node, Node], Node]) -> Rule:
    """`derivative` takes the operand and the result."""
    return lambda y, g: [_times(g, derivative(y.sources[0], y))]


def _divided_by(reciprocal: Callable[[Node, Node], Node]) -> Rule:
    return lambda y, g: [_over(g, reciprocal(y.sources[0], y))]


def _flat(y: Node, g: Node) -> Gradients:
    return [zeros_like(source) for source in y.sources]


def _pow(y: Node, g: Node) -> Gradients:
    base, exponent = y.sources
    value = untracked(exponent)
    while value.op in (Kind.BROADCAST, Kind.RESHAPE):
        value = value.sources[0]
    # A constant stays one, so that the kernel can multiply instead.
    known = value.op is Kind.CONSTANT and not exponent.tracked
    lowered = value.dtype.decode(value.arg) - 1 if known else _minus(exponent, 1)
    for_base = select(_is_zero(exponent), 0, _times(g, _times(exponent, apply(Op.POW, base, lowered))))
    constant = apply(Op.AND, _is_zero(base), apply(Op.LESS_EQUAL, 0, exponent))
    return for_base, _times(g, select(constant, 0, _times(y, apply(Op.LOG, base))))


def _atan2(y: Node, g: Node) -> Gradients:
    """Zero at the origin."""
    rise, run = y.sources
    length = apply(Op.HYPOT, rise, run)
    length = select(_is_zero(length), 1, length)
    return [_times(g, _over(_over(side, length), length)) for side in (run, _negated(rise))]


def _log_add_exp(y: Node, g: Node) -> Gradients:
    return [_over(g, _plus(1, apply(Op.EXP, _minus(other, own)))) for own, other in (y.sources, y.sources[::-1])]


def _copy_sign(y: Node, g: Node) -> Gradients:
    size, sign = y.sources
    return select(_is_zero(size), 0, select(apply(Op.EQUAL, y, size), g, _negated(g))), zeros_like(sign)


def _abs(y: Node, g: Node) -> Gradients:
    (x,) = y.sources
    return [select(apply(Op.LESS, 0, x), g, select(apply(Op.LESS, x, 0), _negated(g), 0))]


def _extreme(y: Node, g: Node) -> Gradients:
    """Equal operands share the gradient."""
    a, b = y.sources
    share = select(apply(Op.EQUAL, a, b), _times(g, 0.5), g)
    losers = [(a, b), (b, a)] if y.op is Op.MAXIMUM else [(b, a), (a, b)]
    return [select(apply(Op.LESS, *pair), 0, share) for pair in losers]


def _multiply_add(y: Node, g: Node) -> Gradients:
    return _times(g, y.sources[1]), _times(g, y.sources[0]), g


RULES: dict[Op, Rule] = {
    Op.ADD: lambda y, g: (g, g),
    Op.SUBTRACT: lambda y, g: (g, _negated(g)),
    Op.MULTIPLY: lambda y, g: (_times(g, y.sources[1]), _times(g, y.sources[0])),
    Op.DIVIDE: lambda y, g: (_over(g, y.sources[1]), _times(_negated(g), _over(y, y.sources[1]))),
    Op.NEGATE: lambda y, g: [_negated(g)],
    Op.ABS: _abs,
    Op.SQRT: _divided_by(lambda x, y: _times(y, 2)),
    **dict.fromkeys([Op.MULTIPLY_ADD, Op.FMA], _multiply_add),
    **dict.fromkeys([*ROUNDINGS, Op.FLOOR_DIVIDE], _flat),
    Op.WHERE: lambda y, g: (None, select(y.sources[0], g, 0), select(y.sources[0], 0, g)),
    Op.CAST: lambda y, g: [build.cast(g, y.sources[0].dtype)],
    Op.MAXIMUM: _extreme,
    Op.MINIMUM: _extreme,
    Op.REMAINDER: lambda y, g: (g, _times(_negated(g), apply(Op.FLOOR_DIVIDE, *y.sources))),
    Op.POW: _pow,
    Op.COPY_SIGN: _copy_sign,
    Op.NEXT_AFTER: lambda y, g: (select(apply(Op.EQUAL, *y.sources), 0, g), zeros_like(y)),
    Op.EXP: _scaled_by(lambda x, y: y),
    Op.EXPM1: _scaled_by(lambda x, y: apply(Op.EXP, x)),
    Op.SINH: _scaled_by(lambda x, y: apply(Op.COSH, x)),
    Op.COSH: _scaled_by(lambda x, y: apply(Op.SINH, x)),
    Op.TANH: _scaled_by(lambda x, y: _minus(1, _times(y, y))),
    Op.ERF: _scaled_by(lambda x, y: _times(apply(Op.EXP, _negated(_times(x, x))), 2 / math.sqrt(math.pi))),
    Op.LOG: _divided_by(lambda x, y: x),
    Op.LOG1P: _divided_by(lambda x, y: _plus(x, 1)),
    Op.LOG2: _divided_by(lambda x, y: _times(x, math.log(2))),
    Op.LOG10: _divided_by(lambda x, y: _times(x, math.log(10))),
    Op.LOG_ADD_EXP: _log_add_exp,
    Op.ASINH: _divided_by(lambda x, y: apply(Op.HYPOT, x, 1)),
    Op.ACOSH: _divided_by(lambda x, y: apply(Op.SQRT, _minus(0, _one_minus_square(x)))),
    Op.ATANH: _divided_by(lambda x, y: _one_minus_square(x)),
    Op.SIN: _scaled_by(lambda x, y: apply(Op.COS, x)),
    Op.COS: _scaled_by(lambda x, y: _negated(apply(Op.SIN, x))),
    Op.TAN: _scaled_by(lambda x, y: _plus(1, _times(y, y))),
    Op.ASIN: _divided_by(lambda x, y: apply(Op.SQRT, _one_minus_square(x))),
    Op.ACOS: _divided_by(lambda x, y: _negated(apply(Op.SQRT, _one_minus_square(x)))),
    Op.ATAN: _divided_by(lambda x, y: _plus(1, _times(x, x))),
    Op.ATAN2: _atan2,
    Op.HYPOT: lambda y, g: [_times(g, _over(side, y)) for side in y.sources],
}
