"""Decodes the formats that reach memory: SMEM, DS, FLAT and MUBUF."""

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.rdna.architecture import Architecture, Decoder
from baregpu.mockgpu.rdna.cross_lane import IN_HALVES, SWIZZLE_FFT
from baregpu.mockgpu.rdna.decoder import bound, look_up
from baregpu.mockgpu.rdna.encoding import LITERAL, Field, bits, signed_bits
from baregpu.mockgpu.rdna.instruction import AGPR, NULL, Alu, Memory, Operand, Refused, ScalarLoad
from baregpu.mockgpu.rdna.memory_ops import COUNTERS, TWO_OPERAND_ATOMICS, MemoryOpcode
from baregpu.mockgpu.rdna.operands import VGPR, OperandFields, scalar_source

SEGMENTS = {0: ("flat", Space.GENERIC), 1: ("scratch", Space.PRIVATE), 2: ("global", Space.GLOBAL)}
_GFX9_ACCUMULATES = (25, 25)  # In DS
_GFX9_HAS_IMMEDIATE, _GFX9_HAS_SCALAR = (17, 17), (14, 14)  # In SMEM


def _is_set(raw: int, field: Field | None) -> bool:
    return field is not None and bits(raw, *field) != 0


def _smem(isa: Architecture, raw: int, number: int) -> ScalarLoad:
    opcode = look_up(isa.scalar_loads, number)
    destination = Operand("s", isa.scalar(bits(raw, 12, 6)), max(32, 8 * opcode.size))
    base = Operand("s", isa.scalar(2 * bits(raw, 5, 0)), 128 if "buffer" in opcode.name else 64)
    offset, index = signed_bits(raw, 31 + isa.scalar_offset_bits, 32), isa.scalar(bits(raw, 63, 57))
    if isa.is_gfx9:
        has_immediate = _is_set(raw, _GFX9_HAS_IMMEDIATE)
        if not _is_set(raw, _GFX9_HAS_SCALAR):
            index = NULL if has_immediate else isa.scalar(bits(raw, 38, 32))
        offset *= has_immediate
    return ScalarLoad(f"s_{opcode.name}", opcode.type, destination, base, Operand("s", index), offset)


def _data(opcode: MemoryOpcode, number: int, accesses: int = 1) -> Operand:
    return Operand("v", number, 16 if opcode.half else accesses * max(32, 8 * opcode.size), opcode.half == "high")


def _consecutive_data(opcode: MemoryOpcode, number: int) -> tuple[Operand, ...]:
    first = _data(opcode, number)
    count = 0 if opcode.action == "load" else 2 if opcode.action in TWO_OPERAND_ATOMICS else 1
    return (first, first._replace(number=number + first.registers))[:count]


def _ds(isa: Architecture, raw: int, number: int) -> Alu | Memory:
    file = AGPR * (isa.is_gfx9 and _is_set(raw, _GFX9_ACCUMULATES))
    address, (first, second, result) = bits(raw, 39, 32), (file + bits(raw, low + 7, low) for low in (40, 48, 56))
    if raw >> isa.opcode_fields["DS"][1] - 1 & 1:
        raise Refused("the engine has no global data share")
    if number in isa.ds_lanes:
        lane_opcode = isa.ds_lanes[number]
        name = lane_opcode.name
        if name == "ds_swizzle_b32" and raw & 0xFFFF >= SWIZZLE_FFT:
            raise Refused("the engine does not implement its FFT mode", name)
        if isa.permutes_in_halves and isa.lanes == 64:
            lane_opcode = IN_HALVES.get(number, lane_opcode)
        fields = OperandFields(isa, result, (VGPR + address, VGPR + first), immediate=raw & 0xFFFF)
        return Alu(name, bound(lane_opcode, fields).operations)
    opcode = look_up(isa.ds, number)
    stride = opcode.pair_stride
    offsets = (stride * bits(raw, 7, 0), stride * bits(raw, 15, 8)) if stride else (raw & 0xFFFF,)
    if opcode.name in COUNTERS:
        return Memory(f"ds_{opcode.name}", opcode, Space.SHARED, Operand("v", result), None, (), None, offsets)
    operands = 0 if opcode.action == "load" else 2 if stride or opcode.action in TWO_OPERAND_ATOMICS else 1
    data = tuple(_data(opcode, register) for register in (first, second)[:operands])
    destination = _data(opcode, result, len(offsets)) if opcode.action == "load" or "_rtn" in opcode.name else None
    vector = None if "addtid" in opcode.name else Operand("v", address)
    return Memory(f"ds_{opcode.name}", opcode, Space.SHARED, destination, vector, data, None, offsets)


