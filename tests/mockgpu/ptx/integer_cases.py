"""Integer and logic instructions, restated from the PTX ISA manual on Python's integers."""

import operator

from tests.mockgpu.ptx.frame import each, words_of

INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
WIDE = ("u32", "s32", "u64", "s64")
COUNTS = [0, 1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 0x80000001, 0xFFFFFFFF]
FIELDS = [0, 1, 5, 16, 31, 32, 33, 63, 64, 200]
RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def edges(bits):
    top = 1 << bits - 1
    mixed = [0x123456789ABCDEF1, 0xFEDCBA9876543287, 0xFFFFFFFF, 0x100000000, 0x80FF7F80]
    return [value % 2**bits for value in (0, 1, 2, 7, -1, -2, -7, top, top - 1, top + 1, 255, *mixed)]


def value(name, bits):
    """What these bits mean as this type."""
    width = int(name[1:])
    bits %= 2**width
    return bits - 2**width if name[0] == "s" and bits >> width - 1 else bits


def clamp(name, number):
    width = int(name[1:])
    lowest = -(2 ** (width - 1)) if name[0] == "s" else 0
    return max(lowest, min(number, lowest + 2**width - 1))


def typed(opcode, names, widths, function, operands=None, since=86):
    """In `widths`, t is the type, w twice as wide, n a shift count and f the place or length of a field."""
    for name in names:
        bits, (outputs, inputs) = int(name[1:]), (side.split() for side in widths.split("="))
        sizes = {"t": bits, "w": 2 * bits, "n": 32, "f": 32, "32": 32, "1": 1}
        columns = [{"n": COUNTS, "f": FIELDS, "1": [0, 1]}.get(word) or edges(sizes[word]) for word in inputs]

        def reference(*row, name=name, bits=bits, inputs=inputs):
            return function(bits, *(value(name, x) if word == "t" else x for x, word in zip(row, inputs, strict=True)))

        spelled = "=".join(" ".join(str(sizes[word]) for word in side) for side in (outputs, inputs))
        text = opcode.format(name) if ";" in opcode else f"{opcode}.{name}"
        yield each(text, spelled, columns, reference, operands, since)


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def arithmetic():
    yield from typed("add", ("s16", "s32", "s64"), "t = t t", lambda n, a, b: a + b)
    yield from typed("add", ("s64",), "t = t", lambda n, a: a - 5, "%x, %a, -5")
    yield from typed("sub", ("s16", "u32", "s64"), "t = t t", lambda n, a, b: a - b)
    yield from typed("add.sat", ("s32",), "t = t t", lambda n, a, b: clamp("s32", a + b))
    yield from typed("sub.sat", ("s32",), "t = t t", lambda n, a, b: clamp("s32", a - b))
    yield from typed("mul.lo", ("s16", "s32", "u64"), "t = t t", lambda n, a, b: a * b)
    yield from typed("mul.hi", INTEGERS, "t = t t", lambda n, a, b: a * b >> n)
    yield from typed("mul.wide", INTEGERS[:4], "w = t t", lambda n, a, b: a * b)
    yield from typed("mad.lo", ("s16", "s32", "s64"), "t = t t t", lambda n, a, b, c: a * b + c)
    yield from typed("mad.hi", WIDE, "t = t t t", lambda n, a, b, c: (a * b >> n) + c)
    yield from typed("mad.hi.sat", ("s32",), "t = t t t", lambda n, a, b, c: clamp("s32", (a * b >> n) + c))
    yield from typed("mad.wide", ("s16", "u32", "s32"), "w = t t w", lambda n, a, b, c: a * b + c)
    for kind in "us":
        for part, shift in (("lo", 0), ("hi", 16)):

            def product(n, a, b, c=0, name=f"{kind}24", shift=shift):
                return (value(name, a) * value(name, b) >> shift) + c

            yield from typed(f"mul24.{part}", [f"{kind}32"], "t = t t", product)
            yield from typed(f"mad24.{part}", [f"{kind}32"], "t = t t t", product)
    yield from typed("div", INTEGERS, "t = t t", lambda n, a, b: quotient(a, b) if b else None)
    yield from typed("rem", INTEGERS, "t = t t", lambda n, a, b: a - b * quotient(a, b) if b else None)
    yield from typed("sad", ("u32", "s32"), "t = t t t", lambda n, a, b, c: abs(a - b) + c)
    yield from typed("abs", INTEGERS[1::2], "t = t", lambda n, a: abs(a))
    yield from typed("neg", INTEGERS[1::2], "t = t", lambda n, a: -a)
    yield from typed("min", INTEGERS, "t = t t", lambda n, a, b: min(a, b))
    yield from typed("max", INTEGERS, "t = t t", lambda n, a, b: max(a, b))
    yield from typed("max.relu", ("s32",), "t = t t", lambda n, a, b: max(a, b, 0), since=90)
    for opcode, function in (("add.s16x2", operator.add), ("min.s16x2", min), ("max.u16x2", max)):

        def halves(a, b, name=opcode[4:7], function=function):
            return sum(function(value(name, a >> at), value(name, b >> at)) % 2**16 << at for at in (0, 16))

        yield each(opcode, "32 = 32 32", [edges(32)] * 2, halves, since=90)
    for code, function in {
        "add.cc.{0} %x, %a, %b; addc.cc.{0} %x, %x, %c; addc.{0} %y, 0, 0;": (
            lambda n, a, b, c: divmod((a + b) % 2**n + (a + b >> n) + c, 2**n)[::-1]
        ),
        "sub.cc.{0} %x, %a, %b; subc.cc.{0} %x, %x, %c; subc.{0} %y, 0, 0;": (
            lambda n, a, b, c: divmod((a - b) % 2**n - (a < b) - c, 2**n)[::-1]
        ),
        "mad.lo.cc.{0} %x, %a, %b, %c; madc.hi.{0} %y, %a, %b, 0;": lambda n, a, b, c: divmod(a * b + c, 2**n)[::-1],
    }.items():
        yield from typed(code, ("u32", "u64"), "t t = t t t", function)
    for opcode, count, first in (("dp4a.u32.s32", 4, 0), ("dp4a.s32.u32", 4, 0), ("dp2a.hi.s32.s32", 2, 2)):

        def dot(a, b, c, kinds=(opcode[-7], opcode[-3]), count=count, first=first):
            left = [value(f"{kinds[0]}{32 // count}", a >> 32 // count * i) for i in range(count)]
            return c + sum(x * value(f"{kinds[1]}8", b >> 8 * (first + i)) for i, x in enumerate(left))

        yield each(opcode, "32 = 32 32 32", [edges(32)] * 3, dot)


def extract(n, a, start, length, signed):
    fill = a >> min(start + length - 1, n - 1) & 1 if signed and length else 0
    return sum((a >> start + i & 1 if i < length and start + i < n else fill) << i for i in range(n))


def insert(n, a, b, start, length):
    return sum((a >> i - start & 1 if start <= i < start + length else b >> i & 1) << i for i in range(n))


def permute(n, a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if spread else byte) << 8 * i for i, (byte, spread) in enumerate(picked))


PERMUTATIONS = {
    "f4e": lambda c, i: c + i,
    "b4e": lambda c, i: (c - i) % 8,
    "rc8": lambda c, i: c,
    "ecl": max,
    "ecr": min,
    "rc16": lambda c, i: 2 * (c % 2) + i % 2,
}


def logic():
    bit_types = ("b16", "b32", "b64")
    for name in ("and", "or", "xor"):
        function = getattr(operator, f"__{name}__")
        yield from typed(name, bit_types, "t = t t", lambda n, a, b, function=function: function(a, b))
        yield each(f"{name}.pred", "1 = 1 1", [[0, 1]] * 2, function)
    yield each("not.pred", "1 = 1", [[0, 1]], operator.not_)
    yield each("mov.pred %x, -1; mov.pred %y, %a;", "1 1 = 1", [[0, 1]], lambda a: (1, a))
    yield from typed("not", bit_types, "t = t", lambda n, a: ~a)
    yield from typed("cnot", ("b32",), "t = t", lambda n, a: a == 0)
    yield from typed("lop3", ("b32",), "t = t t t", lambda n, a, b, c: (a & b | c) ^ a, "%x, %a, %b, %c, 0x1A")
    yield from typed("shl", bit_types, "t = t n", lambda n, a, b: a << min(b, n))
    yield from typed("shr", INTEGERS, "t = t n", lambda n, a, b: a >> min(b, n))
    yield from typed("shf.l.wrap", ("b32",), "t = t t n", lambda n, a, b, c: (b << 32 | a) << c % 32 >> 32)
    yield from typed("shf.l.clamp", ("b32",), "t = t t n", lambda n, a, b, c: (b << 32 | a) << min(c, 32) >> 32)
    yield from typed("shf.r.wrap", ("b32",), "t = t t n", lambda n, a, b, c: (b << 32 | a) >> c % 32)
    yield from typed("shf.r.clamp", ("b32",), "t = t t n", lambda n, a, b, c: (b << 32 | a) >> min(c, 32))
    yield from typed("popc", bit_types[1:], "32 = t", lambda n, a: a.bit_count())
    yield from typed("clz", bit_types[1:], "32 = t", lambda n, a: n - a.bit_length())
    yield from typed("brev", bit_types[1:], "t = t", lambda n, a: int(f"{a:0{n}b}"[::-1], 2))
    yield from typed("bfind", WIDE, "32 = t", lambda n, a: max(a, ~a).bit_length() - 1)
    yield from typed("bfind.shiftamt", ("u32", "u64"), "32 = t", lambda n, a: n - a.bit_length() if a else -1)
    yield from typed("bfe", WIDE[::2], "t = t f f", lambda *row: extract(*row, signed=False))
    yield from typed("bfe", WIDE[1::2], "t = t f f", lambda *row: extract(*row, signed=True))
    yield from typed("bfi", bit_types[1:], "t = t t f f", insert)
    yield from typed("bmsk.clamp", ("b32",), "t = f f", lambda n, a, b: insert(n, -1, 0, a, b))
    yield from typed("bmsk.wrap", ("b32",), "t = f f", lambda n, a, b: insert(n, -1, 0, a % 32, b % 32))
    yield from typed("szext.clamp", ("s32",), "t = t f", lambda n, a, b: extract(n, a, 0, b, signed=True))
    yield from typed("szext.wrap", ("u32",), "t = t f", lambda n, a, b: a % 2 ** (b % 32))
    yield from typed("prmt", ("b32",), "t = t t t", permute)
    for mode, pick in PERMUTATIONS.items():

        def by_mode(n, a, b, c, pick=pick):
            return permute(n, a, b, sum(pick(c % 4, i) << 4 * i for i in range(4)))

        yield from typed(f"prmt.{mode}", ("b32",), "t = t t t", by_mode)
    yield from typed("selp", bit_types, "t = t t 1", lambda n, a, b, c: a if c else b)
    yield each("slct.b32.s32", "32 = 32 32 32", [edges(32)] * 3, lambda a, b, c: b if c >> 31 else a)
    for relation, holds in RELATIONS.items():
        names = INTEGERS if relation == "lt" else ("s32", "u64")
        yield from typed(f"setp.{relation}", names, "1 = t t", lambda n, a, b, holds=holds: holds(a, b))
    yield from typed("setp.hs", ("u32",), "1 = t t", lambda n, a, b: a >= b)
    yield from typed(
        "setp.lt.and",
        ("s32",),
        "1 1 = t t 1",
        lambda n, a, b, c: (a < b and not c, a >= b and not c),
        "%x|%y, %a, %b, !%c",
    )
    yield from typed("set.gt.xor.u32", ("s32",), "t = t t 1", lambda n, a, b, c: -((a > b) ^ c))
    yield from typed("set.eq.f32", ("s64",), "32 = t t", lambda n, a, b: 0x3F800000 * (a == b))
    for bits in (16, 32):
        yield each(
            f"mov.b{2 * bits} %x, {{%a, %b}};",
            f"{2 * bits} = {bits} {bits}",
            [edges(bits)] * 2,
            lambda a, b, bits=bits: b << bits | a,
        )
        yield each(
            f"mov.b{2 * bits} {{%x, %y}}, %a;",
            f"{bits} {bits} = {2 * bits}",
            [edges(2 * bits)],
            lambda a, bits=bits: (a, a >> bits),
        )
    yield each("mov.b64 {_, %x, _, %y}, %a;", "16 16 = 64", [edges(64)], lambda a: (a >> 16, a >> 48))
    yield each(
        "mov.b64 %x, {%a, %b, %b, %a};", "64 = 16 16", [edges(16)] * 2, lambda a, b: a * (1 + 2**48) + b * 0x100010000
    )
    for pair in words_of("u32.u8 s32.s8 s16.s8 u32.s16 s64.s32 u64.u32 u64.s16 u16.u64 s8.s32 u8.u32 u32.u64"):
        yield from resize(pair, "")
    for pair in words_of("s8.s32 u8.s32 u16.u32 s32.u32 u32.s64 s32.s64 s64.u64 u64.s16"):
        yield from resize(pair, ".sat")


def resize(pair, saturation):
    """The registers are wider than most of these types, so the result's extension shows too."""
    target, source = pair.split(".")
    fit = clamp if saturation else value
    widths = [max(32, int(name[1:])) for name in (target, source)]
    yield each(
        f"cvt{saturation}.{pair}",
        "{} = {}".format(*widths),
        [edges(widths[1])],
        lambda a: fit(target, value(source, a)),
    )
