"""Floating-point operations whose corner cases are AMD's own."""

import math
from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, U32, Value, where

Choice = Callable[[Value, Value], Value]

# By width: how far v_div_scale scales, and the difference of exponents from which it does.
DIVISION_SCALE = {32: 64, 64: 128}
DIVISION_NEAR_OVERFLOW = {32: 96, 64: 768}


def minimum(a: Value, b: Value) -> Value:
    """A quiet NaN loses to a number, a signalling one wins, and -0 is below +0."""
    if a.type.kind != "f":
        return n.minimum(a, b)
    return _with_nans(a, b, _lesser(a, b))


def maximum(a: Value, b: Value) -> Value:
    if a.type.kind != "f":
        return n.maximum(a, b)
    return _with_nans(a, b, _greater(a, b))


def _lesser(a: Value, b: Value) -> Value:
    """`b` if either is a NaN."""
    return where(a.eq(b), (a.unsigned | b.unsigned).view(a.type), n.minimum(a, b))


def _greater(a: Value, b: Value) -> Value:
    return where(a.eq(b), (a.unsigned & b.unsigned).view(a.type), n.maximum(a, b))


def _with_nans(a: Value, b: Value, result: Value) -> Value:
    result = where(n.is_nan(b), where(n.is_signalling(b), n.quieted(b), a), result)
    return where(n.is_signalling(a), n.quieted(a), result)


def median(a: Value, b: Value, c: Value, lesser: Choice = minimum, greater: Choice = maximum) -> Value:
    low = lesser(a, b)
    middle = greater(low, lesser(greater(a, b), c))
    if a.type.kind != "f":
        return middle
    return where(n.is_nan(a) | n.is_nan(b) | n.is_nan(c), lesser(low, c), middle)


# RDNA4 has those of IEEE 754-2019 instead.


def minimum_number(a: Value, b: Value) -> Value:
    return _number_wins(a, b, _lesser(a, b))


def maximum_number(a: Value, b: Value) -> Value:
    return _number_wins(a, b, _greater(a, b))


def minimum_or_nan(a: Value, b: Value) -> Value:
    return _nan_wins(a, b, _lesser(a, b))


def maximum_or_nan(a: Value, b: Value) -> Value:
    return _nan_wins(a, b, _greater(a, b))


def _number_wins(a: Value, b: Value, result: Value) -> Value:
    return where(n.is_nan(b), where(n.is_nan(a), n.quieted(a), a), result)


def _nan_wins(a: Value, b: Value, result: Value) -> Value:
    first = n.is_signalling(a) | n.is_nan(a) & ~n.is_signalling(b)
    return where(first, n.quieted(a), where(n.is_nan(b), n.quieted(b), result))


def median_number(a: Value, b: Value, c: Value) -> Value:
    return median(a, b, c, minimum_number, maximum_number)


def multiply_zero_wins(a: Value, b: Value) -> Value:
    return where(a.eq(0) | b.eq(0), 0, a * b)


def fraction(x: Value) -> Value:
    below_one = 1 - 2.0 ** -(n.MANTISSA_BITS[x.type.bits] + 1)
    part = x - x.intrinsic("floor")
    return where(part > below_one, below_one, part)


