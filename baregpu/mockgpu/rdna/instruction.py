"""Decoded instructions."""

from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode
from baregpu.mockgpu.rdna.opcode import Opcode

# Numbers of scalar operands
VCC = 106
TTMP0 = 108
NULL = 124
M0 = 125
EXEC = 126
SCALAR_REGISTERS = 128
SCC = 253


class Refused(Exception):
    """Why an instruction cannot run. It is an error only once a wave gets there."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.reason, self.name = reason, name


class Operand(NamedTuple):
    file: str  # v or s, or k for a constant
    number: int  # Of the first register, or the constant's bits
    bits: int = 32
    high: bool = False  # The upper half of the register
    absolute: bool = False
    negate: bool = False

    @property
    def registers(self) -> int:
        return (self.bits + 31) // 32


class Operation(NamedTuple):
    """An opcode, with an operand for each slot of its signature."""

    opcode: Opcode
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]
    clamp: bool = False
    output_scale: int = 0  # OMOD


class LaneShuffle(NamedTuple):
    """DPP: the first source comes from other lanes."""

    sources: tuple[int | None, ...]
    enabled_lanes: int
    reads_inactive: bool
    zero_if_invalid: bool  # Otherwise such a lane is disabled


@dataclass(slots=True)
class Alu:
    name: str
    operations: tuple[Operation, ...]  # All read before any writes
    shuffle: LaneShuffle | None = None


@dataclass(slots=True)
class Memory:
    name: str
    opcode: MemoryOpcode
    space: Space
    destination: Operand | None
    address: Operand | None
    data: tuple[Operand, ...]
    base: Operand | None
    offsets: tuple[int, ...]  # In bytes, one for each access


@dataclass(slots=True)
class ScalarLoad:
    name: str
    type: str  # Such as i8 or b128
    destination: Operand
    base: Operand
    index: Operand
    offset: int


@dataclass(slots=True)
class Control:
    name: str
    immediate: int = 0


Instruction = Alu | Memory | ScalarLoad | Control
