"""Conversion between any two dtypes."""

import math

from baregpu.compiler.tile.expr import Expr, constant, where
from baregpu.compiler.tile.maths.floats import at_most, is_nan
from baregpu.core.dtypes import DType, bfloat16, bool_, float8_e5m2, float16, float32, float64, uint8, uint16, uint32

FLOAT8_SIGN = 0x80
FLOAT8_SIZE = 0x7F


def convert(x: Expr, dtype: DType) -> Expr:
    """Round to nearest even between floats. From float to integer: truncate, saturate, and make NaN zero."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow:
        return convert(_widened(x), dtype)
    if dtype is bool_:
        return x.differs(0)
    if not dtype.is_narrow:
        return x.cast(dtype)
    single = _round_to_odd(x.cast(float64)) if x.dtype is not float32 and x.dtype.bits > 16 else x.cast(float32)
    if dtype is float16:
        return single.cast(dtype)
    if dtype is not bfloat16:
        return _to_float8(single, dtype)
    bits = single.bitcast(uint32)
    rounded = where(is_nan(single), (bits | 0x400000) >> 16, _drop_bits(bits, 16))
    return rounded.cast(uint16).bitcast(bfloat16)


def _widened(x: Expr) -> Expr:
    if x.dtype is float16:
        return x.cast(float32)
    if x.dtype is bfloat16:
        return (x.bitcast(uint16).cast(uint32) << 16).bitcast(float32)
    # Both 8-bit formats go by way of a float16 with the same fields, subnormal ones included.
    bits = x.bitcast(uint8).cast(uint32)
    if x.dtype is float8_e5m2:
        return (bits << 8).cast(uint16).bitcast(float16).cast(float32)
    half = ((bits + (bits & FLOAT8_SIGN)) << 7).cast(uint16).bitcast(float16)
    value = half.cast(float32) * 2.0 ** (float16.bias - x.dtype.bias)
    return where((bits & FLOAT8_SIZE).equals(FLOAT8_SIZE), constant(math.nan, float32), value)


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Rounds to nearest even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_float8(x: Expr, dtype: DType) -> Expr:
    """What is too large becomes infinite, or NaN in the format that has no infinity."""
    size, dropped = abs(x), float32.fraction_bits - dtype.fraction_bits
    normal = _drop_bits(size.bitcast(uint32), dropped) - (float32.bias - dtype.bias << dtype.fraction_bits)
    smallest_normal = 2.0 ** (1 - dtype.bias)
    rounder = smallest_normal * 2**dropped  # its last place is the least subnormal number
    subnormal = (size + rounder).bitcast(uint32) - float32.encode(rounder)
    code = at_most(where(size < smallest_normal, subnormal, normal), dtype.encode(math.inf))
    code = where(is_nan(x), code.like(dtype.encode(math.nan)), code)
    return (code | (x.bitcast(uint32) >> 24) & FLOAT8_SIGN).cast(uint8).bitcast(dtype)


def _round_to_odd(x: Expr) -> Expr:
    """To float32, in such a way that rounding once more gives what rounding directly would have."""
    nearest = x.cast(float32)
    back = nearest.cast(float64)
    truncated = nearest.bitcast(uint32) - (abs(back) > abs(x)).cast(uint32)
    return (truncated | back.differs(x).cast(uint32)).bitcast(float32)
