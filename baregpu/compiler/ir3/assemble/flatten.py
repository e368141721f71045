"""Lists a program's live instructions as steps, and gives each the operands that it can encode.

The rules are those of ir3_valid_flags in Mesa's ir3.c.
"""

import itertools
import struct
from dataclasses import dataclass, field

from baregpu.compiler.ir3.assemble.code import PREDICATES
from baregpu.compiler.ir3.assemble.dead import Body, without_dead
from baregpu.compiler.ir3.assemble.immediates import fits
from baregpu.compiler.ir3.assemble.steps import IF, LEAVE, LOOP, MOVES, START, Step
from baregpu.compiler.ir3.machine import (
    CONSTANT_WORDS,
    Constant,
    GroupId,
    Immediate,
    Instruction,
    Loop,
    Program,
    Region,
    Register,
    Scalar,
    Source,
    scalars,
)
from baregpu.compiler.ir3.opcodes import BARRIER, BINARY, MOVE, OPCODES, SPECIAL, Opcode
from baregpu.core.units import align_up

VECTOR_BYTES = 16
MOST_HOISTED = 8


@dataclass(frozen=True, slots=True)
class Flat:
    steps: list[Step]
    constants: bytes
    branch_stack: int
    reads_group_id: bool


def flatten(program: Program) -> Flat:
    read: set[Source] = set()
    body = without_dead(program.body, read)
    flattener = _Flattener(align_up(len(program.constants), 4) // 4)
    flattener.emit(Step(START, () if read.isdisjoint(program.thread_id) else program.thread_id, [], []))
    flattener.body(body)
    constants = program.constants.ljust(4 * flattener.first_free_word, b"\0")
    constants += struct.pack(f"<{len(flattener.pool)}I", *flattener.pool)
    constants = constants.ljust(align_up(len(constants), VECTOR_BYTES), b"\0")
    reads_group_id = any(GroupId(axis) in read for axis in range(3))
    return Flat(flattener.top, constants, flattener.deepest, reads_group_id)


def _as_one_if_guard(steps: list[Step]) -> list[Step]:
    entry, *body, leave = steps
    kinds = {
        (step.opcode.awaited_by, step.access.memory) if step.access and not step.guarded else None for step in body
    }
    if entry.opcode is LOOP or len(kinds) != 1 or None in kinds:
        return steps
    inner = {value for step in steps for value in step.results}
    reads = [value for step in steps for value in step.reads if value not in inner]
    return [
        Step(body[0].opcode, leave.results, [], reads, access=body[0].access, predicate=entry.predicate, guarded=steps)
    ]


@dataclass(slots=True)
class _Open:
    """A loop or a branch that is being listed."""

    before: list[Step]
    written: set[Register] = field(default_factory=set)
    scanned: int = 0
    """How many of its steps `written` covers."""
    hoisted: int = 0


class _Flattener:
    def __init__(self, first_free_word: int) -> None:
        self.top: list[Step] = []
        """The steps so far, without those of the open loops and branches. Constants go here, to be moved only once."""
        self.steps = self.top
        self.first_free_word = first_free_word
        self.pool: dict[int, Constant] = {}
        self.renamed: dict[Source, Scalar] = {}
        self.loaded: dict[Source, tuple[Register, ...]] = {}
        """The registers that hold constant scalars and vectors."""
        self.gathered: dict[Source, tuple[Register, ...]] = {}
        """Likewise for the other vectors in scope."""
        self.vector_of: dict[Scalar, tuple[Register, ...]] = {}
        """A register can have only one set of neighbours."""
        self.open: list[_Open] = []
        self.depth = self.deepest = 0
        """Of divergent loops and branches."""
        self.predicates = itertools.cycle(range(len(PREDICATES)))

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        if len(step.results) > 1:
            self.vector_of.update(dict.fromkeys(step.results, step.results))

    def body(self, body: Body) -> None:
        for each in body:
            if isinstance(each, Instruction):
                self.instruction(each)
            else:
                self.region(each)

    def region(self, region: Region) -> None:
        initial = [self.own_register(self.renamed.get(value, value)) for value in region.initial]
        if isinstance(region, Loop):
            entry = Step(LOOP, region.inputs, [], initial, uniform=region.uniform)
            shadows = {}
        else:
            inputs = tuple(Register(value.half) for value in initial)
            entry = Step(IF, inputs, [], initial, uniform=region.uniform, predicate=self.test(region))
            # Inside a branch its inputs stand for the initial values, which can then hand their registers over.
            shadows = {old: new for old, new in zip(region.initial, inputs, strict=True) if isinstance(old, Register)}
        hidden = {value: self.renamed.get(value, value) for value in shadows}
        self.renamed.update(shadows.items())
        gathered, outer = len(self.gathered), self.steps
        self.steps = [entry]
        self.open.append(_Open(outer))
        self.depth += not region.uniform
        self.deepest = max(self.deepest, self.depth)
        self.body(region.body)
        outputs = [self.own_register(self.renamed.get(value, value)) for value in region.outputs]
        if isinstance(region, Loop):
            entry.predicate = self.test(region)
        self.depth -= not region.uniform
        self.open.pop()
        while len(self.gathered) > gathered:
            self.gathered.popitem()
        self.renamed.update(hidden.items())
        outer += _as_one_if_guard([*self.steps, Step(LEAVE, region.results, [], outputs)])
        self.steps = outer

    def test(self, region: Region) -> int:
        """The predicates take turns, so that several comparisons can be under way."""
        self.instruction(region.test)
        self.steps[-1].predicate = predicate = next(self.predicates)
        return predicate

    def instruction(self, each: Instruction) -> None:
        opcode, renamed = OPCODES[each.opcode], self.renamed
        if opcode.accesses:
            return self.access(each, opcode)
        if opcode.category == BARRIER:
            self.steps += [Step(OPCODES["fence"], (), [], []), Step(opcode, (), [], [])]
            return None
        sources = [renamed.get(source, source) for source in each.sources if not isinstance(source, tuple)]
        if opcode.name == "mov":
            renamed[each.results[0]] = sources[0]
            return None
        reads = [source for source in sources if isinstance(source, Register)]
        step = Step(opcode, each.results, sources, reads, each.modifiers)
        if len(reads) < len(sources):
            self.fit_sources(step)
            step.reads = [source for source in sources if isinstance(source, Register)]
        return self.steps.append(step)

    def fit_sources(self, step: Step) -> None:
        sources, opcode = step.sources, step.opcode
        # The second of three sources must be a register.
        if opcode.arity == 3 and opcode.commutes and not isinstance(sources[1], Register):
            sources[0], sources[1] = sources[1], sources[0]
            step.modifiers = step.modifiers and (step.modifiers[1], step.modifiers[0], step.modifiers[2])
        for index, source in enumerate(sources):
            if not isinstance(source, Register):
                sources[index] = self.encodable(source, opcode, index, sources[0]) or self.constant((source,))[0]

    def encodable(self, source: Scalar, opcode: Opcode, index: int, first: Scalar) -> Scalar | None:
        if opcode.category == SPECIAL or (opcode.arity == 3 and index == 1):
            return None
        other = first if opcode.category == BINARY and index else None
        if isinstance(source, Immediate) and fits(source, opcode) and not isinstance(other, Immediate):
            return source
        if opcode.short_immediates or isinstance(other, Constant | GroupId):
            return None
        if not isinstance(source, Immediate):
            return source
        # How a half constant is read depends on a mode of the SP, so there are none.
        if source.half or opcode.category == MOVE:
            return None
        word = self.first_free_word + len(self.pool)
        if source.bits not in self.pool and word < CONSTANT_WORDS:
            self.pool[source.bits] = Constant(word)
        return self.pool.get(source.bits)

    def access(self, each: Instruction, opcode: Opcode) -> None:
        renamed = self.renamed
        vectors = [self.vector(tuple([renamed.get(value, value) for value in scalars(part)])) for part in each.sources]
        reads = [value for vector in vectors for value in vector]
        self.emit(Step(opcode, each.results, [], reads, access=each, vectors=vectors))

    def vector(self, values: tuple[Scalar, ...]) -> tuple[Register, ...]:
        """Registers with these values that nothing keeps from being consecutive."""
        registers = tuple([value for value in values if isinstance(value, Register)])
        if not registers:
            return self.constant(values)
        if len(values) == 1:
            return registers
        if whole := self.vector_of.get(values[0]):
            first = whole.index(registers[0])
            if whole[first : first + len(values)] == values:
                return registers
        if values not in self.gathered:
            vector: list[Register] = []
            for value in values:
                unbound = isinstance(value, Register) and value not in self.vector_of and value not in vector
                vector.append(self.own_register(value) if unbound else self.move(value, self.place_for_copy(value)))
            self.gathered[values] = tuple(vector)
            self.vector_of.update(dict.fromkeys(vector, self.gathered[values]))
        return self.gathered[values]

    def place_for_copy(self, value: Scalar) -> list[Step]:
        """A few of the copies that would be the same on each trip of a loop are made before it."""
        if self.steps[0].opcode is not LOOP or self.open[-1].hoisted == MOST_HOISTED:
            return self.steps
        loop = self.open[-1]
        loop.written.update(result for step in self.steps[loop.scanned :] for result in step.results)
        loop.scanned = len(self.steps)
        if value in loop.written:
            return self.steps
        loop.hoisted += 1
        return loop.before

    def constant(self, values: tuple[Scalar, ...]) -> tuple[Register, ...]:
        if values not in self.loaded:
            self.loaded[values] = tuple(self.move(value, self.top) for value in values)
        return self.loaded[values]

    def own_register(self, value: Scalar) -> Register:
        return value if isinstance(value, Register) else self.move(value, self.steps)

    def move(self, value: Scalar, steps: list[Step]) -> Register:
        result = Register(value.half)
        steps.append(Step(MOVES[value.half], (result,), [value], [value] if isinstance(value, Register) else []))
        return result
