"""A word as a constant plus multiples of other words, where no step of that sum can wrap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from baregpu.compiler.ir3.motion import span
from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.spans import SIGN, WORD_BITS, Span
from baregpu.compiler.ir3.narrow.words import Word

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


class Sums:
    def __init__(self) -> None:
        self._known: dict[Word, Sum] = {}

    def of(self, word: Word, depth: int = 0) -> Sum:
        if word.known is not None:
            return Sum((), span(word)[0])
        if word not in self._known:
            total = Sum(((word, 1),))
            if depth < DEEPEST and (parts := _parts(word)):
                opened = _combined((self.of(part, depth + 1), factor) for part, factor in parts)
                (lo, hi), (least, greatest) = opened.bounds, span(word)
                # A remainder is a difference too, but says more of its bounds when left whole.
                total = opened if least <= lo and hi <= greatest else total
            self._known[word] = total
        return self._known[word]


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
