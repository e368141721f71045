"""Op.CAST. `tile/maths/conversion.py` has already written out those of bfloat16 and the 8-bit floats."""

import math

from baregpu.compiler.ir3.narrow import double
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.double import Number
from baregpu.compiler.ir3.narrow.integers import word_count, wrapped
from baregpu.compiler.ir3.narrow.single import EXPONENT, ONE, PLACES, SIZE, Single
from baregpu.compiler.ir3.narrow.spans import SIGN, WORD_BITS
from baregpu.compiler.ir3.narrow.wide import Wide, choose
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.core.dtypes import DType, bool_, float16, float32, float64, uint8
from baregpu.core.errors import CompileError

HALF_SIGN = 0x8000
HALF_LEAST_NORMAL = 2.0 ** (1 - float16.bias)
HALF_STEP = HALF_LEAST_NORMAL / 2**float16.fraction_bits
"""Between subnormal numbers."""


def cast(x: Wide, old: DType, new: DType) -> Wide:
    if old is bool_:
        if new.is_float:
            one = Wide([x.low.as_word()]).resized(word_count(new)).like(new.encode(1))
            return choose(x.low, one, one.like(0))
        return cast(Wide([x.low.as_word()]), uint8, new)
    if old is float16:
        return cast(Wide([_from_half(x.low)]), float32, new)
    if old is new:
        return x
    if old.is_narrow or (new.is_narrow and (old, new) != (float32, float16)) or (old.is_float and new is bool_):
        raise CompileError(f"there is no direct cast from {old} to {new}")
    if new is float16:
        return Wide([_to_half(Single(x.low))])
    if new is bool_:
        return Wide([(x.low & 1).differs(0)])
    if old.is_integer:
        if new.is_integer:
            return wrapped(x.resized(word_count(new), old.kind == "int"), new)
        return (_integer_to_single if new is float32 else _integer_to_double)(x, old.kind == "int")
    if new.is_integer:
        return _single_to_integer(Single(x.low), new) if old is float32 else _double_to_integer(x, new)
    if new is float64:
        return double.unless_special(double.packed(double.unpacked(x, float32)), Single(x.low))
    special = x.top & SIGN | double.is_nan(x).choose(float32.encode(math.nan), EXPONENT)
    return choose(double.is_finite(x), double.packed(double.unpacked(x), float32), Wide([special]))


def _from_half(bits: Word) -> Word:
    """The chip flushes subnormal float16 too, so those are converted as integers."""
    usual, size = bits.apply(Narrow.NARROW).apply(Narrow.HALF_TO_FLOAT), bits & HALF_SIGN - 1
    return (size < float16.encode(HALF_LEAST_NORMAL)).choose(usual | (Single.of(size) * HALF_STEP).bits, usual)


def _to_half(x: Single) -> Word:
    rounder = HALF_STEP * 2**PLACES  # its last place is one step
    subnormal = (abs(x) + rounder).bits & HALF_SIGN - 1 | x.bits >> 16 & HALF_SIGN
    return (abs(x) < HALF_LEAST_NORMAL).choose(subnormal, x.bits.apply(Narrow.FLOAT_TO_HALF).apply(Narrow.WIDEN))


def _sign_and_size(x: Wide, signed: bool) -> tuple[Word, Wide]:
    return (x.top & SIGN, abs(x)) if signed else (x.low.like(0), x)


def _integer_to_single(x: Wide, signed: bool) -> Wide:
    if x.fits(WORD_BITS, signed):
        return Wide([Single.of(x.low, signed).bits])
    sign, size = _sign_and_size(x, signed)
    short = size.top.equals(0)
    zeros = short.choose(WORD_BITS, size.top.apply(Narrow.LEADING_ZEROS))
    moved = size << zeros
    leading = Single.of(Wide([moved.top]).sticky(moved.low).low)
    return Wide([(leading * Single(ONE + (WORD_BITS << PLACES) - (zeros << PLACES))).bits | sign])


def _integer_to_double(x: Wide, signed: bool) -> Wide:
    sign, size = _sign_and_size(x, signed)
    digits = size if size.fits(size.bits - 1) else size.resized(len(size.words) + 1)
    return double.packed(Number(sign, digits, sign.like(0)))


def _saturated(value: Wide, dtype: DType, too_low: Word, too_high: Word, nan: Word) -> Wide:
    least, greatest = (value.like(int(limit)) for limit in dtype.limits)
    return wrapped(choose(too_high, greatest, choose(too_low, least, choose(nan, value.like(0), value))), dtype)


def _single_to_integer(x: Single, dtype: DType) -> Wide:
    signed = dtype.kind == "int"
    if dtype.bits <= WORD_BITS:
        value = Wide([x.truncated(signed)])
    else:
        high = (abs(x) * 2.0**-WORD_BITS).truncated()
        value = Wide([Single.of(high).times_plus(-(2.0**WORD_BITS), abs(x)).truncated(), high])
        value = value.negated_if(x.bits.is_negative()) if signed else value
    least, greatest = dtype.limits
    return _saturated(value, dtype, x < float(least), x >= float(greatest + 1), x.apply(Narrow.NOT_EQUAL_F, x))


def _double_to_integer(x: Wide, dtype: DType) -> Wide:
    signed, negative = dtype.kind == "int", x.top.is_negative()
    exponent = ((x.top & SIZE) >> double.TOP_PLACES) - float64.bias
    digits = x << float64.bits - 1 - double.PLACES | double.NEGATIVE
    size = choose(exponent.is_negative(), x.like(0), digits >> float64.bits - 1 - exponent).resized(word_count(dtype))
    nan = double.is_nan(x)
    beyond = exponent.like(dtype.bits - signed).apply(Narrow.LESS_EQUAL_S, exponent) & ~nan
    value, too_low = (size.negated_if(negative), beyond & negative) if signed else (size, negative)
    return _saturated(value, dtype, too_low, beyond & ~negative, nan)
