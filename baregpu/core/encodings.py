"""Machine instructions as fixed bits and named fields, for an encoder and a decoder alike."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

SIGNED_KINDS = frozenset({"int", "offset", "branch"}).union(
    ["reg-relative-gpr", "reg-relative-const", "cat1-relative-gpr-src", "cat1-relative-const-src"]
)

Layout = Mapping[str, tuple[int, int, str]]
"""The lowest bit, the width and the kind of each field."""


class Encoding(NamedTuple):
    """An instruction, or one form of an operand. Bits outside `mask` and all fields are ignored, and written as 0."""

    name: str
    bits: int
    mask: int
    fields: Layout
    implied: Mapping[str, int] = {}
    """What other instructions have a field for, and this one fixes by its opcode."""

    def matches(self, word: int) -> bool:
        return word & self.mask == self.bits

    def encode(self, **values: int) -> int:
        """The word with these fields set, and the others zero. Raises ValueError."""
        word = self.bits
        for key, value in values.items():
            if key not in self.fields:
                raise ValueError(f"{self.name} has no field {key}; it has {', '.join(self.fields)}")
            shift, width, kind = self.fields[key]
            lowest = -(1 << width - 1) if kind in SIGNED_KINDS else 0
            if (value - lowest) >> width:
                raise ValueError(f"{value} does not fit the {width} bits of {key} in {self.name}")
            word |= (value & (1 << width) - 1) << shift
        return word

    def decode(self, word: int) -> dict[str, int]:
        """Every field, the implied ones too."""
        values = dict(self.implied)
        for key, (shift, width, kind) in self.fields.items():
            value = word >> shift & (1 << width) - 1
            values[key] = value - (value >> width - 1 << width) if kind in SIGNED_KINDS else value
        return values


def by_name(*encodings: Encoding) -> dict[str, Encoding]:
    return {encoding.name: encoding for encoding in encodings}


def find(encodings: Iterable[Encoding], word: int) -> Encoding | None:
    return next((encoding for encoding in encodings if word & encoding.mask == encoding.bits), None)
