"""Makes each instruction wait for what it needs, since the chip does not (Mesa's ir3_legalize.c and ir3_delay.c).

| After | Before | Needs |
|---|---|---|
| Arithmetic | Arithmetic that reads the result | 3 slots, or 1 if it is a multiply-add's addend |
| Arithmetic | Any other reader, a branch too | 6 slots |
| A special function, a load of shared memory | Reading or writing the result, writing a source | (ss) |
| Another load, a texel read | Reading or writing the result | (sy) |
| The same | Writing a source | (ss) or (sy) |
| A store | Writing a source | (ss) |
| A fence, a barrier | Anything | (ss) and (sy) |

Only arithmetic and nops count as slots. Full and half registers never overlap in our kernels, so the longer delay
between the two sizes does not arise.
"""

from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from baregpu.compiler.ir3.assemble.code import JUMP, NOP, Block, Operation
from baregpu.compiler.ir3.opcodes import BARRIER, BINARY, FLOW, SPECIAL, SS, SY, TERNARY

ALU_DELAY = 3
OTHER_DELAY = 6
ADDEND_LATER = 2
MAX_NOP_FIELD = 3
MAX_NOP_REPEAT = 5
LONG_AGO = -OTHER_DELAY


@dataclass(slots=True)
class _Pending:
    """What may be in flight between two blocks. A set of registers is a bit mask."""

    written_ss: int = 0
    written_sy: int = 0
    read_ss: int = 0
    read_either: int = 0
    forced: int = 0
    computed: dict[int, int] = field(default_factory=dict)
    """The cycle, counted from here, in which arithmetic last wrote a register."""

    def union(self, other: "_Pending") -> "_Pending":
        latest = {register: max(at, self.computed.get(register, at)) for register, at in other.computed.items()}
        return _Pending(
            self.written_ss | other.written_ss,
            self.written_sy | other.written_sy,
            self.read_ss | other.read_ss,
            self.read_either | other.read_either,
            self.forced | other.forced,
            self.computed | latest,
        )


def insert_waits(blocks: list[Block]) -> None:
    """Goes over the blocks until what may be pending at their starts stops growing."""
    numbers = {block: number for number, block in enumerate(blocks)}
    entries = {0: _Pending()}
    results = {}
    queue = [0]
    while queue:
        number = heappop(queue)
        block = blocks[number]
        results[block], pending = _wait(block.operations, entries[number])
        successors = [numbers[block.target]] if block.target else []
        if number + 1 < len(blocks) and not (block.target and block.operations[-1].opcode is JUMP):
            successors.append(number + 1)
        for successor in successors:
            known = entries.get(successor)
            entries[successor] = known.union(pending) if known else pending
            if entries[successor] != known and successor not in queue:
                heappush(queue, successor)
    for block, operations in results.items():
        block.operations = operations


def _wait(operations: list[Operation], entry: _Pending) -> tuple[list[Operation], _Pending]:
    pending = replace(entry, computed=dict(entry.computed))
    computed, cycle = pending.computed, 0
    output: list[Operation] = []
    for each in operations:
        opcode, result = each.opcode, each.result
        arithmetic = FLOW < opcode.category <= TERNARY
        each.nops = 0
        each.flags = _flags(each, pending)
        if each.flags & SS and opcode.category > SPECIAL:  # these have no bit for it
            each.flags &= ~SS
            if not output or output[-1].opcode.category > TERNARY:
                output.append(Operation(NOP))
                cycle += 1
            output[-1].flags |= SS
        delay = ALU_DELAY if arithmetic else OTHER_DELAY
        ready = cycle
        for register in each.reads:
            at = computed.get(register, LONG_AGO) + delay
            if at > ready:
                late = opcode.late_addend and register not in each.sources[:2]
                ready = max(ready, at - ADDEND_LATER * late)
        if ready > cycle:
            _idle(output, ready - cycle)
        output.append(each)
        cycle = ready + arithmetic
        if result is not None and arithmetic:
            computed[result] = cycle
        elif result is not None:
            for register in range(result, result + each.width):
                computed.pop(register, None)
    pending.computed = {register: at - cycle for register, at in computed.items() if at - cycle > LONG_AGO}
    return output, pending


def _flags(each: Operation, pending: _Pending) -> int:
    """The flags that an operation needs. Updates `pending` to what is in flight after it."""
    opcode, flags = each.opcode, pending.forced
    reads = 0
    for register in each.reads:
        reads |= 1 << register
    writes = 0 if each.result is None else (1 << each.width) - 1 << each.result
    if flags & SY or (reads | writes) & pending.written_sy:
        flags |= SY
        pending.written_sy = pending.read_either = 0
    if flags & SS or (reads | writes) & pending.written_ss or writes & (pending.read_ss | pending.read_either):
        flags |= SS
        pending.written_ss = pending.read_ss = pending.read_either = 0
    pending.forced = SS | SY if opcode.category == BARRIER else 0
    if opcode.awaited_by == SY:
        pending.written_sy |= writes
        pending.read_either |= reads
    elif opcode.awaited_by or opcode.stores:
        pending.written_ss |= writes
        pending.read_ss |= reads
    return flags


def _idle(output: list[Operation], slots: int) -> None:
    last = output[-1] if output else None
    if last and last.opcode.category in (BINARY, TERNARY):
        last.nops = min(slots, MAX_NOP_FIELD)
        slots -= last.nops
    elif last and last.opcode is NOP:
        last.repeat = min(slots, MAX_NOP_REPEAT)
        slots -= last.repeat
    if slots:
        output.append(Operation(NOP, repeat=slots - 1))
