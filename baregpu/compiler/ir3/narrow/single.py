"""float32 arithmetic, with the correctly rounded division, square root and fused multiply-add that the chip lacks."""

from __future__ import annotations

import math

from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.spans import ANY, SIGN, Span
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import float32, uint32

PLACES = float32.fraction_bits
UNIT = 1 << PLACES
"""The leading bit of a significand, and the lowest of the exponent."""
FRACTION = UNIT - 1
EXPONENT = float32.encode(math.inf)
SIZE = SIGN - 1
ONE = float32.encode(1)

SHORTFALL = 1 - 2.0**-19
"""Makes an estimate certain to be too low, if rcp and rsq are within 8 units in the last place. Vulkan allows 2.5."""
UPPER_DIGITS = 0xFFFFF000
"""Leaves 12 bits of a significand, so that products of such parts are exact."""
SMALL, MAGNIFIER, HUGE = 2.0**-50, 2.0**40, 2.0**40
"""Beside a term above SMALL, no bit that could be flushed matters. The factors of smaller sums are magnified."""

_COMPARISONS = {
    Op.LESS: Narrow.LESS_F,
    Op.LESS_EQUAL: Narrow.LESS_EQUAL_F,
    Op.EQUAL: Narrow.EQUAL_F,
    Op.NOT_EQUAL: Narrow.NOT_EQUAL_F,
}
_ROUNDINGS = {Op.FLOOR: Narrow.FLOOR_F, Op.CEIL: Narrow.CEIL_F, Op.TRUNC: Narrow.TRUNC_F, Op.ROUND: Narrow.ROUND_F}


class Single:
    """A word, read as a float."""

    __slots__ = ("bits",)

    def __init__(self, bits: Word) -> None:
        self.bits = bits

    @staticmethod
    def of(whole: Word, signed: bool = False) -> Single:
        if whole.known is not None:
            return Single(whole).like(whole.known - 2 * (whole.known & SIGN) * signed)
        return Single(whole.apply(Narrow.SIGNED_TO_FLOAT if signed else Narrow.UNSIGNED_TO_FLOAT))

    def truncated(self, signed: bool = False, span: Span = ANY) -> Word:
        code = Narrow.FLOAT_TO_SIGNED if signed else Narrow.FLOAT_TO_UNSIGNED
        return self.bits.writer.emit(code, uint32, (self.bits,), span=span)

    @property
    def known(self) -> float | None:
        return None if self.bits.known is None else float32.decode(self.bits.known)

    def like(self, other: Single | float) -> Single:
        return other if isinstance(other, Single) else Single(self.bits.like(float32.encode(other)))

    def apply(self, code: Narrow, *others: Single | float) -> Word:
        return _modified(self.bits).apply(code, *(_modified(self.like(other).bits) for other in others))

    def __neg__(self) -> Single:
        return Single(self.bits ^ SIGN)

    def __abs__(self) -> Single:
        return Single(self.bits & SIZE)

    def __add__(self, other: Single | float) -> Single:
        return Single(self.apply(Narrow.ADD_F, other))

    def __sub__(self, other: Single | float) -> Single:
        return self + -self.like(other)

    def __mul__(self, other: Single | float) -> Single:
        return Single(self.apply(Narrow.MULTIPLY_F, other))

    def times_plus(self, factor: Single | float, addend: Single | float) -> Single:
        return Single(self.apply(Narrow.MULTIPLY_ADD_F, factor, addend))

    def __lt__(self, other: Single | float) -> Word:
        return self.apply(Narrow.LESS_F, other)

    def __gt__(self, other: Single | float) -> Word:
        return self.like(other) < self

    def __ge__(self, other: Single | float) -> Word:
        return self.like(other).apply(Narrow.LESS_EQUAL_F, self)

    def reciprocal(self) -> Single:
        """Approximate."""
        known = self.known
        return (
            self.like(1 / known) if known and _is_normal(self.bits).known else Single(self.apply(Narrow.RECIPROCAL_F))
        )

    def low_reciprocal(self) -> Single:
        return self.reciprocal() * SHORTFALL

    def unless(self, condition: Word, other: Single | float) -> Single:
        return Single(condition.choose(self.like(other).bits, self.bits))


def _modified(x: Word) -> Word:
    """Signs are changed on the bits, which keeps subnormal numbers. Arithmetic can have that done for nothing."""
    negated = absolute = False
    while x.made_by(Narrow.XOR, SIGN) or x.made_by(Narrow.AND, SIZE):
        absolute |= x.op is Narrow.AND
        negated ^= not absolute
        x = x.operand(0)
    x = x.apply(Narrow.ABS_F) if absolute else x
    return x.apply(Narrow.NEGATE_F) if negated else x


def compare(op: Op, a: Single, b: Single) -> Word:
    return a.apply(_COMPARISONS[op], b)


def compute(op: Op, a: Single, *others: Single) -> Single:
    match op:
        case Op.MULTIPLY_ADD:
            return a.times_plus(*others)
        case Op.ADD:
            return a + others[0]
        case Op.SUBTRACT:
            return a - others[0]
        case Op.MULTIPLY:
            return a * others[0]
        case Op.DIVIDE:
            return divide(a, *others)
        case Op.FMA:
            return fused_multiply_add(a, *others)
        case Op.SQRT:
            return square_root(a)
        case Op.NEGATE:
            return -a
        case Op.ABS:
            return abs(a)
    return Single(a.apply(_ROUNDINGS[op]))


