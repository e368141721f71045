"""Lists a program's live instructions as steps, and gives each the operands that it can encode.

The rules are those of ir3_valid_flags in Mesa's ir3.c.
"""

import struct
from dataclasses import dataclass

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
Body = list[Instruction | Region]


@dataclass(frozen=True, slots=True)
class Flat:
    steps: list[Step]
    constants: bytes
    branch_stack: int
    reads_group_id: bool


def flatten(program: Program) -> Flat:
    read: set[Source] = set()
    body = _without_dead(program.body, read)
    flattener = _Flattener(align_up(len(program.constants), 4) // 4)
    flattener.emit(Step(START, () if read.isdisjoint(program.thread_id) else program.thread_id, [], []))
    flattener.body(body)
    constants = program.constants.ljust(4 * flattener.first_free_word, b"\0")
    constants += struct.pack(f"<{len(flattener.pool)}I", *flattener.pool)
    constants = constants.ljust(align_up(len(constants), VECTOR_BYTES), b"\0")
    reads_group_id = any(GroupId(axis) in read for axis in range(3))
    return Flat(flattener.top, constants, flattener.deepest, reads_group_id)


def _without_dead(body: Body, read: set[Source]) -> Body:
    """Adds what the rest reads to `read`."""
    kept: Body = []
    for each in reversed(body):
        if isinstance(each, Region):
            kept += _live_region(each, read)
        elif not each.results or not read.isdisjoint(each.results):
            kept.append(each)
            if OPCODES[each.opcode].accesses:
                read.update(value for source in each.sources for value in scalars(source))
            else:
                read.update(each.sources)
    return kept[::-1]


def _live_region(region: Region, read: set[Source]) -> Body:
    if isinstance(region, Loop):
        read.update(region.outputs, region.initial, region.test.sources)
        body, uniform = _without_dead(region.body, read), region.uniform
        carried = {name: getattr(region, name) for name in ("initial", "inputs", "outputs", "results")}
        return [Loop(test=region.test, body=body, uniform=uniform, **carried)]
    live = [index for index, result in enumerate(region.results) if result in read]
    carried = {
        name: tuple(getattr(region, name)[index] for index in live) for name in ("initial", "outputs", "results")
    }
    read.update(carried["outputs"], carried["initial"])
    body = _without_dead(region.body, read)
    if not body and not live:
        return []
    read.update(region.test.sources)
    return [type(region)(test=region.test, body=body, uniform=region.uniform, **carried)]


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
        self.depth = self.deepest = 0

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
            opcode, inputs = LOOP, region.inputs
        else:
            self.instruction(region.test)
            opcode, inputs = IF, tuple(Register(value.half) for value in initial)
        outer, self.steps = self.steps, [Step(opcode, inputs, [*initial], initial, uniform=region.uniform)]
        # Inside a branch its inputs stand for the initial values, which can then hand their registers over.
        shadowed = {
            value: each
            for value, each in zip(region.initial, inputs, strict=True)
            if opcode is IF and isinstance(value, Register)
        }
        hidden = {value: self.renamed.get(value, value) for value in shadowed}
        self.renamed.update(shadowed.items())
        gathered = len(self.gathered)
        self.depth += not region.uniform
        self.deepest = max(self.deepest, self.depth)
        self.body(region.body)
        outputs = [self.own_register(self.renamed.get(value, value)) for value in region.outputs]
        if opcode is LOOP:
            self.instruction(region.test)
        self.depth -= not region.uniform
        while len(self.gathered) > gathered:
            self.gathered.popitem()
        self.renamed.update(hidden.items())
        outer += self.steps
        outer.append(Step(LEAVE, region.results, [*outputs], outputs))
        self.steps = outer

    def instruction(self, each: Instruction) -> None:
        opcode, renamed = OPCODES[each.opcode], self.renamed
        if opcode.accesses:
            return self.access(each, opcode)
        if opcode.category == BARRIER:
            self.steps += [Step(OPCODES["fence"], (), [], []), Step(opcode, (), [], [])]
            return None
        sources = [renamed.get(source, source) for source in each.sources]
        if opcode.name == "mov" and not isinstance(sources[0], tuple):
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
            if not isinstance(source, Register | tuple):
                sources[index] = self.encodable(source, opcode, index, sources[0]) or self.constant((source,))[0]

    def encodable(self, source: Scalar, opcode: Opcode, index: int, first: Source) -> Scalar | None:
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
        self.emit(Step(opcode, each.results, [*vectors], [value for part in vectors for value in part], access=each))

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
                vector.append(self.own_register(value) if unbound else self.move(value, self.steps))
            self.gathered[values] = tuple(vector)
            self.vector_of.update(dict.fromkeys(vector, self.gathered[values]))
        return self.gathered[values]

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
