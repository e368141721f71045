"""Bytes from outside, of which no offset or size is trusted."""

import ctypes
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from baregpu.core.errors import DeviceUnavailable

Record = TypeVar("Record", bound=ctypes.Structure)


class Origin(NamedTuple):
    name: str
    remedy: str

    def refusal(self, why: str) -> DeviceUnavailable:
        return DeviceUnavailable(f"{self.name} {why}; {self.remedy}")


@dataclass(frozen=True)
class Blob:
    origin: Origin
    data: memoryview

    def __len__(self) -> int:
        return len(self.data)

    def part(self, what: str, offset: int, size: int) -> "Blob":
        """A view, not a copy."""
        if offset < 0 or offset + size > len(self):
            raise self.origin.refusal(
                f"is truncated or damaged: its {what} ({size} bytes at {offset}) does not lie within {len(self)} bytes"
            )
        return Blob(self.origin, self.data[offset : offset + size])

    def numbers(self, what: str, layout: str, offset: int = 0) -> tuple[int, ...]:
        """`layout` is a format of the module struct, packed and little-endian."""
        return struct.unpack(f"<{layout}", self.part(what, offset, struct.calcsize(f"<{layout}")).data)

    def word(self, what: str, offset: int) -> int:
        return self.numbers(what, "I", offset)[0]

    def record(self, what: str, kind: type[Record], offset: int = 0) -> Record:
        return kind.from_buffer_copy(self.part(what, offset, ctypes.sizeof(kind)).data)

    def rows(self, what: str, offset: int, stride: int, count: int) -> Iterator["Blob"]:
        table = self.part(what, offset, stride * count)
        return (table.part(what, row * stride, stride) for row in range(count))
