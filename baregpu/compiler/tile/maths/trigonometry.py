"""The circular functions and their inverses."""

import math

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, apply, rarely, where
from baregpu.compiler.tile.maths import coefficients
from baregpu.compiler.tile.maths.floats import (
    Pair,
    bits_of,
    exact_product,
    exact_sum,
    flip_sign,
    is_finite,
    nearest_whole,
    odd_polynomial,
    ordered_sum,
    polynomial,
    sqrt,
)
from baregpu.core.dtypes import int32, integer, uint32

HUGE_ANGLE = {32: 2.0**17, 64: 2.0**40}
"""Below it, three parts of pi/2 reduce an angle well enough."""
WINDOW_WORDS = 3


def _reduce(size: Expr) -> tuple[Expr, Pair]:
    """An n, right in its two low bits, and an r within about pi/4, such that size = n pi/2 + r."""
    first, second, third = coefficients.HALF_PI[size.dtype.bits]
    whole, quadrant = nearest_whole(size, 2 / math.pi)
    product = exact_product(whole, size.like(-second))
    high, low = exact_sum(whole.fma(-first, size), product.high)
    usual = [quadrant, high, low + whole.fma(-third, product.low)]
    quadrant, high, low = rarely((size > HUGE_ANGLE[size.dtype.bits]) & is_finite(size), _reduce_huge(size), usual)
    return quadrant, ordered_sum(high, low)


def _reduce_huge(size: Expr) -> list[Expr]:
    """Payne and Hanek's method: multiply the significand by only those bits of 2/pi that matter modulo 4."""
    width, places = size.dtype.bits, size.dtype.fraction_bits
    bits = size.bitcast(integer(width, signed=False))
    significand = bits & (1 << places) - 1 | 1 << places
    top, middle, bottom = _window((bits >> places) - (size.dtype.bias + places + 2 - width))
    # The product has two bits before the point.
    product = significand * middle
    second = product + apply(Op.MULTIPLY_HIGH, significand, bottom)
    first = significand * top + apply(Op.MULTIPLY_HIGH, significand, middle) + (second < product).cast(bits.dtype)
    quadrant = (first + (1 << width - 3)) >> width - 2
    # Its fraction, read as signed, is what the nearest quadrant leaves. Half a word converts exactly.
    upper, lower = first << 2 | second >> width - 2, second << 2 | (significand * bottom) >> width - 2
    half = width // 2
    high = (upper >> half).cast(integer(half, signed=True)).cast(int32).cast(size.dtype) * 2.0**-half
    low = size.like(0)
    for place, piece in enumerate([upper, lower >> half, lower], 2):
        high, lost = ordered_sum(high, (piece & (1 << half) - 1).cast(uint32).cast(size.dtype) * 2.0 ** (-half * place))
        low = low + lost
    return [bits_of(quadrant), *Pair(high, low).times(Pair.constant(coefficients.HALF_PI, size))]


def _window(start: Expr) -> list[Expr]:
    """Words of 2/pi from bit `start`, counted from one word before the point."""
    width = start.dtype.bits
    digits, last = width // 4, {32: 4, 64: 16}[width]
    text = "0" * digits + coefficients.TWO_OVER_PI
    words = [start.like(int(text[n * digits : (n + 1) * digits], 16)) for n in range(last + WINDOW_WORDS + 1)]
    # A barrel shifter, since each element of a vector may want other words.
    for step in (last >> level for level in range(last.bit_length())):
        moves = (start & step * width).differs(0)
        words = [
            where(moves, words[n + step], words[n]) if n + step < len(words) else words[n]
            for n in range(step + WINDOW_WORDS)
        ]
    shift = start & width - 1
    return [words[n] << shift | (words[n + 1] >> 1) >> (shift ^ width - 1) for n in range(WINDOW_WORDS)]


