"""float64 in integer arithmetic, exactly as IEEE 754 has it, subnormal numbers included. It is slow."""

import math
from typing import NamedTuple

from baregpu.compiler.ir3.narrow.codes import Narrow
from baregpu.compiler.ir3.narrow.integers import long_division, word_count
from baregpu.compiler.ir3.narrow.single import EXPONENT, ONE, SIZE, Single
from baregpu.compiler.ir3.narrow.spans import SIGN, WORD_BITS
from baregpu.compiler.ir3.narrow.wide import Wide, choose
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import DType, float64

PLACES = float64.fraction_bits
TOP_PLACES = PLACES - WORD_BITS
TOP_INFINITY = float64.encode(math.inf) >> WORD_BITS
TOP_QUIET = 1 << TOP_PLACES - 1
NEGATIVE = SIGN << WORD_BITS
RESULT_BITS = PLACES + 3
"""Of a quotient or a root: enough to round, wherever its leading bit falls."""


class Number(NamedTuple):
    """`digits` * 2^`exponent`. The highest bit of the digits is clear; their lowest may stand for lost ones."""

    sign: Word
    """0 or SIGN."""
    digits: Wide
    exponent: Word

    def shifted(self, count: Word | int) -> "Number":
        return Number(self.sign, self.digits << count, self.exponent - count)

    def normalized(self) -> "Number":
        """With its leading bit next to the highest."""
        return self.shifted(self.digits.leading_zeros() - 1)

    def shortened(self, count: int) -> "Number":
        """To so many words."""
        words = self.digits.words
        if len(words) == count:
            return self
        digits = Wide(words[-count:]).sticky(Wide(words[:-count]).any_bits())
        return Number(self.sign, digits, self.exponent + (len(words) - count) * WORD_BITS)

    def lengthened(self, count: int) -> "Number":
        more = count - len(self.digits.words)
        return Number(
            self.sign, Wide([*[self.sign.like(0)] * more, *self.digits.words]), self.exponent - more * WORD_BITS
        )


def unpacked(x: Wide, dtype: DType = float64) -> Number:
    """Of a finite float32 or float64."""
    places = dtype.fraction_bits % WORD_BITS
    field = (x.top & SIZE) >> places
    top = x.top & (1 << places) - 1 | field.apply(Narrow.MIN_U, 1) << places
    exponent = field.apply(Narrow.MAX_U, 1) - (dtype.bias + dtype.fraction_bits)
    return Number(x.top & SIGN, Wide([*x.words[:-1], top]), exponent)


def packed(number: Number, dtype: DType = float64) -> Wide:
    """The nearest float32 or float64; on a tie, the even one."""
    count = word_count(dtype)
    sign, digits, exponent = number.lengthened(max(count, len(number.digits.words))).normalized().shortened(count)
    # One less than the exponent's field, since the leading bit is added to it.
    field = exponent + (dtype.bits - 3 + dtype.bias)
    digits = digits.shifted_sticky((0 - field).apply(Narrow.MAX_S, 0))
    spare = dtype.bits - 2 - dtype.fraction_bits
    nudge = (digits.low >> spare & 1) + ((1 << spare - 1) - 1)
    digits = digits + Wide([nudge]).resized(count) >> spare
    field = field.apply(Narrow.MAX_S, 0).apply(Narrow.MIN_S, 2 * dtype.bias)
    top = digits.top + (field << dtype.fraction_bits % WORD_BITS)
    infinity, nonzero = digits.like(dtype.encode(math.inf)), number.digits.any_bits().differs(0)
    size = choose(
        nonzero & (top < infinity.top), Wide([*digits.words[:-1], top]), choose(nonzero, infinity, digits.like(0))
    )
    return with_sign(size, sign)


def with_sign(size: Wide, sign: Word) -> Wide:
    return Wide([*size.words[:-1], size.top | sign])


def _rank(x: Wide) -> Word:
    """The size in one word, as far as it tells zero, infinity and NaN from other numbers."""
    return x.top & SIZE | x.low.apply(Narrow.MIN_U, 1)


def is_nan(x: Wide) -> Word:
    return _rank(x) > TOP_INFINITY


def is_finite(x: Wide) -> Word:
    return x.top & SIZE < TOP_INFINITY


def stand_in(x: Wide) -> Single:
    """A float32 of the same sign: zero, infinite or NaN if `x` is, and else 1. The chip then finds special results."""
    rank = _rank(x)
    size = is_finite(x).choose(rank.equals(0).choose(0, ONE), is_nan(x).choose(SIZE, EXPONENT))
    return Single(size | x.top & SIGN)


def unless_special(usual: Wide, found: Single) -> Wide:
    """`found` if that is infinite or NaN."""
    top = found.bits & SIGN | (found.bits & SIZE > EXPONENT).choose(TOP_INFINITY | TOP_QUIET, TOP_INFINITY)
    return choose(abs(found) < math.inf, usual, Wide([top.like(0), top]))


def compare(op: Op, a: Wide, b: Wide) -> Word:
    ordered, zeros = ~(is_nan(a) | is_nan(b)), (_rank(a) | _rank(b)).equals(0)
    if op in (Op.EQUAL, Op.NOT_EQUAL):
        equal = ordered & (a.equals(b) | zeros)
        return equal if op is Op.EQUAL else ~equal
    # Negative numbers are in order as integers once their sizes are inverted.
    x, y = (each ^ Wide([each.top.signs(), each.top.signs() & SIZE]) for each in (a, b))
    if op is Op.LESS:
        return ordered & ~zeros & x.less(y, signed=True)
    return ordered & (zeros | x.less(y, signed=True, or_equal=True))


