"""SSA to narrow SSA. Each value becomes a list of its elements, and each element one or two words."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from baregpu.compiler.ir3.narrow import double, integers, memory, single
from baregpu.compiler.ir3.narrow.casts import cast
from baregpu.compiler.ir3.narrow.integers import word_count, wrapped
from baregpu.compiler.ir3.narrow.single import Single
from baregpu.compiler.ir3.narrow.spans import ONES, SIGN, WORD_BITS
from baregpu.compiler.ir3.narrow.unused import remove_unused
from baregpu.compiler.ir3.narrow.wide import Wide, choose
from baregpu.compiler.ir3.narrow.words import Word, Writer
from baregpu.compiler.ops import COMPARISONS, Op
from baregpu.compiler.ssa.ir import Body, Code, Function, Value
from baregpu.core.dtypes import DType, bool_, float32, float64, uint32
from baregpu.core.errors import CompileError

LAP = 1 << 30


def narrow(function: Function) -> Function:
    lowering = _Lowering(function)
    lowering.instructions(function.body)
    remove_unused(lowering.writer.body)
    return replace(function, body=lowering.writer.body)


class _Lowering:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.writer = Writer()
        self.values: dict[Value, Sequence[Wide]] = {}

    def instructions(self, body: Body) -> list[Word]:
        """Returns the words of its outputs."""
        for each in body.instructions:
            if each.body:
                self.region(each, each.body)
            else:
                self.values[each] = self.instruction(each, [self.values[operand] for operand in each.operands])
        return self.words(body.outputs)

    def words(self, values: Iterable[Value]) -> list[Word]:
        return [word for value in values for element in self.values[value] for word in element.words]

    def bind(self, values: Iterable[Value], words: Sequence[Word]) -> None:
        start = 0
        for value in values:
            end = start + value.width * word_count(value.dtype)
            self.values[value], start = memory.grouped(words[start:end], value.dtype), end

    def region(self, region: Value, body: Body) -> None:
        (head,), first = self.values[region.operands[0]], self.words(region.operands[1:])

        def step(counter: Wide, words: Sequence[Word]) -> list[Word]:
            self.values[body.inputs[0]] = [counter]
            self.bind(body.inputs[1:], words)
            return self.instructions(body)

        if region.op is Code.IF:
            self.bind(region.results, self.writer.branch(head.low, first, lambda: self.instructions(body)))
        else:
            self.bind(region.results, _loop(head, first, step))

    def instruction(self, value: Value, operands: list[Sequence[Wide]]) -> Sequence[Wide]:
        writer, dtype = self.writer, value.dtype
        match value.op:
            case Code.CONSTANT:
                return [self.constant(bits, dtype) for bits in value.arg]
            case Code.ARGUMENT:
                return [self.argument(value.arg)]
            case Code.GROUP_ID | Code.THREAD_ID:
                sizes = self.function.grid if value.op is Code.GROUP_ID else self.function.block
                return [Wide([writer.emit(value.op, uint32, (), value.arg, (0, sizes[value.arg] - 1))])]
            case Code.VECTOR:
                return [element for operand in operands for element in operand]
            case Code.ELEMENTS:
                return [operands[0][at] for at in value.arg]
            case Code.GREATEST:
                return [
                    functools.reduce(lambda a, b: a | b if dtype is bool_ else choose(a.less(b), b, a), operands[0])
                ]
            case Code.LOAD | Code.STORE:
                return self.access(value, operands[0][0], *operands[1:])
            case Code.TEXEL:
                place = tuple(operand[0].low for operand in operands)
                texel = writer.append(Value(Code.TEXEL, uint32, value.width, place, value.arg))
                return memory.grouped(memory.elements(writer, texel), dtype)
            case Code.BARRIER:
                writer.append(Value(Code.BARRIER, bool_, 1))
                return []
            case Code.SHUFFLE | Code.NATIVE | Code.ADDRESS | Code.QUICK:
                raise CompileError(f"kernel {self.function.name!r} needs {value.op}, which Adreno's back end lacks")
        given = value.operands[-1].dtype
        return [_operation(value.op, dtype, given, *elements) for elements in zip(*operands, strict=True)]

    def constant(self, bits: int, dtype: DType) -> Wide:
        if dtype is bool_:
            return Wide([self.writer.constant(bits & 1, bool_)])
        return wrapped(Wide(self.writer.constant(bits >> n * WORD_BITS) for n in range(word_count(dtype))), dtype)

    def argument(self, number: int) -> Wide:
        greatest = self.function.limits[number]
        low = self.writer.emit(Code.ARGUMENT, uint32, (), (number, 0), (0, min(greatest, ONES)))
        if greatest <= ONES:
            return Wide([low]).resized(2)
        return Wide([low, self.writer.emit(Code.ARGUMENT, uint32, (), (number, 1), (0, greatest >> WORD_BITS))])

    def access(self, value: Value, offset: Wide, *rest: Sequence[Wide]) -> list[Wide]:
        dtype, stored = value.dtype, rest[0] if value.op is Code.STORE else None
        masks = rest[value.op is Code.STORE :]

        def move(start: int, width: int) -> list[Word]:
            access = memory.advanced(value.arg, start * dtype.itemsize)
            if stored is None:
                return [word for each in memory.load(offset, access, dtype, width) for word in each.words]
            memory.store(offset, access, dtype, stored[start : start + width])
            return []

        if not masks:
            return memory.grouped(move(0, value.width), dtype)
        zero = self.constant(0, dtype).words if stored is None else ()
        pieces = [
            self.writer.branch(mask.low, zero, functools.partial(move, at, 1)) for at, mask in enumerate(masks[0])
        ]
        return [Wide(words) for words in pieces]


def _loop(count: Wide, first: Sequence[Word], step: Callable[[Wide, Sequence[Word]], list[Word]]) -> list[Word]:
    """A count beyond one word takes a loop of laps. They stop at 2^31 - 1, which would take centuries."""
    writer, size = count.low.writer, len(count.words)
    if count.fits(WORD_BITS, signed=True):
        return writer.loop(count.low, first, lambda counter, *words: step(Wide([counter]).resized(size), words))

    def at_most(x: Wide, limit: int) -> Word:
        return x.less(limit).choose(x.low, limit)

    def lap(number: Word, *before: Word) -> list[Word]:
        start = Wide([number]).resized(size) * LAP
        steps = at_most(count - start, LAP)
        return writer.loop(steps, before, lambda counter, *words: step(start + Wide([counter]).resized(size), words))

    laps = at_most(count + (LAP - 1) >> LAP.bit_length() - 1, SIGN - 1)
    return writer.loop(count.top.is_negative().choose(0, laps), first, lap)


def _operation(op: Op | Code, result: DType, dtype: DType, *operands: Wide) -> Wide:
    """On one element. `dtype` is that of the last operand."""
    if op is Op.WHERE:
        return choose(operands[0].low, *operands[1:])
    if op is Op.BITCAST:
        return wrapped(operands[0], result)
    if op is Op.CAST:
        return cast(operands[0], dtype, result)
    if op in COMPARISONS:
        return Wide([_compare(Op(op), dtype, *operands)])
    if dtype is float32:
        return Wide([single.compute(Op(op), *(Single(each.low) for each in operands)).bits])
    return double.compute(Op(op), *operands) if dtype is float64 else integers.compute(op, dtype, *operands)


def _compare(op: Op, dtype: DType, a: Wide, b: Wide) -> Word:
    if dtype is bool_:
        x, y = a.low, b.low
        return {Op.LESS: ~x & y, Op.LESS_EQUAL: ~x | y, Op.EQUAL: ~(x ^ y), Op.NOT_EQUAL: x ^ y}[op]
    if dtype is float32:
        return single.compare(op, Single(a.low), Single(b.low))
    return double.compare(op, a, b) if dtype is float64 else integers.compare(op, dtype, a, b)
