"""Decodes wave32 machine code (ISA manuals, chapter 15)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.rdna import memory_ops, vector_ops
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.cross_lane import LANES, ROW, SWIZZLE_FFT, dpp_sources
from baregpu.mockgpu.rdna.encoding import DPP8_FETCH_INACTIVE, DPP16, DPP_CODES, bits, signed
from baregpu.mockgpu.rdna.instruction import (
    NULL,
    Alu,
    Control,
    Instruction,
    LaneShuffle,
    Memory,
    Operand,
    Refused,
    ScalarLoad,
)
from baregpu.mockgpu.rdna.opcode import Opcode
from baregpu.mockgpu.rdna.operands import DESTINATION_BIT, VGPR, OperandFields

Entry = TypeVar("Entry")

SEGMENTS = {0: ("flat", Space.GENERIC), 1: ("scratch", Space.PRIVATE), 2: ("global", Space.GLOBAL)}
ALL_LANES = (1 << LANES) - 1


def decode(isa: Architecture, raw: int) -> Instruction:
    """`raw` holds all of the instruction's words, the first lowest. Raises Refused."""
    name = isa.format_of(raw)
    if name not in isa.opcode_fields:
        raise Refused("the engine does not implement this format", f"{name} instruction")
    number = bits(raw, *isa.opcode_fields[name])
    if number in isa.control.get(name, ()):
        return Control(isa.control[name][number], raw & 0xFFFF)
    try:
        return _DECODERS[name](isa, raw, number)
    except Refused as refusal:
        refusal.name = refusal.name or isa.unimplemented.get(name, {}).get(number) or f"{name} opcode {number}"
        raise


def _look_up(table: Mapping[int, Entry], number: int) -> Entry:
    if number not in table:
        raise Refused("the engine does not implement it")
    return table[number]


def _alu(opcode: Opcode, fields: OperandFields, shuffle: LaneShuffle | None = None) -> Alu:
    try:
        return Alu(opcode.name, (fields.bind(opcode),), shuffle)
    except Refused as refusal:
        raise Refused(refusal.reason, opcode.name) from None


def _scalar(isa: Architecture, raw: int, number: int) -> Alu:
    fields = OperandFields(bits(raw, 22, 16), (raw & 0xFF, bits(raw, 15, 8)), literal=raw >> 32, immediate=raw & 0xFFFF)
    return _alu(_look_up(isa.alu[isa.format_of(raw)], number), fields)


