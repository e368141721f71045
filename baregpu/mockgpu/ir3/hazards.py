"""Missing delay slots and sync flags, on any path through a kernel.

The hardware has no interlocks. The rules are those by which Mesa places nops and flags (ir3_legalize.c, ir3_delay.c).
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baregpu.mockgpu.ir3.hazards_usage import (
    BARRIER,
    FLOW,
    SPECIAL_FUNCTION,
    TEXTURE,
    Cell,
    Register,
    Sync,
    Usage,
    cells_of,
    repetitions,
    usage_of,
)
from baregpu.mockgpu.ir3.instruction import Instruction

ALU_SLOTS = 3
"""From an ALU result to another ALU instruction that reads it at the same width."""
OTHER_SLOTS = 6
"""To any other reader, and for predicates and address registers."""
FENCE = ("fence", 0)
"""Stands for the completion of a fence or a barrier, as if it were a result."""
_OPPOSITES = {"br": "br", "brao": "braa", "braa": "brao", "bany": "ball", "ball": "bany"}


class Hazard(NamedTuple):
    kind: str
    detail: str
    """Goes on from the name of the instruction that comes too early."""


def find_hazards(program: Sequence[Instruction], entry: int, merged: bool) -> dict[int, Hazard]:
    """By the index of each instruction that some path from `entry` reaches too early."""
    return _Walk(program, merged).run(entry)


class _Write(NamedTuple):
    """An ALU result that may still be in the pipeline."""

    cycle: int
    """The first slot after the write."""
    producer: int


@dataclass(slots=True)
class _State:
    """What is unfinished. Cycles count from the start of the block."""

    results: dict[Sync, dict[Cell, int]] = field(default_factory=lambda: {Sync.SS: {}, Sync.SY: {}})
    sources: dict[Sync, dict[Cell, int]] = field(default_factory=lambda: {Sync.SS: {}, Sync.SS | Sync.SY: {}})
    """Both give the instruction that is not done with a cell, by the flags that wait for it."""
    pipeline: dict[Cell, dict[Register, _Write]] = field(default_factory=dict)
    cycle: int = 0

    def wait(self, flags: Sync) -> None:
        for key, cells in (*self.results.items(), *self.sources.items()):
            if key & flags:
                cells.clear()

    def absorb(self, earlier: _State) -> bool:
        """Add what a block before this one leaves unfinished. Tells whether any of it was new."""
        grew = False
        for ours, theirs in ((self.results, earlier.results), (self.sources, earlier.sources)):
            for key, cells in theirs.items():
                grew |= not cells.keys() <= ours[key].keys()
                ours[key] |= cells
        for cell, writes in earlier.pipeline.items():
            for register, (cycle, producer) in writes.items():
                known = self.pipeline.get(cell, {}).get(register)
                if cycle - earlier.cycle > (known.cycle if known else -OTHER_SLOTS):
                    self.pipeline.setdefault(cell, {})[register] = _Write(cycle - earlier.cycle, producer)
                    grew = True
        return grew


def _other_arms(program: Sequence[Instruction]) -> dict[int, range]:
    """For each instruction in the second arm of predt ... predf ... prede, the first arm."""
    arms: dict[int, range] = {}
    marks: list[int] = []
    for index, instruction in enumerate(program):
        if instruction.name in ("predt", "predf"):
            marks.append(index)
        elif instruction.name == "prede":
            marks = []
        if len(marks) == 2 and program[marks[0]].name != program[marks[1]].name:
            arms[index] = range(*marks)
    return arms


class _Walk:
    """Goes through the blocks until what each starts with grows no more."""

    def __init__(self, program: Sequence[Instruction], merged: bool) -> None:
        self.program, self.merged = program, merged
        self.targets = {index + each.distance for index, each in enumerate(program) if each.distance is not None}
        self.other_arms = _other_arms(program)
        self.usages: dict[int, list[Usage]] = {}
        self.hazards: dict[int, Hazard] = {}

    def run(self, entry: int) -> dict[int, Hazard]:
        starts, queue, queued = {entry: _State()}, [entry], {entry}
        while queue:
            queued.remove(start := heapq.heappop(queue))
            state = _State()
            state.absorb(starts[start])
            for successor in self._block(state, start):
                is_new = successor not in starts
                if (starts.setdefault(successor, _State()).absorb(state) or is_new) and successor not in queued:
                    heapq.heappush(queue, successor)
                    queued.add(successor)
        return self.hazards

    def _block(self, state: _State, index: int) -> list[int]:
        """Where it may go on."""
        while 0 <= index < len(self.program) and (instruction := self.program[index]).name not in ("", "end"):
            if index not in self.usages:
                self.usages[index] = [usage_of(each) for each in repetitions(instruction)]
            for usage in self.usages[index]:
                if usage.flags:
                    state.wait(usage.flags)
                if hazard := self._unsynced(state, index, usage) or self._undelayed(state, index, usage):
                    self.hazards.setdefault(index, hazard)
                self._issue(state, index, usage)
            if instruction.distance is not None:
                return [index + instruction.distance, *([] if self._is_always_taken(index) else [index + 1])]
            index += 1
            if index in self.targets:
                return [index]
        return []

    def _is_always_taken(self, index: int) -> bool:
        """Where neither way is the next instruction, Mesa writes a branch and then its opposite."""
        branch, before = self.program[index], self.program[index - 1]
        if branch.name == "jump":
            return True
        opposite = tuple(source._replace(negated=not source.negated) for source in branch.sources)
        return index not in self.targets and (before.name, before.sources) == (_OPPOSITES.get(branch.name), opposite)

    def _name(self, index: int) -> str:
        return f"{self.program[index].name} (instruction {index})"

    def _meets(self, producer: int, consumer: int, register: Register) -> bool:
        """The two arms of a predicated region run one after the other, but for different threads."""
        return producer not in self.other_arms.get(consumer, ()) or register.is_shared

    def _unsynced(self, state: _State, index: int, usage: Usage) -> Hazard | None:
        read = [register for register, _ in usage.reads]
        written = [register for register, _ in usage.writes if not register.is_constant]
        for table, registers, verb, lacking in (
            (state.results, read, "reads", "written"),
            (state.results, written, "overwrites", "written"),
            (state.sources, written, "overwrites", "read"),
        ):
            if found := self._first_use(table, index, registers):
                flags, producer, register = found
                problem = f"{verb} {register}, which {self._name(producer)} may not have {lacking} yet"
                return self._missing(flags, index, problem)
        if self.program[index].category >= TEXTURE:
            for flags, cells in state.results.items():
                if FENCE in cells:
                    return self._missing(flags, index, f"may overtake {self._name(cells[FENCE])}")
        return None

    def _first_use(
        self, table: Mapping[Sync, Mapping[Cell, int]], index: int, registers: list[Register]
    ) -> tuple[Sync, int, Register] | None:
        for flags, cells in table.items():
            for register in registers if cells else ():
                for cell in cells_of(register, self.merged):
                    if cell in cells and self._meets(cells[cell], index, register):
                        return flags, cells[cell], register
        return None

    def _missing(self, flags: Sync, index: int, problem: str) -> Hazard:
        names = " or ".join(f"({str(flag.name).lower()})" for flag in flags)
        on_nop = flags == Sync.SS and self.program[index].category >= TEXTURE
        return Hazard("missing wait", f"it {problem}; it needs {names}{' on a nop before it' * on_nop}")

    def _undelayed(self, state: _State, index: int, usage: Usage) -> Hazard | None:
        is_alu = FLOW < self.program[index].category < SPECIAL_FUNCTION
        worst, hazard = 0, None
        for register, cycle in usage.reads:
            for cell in cells_of(register, self.merged):
                for written, write in state.pipeline.get(cell, {}).items():
                    is_quick = is_alu and written == register and not register.is_special
                    lacking = write.cycle + (ALU_SLOTS if is_quick else OTHER_SLOTS) - state.cycle - cycle
                    if lacking > worst and self._meets(write.producer, index, register):
                        source = f"{self._name(write.producer)} writes {'it' if written == register else written}"
                        remedy = f"it needs {lacking} more delay slot{'s' * (lacking > 1)}"
                        worst = lacking
                        hazard = Hazard("missing delay", f"it reads {register} too soon after {source}; {remedy}")
        return hazard

    def _issue(self, state: _State, index: int, usage: Usage) -> None:
        for register, cycle in usage.writes:
            for cell in cells_of(register, self.merged):
                if usage.result:
                    state.pipeline.pop(cell, None)  # A late result is ordered after earlier writes.
                    for flag in usage.result:
                        state.results[flag][cell] = index
                else:
                    state.pipeline.setdefault(cell, {})[register] = _Write(state.cycle + cycle + 1, index)
        for register, _ in usage.reads if usage.release else ():
            state.sources[usage.release] |= dict.fromkeys(cells_of(register, self.merged), index)
        if self.program[index].category == BARRIER:
            for cells in state.results.values():
                cells[FENCE] = index
            if index + 1 in self.targets:  # Mesa puts both flags on the jump that ends a block, and then deletes it.
                state.wait(Sync.SS | Sync.SY)
        state.cycle += usage.slots
