"""The bytes of a command buffer, and the relocations that complete them."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baregpu.core.image import Signature
from baregpu.native.loader import address_of, load_ir

DATA_SLOT = 0
"""Holds the address of the data section. Parameters follow it."""


class Late(NamedTuple):
    """A value that is known only at submission: `values[slot] + addend`."""

    slot: int
    addend: int = 0


Operand = int | Late


def displaced(operand: Operand, offset: int) -> Operand:
    return Late(operand.slot, operand.addend + offset) if isinstance(operand, Late) else operand + offset


Relocation = tuple[int, int, int, Late]
"""The arguments of `Section.place`: offset, width, shift and value."""


class Section:
    """Growing bytes. Drivers may append to `content` directly."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.relocations: list[Relocation] = []

    def reserve(self, size: int, alignment: int = 1) -> int:
        """Append zeros, and return their offset."""
        self.content += bytes(-len(self.content) % alignment + size)
        return len(self.content) - size

    def place(self, offset: int, value: Operand, width: int, shift: int = 0) -> None:
        """Put the low `width` (4 or 8) bytes of `value >> shift` at `offset`, now or at submission."""
        if isinstance(value, Late):
            self.relocations.append((offset, width, shift, value))
        else:
            self.content[offset : offset + width] = (value >> shift).to_bytes(8, "little")[:width]

    def place_arguments(self, offset: int, signature: Signature, args: Sequence[Operand | bytes]) -> None:
        for slot, value in zip(signature.args, args, strict=True):
            start = offset + slot.offset
            if isinstance(value, bytes):
                self.content[start : start + slot.size] = value
            else:
                self.place(start, value, slot.size)


class Stream:
    """Both sections end up in host memory that the device can read and execute, each aligned to 256 bytes."""

    def __init__(self) -> None:
        self.commands = Section()
        self.data = Section()
        """Kernel arguments, and whatever else the commands point to."""

    @staticmethod
    def data_address(offset: int) -> Late:
        return Late(DATA_SLOT, offset)


_ENTRY = struct.Struct("<QqIHH")

_PATCH_IR = """
%Entry = type { i64, i64, i32, i16, i16 }

define i64 @patch(ptr %image, ptr %table, i64 %count, ptr %values) {
entry:
  br label %check
check:
  %i = phi i64 [0, %entry], [%next, %narrow], [%next, %wide]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %apply, label %done
apply:
  %next = add i64 %i, 1
  %row = getelementptr %Entry, ptr %table, i64 %i
  %fields = load %Entry, ptr %row, align 1
  %offset = extractvalue %Entry %fields, 0
  %addend = extractvalue %Entry %fields, 1
  %slot = extractvalue %Entry %fields, 2
  %width = extractvalue %Entry %fields, 3
  %shift = extractvalue %Entry %fields, 4
  %source = getelementptr i64, ptr %values, i32 %slot
  %base = load i64, ptr %source
  %sum = add i64 %base, %addend
  %bits = zext i16 %shift to i64
  %value = lshr i64 %sum, %bits
  %target = getelementptr i8, ptr %image, i64 %offset
  %is.wide = icmp eq i16 %width, 8
  br i1 %is.wide, label %wide, label %narrow
wide:
  store i64 %value, ptr %target, align 1
  br label %check
narrow:
  %low = trunc i64 %value to i32
  store i32 %low, ptr %target, align 1
  br label %check
done:
  ret i64 0
}
"""


@functools.cache
def _patcher() -> Callable[..., int]:
    return load_ir(_PATCH_IR, ["patch"]).function("patch", 4)


class RelocationTable:
    """Relocations in a flat form that one native call applies."""

    def __init__(self, relocations: Sequence[Relocation]) -> None:
        self.count = len(relocations)
        self._rows = b"".join(
            [_ENTRY.pack(offset, addend, slot, width, shift) for offset, width, shift, (slot, addend) in relocations]
        )
        self._address = address_of(self._rows)
        self._patch = _patcher()

    def apply(self, image: int, values: int) -> None:
        """`image` and `values` are CPU addresses."""
        self._patch(image, self._address, self.count, values)
