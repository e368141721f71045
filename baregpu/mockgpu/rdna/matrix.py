"""Decodes and lowers matrix instructions: VOP3P on RDNA, and VOP3P-MAI on CDNA."""

import struct

from baregpu.mockgpu.engine.ir import F16, F64
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.encoding import bits
from baregpu.mockgpu.rdna.instruction import AGPR, Matrix, Operand, Refused
from baregpu.mockgpu.rdna.matrix_ops import CDNA3, RDNA3, MatrixOpcode, Modifiers, width
from baregpu.mockgpu.rdna.opcode import Slot
from baregpu.mockgpu.rdna.operands import VGPR, OperandFields
from baregpu.mockgpu.rdna.registers import Settings


def decode_matrix(isa: Architecture, raw: int, number: int) -> Matrix:
    opcode = isa.matrix[number]
    is_mfma = opcode.layout == CDNA3
    input_bits = max(32, opcode.input_elements(isa.lanes) * width(opcode.a))
    result_bits = opcode.result_elements(isa.lanes) * opcode.result_stride

    def registers(code: int, size: int, accumulator_bit: int) -> Operand:
        if code < VGPR:
            raise Refused("a scalar stands where a matrix must", opcode.name)
        return Operand("v", code - VGPR + AGPR * (is_mfma and raw >> accumulator_bit & 1), size)

    a, b = registers(bits(raw, 40, 32), input_bits, 59), registers(bits(raw, 49, 41), input_bits, 60)
    code = bits(raw, 58, 50)
    c = registers(code, result_bits, 15) if code >= VGPR else _constant(isa, opcode, code)
    modifiers = (_mfma_modifiers if is_mfma else _wmma_modifiers)(opcode, raw)
    return Matrix(opcode.name, opcode, registers(VGPR + (raw & 0xFF), result_bits, 15), (a, b, c), modifiers)


def lower_matrix(instruction: Matrix, settings: Settings) -> list[Step]:
    a, b, c = instruction.sources
    addend = (c.number, c.number >> 32)[: c.registers] if c.file == "k" else (settings.read_at(c),)
    words = " ".join(map(str, (instruction.opcode.layout, instruction.name, c.file, *instruction.modifiers)))
    fields = (settings.read_at(a), settings.read_at(b), *addend, settings.write_at(instruction.destination))
    return [Step(f"matrix {words}", fields)]


def _constant(isa: Architecture, opcode: MatrixOpcode, code: int) -> Operand:
    """As the type that sums have."""
    is_half = opcode.result == "f16"
    operand = OperandFields(isa, 0, (code,), takes_literal=False).source(
        Slot(F16 if is_half else opcode.sum_type, ""), 0
    )
    if operand.file != "k":
        raise Refused("an SGPR stands where a matrix must", opcode.name)
    if not is_half:
        return operand
    (value,) = struct.unpack("<e", operand.number.to_bytes(2, "little"))
    return Operand("k", int.from_bytes(struct.pack("<f", value), "little"))


def _wmma_modifiers(opcode: MatrixOpcode, raw: int) -> Modifiers:
    negate, negate_high, clamp = bits(raw, 63, 61), bits(raw, 10, 8), bits(raw, 15, 15)
    if opcode.is_integer:
        return Modifiers(negate=negate & 3, saturate=clamp)
    if clamp or (width(opcode.a) == 8 and (negate | negate_high) & 3):
        raise Refused("the engine does not implement its modifiers", opcode.name)
    return Modifiers(negate, negate_high, bits(raw, 13, 13) & (opcode.layout == RDNA3 and width(opcode.result) == 16))


def _mfma_modifiers(opcode: MatrixOpcode, raw: int) -> Modifiers:
    size, block, pattern = bits(raw, 10, 8), bits(raw, 14, 11), bits(raw, 63, 61)
    if opcode.sum_type == F64:
        return Modifiers(negate=pattern)  # It ignores the other two.
    if 1 << size > opcode.blocks or (size and block >= 1 << size):
        raise Refused(f"cbsz:{size} abid:{block} is not defined for {opcode.blocks} blocks", opcode.name)
    return Modifiers(broadcast_size=size, broadcast_block=block if size else 0, b_pattern=pattern)