def _is_normal(x: Word) -> Word:
    return (x & EXPONENT) - UNIT < EXPONENT - UNIT


def _is_power_of_two(x: Word) -> bool:
    """Or a zero, or an infinity."""
    if x.known is not None:
        return not x.known & FRACTION
    return _is_power_of_two(x.operand(0)) if x.made_by(Narrow.XOR, SIGN) else x.made_by(Narrow.SHIFT_LEFT, PLACES)


def divide(a: Single, b: Single) -> Single:
    """Divides the significands as integers. An estimate is so near that the low word of the remainder is all of it."""
    inverse = b.reciprocal()
    if inverse.known is not None and _is_power_of_two(b.bits) and _is_normal(inverse.bits).known:
        return a * inverse
    above, below = (x.bits & FRACTION | UNIT for x in (a, b))
    smaller = above < below
    above = smaller.choose(above << 1, above)
    scale = Single.of(below).reciprocal()
    first = (Single.of(above) * (UNIT * SHORTFALL) * scale).truncated(span=(0, 2 * UNIT - 1))
    rest = (above << PLACES) - first * below
    second = (Single.of(rest) * scale).truncated(span=(0, 0xFF))
    # A quotient is never halfway between two floats.
    rounds_up = (below >> 1).apply(Narrow.LESS_S, rest - second * below)
    fraction = first + second + rounds_up.as_word() + smaller.choose(-2 * UNIT, -UNIT)
    unbiased = fraction + ((a.bits & EXPONENT) - (b.bits & EXPONENT))
    size = unbiased.apply(Narrow.LESS_S, UNIT - ONE).choose(0, unbiased.apply(Narrow.MIN_S, EXPONENT - ONE) + ONE)
    usual = Single(size | (a.bits ^ b.bits) & SIGN)
    unusual = a * inverse.unless(_is_normal(b.bits), b)
    return unusual.unless(_is_normal(a.bits) & _is_normal(b.bits), usual)


def square_root(x: Single) -> Single:
    """As `divide`. The significand is doubled if that makes the exponent even."""
    significand = (x.bits & FRACTION | UNIT) << (~x.bits >> PLACES & 1)
    square, exact = Single.of(significand) * float(UNIT), significand << PLACES
    scale = Single(square.apply(Narrow.INVERSE_ROOT_F))
    first = (square * SHORTFALL * scale).truncated(span=(0, 2 * UNIT - 1))
    second = (Single.of(exact - first * first) * 0.5 * scale).truncated()
    root = first + second
    root += root.apply(Narrow.LESS_S, exact - root.apply(Narrow.MULTIPLY_U24, root)).as_word()
    usual = root + ((x.bits + (ONE - 2 * UNIT)) >> 1 & EXPONENT)
    return (x * 1.0).unless(x < 0.0, math.nan).unless(x.bits - UNIT < EXPONENT - UNIT, Single(usual))


def fused_multiply_add(a: Single, b: Single, c: Single) -> Single:
    """Correctly rounded, unless the product alone overflows, or one factor is below 2^-100 and the other above 2^20."""
    if a.known is not None:
        a, b = b, a
    exact = _is_power_of_two(a.bits) or _is_power_of_two(b.bits)
    combine = Single.times_plus if exact else _fused
    if c.known is not None and abs(c.known) >= SMALL:
        return combine(a, b, c)
    # A huge factor would not stay finite, and its product is small only if it is zero.
    small = (abs(a) + abs(b)).times_plus(SMALL / HUGE, abs(a * b) + abs(c)) < SMALL

    def scaled(x: Single, power: int) -> Single:
        return x * x.like(1).unless(small, MAGNIFIER**power)

    factors = (scaled(a, 1), scaled(b, 1)) if b.known is None else (scaled(a, 2), b)
    return scaled(combine(*factors, scaled(c, 2)), -2)


def _parts(x: Single) -> list[Single]:
    upper = Single(x.bits & UPPER_DIGITS)
    if x.known is None or upper.known is None:
        return [upper, x - upper]
    return [upper] if upper.bits is x.bits else [upper, x.like(x.known - upper.known)]


def _fused(a: Single, b: Single, c: Single) -> Single:
    """Dekker's exact product and Knuth's exact sum, whose errors are added with rounding to odd (Boldo and
    Melquiond, 2008)."""
    product = a * b
    total = product + c
    product_error = -product
    for x in _parts(a):
        for y in _parts(b):
            product_error = x.times_plus(y, product_error)
    from_c = total - product
    sum_error = (product - (total - from_c)) + (c - from_c)
    error = sum_error + product_error
    # One of these terms is what the last sum lost, and the other has its sign or is zero.
    lost = (product_error - (error - sum_error)) + (sum_error - (error - product_error))
    odd = error.unless(abs(lost) > 0.0, Single(error.bits + (lost.bits ^ error.bits).signs() | 1))
    # With an infinity or a NaN, the error is NaN.
    return total.unless(abs(error) > 0.0, total + odd)