def without_denormals(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """The f32 transcendental unit flushes denormals in every mode."""
    return lambda x: n.flush_denormal(function(n.flush_denormal(x)))


def is_in_class(x: Value, classes: Value) -> Value:
    """From bit 0: signalling NaN, quiet NaN, then infinity, normal, denormal, zero and back, negative first."""
    size = abs(x)
    rank = (size > 0).to(U32) + (size >= n.smallest_normal(x.type)).to(U32) + size.eq(math.inf).to(U32)
    number = where(x.signed < 0, 5 - rank, rank + 6)
    return (classes.to(U32) >> where(n.is_nan(x), (~n.is_signalling(x)).to(U32), number) & 1).ne(0)


def dot2(a: Value, b: Value, c: Value) -> Value:
    (a_low, a_high), (b_low, b_high) = ([half.view(F16).to(F32) for half in n.split(x)] for x in (a, b))
    return n.fma(a_high, b_high, n.fma(a_low, b_low, c))


def with_signs(dot: Callable[[Value, Value, Value], Value]) -> Callable[..., Value]:
    """From bit 0, `signs` negates the lower halves of the two factors, then the upper ones."""
    return lambda a, b, c, signs: dot(
        a ^ (signs & 1) << 15 ^ (signs & 4) << 29, b ^ (signs & 2) << 14 ^ (signs & 8) << 28, c
    )


# The manual's pseudocode for division has slips, such as a post-scale that undoes no pre-scale. These
# three follow its cases, with the factors that make the compiler's sequence round correctly.


def division_scale(x: Value, denominator: Value, numerator: Value) -> tuple[Value, Value]:
    """`x` scaled so that no step of Newton's method meets a denormal, and whether the quotient is scaled too."""
    bits, tiny = x.type.bits, n.smallest_normal(x.type)
    up, down = x * 2.0 ** DIVISION_SCALE[bits], x * 2.0 ** -DIVISION_SCALE[bits]
    huge_denominator, tiny_quotient = abs(denominator) > 1 / tiny, abs(numerator / denominator) < tiny
    difference = n.biased_exponent(numerator) - n.biased_exponent(denominator)
    cases = [
        (numerator.eq(0) | denominator.eq(0), x.like(math.nan), False),
        (difference >= DIVISION_NEAR_OVERFLOW[bits], where(x.eq(denominator), up, x), True),
        (abs(denominator) < tiny, up, False),
        (huge_denominator & tiny_quotient, where(x.eq(denominator), down, x), True),
        (huge_denominator, down, False),
        (tiny_quotient, where(x.eq(numerator), up, x), True),
        (n.biased_exponent(numerator) <= n.MANTISSA_BITS[bits] + 1, up, False),
    ]
    result, scaled = x, tiny_quotient.like(0)
    for condition, value, flag in reversed(cases):
        result, scaled = where(condition, value, result), where(condition, flag, scaled)
    return result, scaled


def division_fma(a: Value, b: Value, quotient: Value, scaled: Value) -> Value:
    """The last correction of a quotient, with its scale undone and one rounding."""
    bits = a.type.bits
    factor = 2.0 ** DIVISION_SCALE[bits]
    result = n.fma(a, b, quotient)
    shrunk = result * where(scaled, 1 / factor, a.like(1))
    # Shrinking rounds a second time. If that broke a tie, what the first rounding lost must decide.
    least = n.smallest_normal(a.type) * 2.0 ** -n.MANTISSA_BITS[bits]
    dropped, lost = result - shrunk * factor, n.fma(a, b, quotient - result)
    wrong_way = abs(dropped).eq(least * factor / 2) & lost.ne(0) & (dropped < 0).eq(lost < 0)
    shrunk = where(wrong_way, shrunk + n.copy_sign(least, dropped), shrunk)
    return where(scaled, where(abs(quotient) >= 1, result * factor, shrunk), result)


def division_fixup(quotient: Value, denominator: Value, numerator: Value) -> Value:
    bits = quotient.type.bits
    difference = n.biased_exponent(numerator) - n.biased_exponent(denominator)
    infinite_numerator, infinite_denominator = abs(numerator).eq(math.inf), abs(denominator).eq(math.inf)
    underflows = difference < -(n.EXPONENT_BIAS[bits] + n.MANTISSA_BITS[bits])
    size = where(n.is_nan(quotient), math.inf, quotient)
    size = where(infinite_denominator | numerator.eq(0) | underflows, 0, size)
    size = where(infinite_numerator | denominator.eq(0), math.inf, size)
    result = n.copy_sign(size, (numerator.unsigned ^ denominator.unsigned).view(size.type))
    undefined = numerator.eq(0) & denominator.eq(0) | infinite_numerator & infinite_denominator
    result = where(n.is_nan(denominator), n.quieted(denominator), where(undefined, -math.nan, result))
    return where(n.is_nan(numerator), n.quieted(numerator), result)
