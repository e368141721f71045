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

    def bind(self, slot: int, value: int) -> None:
        """Apply now, for good, the relocations of one slot."""
        pending, self.relocations = self.relocations, []
        for offset, width, shift, late in pending:
            self.place(offset, value + late.addend if late.slot == slot else late, width, shift)

    def prepend(self, other: "Section") -> None:
        moved = [(offset + len(other.content), width, shift, late) for offset, width, shift, late in self.relocations]
        self.content[:0] = other.content
        self.relocations = other.relocations + moved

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


_ENTRY = struct.Struct("<QqIIII")
"""Offset, addend, slot, width, shift, and the row at which the next slot's rows begin."""

_PATCH_IR = """
%Entry = type { i64, i64, i32, i32, i32, i32 }

define i64 @patch(ptr %image, ptr %table, i64 %count, ptr %values, ptr %applied) {
entry:
  br label %check
check:
  %i = phi i64 [0, %entry], [%end, %compare], [%next, %stored], [%next, %note]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %compare, label %done
compare:
  %row = getelementptr %Entry, ptr %table, i64 %i
  %fields = load %Entry, ptr %row, align 1
  %slot = extractvalue %Entry %fields, 2
  %end.narrow = extractvalue %Entry %fields, 5
  %end = zext i32 %end.narrow to i64
  %source = getelementptr i64, ptr %values, i32 %slot
  %record = getelementptr i64, ptr %applied, i32 %slot
  %base = load i64, ptr %source
  %before = load i64, ptr %record
  %same = icmp eq i64 %base, %before
  br i1 %same, label %check, label %apply
apply:
  %offset = extractvalue %Entry %fields, 0
  %addend = extractvalue %Entry %fields, 1
  %width = extractvalue %Entry %fields, 3
  %shift = extractvalue %Entry %fields, 4
  %sum = add i64 %base, %addend
  %bits = zext i32 %shift to i64
  %value = lshr i64 %sum, %bits
  %target = getelementptr i8, ptr %image, i64 %offset
  %is.wide = icmp eq i32 %width, 8
  br i1 %is.wide, label %wide, label %narrow
wide:
  store i64 %value, ptr %target, align 1
  br label %stored
narrow:
  %low = trunc i64 %value to i32
  store i32 %low, ptr %target, align 1
  br label %stored
stored:
  %next = add i64 %i, 1
  %last = icmp eq i64 %next, %end
  br i1 %last, label %note, label %check
note:
  store i64 %base, ptr %record
  br label %check
done:
  ret i64 0
}
"""


@functools.cache
def _patcher() -> Callable[..., int]:
    return load_ir(_PATCH_IR, ["patch"]).function("patch", 5)


class RelocationTable:
    """Relocations in a flat form that one native call applies."""

    def __init__(self, relocations: Sequence[Relocation]) -> None:
        ordered = sorted(relocations, key=lambda relocation: relocation[-1].slot)
        ends = {relocation[-1].slot: row for row, relocation in enumerate(ordered, 1)}
        self.count = len(ordered)
        self._rows = b"".join(
            [
                _ENTRY.pack(offset, addend, slot, width, shift, ends[slot])
                for offset, width, shift, (slot, addend) in ordered
            ]
        )
        self._address = address_of(self._rows)
        self._patch = _patcher()

    def apply(self, image: int, values: int, applied: int) -> None:
        """All are CPU addresses. `applied` holds the values that the image has now, and is brought up to date.

        A slot whose value is unchanged costs nothing. That is usual for the temporaries, which every kernel names.
        """
        self._patch(image, self._address, self.count, values, applied)
