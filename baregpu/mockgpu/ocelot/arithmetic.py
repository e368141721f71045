"""Rules for integers and floats, which gpuocelot evaluates with C's operators."""

from baregpu.mockgpu.ocelot.rules import FLOAT, LETTERS, Unsupported, in_registers, is_literal, rule

# Integers.


@rule(r"(shl|shr)\.([usb])(16|32|64)", 3)
def _shift(verb: str, sign: str, bits: str, d: str, a: str, b: str) -> str:
    """It shifts by the width as C does, so by nothing."""
    opcode, t = f"{verb}.{sign}{bits}", f"#{LETTERS[bits]}0"
    if b.isdigit() and int(b) < int(bits):
        return f"{opcode} {d}, {a}, {b}"
    count = f"mov.u32 #w1, {b}; min.u32 #w2, #w1, {int(bits) - 1}"
    if sign == "s":
        return f"{count}; {opcode} {d}, {a}, #w2"
    return f"{count}; {opcode} {t}, {a}, #w2; setp.eq.u32 #p0, #w1, #w2; selp.b{bits} {d}, {t}, 0, #p0"


@rule(r"shf\.([lr])\.(wrap|clamp)\.b32", 4)
def _funnel_shift(direction: str, mode: str, d: str, a: str, b: str, c: str) -> str:
    load, a, b, c = in_registers("b32", a, b, c)
    count = f"and.b32 #w0, {c}, 31" if mode == "wrap" else f"min.u32 #w0, {c}, 32"
    shift = "shl.b64 #d0, #d0, #w0; shr.u64 #d0, #d0, 32" if direction == "l" else "shr.u64 #d0, #d0, #w0"
    return f"{load} mov.b64 #d0, {{{a}, {b}}}; {count}; {shift}; cvt.u32.u64 {d}, #d0"


@rule(r"bfe\.([us])(32|64)", 4)
def _extract_bits(sign: str, bits: str, d: str, a: str, start: str, length: str) -> str:
    """It makes its mask in 32 bits."""
    if not (start.isdigit() and length.isdigit() and 0 < int(length) <= int(bits) - int(start)):
        raise Unsupported(f"bfe.{sign}{bits} of a field that is not constant, or not inside the value")
    t, rest = f"#{LETTERS[bits]}0", int(bits) - int(length)
    return f"shl.b{bits} {t}, {a}, {rest - int(start)}; shr.{sign}{bits} {d}, {t}, {rest}"


@rule(r"prmt\.b32", 4)
def _permute(d: str, a: str, b: str, selector: str) -> str:
    if not is_literal(selector):
        raise Unsupported("prmt.b32 with a selector that is not constant")
    load, a, b = in_registers("b32", a, b)
    text, choices = f"{load} mov.b32 #w1, 0;", int(selector.rstrip("U"), 0)
    for place in range(4):
        choice = choices >> 4 * place
        take = "shr.s32 #w0, #w0, 31" if choice & 8 else "shr.u32 #w0, #w0, 24"
        text += f"shl.b32 #w0, {b if choice & 4 else a}, {24 - 8 * (choice & 3)}; {take}; and.b32 #w0, #w0, 255;"
        text += f"shl.b32 #w0, #w0, {8 * place}; or.b32 #w1, #w1, #w0;"
    return f"{text} mov.b32 {d}, #w1"


@rule(r"mad\.wide\.([us])(16|32)", 4)
def _wide_multiply_add(sign: str, bits: str, d: str, a: str, b: str, c: str) -> str:
    """It takes a constant addend for a narrow one."""
    load, c = in_registers(f"b{2 * int(bits)}", c) if is_literal(c) else ("", c)
    return f"{load} mad.wide.{sign}{bits} {d}, {a}, {b}, {c}"


@rule(r"mul\.hi\.([us])64", 3)
def _high_product(sign: str, d: str, a: str, b: str) -> str:
    """From the four products of halves."""
    load, a, b = in_registers("b64", a, b)
    signed = f"""shr.s64 #d1, {a}, 63; and.b64 #d1, #d1, {b}; sub.s64 #d0, #d0, #d1;
        shr.s64 #d1, {b}, 63; and.b64 #d1, #d1, {a}; sub.s64 #d0, #d0, #d1;"""
    return f"""{load} mov.b64 {{#w0, #w1}}, {a}; mov.b64 {{#w2, #w3}}, {b};
        mul.wide.u32 #d0, #w0, #w2; shr.u64 #d0, #d0, 32; mad.wide.u32 #d1, #w1, #w2, #d0;
        and.b64 #d0, #d1, 4294967295; mad.wide.u32 #d2, #w0, #w3, #d0;
        shr.u64 #d1, #d1, 32; shr.u64 #d2, #d2, 32; add.s64 #d0, #d1, #d2; mad.wide.u32 #d0, #w1, #w3, #d0;
        {signed if sign == "s" else ""} mov.b64 {d}, #d0"""


