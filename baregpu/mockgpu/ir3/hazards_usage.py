"""Which registers an instruction reads and writes, and when (Mesa's ir3_delay.c and ir3_legalize.c)."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from baregpu.autogen import ir3
from baregpu.mockgpu.ir3.instruction import A0, COMPONENTS, FIRST_SHARED, P0, SHARED_END, Instruction, Operand

FLOW, SPECIAL_FUNCTION, TEXTURE, MEMORY, BARRIER = 0, 4, 5, 6, 7  # categories
DISCARDED = P0 + COMPONENTS
ADDEND_CYCLE = 2
"""A multiply-add reads its last source this much later than the others."""

_MOVES = {"swz": 2, "gat": 4, "sct": 4}  # a cycle each
# Mesa counts no slot for these, so no program that is known to run depends on one.
_UNCOUNTED = ("jump", "br", "brao", "braa")


class Sync(enum.IntFlag):
    NONE = 0
    SS = 1
    SY = 2


Cell = tuple[str, int]
"""The least that two registers can have in common."""


class Register(NamedTuple):
    number: int
    half: bool = False
    is_constant: bool = False

    @property
    def is_shared(self) -> bool:
        return not self.is_constant and FIRST_SHARED <= self.number < SHARED_END

    @property
    def is_special(self) -> bool:
        """A predicate or an address register."""
        return not self.is_constant and self.number >= SHARED_END

    def __str__(self) -> str:
        if self == ANY_CONSTANT:
            return "the constants"
        return str(Operand("constant" if self.is_constant else "register", self.number, self.half))


ANY_CONSTANT = Register(-1, is_constant=True)
Access = tuple[Register, int]
"""With its cycle, counted from the instruction's first."""


@functools.cache
def cells_of(register: Register, merged: bool) -> tuple[Cell, ...]:
    number, half, is_constant = register
    if is_constant or register.is_special:
        return (("constant" if is_constant else "special", number),)
    if register.is_shared:
        file, number = "shared", number - FIRST_SHARED
    else:
        file = "half" if half and not merged else "full"
    return ((file, number),) if half else ((file, 2 * number), (file, 2 * number + 1))


class Usage(NamedTuple):
    reads: list[Access]
    writes: list[Access]
    result: Sync
    """Each of these flags must come before what it writes is touched."""
    release: Sync
    """One of these flags must come before what it reads is overwritten."""
    flags: Sync
    slots: int
    """The delay slots that it fills."""


def usage_of(instruction: Instruction) -> Usage:
    name, fields = instruction.name, instruction.fields
    reads, writes = [], []
    for position, source in enumerate(instruction.sources):
        late = ADDEND_CYCLE if position == 2 and name.startswith("mad") else 0
        reads += _accesses(instruction, source, position if name in _MOVES else late)
    for position, destination in enumerate(instruction.destinations):
        late = instruction.repeat if destination.relative else 0
        writes += _accesses(instruction, destination, position if name in _MOVES else late)
    for operand in (*instruction.sources, *instruction.destinations):
        if operand.relative:
            reads.append((Register(A0), 0))
    if name == "shpe":
        reads.append((ANY_CONSTANT, 0))
    elif name == "stc" or name.endswith(".k"):
        known = fields["SIZE"] if name == "stc" and ir3.CONST_DST["imm"].matches(fields["DST"]) else 0
        writes += [(Register(fields["DST"] + index, is_constant=True), 0) for index in range(known)]
        writes.append((ANY_CONSTANT, 0))
    result, release = _lateness(instruction)
    if any(register.is_shared for register, _ in writes):
        result, release = result | Sync.SS, Sync.SS
    flags = Sync(fields.get("SS", 0) + 2 * fields.get("SY", 0))
    is_counted = instruction.category < SPECIAL_FUNCTION and name not in _UNCOUNTED
    slots = _MOVES.get(name, 1 + instruction.repeat + instruction.nops) * is_counted
    return Usage(reads, writes, result, release, flags, slots)


def repetitions(instruction: Instruction) -> list[Instruction]:
    """Arithmetic with (rptN) acts as so many instructions in a row. Anything else is left whole."""
    operands = (*instruction.sources, *instruction.destinations)
    is_plain = FLOW < instruction.category < SPECIAL_FUNCTION and instruction.name not in ("movmsk", *_MOVES)
    if not (instruction.repeat and is_plain) or any(each.relative for each in operands):
        return [instruction]
    if instruction.destinations[0].number >= FIRST_SHARED:  # whose sources stay in use until an (ss)
        return [instruction]

    def at(step: int, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
        return tuple(each.after(step * each.advances) for each in operands)

    return [
        instruction._replace(
            destinations=at(step, instruction.destinations), sources=at(step, instruction.sources), repeat=0
        )
        for step in range(1 + instruction.repeat)
    ]


def _accesses(instruction: Instruction, operand: Operand, cycle: int) -> list[Access]:
    if operand.file not in ("register", "constant"):
        return []
    is_constant, count, pace = operand.file == "constant", operand.count, instruction.name in _MOVES
    if operand.relative:  # Of an array behind a0.x, only the element at the offset itself is known.
        if is_constant:
            return [(ANY_CONSTANT, cycle)]
        count = operand.number >= 0
    elif operand.advances:
        count, pace = 1 + instruction.repeat, instruction.name != "movmsk"
    numbers = [number for number in range(operand.number, operand.number + count) if is_constant or number < DISCARDED]
    half = operand.half and not is_constant and operand.number < SHARED_END
    return [(Register(number, half, is_constant), cycle + step * pace) for step, number in enumerate(numbers)]


def _lateness(instruction: Instruction) -> tuple[Sync, Sync]:
    """The flags for its result, and for its sources."""
    name, category = instruction.name, instruction.category
    if category not in (SPECIAL_FUNCTION, TEXTURE, MEMORY):
        return Sync.NONE, Sync.NONE
    if category == SPECIAL_FUNCTION or name.startswith(("ldl", "shfl", "st")):
        return Sync.SS, Sync.SS
    is_far = category == TEXTURE or name.startswith(("ld", "atomic.g.", "atomic.b."))
    return Sync.SY if is_far else Sync.SS, Sync.SS | Sync.SY
