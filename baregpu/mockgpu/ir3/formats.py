"""Formats whose channels are alike. Between memory and registers, a channel is an f32 or a 32-bit integer."""

import re
from typing import NamedTuple

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, I32, U16, U32, Type, Value, where
from baregpu.mockgpu.ir3.floats import TOWARD_ZERO, narrowed
from baregpu.mockgpu.ir3.instruction import Refused

ONE = 0x3F800000
_KNOWN = re.compile(
    r"((8|16)(_\2|_\2_\2_\2)?_[US](INT|NORM))|(16(_16|_16_16_16)?_FLOAT)|(32(_32){0,3}_(FLOAT|[US]INT))"
)


class Format(NamedTuple):
    bits: int
    channels: int
    kind: str

    @property
    def size(self) -> int:
        return self.bits // 8 * self.channels

    @property
    def one(self) -> int:
        return 1 if self.kind.endswith("INT") else ONE

    @property
    def _range(self) -> tuple[int, int]:
        return (0, (1 << self.bits) - 1) if self.kind[0] == "U" else (-(1 << self.bits - 1), (1 << self.bits - 1) - 1)

    def expanded(self, stored: Value) -> Value:
        if self.kind == "FLOAT":
            return stored.view(Type("f", self.bits)).to(F32).unsigned
        number = stored.to(I32) if self.kind[0] == "U" else stored.signed.to(I32)
        return (number if self.kind.endswith("INT") else n.maximum(number.to(F32) / self._range[1], -1)).unsigned

    def stored(self, word: Value) -> Value:
        (low, high), x = self._range, word.view(F32)
        if self.bits == 32:
            return word
        if self.kind == "FLOAT":
            return x.to(F16).unsigned
        if self.kind.endswith("NORM"):
            word = (where(n.is_nan(x), 0, n.clamp(x, max(low, -1), 1)) * high).intrinsic("rint").to(I32)
        return n.clamp(word.signed if low else word.unsigned, low, high).to(Type("u", self.bits))


def format_of(name: str) -> Format:
    if not _KNOWN.fullmatch(name):
        raise Refused(f"the engine does not implement FMT6_{name}")
    *channels, kind = name.split("_")
    return Format(int(channels[0]), len(channels), kind)


def to_register(word: Value, kind: str) -> Value:
    """Half results are rounded toward zero (Mesa's ir3_nir.c)."""
    return narrowed(word.view(F32), F16, TOWARD_ZERO) if kind == "f16" else word.to(U16) if "16" in kind else word


def from_register(value: Value, kind: str) -> Value:
    return (value.view(F16).to(F32) if kind == "f16" else (value.signed if kind == "s16" else value).to(U32)).unsigned
