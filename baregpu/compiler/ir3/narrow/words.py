"""Writes narrow SSA. Words have Python's operators, which fold constants and reuse equal values as they go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from baregpu.compiler.ir3.narrow import spans
from baregpu.compiler.ir3.narrow.codes import COMMUTATIVE, COMPARISONS, Narrow
from baregpu.compiler.ir3.narrow.spans import ANY, ONES, WORD_BITS, Span
from baregpu.compiler.ssa.ir import Body, Code, Value
from baregpu.core.dtypes import DType, bool_, uint16, uint32

_NEUTRAL = dict.fromkeys(
    [Narrow.ADD, Narrow.SUBTRACT, Narrow.OR, Narrow.XOR, Narrow.SHIFT_LEFT, Narrow.SHIFT_RIGHT_U, Narrow.SHIFT_RIGHT_S],
    0,
)
_HALVES = (Narrow.NARROW, Narrow.FLOAT_TO_HALF)


class Word(Value):
    """A word, a half or a bool. Comparisons and `>>` are unsigned."""

    __slots__ = ("known", "span", "writer")
    op: Any
    """A `Narrow` or a `Code`."""

    def __init__(
        self, writer: Writer, op: Any, dtype: DType, operands: tuple[Value, ...], arg: Any, span: Span = ANY
    ) -> None:
        super().__init__(op, dtype, 1, operands, arg)
        self.writer = writer
        self.span = (0, 1) if dtype is bool_ and span == ANY else span
        self.known: int | None = arg[0] if op is Code.CONSTANT else None

    def like(self, other: Word | int) -> Word:
        return other if isinstance(other, Word) else self.writer.constant(other, self.dtype)

    def apply(self, code: Narrow, *others: Word | int) -> Word:
        return self.writer.apply(code, self, *map(self.like, others))

    def operand(self, number: int) -> Word:
        operand = self.operands[number]
        assert isinstance(operand, Word)
        return operand

    def made_by(self, code: Narrow, constant: int) -> bool:
        return self.op is code and self.operand(1).known == constant

    @property
    def greatest(self) -> int:
        return spans.read(self.span, False)[1]

    def fits(self, size: int, signed: bool = False) -> bool:
        return spans.fits(self.span, signed, size)

    def __add__(self, other: Word | int) -> Word:
        return self.apply(Narrow.ADD, other)

    def __sub__(self, other: Word | int) -> Word:
        return self.apply(Narrow.SUBTRACT, other)

    def __rsub__(self, other: int) -> Word:
        return self.like(other) - self

    def __and__(self, other: Word | int) -> Word:
        return self.apply(Narrow.AND, other)

    def __or__(self, other: Word | int) -> Word:
        return self.apply(Narrow.OR, other)

    def __xor__(self, other: Word | int) -> Word:
        return self.apply(Narrow.XOR, other)

    def __invert__(self) -> Word:
        return self ^ (1 if self.dtype is bool_ else ONES)

    def __lshift__(self, count: Word | int) -> Word:
        return self.apply(Narrow.SHIFT_LEFT, count)

    def __rshift__(self, count: Word | int) -> Word:
        return self.apply(Narrow.SHIFT_RIGHT_U, count)

    def __lt__(self, other: Word | int) -> Word:
        return self.apply(Narrow.LESS_U, other)

    def __gt__(self, other: Word | int) -> Word:
        return self.like(other) < self

    def __ge__(self, other: Word | int) -> Word:
        return self.like(other).apply(Narrow.LESS_EQUAL_U, self)

    def equals(self, other: Word | int) -> Word:
        return self.apply(Narrow.EQUAL, other)

    def differs(self, other: Word | int) -> Word:
        return self.apply(Narrow.NOT_EQUAL, other)

    def is_negative(self) -> Word:
        return self.apply(Narrow.LESS_S, 0)

    def signs(self) -> Word:
        """The highest bit, in every bit."""
        return self.apply(Narrow.SHIFT_RIGHT_S, WORD_BITS - 1)

    def extended(self, size: int, signed: bool) -> Word:
        """From its `size` low bits."""
        if self.fits(size, signed):
            return self
        spare = WORD_BITS - size
        return (self << spare).apply(Narrow.SHIFT_RIGHT_S, spare) if signed else self & (1 << size) - 1

    def as_word(self) -> Word:
        """Of a bool."""
        return self.apply(Narrow.FROM_BOOL)

    def choose(self, chosen: Word | int, otherwise: Word | int) -> Word:
        a, b = (each if isinstance(each, Word) else self.writer.constant(each) for each in (chosen, otherwise))
        if self.known is not None or a is b:
            return a if self.known else b
        if self.made_by(Narrow.XOR, 1):
            return self.operand(0).choose(b, a)
        return self & a | ~self & b if a.dtype is bool_ else self.apply(Narrow.SELECT, a, b)

    def __mul__(self, other: Word | int) -> Word:
        """The low word of the product."""
        a, b = (self.like(other), self) if self.known is not None else (self, self.like(other))
        if b.known in (0, 1):
            return a if b.known else b
        if a.fits(24, signed=True) and b.fits(24, signed=True):  # before shifts, since an add can join it
            return a.apply(Narrow.MULTIPLY_S24, b)
        if b.known is not None and a.known is not None:
            return a.like(a.known * b.known)
        if b.known is not None and b.known.bit_count() == 1:
            return a << b.known.bit_length() - 1
        if a.fits(24) and b.fits(24):
            return a.apply(Narrow.MULTIPLY_U24, b)
        crossed = [(x, y) for x, y in ((a, b), (b, a)) if not y.fits(16)]
        total = a.apply(Narrow.MULTIPLY_U16, b)
        for number, (x, y) in enumerate(crossed, 1):
            span = spans.product(a.span, b.span) if number == len(crossed) else ANY
            total = self.writer.emit(Narrow.CROSS_ADD, uint32, (x, y, total), span=span)
        return total

    def high_product(self, other: Word) -> Word:
        """The high word of the unsigned product, from those of halves."""
        if self.greatest * other.greatest <= ONES:
            return self.like(0)

        def times(a: Word, b: Word) -> Word:
            return a.apply(Narrow.MULTIPLY_U16, b)

        first = times(self >> 16, other) + (times(self, other) >> 16)
        second = times(self, other >> 16) + (first & 0xFFFF)
        return times(self >> 16, other >> 16) + (first >> 16) + (second >> 16)


class Writer:
    def __init__(self) -> None:
        self.body = Body()
        self._known: dict[Any, Word] = {}
        """The values in scope, oldest first."""

    def append(self, value: Value) -> Value:
        self.body.instructions.append(value)
        return value

    def emit(self, op: Any, dtype: DType, operands: tuple[Value, ...] = (), arg: Any = None, span: Span = ANY) -> Word:
        """A pure instruction, unless an equal one is in scope."""
        key = (op, dtype, operands, arg)
        if (word := self._known.get(key)) is None:
            word = self._known[key] = Word(self, op, dtype, operands, arg, span)
            self.body.instructions.append(word)
        return word

    def constant(self, number: int, dtype: DType = uint32) -> Word:
        number &= ONES
        return self.emit(Code.CONSTANT, dtype, (), (number,), (number, number))

    def apply(self, code: Narrow, *operands: Word) -> Word:
        if code in COMMUTATIVE and operands[0].known is not None:
            operands = operands[::-1]
        logical = operands[-1].dtype is bool_ and code is not Narrow.FROM_BOOL
        dtype = bool_ if logical or code in COMPARISONS else uint16 if code in _HALVES else uint32
        if (word := self._known.get((code, dtype, operands, None))) is not None:
            return word
        if code.endswith("_f"):
            return self.emit(code, dtype, operands)
        span = spans.span_of(code, [operand.span for operand in operands])
        if span[0] == span[1]:
            return self.constant(span[0], dtype)
        word = _simplified(code, operands[0], operands[-1])
        return word or self.emit(code, dtype, operands, span=span if span[1] - span[0] < ONES else ANY)

    def branch(self, condition: Word, otherwise: Sequence[Word], fill: Callable[[], Sequence[Word]]) -> list[Word]:
        if condition.known is not None:
            return list(fill() if condition.known else otherwise)
        outputs = self._scope(body := Body(), fill)
        results = [self._carried(a, spans.union(a.span, b.span)) for a, b in zip(otherwise, outputs, strict=True)]
        self.append(Value(Code.IF, bool_, 1, (condition, *otherwise), None, body, tuple(results)))
        return results

    def loop(self, count: Word, first: Sequence[Word], step: Callable[..., Sequence[Word]]) -> list[Word]:
        """`step` gets the counter, and then the values."""
        most = spans.read(count.span, signed=True)[1]
        if most <= 0:
            return list(first)
        inputs = (self._carried(count, (0, most - 1)), *map(self._carried, first))
        self._scope(body := Body(inputs), lambda: step(*inputs))
        results = [self._carried(each) for each in first]
        self.append(Value(Code.LOOP, bool_, 1, (count, *first), None, body, tuple(results)))
        return results

    def _carried(self, like: Word, span: Span = ANY) -> Word:
        return Word(self, Code.CARRIED, like.dtype, (), None, span)

    def _scope(self, body: Body, fill: Callable[[], Sequence[Word]]) -> Sequence[Word]:
        outer, known, self.body = self.body, len(self._known), body
        body.outputs = outputs = tuple(fill())
        self.body = outer
        while len(self._known) > known:
            self._known.popitem()
        return outputs


def _simplified(code: Narrow, a: Word, b: Word) -> Word | None:
    if code is Narrow.NARROW:
        return a.operand(0) if a.op is Narrow.WIDEN else None
    if a is b and code in (Narrow.AND, Narrow.OR):
        return a
    if b.known is None:
        return None
    if _NEUTRAL.get(code) == b.known:
        return a
    if code is Narrow.AND and b.known & (needed := (1 << a.greatest.bit_length()) - 1) == needed:
        return a
    if a.op is code and (inner := a.operand(1)).known is not None and code in (Narrow.ADD, Narrow.AND, Narrow.XOR):
        return a.operand(0).apply(code, inner.apply(code, b))
    if code in (Narrow.MIN_U, Narrow.MIN_S, Narrow.MAX_U, Narrow.MAX_S):
        signed = code.endswith("_s")
        return a if spans.span_of(code, [a.span, b.span]) == spans.read(a.span, signed) else None
    if code is Narrow.NOT_EQUAL and a.op is Narrow.FROM_BOOL and b.known == 0:
        return a.operand(0)
    return None
