"""What CDNA3's vector formats have that RDNA's lack: SDWA, pairs of f32, AGPRs, and older ways to write results."""

from baregpu.mockgpu.rdna import decoder
from baregpu.mockgpu.rdna.architecture import Architecture, Decoder
from baregpu.mockgpu.rdna.cdna3_ops import ACCUMULATOR_MOVES, PACKED_SINGLES, keeps_upper_half
from baregpu.mockgpu.rdna.decoder import bound, look_up
from baregpu.mockgpu.rdna.encoding import SDWA, bits
from baregpu.mockgpu.rdna.instruction import AGPR, VCC, Alu, Operand, Operation, Part, Refused
from baregpu.mockgpu.rdna.opcode import BY_NAME, Opcode
from baregpu.mockgpu.rdna.operands import VGPR, OperandFields

_SELECTIONS = ((0, 8), (8, 8), (16, 8), (24, 8), (0, 16), (16, 16), (0, 32))  # The lowest bit, and the width
_UNUSED_BITS = ("zero", "sign", "kept")
_LOWER_HALF = Part(0, 16, "zero")


def _short_vector(isa: Architecture, raw: int, number: int) -> Alu:
    encoding = isa.format_of(raw)
    opcode, fields = look_up(isa.alu[encoding], number), decoder.short_fields(isa, raw)
    if fields.sources[0] == SDWA:
        return _finished(_with_parts(opcode, fields, is_comparison=encoding == "VOPC"), fields.mask_destination)
    if opcode.name in ACCUMULATOR_MOVES:
        return _accumulator_move(opcode, fields)
    return _finished(bound(opcode, fields, decoder.take_shuffle(fields)), VCC)


def _vop3(isa: Architecture, raw: int, number: int) -> Alu:
    return _finished(decoder.vop3(isa, raw, number), raw & 0x7F)


def _vop3p(isa: Architecture, raw: int, number: int) -> Alu:
    if number in PACKED_SINGLES:
        return _packed_singles(isa, raw, *PACKED_SINGLES[number])
    opcode = isa.alu["VOP3P"].get(number)
    if opcode and opcode.name in ACCUMULATOR_MOVES:
        return _accumulator_move(opcode, decoder.long_fields(isa, raw))
    return decoder.vop3p(isa, raw, number)


def _finished(instruction: Alu, mask_destination: int) -> Alu:
    """v_cmpx writes an SGPR pair as well as EXEC, and most 16-bit results clear their register's upper half."""
    (operation,), name = instruction.operations, instruction.name
    result, instruction.name = operation.outputs[0], name.removesuffix("_fnuz")
    if name.startswith("v_cmpx"):
        mask = Operand("s", mask_destination, result.bits)
        instruction.operations = (Operation(BY_NAME[name.replace("cmpx", "cmp")], (mask,), operation.inputs), operation)
    elif result.file == "v" and result.bits == 16 and not result.part and not keeps_upper_half(name):
        instruction.operations = (operation._replace(outputs=(result._replace(high=False, part=_LOWER_HALF),)),)
    return instruction


def _part(selection: int, rest: str) -> Part:
    if selection >= len(_SELECTIONS):
        raise Refused(f"SDWA selection {selection} is not valid")
    return Part(*_SELECTIONS[selection], rest)


def _with_parts(opcode: Opcode, fields: OperandFields, is_comparison: bool) -> Alu:
    """SDWA. The word in the literal's place holds the first source, and a byte of modifiers for each source."""
    word, codes = fields.literal, (fields.literal & 0xFF, fields.sources[1] - VGPR)
    modifiers, fields.takes_literal = (bits(word, 23, 16), bits(word, 31, 24)), False
    fields.sources = [code + VGPR * (not bits(own, 7, 7)) for code, own in zip(codes, modifiers, strict=True)]
    fields.negate, fields.absolute = (sum((own >> bit & 1) << n for n, own in enumerate(modifiers)) for bit in (4, 5))
    if is_comparison:
        fields.mask_destination = bits(word, 14, 8) if bits(word, 15, 15) else VCC
    else:
        fields.clamp, fields.output_scale = bool(bits(word, 13, 13)), bits(word, 15, 14)
    instruction = bound(opcode, fields)
    (operation,) = instruction.operations
    inputs, outputs = list(operation.inputs), list(operation.outputs)
    try:
        if any(slot.type.bits > 32 or slot.role not in ("", "raw", "mask", "imm") for slot in opcode.inputs):
            raise Refused("it has no SDWA form")
        for position, (slot, own) in enumerate(zip(opcode.inputs, modifiers, strict=False)):
            if slot.role in ("", "raw"):
                inputs[position] = inputs[position]._replace(part=_part(own & 7, "sign" if own & 8 else "zero"))
        if not is_comparison and outputs[0].bits <= 32:
            if outputs[0].file != "v" or bits(word, 12, 11) >= len(_UNUSED_BITS):
                raise Refused("its SDWA destination is not valid")
            outputs[0] = outputs[0]._replace(part=_part(bits(word, 10, 8), _UNUSED_BITS[bits(word, 12, 11)]))
    except Refused as refusal:
        raise Refused(refusal.reason, opcode.name) from None
    return Alu(opcode.name, (operation._replace(inputs=tuple(inputs), outputs=tuple(outputs)),))


def _accumulator_move(opcode: Opcode, fields: OperandFields) -> Alu:
    writes_one, reads_one = ACCUMULATOR_MOVES[opcode.name]
    if reads_one and fields.sources[0] < VGPR:
        raise Refused("its source must be an AGPR", opcode.name)
    fields.destination += AGPR * writes_one
    fields.sources = (fields.sources[0] + AGPR * reads_one,)
    return bound(opcode, fields)


def _packed_singles(isa: Architecture, raw: int, name: str, opcode: Opcode) -> Alu:
    """An operation for each register of the result. OPSEL picks from each source's pair of registers."""
    lower, upper, _ = decoder.packed_halves(isa, raw)
    if name == "v_pk_mov_b32":  # Each source gives one word.
        upper.sources, upper.high = lower.sources[1:], lower.high >> 1
    upper.destination += 1
    operations = []
    for fields in (lower, upper):
        operation = fields.bind(opcode)
        inputs = tuple(
            _upper_word(operand, fields.sources[n]) if fields.high >> n & 1 else operand
            for n, operand in enumerate(operation.inputs)
        )
        operations.append(operation._replace(inputs=inputs))
    return Alu(name, tuple(operations))


def _upper_word(operand: Operand, code: int) -> Operand:
    if operand.file != "k":
        return operand._replace(number=operand.number + 1)
    is_negative_integer = 192 < code <= 208
    return operand._replace(number=0xFFFFFFFF * is_negative_integer)


CDNA3_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("VOP1", "VOP2", "VOPC"), _short_vector),
    **{"VOP3": _vop3, "VOP3P": _vop3p},
}
