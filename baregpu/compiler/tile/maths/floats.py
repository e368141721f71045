"""The parts of a float32 or a float64, polynomials, and arithmetic in twice the precision."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, apply, where
from baregpu.core.dtypes import DType, integer

Table = Mapping[int, Sequence[float]]
"""One of `coefficients`."""


def bits_of(x: Expr) -> Expr:
    return x.bitcast(integer(x.dtype.bits, signed=True))


def is_nan(x: Expr) -> Expr:
    return x.differs(x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def sqrt(x: Expr) -> Expr:
    return apply(Op.SQRT, x)


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """Negated if `sign` has its sign bit set."""
    return (bits_of(x) ^ (bits_of(sign) & -(1 << x.dtype.bits - 1))).bitcast(x.dtype)


def copy_sign(x: Expr, sign: Expr) -> Expr:
    return flip_sign(bits_of(x) & (1 << x.dtype.bits - 1) - 1, sign).bitcast(x.dtype)


def at_most(x: Expr, limit: Expr | float) -> Expr:
    """NaN stays NaN."""
    return where(x > limit, x.like(limit), x)


def at_least(x: Expr, limit: Expr | float) -> Expr:
    return where(x < limit, x.like(limit), x)


def power_of_two(exponent: Expr, dtype: DType) -> Expr:
    """For the exponents of normal numbers."""
    return ((exponent + dtype.bias) << dtype.fraction_bits).bitcast(dtype)


def nearest_whole(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """The whole number nearest to x * factor, as a float and as an integer. It must be below 2^22, or 2^51."""
    # Adding this number rounds to an integer, and leaves that integer in the low bits.
    rounder = 1.5 * 2**x.dtype.fraction_bits
    shifted = x.fma(factor, rounder)
    return shifted - rounder, bits_of(shifted) - x.dtype.encode(rounder)


def polynomial(x: Expr, table: Table) -> Expr:
    *others, last = table[x.dtype.bits]
    result = x.like(last)
    for coefficient in reversed(others):
        result = result.fma(x, coefficient)
    return result


def odd_polynomial(x: Expr, square: Expr, table: Table) -> Expr:
    """x + x^3 P(x^2)."""
    return x.fma(square * polynomial(square, table), x)


class Pair(NamedTuple):
    """A number as the sum of two floats, of which `low` is much the smaller (Dekker, 1971)."""

    high: Expr
    low: Expr

    @staticmethod
    def constant(table: Table, like: Expr) -> Pair:
        return Pair(*map(like.like, table[like.dtype.bits][:2]))

    def times(self, other: Pair) -> Pair:
        high, low = exact_product(self.high, other.high)
        return Pair(high, self.high.fma(other.low, self.low.fma(other.high, low)))

    def plus_smaller(self, other: Pair) -> Pair:
        high, low = ordered_sum(self.high, other.high)
        return Pair(high, low + (self.low + other.low))

    def rounded(self) -> Expr:
        return self.high + self.low


def exact_product(a: Expr, b: Expr) -> Pair:
    high = a * b
    return Pair(high, a.fma(b, -high))


def exact_sum(a: Expr, b: Expr) -> Pair:
    high = a + b
    from_b = high - a
    return Pair(high, (a - (high - from_b)) + (b - from_b))


def ordered_sum(a: Expr, b: Expr) -> Pair:
    """Exact if `a` is zero, or at least as large as `b`."""
    high = a + b
    return Pair(high, b - (high - a))
