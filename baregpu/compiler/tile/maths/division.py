"""`//` and `%` as NumPy defines them, for integers and for floats."""

import math

from baregpu.compiler.ops import Op
from baregpu.compiler.tile.expr import Expr, apply, repeat, where
from baregpu.compiler.tile.maths.floats import at_least, bits_of, copy_sign, flip_sign, is_finite
from baregpu.core.dtypes import int32


def floor_divide(a: Expr, b: Expr) -> Expr:
    return (_divide_floats if a.dtype.is_float else _divide_integers)(a, b)[0]


def remainder(a: Expr, b: Expr) -> Expr:
    return (_divide_floats if a.dtype.is_float else _divide_integers)(a, b)[1]


def _divide_integers(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The instruction never sees 0 or -1, on which a processor may trap."""
    signed = a.dtype.kind == "int"
    awkward = b.equals(0) | b.equals(-1) if signed else b.equals(0)
    divisor = where(awkward, b.like(1), b)
    quotient = apply(Op.TRUNCATED_DIVIDE, a, divisor)
    rest = a - quotient * divisor
    if signed:
        too_high = rest.differs(0) & ((rest ^ b) < 0)
        quotient, rest = quotient - too_high.cast(a.dtype), where(too_high, rest + b, rest)
    return where(awkward, a * b, quotient), rest


def _divide_floats(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    rest = flip_sign(_exact_remainder(abs(a), abs(b)), a)
    too_high = rest.differs(0) & (rest < 0).differs(b < 0)
    quotient = (a - rest) / b - too_high.cast(a.dtype)
    whole = apply(Op.FLOOR, quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)  # the division may have rounded
    whole = flip_sign(copy_sign(whole, a), b)
    return where(b.equals(0), a / b, whole), copy_sign(where(too_high, rest + b, rest), b)


def _exact_remainder(a: Expr, b: Expr) -> Expr:
    """Long division of sizes, with nearly a whole significand of the quotient in each step."""
    dtype, places = a.dtype, a.dtype.fraction_bits
    stride = places - 1
    subnormal = b < 2.0 ** (1 - dtype.bias)
    fraction = bits_of(where(subnormal, b * 2.0**places, b)) & (1 << places) - 1
    unit = (fraction | dtype.encode(2.0**-stride)).bitcast(dtype)
    distance = ((bits_of(a) >> places) - (bits_of(b) >> places)).cast(int32) + subnormal.cast(int32) * places
    defined = is_finite(a) & (b > 0)
    steps = apply(Op.TRUNCATED_DIVIDE, distance, distance.like(stride)) + 1

    def step(rest: Expr) -> list[Expr]:
        divisor = at_least(unit * (bits_of(rest) & dtype.encode(math.inf)).bitcast(dtype), b)
        # Away from both ends of the range, since Adreno flushes at one and its products overflow at the other.
        scale, back = (where(rest < 1, a.like(2.0**power), a.like(2.0**-power)) for power in (2 * places, -2 * places))
        scaled, divisor = rest * scale, divisor * scale
        left = (-apply(Op.TRUNC, scaled / divisor)).fma(divisor, scaled)
        return [where(rest < b, rest, where(left < 0, left + divisor, left) * back)]

    (rest,) = repeat(where(defined & ~(a < b), steps, steps.like(0)), [a], step)
    return where(defined, rest, a.like(math.nan))
