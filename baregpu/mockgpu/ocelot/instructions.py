"""Each instruction as gpuocelot runs it right: as it is, as a sequence with exactly its result, or not at all.

gpuocelot evaluates with C's operators, which differ from PTX's at the edges. Comments give its behaviour at b16039dc.
"""

import re
from collections.abc import Callable

TEMPORARIES = [
    ".reg .pred %ocelot_p<4>;",
    ".reg .b16 %ocelot_h<12>;",
    ".reg .b32 %ocelot_w<12>;",
    ".reg .b64 %ocelot_d<12>;",
    ".reg .b64 %ocelot_address;",
]
EXCHANGE = ".shared .align 8 .b8 ocelot_exchange[8192];"
"""For shuffles: each thread's value, and whether it is there."""

_LETTERS = {"16": "h", "32": "w", "64": "d"}
_FIRST_FOR_LITERALS = 8
_INTEGER = r"[us](?:16|32|64)"
_BITS = r"[usb](?:16|32|64)"
_FLOAT = r"f(?:32|64)"
_DATA = r"(?:[usb](?:8|16|32|64)|f32|f64)"
_FLOAT_LITERAL = re.compile(r"0[fFdD]([0-9a-fA-F]{8,16})")

UNCHANGED = re.compile(
    "|".join(
        [
            rf"(?:add|sub|div|rem|min|max|mul\.lo|mad\.lo)\.{_INTEGER}",
            r"(?:mul|mad)\.(?:wide|hi)\.[us](?:16|32)",
            r"(?:neg|abs)\.s(?:16|32|64)",
            rf"(?:add|sub|mul)(?:\.rn)?\.{_FLOAT}",
            rf"(?:div|sqrt|rcp)\.rn\.{_FLOAT}",
            rf"(?:neg|copysign)\.{_FLOAT}",
            r"(?:ex2|lg2|sin|cos|rcp|sqrt|rsqrt|div)\.approx(?:\.ftz)?\.f32",
            r"(?:and|or|xor|not)\.(?:pred|b16|b32|b64)",
            r"(?:popc|clz|brev)\.b(?:32|64)",
            rf"(?:mov|selp)\.(?:{_BITS}|{_FLOAT})",
            rf"setp\.(?:eq|ne|lt|le|gt|ge)(?:\.(?:and|or|xor))?\.{_BITS}",
            rf"setp\.(?:eq|lt|le|gt|ge|num|nan)(?:\.(?:and|or|xor))?\.{_FLOAT}",
            r"cvt\.[us](?:8|16|32|64)\.[us](?:8|16|32|64)",
            rf"cvt\.rn\.{_FLOAT}\.[us](?:8|16|32|64)",
            r"cvt\.(?:f64\.f32|rn\.f32\.f64|r[nzmp]i\.f32\.f32)",
            r"cvta\.(?:to\.)?(?:shared|local)\.u64",
            r"atom\.(?:global|shared)\.(?:add\.(?:u32|s32|u64|f32)|(?:min|max)\.[us]32|(?:and|or|xor|exch|cas)\.b32)",
            r"bra(?:\.uni)?|ret|exit|trap|membar\.(?:cta|gl|sys)",
        ]
    )
)


class Unsupported(Exception):
    """Its text completes "gpuocelot cannot run ..."."""


Rule = Callable[..., str]
_RULES: list[tuple[re.Pattern[str], int, Rule]] = []


def rule(pattern: str, operands: int) -> Callable[[Rule], Rule]:
    """The function gets the pattern's groups and then the operands. It writes the destination last.

    In its text, #p, #h, #w and #d with a digit are temporaries: predicates, and 16, 32 and 64 bits.
    """

    def register(function: Rule) -> Rule:
        _RULES.append((re.compile(pattern), operands, function))
        return function

    return register


def is_known(opcode: str) -> bool:
    return bool(UNCHANGED.fullmatch(opcode)) or any(pattern.fullmatch(opcode) for pattern, _, _ in _RULES)


def translate(opcode: str, operands: list[str]) -> list[str]:
    if re.search(r"\.[usb]\d+$", opcode):
        operands = [_FLOAT_LITERAL.sub(r"0x\1", text) if text[0] in "0{" else text for text in operands]
    text = f"{opcode} {', '.join(operands)}" if UNCHANGED.fullmatch(opcode) else None
    for pattern, count, function in _RULES:
        if text is None and (match := pattern.fullmatch(opcode)) and count == len(operands):
            text = function(*match.groups(), *operands)
    if text is None:
        raise Unsupported(f"{opcode} with {len(operands)} operands")
    return [f"{line.strip()};" for line in text.replace("#", "%ocelot_").split(";") if line.strip()]


