"""Register allocation in one walk over the steps, which also turns loops and branches into blocks.

When registers run out, the value that is needed last goes to private memory. The end of a body puts everything back
where it was at the start, so both ways into the next block agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.compiler.ir3.assemble.budget import MAX_HALVES, VECTOR
from baregpu.compiler.ir3.assemble.code import BRANCH, END, FIRST_HALF, JUMP, PREDICATES, Block, Operand, Operation
from baregpu.compiler.ir3.assemble.moves import Home, Location, Reserved, Slot, Writer
from baregpu.compiler.ir3.assemble.registers import SPARE_SLOT, OutOfRegisters, RegisterFile, lowest, mask
from baregpu.compiler.ir3.assemble.steps import IF, LEAVE, LOOP, START, Lifetimes, Step
from baregpu.compiler.ir3.machine import MAX_WIDTH, Immediate, Register
from baregpu.compiler.ir3.opcodes import EDGE, NEGATE, SY, TERNARY
from baregpu.core.units import align_up, ceil_div

FEWEST_FULLS = 10
"""For the sources of any store, and the two that are reserved for spilling."""
FEWEST_HALVES = 6


@dataclass(frozen=True, slots=True)
class Allocation:
    blocks: list[Block]
    vectors: int
    private_bytes: int
    thread_id_register: int | None


@dataclass(frozen=True, slots=True)
class _Entry:
    """The state at the start of an open loop or branch."""

    step: Step
    registers: dict[Register, int]
    slots: dict[Register, int]
    target: Block


def allocate(steps: list[Step], registers: int) -> Allocation:
    lifetimes = Lifetimes(steps)
    halves = _halves(*lifetimes.peaks, registers)
    full, half = range(halves // 2, registers), range(FIRST_HALF, FIRST_HALF + halves)
    try:
        return _Allocator(lifetimes, (full, half), None).run()
    except OutOfRegisters:
        return _Allocator(lifetimes, (full[2:], half[1:]), Reserved(full[0], (full[1], half.start))).run()


def _halves(full_peak: int, half_peak: int, registers: int) -> int:
    """How many half registers to set aside. If not everything fits, both sizes go short in proportion."""
    if not half_peak:
        return 0
    wanted = half_peak + MAX_WIDTH
    share = max(2 * (registers - full_peak), 2 * registers * wanted // (2 * full_peak + wanted))
    return align_up(max(FEWEST_HALVES, min(wanted, share, MAX_HALVES, 2 * (registers - FEWEST_FULLS))), 2)


class _Allocator:
    def __init__(self, lifetimes: Lifetimes, ranges: tuple[range, range], reserved: Reserved | None) -> None:
        self.lifetimes = lifetimes
        self.writer = Writer(reserved)
        self.file = RegisterFile(lifetimes, ranges, self.writer)
        self.open: list[_Entry] = []
        self.thread_id_register: int | None = None
        self.dying: list[list[Register]] = [[] for _ in lifetimes.steps]
        for value, end in lifetimes.end.items():
            self.dying[end].append(value)

    def run(self) -> Allocation:
        file, writer = self.file, self.writer
        edges = {START: self.start, IF: self.enter, LOOP: self.enter, LEAVE: self.leave}
        end = self.lifetimes.end
        for file.now, step in enumerate(self.lifetimes.steps):
            if step.opcode.category == EDGE:
                edges[step.opcode](step)
            else:
                self.instruction(step)
            for value in step.results:
                if end[value] == file.now:
                    file.forget(value)
        writer.emit(Operation(END))
        registers = max(file.ranges[0].start, (file.used & file.all[0]).bit_length(), 1)
        return Allocation(writer.blocks, ceil_div(registers, VECTOR), writer.private_bytes, self.thread_id_register)

    def start(self, step: Step) -> None:
        if step.results:
            self.thread_id_register = self.file.place_vector(step.results)
        if self.writer.reserved:
            self.writer.copy(self.writer.reserved.zero, Immediate(0), False)

    def instruction(self, step: Step) -> None:
        file, opcode = self.file, step.opcode
        register = file.register
        operation = Operation(opcode, None, [], [], step.modifiers)
        if step.access:
            self.access(step, operation)
        else:
            if not all(map(register.__contains__, step.reads)):
                self.gather([(value,) for value in step.reads])
            operation.reads = [register[value] for value in step.reads]
            operation.sources = [
                register[source] if isinstance(source, Register) else source for source in step.sources
            ]
        for value in self.dying[file.now]:
            file.forget(value)
        if len(step.results) == 1:
            operation.result = file.place(step.results[0], operation.reads)
        elif step.results:
            file.pinned = sum({1 << each for each in operation.reads})
            operation.result = file.place_vector(step.results)
        elif opcode.condition:
            operation.result = PREDICATES[step.predicate]
        file.pinned = 0
        if opcode.category > TERNARY:
            file.being_read |= sum({1 << each for each in operation.reads})
            if opcode.awaited_by == SY and operation.result is not None:
                file.being_read &= ~mask(range(operation.result, operation.result + operation.width))
        self.writer.emit(operation)

    def access(self, step: Step, operation: Operation) -> None:
        assert step.access
        vectors = step.vectors
        firsts = self.gather(vectors)
        operation.sources = list[Operand](firsts)
        operation.reads = [
            first + index for first, each in zip(firsts, vectors, strict=True) for index in range(len(each))
        ]
        operation.width = len(step.results or vectors[-1])
        operation.offset, operation.shift, operation.texture = (
            step.access.offset,
            step.access.shift,
            step.access.texture,
        )

    def gather(self, vectors: Sequence[Sequence[Register]]) -> list[int]:
        """Brings each vector into consecutive registers, and returns the first of each."""
        file = self.file
        firsts = [0] * len(vectors)
        copies = []
        # The widest go first, while the fewest registers are pinned.
        for index in sorted(range(len(vectors)), key=lambda index: -len(vectors[index])):
            vector = vectors[index]
            first = file.register.get(vector[0], -MAX_WIDTH)
            if any(file.register.get(value) != register for register, value in enumerate(vector, first)):
                first = file.find(len(vector), vector[0].half, file.pinned)
                for register, value in enumerate(vector, first):
                    self.writer.copy(register, file.location(value), value.half)
                    if value in file.register:
                        copies.append(Register(value.half))
                    file.take(copies[-1] if value in file.register else value, register)
            file.pinned |= mask(range(first, first + len(vector)))
            firsts[index] = first
        for copy in copies:
            file.vacate(copy)
        return firsts

    def enter(self, step: Step) -> None:
        file, writer = self.file, self.writer
        self.hand_over(step)
        for half in (False, True):
            self.make_room(step, half)
        for value in step.results:
            lane = file.lanes[value]
            if value in file.register:
                if lane.register != file.register[value]:
                    file.reserve(lane, file.register[value])
                if value in file.slot:  # which would be out of date on the second trip
                    file.taken_slots.remove(file.slot.pop(value))
        target = Block(joins=step.opcode is IF and not step.uniform)
        self.open.append(_Entry(step, dict(file.register), dict(file.slot), target))
        if step.opcode is IF:
            self.branch(target, step.predicate, NEGATE)
        writer.begin(Block() if step.opcode is IF else target)

    def hand_over(self, step: Step) -> None:
        """Makes the inputs from the initial values. One that dies here leaves its place to its input."""
        file, heirs = self.file, dict[Register, Register]()
        for initial, value in zip(step.reads, step.results, strict=True):
            placed = initial in file.register and initial not in file.constant
            if self.lifetimes.end[initial] == file.now and (placed or initial in file.slot) and initial not in heirs:
                heirs[initial] = value
        for initial, value in zip(step.reads, step.results, strict=True):
            if heirs.get(initial) is value:
                continue
            source = file.location(initial)
            if self.lifetimes.end[initial] == file.now and initial in file.constant and isinstance(source, int):
                file.vacate(initial)
                file.take(value, source)
            else:
                self.writer.copy(file.place(value), source, value.half)
        for initial, value in heirs.items():
            if initial in file.slot:
                file.slot[value] = file.slot.pop(initial)
            if (register := file.register.get(initial)) is not None:
                file.vacate(initial)
                file.take(value, register)
        for value in self.dying[file.now]:
            if self.lifetimes.start[value] < file.now:
                file.forget(value)

    def make_room(self, step: Step, half: bool) -> None:
        """Evicts before a body what would have to go within it, and loads before a loop what can stay through it."""
        file, lifetimes = self.file, self.lifetimes
        if lifetimes.peaks[half] <= len(file.ranges[half]):
            return
        leave, pressure = lifetimes.partner[file.now], lifetimes.pressure[half]
        room = len(file.ranges[half]) - (max(pressure[file.now : leave]) - pressure[file.now])
        values = [value for value in file.register if value.half == half]
        if step.opcode is LOOP:
            inside = [value for each in lifetimes.steps[file.now + 1 : leave] for value in each.reads]
            values += [
                value
                for value in dict.fromkeys(inside)
                if value.half == half and value not in file.register and lifetimes.start[value] <= file.now
            ]
        values.sort(key=file.idleness)
        for value in values[max(room, 0) :]:
            if value in file.register:
                file.evict(value)
        for value in values[: max(room, 0)]:
            if value not in file.register:
                source = file.location(value)
                self.writer.copy(file.place(value), source, half)

    def leave(self, step: Step) -> None:
        file, entry, end = self.file, self.open.pop(), self.lifetimes.end
        inputs, is_loop = entry.step.results, entry.step.opcode is LOOP
        homes: list[Home] = [
            entry.registers.pop(value) if value in entry.registers else Slot(entry.slots.pop(value)) for value in inputs
        ]
        needed = {value: register for value, register in entry.registers.items() if end[value] + is_loop > file.now}
        copies: dict[Home, tuple[Location, bool]] = {
            home: (file.location(output), output.half) for home, output in zip(homes, step.reads, strict=True)
        }
        for value, register in needed.items():
            if file.register.get(value) != register:
                copies[register] = (file.location(value), value.half)
        self.writer.copy_at_once(copies, lambda half: self.spare(half, [*copies]))
        registers = {value: register for value, register in needed.items() if end[value] > file.now}
        slots = {value: slot for value, slot in entry.slots.items() if end[value] > file.now}
        for value, home in zip(step.results, homes, strict=True):
            if isinstance(home, Slot):
                slots[value] = home.index
            else:
                registers[value] = home
        file.restore(registers, slots)
        if is_loop:
            self.repeat(entry)
        else:
            self.writer.begin(entry.target)

    def repeat(self, entry: _Entry) -> None:
        after = Block(joins=not entry.step.uniform)
        if entry.step.uniform:
            self.branch(entry.target, entry.step.predicate, 0)
        else:  # Mesa lets threads part only at a forward branch
            self.branch(after, entry.step.predicate, NEGATE)
            self.writer.begin(Block([Operation(JUMP)], entry.target))
        self.writer.begin(after)

    def branch(self, target: Block, predicate: int, modifier: int) -> None:
        register = PREDICATES[predicate]
        self.writer.emit(Operation(BRANCH, None, [register], [register], (modifier,)))
        self.writer.blocks[-1].target = target

    def spare(self, half: bool, homes: list[Home]) -> Home:
        file = self.file
        if free := file.free & file.all[half] & ~sum(1 << home for home in homes if isinstance(home, int)):
            file.used |= free & -free
            return lowest(free)
        if not self.writer.reserved:
            raise OutOfRegisters
        return SPARE_SLOT
