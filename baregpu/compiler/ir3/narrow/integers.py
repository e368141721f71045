"""Integer arithmetic. A value of 8 or 16 bits is held in a word, extended as its dtype says."""

from baregpu.compiler.ir3.narrow.single import Single
from baregpu.compiler.ir3.narrow.spans import WORD_BITS
from baregpu.compiler.ir3.narrow.wide import Wide, choose
from baregpu.compiler.ir3.narrow.words import Word
from baregpu.compiler.ops import Op
from baregpu.compiler.ssa.ir import Code
from baregpu.core.dtypes import DType

FLOAT_DIVIDEND_BITS = 21
"""Below this, three float32 roundings move (x + 1/2) / d by less than 1 / 2d."""


def word_count(dtype: DType) -> int:
    return max(dtype.bits // WORD_BITS, 1)


def wrapped(x: Wide, dtype: DType) -> Wide:
    return x if dtype.bits >= WORD_BITS else Wide([x.low.extended(dtype.bits, dtype.kind == "int")])


def compare(op: Op, dtype: DType, a: Wide, b: Wide) -> Word:
    if op in (Op.LESS, Op.LESS_EQUAL):
        return a.less(b, dtype.kind == "int", or_equal=op is Op.LESS_EQUAL)
    if len(a.words) == 1:
        return a.low.equals(b.low) if op is Op.EQUAL else a.low.differs(b.low)
    return a.equals(b) if op is Op.EQUAL else ~a.equals(b)


def compute(op: Op | Code, dtype: DType, *operands: Wide) -> Wide:
    return wrapped(_unwrapped(op, dtype, *operands), dtype)


def _unwrapped(op: Op | Code, dtype: DType, a: Wide, *others: Wide) -> Wide:
    signed, b = dtype.kind == "int", others[0] if others else a
    match op:
        case Op.ADD:
            return a + b
        case Op.SUBTRACT:
            return a - b
        case Op.MULTIPLY:
            return a * b
        case Op.MULTIPLY_ADD:
            return a * b + others[1]
        case Op.MULTIPLY_HIGH:
            return a.high_product(b) if dtype.bits >= WORD_BITS else a * b >> dtype.bits
        case Op.NEGATE:
            return -a
        case Op.ABS:
            return abs(a) if signed else a
        case Op.AND:
            return a & b
        case Op.OR:
            return a | b
        case Op.XOR:
            return a ^ b
        case Op.SHIFT_LEFT:
            return a << b.low
        case Op.SHIFT_RIGHT:
            return a.shifted_right(b.low, signed)
        case Op.TRUNCATED_DIVIDE if signed:
            return quotient(abs(a), abs(b)).negated_if(a.top.is_negative() ^ b.top.is_negative())
        case Op.TRUNCATED_DIVIDE | Code.QUOTIENT:
            return quotient(a, b)
    assert op is Code.REMAINDER and b.known
    if b.known.bit_count() == 1:
        return a & b.known - 1
    return (a - quotient(a, b) * b).at_most(b.known - 1)


def quotient(a: Wide, b: Wide) -> Wide:
    """Unsigned. Anything if `b` is zero."""
    if len(a.words) > 1 and a.fits(WORD_BITS) and b.fits(WORD_BITS):
        return quotient(a.resized(1), b.resized(1)).resized(len(a.words))
    if b.known and (found := _by_constant(a, b.known)):
        return found.at_most(a.greatest // b.known)
    if len(a.words) == 1:
        return Wide([_by_estimates(a.low, b.low)])
    return long_division(a.like(0), a, b, a.bits)[0]


def _by_constant(a: Wide, divisor: int) -> Wide | None:
    """By a reciprocal that is rounded up by too little to show (Granlund and Montgomery, 1994), if one fits."""
    greatest = a.greatest
    if divisor.bit_count() == 1 or greatest < divisor:
        return a >> divisor.bit_length() - 1 if greatest >= divisor else a.like(0)
    shift = next(n for n in range(2 * a.bits + 1) if -(1 << n) % divisor * greatest < 1 << n)
    factor = -(-(1 << shift) // divisor)
    if greatest * factor < 1 << a.bits:
        return a * factor >> shift
    if len(a.words) == 1 and a.fits(FLOAT_DIVIDEND_BITS):
        return Wide([Single.of(a.low).times_plus(1 / divisor, 0.5 / divisor).truncated()])
    shift = max(shift, a.bits)
    factor = -(-(1 << shift) // divisor)
    return a.high_product(a.like(factor)) >> shift - a.bits if factor < 1 << a.bits else None


def _by_estimates(a: Word, b: Word) -> Word:
    """Each estimate is too low by less than one part in 2^18, so two leave the quotient short by one at most."""
    inverse = Single.of(b).low_reciprocal()
    first = (Single.of(a) * inverse).truncated()
    rest = a - first * b
    second = (Single.of(rest) * inverse).truncated(span=(0, 0xFFFF))
    return first + second + (rest - second * b >= b).as_word()


def long_division(rest: Wide, digits: Wide, divisor: Wide, steps: int) -> tuple[Wide, Wide]:
    """Quotient and remainder, one bit in each step. The dividend is `rest`, then the leading bits of `digits`."""
    count = len(rest.words)

    def step(_: Word, *words: Word) -> list[Word]:
        both = Wide(words) << 1
        left = Wide(both.words[count:])
        goes = divisor.less(left, or_equal=True)
        return [both.low | goes.as_word(), *both.words[1:count], *choose(goes, left - divisor, left).words]

    words = rest.low.writer.loop(rest.low.like(steps), [*digits.words, *rest.words], step)
    return Wide(words[:count]), Wide(words[count:])
