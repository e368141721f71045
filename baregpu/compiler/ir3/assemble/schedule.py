"""Orders the steps between the edges of loops and branches, so that delay slots are filled and loads go out early.

The order given is taken to need few registers. A step leaves its place only to go earlier, and only if the registers
that this holds for longer stay within a limit all the way.
"""

from collections.abc import Hashable
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from baregpu.compiler.ir3.assemble.budget import same_occupancy
from baregpu.compiler.ir3.assemble.steps import LEAVE, Lifetimes, Step
from baregpu.compiler.ir3.assemble.waits import ADDEND_LATER, ALU_DELAY, OTHER_DELAY
from baregpu.compiler.ir3.machine import Register
from baregpu.compiler.ir3.opcodes import BARRIER, EDGE, SS, SY, TERNARY
from baregpu.core.units import ceil_div

WINDOW = 256
"""How far a step may rise."""
LATENCY = {SS: 10, SY: 100}
"""Mesa's estimates, in cycles."""
WANTED_ROOM = 16
"""Registers beyond the least, for which it is worth running fewer waves."""
FILLER_ROOM = 3
"""The part of the room that loads leave to the arithmetic that fills delay slots."""
GAPS = 4
"""Registers that allocation is expected to lose between vectors."""


def schedule(steps: list[Step], registers: int) -> list[Step]:
    lifetimes = Lifetimes(steps)
    limits = _limits(lifetimes, registers)
    replaced: dict[Register, Register] = {}
    for position, other in lifetimes.partner.items():
        if steps[position].opcode is LEAVE:
            replaced.update(zip(steps[position].reads, steps[other].results, strict=True))
    edges = [position for position, step in enumerate(steps) if step.opcode.category == EDGE]
    profiles = [np.array(each) for each in lifetimes.pressure]
    ordered = []
    for edge, end in zip(edges, [*edges[1:], len(steps)], strict=True):
        ordered.append(steps[edge])
        block = steps[edge + 1 : end]
        if len(block) > 2:
            pressure = [profile[edge + 1 : end] for profile in profiles]
            graph = _Graph(block, replaced)
            last_readers = {value: len(each) for value, each in graph.readers.items() if lifetimes.end[value] < end}
            block = _Scheduler(graph, pressure, limits, last_readers).run()
        ordered += block
    return [part for step in ordered for part in step.guarded or (step,)]


def _limits(lifetimes: Lifetimes, registers: int) -> tuple[int, int]:
    """For full and half registers."""
    fulls, halves = lifetimes.peaks
    least = fulls + ceil_div(halves + GAPS * bool(halves), 2)
    room = max(0, min(registers, same_occupancy(least + WANTED_ROOM)) - least - GAPS)
    loads_halves = any(step.opcode.half and step.opcode.awaited_by == SY for step in lifetimes.steps)
    for_halves = room // 2 if loads_halves else min(room // 4, halves)
    return fulls + room - for_halves, halves + 2 * for_halves


class _Graph:
    """What each step of a block must follow, and how urgent it is."""

    def __init__(self, steps: list[Step], replaced: dict[Register, Register]) -> None:
        self.steps = steps
        self.followers: list[list[tuple[int, int]]] = [[] for _ in steps]
        """With the delay slots between them, or minus the flag that the follower needs."""
        self.unmet = [0] * len(steps)
        self.readers: dict[Register, list[int]] = {}
        self._connect_values(replaced)
        self._connect_memory()
        self._connect_predicates()
        self.deadlines = list(range(len(steps)))
        """When a step should issue, for no follower to be late in the order given."""
        self.feeds_load = [step.opcode.awaited_by > 0 and step.access is not None for step in steps]
        self._set_deadlines()

    def _connect_values(self, replaced: dict[Register, Register]) -> None:
        followers, unmet, readers, steps = self.followers, self.unmet, self.readers, self.steps
        writers: dict[Register, int] = {}
        for index, step in enumerate(steps):
            opcode = step.opcode
            delay = ALU_DELAY if opcode.category <= TERNARY else OTHER_DELAY
            for value in step.reads:
                if value in readers:
                    readers[value].append(index)
                else:
                    readers[value] = [index]
                writer = writers.get(value)
                if writer is not None:
                    late = opcode.late_addend and value is not step.sources[0] and value is not step.sources[1]
                    followers[writer].append((index, -steps[writer].opcode.awaited_by or delay - ADDEND_LATER * late))
                    unmet[index] += 1
            for value in step.results:
                writers[value] = index
                if value in replaced:  # to take the place of the carried value, it must follow that one's readers
                    self._follow(index, readers.get(replaced[value], []))

    def _connect_memory(self) -> None:
        barrier: list[int] = []
        stores: dict[Hashable, list[int]] = {}
        loads: dict[Hashable, list[int]] = {}
        for index, step in enumerate(self.steps):
            if step.opcode.category == BARRIER:
                self._follow(index, barrier + [each for group in (*stores.values(), *loads.values()) for each in group])
                barrier, stores, loads = [index], {}, {}
            elif step.access:
                memory = step.access.memory
                self._follow(index, stores.get(memory, barrier))
                if step.opcode.stores:
                    self._follow(index, loads.pop(memory, []))
                    stores[memory] = [index]
                else:
                    loads.setdefault(memory, []).append(index)

    def _connect_predicates(self) -> None:
        last: dict[int, list[int]] = {}
        for index, step in enumerate(self.steps):
            if step.guarded or (step.opcode.condition and not step.results):
                self._follow(index, last.get(step.predicate, []), OTHER_DELAY if step.guarded else 0)
                last[step.predicate] = [index]

    def _follow(self, index: int, earlier: list[int], delay: int = 0) -> None:
        for each in earlier:
            if each != index:
                self.followers[each].append((index, delay))
                self.unmet[index] += 1

    def _set_deadlines(self) -> None:
        deadlines, feeds_load = self.deadlines, self.feeds_load
        for index in range(len(deadlines) - 1, -1, -1):
            deadline, step = index, self.steps[index]
            if not self.followers[index] and step.opcode.condition and not step.results:
                deadline -= OTHER_DELAY  # for the branch that ends the block
            for follower, delay in self.followers[index]:
                latest = deadlines[follower] - 1 - (delay if delay >= 0 else LATENCY[-delay])
                if latest < deadline:
                    deadline = latest
                if delay and feeds_load[follower]:
                    feeds_load[index] = True
            deadlines[index] = deadline


