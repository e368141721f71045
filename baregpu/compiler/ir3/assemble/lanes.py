"""Which values should share a register, and which should be neighbours.

These are only wishes. Where allocation cannot grant one, it copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.compiler.ir3.assemble.steps import LEAVE, LOOP, Lifetimes
from baregpu.compiler.ir3.machine import Register
from baregpu.compiler.ir3.opcodes import EDGE


@dataclass(eq=False, slots=True)
class Lane:
    """Values that follow each other in one register, such as those that a loop carries in one of its places."""

    values: list[Register]
    end: int
    vector: Sequence[Lane] = ()
    """The lanes in a row of which it is one."""
    register: int | None = None
    slot: int | None = None


class Lanes(dict[Register, Lane]):
    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes = lifetimes
        steps = lifetimes.steps
        regions = [(entry, leave) for leave, entry in lifetimes.partner.items() if steps[leave].opcode is LEAVE]
        for entry, leave in regions:
            self._join_carried(entry, leave)
        loaded: set[Register] = set()
        for position, step in enumerate(steps):
            if len(step.results) > 1 and (step.opcode.category != EDGE or not position):
                loaded.update(step.results)
                if not self.keys().isdisjoint(step.results):
                    self._line_up(step.results)
        for step in steps:
            for vector in step.vectors:
                if len(vector) > 1 and vector[0] not in loaded:
                    self._line_up(vector)
        for entry, _ in regions:
            if steps[entry].opcode is LOOP:
                self._line_up_totals(steps[entry].reads)

    def of(self, value: Register) -> Lane:
        if value not in self:
            self[value] = Lane([value], self.lifetimes.end[value])
        return self[value]

    def _join_carried(self, entry: int, leave: int) -> None:
        start, end = self.lifetimes.start, self.lifetimes.end
        before, after = self.lifetimes.steps[entry], self.lifetimes.steps[leave]
        taken = set()
        for initial, inside, output, result in zip(
            before.reads, before.results, after.reads, after.results, strict=True
        ):
            self._join(inside, result)
            if end[initial] == entry and initial not in taken:
                self._join(inside, initial)
            if start[output] > entry and output not in taken and start[output] >= end[inside]:
                self._join(inside, output)
                taken.add(output)
            taken.add(initial)

    def _join(self, one: Register, other: Register) -> None:
        small, large = sorted((self.of(one), self.of(other)), key=lambda lane: len(lane.values))
        if small is not large:
            large.values += small.values
            large.end = max(large.end, small.end)
            self.update(dict.fromkeys(small.values, large))

    def _line_up(self, values: Sequence[Register]) -> None:
        vector = [self.of(value) for value in values]
        if len(set(vector)) == len(vector) and not any(lane.vector for lane in vector):
            for lane in vector:
                lane.vector = vector

    def _line_up_totals(self, initial: list[Register]) -> None:
        """In the order of the loop, so that (rptN) can run along them."""
        steps, start = self.lifetimes.steps, self.lifetimes.start
        fresh = [value for value in initial if not steps[start[value]].reads and not self.of(value).vector]
        for half in (False, True):
            self._line_up([value for value in fresh if value.half == half])
