"""Integer arithmetic, logic and moves.

In a signature, t is the instruction's type and w is twice as wide. The carry flag is one more predicate.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F64, I16, I32, I64, U8, U32, U64, Type, Value, where
from baregpu.mockgpu.ptx.opcode import TYPES, Opcode, Operation, on_halves, parse_opcode

OPERATIONS: dict[Opcode, Operation] = {}

SIGNED, BITS = "s16 s32 s64", "b16 b32 b64"
INTEGERS = f"u16 u32 u64 {SIGNED}"
WORDS_AND_LONGS = "u32 u64 s32 s64"
NARROW, LONG = "b16 u16 s16 f16 bf16 b32 u32 s32 f32 f16x2 bf16x2", "b64 u64 s64 f64"
# For each mode of prmt, the selector that each value of the low two bits stands for.
PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def define(
    name: str, types: str, signature: str, function: Callable[..., Any], *, signless: bool = False, words: bool = False
) -> None:
    """With `signless`, types of one width share their handlers."""
    shared: dict[int, Opcode] = {}
    for type_name in types.split():
        element, opcode = TYPES[type_name], parse_opcode(f"{name}.{type_name}")
        known = TYPES | {"t": element, "w": Type(element.kind, 2 * element.bits)}
        outputs, inputs = (tuple(known[word] for word in side.split()) for side in signature.split("="))
        handled_as = shared.setdefault(element.bits, opcode) if signless else opcode
        OPERATIONS[opcode] = Operation(handled_as, outputs, inputs, function, words)


def shift_left(x: Value, count: Value) -> Value:
    return where(count < x.type.bits, x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    if x.type.kind == "i":
        return x >> n.minimum(count, x.type.bits - 1)
    return where(count < x.type.bits, x >> count, 0)


def _ones(model: Value, count: Value) -> Value:
    return ~shift_left(model.like(-1), count)


def _saturated(long: Value) -> Value:
    return n.clamp(long, -(1 << 31), (1 << 31) - 1).to(I32)


def _add_words(a: Value, a_high: Value, b: Value, b_high: Value) -> tuple[Value, Value]:
    low = a + b
    return low, a_high + b_high + (low < a).to(U32)


def _add_with_carry(a: Value, b: Value, carry: Value | None = None) -> tuple[Value, Value]:
    a, partial = a.unsigned, (a + b).unsigned
    total = partial if carry is None else partial + carry.to(a.type)
    return total, (partial < a) | (total < partial)


def _subtract_with_borrow(a: Value, b: Value, borrow: Value | None = None) -> tuple[Value, Value]:
    a, partial = a.unsigned, (a - b).unsigned
    total = partial if borrow is None else partial - borrow.to(a.type)
    return total, (partial > a) | (total > partial)


def _quotient(a: Value, b: Value) -> Value:
    divisor = where(b.eq(0), 1, b)
    x, y = (abs(value).unsigned if a.type.kind == "i" else value for value in (a, divisor))
    # Hosts divide vectors only of floats, and an f64 quotient of words truncates to the right integer.
    magnitude = x.divmod(y)[0] if a.type.bits == 64 else (x.to(F64) / y.to(F64)).to(U32).to(x.type)
    return where((a ^ b) < 0, -magnitude, magnitude).view(a.type)


def _rectified(function: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return n.maximum(function(a.signed, b.signed), 0)


def _product24(a: Value, b: Value, shift: int) -> Value:
    return (n.widen(n.extend(a, 24)) * n.widen(n.extend(b, 24)) >> shift).to(a.type)


def _find_bit(x: Value, *, as_shift: bool) -> Value:
    x = where(x < 0, ~x, x)
    zeros = n.leading_zeros(x)
    return where(x.eq(0), -1, zeros if as_shift else x.type.bits - 1 - zeros)


def _find_nth(mask: Value, base: Value, offset: Value) -> Value:
    """Searching downward is searching upward in the reversed mask."""
    is_down, count = offset.signed < 0, abs(offset.signed).unsigned
    rest = where(is_down, mask.intrinsic("bitreverse") & mask.like(-1) << 31 - base, mask & mask.like(-1) << base)
    rest, count = where(count.eq(0), mask & mask.like(1) << base, rest), n.maximum(count, 1)
    found = mask.like(0)
    for step in (16, 8, 4, 2, 1):
        found = where(n.population(rest & n.low_bits(found + step)) < count, found + step, found)
    return where(n.population(rest) < count, -1, where(is_down, 31 - found, found))


def _extract_field(x: Value, start: Value, length: Value) -> Value:
    start, length = start & 0xFF, length & 0xFF
    mask = _ones(x, length)
    field = shift_right(x, start) & mask
    if x.type.kind == "u":
        return field
    negative = length.ne(0) & (shift_right(x, start + length - 1) & 1).ne(0)
    return where(negative, field | ~mask, field)


def _insert_field(field: Value, x: Value, start: Value, length: Value) -> Value:
    mask = shift_left(_ones(x, length & 0xFF), start & 0xFF)
    return x & ~mask | shift_left(field, start & 0xFF) & mask


def _extend_from(x: Value, bits: Value) -> Value:
    return where(bits.eq(0), 0, x << 32 - bits >> 32 - bits)


def _permute(a: Value, b: Value, selector: Value) -> Value:
    result = a.like(0)
    for index in range(4):
        pick = selector >> 4 * index
        byte = where((pick & 4).eq(0), a, b) >> (pick & 3) * 8 & 0xFF
        result |= where((pick & 8).eq(0), byte, (byte >> 7) * 0xFF) << 8 * index
    return result


def _permute_by_mode(selectors: tuple[int, ...], a: Value, b: Value, c: Value) -> Value:
    table = sum(selector << 16 * index for index, selector in enumerate(selectors))
    return _permute(a, b, (c.to(U64).like(table) >> (c & 3) * 16).to(U32))


def _lookup_bits(a: Value, b: Value, c: Value, table: Value) -> Value:
    result = a.like(0)
    for row in range(8):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & -(table >> row & 1)
    return result


def _dot(a_kind: str, b_kind: str, count: int, first: int, a: Value, b: Value, total: Value) -> Value:
    bits = 32 // count
    for index in range(count):
        x = n.extend((a >> bits * index).view(TYPES[a_kind]), bits)
        y = n.extend((b >> 8 * (first + index)).view(TYPES[b_kind]), 8)
        total += x * y
    return total


def _define_with_carry(name: str, part: str, inputs: str, function: Callable[..., tuple[Value, Value]]) -> None:
    define(f"{name}{part}.cc", WORDS_AND_LONGS, f"t pred = {inputs}", function)
    define(f"{name}c{part}.cc", WORDS_AND_LONGS, f"t pred = {inputs} pred", function)
    define(f"{name}c{part}", WORDS_AND_LONGS, f"t = {inputs} pred", lambda *operands: function(*operands)[0])


define("mov", f"{NARROW} pred", "t = t", lambda a: a, signless=True)
define("mov", LONG, "t = t", lambda *words: words, signless=True, words=True)
define("mov.+pack2", "b16", "t = u8 u8", n.join)
define("mov.+pack2", "b32", "t = u16 u16", n.join)
define("mov.+pack2", "b64", "t = u32 u32", lambda *words: words, words=True)
define("mov.+pack4", "b32", "t = u8 u8 u8 u8", lambda a, b, c, d: n.join(n.join(a, b), n.join(c, d)))
define("mov.+pack4", "b64", "t = u16 u16 u16 u16", lambda a, b, c, d: (n.join(a, b), n.join(c, d)), words=True)
define("mov.+unpack2", "b16", "u8 u8 = t", n.split)
define("mov.+unpack2", "b32", "u16 u16 = t", n.split)
define("mov.+unpack2", "b64", "u32 u32 = t", lambda *words: words, words=True)
define("mov.+unpack4", "b32", "u8 u8 u8 u8 = t", lambda a: tuple((a >> 8 * index).to(U8) for index in range(4)))
define("mov.+unpack4", "b64", "u16 u16 u16 u16 = t", lambda a, b: (*n.split(a), *n.split(b)), words=True)
define("selp", NARROW, "t = t t pred", lambda a, b, p: where(p, a, b), signless=True)
define("selp", LONG, "t = t t pred", lambda a, c, b, d, p: (where(p, a, b), where(p, c, d)), signless=True, words=True)

define("add", "u16 u32 s16 s32", "t = t t", operator.add, signless=True)
define("sub", "u16 u32 s16 s32", "t = t t", operator.sub, signless=True)
define("add", "u64 s64", "t = t t", _add_words, signless=True, words=True)
define("sub", "u64 s64", "t = t t", lambda a, c, b, d: (a - b, c - d - (a < b).to(U32)), signless=True, words=True)
define("add", "u16x2 s16x2", "t = t t", on_halves(operator.add), signless=True)
define("add.sat", "s32", "t = t t", lambda a, b: _saturated(a.to(I64) + b.to(I64)))
define("sub.sat", "s32", "t = t t", lambda a, b: _saturated(a.to(I64) - b.to(I64)))
define("mul.lo", INTEGERS, "t = t t", operator.mul, signless=True)
define("mul.hi", INTEGERS, "t = t t", n.multiply_high)
define("mul.wide", "u16 u32 s16 s32", "w = t t", lambda a, b: n.widen(a) * n.widen(b))
define("mad.lo", INTEGERS, "t = t t t", lambda a, b, c: a * b + c, signless=True)
define("mad.hi", INTEGERS, "t = t t t", lambda a, b, c: n.multiply_high(a, b) + c)
define("mad.hi.sat", "s32", "t = t t t", lambda a, b, c: _saturated((n.widen(a) * n.widen(b) >> 32) + n.widen(c)))
define("mad.wide", "u16 u32 s16 s32", "w = t t w", lambda a, b, c: n.widen(a) * n.widen(b) + c)
define("mul24.lo", "u32 s32", "t = t t", lambda a, b: _product24(a, b, 0))
define("mul24.hi", "u32 s32", "t = t t", lambda a, b: _product24(a, b, 16))
define("mad24.lo", "u32 s32", "t = t t t", lambda a, b, c: _product24(a, b, 0) + c)
define("mad24.hi", "u32 s32", "t = t t t", lambda a, b, c: _product24(a, b, 16) + c)
_define_with_carry("add", "", "t t", _add_with_carry)
_define_with_carry("sub", "", "t t", _subtract_with_borrow)
_define_with_carry("mad", ".lo", "t t t", lambda a, b, *rest: _add_with_carry(a * b, *rest))
_define_with_carry("mad", ".hi", "t t t", lambda a, b, *rest: _add_with_carry(n.multiply_high(a, b), *rest))
# The manual leaves division by zero to the machine.
define("div", INTEGERS, "t = t t", lambda a, b: where(b.eq(0), -1, _quotient(a, b)))
define("rem", INTEGERS, "t = t t", lambda a, b: where(b.eq(0), -1, a - _quotient(a, b) * b))
define("sad", INTEGERS, "t = t t t", lambda a, b, c: where(a < b, b - a, a - b) + c)
define("abs", SIGNED, "t = t", abs)
define("neg", SIGNED, "t = t", operator.neg)
define("min", INTEGERS, "t = t t", n.minimum)
define("max", INTEGERS, "t = t t", n.maximum)
define("min.relu", "s32", "t = t t", lambda a, b: n.maximum(n.minimum(a, b), 0))
define("max.relu", "s32", "t = t t", lambda a, b: n.maximum(n.maximum(a, b), 0))
define("min", "u16x2", "t = t t", on_halves(n.minimum))
define("max", "u16x2", "t = t t", on_halves(n.maximum))
define("min", "s16x2", "t = t t", on_halves(lambda a, b: n.minimum(a.view(I16), b.view(I16))))
define("max", "s16x2", "t = t t", on_halves(lambda a, b: n.maximum(a.view(I16), b.view(I16))))
for _name, _extreme in (("min", n.minimum), ("max", n.maximum)):
    define(f"{_name}.relu", "s16x2", "t = t t", on_halves(functools.partial(_rectified, _extreme)))
for _a in ("u32", "s32"):
    for _b in ("u32", "s32"):
        define(f"dp4a.{_a}", _b, "u32 = u32 u32 u32", functools.partial(_dot, _a, _b, 4, 0))
        define(f"dp2a.lo.{_a}", _b, "u32 = u32 u32 u32", functools.partial(_dot, _a, _b, 2, 0))
        define(f"dp2a.hi.{_a}", _b, "u32 = u32 u32 u32", functools.partial(_dot, _a, _b, 2, 2))

for _name, _logic in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    define(_name, "pred b16 b32", "t = t t", _logic)
    define(_name, "b64", "t = t t", lambda a, c, b, d, logic=_logic: (logic(a, b), logic(c, d)), words=True)
define("not", f"pred {BITS}", "t = t", operator.invert)
define("cnot", BITS, "t = t", lambda a: a.eq(0).to(a.type))
define("lop3", "b32", "t = t t t t", _lookup_bits)
define("shl", BITS, "t = t u32", shift_left)
define("shr", f"{BITS} u16 u32 u64", "t = t u32", shift_right, signless=True)
define("shr", SIGNED, "t = t u32", shift_right)
define("shf.l.wrap", "b32", "t = t t t", lambda a, b, c: b.intrinsic("fshl", a, c))
define("shf.r.wrap", "b32", "t = t t t", lambda a, b, c: b.intrinsic("fshr", a, c))
define("shf.l.clamp", "b32", "t = t t t", lambda a, b, c: where(c < 32, b.intrinsic("fshl", a, c), a))
define("shf.r.clamp", "b32", "t = t t t", lambda a, b, c: where(c < 32, b.intrinsic("fshr", a, c), b))
define("popc", "b32 b64", "u32 = t", n.population)
define("clz", "b32 b64", "u32 = t", n.leading_zeros)
define("brev", "b32 b64", "t = t", lambda a: a.intrinsic("bitreverse"))
define("bfind", WORDS_AND_LONGS, "u32 = t", functools.partial(_find_bit, as_shift=False))
define("bfind.shiftamt", WORDS_AND_LONGS, "u32 = t", functools.partial(_find_bit, as_shift=True))
define("fns", "b32", "t = t t t", _find_nth)
define("bfe", WORDS_AND_LONGS, "t = t u32 u32", _extract_field)
define("bfi", "b32 b64", "t = t t u32 u32", _insert_field)
define("bmsk.clamp", "b32", "t = t t", lambda start, length: shift_left(_ones(start, length), start))
define("bmsk.wrap", "b32", "t = t t", lambda start, length: _ones(start, length & 31) << start)
define("szext.clamp", "u32 s32", "t = t u32", lambda a, bits: _extend_from(a, n.minimum(bits, 32)))
define("szext.wrap", "u32 s32", "t = t u32", lambda a, bits: _extend_from(a, bits & 31))
define("prmt", "b32", "t = t t t", _permute)
for _name, _selectors in PERMUTATIONS.items():
    define(f"prmt.{_name}", "b32", "t = t t t", functools.partial(_permute_by_mode, _selectors))
