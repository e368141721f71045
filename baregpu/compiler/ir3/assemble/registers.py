"""Where each value is at one point of the program, and the choice of a place for the next one."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from baregpu.compiler.ir3.assemble.lanes import Lane, Lanes
from baregpu.compiler.ir3.assemble.moves import Location, Slot, Writer
from baregpu.compiler.ir3.assemble.steps import MOVES, Lifetimes
from baregpu.compiler.ir3.machine import Constant, GroupId, Immediate, Register

SPARE_SLOT = Slot(0)
ELBOW_ROOM = 6
"""Registers beyond the peak that are worth using to avoid an (ss)."""


class OutOfRegisters(Exception):
    """Allocation must start again, with registers reserved for spilling."""


def mask(registers: range) -> int:
    return (1 << len(registers)) - 1 << registers.start


def lowest(registers: int) -> int:
    return (registers & -registers).bit_length() - 1


def runs(registers: int, width: int) -> int:
    """The registers at which so many consecutive ones begin."""
    for _ in range(width - 1):
        registers &= registers >> 1
    return registers


class RegisterFile:
    """A set of registers is a bit mask. A pair of things is for full and for half registers."""

    def __init__(self, lifetimes: Lifetimes, ranges: tuple[range, range], writer: Writer) -> None:
        self.lifetimes, self.ranges, self.writer = lifetimes, ranges, writer
        self.lanes = Lanes(lifetimes)
        self.now = 0
        self.all = [mask(each) for each in ranges]
        self.low = [mask(each[: peak + ELBOW_ROOM]) for each, peak in zip(ranges, lifetimes.peaks, strict=True)]
        self.free = self.all[0] | self.all[1]
        self.used = 0
        self.awaited = 0
        """Those that a lane will come to, at the positions in `arrivals`."""
        self.arrivals: dict[int, list[int]] = {}
        self.being_read = 0
        """Those that a load or a store may still be reading."""
        self.pinned = 0
        """The sources of the current step."""
        self.register: dict[Register, int] = {}
        self.holder: dict[int, Register] = {}
        self.slot: dict[Register, int] = {}
        self.taken_slots: set[int] = set()
        self.slots_by_end: list[tuple[int, int]] = []
        self.constant = {
            step.results[0]: source
            for step in lifetimes.steps
            if step.opcode in MOVES and isinstance(source := step.sources[0], Immediate | Constant | GroupId)
        }
        """The values that can be made again, and so are never stored."""

    def location(self, value: Register) -> Location:
        if value in self.register:
            return self.register[value]
        return Slot(self.slot[value]) if value in self.slot else self.constant[value]

    def take(self, value: Register, register: int) -> None:
        bit = 1 << register
        self.register[value], self.holder[register] = register, value
        self.free &= ~bit
        self.used |= bit
        if self.being_read & bit:
            self.being_read = 0  # this write waits for them all

    def vacate(self, value: Register) -> None:
        register = self.register.pop(value)
        self.free |= 1 << register
        if register in self.arrivals:
            self._next_arrival(register)

    def forget(self, value: Register) -> None:
        if value in self.register:
            self.vacate(value)
        if value in self.slot:
            self.taken_slots.remove(self.slot.pop(value))

    def restore(self, registers: dict[Register, int], slots: dict[Register, int]) -> None:
        for value in [value for value, register in self.register.items() if registers.get(value) != register]:
            self.vacate(value)
        for value, register in registers.items():
            if value not in self.register:
                self.take(value, register)
        self.slot, self.taken_slots = slots, set(slots.values())

    def place(self, value: Register, sources: Sequence[int] = ()) -> int:
        """Gives a value a register. `sources` are those that its instruction reads."""
        lane = self.lanes.get(value)
        if lane and lane.register is None and len(lane.vector) > 1:
            self._reserve_vector(lane.vector, value.half)
        if lane and lane.register is not None and self.free >> lane.register & 1:
            register = lane.register
        else:
            end = lane.end if lane and lane.register is None else self.lifetimes.end[value]
            register = self._choose(value.half, end, sources)
            if lane and lane.register is None:
                self.reserve(lane, register)
        self.take(value, register)
        return register

    def place_vector(self, values: Sequence[Register]) -> int:
        """Gives an instruction's results consecutive registers."""
        lanes = [self.lanes.get(value) for value in values]
        if lanes[0] and lanes[0].register is None and lanes[0].vector:
            self._reserve_vector(lanes[0].vector, values[0].half)
        first = lanes[0].register if lanes[0] else None
        if first is None or not runs(self.free, len(values)) >> first & 1:
            first = self.find(len(values), values[0].half, 0)
        for register, (value, lane) in enumerate(zip(values, lanes, strict=True), first):
            self.take(value, register)
            if lane and lane.register is None:
                self.reserve(lane, register)
        return first

    def reserve(self, lane: Lane, register: int) -> None:
        lane.register, start = register, self.lifetimes.start
        if later := [start[value] for value in lane.values if start[value] >= self.now]:
            arrivals = self.arrivals[register] = self.arrivals.get(register, []) + later
            heapify(arrivals)
            self.awaited |= 1 << register

    def find(self, width: int, half: bool, excluded: int) -> int:
        """The first of some consecutive free registers. If there are none, other values make way."""
        free = self.free & self.all[half] & ~excluded
        found = self._unwanted(width, half, free) or runs(free, width)
        return lowest(found) if found else self._clear(width, half, excluded)

    def evict(self, value: Register) -> None:
        if value not in self.constant and value not in self.slot:
            if not self.writer.reserved:
                raise OutOfRegisters
            self.slot[value] = self._free_slot(self.lanes.of(value))
            self.taken_slots.add(self.slot[value])
            self.writer.copy(Slot(self.slot[value]), self.register[value], value.half)
        self.vacate(value)

    def idleness(self, value: Register) -> tuple[bool, int]:
        """Greatest for the value that is best evicted."""
        distance = self.lifetimes.next_use(value, self.now) - self.now
        cheap = value in self.constant or value in self.slot
        return cheap or bool(self.writer.reserved), distance * (1 + cheap)

    def _choose(self, half: bool, end: int, sources: Sequence[int]) -> int:
        free = self.free & self.all[half]
        # The sums on the way from a loop's input to its output stay in their lane's register.
        if gaps := free & self.awaited:
            for register in reversed(sources):
                if gaps >> register & 1 and self._next_arrival(register) >= end:
                    return register
        if found := free & ~(self.awaited | self.being_read) & self.low[half]:
            return lowest(found)
        while gaps and not free & ~self.awaited & self.low[half]:
            register = lowest(gaps)
            if self._next_arrival(register) >= end:
                return register
            gaps &= gaps - 1
        return self.find(1, half, 0)

    def _unwanted(self, width: int, half: bool, free: int) -> int:
        free &= ~self.awaited
        return runs(free & ~self.being_read & self.low[half], width) or runs(free, width)

    def _reserve_vector(self, vector: Sequence[Lane], half: bool) -> None:
        unplaced = all(lane.register is None for lane in vector)
        found = self._unwanted(len(vector), half, self.free & self.all[half]) if unplaced else 0
        for register, lane in enumerate(vector, lowest(found)):
            lane.vector = ()
            if found:
                self.reserve(lane, register)

    def _next_arrival(self, register: int) -> int:
        arrivals = self.arrivals.get(register, [])
        while arrivals and arrivals[0] < self.now:
            heappop(arrivals)
        if arrivals:
            return arrivals[0]
        self.arrivals.pop(register, None)
        self.awaited &= ~(1 << register)
        return len(self.lifetimes.steps)

    def _clear(self, width: int, half: bool, excluded: int) -> int:
        allowed = self.all[half] & ~excluded
        starts = runs(allowed, width)
        if not starts:
            raise OutOfRegisters
        while (self.free & allowed).bit_count() < width:
            taken = allowed & ~self.free
            self.evict(max((self.holder[each] for each in self.ranges[half] if taken >> each & 1), key=self.idleness))
        if found := runs(self.free & allowed, width):
            return lowest(found)
        candidates = [each for each in self.ranges[half] if starts >> each & 1]
        first = max(candidates, key=lambda each: (self.free >> each & (1 << width) - 1).bit_count())
        window = range(first, first + width)
        for value in [self.holder[each] for each in window if not self.free >> each & 1]:
            if elsewhere := self.free & allowed & ~(mask(window) | self.pinned):
                register = lowest(elsewhere & ~self.awaited or elsewhere)
                self.writer.copy(register, self.register[value], half)
                self.vacate(value)
                self.take(value, register)
            else:
                self.evict(value)
        return first

    def _free_slot(self, lane: Lane) -> int:
        """A lane keeps its slot, so that a value which a loop carries in memory is stored straight into its home."""
        if lane.slot is None or lane.slot in self.taken_slots:
            by_end = self.slots_by_end
            reusable = by_end and by_end[0][0] < self.now and by_end[0][1] not in self.taken_slots
            lane.slot = heappop(by_end)[1] if reusable else SPARE_SLOT.index + 1 + len(by_end)
            heappush(by_end, (lane.end, lane.slot))
        return lane.slot