def compute(op: Op, a: Wide, *others: Wide) -> Wide:
    match op:
        case Op.NEGATE:
            return a ^ NEGATIVE
        case Op.ABS:
            return a & NEGATIVE - 1
        case Op.ADD | Op.SUBTRACT:
            b = others[0] if op is Op.ADD else others[0] ^ NEGATIVE
            return unless_special(packed(_sum(_term(a), _term(b))), stand_in(a) + stand_in(b))
        case Op.MULTIPLY:
            return unless_special(packed(_product(a, *others)), stand_in(a) * stand_in(others[0]))
        case Op.FMA | Op.MULTIPLY_ADD:
            b, c = others
            total = _sum(_product(a, b), _term(c).lengthened(4))
            return unless_special(packed(total), stand_in(a).times_plus(stand_in(b), stand_in(c)))
        case Op.DIVIDE:
            return _divide(a, *others)
        case Op.SQRT:
            return _square_root(a)
    return _whole(op, a)


def _term(x: Wide) -> Number:
    """With room above for a carry, and the rest below."""
    return unpacked(x).shifted(float64.bits - PLACES - 4)


def _product(a: Wide, b: Wide) -> Number:
    x, y = (unpacked(each).shifted(float64.bits - PLACES - 2) for each in (a, b))
    # A zero must not push the other term of a sum aside.
    exponent = (_rank(a).equals(0) | _rank(b).equals(0)).choose(-4 * float64.bias, x.exponent + y.exponent)
    return Number(x.sign ^ y.sign, x.digits.whole_product(y.digits), exponent)


def _sum(a: Number, b: Number) -> Number:
    swap = a.exponent.apply(Narrow.LESS_S, b.exponent)
    exponent = a.exponent.apply(Narrow.MAX_S, b.exponent)
    moved = choose(swap, a.digits, b.digits).shifted_sticky(exponent - a.exponent.apply(Narrow.MIN_S, b.exponent))
    differ = (a.sign ^ b.sign).signs()
    total = choose(swap, b.digits, a.digits).plus(moved ^ Wide([differ] * len(moved.words)), differ & 1)
    sign = total.any_bits().equals(0).choose(a.sign & b.sign, swap.choose(b.sign, a.sign) ^ total.top & SIGN)
    flip = total.top.signs()
    return Number(sign, (total ^ Wide([flip] * len(total.words))).plus(total.like(0), flip & 1), exponent)


def _divide(a: Wide, b: Wide) -> Wide:
    x, y = unpacked(a).normalized(), unpacked(b).normalized()
    digits, rest = long_division(x.digits >> 1, a.like(0), y.digits, RESULT_BITS + 1)
    digits = choose(is_finite(b), digits.sticky(rest.any_bits()), a.like(0))
    usual = packed(Number(x.sign ^ y.sign, digits, x.exponent - y.exponent - RESULT_BITS))
    return unless_special(usual, stand_in(a) * stand_in(b).reciprocal())


def _square_root(x: Wide) -> Wide:
    """Digit by digit: each step brings down two bits."""
    sign, digits, exponent = unpacked(x).normalized()
    digits >>= exponent & 1

    def step(_: Word, *words: Word) -> list[Word]:
        both, root = Wide(words[:4]) << 2, Wide(words[4:]) << 1
        rest, trial = Wide(both.words[2:]), root << 1 | 1
        goes = trial.less(rest, or_equal=True)
        return [*both.words[:2], *choose(goes, rest - trial, rest).words, root.low | goes.as_word(), root.top]

    steps = RESULT_BITS + 1
    words = sign.writer.loop(sign.like(steps), [*digits.words, *[sign.like(0)] * 4], step)
    halved = (exponent + 1).apply(Narrow.SHIFT_RIGHT_S, 1) + (WORD_BITS - steps)
    usual = packed(Number(sign, Wide(words[4:]).sticky(words[2] | words[3]), halved))
    return unless_special(usual, stand_in(x).unless(stand_in(x) < 0.0, math.nan))


def _whole(op: Op, x: Wide) -> Wide:
    """Adds to the bits what makes the fraction carry if the number is to grow, and clears the fraction."""
    size, negative = x & NEGATIVE - 1, x.top.is_negative()
    exponent = (size.top >> TOP_PLACES) - float64.bias
    fraction = x.like((1 << PLACES) - 1) >> exponent.apply(Narrow.MIN_U, PLACES)
    if op is Op.ROUND:
        odd = (size & fraction + 1).any_bits().apply(Narrow.MIN_U, 1)
        nudge, grows = (fraction >> 1).plus(x.like(0), odd) & fraction, x.like(float64.encode(0.5)).less(size)
    else:
        away = negative if op is Op.FLOOR else ~negative if op is Op.CEIL else negative.like(0)
        nudge, grows = choose(away, fraction, x.like(0)), away & size.any_bits().differs(0)
    below_one = choose(grows, x.like(float64.encode(1)), x.like(0))
    return with_sign(choose(exponent.is_negative(), below_one, size + nudge & (fraction ^ -1)), x.top & SIGN)
