"""Arithmetic that GPUs share, from operations that every host has: nothing here becomes a libm call."""

import math
from collections.abc import Callable, Sequence

from baregpu.mockgpu.engine.ir import F16, F32, F64, I32, I64, U32, Number, Type, Value, where

MANTISSA_BITS = {16: 10, 32: 23, 64: 52}
EXPONENT_BIAS = {16: 15, 32: 127, 64: 1023}


def minimum(a: Value, b: Number) -> Value:
    """For floats, `b` if either is a NaN."""
    return where(a < b, a, b)


def maximum(a: Value, b: Number) -> Value:
    return where(a > b, a, b)


def clamp(x: Value, low: Number, high: Number) -> Value:
    """A NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def low_bits(count: Value, element: Type = U32) -> Value:
    """A mask of `count` ones; the count wraps."""
    return (count.builder.constant(1, element) << count) - 1


def extend(x: Value, bits: int) -> Value:
    """The low `bits` of `x`, extended as its signedness says."""
    return x << x.type.bits - bits >> x.type.bits - bits


def widen(x: Value) -> Value:
    return x.to(Type(x.type.kind, 2 * x.type.bits))


def join(low: Value, high: Value) -> Value:
    """Two values as the halves of one."""
    return widen(low.unsigned) | widen(high.unsigned) << low.type.bits


def split(x: Value) -> tuple[Value, Value]:
    half = Type("u", x.type.bits // 2)
    return x.unsigned.to(half), (x.unsigned >> half.bits).to(half)


def multiply_high(a: Value, b: Value) -> Value:
    return split(widen(a) * widen(b))[1]


def population(x: Value) -> Value:
    return x.intrinsic("ctpop").to(U32)


def leading_zeros(x: Value) -> Value:
    return x.intrinsic("ctlz", flags=", i1 false").to(U32)


def trailing_zeros(x: Value) -> Value:
    return x.intrinsic("cttz", flags=", i1 false").to(U32)


def smallest_normal(element: Type) -> float:
    return 2.0 ** (1 - EXPONENT_BIAS[element.bits])


def is_nan(x: Value) -> Value:
    return ~x.eq(x)


def quiet_bit(element: Type) -> int:
    return 1 << MANTISSA_BITS[element.bits] - 1


def quieted(nan: Value) -> Value:
    return (nan.unsigned | quiet_bit(nan.type)).view(nan.type)


def is_signalling(x: Value) -> Value:
    return is_nan(x) & (x.unsigned & quiet_bit(x.type)).eq(0)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def copy_sign(magnitude: Number, sign: Value) -> Value:
    return sign.like(magnitude).intrinsic("copysign", sign)


def flush_denormal(x: Value) -> Value:
    return where(abs(x) < smallest_normal(x.type), copy_sign(0, x), x)


def biased_exponent(x: Value) -> Value:
    return (abs(x).unsigned >> MANTISSA_BITS[x.type.bits]).to(I32)


def power_of_two(exponent: Value, element: Type) -> Value:
    """The exponent must be that of a normal number."""
    biased = (exponent + EXPONENT_BIAS[element.bits]).to(Type("i", element.bits))
    return (biased << MANTISSA_BITS[element.bits]).view(element)


def to_half(x: Value) -> Value:
    """Round once. Hosts lack f64 to f16, so that goes through f32, rounded to odd."""
    return to_odd_single(x).to(F16)


def to_odd_single(x: Value) -> Value:
    """An f32 that rounds to any narrower type as `x` would."""
    if x.type != F64:
        return x
    near = x.to(F32)
    toward_zero = near.unsigned - (abs(near.to(F64)) > abs(x)).to(U32)
    return (toward_zero | near.to(F64).ne(x).to(U32)).view(F32)


def to_half_toward_zero(x: Value) -> Value:
    near = x.to(F16)
    return (near.unsigned - (abs(near.to(F32)) > abs(x)).to(near.unsigned.type)).view(F16)


def through_single(function: Callable[..., Value]) -> Callable[..., Value]:
    """`function` on f16 operands, computed in f32."""
    return lambda *operands: function(*(x.to(F32) if x.type == F16 else x for x in operands)).to(F16)


def fma(a: Value, b: Number, c: Number) -> Value:
    if a.type == F16:
        x, y, z = (a.like(operand).to(F32).to(F64) for operand in (a, b, c))
        return to_half(x * y + z)
    return a.intrinsic("fma", b, c)


def to_integer(x: Value, target: Type) -> Value:
    """Truncate and saturate to at most 32 bits; a NaN gives 0."""
    x = x.to(F32) if x.type == F16 else x
    low, limit = (-(1 << target.bits - 1), 1 << target.bits - 1) if target.kind == "i" else (0, 1 << target.bits)
    in_range = where(x < limit, maximum(x, low), 0)
    return where(x >= limit, limit - 1, in_range.to(target))


def ldexp(x: Value, exponent: Value) -> Value:
    """Scales in three steps, of which only the last can round."""
    bias = EXPONENT_BIAS[x.type.bits]
    exponent = exponent.to(I32)
    for _ in range(2):
        down = 2 - bias + MANTISSA_BITS[x.type.bits]
        part = where(exponent > bias, bias, where(exponent < 1 - bias, down, exponent.like(0)))
        x, exponent = x * power_of_two(part, x.type), exponent - part
    return x * power_of_two(clamp(exponent, 1 - bias, bias), x.type)


def frexp(x: Value) -> tuple[Value, Value]:
    """Mantissa in [0.5, 1) and exponent; `x` and 0 for a zero, an infinity or a NaN."""
    mantissa_bits, bias = MANTISSA_BITS[x.type.bits], EXPONENT_BIAS[x.type.bits]
    tiny = abs(x) < smallest_normal(x.type)
    normal = where(tiny, x * 2.0**mantissa_bits, x)
    exponent = biased_exponent(normal) - (bias - 1) - tiny.to(I32) * mantissa_bits
    mantissa = (normal.unsigned & ~(2 * bias + 1 << mantissa_bits) | bias - 1 << mantissa_bits).view(x.type)
    ordinary = is_finite(x) & x.ne(0)
    return where(ordinary, mantissa, x), where(ordinary, exponent, 0)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


# These take and give f32. They sum Taylor series in f64, far enough to be within 0.51 ulp.


def exp2(x: Value) -> Value:
    bounded = clamp(x, -200, 200).to(F64)
    whole = bounded.intrinsic("rint")
    series = polynomial(bounded - whole, [math.log(2) ** n / math.factorial(n) for n in range(9)])
    return where(is_nan(x), quieted(x), (series * power_of_two(whole.to(I32).to(I64), F64)).to(F32))


def log2(x: Value) -> Value:
    mantissa, exponent = frexp(x)
    low = mantissa < math.sqrt(0.5)
    near_one = where(low, mantissa * 2, mantissa).to(F64)
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * polynomial(ratio * ratio, [2 / math.log(2) / (2 * n + 1) for n in range(7)])
    result = (series + (exponent - low.to(I32)).to(F64)).to(F32)
    return where(x > 0, where(is_finite(x), result, x), where(x.eq(0), -math.inf, x.like(math.nan)))


def sin_turns(x: Value) -> Value:
    """sin(2 pi x)."""
    turn = x - x.intrinsic("rint")
    quarter = where(abs(turn) > 0.25, copy_sign(0.5, turn) - turn, turn)
    return where(x.eq(0), x, _sine_of_quarter(quarter.to(F64)))


def cos_turns(x: Value) -> Value:
    return _sine_of_quarter(0.25 - abs(x - x.intrinsic("rint")).to(F64))


def _sine_of_quarter(turn: Value) -> Value:
    angle = turn * math.tau
    return (angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])).to(F32)


def pinned(x: Value) -> Value:
    """LLVM assumes one rounding mode, but cannot move arithmetic past the volatile accesses that it depends on."""
    builder = x.builder
    slot = builder.stack_slot(x)
    builder.emit(f"store volatile {x}, ptr {slot}")
    return builder.value(f"load volatile {x.type.text(x.lanes)}, ptr {slot}", x.type, x.lanes)
