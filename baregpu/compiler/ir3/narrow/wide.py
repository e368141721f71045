"""Integers of any number of words."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable

from baregpu.compiler.ir3.narrow import spans
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.spans import ONES, WORD_BITS, Span
from baregpu.compiler.ir3.narrow.words import Word

LAST_BIT = WORD_BITS - 1


class Wide:
    """The low word comes first. Arithmetic wraps; comparisons and `>>` are unsigned; a shift is by less than `bits`."""

    __slots__ = ("_span", "words")

    def __init__(self, words: Iterable[Word], span: Span | None = None) -> None:
        self.words = tuple(words)
        self._span = span

    @property
    def low(self) -> Word:
        return self.words[0]

    @property
    def top(self) -> Word:
        return self.words[-1]

    @property
    def bits(self) -> int:
        return WORD_BITS * len(self.words)

    @property
    def span(self) -> Span:
        if self._span is None:
            lo, hi = self.top.span
            for word in self.words[-2::-1]:
                least, greatest = spans.read(word.span, False)
                lo, hi = (lo << WORD_BITS) + least, (hi << WORD_BITS) + greatest
            self._span = lo, hi
        return self._span

    @property
    def known(self) -> int | None:
        lo, hi = spans.read(self.span, False, self.bits)
        return lo if lo == hi else None

    @property
    def greatest(self) -> int:
        return spans.read(self.span, False, self.bits)[1]

    def fits(self, size: int, signed: bool = False) -> bool:
        return spans.fits(self.span, signed, size, self.bits)

    def like(self, other: Wide | int) -> Wide:
        if isinstance(other, Wide):
            return other
        return Wide(self.low.writer.constant(other >> shift) for shift in range(0, self.bits, WORD_BITS))

    def resized(self, count: int, signed: bool = False) -> Wide:
        """To so many words."""
        if count <= len(self.words):
            return self if count == len(self.words) else Wide(self.words[:count])
        fill = self.top.signs() if signed else self.top.like(0)
        return Wide([*self.words, *[fill] * (count - len(self.words))], spans.read(self.span, signed, self.bits))

    def at_most(self, greatest: int) -> Wide:
        """The same value, of which this is true wherever it is computed."""
        if self.greatest <= greatest:
            return self
        if greatest > ONES:
            return Wide(self.words, (0, greatest))
        if self.low.greatest > greatest:
            self.low.span = (0, greatest)
        return Wide([self.low]).resized(len(self.words))

    def _within(self, span: Span, low: Word, words: Callable[[], Iterable[Word]]) -> Wide:
        """A result. If the span shows that it is the extension of its low word, the others are not computed."""
        count = len(self.words)
        if count == 1:
            return Wide([low])
        for signed in (False, True):
            if spans.fits(span, signed, WORD_BITS, self.bits):
                return Wide(Wide([low]).resized(count, signed).words, span)
        return Wide(words(), span if span[1] - span[0] < 1 << self.bits else None)

    def __add__(self, other: Wide | int) -> Wide:
        b = self.like(other)
        span = self.span[0] + b.span[0], self.span[1] + b.span[1]
        return self._within(span, self.low + b.low, lambda: self.plus(b, self.low.like(0)).words)

    def plus(self, other: Wide, carry: Word) -> Wide:
        """`carry` is 0 or 1."""
        words = []
        for a, b in zip(self.words, other.words, strict=True):
            part = a + b
            words.append(part + carry)
            carry = (_overflowed(part, a, b) | _overflowed(words[-1], part, carry)).as_word()
        return Wide(words)

    def __sub__(self, other: Wide | int) -> Wide:
        subtrahend = self.like(other)

        def words() -> Iterable[Word]:
            borrow = self.low.like(0)
            for a, b in zip(self.words, subtrahend.words, strict=True):
                yield a - b - borrow
                borrow = ((a < b) | (a - b < borrow)).as_word()

        span = self.span[0] - subtrahend.span[1], self.span[1] - subtrahend.span[0]
        return self._within(span, self.low - subtrahend.low, words)

    def __neg__(self) -> Wide:
        return self.like(0) - self

    def negated_if(self, condition: Word) -> Wide:
        return choose(condition, -self, self)

    def __abs__(self) -> Wide:
        greatest = max(map(abs, spans.read(self.span, True, self.bits)))
        return self.negated_if(self.top.is_negative()).at_most(greatest)

    def __mul__(self, other: Wide | int) -> Wide:
        b = self.like(other)

        def words() -> Iterable[Word]:
            if b.known is not None and b.known.bit_count() == 1:
                return (self << b.known.bit_length() - 1).words
            return self._product(b, len(self.words)).words

        return self._within(spans.product(self.span, b.span, self.bits), self.low * b.low, words)

    def whole_product(self, other: Wide) -> Wide:
        return self._product(other, len(self.words) + len(other.words))

    def high_product(self, other: Wide) -> Wide:
        return Wide(self.whole_product(other).words[len(self.words) :])

    def _product(self, other: Wide, count: int) -> Wide:
        zero = self.low.like(0)
        total = [zero] * count
        for i, a in enumerate(self.words):
            carry = zero
            for j, b in enumerate(other.words[: count - i]):
                # A product of two words has room for two more.
                part = Wide([a * b, a.high_product(b)]).plus(Wide([total[i + j], zero]), zero)
                total[i + j], carry = part.plus(Wide([carry, zero]), zero).words
            if i + len(other.words) < count:
                total[i + len(other.words)] = carry
        return Wide(total)

    def __and__(self, other: Wide | int) -> Wide:
        return Wide(map(operator.and_, self.words, self.like(other).words))

    def __or__(self, other: Wide | int) -> Wide:
        return Wide(map(operator.or_, self.words, self.like(other).words))

    def __xor__(self, other: Wide | int) -> Wide:
        return Wide(map(operator.xor, self.words, self.like(other).words))

    def __lshift__(self, count: Word | int) -> Wide:
        count, zero = self.low.like(count), self.low.like(0)
        words = _moved(self.words[::-1], count, zero)[0][::-1]
        rest, back = _within_word(count)
        below = [zero, *words[:-1]]
        return Wide(
            word << rest | _spill(operator.rshift, lower, back) for word, lower in zip(words, below, strict=True)
        )

    def __rshift__(self, count: Word | int) -> Wide:
        return self.shifted_right(count, signed=False)

    def shifted_right(self, count: Word | int, signed: bool) -> Wide:
        count = self.low.like(count)
        words = _moved(self.words, count, self.top.signs() if signed else self.low.like(0))[0]
        rest, back = _within_word(count)
        lower = [a >> rest | _spill(operator.lshift, b, back) for a, b in itertools.pairwise(words)]
        return Wide([*lower, words[-1].apply(Narrow.SHIFT_RIGHT_S if signed else Narrow.SHIFT_RIGHT_U, rest)])

    def shifted_sticky(self, count: Word) -> Wide:
        """To the right by any count, with the lowest bit set if a set bit is lost. The highest must be clear."""
        count = count.apply(Narrow.MIN_U, self.bits - 1)
        words, lost = _moved(self.words, count, self.low.like(0))
        return (self >> count).sticky(lost | _spill(operator.lshift, words[0], _within_word(count)[1]))

    def sticky(self, lost: Word) -> Wide:
        return Wide([self.low | lost.apply(Narrow.MIN_U, 1), *self.words[1:]])

    def any_bits(self) -> Word:
        """A word that is zero only if all are."""
        return functools.reduce(operator.or_, self.words)

    def leading_zeros(self) -> Word:
        """Anything for zero."""
        first, passed = self.low, self.low.like(self.bits - WORD_BITS)
        for number, word in enumerate(self.words[1:], 2):
            found = word.differs(0)
            first, passed = found.choose(word, first), found.choose(self.bits - number * WORD_BITS, passed)
        return (first.apply(Narrow.LEADING_ZEROS) & LAST_BIT) + passed

    def equals(self, other: Wide | int) -> Word:
        pairs = zip(self.words, self.like(other).words, strict=True)
        return functools.reduce(operator.and_, (a.equals(b) for a, b in pairs))

    def less(self, other: Wide | int, signed: bool = False, or_equal: bool = False) -> Word:
        other = self.like(other)
        codes = (Narrow.LESS_EQUAL_U, Narrow.LESS_EQUAL_S) if or_equal else (Narrow.LESS_U, Narrow.LESS_S)
        if len(self.words) == 1 or (self.fits(WORD_BITS, signed) and other.fits(WORD_BITS, signed)):
            return self.low.apply(codes[signed], other.low)
        above = self.top.apply(Narrow.LESS_S if signed else Narrow.LESS_U, other.top)
        return above | self.top.equals(other.top) & Wide(self.words[:-1]).less(Wide(other.words[:-1]), False, or_equal)


def choose(condition: Word, chosen: Wide, otherwise: Wide) -> Wide:
    if condition.known is not None:
        return chosen if condition.known else otherwise
    span = spans.union(chosen.span, otherwise.span, chosen.bits) if len(chosen.words) > 1 else None
    return Wide(map(condition.choose, chosen.words, otherwise.words), span)


def _overflowed(total: Word, a: Word, b: Word) -> Word:
    return a.like(0).differs(0) if a.greatest + b.greatest <= ONES else total < b


def _moved(words: tuple[Word, ...], count: Word, fill: Word) -> tuple[tuple[Word, ...], Word]:
    """Toward the first by the whole words in `count` bits; and the OR of those that drop out."""
    lost = fill.like(0)
    for level in range((len(words) - 1).bit_length()):
        step = 1 << level
        moves = (count & step * WORD_BITS).differs(0)
        lost |= moves.choose(Wide(words[:step]).any_bits(), 0)
        words = tuple(map(moves.choose, (*words[step:], *[fill] * step), words))
    return words, lost


def _within_word(count: Word) -> tuple[Word, Word]:
    """What is left of a shift, and 31 less that. The instructions read five bits of a count."""
    rest = count if count.known is None else count & LAST_BIT
    return rest, rest ^ LAST_BIT


def _spill(shift: Callable[[Word, Word | int], Word], word: Word, back: Word) -> Word:
    """The bits that a shift moves into the next word: `word` by `back` + 1, which may be the whole width."""
    if back.known is None:
        return shift(shift(word, 1), back)
    return word.like(0) if back.known == LAST_BIT else shift(word, back.known + 1)
