"""A program as one list, in which the edges of loops and branches are steps too, and the lifetimes of its registers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from baregpu.compiler.ir3.machine import Instruction, Register, Scalar
from baregpu.compiler.ir3.opcodes import EDGE, OPCODES, Opcode

START, IF, LOOP, LEAVE = (OPCODES[name] for name in ("start", "if", "loop", "leave"))
MOVES = (OPCODES["mov.u32u32"], OPCODES["mov.u16u16"])
"""By whether the register is a half."""


@dataclass(eq=False, slots=True)
class Step:
    """An instruction whose sources it can encode. A comparison without a result writes a predicate.

    `start` gives the thread's id. `if` and `loop` turn the initial values into the body's inputs, and `leave` turns
    its outputs into the results. So a branch is a loop that runs once or never."""

    opcode: Opcode
    results: tuple[Register, ...]
    sources: list[Scalar]
    reads: list[Register]
    """The registers among the sources."""
    modifiers: tuple[int, ...] = ()
    access: Instruction | None = None
    vectors: Sequence[tuple[Register, ...]] = ()
    """An access's sources."""
    uniform: bool = False
    predicate: int = 0
    """Which one a comparison writes, or an edge branches on."""
    guarded: Sequence["Step"] = ()
    """A branch around accesses alone is one step until it has been scheduled. These are its parts."""


class Lifetimes:
    """A register is taken from the step that writes it until its last reader, whose result may replace it."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.partner: dict[int, int] = {}
        """The other edge of each loop and branch."""
        opened: list[int] = []
        for position, step in enumerate(steps):
            if step.opcode is LEAVE:
                self.partner[position] = entry = opened.pop()
                self.partner[entry] = position
            elif step.opcode.category == EDGE and step.opcode is not START:
                opened.append(position)
        self.start: dict[Register, int] = {}
        self.end: dict[Register, int] = {}
        self._measure()
        self.pressure = self._pressure()
        """How many full, and how many half registers are taken after each step."""

    def _measure(self) -> None:
        start, end = self.start, self.end
        loops = [-1]
        for position, step in enumerate(self.steps):
            for value in step.reads:
                # What comes from outside a loop is needed again on its next trip.
                last = (
                    position if start[value] >= loops[-1] else self.partner[loops[bisect_left(loops, start[value] + 1)]]
                )
                if last > end[value]:
                    end[value] = last
            for value in step.results:
                start[value] = end[value] = position
            if step.opcode is LOOP:
                loops.append(position)
            elif step.opcode is LEAVE and self.partner[position] == loops[-1]:
                loops.pop()
        for position, step in enumerate(self.steps):
            if step.opcode.awaited_by and len(step.results) > 1:
                # To reuse a load's unread register would be to wait for the load.
                ends = [end[value] for value in step.results]
                if position in ends:
                    soonest = min((each for each in ends if each > position), default=position)
                    end.update((value, soonest) for value in step.results if end[value] == position)

    def _pressure(self) -> tuple[list[int], list[int]]:
        changes = ([0] * (len(self.steps) + 1), [0] * (len(self.steps) + 1))
        for (value, first), last in zip(self.start.items(), self.end.values(), strict=True):
            change = changes[value.half]
            change[first] += 1
            change[last if last > first else first + 1] -= 1
        return list(accumulate(changes[0])), list(accumulate(changes[1]))

    @cached_property
    def peaks(self) -> tuple[int, int]:
        return max(self.pressure[0]), max(self.pressure[1])

    @cached_property
    def _uses(self) -> dict[Register, list[int]]:
        uses: dict[Register, list[int]] = {value: [] for value in self.start}
        for position, step in enumerate(self.steps):
            for value in step.reads:
                uses[value].append(position)
        return uses

    def next_use(self, value: Register, position: int) -> int:
        """From this position on. For a use on the next trip of a loop, it is the loop's end."""
        uses = self._uses[value]
        index = bisect_left(uses, position)
        return uses[index] if index < len(uses) else self.end[value]
