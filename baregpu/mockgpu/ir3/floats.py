"""Floats as the Adreno 630 has them: denormals are zeros, in both widths (Mesa's tu_device.cc)."""

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, F64, Type, Value, where

TOWARD_ZERO, NEAREST, UP, DOWN = ROUNDINGS = ("zero", "even", "pos_infinity", "neg_infinity")
_TO_WHOLE = {TOWARD_ZERO: "trunc", NEAREST: "rint", UP: "ceil", DOWN: "floor"}


def flushed(x: Value) -> Value:
    """By its bits, since hosts compare halves only after converting them."""
    sign = 1 << x.type.bits - 1
    exponent = sign - (1 << n.MANTISSA_BITS[x.type.bits])
    return where((x.unsigned & exponent).eq(0), x.unsigned & sign, x.unsigned).view(x.type)


def narrowed(exact: Value, target: Type, rounding: str) -> Value:
    """To the next narrower float."""
    near = exact.to(target)
    if rounding == NEAREST:
        return near
    bits, back = near.unsigned, near.to(exact.type)
    inward = bits - (abs(back) > abs(exact)).to(bits.type)
    if rounding != TOWARD_ZERO:
        inward += (back.ne(exact) & (exact > 0 if rounding == UP else exact < 0)).to(bits.type)
    return inward.view(target)


def to_half(x: Value, rounding: str = NEAREST) -> Value:
    return flushed(narrowed(x, F16, rounding))


def converted(x: Value, target: Type, rounding: str) -> Value:
    """What cov makes of a value of another type."""
    if x.type.kind == "f":
        x = flushed(x).to(F32)
        if target.kind != "f":
            return n.to_integer(x if rounding == TOWARD_ZERO else x.intrinsic(_TO_WHOLE[rounding]), target)
    elif target.kind != "f":
        return x.to(target)
    elif x.type.bits < 32 or rounding == NEAREST:
        x = x.to(F32)
    else:
        x = narrowed(x.to(F64), F32, rounding)
    return to_half(x, rounding) if target == F16 else x
