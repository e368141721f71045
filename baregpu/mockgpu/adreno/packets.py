"""The headers and fields of type-4 and type-7 packets (freedreno_pm4.h)."""

from __future__ import annotations

from array import array
from typing import NamedTuple, TypeAlias

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.registers import BitFields

Words: TypeAlias = "array[int]"


class IllegalPacket(Exception):
    """A command that hardware would reject, hang on or misread, or one that the mock does not model."""


class Header(NamedTuple):
    writes_registers: bool
    subject: int
    """The first register of a type-4 packet, or the opcode of a type-7 one."""
    length: int
    """The words that follow."""


class Fields:
    """The fields of a packet, a register or a descriptor by name, decoded on demand."""

    __slots__ = ("_bits", "_layout")

    def __init__(self, layout: BitFields, words: Words | bytes | int) -> None:
        self._layout = layout
        self._bits = words if isinstance(words, int) else int.from_bytes(words, "little")

    def __getitem__(self, name: str) -> int:
        return self._layout[name].decode(self._bits)

    def first_set(self, names: str) -> str | None:
        """The full name of the first that is not zero among these fields, which have spaces between them."""
        return next((self._layout[name].name for name in names.split() if self[name]), None)

    def aligned(self, name: str, alignment: int, source: str) -> int:
        if (address := self[name]) % alignment:
            raise IllegalPacket(f"{self._layout[name].name} {address:#x} is no multiple of {alignment} ({source})")
        return address

    def refuse(self, names: str) -> None:
        if name := self.first_set(names):
            raise IllegalPacket(f"the mock does not model {name}")


def decode_header(word: int) -> Header:
    kind = word & pm4.TYPE7["TYPE"].mask
    if kind not in (pm4.CP_TYPE4_PKT, pm4.CP_TYPE7_PKT):
        raise IllegalPacket(f"{word:#010x} is neither a type-4 nor a type-7 header (pkt_is_type4, pkt_is_type7)")
    layout, subject = (pm4.TYPE4, "REG") if kind == pm4.CP_TYPE4_PKT else (pm4.TYPE7, "OPCODE")
    fields = layout.decode(word)
    for name in ("COUNT", subject):
        if (fields[name].bit_count() + fields[f"{name}_PARITY"]) % 2 == 0:
            raise IllegalPacket(f"the header {word:#010x} has the wrong {name}_PARITY (pm4_calc_odd_parity_bit)")
    if word & ~layout.mask:
        raise IllegalPacket(f"the header {word:#010x} has reserved bits set (pkt_is_type7)")
    return Header(layout is pm4.TYPE4, fields[subject], fields["COUNT"])


def register_name(offset: int) -> str:
    return a6xx.REGISTER_NAMES.get(offset) or f"register {offset:#x}"


def packet_name(word: int) -> str:
    kind = word & pm4.TYPE7["TYPE"].mask
    if kind == pm4.CP_TYPE4_PKT:
        return f"a write to {register_name(pm4.TYPE4['REG'].decode(word))}"
    if kind == pm4.CP_TYPE7_PKT:
        opcode = pm4.TYPE7["OPCODE"].decode(word)
        return pm4.OPCODE_NAMES.get(opcode) or f"the packet with opcode {opcode:#x}"
    return "the packet"
