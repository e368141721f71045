"""Decoded instructions."""

from dataclasses import dataclass
from typing import NamedTuple

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.rdna.matrix_ops import MatrixOpcode, Modifiers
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

# Numbers of vector operands beyond the VGPRs'
AGPR = 512  # CDNA's a0
TEMPORARY = 1024  # The first of the engine's own


class Refused(Exception):
    """Why an instruction cannot run. It is an error only once a wave gets there."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.reason, self.name = reason, name


class Part(NamedTuple):
    """SDWA: some bits of a register stand for the operand."""

    shift: int
    width: int
    rest: str  # What the other bits are: zero, sign, or for a result also kept


class Operand(NamedTuple):
    file: str  # v or s, or k for a constant
    number: int  # Of the first register, or the constant's bits
    bits: int = 32
    high: bool = False  # The upper half of the register
    absolute: bool = False
    negate: bool = False
    part: Part | None = None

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
class Matrix:
    name: str
    opcode: MatrixOpcode
    destination: Operand
    sources: tuple[Operand, Operand, Operand]
    modifiers: Modifiers


@dataclass(slots=True)
class Memory:
    name: str
    opcode: MemoryOpcode
    space: Space
    destination: Operand | None  # None also for a load that goes to LDS
    address: Operand | None
    data: tuple[Operand, ...]
    base: Operand | None
    offsets: tuple[int, ...]  # In bytes, one for each access
    is_coherent: bool = False  # It goes past the caches that other workgroups do not see
    # Of a buffer instruction, whose `address` is an offset in a record, and whose `base` is a scalar offset:
    resource: Operand | None = None
    index: Operand | None = None


@dataclass(slots=True)
class ScalarLoad:
    name: str
    type: str  # Such as i8 or b128
    destination: Operand
    base: Operand  # An address, or with 128 bits a buffer's resource
    index: Operand
    offset: int


@dataclass(slots=True)
class Control:
    name: str
    immediate: int = 0
    destination: Operand | None = None
    source: Operand | None = None


Instruction = Alu | Matrix | Memory | ScalarLoad | Control