def _sine_and_cosine(angle: Pair) -> tuple[Pair, Pair]:
    r, tail = angle
    square, lost = exact_product(r, r)
    sine = Pair(r, (r * square).fma(polynomial(square, coefficients.SIN), tail))
    high, low = ordered_sum(r.like(1), square * -0.5)
    small = (-r).fma(tail, lost.fma(-0.5, low))
    return sine, Pair(high, (square * square).fma(polynomial(square, coefficients.COS), small))


def _sine_in(quadrant: Expr, angle: Pair) -> Expr:
    sine, cosine = _sine_and_cosine(angle)
    value = where((quadrant & 1).differs(0), cosine.rounded(), sine.rounded())
    return flip_sign(value, quadrant << quadrant.dtype.bits - 2)


def sin(x: Expr) -> Expr:
    return flip_sign(_sine_in(*_reduce(abs(x))), x)


def cos(x: Expr) -> Expr:
    quadrant, angle = _reduce(abs(x))
    return _sine_in(quadrant + 1, angle)


def tan(x: Expr) -> Expr:
    quadrant, angle = _reduce(abs(x))
    sine, cosine = (ordered_sum(*value) for value in _sine_and_cosine(angle))
    odd = (quadrant & 1).differs(0)
    above = Pair(*(where(odd, -c, s) for s, c in zip(sine, cosine, strict=True)))
    below = Pair(*(where(odd, s, c) for s, c in zip(sine, cosine, strict=True)))
    reciprocal = x.like(1) / below.high
    quotient = above.high * reciprocal
    left_over = (-quotient).fma(below.high, above.high) + (-quotient).fma(below.low, above.low)
    return flip_sign(left_over.fma(reciprocal, quotient), x)


def _from_quarter_turns(count: int, angle: Expr) -> Expr:
    """count * pi/2 - angle."""
    high, low, _ = coefficients.HALF_PI[angle.dtype.bits]
    return -(angle - count * low) + count * high


def _small_asin(size: Expr) -> tuple[Expr, Expr]:
    """Whether `size` is above 1/2; and half its acos if so, or else its asin."""
    large = size > 0.5
    square = where(large, size.fma(-0.5, 0.5), size * size)
    return large, odd_polynomial(where(large, sqrt(square), size), square, coefficients.ASIN)


def asin(x: Expr) -> Expr:
    large, angle = _small_asin(abs(x))
    return flip_sign(where(large, _from_quarter_turns(1, angle * 2), angle), x)


def acos(x: Expr) -> Expr:
    large, angle = _small_asin(abs(x))
    outer = where(x < 0, _from_quarter_turns(2, angle * 2), angle * 2)
    return where(large, outer, _from_quarter_turns(1, flip_sign(angle, x)))


def _first_quadrant(steep: Expr, slope: Expr) -> Expr:
    angle = odd_polynomial(slope, slope * slope, coefficients.ATAN)
    return where(steep, _from_quarter_turns(1, angle), angle)


def atan(x: Expr) -> Expr:
    size = abs(x)
    return flip_sign(_first_quadrant(size > 1, where(size > 1, x.like(1) / size, size)), x)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    angle = _first_quadrant(steep, where(rise.equals(run), (rise > 0).cast(x.dtype), slope))  # 0/0 and inf/inf too
    return flip_sign(where(bits_of(x) < 0, _from_quarter_turns(2, angle), angle), y)


def hypot(a: Expr, b: Expr) -> Expr:
    a, b = abs(a), abs(b)
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    limit, factor = 2.0 ** (a.dtype.bias // 3), 2.0 ** (a.dtype.bias * 3 // 4)

    def scale(if_huge: float) -> Expr:
        return where(larger > limit, a.like(if_huge), where(larger < 1 / limit, a.like(1 / if_huge), a.like(1)))

    down = scale(1 / factor)
    x, y = larger * down, smaller * down
    return where(a.equals(math.inf) | b.equals(math.inf), a.like(math.inf), sqrt(x.fma(x, y * y)) * scale(factor))
