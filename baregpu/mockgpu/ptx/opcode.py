"""An opcode's parts, and the meaning of one that only computes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from baregpu.mockgpu.engine.ir import BIT, F32, F64, U16, U32, U64, Type, Value
from baregpu.mockgpu.engine.numerics import join, split

UNIMPLEMENTED = "the engine does not implement it"

# Halves and pairs travel as their bits.
TYPES = {
    **{f"{letter}{bits}": Type(kind, bits) for letter, kind in ("bu", "uu", "si") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), U16),
    **dict.fromkeys(("f16x2", "bf16x2", "u16x2", "s16x2"), U32),
    **dict.fromkeys(("tf32", "e4m3", "e5m2", "u4", "s4", "u2", "s2", "b1"), U32),  # Packed in words
    "f32x2": U64,
    "f32": F32,
    "f64": F64,
    "pred": BIT,
}


class Refused(Exception):
    """Why an instruction cannot run."""


class Opcode(NamedTuple):
    """Modifiers that start with + are the engine's own, for forms that PTX tells apart by their operands."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join((self.name, *sorted(self.modifiers), *self.types))

    def allow(self, modifiers: str) -> None:
        if not self.modifiers <= set(modifiers.split()):
            raise Refused(UNIMPLEMENTED)

    def choice(self, modifiers: str, default: str | None = None) -> str:
        """Which one of these it has."""
        found = self.modifiers.intersection(modifiers.split())
        if len(found) == 1:
            return next(iter(found))
        if found or default is None:
            raise Refused(UNIMPLEMENTED)
        return default

    def only_type(self, types: str) -> str:
        if len(self.types) != 1 or self.types[0] not in types.split():
            raise Refused(UNIMPLEMENTED)
        return self.types[0]


@functools.lru_cache(maxsize=4096)
def parse_opcode(text: str) -> Opcode:
    name, *words = text.split(".")
    modifiers = frozenset(word for word in words if word not in TYPES)
    return Opcode(name, modifiers, tuple(word for word in words if word in TYPES))


class Operation(NamedTuple):
    opcode: Opcode  # Of all that compute the same bits, the one whose handlers they share
    outputs: tuple[Type, ...]
    inputs: tuple[Type, ...]
    function: Callable[..., Any]
    by_words: bool = False  # It takes and gives each 64-bit operand as two words, which is how registers hold them


def on_halves(function: Callable[..., Value]) -> Callable[..., Value]:
    """`function` on the low halves of its operands, and on the high ones."""
    return lambda *operands: join(*(function(*halves) for halves in zip(*map(split, operands), strict=True)))