def _is_literal(operand: str) -> bool:
    return operand[0] in "-0123456789"


def _in_registers(kind: str, *operands: str) -> tuple[str, ...]:
    """Code that loads the operands, and then their registers. Sequences use each operand with several types."""
    names = [f"#{_LETTERS[kind[1:]]}{_FIRST_FOR_LITERALS + number}" for number in range(len(operands))]
    return "".join(f"mov.{kind} {name}, {operand};" for name, operand in zip(names, operands, strict=True)), *names


# Memory and control.


@rule(rf"(ld|st)(?:\.volatile)?(\.global|\.shared|\.local|\.param|\.const)?(?:\.nc)?(?:\.v[248])?\.({_DATA})", 2)
def _access(verb: str, space: str | None, kind: str, first: str, second: str) -> str:
    """It has no vectors of 32 bytes, and wants a register for an element. .const variables lie in global memory."""
    values, place = (first, second) if verb == "ld" else (second, first)
    opcode, size = f"{verb}{'.global' if space == '.const' else space or ''}.{kind}", int(kind[1:]) // 8
    address = re.fullmatch(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\d+)\s*)?\]", place)
    if address is None:
        raise Unsupported(f"the address {place[:80]}")
    base, offset = address[1], int(address[2] or 0)
    elements = [element.strip() for element in values.strip("{}").split(",")]
    if verb == "ld" and base in elements[:-1]:
        raise Unsupported("a vector load that overwrites its own address")
    text = ""
    for number, element in enumerate(elements):
        place = f"[{base}+{offset + number * size}]"
        if verb == "st" and _is_literal(element):
            load, element = _in_registers(kind if size > 1 else "b16", element)
            text += load
        if element != "_":
            text += f"{opcode} {element}, {place};" if verb == "ld" else f"{opcode} {place}, {element};"
    return text


@rule(r"cvta\.(?:to\.)?(?:global|const)\.u64", 2)
def _generic_address(d: str, a: str) -> str:
    return f"mov.u64 {d}, {a}"


@rule(r"bar\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?", 1)
def _barrier(number: str) -> str:
    if number != "0":
        raise Unsupported(f"the named barrier {number[:80]}")
    return "bar.sync 0"


@rule(r"mov\.pred", 2)
def _move_predicate(d: str, a: str) -> str:
    if _is_literal(a):
        return f"mov.u32 #w0, {a}; setp.ne.u32 {d}, #w0, 0"
    return f"or.pred {d}, {a}, {a}"


_SHUFFLE_LANES = {
    "up": "sub.s32 #w4, #w1, #w2; setp.ge.s32 #p0, #w4, #w5",
    "down": "add.s32 #w4, #w1, #w2; setp.le.s32 #p0, #w4, #w5",
    "bfly": "xor.b32 #w4, #w1, #w2; setp.le.s32 #p0, #w4, #w5",
    "idx": "and.b32 #w4, #w2, #w7; or.b32 #w4, #w4, #w6; setp.le.s32 #p0, #w4, #w5",
}


@rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32", 5)
def _shuffle(mode: str, d: str, a: str, b: str, c: str, members: str) -> str:
    """Its own shfl gives zeros, so values go through shared memory.

    It runs each instruction for all of a block's converged threads before the next, so that needs no barrier.
    Should a member be elsewhere, the kernel traps.
    """
    load, a, b, c, members = _in_registers("b32", a, b, c, members)
    d, _, in_range = d.partition("|")
    return f"""{load}
        mov.u32 #w0, %tid.z; mov.u32 #w1, %ntid.y; mov.u32 #w2, %tid.y; mad.lo.u32 #w0, #w0, #w1, #w2;
        mov.u32 #w1, %ntid.x; mov.u32 #w2, %tid.x; mad.lo.u32 #w0, #w0, #w1, #w2;
        and.b32 #w1, #w0, 31; and.b32 #w2, {b}, 31;
        shr.u32 #w3, {c}, 8; and.b32 #w3, #w3, 31; not.b32 #w7, #w3; and.b32 #w6, #w1, #w3;
        and.b32 #w5, {c}, 31; and.b32 #w5, #w5, #w7; or.b32 #w5, #w5, #w6;
        {_SHUFFLE_LANES[mode]}; selp.b32 #w4, #w4, #w1, #p0;
        sub.s32 #w2, #w0, #w1; add.s32 #w2, #w2, #w4;
        mov.u64 #d0, ocelot_exchange; mad.wide.u32 #d1, #w0, 8, #d0; mad.wide.u32 #d2, #w2, 8, #d0;
        mov.u32 #w5, 0; mov.u32 #w6, 1;
        st.shared.u32 [#d2+4], #w5; st.shared.u32 [#d1], {a}; st.shared.u32 [#d1+4], #w6;
        ld.shared.u32 #w3, [#d2]; ld.shared.u32 #w5, [#d2+4];
        shr.u32 #w6, {members}, #w4; and.b32 #w6, #w6, 1; setp.gt.u32 #p1, #w6, #w5; @#p1 trap;
        {f"or.pred {in_range}, #p0, #p0;" if in_range else ""} mov.b32 {d}, #w3"""


