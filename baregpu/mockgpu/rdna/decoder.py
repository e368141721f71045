"""Decodes machine code (ISA manuals, "Microcode Formats"): the dispatch by format, and the ALU's formats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from baregpu.mockgpu.rdna.architecture import Architecture, Decoder
from baregpu.mockgpu.rdna.cross_lane import ROW, dpp_sources
from baregpu.mockgpu.rdna.encoding import DPP8_FETCH_INACTIVE, DPP16, DPP_CODES, bits
from baregpu.mockgpu.rdna.instruction import Alu, Control, Instruction, LaneShuffle, Operand, Refused
from baregpu.mockgpu.rdna.matrix import decode_matrix
from baregpu.mockgpu.rdna.opcode import Opcode
from baregpu.mockgpu.rdna.operands import DESTINATION_BIT, VGPR, OperandFields, scalar_source

Entry = TypeVar("Entry")

# The widths of the destination and the source of the control instructions that have either.
_CONTROL_OPERANDS = {
    **{"s_setpc_b64": (0, 64), "s_swappc_b64": (64, 64), "s_call_b64": (64, 0)},
    **{"s_getreg_b32": (32, 0), "s_setreg_b32": (0, 32), "s_setreg_imm32_b32": (0, 32)},
    **{"s_sendmsg_rtn_b32": (32, 0), "s_sendmsg_rtn_b64": (64, 0), "s_memtime": (64, 0), "s_memrealtime": (64, 0)},
    **{"s_set_gpr_idx_on": (0, 32), "s_set_gpr_idx_idx": (0, 32)},
}


def decode(isa: Architecture, raw: int) -> Instruction:
    """`raw` holds all of the instruction's words, the first lowest. Raises Refused."""
    name = isa.format_of(raw)
    if name not in isa.opcode_fields:
        raise Refused("the engine does not implement this format", f"{name} instruction")
    number = bits(raw, *isa.opcode_fields[name])
    known = isa.control.get(name, {}).get(number)
    try:
        if name == "VOP3P" and number in isa.matrix:
            return decode_matrix(isa, raw, number)
        return _control(isa, raw, name, known) if known else isa.decoders[name](isa, raw, number)
    except Refused as refusal:
        known = known or isa.unimplemented.get(name, {}).get(number)
        refusal.name = refusal.name or known or f"{name} opcode {number}"
        raise


def look_up(table: Mapping[int, Entry], number: int) -> Entry:
    if number not in table:
        raise Refused("the engine does not implement it")
    return table[number]


def bound(opcode: Opcode, fields: OperandFields, shuffle: LaneShuffle | None = None) -> Alu:
    try:
        return Alu(opcode.name, (fields.bind(opcode),), shuffle)
    except Refused as refusal:
        raise Refused(refusal.reason, opcode.name) from None


def _control(isa: Architecture, raw: int, encoding: str, name: str) -> Control:
    control = Control(name, raw & 0xFFFF)
    written, read = _CONTROL_OPERANDS.get(name, (0, 0))
    register = bits(raw, 12, 6) if encoding == "SMEM" else bits(raw, 22, 16)
    if written:
        control.destination = Operand("s", isa.scalar(register), written)
    if "imm32" in name:
        control.source = Operand("k", raw >> 32)
    elif read:
        control.source = scalar_source(isa, register if encoding == "SOPK" else raw & 0xFF, read, raw >> 32)
    return control


def _scalar(isa: Architecture, raw: int, number: int) -> Alu:
    sources = (raw & 0xFF, bits(raw, 15, 8))
    fields = OperandFields(isa, bits(raw, 22, 16), sources, literal=raw >> 32, immediate=raw & 0xFFFF)
    return bound(look_up(isa.alu[isa.format_of(raw)], number), fields)


