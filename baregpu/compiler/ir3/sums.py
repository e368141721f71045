"""A word as a constant plus multiples of other words, where no step of that sum can wrap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from baregpu.compiler.ir3.motion import PURE, span
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.spans import SIGN, WORD_BITS, Span
from baregpu.compiler.ir3.narrow.words import Word, Writer
from baregpu.compiler.ssa.ir import Body, Code, Value

DEEPEST = 24
"""Operations below the word. An index has far fewer, and other arithmetic is not worth the time."""
FACTOR_BITS = {Narrow.MULTIPLY_U16: (16, False), Narrow.MULTIPLY_U24: (24, False), Narrow.MULTIPLY_S24: (24, True)}
"""How much of its operands each multiplication reads, and whether as signed."""

Terms = tuple[tuple[Word, int], ...]
"""Words, read as signed, and their factors."""


class Sum(NamedTuple):
    terms: Terms
    constant: int = 0

    @property
    def bounds(self) -> Span:
        lo = hi = self.constant
        for word, factor in self.terms:
            least, greatest = span(word)[:: 1 if factor > 0 else -1]
            lo, hi = lo + least * factor, hi + greatest * factor
        return lo, hi

    @property
    def fits_word(self) -> bool:
        lo, hi = self.bounds
        return lo >= -SIGN and hi < SIGN


class SumWriter(Writer, ABC):
    """Takes over a function's words, to write new sums in front of the instructions that need them."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.accesses: dict[Value, tuple[Value | None, int]] = {}
        """Each load and store, with the innermost loop around it and the number of them all."""
        self._depths: dict[Value, int] = {}
        """How many loops a value stays in, once invariants are hoisted."""
        self._ranks: dict[Word, int] = {}
        self._sums: dict[Word, Sum] = {}
        self._survey(body, None, 0)

    @abstractmethod
    def prepare(self, value: Value) -> None:
        """May give it other operands."""

    def rewrite(self, body: Body) -> None:
        def fill() -> list[Word]:
            for each in instructions:
                if each.body:
                    self.rewrite(each.body)
                else:
                    self.prepare(each)
                body.instructions.append(each)
            return [output for output in body.outputs if isinstance(output, Word)]

        instructions, body.instructions = body.instructions, []
        self._scope(body, fill)

    def sum(self, word: Word) -> Sum:
        """Its terms come in one order everywhere, the slowest to change first, so that partial sums are shared."""
        terms, constant = self._opened(word, 0)
        return Sum(tuple(sorted(terms, key=lambda term: (self._depths[term[0]], self._ranks[term[0]]))), constant)

    def word(self, total: Sum) -> Word:
        result = self.constant(0)
        for word, factor in total.terms:
            result = result - word if factor == -1 else result + word * factor
        return result + total.constant

    def invariant_terms(self, terms: Terms, depth: int) -> int:
        return sum(self._depths[word] < depth for word, _ in terms)

    def balance(self, less: Word) -> None:
        """A mask is `sum < 0`. What a loop does not change goes to the other side, and a minus sign with it."""
        if less.operand(1).known != 0:
            return
        terms, constant = self.sum(less.operand(0))
        if not terms:
            return
        depth = self._depths[terms[-1][0]]
        split = self.invariant_terms(terms, depth)
        sign = 1 if terms[split][1] > 0 else -1
        varying, limit = _combined([(Sum(terms[split:]), sign)]), _combined([(Sum(terms[:split], constant), -sign)])
        if varying.fits_word and limit.fits_word:
            less.operands = (self.word(varying), self.word(limit))[::sign]

    def _survey(self, body: Body, loop: Value | None, depth: int) -> None:
        depths = self._depths
        for each in body.instructions:
            if each.op in PURE and isinstance(each, Word):
                each.writer = self
                depths[each] = max([0, *[depths[operand] for operand in each.operands]]) if depth else 0
                continue
            self._adopt((each, *each.results), depth)
            if each.body and each.op is Code.LOOP:
                self._adopt(each.body.inputs, depth + 1)
                self._survey(each.body, each, depth + 1)
            elif each.body:
                self._survey(each.body, loop, depth)
            elif each.op is Code.LOAD or each.op is Code.STORE:
                self.accesses[each] = loop, depth

    def _adopt(self, values: tuple[Value, ...], depth: int) -> None:
        for value in values:
            self._depths[value] = depth
            if isinstance(value, Word):
                value.writer = self

    def _opened(self, word: Word, level: int) -> Sum:
        if word.known is not None:
            return Sum((), span(word)[0])
        if word not in self._sums:
            total = Sum(((word, 1),))
            if level < DEEPEST and (parts := _parts(word)):
                opened = _combined((self._opened(part, level + 1), factor) for part, factor in parts)
                (lo, hi), (least, greatest) = opened.bounds, span(word)
                # A remainder is a difference too, but says more of its bounds when left whole.
                total = opened if least <= lo and hi <= greatest else total
            self._sums[word], self._ranks[word] = total, len(self._ranks)
        return self._sums[word]


def _parts(word: Word) -> Terms:
    if word.op is Narrow.ADD or word.op is Narrow.SUBTRACT:
        return (word.operand(0), 1), (word.operand(1), 1 if word.op is Narrow.ADD else -1)
    if word.op is Narrow.SHIFT_LEFT and (count := word.operand(1).known) is not None:
        return ((word.operand(0), 1 << count % WORD_BITS),)
    if word.op in FACTOR_BITS and word.operand(1).known is not None and is_whole_product(word):
        return ((word.operand(0), span(word.operand(1))[0]),)
    return ()


def is_whole_product(word: Word) -> bool:
    """Of a multiplication: whether it drops no bit of its operands."""
    size, signed = FACTOR_BITS[Narrow(word.op)]
    return word.operand(0).fits(size, signed) and word.operand(1).fits(size, signed)


def _combined(parts: Iterable[tuple[Sum, int]]) -> Sum:
    factors: dict[Word, int] = {}
    constant = 0
    for part, scale in parts:
        constant += part.constant * scale
        for word, factor in part.terms:
            factors[word] = factors.get(word, 0) + factor * scale
    return Sum(tuple(term for term in factors.items() if term[1]), constant)
