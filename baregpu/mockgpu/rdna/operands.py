"""Turns the operand fields of an ALU instruction into an operand for each slot of its opcode."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.mockgpu.engine.ir import BIT, F16, F32, F64, Type
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.encoding import LITERAL, signed
from baregpu.mockgpu.rdna.instruction import EXEC, SCALAR_REGISTERS, SCC, VCC, Operand, Operation, Refused
from baregpu.mockgpu.rdna.opcode import Opcode, Slot

VGPR = 256  # The operand code of v0
HIGH_HALF = 0x80  # In the short encodings, this bit of a 16-bit operand's VGPR number picks the half
DESTINATION_BIT = 3  # Of OPSEL

# Where Linux's KFD puts the windows for flat addresses (kfd_flat_memory.c).
SHARED_WINDOW = 1 << 48
PRIVATE_WINDOW = 2 << 48
_WINDOW_LIMIT = 0xFFFFFFFF

_INTEGERS = {128 + value: value for value in range(65)} | {192 + value: -value for value in range(1, 17)}
_INTEGERS |= {235: SHARED_WINDOW, 236: SHARED_WINDOW | _WINDOW_LIMIT}
_INTEGERS |= {237: PRIVATE_WINDOW, 238: PRIVATE_WINDOW | _WINDOW_LIMIT}
_FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, math.nextafter(1 / math.tau, 0)), 240))
_FIXED_REGISTERS = {"scc": SCC, "vcc": VCC, "exec": EXEC}
_PACKING = {F16: "<e", F32: "<f", F64: "<d"}


@dataclass(slots=True)
class OperandFields:
    """Modifier masks have a bit for each source."""

    isa: Architecture
    destination: int = 0
    sources: Sequence[int] = ()
    literal: int = 0
    immediate: int = 0
    mask_destination: int = VCC
    short: bool = False  # VOP1, VOP2, VOPC or VOPD
    takes_literal: bool = True  # GFX9 has none in VOP3 or with SDWA
    high: int = 0
    absolute: int = 0
    negate: int = 0
    half_precision: int = 0  # Sources of v_fma_mix that are f16
    clamp: bool = False
    output_scale: int = 0

    def bind(self, opcode: Opcode) -> Operation:
        inputs = []
        position = 0
        for slot in self._sized(opcode, opcode.inputs):
            if slot.role in ("", "s", "raw") or (slot.role == "mask" and not self.short):
                inputs.append(self.source(slot, position))
                position += 1
            else:
                inputs.append(self._implied(opcode, slot))
        outputs = tuple(self._output(opcode, slot, inputs) for slot in self._sized(opcode, opcode.outputs))
        return Operation(opcode, outputs, tuple(inputs), self.clamp, self.output_scale)

    def _sized(self, opcode: Opcode, slots: Sequence[Slot]) -> Sequence[Slot]:
        """A lane mask is as wide as the wave."""
        mask = Type("u", self.isa.lanes)
        return [Slot(mask, slot.role) if slot.type == BIT else slot for slot in slots] if opcode.is_vector else slots

    def source(self, slot: Slot, position: int) -> Operand:
        code = self.sources[position]
        element = F16 if self.half_precision >> position & 1 else slot.type
        high = element.bits == 16 and bool(self.high >> position & 1)
        if code >= VGPR:
            if slot.role in ("s", "mask"):
                raise Refused("a VGPR stands where a scalar must")
            operand = self._vector(code - VGPR, element, high)
        elif code < SCALAR_REGISTERS or code == SCC:
            operand = Operand("s", self.isa.scalar(code), element.bits, high)
        else:
            operand = self._constant(code, element, high)
        if (self.absolute | self.negate) >> position & 1 and slot.role != "mask":
            return operand._replace(
                absolute=bool(self.absolute >> position & 1), negate=bool(self.negate >> position & 1)
            )
        return operand

    def _constant(self, code: int, element: Type, high: bool) -> Operand:
        if code in _INTEGERS:
            value = _INTEGERS[code]
        elif code in _FLOATS:
            # Integer opcodes, even 16-bit ones, see the f32 encoding.
            packing = _PACKING.get(element, "<d" if element.bits == 64 else "<f")
            value = int.from_bytes(struct.pack(packing, _FLOATS[code]), "little")
        elif code != LITERAL or not self.takes_literal:
            raise Refused(f"operand code {code} is not valid here")
        elif element == F64:
            value = self.literal << 32
        else:
            value = signed(self.literal, 32) if element.kind == "i" else self.literal
        return Operand("k", value >> 16 * high & (1 << element.bits) - 1, element.bits)

    def _vector(self, number: int, element: Type, high: bool) -> Operand:
        if self.short and element.bits == 16 and not self.isa.is_gfx9:
            return Operand("v", number & ~HIGH_HALF, 16, bool(number & HIGH_HALF))
        return Operand("v", number, element.bits, high and element.bits == 16)

    def _implied(self, opcode: Opcode, slot: Slot) -> Operand:
        if slot.role == "dst":
            return self._destination(opcode, slot)
        if slot.role == "k":
            return self._constant(LITERAL, slot.type, False)
        if slot.role in ("imm", "fixed"):
            value = signed(self.immediate, 16) & 0xFFFFFFFF if slot.type.kind == "i" else self.immediate
            return Operand("k", value, slot.type.bits)
        return Operand("s", _FIXED_REGISTERS.get(slot.role, VCC), slot.type.bits)

    def _output(self, opcode: Opcode, slot: Slot, inputs: Sequence[Operand]) -> Operand:
        if slot.role in _FIXED_REGISTERS:
            return Operand("s", _FIXED_REGISTERS[slot.role], slot.type.bits)
        if slot.role == "src":
            if inputs[0].file != "v":
                raise Refused("only VGPRs can be swapped")
            return inputs[0]
        return self._destination(opcode, slot)

    def _destination(self, opcode: Opcode, slot: Slot) -> Operand:
        if opcode.is_vector and slot.role not in ("s", "mask"):
            return self._vector(self.destination, slot.type, bool(self.high >> DESTINATION_BIT & 1))
        number = self.mask_destination if slot.role == "mask" else self.destination
        if number >= SCALAR_REGISTERS:
            raise Refused(f"operand code {number} cannot be written")
        return Operand("s", self.isa.scalar(number), slot.type.bits)


def scalar_source(isa: Architecture, code: int, bits: int, literal: int = 0) -> Operand:
    """An integer operand of an instruction that is not the ALU's."""
    return OperandFields(isa, 0, (code,), literal).source(Slot(Type("u", bits), "s"), 0)