class _Scheduler:
    def __init__(
        self,
        graph: _Graph,
        pressure: list[NDArray[np.int64]],
        limits: tuple[int, int],
        last_readers: dict[Register, int],
    ) -> None:
        self.graph, self.pressure, self.limits = graph, pressure, limits
        self.reads_left = last_readers
        """Of the values that die in this block."""
        count = len(graph.steps)
        self.ranks = [deadline * count + index for index, deadline in enumerate(graph.deadlines)]
        self.available = sorted(rank for rank, unmet in zip(self.ranks, graph.unmet, strict=True) if not unmet)
        self.postponed: dict[int, list[int]] = {}
        """The ranks of steps that may not rise above a position."""
        self.refused_load = (0, -1)
        """The first load that found no room, and the position that it waits for."""

    def run(self) -> list[Step]:
        steps, followers, unmet, ranks = self.graph.steps, self.graph.followers, self.graph.unmet, self.ranks
        available, count = self.available, len(steps)
        ordered: list[Step] = []
        done = [False] * (count + 1)
        front = cycle = 0  # the first step that is not done, and the delay slots so far
        ready = [0] * count
        stalled: list[tuple[int, int]] = []
        # A flag waits for all results of its kind, so their readers are held back together while there is other work.
        late: dict[int, list[int]] = {SS: [], SY: []}
        due = {SS: 0, SY: 0}
        while front < count:
            while stalled and stalled[0][0] <= cycle:
                heappush(available, heappop(stalled)[1])
            for flag, issued in late.items():
                if issued and (due[flag] <= cycle or not (available or self._worth_stalling(stalled))):
                    for index in issued:
                        for follower, delay in followers[index]:
                            unmet[follower] -= delay < 0
                            if delay < 0 and not unmet[follower]:
                                heappush(available, ranks[follower])
                    issued.clear()
            if not available:
                cycle = stalled[0][0]
                continue
            rank = heappop(available)
            index = rank % count
            if ready[index] > cycle:
                heappush(stalled, (ready[index], rank))
                continue
            step = steps[index]
            if not self._take_registers(step, index, front):
                continue
            ordered.append(step)
            cycle += step.opcode.category <= TERNARY
            for follower, delay in followers[index]:
                if delay >= 0:
                    if cycle + delay > ready[follower]:
                        ready[follower] = cycle + delay
                    unmet[follower] -= 1
                    if not unmet[follower]:
                        heappush(available, ranks[follower])
            if flag := step.opcode.awaited_by:
                late[flag].append(index)
                due[flag] = cycle + LATENCY[flag]
            done[index] = True
            while done[front]:
                for rank in self.postponed.pop(front, ()):
                    heappush(available, rank)
                front += 1
        return ordered

    def _worth_stalling(self, stalled: list[tuple[int, int]]) -> bool:
        """A few nops cost less than a second wait for memory."""
        feeds_load = self.graph.feeds_load
        return any(feeds_load[rank % len(feeds_load)] for _, rank in stalled)

    def _take_registers(self, step: Step, index: int, front: int) -> bool:
        """Accounts for the step's rise to the front, or else postpones it."""
        reads_left = self.reads_left
        growth = [0, 0]
        for value in step.reads:
            if value in reads_left:
                reads_left[value] -= 1
                growth[value.half] -= not reads_left[value]
        if index == front:
            return True
        half = bool(step.results) and step.results[0].half
        growth[half] += len(step.results)
        obstacle = self._obstacle(step, index, front, half, growth[half])
        if obstacle >= front:
            self.postponed.setdefault(obstacle, []).append(self.ranks[index])
            for value in step.reads:
                if value in reads_left:
                    reads_left[value] += 1
            return False
        for profile, change in zip(self.pressure, growth, strict=True):
            if change:
                profile[front:index] += change
        return True

    def _obstacle(self, step: Step, index: int, front: int, half: bool, growth: int) -> int:
        """The last position that the step cannot rise above."""
        if index - WINDOW >= front or growth <= 0:
            return index - WINDOW
        most, profile = self.limits[half] - growth, self.pressure[half]
        load, awaited = self.refused_load
        if self.graph.feeds_load[index]:
            if index > load and awaited >= front:
                return awaited  # or the addresses of later loads would use up the room
            most -= FILLER_ROOM * (step.access is not None)
        (crowded,) = (profile[front:index] > most).nonzero()
        if not len(crowded):
            return -1
        obstacle = front + int(crowded[-1])
        if step.access:
            self.refused_load = (index, obstacle)
        return obstacle