def _flat(isa: Architecture, raw: int, number: int) -> Memory:
    opcode, fields = look_up(isa.flat, number), isa.flat_fields
    prefix, space = look_up(SEGMENTS, bits(raw, *fields.segment))
    name, is_atomic = f"{prefix}_{opcode.name}", opcode.name.startswith("atomic")
    by_lane, to_lds = "addtid" in name, "_lds_" in name
    if is_atomic and space == Space.PRIVATE:
        raise Refused("scratch has no atomics", name)
    if ((by_lane or "csub" in name) and space != Space.GLOBAL) or (to_lds and space == Space.GENERIC):
        raise Refused("this segment does not have it", name)
    base_code, vector = bits(raw, *fields.base), bits(raw, *fields.address)
    has_base = base_code != fields.no_base and space != Space.GENERIC
    base = Operand("s", isa.scalar(base_code), 32 if space == Space.PRIVATE else 64) if has_base else None
    has_address = _is_set(raw, fields.scratch_has_address) if space == Space.PRIVATE else not by_lane
    address = Operand("v", vector, 32 if has_base or space == Space.PRIVATE else 64) if has_address else None
    file = AGPR * _is_set(raw, fields.accumulates)
    data = _consecutive_data(opcode, file + bits(raw, *fields.data))
    returns = (opcode.action == "load" and not to_lds) or (is_atomic and _is_set(raw, fields.returns))
    destination = _data(opcode, file + bits(raw, *fields.destination)) if returns else None
    sign, low = fields.offset
    is_signed = space != Space.GENERIC or fields.flat_offset_is_signed
    offset = signed_bits(raw, sign, low) if is_signed else bits(raw, sign - 1, low)
    is_coherent = bool(raw & fields.coherent[opcode.action == "store"])
    return Memory(name, opcode, space, destination, address, data, base, (offset,), is_coherent)


def _buffer(isa: Architecture, raw: int, number: int) -> Memory:
    opcode, fields = look_up(isa.buffer, number), isa.buffer_fields
    name, to_lds, scalar_code = f"buffer_{opcode.name}", _is_set(raw, fields.to_lds), bits(raw, *fields.scalar_offset)
    if _is_set(raw, fields.reports_faults):
        raise Refused("the engine does not implement its tfe modifier", name)
    if scalar_code == LITERAL or (to_lds and (opcode.action != "load" or opcode.size > 4 or opcode.half)):
        raise Refused("its operands are not valid", name)
    register, vector = AGPR * _is_set(raw, fields.accumulates) + bits(raw, *fields.data), bits(raw, *fields.address)
    has_index, is_atomic = _is_set(raw, fields.has_index), opcode.name.startswith("atomic")
    returns = (opcode.action == "load" and not to_lds) or (is_atomic and _is_set(raw, fields.returns))
    return Memory(
        name,
        opcode,
        Space.GLOBAL,
        destination=_data(opcode, register) if returns else None,
        address=Operand("v", vector + has_index) if _is_set(raw, fields.has_offset) else None,
        data=_consecutive_data(opcode, register),
        base=scalar_source(isa, scalar_code, 32),
        offsets=(bits(raw, *fields.offset),),
        is_coherent=bool(raw & fields.coherent[opcode.action == "store"]),
        resource=Operand("s", 4 * bits(raw, *fields.resource), 128),
        index=Operand("v", vector) if has_index else None,
    )


MEMORY_DECODERS: dict[str, Decoder] = {"SMEM": _smem, "DS": _ds, "FLAT": _flat, "MUBUF": _buffer}
