"""Which counter counts an instruction, and what each wait waits for (the manuals' "Data Dependency Resolution")."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.rdna.instruction import (
    NULL,
    SCALAR_REGISTERS,
    SCC,
    VCC,
    Alu,
    Control,
    Instruction,
    Matrix,
    Memory,
    Operand,
    ScalarLoad,
)


class Queue(enum.IntFlag):
    """A way by which data comes back. The first two keep their order."""

    VECTOR = 1
    LDS = 2
    SCALAR = 4
    FLAT_VECTOR = 8  # CDNA3's flat loads overtake each other
    FLAT_LDS = 16


NO_QUEUE, ALL_QUEUES, IN_ORDER = Queue(0), ~Queue(0), Queue.VECTOR | Queue.LDS
VECTOR_QUEUES, LDS_QUEUES = Queue.VECTOR | Queue.FLAT_VECTOR, Queue.LDS | Queue.FLAT_LDS
_LGKM = LDS_QUEUES | Queue.SCALAR


class Counters(NamedTuple):
    names: dict[Queue, str]
    """How assembly waits until at most {} of these queues' instructions are outstanding."""
    waits: dict[str, dict[Queue, tuple[int, ...]]]
    """For each counter that an instruction waits for, the bits of its immediate that hold the limit, lowest first."""
    counts_stores: bool = False  # Together with vector loads
    flat_in_order: bool = True


def _span(high: int, low: int) -> tuple[int, ...]:
    return tuple(range(low, high + 1))


_COMBINED = {VECTOR_QUEUES: "s_waitcnt vmcnt({})", _LGKM: "s_waitcnt lgkmcnt({})"}
COUNTERS = {
    "CDNA3": Counters(
        _COMBINED,
        {"s_waitcnt": {VECTOR_QUEUES: _span(3, 0) + _span(15, 14), _LGKM: _span(11, 8)}},
        counts_stores=True,
        flat_in_order=False,
    ),
    "RDNA3": Counters(
        _COMBINED,
        {
            "s_waitcnt": {VECTOR_QUEUES: _span(15, 10), _LGKM: _span(9, 4)},
            "s_waitcnt_vmcnt": {VECTOR_QUEUES: _span(5, 0)},
            "s_waitcnt_lgkmcnt": {_LGKM: _span(5, 0)},
            "s_wait_idle": {ALL_QUEUES: ()},
        },
    ),
    "RDNA4": Counters(
        {VECTOR_QUEUES: "s_wait_loadcnt {}", LDS_QUEUES: "s_wait_dscnt {}", Queue.SCALAR: "s_wait_kmcnt {}"},
        {
            "s_wait_loadcnt": {VECTOR_QUEUES: _span(5, 0)},
            "s_wait_dscnt": {LDS_QUEUES: _span(5, 0)},
            "s_wait_kmcnt": {Queue.SCALAR: _span(4, 0)},
            "s_wait_loadcnt_dscnt": {VECTOR_QUEUES: _span(13, 8), LDS_QUEUES: _span(5, 0)},
            "s_wait_storecnt_dscnt": {LDS_QUEUES: _span(5, 0)},
            "s_wait_idle": {ALL_QUEUES: ()},
            "s_waitcnt": {ALL_QUEUES: ()},
        },
    ),
}
_COUNTED_CONTROL = {"global_inv": Queue.VECTOR, "buffer_wbl2": Queue.VECTOR, "buffer_inv": Queue.VECTOR}


class Halves(NamedTuple):
    """A range of 16-bit halves of registers: the scalar ones, then the vector ones."""

    first: int
    end: int

    @staticmethod
    def of(operand: Operand) -> Halves:
        first = 2 * (operand.number + SCALAR_REGISTERS * (operand.file == "v")) + operand.high
        return Halves(first, first + (1 if operand.bits == 16 else 2 * operand.registers))

    @property
    def is_scalar(self) -> bool:
        return self.first < 2 * SCALAR_REGISTERS

    @property
    def mask(self) -> int:
        return (1 << self.end) - (1 << self.first)


class Effect(NamedTuple):
    """What one instruction has to do with the counters."""

    uses: tuple[Halves, ...] = ()  # Read or written at once
    loads: Halves | None = None  # Written when its data comes back
    returns_by: Queue = NO_QUEUE
    follows: Queue = NO_QUEUE  # It is counted after all that is in these queues, and ends after it
    waits: tuple[tuple[Queue, int], ...] = ()  # With how many may stay outstanding
    flat_address: Operand | None = None  # Decides by which of two queues a lane's data comes


def effect_of(counters: Counters, instruction: Instruction) -> Effect:
    queues = _queues(instruction.name)
    destination, operands = _operands(instruction, is_counted=bool(queues))
    if destination is None and not counters.counts_stores:
        queues &= ~Queue.VECTOR  # RDNA counts these apart, and no register waits for them.
    flat = instruction.address if isinstance(instruction, Memory) and instruction.space == Space.GENERIC else None
    return Effect(
        uses=tuple({Halves.of(operand): None for operand in operands if _is_register(operand)}),
        loads=Halves.of(destination) if destination and _is_register(destination) else None,
        returns_by=Queue.FLAT_VECTOR | Queue.FLAT_LDS if flat and not counters.flat_in_order else queues,
        follows=queues & IN_ORDER | _COUNTED_CONTROL.get(instruction.name, NO_QUEUE),
        waits=tuple(_limits(counters, instruction)) if isinstance(instruction, Control) else (),
        flat_address=flat,
    )


def _limits(counters: Counters, wait: Control) -> Iterator[tuple[Queue, int]]:
    for queues, field in counters.waits.get(wait.name, {}).items():
        yield queues, sum((wait.immediate >> bit & 1) << place for place, bit in enumerate(field))


def _queues(name: str) -> Queue:
    prefix, _, rest = name.partition("_")
    if prefix == "s":
        return Queue.SCALAR if rest.startswith(("load", "buffer_load", "mem", "sendmsg_rtn")) else NO_QUEUE
    if prefix == "v" or rest.startswith(("inv", "wb", "gl0_inv", "gl1_inv")):
        return NO_QUEUE
    return {"ds": Queue.LDS, "flat": Queue.VECTOR | Queue.LDS}.get(prefix, Queue.VECTOR)


def _is_register(operand: Operand) -> bool:
    return operand.file == "v" or (operand.file == "s" and operand.number not in (NULL, SCC))


def _operands(instruction: Instruction, is_counted: bool) -> tuple[Operand | None, list[Operand]]:
    """The one that is written later, if any, and the others."""
    others: tuple[Operand | None, ...]
    match instruction:
        case Alu(operations=operations):
            first, *rest = (operand for each in operations for operand in (*each.outputs, *each.inputs))
            return (first, rest) if is_counted else (None, [first, *rest])
        case Memory(opcode=opcode):
            data = (x._replace(bits=16) if opcode.size <= 2 else x for x in instruction.data)
            others = (instruction.address, instruction.base, instruction.resource, instruction.index, *data)
        case ScalarLoad():
            others = (instruction.base, instruction.index)
        case Matrix():
            others = instruction.sources
        case Control():
            others = (instruction.source, Operand("s", VCC) if "_vcc" in instruction.name else None)
    if is_counted:
        return instruction.destination, [*filter(None, others)]
    return None, [*filter(None, (*others, instruction.destination))]
