"""All that differs between AMD's instruction sets, as data. rdna3.py, rdna4.py and cdna3.py each fill one in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from baregpu.mockgpu.rdna.encoding import LITERAL, Field, bits
from baregpu.mockgpu.rdna.instruction import M0, NULL, Instruction
from baregpu.mockgpu.rdna.matrix_ops import MatrixOpcode
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode
from baregpu.mockgpu.rdna.opcode import Opcode

PREFIX_BITS = 9
SHORT_VECTOR_FORMATS = ("VOPC", "VOP2", "VOP1")

Decoder = Callable[["Architecture", int, int], Instruction]
"""Takes an instruction's words and its opcode's number."""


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
    coherent: tuple[int, int]  # Bits that LLVM sets in a volatile or atomic load, and in such a store
    no_base: int = NULL
    accumulates: Field | None = None  # Whether data and destination are AGPRs


class BufferFields(NamedTuple):
    resource: Field  # In units of four SGPRs
    scalar_offset: Field
    address: Field
    data: Field
    returns: Field
    has_offset: Field
    has_index: Field
    offset: Field
    coherent: tuple[int, int]
    reports_faults: Field | None = None  # TFE
    to_lds: Field | None = None
    accumulates: Field | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Architecture:
    name: str
    lanes: int
    wave_sizes: tuple[int, ...]
    is_gfx9: bool = False
    """M0 has NULL's number, short formats cannot name half a VGPR, and DPP and buffers follow older rules."""

    prefixes: Mapping[str, str]
    """The leading bits of each format. The first match counts."""
    opcode_fields: Mapping[str, Field]
    """Of the formats that the engine can decode."""
    decoders: Mapping[str, Decoder]
    long_formats: Mapping[str, int]
    """The words of each that has more than one, before any literal."""
    extension_codes: tuple[int, ...]
    """As the first source of a vector opcode, these announce a word for DPP or SDWA."""
    short_formats_in_vop3: Mapping[str, int]
    """Where each one's opcodes lie among VOP3's."""
    flat_fields: FlatFields
    buffer_fields: BufferFields
    scalar_offset_bits: int

    alu: Mapping[str, Mapping[int, Opcode]]
    """By format. VOP3 has only the opcodes with no short form."""
    packed: Mapping[int, Opcode]
    """The 16-bit opcode that each packed one does for both halves."""
    matrix: Mapping[int, MatrixOpcode]
    scalar_loads: Mapping[int, MemoryOpcode]
    ds: Mapping[int, MemoryOpcode]
    ds_lanes: Mapping[int, Opcode]
    """These have the DS encoding, but touch no memory."""
    flat: Mapping[int, MemoryOpcode]
    buffer: Mapping[int, MemoryOpcode]
    control: Mapping[str, Mapping[int, str]]
    unimplemented: Mapping[str, Mapping[int, str]]
    hardware_registers: Mapping[int, str]
    """What s_getreg reads from each: a key of control_handlers.SOURCES, or mode, or zero."""

    ids_in_trap_registers: bool
    """Whether workgroup ids come in TTMP7 to TTMP9, and not behind the user SGPRs."""
    permutes_in_halves: bool = False
    """Whether ds_permute and ds_bpermute stay within 32 lanes (LLVM's supportsWaveWideBPermute)."""
    mode_bits: int
    """Those of the MODE register's low ten that exist."""
    max_vgprs: int = 256
    max_scratch_wave_bytes: int

    _variants: dict[int, Architecture] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"{self.name} wave{self.lanes}"

    def for_wave_size(self, lanes: int) -> Architecture:
        if lanes == self.lanes:
            return self
        return self._variants.get(lanes) or self._variants.setdefault(lanes, replace(self, lanes=lanes))

    def scalar(self, code: int) -> int:
        """The number, as RDNA has it, of the scalar register with this operand code."""
        return code ^ M0 ^ NULL if self.is_gfx9 and code in (M0, NULL) else code

    @cached_property
    def vop3(self) -> dict[int, Opcode]:
        return {
            first + number: opcode
            for name, first in {**self.short_formats_in_vop3, "VOP3": 0}.items()
            for number, opcode in self.alu[name].items()
            if not any(slot.role in ("k", "src") for slot in (*opcode.inputs, *opcode.outputs))
            and opcode.name not in ("v_readfirstlane_b32", "v_dot2acc_f32_f16", "v_permlane64_b32")
            and opcode.name not in ("v_pk_fmac_f16", "v_accvgpr_mov_b32")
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
        return {("SOPK", number) for number, name in self.control["SOPK"].items() if "imm32" in name} | {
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
        if name in SHORT_VECTOR_FORMATS:
            return words + (raw & 0x1FF in (LITERAL, *self.extension_codes))
        if name in ("VOP3", "VOP3P") and not self.is_gfx9:
            first = bits(raw, 40, 32)
            return words + (first in self.extension_codes or LITERAL in (first, bits(raw, 49, 41), bits(raw, 58, 50)))
        if name == "VOPD":
            constant = (name, bits(raw, 21, 17)) in self._with_constant
            return words + (constant or LITERAL in (raw & 0x1FF, bits(raw, 40, 32)))
        if name in ("SOP2", "SOPC"):
            return words + (LITERAL in (raw & 0xFF, bits(raw, 15, 8)))
        return words + (name == "SOP1" and raw & 0xFF == LITERAL)