def _take_shuffle(fields: OperandFields) -> LaneShuffle | None:
    """With DPP, the word in the literal's place holds the first source and how its lanes move."""
    code, word = fields.sources[0], fields.literal
    if code not in DPP_CODES:
        return None
    fields.sources = (VGPR + (word & 0xFF), *fields.sources[1:])
    if code != DPP16:
        picks = tuple(lane & ~7 | word >> 8 + 3 * (lane & 7) & 7 for lane in range(LANES))
        return LaneShuffle(picks, ALL_LANES, code == DPP8_FETCH_INACTIVE, zero_if_invalid=True)
    sources = dpp_sources(bits(word, 16, 8))
    if sources is None:
        raise Refused(f"DPP control {bits(word, 16, 8):#x} is not valid")
    if fields.short:
        fields.negate = bits(word, 20, 20) | bits(word, 22, 22) << 1
        fields.absolute = bits(word, 21, 21) | bits(word, 23, 23) << 1
    rows, banks = bits(word, 31, 28), bits(word, 27, 24)
    enabled = sum((rows >> lane // ROW & banks >> lane % ROW // 4 & 1) << lane for lane in range(LANES))
    return LaneShuffle(tuple(sources), enabled, bool(bits(word, 18, 18)), bool(bits(word, 19, 19)))


def _short_vector(isa: Architecture, raw: int, number: int) -> Alu:
    fields = OperandFields(bits(raw, 24, 17), (raw & 0x1FF, VGPR + bits(raw, 16, 9)), literal=raw >> 32, short=True)
    return _alu(_look_up(isa.alu[isa.format_of(raw)], number), fields, _take_shuffle(fields))


def _long_fields(raw: int) -> OperandFields:
    sources = (bits(raw, 40, 32), bits(raw, 49, 41), bits(raw, 58, 50))
    return OperandFields(raw & 0xFF, sources, literal=raw >> 64, negate=bits(raw, 63, 61), clamp=bool(raw >> 15 & 1))


def _vop3(isa: Architecture, raw: int, number: int) -> Alu:
    opcode, fields = _look_up(isa.vop3, number), _long_fields(raw)
    fields.output_scale = bits(raw, 60, 59)
    if len(opcode.outputs) > 1:  # VOP3SD
        fields.mask_destination = bits(raw, 14, 8)
    else:
        fields.mask_destination = fields.destination
        fields.absolute = bits(raw, 10, 8)
        fields.high = fields.immediate = bits(raw, 14, 11)
    return _alu(opcode, fields, _take_shuffle(fields))


def _vop3p(isa: Architecture, raw: int, number: int) -> Alu:
    fields = _long_fields(raw)
    fields.high = bits(raw, 13, 11)
    select_high, negate_high = bits(raw, 60, 59) | bits(raw, 14, 14) << 2, bits(raw, 10, 8)
    shuffle = _take_shuffle(fields)
    if number in isa.packed:
        opcode = isa.packed[number]
        upper = replace(fields, high=select_high | 1 << DESTINATION_BIT, negate=negate_high)
        name = opcode.name.replace("v_", "v_pk_", 1).replace("_nc", "")
        return Alu(name, (fields.bind(opcode), upper.bind(opcode)), shuffle)
    opcode = _look_up(isa.alu["VOP3P"], number)
    if "_mix" in opcode.name:
        fields.half_precision, fields.absolute = select_high, negate_high
        fields.high |= ("mixhi" in opcode.name) << DESTINATION_BIT
    elif "_iu" in opcode.name:
        fields.immediate, fields.negate = fields.negate, 0
    elif fields.negate or negate_high or fields.high or select_high != 0b111:
        raise Refused("the engine does not implement its modifiers", opcode.name)
    return _alu(opcode, fields, shuffle)


def _vopd(isa: Architecture, raw: int, number: int) -> Alu:
    x_destination = bits(raw, 63, 56)
    y_destination = bits(raw, 55, 49) << 1 | ~x_destination & 1
    halves = ((number, x_destination, raw), (bits(raw, 21, 17), y_destination, raw >> 32))
    operations = tuple(
        OperandFields(destination, (word & 0x1FF, VGPR + bits(word, 16, 9)), literal=raw >> 64, short=True).bind(
            _look_up(isa.alu["VOPD"], half)
        )
        for half, destination, word in halves
    )
    return Alu(" :: ".join(operation.opcode.name.replace("v_", "v_dual_", 1) for operation in operations), operations)


def _smem(isa: Architecture, raw: int, number: int) -> ScalarLoad:
    loaded = _look_up(isa.scalar_loads, number)
    destination, base = Operand("s", bits(raw, 12, 6), max(32, int(loaded[1:]))), Operand("s", 2 * bits(raw, 5, 0), 64)
    offset = signed(bits(raw, 31 + isa.scalar_offset_bits, 32), isa.scalar_offset_bits)
    return ScalarLoad(f"s_load_{loaded}", loaded, destination, base, Operand("s", bits(raw, 63, 57)), offset)


def _data(opcode: memory_ops.MemoryOpcode, number: int, accesses: int = 1) -> Operand:
    return Operand("v", number, 16 if opcode.half else accesses * max(32, 8 * opcode.size), opcode.half == "high")


def _ds(isa: Architecture, raw: int, number: int) -> Alu | Memory:
    address, first, second, result = (bits(raw, low + 7, low) for low in range(32, 64, 8))
    if bits(raw, 17, 17):
        raise Refused("the engine has no global data share")
    if number in vector_ops.DS_LANES:
        lane_opcode = vector_ops.DS_LANES[number]
        if lane_opcode.name == "ds_swizzle_b32" and raw & 0xFFFF >= SWIZZLE_FFT:
            raise Refused("the engine does not implement its FFT mode", lane_opcode.name)
        return _alu(lane_opcode, OperandFields(result, (VGPR + address, VGPR + first), immediate=raw & 0xFFFF))
    opcode = _look_up(isa.ds, number)
    stride = opcode.pair_stride
    offsets = (stride * bits(raw, 7, 0), stride * bits(raw, 15, 8)) if stride else (raw & 0xFFFF,)
    operands = 0 if opcode.action == "load" else 2 if stride or opcode.action in memory_ops.TWO_OPERAND_ATOMICS else 1
    data = tuple(_data(opcode, register) for register in (first, second)[:operands])
    destination = _data(opcode, result, len(offsets)) if opcode.action == "load" or "_rtn" in opcode.name else None
    return Memory(f"ds_{opcode.name}", opcode, Space.SHARED, destination, Operand("v", address), data, None, offsets)


def _flat(isa: Architecture, raw: int, number: int) -> Memory:
    opcode, fields = _look_up(isa.flat, number), isa.flat_fields
    prefix, space = _look_up(SEGMENTS, bits(raw, *fields.segment))
    name, is_atomic = f"{prefix}_{opcode.name}", opcode.name.startswith("atomic")
    if is_atomic and space == Space.PRIVATE:
        raise Refused("scratch has no atomics", name)
    base_number, vector = bits(raw, *fields.base), bits(raw, *fields.address)
    has_base = base_number != NULL and space != Space.GENERIC
    base = Operand("s", base_number, 32 if space == Space.PRIVATE else 64) if has_base else None
    if space == Space.PRIVATE:
        address = Operand("v", vector) if bits(raw, *fields.scratch_has_address) else None
    else:
        address = Operand("v", vector, 32 if has_base else 64)
    first = _data(opcode, bits(raw, *fields.data))
    data = (first, first._replace(number=first.number + first.registers))
    operands = 0 if opcode.action == "load" else 2 if opcode.action in memory_ops.TWO_OPERAND_ATOMICS else 1
    returns = opcode.action == "load" or (is_atomic and bits(raw, *fields.returns))
    destination = _data(opcode, bits(raw, *fields.destination)) if returns else None
    sign, low = fields.offset
    offset = bits(raw, sign - 1, low)
    if space != Space.GENERIC or fields.flat_offset_is_signed:
        offset = signed(bits(raw, sign, low), sign - low + 1)
    return Memory(name, opcode, space, destination, address, data[:operands], base, (offset,))


def _unimplemented(isa: Architecture, raw: int, number: int) -> Instruction:
    raise Refused("the engine does not implement it")


_DECODERS: dict[str, Callable[[Architecture, int, int], Instruction]] = {
    **dict.fromkeys(("SOP1", "SOP2", "SOPC", "SOPK"), _scalar),
    **dict.fromkeys(("VOP1", "VOP2", "VOPC"), _short_vector),
    **dict.fromkeys(("SOPP", "MUBUF"), _unimplemented),
    **{"VOP3": _vop3, "VOP3P": _vop3p, "VOPD": _vopd, "SMEM": _smem, "DS": _ds, "FLAT": _flat},
}
