"""The operands of instructions, and how their text is read."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from baregpu.mockgpu.engine.ir import Type
from baregpu.mockgpu.ptx.opcode import Refused
from baregpu.mockgpu.ptx.parser import MAX_QUOTED, NAME, Declaration

MAX_OPERANDS_CHARACTERS = 1 << 16

_OPERAND = re.compile(r"\s*+(\{[^{}]*+\}|\([^()]*+\)|\[[^\[\]]*+\]|[^,{}()]++)\s*+(?:,|\Z)")
_INTEGER = re.compile(r"([-+]?)\s*+(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?", re.ASCII)
_FLOAT_BITS = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL = re.compile(r"[-+]?(?:\d++\.\d*+|\.\d++|\d++(?=[eE]))(?:[eE][-+]?\d++)?", re.ASCII)
_DISPLACED = re.compile(rf"({NAME})\s*+(?:\+(.++)|(-.++)|\[(.+)\])", re.ASCII | re.DOTALL)
_FLOAT_PACKING = {32: "<f", 64: "<d"}


@dataclass(eq=False, slots=True)
class Register:
    bits: int
    offset: int = 0  # In the warp's state, once it has a place
    # What the allocator needs: the first and last instruction that name it, and whether it is read before written.
    first: int = -1
    last: int = -1
    is_live_in: bool = False


@dataclass(eq=False, slots=True)
class Variable:
    """Memory with a name. A call's parameter is kept in registers instead, a word in each."""

    declaration: Declaration
    address: int = 0  # In its space; for a .global or .const, where the constants hold its address
    words: list[Register] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Label:
    index: int = -1  # Of the instruction that follows it


class Literal(NamedTuple):
    number: int
    float_bits: int = 0  # If not 0, `number` is the encoding of a float of this width

    def encode(self, element: Type) -> int:
        if element.bits == 1:
            return -bool(self.number)
        if self.float_bits == element.bits or not (self.float_bits or element.kind == "f"):
            return self.number
        value = self.number
        if self.float_bits:
            (value,) = struct.unpack(_FLOAT_PACKING[self.float_bits], value.to_bytes(self.float_bits // 8, "little"))
        try:
            return int.from_bytes(struct.pack(_FLOAT_PACKING[element.bits], value), "little")
        except (KeyError, OverflowError):
            raise Refused(f"{value} is no {element.bits}-bit operand") from None


class Special(NamedTuple):
    name: str


class Negated(NamedTuple):
    predicate: Operand


class Address(NamedTuple):
    """`[base+offset]`, or a variable's address with an offset."""

    base: Operand
    offset: int


class Group(NamedTuple):
    """`{a, b}`, `(a, b)` or `a|b`."""

    members: tuple[Operand, ...]


Operand: TypeAlias = Register | Variable | Label | Literal | Special | Negated | Address | Group
Lookup: TypeAlias = Callable[[str], Operand]


def split_operands(text: str) -> list[str]:
    text = text.strip()
    if len(text) > MAX_OPERANDS_CHARACTERS:
        raise Refused(f"its operands are longer than {MAX_OPERANDS_CHARACTERS} characters")
    parts, position = [], 0
    while position < len(text):
        found = _OPERAND.match(text, position)
        if not found:
            raise Refused(f"cannot read the operands {text[:MAX_QUOTED]!r}")
        parts.append(found[1].rstrip())
        position = found.end()
    return parts


def read_operand(text: str, lookup: Lookup) -> Operand:
    if text[0] in "{(":
        members = text[1:-1].split(",") if text[1:-1].strip() else []
        return Group(tuple(_read_plain(member, lookup) for member in members))
    if text[0] == "[":
        inner = _read_plain(text[1:-1], lookup)
        return inner if isinstance(inner, Address) else Address(inner, 0)
    if "|" in text:
        return Group(tuple(_read_plain(member, lookup) for member in text.split("|")))
    return _read_plain(text, lookup)


def _read_plain(text: str, lookup: Lookup) -> Operand:
    text = text.strip()
    if text.startswith("!"):
        return Negated(lookup(text[1:].lstrip()))
    if text[:1] in "0123456789-+.":
        return _read_literal(text)
    if displaced := _DISPLACED.fullmatch(text):
        base, offset = lookup(displaced[1]), _read_literal((displaced[2] or displaced[3] or displaced[4]).strip())
        scale = base.declaration.bits // 8 if displaced[4] and isinstance(base, Variable) else 1
        return Address(base, offset.number * scale)
    return lookup(text)


def _read_literal(text: str) -> Literal:
    if integer := _INTEGER.fullmatch(text):
        return Literal(int(integer[1] + integer[2], 8 if integer[2][0] == "0" and integer[2].isdigit() else 0))
    if encoded := _FLOAT_BITS.fullmatch(text):
        bits = 32 if encoded[2] else 64
        return Literal(int(encoded[2] or encoded[3], 16) ^ len(encoded[1]) << bits - 1, bits)
    if _DECIMAL.fullmatch(text):
        return Literal(int.from_bytes(struct.pack("<d", float(text)), "little"), 64)
    raise Refused(f"cannot read the number {text[:MAX_QUOTED]!r}")