# Integers.


@rule(r"(shl|shr)\.([usb])(16|32|64)", 3)
def _shift(verb: str, sign: str, bits: str, d: str, a: str, b: str) -> str:
    """It shifts by the width as C does, so by nothing."""
    opcode, t = f"{verb}.{sign}{bits}", f"#{_LETTERS[bits]}0"
    if b.isdigit() and int(b) < int(bits):
        return f"{opcode} {d}, {a}, {b}"
    count = f"mov.u32 #w1, {b}; min.u32 #w2, #w1, {int(bits) - 1}"
    if sign == "s":
        return f"{count}; {opcode} {d}, {a}, #w2"
    return f"{count}; {opcode} {t}, {a}, #w2; setp.eq.u32 #p0, #w1, #w2; selp.b{bits} {d}, {t}, 0, #p0"


@rule(r"shf\.([lr])\.(wrap|clamp)\.b32", 4)
def _funnel_shift(direction: str, mode: str, d: str, a: str, b: str, c: str) -> str:
    load, a, b, c = _in_registers("b32", a, b, c)
    count = f"and.b32 #w0, {c}, 31" if mode == "wrap" else f"min.u32 #w0, {c}, 32"
    shift = "shl.b64 #d0, #d0, #w0; shr.u64 #d0, #d0, 32" if direction == "l" else "shr.u64 #d0, #d0, #w0"
    return f"{load} mov.b64 #d0, {{{a}, {b}}}; {count}; {shift}; cvt.u32.u64 {d}, #d0"


@rule(r"bfe\.([us])(32|64)", 4)
def _extract_bits(sign: str, bits: str, d: str, a: str, start: str, length: str) -> str:
    """It makes its mask in 32 bits."""
    if not (start.isdigit() and length.isdigit() and 0 < int(length) <= int(bits) - int(start)):
        raise Unsupported(f"bfe.{sign}{bits} of a field that is not constant, or not inside the value")
    t, rest = f"#{_LETTERS[bits]}0", int(bits) - int(length)
    return f"shl.b{bits} {t}, {a}, {rest - int(start)}; shr.{sign}{bits} {d}, {t}, {rest}"


@rule(r"prmt\.b32", 4)
def _permute(d: str, a: str, b: str, selector: str) -> str:
    if not _is_literal(selector):
        raise Unsupported("prmt.b32 with a selector that is not constant")
    load, a, b = _in_registers("b32", a, b)
    text, choices = f"{load} mov.b32 #w1, 0;", int(selector.rstrip("U"), 0)
    for place in range(4):
        choice = choices >> 4 * place
        take = "shr.s32 #w0, #w0, 31" if choice & 8 else "shr.u32 #w0, #w0, 24"
        text += f"shl.b32 #w0, {b if choice & 4 else a}, {24 - 8 * (choice & 3)}; {take}; and.b32 #w0, #w0, 255;"
        text += f"shl.b32 #w0, #w0, {8 * place}; or.b32 #w1, #w1, #w0;"
    return f"{text} mov.b32 {d}, #w1"


@rule(r"mul\.hi\.([us])64", 3)
def _high_product(sign: str, d: str, a: str, b: str) -> str:
    """From the four products of halves."""
    load, a, b = _in_registers("b64", a, b)
    signed = f"""shr.s64 #d1, {a}, 63; and.b64 #d1, #d1, {b}; sub.s64 #d0, #d0, #d1;
        shr.s64 #d1, {b}, 63; and.b64 #d1, #d1, {a}; sub.s64 #d0, #d0, #d1;"""
    return f"""{load} mov.b64 {{#w0, #w1}}, {a}; mov.b64 {{#w2, #w3}}, {b};
        mul.wide.u32 #d0, #w0, #w2; shr.u64 #d0, #d0, 32; mad.wide.u32 #d1, #w1, #w2, #d0;
        and.b64 #d0, #d1, 4294967295; mad.wide.u32 #d2, #w0, #w3, #d0;
        shr.u64 #d1, #d1, 32; shr.u64 #d2, #d2, 32; add.s64 #d0, #d1, #d2; mad.wide.u32 #d0, #w1, #w3, #d0;
        {signed if sign == "s" else ""} mov.b64 {d}, #d0"""


