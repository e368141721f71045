"""bf16 and the 8-bit floats, which the host computes with as f32. Each is held in the low bits of a word."""

import math
from typing import NamedTuple

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F32, I32, U32, Value, where

SIGN = 0x80
_SINGLE_MANTISSA, _SINGLE_BIAS = n.MANTISSA_BITS[32], n.EXPONENT_BIAS[32]


def from_brain(word: Value) -> Value:
    return (word << 16).view(F32)


def to_brain(x: Value) -> Value:
    """To nearest even."""
    word = x.unsigned
    return where(n.is_nan(x), n.quieted(x).unsigned, word + 0x7FFF + (word >> 16 & 1)) >> 16


class Float8(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: int  # The code of the largest finite number
    nan: int  # SIGN in the formats that have it in the place of -0
    has_infinity: bool = False

    def decode(self, word: Value) -> Value:
        code = word & SIGN - 1
        size = (code << self._dropped_bits).view(F32) * 2.0 ** (_SINGLE_BIAS - self.bias)
        size = where((word & 0xFF).eq(SIGN) if self.nan == SIGN else code > self.largest, math.nan, size)
        if self.has_infinity:
            size = where(code.eq(self.largest + 1), math.inf, size)
        return (size.unsigned | (word & SIGN) << 24).view(F32)

    def encode(self, x: Value, noise: Value | None = None) -> Value:
        """To nearest even, or toward zero after adding `noise` / 2^32 of the last place. Nothing saturates."""
        dropped, size = self._dropped_bits, abs(x)
        is_denormal = size < 2.0 ** (1 - self.bias)
        steps = where(is_denormal, size, 0) * 2.0 ** (self.bias - 1 + self.mantissa_bits)
        if noise is None:
            steps, carry = steps.intrinsic("rint"), (size.unsigned >> dropped & 1) + ((1 << dropped - 1) - 1)
        else:
            carry = noise >> 32 - dropped
            steps += carry.signed.to(F32) * 2.0**-dropped
        normal = (size.unsigned + carry >> dropped) - (_SINGLE_BIAS - self.bias << self.mantissa_bits)
        code = where(is_denormal, steps.to(I32).to(U32), normal)
        sign = x.unsigned >> 24 & SIGN
        if self.nan == SIGN:
            sign = where(code.eq(0), 0, sign)
        code = where(code > self.largest, self.largest + 1 if self.has_infinity else self.nan, code)
        return where(n.is_nan(x), self.nan, code) | sign

    @property
    def _dropped_bits(self) -> int:
        return _SINGLE_MANTISSA - self.mantissa_bits


# RDNA4 has the Open Compute Project's E4M3 and E5M2. CDNA3 has older ones, with no infinity and no -0.
FLOAT8 = {
    "fp8": Float8(3, 7, 0x7E, 0x7F),
    "bf8": Float8(2, 15, 0x7B, 0x7E, has_infinity=True),
    "fp8_fnuz": Float8(3, 8, 0x7F, SIGN),
    "bf8_fnuz": Float8(2, 16, 0x7F, SIGN),
}
