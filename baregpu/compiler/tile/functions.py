"""Operations that are written in terms of simpler ones, and so give the same results on every device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, Form, apply, where
from baregpu.core.dtypes import DType, bfloat16, bool_, float32, float64, int32, int64, uint16, uint32, uint64

LN2 = Decimal("0.693147180559945309417232121458176568")


@dataclass(frozen=True)
class FloatFormat:
    integer: DType
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    """How many terms of each Taylor series reach full precision on the reduced range."""

    @property
    def ln2(self) -> tuple[float, float]:
        """In two parts. The first is short enough that its product with any exponent is exact."""
        scale = 1 << self.fraction_bits - 11
        high = int(LN2 * scale) / scale
        return high, float(LN2 - Decimal(high))


FORMATS = {float32: FloatFormat(int32, 23, 127, 7, 5), float64: FloatFormat(int64, 52, 1023, 13, 11)}
TANH_SATURATES = 20.0


def maximum(a: Expr, b: Expr) -> Expr:
    return _pick(a > b, a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    return _pick(a < b, a, b)


def _pick(first_wins: Expr, a: Expr, b: Expr) -> Expr:
    """NaN wins from either side, as in NumPy."""
    return where(first_wins | a.differs(a) if a.dtype.is_float else first_wins, a, b)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return where(x < low, x.like(low), where(x > high, x.like(high), x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    return ((exponent + FORMATS[dtype].bias) << FORMATS[dtype].fraction_bits).bitcast(dtype)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """An integer n and a small p such that exp(x) = 2^n * (1 + p)."""
    form = FORMATS[x.dtype]
    # Adding this number rounds to an integer, and leaves that integer in the low bits.
    rounder = 1.5 * 2**form.fraction_bits
    shifted = x.times_plus(1 / math.log(2), rounder)
    whole, (high, low) = shifted - rounder, form.ln2
    rest = whole.times_plus(-low, whole.times_plus(-high, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, form.exp_terms + 1)])
    return shifted.bitcast(form.integer) - x.dtype.encode(rounder), (rest * rest).times_plus(series, rest)


def exp(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    exponent, rest = _split_exp(
        _clamp(x, -(form.bias + form.fraction_bits + 2) * float(LN2), (form.bias + 2) * float(LN2))
    )
    # In two steps, so that results reach infinity and the subnormal numbers.
    half = exponent >> 1
    return (rest + 1) * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def tanh(x: Expr) -> Expr:
    size = apply(Op.ABS, x)
    exponent, rest = _split_exp(where(size > TANH_SATURATES, x.like(TANH_SATURATES), size) * 2)
    scale = _power_of_two(exponent, x.dtype)
    grown = scale.times_plus(rest, scale - 1)  # exp(2|x|) - 1, with no cancellation near zero
    integer = FORMATS[x.dtype].integer
    return ((grown / (grown + 2)).bitcast(integer) | (x.bitcast(integer) & int(integer.limits[0]))).bitcast(x.dtype)


def log(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(subnormal, x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    # x = 2^exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.dtype.encode(math.sqrt(0.5))) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).bitcast(x.dtype) - 1
    power = where(subnormal, exponent - form.fraction_bits, exponent).cast(int32).cast(x.dtype)
    # log(1 + f) = 2 atanh(s), and 2s = f - fs keeps the rounding error of s out of the leading term.
    s = f / (f + 2)
    square = s * s
    tail = square * _polynomial(square, [2 / (2 * n + 3) for n in range(form.log_terms)])
    high, low = form.ln2
    result = power.times_plus(high, power.times_plus(low, s.times_plus(tail - f, f)))
    special = where(x < 0, x.like(math.nan), where(x.differs(0), x, x.like(-math.inf)))
    return where((x > 0) & (x < math.inf), result, special)


COMPOSITES: dict[Op, Callable[..., Expr]] = {
    Op.MAXIMUM: maximum,
    Op.MINIMUM: minimum,
    Op.EXP: exp,
    Op.LOG: log,
    Op.TANH: tanh,
}


def compute(op: Op, *operands: Expr) -> Expr:
    return COMPOSITES[op](*operands) if op in COMPOSITES else apply(op, *operands)


def convert(x: Expr, dtype: DType) -> Expr:
    """Round to nearest even between floats. From float to integer: truncate, saturate, and make NaN zero."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_half:
        wide = (x.bitcast(uint16).cast(uint32) << 16).bitcast(float32) if x.dtype is bfloat16 else x.cast(float32)
        return convert(wide, dtype)
    if dtype is bool_:
        return x.differs(0)
    if not dtype.is_half:
        return x.cast(dtype)
    single = _round_to_odd(x.cast(float64)) if x.dtype is not float32 and x.dtype.bits > 16 else x.cast(float32)
    if dtype is not bfloat16:
        return single.cast(dtype)
    bits = single.bitcast(uint32)
    rounded = where(single.differs(single), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).cast(uint16).bitcast(bfloat16)


def _round_to_odd(x: Expr) -> Expr:
    """To float32, in such a way that rounding once more gives what rounding directly would have."""
    nearest = x.cast(float32)
    back = nearest.cast(float64)
    truncated = nearest.bitcast(uint32) - (apply(Op.ABS, back) > apply(Op.ABS, x)).cast(uint32)
    return (truncated | back.differs(x).cast(uint32)).bitcast(float32)


def shuffle(x: Expr, distance: int) -> Expr:
    """`x` in the thread whose place in the wave is ours xor `distance`. The whole wave must get here together."""

    def word(value: Expr) -> Expr:
        return Expr(Form.SHUFFLE, uint32, (value.cast(uint32),), distance)

    if x.dtype.bits == 64:
        bits = x.bitcast(uint64)
        return (word(bits >> 32).cast(uint64) << 32 | word(bits).cast(uint64)).bitcast(x.dtype)
    return word(x.bitcast(uint32)).bitcast(x.dtype) if x.dtype.bits == 32 else convert(word(x), x.dtype)
