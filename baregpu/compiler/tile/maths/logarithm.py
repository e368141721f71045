"""Logarithms, and the functions that are built on them."""

import math

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, apply, where
from baregpu.compiler.tile.maths import coefficients
from baregpu.compiler.tile.maths.exponential import exp, reach
from baregpu.compiler.tile.maths.floats import (
    Pair,
    Table,
    bits_of,
    copy_sign,
    exact_product,
    exact_sum,
    flip_sign,
    is_finite,
    ordered_sum,
    polynomial,
    sqrt,
)
from baregpu.core.dtypes import int32


def _split(x: Expr) -> tuple[Expr, Expr]:
    """A whole n and an f such that x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    places = x.dtype.fraction_bits
    subnormal = x < 2.0 ** (1 - x.dtype.bias)
    bits = bits_of(where(subnormal, x * 2.0**places, x))
    exponent = (bits - x.dtype.encode(math.sqrt(0.5))) >> places
    f = (bits - (exponent << places)).bitcast(x.dtype) - 1
    return where(subnormal, exponent - places, exponent).cast(int32).cast(x.dtype), f


def _with_special_cases(x: Expr, logarithm: Expr) -> Expr:
    special = where(x < 0, x.like(math.nan), where(x.differs(0), x, x.like(-math.inf)))
    return where((x > 0) & (x < math.inf), logarithm, special)


def log(x: Expr, correction: Expr | None = None) -> Expr:
    """`correction` is small, and is added before the last roundings."""
    whole, f = _split(x)
    # log(1 + f) = 2 atanh(s), and 2s = f - fs keeps the rounding error of s out of the leading term.
    s = f / (f + 2)
    square = s * s
    factor = square.fma(polynomial(square, coefficients.LOG), -f)
    near = s.fma(factor, f) if correction is None else f + s.fma(factor, correction)
    high, low = coefficients.LN2[x.dtype.bits]
    return _with_special_cases(x, whole.fma(high, whole.fma(low, near)))


def log1p(x: Expr) -> Expr:
    total = x + 1
    return copy_sign(log(total, (x - (total - 1)) / total), x)


def _long_log(x: Expr) -> Pair:
    """Of a positive, finite number, with about eleven more bits than its dtype has."""
    whole, f = _split(x)
    divisor = ordered_sum(x.like(2), f)
    quotient = f / divisor.high
    left_over = (-quotient).fma(divisor.low, (-quotient).fma(divisor.high, f))
    s = Pair(quotient, left_over * quotient.fma(-0.5, 0.5))  # (1 - s) / 2 is the divisor's reciprocal
    square, two_thirds = s.times(s), Pair.constant(coefficients.TWO_THIRDS, x)
    series = square.high.fma(polynomial(square.high, coefficients.LONG_LOG), two_thirds.low)
    tail = s.times(square).times(ordered_sum(two_thirds.high, series))
    ln2 = Pair.constant(coefficients.LN2, x)
    high, low = exact_product(whole, ln2.high)
    return Pair(high, whole.fma(ln2.low, low)).plus_smaller(Pair(s.high * 2, s.low * 2).plus_smaller(tail))


def _scaled_log(x: Expr, factor: Table) -> Expr:
    """So nearly rounded that a power of the base gives its exponent exactly."""
    return _with_special_cases(x, _long_log(x).times(Pair.constant(factor, x)).rounded())


def log2(x: Expr) -> Expr:
    return _scaled_log(x, coefficients.LOG2_E)


def log10(x: Expr) -> Expr:
    return _scaled_log(x, coefficients.LOG10_E)


def power(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    logarithm = _long_log(size)
    high, low = exact_product(y, _with_special_cases(size, logarithm.high))
    result = exp(high, where(abs(high) < reach(x), y.fma(logarithm.low, low), x.like(0)))
    fractional = apply(Op.TRUNC, y).differs(y)
    odd = ~fractional & apply(Op.TRUNC, y * 0.5).differs(y * 0.5)
    result = where(fractional & (x < 0) & is_finite(x), x.like(math.nan), where(odd, flip_sign(result, x), result))
    return where(y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf)), x.like(1), result)


def log_add_exp(a: Expr, b: Expr) -> Expr:
    larger = where(a > b, a, b)
    high, low = exact_sum(where(a > b, b, a), -larger)
    high = where(a.equals(b), a.like(0), high)  # equal infinities too
    return larger + log1p(exp(high, where(abs(a - b) < reach(a), low, a.like(0))))


def _log1p_of_sum(x: Expr, ordinary: Expr) -> Expr:
    """`ordinary` tends to 2x, and overflows on its way."""
    large = x > 2.0 ** (x.dtype.fraction_bits + 2)
    result = log1p(where(large, x, ordinary))
    return where(large, result + math.log(2), result)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    return flip_sign(_log1p_of_sum(size, size.fma(size / (sqrt(x.fma(x, 1)) + 1), size)), x)


def acosh(x: Expr) -> Expr:
    excess = x - 1
    return where(x < 1, x.like(math.nan), _log1p_of_sum(x, excess + sqrt(excess.fma(excess, excess * 2))))


def atanh(x: Expr) -> Expr:
    size = abs(x)
    twice, rest = size * 2, -size + 1
    return flip_sign(log1p(where(size < 0.5, twice.fma(size / rest, twice), twice / rest)) * 0.5, x)