# Floats.

_OPPOSITES = {"ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "neu": "eq"}


@rule(rf"setp\.(ltu|leu|gtu|geu|neu|equ|ne)\.({FLOAT})", 3)
def _compare(test: str, kind: str, d: str, a: str, b: str) -> str:
    """It takes each unordered test for the ordered one, and ne for neu."""
    if test in _OPPOSITES:
        return f"setp.{_OPPOSITES[test]}.{kind} #p0, {a}, {b}; not.pred {d}, #p0"
    differ = f"setp.lt.{kind} #p0, {a}, {b}; setp.gt.{kind} #p1, {a}, {b}"
    return f"{differ}; or.pred {d}, #p0, #p1" if test == "ne" else f"{differ}; or.pred #p0, #p0, #p1; not.pred {d}, #p0"


@rule(r"abs\.f(32|64)", 2)
def _magnitude(bits: str, d: str, a: str) -> str:
    """It leaves the sign of -0."""
    load, a = in_registers(f"f{bits}", a)
    return f"{load} and.b{bits} {d}, {a}, {(1 << int(bits) - 1) - 1}"


@rule(r"(min|max)(\.NaN)?\.f(32|64)", 3)
def _extreme(verb: str, keeps_nan: str | None, bits: str, d: str, a: str, b: str) -> str:
    """It has no .NaN, and does not order the zeros."""
    load, a, b = in_registers(f"f{bits}", a, b)
    t, u = (f"#{LETTERS[bits]}{number}" for number in range(2))
    nan = f"setp.nan.f{bits} #p0, {a}, {b}; selp.b{bits} {t}, {(1 << int(bits) - 1) - 1}, {t}, #p0;"
    return f"""{load} {verb}.f{bits} {t}, {a}, {b}; {"or" if verb == "min" else "and"}.b{bits} {u}, {a}, {b};
        setp.eq.f{bits} #p0, {a}, {b}; selp.b{bits} {t}, {u}, {t}, #p0; {nan if keeps_nan else ""}
        mov.b{bits} {d}, {t}"""


@rule(r"(?:fma|mad)\.rn\.f32", 4)
def _fused_multiply_add(d: str, a: str, b: str, c: str) -> str:
    """It rounds the product. In double that is exact, and a sum rounded to odd then rounds right to single.

    Knuth's two-sum gives the error of the sum. If there is one, the sum is cut towards zero, and its last bit set.
    """
    load, a, b, c = in_registers("f32", a, b, c)
    return f"""{load} cvt.f64.f32 #d0, {a}; cvt.f64.f32 #d1, {b}; mul.rn.f64 #d0, #d0, #d1; cvt.f64.f32 #d1, {c};
        add.rn.f64 #d2, #d0, #d1; sub.rn.f64 #d3, #d2, #d0; sub.rn.f64 #d4, #d2, #d3;
        sub.rn.f64 #d0, #d0, #d4; sub.rn.f64 #d1, #d1, #d3; add.rn.f64 #d0, #d0, #d1;
        setp.lt.f64 #p0, #d0, 0d0000000000000000; setp.gt.or.f64 #p0, #d0, 0d0000000000000000, #p0;
        xor.b64 #d0, #d0, #d2; shr.s64 #d0, #d0, 63; add.s64 #d0, #d0, #d2; or.b64 #d0, #d0, 1;
        selp.b64 #d2, #d0, #d2, #p0; cvt.rn.f32.f64 {d}, #d2"""


@rule(r"cvt\.(r[nzmp]i)\.([us])(8|16|32|64)\.f(32|64)", 2)
def _to_integer(mode: str, sign: str, bits: str, source: str, d: str, a: str) -> str:
    """It overflows at exactly the first power of two that does not fit, and makes 0 of every NaN."""
    opcode, power = f"cvt.{mode}.{sign}{bits}.f{source}", int(bits) - (sign == "s")
    if (mode, source) == ("rni", "64"):
        raise Unsupported(f"the instruction {opcode}, which it rounds in single precision")
    load, a = in_registers(f"f{source}", a)
    limit = f"0f{127 + power << 23:08X}" if source == "32" else _double(power)
    of_nan = (-1 if sign == "s" else 1) << int(bits) - 1 if "64" in (bits, source) else 0
    return f"""{load} {opcode} #d0, {a};
        setp.ge.f{source} #p0, {a}, {limit}; selp.b64 #d0, {(1 << power) - 1}, #d0, #p0;
        setp.nan.f{source} #p0, {a}, {a}; selp.b64 #d0, {of_nan}, #d0, #p0; cvt.{sign}{bits}.{sign}64 {d}, #d0"""


# It has no float16. baregpu computes in float32, so signs, conversions and comparisons are enough.


def _widened(d: str, a: str) -> str:
    """Moved to a float32's place, the bits are 2^-112 of the value."""
    return f"""cvt.u32.u16 #w0, {a}; and.b32 #w1, #w0, 0x7FFF; shl.b32 #w1, #w1, 13;
        mul.rn.f32 #w2, #w1, 0f77800000; or.b32 #w3, #w1, 0x7F800000;
        setp.ge.u32 #p0, #w1, 0x0F800000; selp.b32 #w2, #w3, #w2, #p0;
        and.b32 #w0, #w0, 0x8000; shl.b32 #w0, #w0, 16; or.b32 {d}, #w2, #w0;"""


@rule(r"(neg|abs)\.f16", 2)
def _sign_of_half(verb: str, d: str, a: str) -> str:
    return f"xor.b16 {d}, {a}, 0x8000" if verb == "neg" else f"and.b16 {d}, {a}, 0x7FFF"


@rule(r"cvt\.f(32|64)\.f16", 2)
def _from_half(bits: str, d: str, a: str) -> str:
    return _widened(d, a) if bits == "32" else f"{_widened('#w6', a)} cvt.f64.f32 {d}, #w6"


@rule(r"cvt\.(r[nzmp]i)\.([us])(8|16|32|64)\.f16", 2)
def _half_to_integer(mode: str, sign: str, bits: str, d: str, a: str) -> str:
    return _widened("#w6", a) + _to_integer(mode, sign, bits, "32", d, "#w6")


@rule(r"setp\.(eq|neu?|equ|[lg][te]u?|num|nan)\.f16", 3)
def _compare_halves(test: str, d: str, a: str, b: str) -> str:
    wrong = test in (*_OPPOSITES, "equ", "ne")
    comparison = _compare(test, "f32", d, "#w6", "#w7") if wrong else f"setp.{test}.f32 {d}, #w6, #w7"
    return _widened("#w6", a) + _widened("#w7", b) + comparison


@rule(r"cvt\.rn\.f16\.(f32|f64|[us](?:8|16|32|64))", 2)
def _to_half(source: str, d: str, a: str) -> str:
    """From a double, which holds every source that stays finite. Adding 2^42 of its power of two rounds it."""
    widen = {"f64": "mov.f64", "f32": "cvt.f64.f32"}.get(source, f"cvt.rn.f64.{source}")
    return f"""{widen} #d0, {a}; and.b64 #d1, #d0, 0x7FFFFFFFFFFFFFFF; min.f64 #d1, #d1, {_double(16)};
        and.b64 #d2, #d1, 0x7FF0000000000000; max.f64 #d2, #d2, {_double(-14)}; mul.rn.f64 #d2, #d2, {_double(42)};
        add.rn.f64 #d1, #d1, #d2; sub.rn.f64 #d1, #d1, #d2; mul.rn.f64 #d1, #d1, {_double(-112)};
        cvt.rn.f32.f64 #w0, #d1; shr.u32 #w0, #w0, 13;
        shr.u64 #d1, #d0, 48; cvt.u32.u64 #w1, #d1; and.b32 #w1, #w1, 0x8000; or.b32 #w0, #w0, #w1;
        setp.nan.f64 #p0, #d0, #d0; selp.b32 #w0, 0x7FFF, #w0, #p0; cvt.u16.u32 {d}, #w0"""


def _double(power: int) -> str:
    return f"0d{1023 + power << 52:016X}"