def take_shuffle(fields: OperandFields) -> LaneShuffle | None:
    """With DPP, the word in the literal's place holds the first source and how its lanes move."""
    isa, code, word = fields.isa, fields.sources[0], fields.literal
    if code not in DPP_CODES or code not in isa.extension_codes or (isa.is_gfx9 and not fields.short):
        return None
    fields.sources = (VGPR + (word & 0xFF), *fields.sources[1:])
    if code != DPP16:
        picks = tuple(lane & ~7 | word >> 8 + 3 * (lane & 7) & 7 for lane in range(isa.lanes))
        return LaneShuffle(picks, (1 << isa.lanes) - 1, code == DPP8_FETCH_INACTIVE, zero_if_invalid=True)
    sources = dpp_sources(bits(word, 16, 8), isa.lanes, isa.is_gfx9)
    if sources is None:
        raise Refused(f"DPP control {bits(word, 16, 8):#x} is not valid")
    if fields.short:
        fields.negate = bits(word, 20, 20) | bits(word, 22, 22) << 1
        fields.absolute = bits(word, 21, 21) | bits(word, 23, 23) << 1
    rows, banks = bits(word, 31, 28), bits(word, 27, 24)
    enabled = sum((rows >> lane // ROW & banks >> lane % ROW // 4 & 1) << lane for lane in range(isa.lanes))
    return LaneShuffle(tuple(sources), enabled, bool(bits(word, 18, 18)) and not isa.is_gfx9, bool(bits(word, 19, 19)))


def short_fields(isa: Architecture, raw: int) -> OperandFields:
    sources = (raw & 0x1FF, VGPR + bits(raw, 16, 9))
    return OperandFields(isa, bits(raw, 24, 17), sources, literal=raw >> 32, short=True)


def _short_vector(isa: Architecture, raw: int, number: int) -> Alu:
    fields = short_fields(isa, raw)
    return bound(look_up(isa.alu[isa.format_of(raw)], number), fields, take_shuffle(fields))


def long_fields(isa: Architecture, raw: int) -> OperandFields:
    sources, clamp = (bits(raw, 40, 32), bits(raw, 49, 41), bits(raw, 58, 50)), bool(raw >> 15 & 1)
    fields = OperandFields(isa, raw & 0xFF, sources, literal=raw >> 64, negate=bits(raw, 63, 61), clamp=clamp)
    fields.takes_literal = not isa.is_gfx9
    return fields


def vop3(isa: Architecture, raw: int, number: int) -> Alu:
    opcode, fields = look_up(isa.vop3, number), long_fields(isa, raw)
    fields.output_scale = bits(raw, 60, 59)
    if len(opcode.outputs) > 1:  # VOP3SD
        fields.mask_destination = bits(raw, 14, 8)
    else:
        fields.mask_destination = fields.destination
        fields.absolute = bits(raw, 10, 8)
        fields.high = fields.immediate = bits(raw, 14, 11)
    return bound(opcode, fields, take_shuffle(fields))


def packed_halves(isa: Architecture, raw: int) -> tuple[OperandFields, OperandFields, LaneShuffle | None]:
    """The fields for the lower half of the result, and for the upper."""
    fields = long_fields(isa, raw)
    fields.high = bits(raw, 13, 11)
    shuffle = take_shuffle(fields)
    return fields, replace(fields, high=bits(raw, 60, 59) | bits(raw, 14, 14) << 2, negate=bits(raw, 10, 8)), shuffle


def vop3p(isa: Architecture, raw: int, number: int) -> Alu:
    fields, upper, shuffle = packed_halves(isa, raw)
    if number in isa.packed:
        opcode = isa.packed[number]
        upper.high |= 1 << DESTINATION_BIT
        name = opcode.name.replace("v_", "v_pk_", 1).replace("_nc", "")
        return Alu(name, (fields.bind(opcode), upper.bind(opcode)), shuffle)
    opcode = look_up(isa.alu["VOP3P"], number)
    if "_mix" in opcode.name:
        fields.half_precision, fields.absolute = upper.high, upper.negate
        fields.high |= ("mixhi" in opcode.name) << DESTINATION_BIT
    elif "_iu" in opcode.name:
        fields.immediate, fields.negate = fields.negate, 0
    elif opcode.inputs[-1].role == "imm" and (fields.high, upper.high) == (0, 0b111):  # A dot product of floats
        fields.immediate, fields.negate = fields.negate & 3 | (upper.negate & 3) << 2, fields.negate & 4
    elif fields.negate or upper.negate or fields.high or upper.high != 0b111:
        raise Refused("the engine does not implement its modifiers", opcode.name)
    return bound(opcode, fields, shuffle)


def _vopd(isa: Architecture, raw: int, number: int) -> Alu:
    if isa.lanes != 32:
        raise Refused("dual issue exists only in wave32")
    x_destination = bits(raw, 63, 56)
    y_destination = bits(raw, 55, 49) << 1 | ~x_destination & 1
    halves = ((number, x_destination, raw), (bits(raw, 21, 17), y_destination, raw >> 32))
    operations = tuple(
        replace(short_fields(isa, word), destination=destination, literal=raw >> 64).bind(
            look_up(isa.alu["VOPD"], half)
        )
        for half, destination, word in halves
    )
    return Alu(" :: ".join(operation.opcode.name.replace("v_", "v_dual_", 1) for operation in operations), operations)


def _unimplemented(isa: Architecture, raw: int, number: int) -> Instruction:
    raise Refused("the engine does not implement it")


ALU_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("SOP1", "SOP2", "SOPC", "SOPK"), _scalar),
    **dict.fromkeys(("VOP1", "VOP2", "VOPC"), _short_vector),
    **{"SOPP": _unimplemented, "VOP3": vop3, "VOP3P": vop3p, "VOPD": _vopd},
}
