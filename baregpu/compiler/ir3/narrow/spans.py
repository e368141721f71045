"""What is known of an integer: it equals some number from `lo` to `hi`, modulo a power of two.

So one span serves the signed and the unsigned reading, and sums and products need not know which is meant.
"""

from collections.abc import Sequence

from baregpu.compiler.ir3.narrow.codes import Narrow

Span = tuple[int, int]
WORD_BITS = 32
ONES = (1 << WORD_BITS) - 1
SIGN = 1 << WORD_BITS - 1
ANY: Span = (0, ONES)


def read(span: Span, signed: bool, bits: int = WORD_BITS) -> Span:
    """The least and the greatest value."""
    least = -(1 << bits - 1) if signed else 0
    lo = (span[0] - least) % (1 << bits) + least
    hi = lo + span[1] - span[0]
    return (lo, hi) if hi - least < 1 << bits else (least, least + (1 << bits) - 1)


def fits(span: Span, signed: bool, size: int, bits: int = WORD_BITS) -> bool:
    """Whether the value is the extension of its `size` low bits."""
    lo, hi = read(span, signed, bits)
    return -(1 << size - 1) <= lo and hi < 1 << size - 1 if signed else hi < 1 << size


def product(a: Span, b: Span, bits: int = WORD_BITS) -> Span:
    a, b = (min(read(x, False, bits), read(x, True, bits), key=lambda s: (s[1] - s[0], abs(s[0]))) for x in (a, b))
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def union(a: Span, b: Span, bits: int = WORD_BITS) -> Span:
    readings = [(read(a, signed, bits), read(b, signed, bits)) for signed in (False, True)]
    return min(((min(x[0], y[0]), max(x[1], y[1])) for x, y in readings), key=lambda span: span[1] - span[0])


def span_of(code: Narrow, operands: Sequence[Span]) -> Span:
    """Of a word or a bool. It is one number if the operands of an integer code are, which folds constants."""
    a, b = operands[0], operands[-1]
    match code:
        case Narrow.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Narrow.SUBTRACT:
            return a[0] - b[1], a[1] - b[0]
        case Narrow.MULTIPLY_U16:
            return product(read(a, False, 16), read(b, False, 16))
        case Narrow.MULTIPLY_U24 | Narrow.MULTIPLY_S24:
            signed = code is Narrow.MULTIPLY_S24
            return product(read(a, signed, 24), read(b, signed, 24))
        case Narrow.AND | Narrow.OR | Narrow.XOR:
            return _bitwise(code, read(a, False), read(b, False))
        case Narrow.SHIFT_LEFT:
            least, most = read(b, False, 5)
            return (a[0] << least, a[1] << least) if least == most else ANY
        case Narrow.SHIFT_RIGHT_U | Narrow.SHIFT_RIGHT_S:
            corners = [x >> count for x in read(a, code is Narrow.SHIFT_RIGHT_S) for count in read(b, False, 5)]
            return min(corners), max(corners)
        case Narrow.MIN_U | Narrow.MIN_S | Narrow.MAX_U | Narrow.MAX_S:
            pick = min if code.startswith("min") else max
            a, b = read(a, code.endswith("_s")), read(b, code.endswith("_s"))
            return pick(a[0], b[0]), pick(a[1], b[1])
        case Narrow.LEADING_ZEROS:
            lo, hi = read(a, False)
            return (WORD_BITS - hi.bit_length(), WORD_BITS - lo.bit_length()) if lo else ANY
        case Narrow.LESS_U | Narrow.LESS_S | Narrow.LESS_EQUAL_U | Narrow.LESS_EQUAL_S:
            a, b, slack = read(a, code.endswith("_s")), read(b, code.endswith("_s")), "equal" in code
            return int(a[1] < b[0] + slack), int(a[0] < b[1] + slack)
        case Narrow.EQUAL | Narrow.NOT_EQUAL:
            lo, hi = read((a[0] - b[1], a[1] - b[0]), False)
            return (int(hi == 0), int(lo == 0)) if code is Narrow.EQUAL else (int(lo > 0), int(hi > 0))
        case Narrow.SELECT:
            return union(operands[1], b)
        case Narrow.FROM_BOOL:
            return a
        case Narrow.WIDEN:
            return 0, 0xFFFF
    return ANY


def _bitwise(code: Narrow, a: Span, b: Span) -> Span:
    if a[0] == a[1] and b[0] == b[1]:
        value = a[0] & b[0] if code is Narrow.AND else a[0] | b[0] if code is Narrow.OR else a[0] ^ b[0]
        return value, value
    if code is Narrow.AND:
        return 0, min(a[1], b[1])
    return max(a[0], b[0]) if code is Narrow.OR else 0, (1 << max(a[1], b[1]).bit_length()) - 1