# Floats.

_OPPOSITES = {"ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "neu": "eq"}


@rule(rf"setp\.(ltu|leu|gtu|geu|neu|equ|ne)\.({_FLOAT})", 3)
def _compare(test: str, kind: str, d: str, a: str, b: str) -> str:
    """It takes each unordered test for the ordered one, and ne for neu."""
    if test in _OPPOSITES:
        return f"setp.{_OPPOSITES[test]}.{kind} #p0, {a}, {b}; not.pred {d}, #p0"
    differ = f"setp.lt.{kind} #p0, {a}, {b}; setp.gt.{kind} #p1, {a}, {b}"
    return f"{differ}; or.pred {d}, #p0, #p1" if test == "ne" else f"{differ}; or.pred #p0, #p0, #p1; not.pred {d}, #p0"


@rule(r"abs\.f(32|64)", 2)
def _magnitude(bits: str, d: str, a: str) -> str:
    """It leaves the sign of -0."""
    load, a = _in_registers(f"f{bits}", a)
    return f"{load} and.b{bits} {d}, {a}, {(1 << int(bits) - 1) - 1}"


@rule(r"(min|max)(\.NaN)?\.f(32|64)", 3)
def _extreme(verb: str, keeps_nan: str | None, bits: str, d: str, a: str, b: str) -> str:
    """It has no .NaN, and does not order the zeros."""
    load, a, b = _in_registers(f"f{bits}", a, b)
    t, u = (f"#{_LETTERS[bits]}{number}" for number in range(2))
    nan = f"setp.nan.f{bits} #p0, {a}, {b}; selp.b{bits} {t}, {(1 << int(bits) - 1) - 1}, {t}, #p0;"
    return f"""{load} {verb}.f{bits} {t}, {a}, {b}; {"or" if verb == "min" else "and"}.b{bits} {u}, {a}, {b};
        setp.eq.f{bits} #p0, {a}, {b}; selp.b{bits} {t}, {u}, {t}, #p0; {nan if keeps_nan else ""}
        mov.b{bits} {d}, {t}"""


@rule(r"(?:fma|mad)\.rn\.f32", 4)
def _fused_multiply_add(d: str, a: str, b: str, c: str) -> str:
    """It rounds the product. In double that is exact, and a sum rounded to odd then rounds right to single.

    Knuth's two-sum gives the error of the sum. If there is one, the sum is cut towards zero, and its last bit set.
    """
    load, a, b, c = _in_registers("f32", a, b, c)
    return f"""{load} cvt.f64.f32 #d0, {a}; cvt.f64.f32 #d1, {b}; mul.rn.f64 #d0, #d0, #d1; cvt.f64.f32 #d1, {c};
        add.rn.f64 #d2, #d0, #d1; sub.rn.f64 #d3, #d2, #d0; sub.rn.f64 #d4, #d2, #d3;
        sub.rn.f64 #d0, #d0, #d4; sub.rn.f64 #d1, #d1, #d3; add.rn.f64 #d0, #d0, #d1;
        setp.lt.f64 #p0, #d0, 0d0000000000000000; setp.gt.or.f64 #p0, #d0, 0d0000000000000000, #p0;
        xor.b64 #d0, #d0, #d2; shr.s64 #d0, #d0, 63; add.s64 #d0, #d0, #d2; or.b64 #d0, #d0, 1;
        selp.b64 #d2, #d0, #d2, #p0; cvt.rn.f32.f64 {d}, #d2"""


@rule(r"cvt\.(r[zmp]i)\.([us])(8|16|32|64)\.f(32|64)|cvt\.(rni)\.([us])(8|16|32|64)\.f(32)", 2)
def _to_integer(*parts: str | None) -> str:
    """At exactly the first power of two that does not fit, it overflows instead of saturating."""
    mode, sign, bits, source, d, a = filter(None, parts)
    load, a = _in_registers(f"f{source}", a)
    opcode, power = f"cvt.{mode}.{sign}{bits}.f{source}", int(bits) - (sign == "s")
    if int(bits) < 32:
        return f"{load} {opcode} {d}, {a}"
    limit = f"0f{127 + power << 23:08X}" if source == "32" else f"0d{1023 + power << 52:016X}"
    t, greatest = f"#{_LETTERS[bits]}0", hex((1 << power) - 1)
    return f"{load} {opcode} {t}, {a}; setp.ge.f{source} #p0, {a}, {limit}; selp.b{bits} {d}, {greatest}, {t}, #p0"
