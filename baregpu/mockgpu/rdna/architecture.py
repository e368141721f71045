"""All that differs between generations of RDNA, as data. rdna3.py and rdna4.py each fill one in."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from baregpu.mockgpu.rdna.encoding import DPP_CODES, LITERAL, bits
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode
from baregpu.mockgpu.rdna.opcode import Opcode

Field = tuple[int, int]
"""Its highest and lowest bit."""

PREFIX_BITS = 9
SHORT_FORMATS_IN_VOP3 = {"VOPC": 0, "VOP2": 256, "VOP1": 384}
"""Where each one's opcodes lie among VOP3's."""
SETREG_IMM32 = 19


class FlatFields(NamedTuple):
    """Of the format that flat, global and scratch instructions share."""

    segment: Field
    base: Field
    address: Field
    data: Field
    destination: Field
    returns: Field
    scratch_has_address: Field
    offset: Field
    flat_offset_is_signed: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Architecture:
    name: str
    prefixes: Mapping[str, str]
    """The leading bits of each format. The first match counts."""
    opcode_fields: Mapping[str, Field]
    """Of the formats that the engine can decode."""
    long_formats: Mapping[str, int]
    """The words of each that has more than one, before any literal."""
    flat_fields: FlatFields
    scalar_offset_bits: int

    alu: Mapping[str, Mapping[int, Opcode]]
    """By format. VOP3 has only the opcodes with no short form."""
    packed: Mapping[int, Opcode]
    """The 16-bit opcode that each packed one does for both halves."""
    scalar_loads: Mapping[int, str]
    """The type that each loads."""
    ds: Mapping[int, MemoryOpcode]
    flat: Mapping[int, MemoryOpcode]
    control: Mapping[str, Mapping[int, str]]
    unimplemented: Mapping[str, Mapping[int, str]]

    ids_in_trap_registers: bool
    """Whether workgroup ids come in TTMP7 to TTMP9, and not behind the user SGPRs."""
    max_scratch_wave_bytes: int

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def vop3(self) -> dict[int, Opcode]:
        return {
            first + number: opcode
            for name, first in {**SHORT_FORMATS_IN_VOP3, "VOP3": 0}.items()
            for number, opcode in self.alu[name].items()
            if not any(slot.role in ("k", "src") for slot in (*opcode.inputs, *opcode.outputs))
            and opcode.name not in ("v_readfirstlane_b32", "v_dot2acc_f32_f16")
        }

    @cached_property
    def _formats(self) -> list[str]:
        return [
            next((name for prefix, name in self.prefixes.items() if top.startswith(prefix)), "unknown")
            for top in (f"{number:0{PREFIX_BITS}b}" for number in range(1 << PREFIX_BITS))
        ]

    @cached_property
    def _with_constant(self) -> set[tuple[str, int]]:
        """Opcodes such as v_fmaak_f32, which always have a literal."""
        return {("SOPK", SETREG_IMM32)} | {
            (name, number)
            for name, table in self.alu.items()
            for number, opcode in table.items()
            if any(slot.role == "k" for slot in opcode.inputs)
        }

    def format_of(self, raw: int) -> str:
        return self._formats[raw >> 32 - PREFIX_BITS & (1 << PREFIX_BITS) - 1]

    def word_count(self, raw: int) -> int:
        """The length of the instruction that `raw` starts with; it must hold two words, if there are two."""
        name = self.format_of(raw)
        words = self.long_formats.get(name, 1)
        if name in self.opcode_fields and (name, bits(raw, *self.opcode_fields[name])) in self._with_constant:
            return words + 1
        if name in SHORT_FORMATS_IN_VOP3:
            return words + (raw & 0x1FF in (LITERAL, *DPP_CODES))
        if name in ("VOP3", "VOP3P"):
            first = bits(raw, 40, 32)
            return words + (first in DPP_CODES or LITERAL in (first, bits(raw, 49, 41), bits(raw, 58, 50)))
        if name == "VOPD":
            constant = (name, bits(raw, 21, 17)) in self._with_constant
            return words + (constant or LITERAL in (raw & 0x1FF, bits(raw, 40, 32)))
        if name in ("SOP2", "SOPC"):
            return words + (LITERAL in (raw & 0xFF, bits(raw, 15, 8)))
        return words + (name == "SOP1" and raw & 0xFF == LITERAL)
