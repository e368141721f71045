"""Narrow SSA with its addresses chosen, to machine instructions on virtual registers."""

import math
from collections import Counter
from collections.abc import Sequence

from baregpu.compiler.ir3.addresses import shared_layout
from baregpu.compiler.ir3.machine import (
    CONSTANT_WORDS,
    Constant,
    GroupId,
    If,
    Immediate,
    Instruction,
    Loop,
    Program,
    Region,
    Register,
    Scalar,
    Source,
)
from baregpu.compiler.ir3.motion import span, walk
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ir3.select_arithmetic import ZERO, ArithmeticSelector
from baregpu.compiler.ir3.uniformity import divergent_values
from baregpu.compiler.ssa.ir import Body, Code, Function, Value
from baregpu.compiler.tile.expr import Image, Space
from baregpu.core.adreno_image import MAX_TEXTURES
from baregpu.core.dtypes import uint32
from baregpu.core.errors import CompileError
from baregpu.core.image import ArgSlot, Signature

ARGUMENT_WORDS = 2
"""Pointers and integers alike lie in order at the start of the constant file."""
ARGUMENT_BYTES = ARGUMENT_WORDS * uint32.itemsize
MAX_ARGUMENTS = CONSTANT_WORDS // ARGUMENT_WORDS


def select(function: Function) -> Program:
    kinds = function.argument_kinds
    if len(kinds) > MAX_ARGUMENTS:
        raise CompileError(f"kernel {function.name!r} has {len(kinds)} arguments, and Adreno takes {MAX_ARGUMENTS}")
    slots = tuple(ArgSlot(number * ARGUMENT_BYTES, ARGUMENT_BYTES, kind) for number, kind in enumerate(kinds))
    signature = Signature(function.name, slots, shared_layout(function)[1], math.prod(function.block), function.block)
    program = Program(signature=signature, constants=bytes(len(slots) * ARGUMENT_BYTES))
    selector = _Selector(function, program)
    program.body = selector.body(function.body)
    if (count := len(selector.images)) > MAX_TEXTURES:
        raise CompileError(f"kernel {function.name!r} reads {count} images, and Adreno takes {MAX_TEXTURES}")
    program.textures = tuple((function.parameters.index(array), texture) for array, texture in selector.images)
    return program


def _uses(body: Body) -> Counter[Value]:
    read: list[Value] = []
    for each in walk(body):
        read += each.operands
        if each.body:
            read += each.body.outputs
    return Counter(read)


class _Selector(ArithmeticSelector):
    def __init__(self, function: Function, program: Program) -> None:
        super().__init__(_uses(function.body))
        self.thread_id = program.thread_id
        self.divergent = divergent_values(function.body)
        self.vectors: dict[Value, tuple[Scalar, ...]] = {}
        self.images: dict[Image, int] = {}

    def body(self, body: Body) -> list[Instruction | Region]:
        outer, self.code = self.code, []
        for each in body.instructions:
            if isinstance(each, Word) and type(each.op) is Narrow:
                self.scalars[each] = self.arithmetic(each)
            elif each.body is None:
                self.instruction(each)
            elif each.op is Code.LOOP:
                self.loop(each, each.body)
            else:
                self.branch(each, each.body)
        inner, self.code = self.code, outer
        return inner

    def read(self, values: Sequence[Value]) -> tuple[Scalar, ...]:
        return tuple([self.scalars[value] for value in values])

    def define(self, values: Sequence[Value]) -> tuple[Register, ...]:
        registers = tuple([Register() for _ in values])
        self.scalars.update(zip(values, registers, strict=True))
        return registers

    def instruction(self, value: Value) -> None:
        match value.op:
            case Code.CONSTANT:
                self.scalars[value] = Immediate(value.arg[0])
            case Code.ELEMENTS:
                self.scalars[value] = self.vectors[value.operands[0]][value.arg[0]]
            case Code.ARGUMENT:
                self.scalars[value] = Constant(value.arg[0] * ARGUMENT_WORDS + value.arg[1])
            case Code.GROUP_ID:
                self.scalars[value] = GroupId(value.arg)
            case Code.THREAD_ID:
                self.scalars[value] = self.thread_id[value.arg]
            case Code.VECTOR:
                self.vectors[value] = self.read(value.operands)
            case Code.LOAD | Code.STORE:
                self.access(value)
            case Code.TEXEL:
                number = self.images.setdefault(value.arg, len(self.images))
                place = self.read(value.operands)
                self.code.append(Instruction("isam.f32", self.loaded(value), (place,), texture=number))
            case Code.BARRIER:
                self.code.append(Instruction("bar"))
            case _:
                raise CompileError(f"malformed narrow SSA: {value.op} has no instruction")

    def loaded(self, value: Value) -> tuple[Register, ...]:
        registers = tuple([Register(value.dtype is not uint32) for _ in range(value.width)])
        self.vectors[value], self.scalars[value] = registers, registers[0]
        return registers

    def access(self, value: Value) -> None:
        place, stores = value.arg, value.op is Code.STORE
        address = self.read(value.operands[:-1] if stores else value.operands)
        shared = place.array.space is Space.SHARED
        sources: tuple[Source, ...] = address if shared else (address[:2], *address[2:])
        form = "l" if shared else "g.a" if address[2:] else "g"
        if stores:
            data = value.operands[-1]
            sources += (self.vectors[data] if data.width > 1 else self.read([data]),)
        opcode = f"{'st' if stores else 'ld'}{form}.u{value.dtype.bits}"
        # Shared arrays may overlap, but only across a barrier.
        results = () if stores else self.loaded(value)
        self.code.append(Instruction(opcode, results, sources, (), place.offset, place.shift, memory=place.array))

    def branch(self, branch: Value, body: Body) -> None:
        condition, *skipped = branch.operands
        region = If(
            test=self.test(condition),
            body=self.body(body),
            initial=self.read(skipped),
            outputs=self.read(body.outputs),
            results=self.define(branch.results),
            uniform=condition not in self.divergent,
        )
        self.code.append(region)

    def loop(self, loop: Value, body: Body) -> None:
        count, *first = self.read(loop.operands)
        inputs, following = self.define(body.inputs), Register()
        outer, self.nearby = self.nearby, set()
        code = [*self.body(body), Instruction("add.u", (following,), (inputs[0], Immediate(1)))]
        self.nearby = outer
        uniform = loop.operands[0] not in self.divergent
        region: Region = Loop(
            test=Instruction("cmps.s.lt", (), (following, count)),
            body=code,
            initial=(ZERO, *first),
            inputs=inputs,
            outputs=(following, *self.read(body.outputs)),
            results=(Register(), *self.define(loop.results)),
            uniform=uniform,
        )
        if span(loop.operands[0])[0] <= 0:
            region = If(
                test=Instruction("cmps.s.lt", (), (ZERO, count)),
                body=[region],
                initial=tuple(first),
                outputs=region.results[1:],
                results=self.define(loop.results),
                uniform=uniform,
            )
        self.code.append(region)
