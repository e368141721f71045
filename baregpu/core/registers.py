"""Hardware words as named fields: registers, command packets and C bit fields.

A value that does not fit its field raises. Truncating it would send the hardware a plausible
but wrong address or size, which is among the hardest faults to trace.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self, overload

WORD_BITS = 32
WORD_BYTES = 4


class Field(NamedTuple):
    """`width` bits, the lowest of which is bit `shift`."""

    name: str
    shift: int
    width: int

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.shift

    def encode(self, value: int) -> int:
        if value >> self.width:  # true of negative values too
            raise ValueError(f"{value:#x} does not fit the {self.width} bits of {self.name}")
        return int(value) << self.shift  # a NumPy integer would wrap around

    def decode(self, word: int) -> int:
        return (word >> self.shift) & ((1 << self.width) - 1)


class BitFields:
    """An integer made of named fields, each given as `(shift, width)`."""

    def __init__(self, name: str, fields: Mapping[str, tuple[int, int]]) -> None:
        self.name = name
        self.places = fields

    @cached_property
    def fields(self) -> dict[str, Field]:
        # Made on first use: a chip has thousands of fields, and a run uses few.
        return {key: Field(f"{self.name}.{key}", *place) for key, place in self.places.items()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __getitem__(self, field: str) -> Field:
        try:
            return self.fields[field]
        except KeyError:
            known = ", ".join(self.fields)
            raise ValueError(f"{self.name} has no field {field}; it has {known}") from None

    @property
    def mask(self) -> int:
        """The bits that belong to some field. All others are reserved."""
        mask = 0
        for field in self.fields.values():
            mask |= field.mask
        return mask

    def encode(self, **values: int) -> int:
        """The word with these fields set and all other bits zero."""
        word = 0
        for key, value in values.items():
            word |= self[key].encode(value)
        return word

    def update(self, word: int, /, **values: int) -> int:
        """`word` with these fields replaced and all other bits kept."""
        for key, value in values.items():
            field = self[key]
            word = word & ~field.mask | field.encode(value)
        return word

    def decode(self, word: int) -> dict[str, int]:
        return {key: field.decode(word) for key, field in self.fields.items()}

    def describe(self, word: int) -> str:
        """One line for a trace: the fields that are not zero, and any reserved bits set."""
        values = self.decode(word) | {"reserved": word & ~self.mask}
        shown = (f"{key}={value:#x}" for key, value in values.items() if value)
        return " ".join([self.name, *shown])


class Register(BitFields):
    """A 32-bit register, `offset` words into one of its hardware block's address segments."""

    def __init__(self, name: str, offset: int, segment: int, fields: Mapping[str, tuple[int, int]]) -> None:
        super().__init__(name, fields)
        self.offset = offset
        self.segment = segment

    def address(self, segment_bases: Sequence[int]) -> int:
        """The register's address in words, given where its block's segments start."""
        return segment_bases[self.segment] + self.offset


class Packet(BitFields):
    """The fixed part of a command packet, header included, as one little-endian integer.

    Bit `n` of word `w` is bit `32 * w + n`, so an address that spans two words is one field.
    `header` holds the fields that identify the packet, which `pack` fills in.
    """

    def __init__(
        self,
        name: str,
        words: int,
        header: Mapping[str, int],
        fields: Mapping[str, tuple[int, int]],
    ) -> None:
        super().__init__(name, fields)
        self.words = words
        self.nbytes = words * WORD_BYTES
        self.header = header
        self._blank = self.encode(**header)

    def pack(self, **values: int) -> bytes:
        return self.update(self._blank, **values).to_bytes(self.nbytes, "little")

    def unpack(self, data: bytes | bytearray | memoryview) -> dict[str, int]:
        """The fields of the packet at the start of `data`."""
        if len(data) < self.nbytes:
            raise ValueError(f"{self.name} takes {self.nbytes} bytes, but {len(data)} are left")
        return self.decode(int.from_bytes(data[: self.nbytes], "little"))

    def byte_offset(self, field: str) -> int:
        """Where a field of whole bytes starts, for patching it after the packet is packed."""
        place = self[field]
        if place.shift % 8 or place.width % 8:
            raise ValueError(f"{place.name} is not made of whole bytes")
        return place.shift // 8


class StructBits:
    """A C bit field of a ctypes record, as an unsigned number at the compiler's bit offset.

    ctypes' own bit fields truncate in silence, and disagree with gcc when types are mixed.
    """

    def __init__(self, shift: int, width: int) -> None:
        self.field = Field("", shift, width)

    def __set_name__(self, owner: type, name: str) -> None:
        self.field = self.field._replace(name=f"{owner.__name__}.{name}")

    @overload
    def __get__(self, record: None, owner: type) -> Self: ...
    @overload
    def __get__(self, record: ctypes.Structure | ctypes.Union, owner: type) -> int: ...
    def __get__(self, record: ctypes.Structure | ctypes.Union | None, owner: type) -> int | Self:
        if record is None:
            return self
        return self.field.decode(int.from_bytes(bytes(record), "little"))

    def __set__(self, record: ctypes.Structure | ctypes.Union, value: int) -> None:
        old = bytes(record)
        new = int.from_bytes(old, "little") & ~self.field.mask | self.field.encode(value)
        ctypes.memmove(ctypes.addressof(record), new.to_bytes(len(old), "little"), len(old))
