"""Operations that are written in terms of simpler ones, and so give the same results on every device."""

import functools
import math
from collections.abc import Callable

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, Form, apply, constant, repeat, where
from baregpu.compiler.tile.maths import division, exponential, floats, logarithm, trigonometry
from baregpu.compiler.tile.maths.conversion import convert as convert
from baregpu.compiler.tile.maths.philox import philox
from baregpu.core.dtypes import float32, int32, integer, uint32, uint64

SHORT_EXPONENT_BITS = 8


def maximum(a: Expr, b: Expr) -> Expr:
    return _pick(a > b, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return _pick(a < b, a, b)


def _pick(first_wins: Expr, a: Expr, b: Expr) -> Expr:
    """NaN wins from either side, as in NumPy."""
    return where(first_wins | a.differs(a) if a.dtype.is_float else first_wins, a, b)


def _shift(op: Op, x: Expr, count: Expr) -> Expr:
    """A count that is negative, or the width or more, shifts every bit out. The instructions differ there."""
    last = x.dtype.bits - 1
    too_far = count.bitcast(integer(x.dtype.bits, signed=False)) > last
    if op is Op.SHIFT_RIGHT and x.dtype.kind == "int":
        return x >> where(too_far, x.like(last), count)
    return where(too_far, x.like(0), apply(op, x, count & last))


def _square_root(x: Expr) -> Expr:
    """As a power, which differs from sqrt at -0 and at -inf."""
    return where(x.equals(-math.inf), x.like(math.inf), abs(floats.sqrt(x)))


_SIMPLE_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: x.like(1) / x,
    -2: lambda x: x.like(1) / x / x,
    0.5: _square_root,
    -0.5: lambda x: x.like(1) / _square_root(x),
}


def _power(x: Expr, y: Expr) -> Expr:
    if (
        y.op is Form.CONSTANT
        and (known := y.dtype.decode(y.arg)) in _SIMPLE_POWERS
        and (known >= 0 or x.dtype.is_float)
    ):
        return _SIMPLE_POWERS[known](x)
    return logarithm.power(x, y) if x.dtype.is_float else _integer_power(x, y)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By repeated squaring. A negative power is truncated, as in PyTorch: 0, unless the base is 1 or -1."""

    def step(result: Expr, square: Expr, bits: Expr) -> list[Expr]:
        return [where((bits & 1).differs(0), result * square, result), square * square, bits >> 1]

    exponent = y.bitcast(integer(y.dtype.bits, signed=False))
    short = exponent <= (1 << SHORT_EXPONENT_BITS) - 1
    steps = where(short, constant(SHORT_EXPONENT_BITS, int32), constant(y.dtype.bits, int32))
    result = repeat(steps, [x.like(1), x, exponent], step)[0]
    return where((y < 0) & abs(x).differs(1), x.like(0), result)


def _next_after(x: Expr, target: Expr) -> Expr:
    a, b = (convert(each, float32) if each.dtype.is_narrow else each for each in (x, target))
    bits, goal = floats.bits_of(x), floats.bits_of(target)
    # Compared as integers, since Adreno takes subnormal floats for zeros.
    sign = -(1 << x.dtype.bits - 1)
    start, end = (where(each < 0, -(each ^ sign), each) for each in (bits, goal))
    moved = where((start < end).equals(start > 0), bits + 1, bits - 1)
    moved = where(start.equals(0), goal & sign | 1, moved)
    return where(floats.is_nan(a), bits, where(start.equals(end) | floats.is_nan(b), goal, moved)).bitcast(x.dtype)


COMPOSITES: dict[Op, Callable[..., Expr]] = {
    Op.SHIFT_LEFT: functools.partial(_shift, Op.SHIFT_LEFT),
    Op.SHIFT_RIGHT: functools.partial(_shift, Op.SHIFT_RIGHT),
    Op.MAXIMUM: maximum,
    Op.MINIMUM: minimum,
    Op.FLOOR_DIVIDE: division.floor_divide,
    Op.REMAINDER: division.remainder,
    Op.POW: _power,
    Op.COPY_SIGN: floats.copy_sign,
    Op.NEXT_AFTER: _next_after,
    Op.EXP: exponential.exp,
    Op.EXPM1: exponential.expm1,
    Op.SINH: exponential.sinh,
    Op.COSH: exponential.cosh,
    Op.TANH: exponential.tanh,
    Op.ERF: exponential.erf,
    Op.LOG: logarithm.log,
    Op.LOG1P: logarithm.log1p,
    Op.LOG2: logarithm.log2,
    Op.LOG10: logarithm.log10,
    Op.LOG_ADD_EXP: logarithm.log_add_exp,
    Op.ASINH: logarithm.asinh,
    Op.ACOSH: logarithm.acosh,
    Op.ATANH: logarithm.atanh,
    Op.SIN: trigonometry.sin,
    Op.COS: trigonometry.cos,
    Op.TAN: trigonometry.tan,
    Op.ASIN: trigonometry.asin,
    Op.ACOS: trigonometry.acos,
    Op.ATAN: trigonometry.atan,
    Op.ATAN2: trigonometry.atan2,
    Op.HYPOT: trigonometry.hypot,
    Op.PHILOX_LOW: functools.partial(philox, 0),
    Op.PHILOX_HIGH: functools.partial(philox, 1),
}


def compute(op: Op, *operands: Expr) -> Expr:
    return COMPOSITES[op](*operands) if op in COMPOSITES else apply(op, *operands)


def shuffle(x: Expr, distance: int) -> Expr:
    """`x` in the thread whose place in the wave is ours xor `distance`. The whole wave must get here together."""

    def word(value: Expr) -> Expr:
        return Expr(Form.SHUFFLE, uint32, (value.cast(uint32),), distance)

    if x.dtype.bits == 64:
        bits = x.bitcast(uint64)
        return (word(bits >> 32).cast(uint64) << 32 | word(bits).cast(uint64)).bitcast(x.dtype)
    return word(x.bitcast(uint32)).bitcast(x.dtype) if x.dtype.bits == 32 else convert(word(x), x.dtype)
