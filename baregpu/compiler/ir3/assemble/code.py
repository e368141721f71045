"""Instructions on real registers, in basic blocks.

A register is a number. Those below FIRST_HALF are numbered as in the instruction set, and the half registers follow.
The chip keeps two halves in each of the first full registers, so a kernel's full ones begin after its last half.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate
from baregpu.compiler.ir3.opcodes import OPCODES, Opcode

FIRST_SHARED = 48 * 4
"""The registers that a wave has only one of. They receive the group's id."""
PREDICATES = range(62 * 4, 63 * 4)
FIRST_HALF = 256

NOP, BRANCH, JUMP, END = (OPCODES[name] for name in ("nop", "br", "jump", "end"))

Operand = int | Immediate | Constant | GroupId


@dataclass(eq=False, slots=True)
class Operation:
    opcode: Opcode
    result: int | None = None
    sources: list[Operand] = field(default_factory=list)
    """A vector is its first register."""
    reads: list[int] = field(default_factory=list)
    """Every register that it reads."""
    modifiers: tuple[int, ...] = ()
    width: int = 1
    """Of an access's data."""
    offset: int = 0
    """An access's, or a branch's distance in instructions."""
    shift: int = 0
    texture: int = 0
    flags: int = 0
    """SS and SY."""
    joins: bool = False
    """(jp): threads that a divergent branch has parked go on from here."""
    nops: int = 0
    """Delay slots after it."""
    repeat: int = 0
    """How many more times it runs, each time on the next result register."""
    advancing: tuple[bool, ...] = ()
    """The sources that move on too."""


@dataclass(eq=False, slots=True)
class Block:
    operations: list[Operation] = field(default_factory=list)
    target: Block | None = None
    """Of the branch or jump that ends it."""
    joins: bool = False


def is_half(operand: Operand) -> bool:
    return operand >= FIRST_HALF if isinstance(operand, int) else operand.half


def lay_out(blocks: list[Block]) -> list[Operation]:
    operations: list[Operation] = []
    addresses = {}
    for block in blocks:
        addresses[block] = len(operations)
        operations += block.operations
    for block in blocks:
        if block.joins:
            operations[addresses[block]].joins = True
        if block.target:
            last = addresses[block] + len(block.operations) - 1
            operations[last].offset = addresses[block.target] - last
    return operations
