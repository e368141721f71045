"""Float instructions and conversions, restated from the PTX ISA manual on exact fractions."""

import math
import operator
from fractions import Fraction

from tests.mockgpu.ptx import exact
from tests.mockgpu.ptx.exact import FORMATS
from tests.mockgpu.ptx.frame import each, words_of
from tests.mockgpu.ptx.integer_cases import RELATIONS, clamp, edges, value

MODES = ("rn", "rz", "rm", "rp")
TO_WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
EXACT = {
    "add": (2, lambda mode, a, b: exact.add(a, b, mode)),
    "sub": (2, lambda mode, a, b: exact.add(a, -b, mode)),
    "mul": (2, lambda mode, a, b: exact.multiply(a, b)),
    "fma": (3, lambda mode, a, b, c: exact.add(exact.multiply(a, b), c, mode)),
    "mad": (3, lambda mode, a, b, c: exact.add(exact.multiply(a, b), c, mode)),
    "div": (2, lambda mode, a, b: exact.divide(a, b)),
    "rcp": (1, lambda mode, a: exact.divide(Fraction(1), a)),
    "sqrt": (1, lambda mode, a: exact.root(a)),
    "abs": (1, lambda mode, a: abs(a)),
    "neg": (1, lambda mode, a: -a),
}


def finish(form, x, words):
    if "sat" in words:
        x = min(x, 1) if x > 0 else 0.0
    if "relu" in words and x <= 0:
        x = 0.0
    bits = form.round(x, next((word for word in words if word in MODES), "rn"))
    if "satfinite" in words and bits & form.sign - 1 == form.infinity:
        bits -= 1
    return form.flush(bits) if "ftz" in words else bits


def extreme(words, a, b):
    numbers = [x for x in (a, b) if x == x]
    if len(numbers) < (2 if "NaN" in words else 1):
        return math.nan
    return (min if words[0] == "min" else max)(numbers, key=lambda x: (x, x == 0 and math.copysign(1, x)))


def operation(opcode, since=86, more=()):
    words = opcode.split(".")
    form, lanes = FORMATS[words[-1].removesuffix("x2")], 1 + words[-1].endswith("x2")
    arity, function = EXACT.get(words[0]) or (2, lambda mode, a, b: extreme(words, a, b))

    def one(*row):
        values = [form.value(bits, "ftz" in words) for bits in row]
        result = function(next((word for word in words if word in MODES), "rn"), *values)
        if words[0] in ("abs", "neg") and result != result:
            return form.any_nan() if lanes == 1 else None
        if words[0] in ("mul", "fma") and "ftz" in words and form.bits == 32:
            # An H200 flushes what is too small with all 24 bits, even if as a denormal it would round up.
            doubled = finish(form, 2 * result, [word for word in words if word in MODES])
            if abs(form.value(doubled)) < Fraction(1, 2**125):
                return doubled & form.sign
        return finish(form, result, words)

    def both(*row):
        low, high = (one(*(bits >> shift & 0xFFFF for bits in row)) for shift in (0, 16))
        return None if None in (low, high) else high << 16 | low

    column = form.samples() if arity == 1 else form.edges()
    if lanes == 2:
        column = [high << 16 | low for low, high in zip(column, column[5:] + column[:5], strict=True)]
    width = form.bits * lanes
    case = each(opcode, f"{width} =" + f" {width}" * arity, [column] * arity, both if lanes == 2 else one, since=since)
    return case._replace(rows=[*more, *case.rows[len(more) :]])


def arithmetic():
    for name in ("add", "mul", "fma", "div", "rcp", "sqrt"):
        yield from (operation(f"{name}.{mode}.{kind}") for mode in MODES for kind in ("f32", "f64"))
        yield operation(f"{name}.rn.ftz.f32")
    yield from map(operation, ["sub.f32", "sub.rm.f64", "add.sat.f32", "fma.rn.sat.f32", "mad.rn.f32"])
    for name in ("abs", "neg", "min", "max"):
        yield from (operation(f"{name}.{kind}") for kind in ("f32", "ftz.f32", "f64", "f16", "bf16", "f16x2"))
    yield from map(operation, ["min.NaN.f32", "max.NaN.f32", "max.NaN.f16", "min.NaN.bf16x2"])
    for name in ("add", "sub", "mul", "fma"):
        yield from (operation(f"{name}.rn.{kind}") for kind in ("f16", "f16x2"))
        yield from (operation(f"{name}.rn.{kind}", 86 if name == "fma" else 90) for kind in ("bf16", "bf16x2"))
    yield from map(operation, ["add.ftz.f16", "mul.sat.f16", "fma.rn.relu.f16"])
    # The product lies halfway between two results, and the addend, far below, decides.
    yield operation("fma.rn.bf16", more=[(0x3F88, 0x3F88, 0x0001), (0x3F88, 0x3F98, 0x8001)])
    for kind in ("f32", "f64"):
        form = FORMATS[kind]

        def copy_sign(a, b, form=form):
            return form.any_nan() if form.value(b) != form.value(b) else a & form.sign | b & form.sign - 1

        yield each(f"copysign.{kind}", f"{form.bits} = {form.bits} {form.bits}", [form.edges()] * 2, copy_sign)


def mixed_precision():
    single = FORMATS["f32"]
    for opcode in words_of("add.rn.f32.f16 add.f32.bf16 sub.rz.sat.f32.f16 fma.rn.f32.f16 fma.rm.f32.bf16"):
        words = opcode.split(".")
        (arity, function), half = EXACT[words[0]], FORMATS[words[-1]]

        def reference(*row, words=words, function=function, half=half):
            mode = next((word for word in words if word in MODES), "rn")
            return finish(single, function(mode, *map(half.value, row[:-1]), single.value(row[-1])), words)

        columns = [half.edges()] * (arity - 1) + [single.edges()]
        yield each(opcode, "32 =" + " 16" * (arity - 1) + " 32", columns, reference, since=100)


def approximation(opcode, function, relative, absolute=0.0, since=86, limit=math.inf):
    """The bounds are the manual's, doubled at most. Beyond `limit` it gives none."""
    form, flush = FORMATS[opcode.split(".")[-1]], "ftz" in opcode

    def reference(a):
        x = form.value(a >> 32 << 32 if flush and form.bits == 64 else a, flush)  # It ignores the lower word.
        return None if limit < abs(x) < math.inf else form.near(function(x), relative, absolute, flush)

    column = form.samples([-140, -20.5, 1e-3, 0.12, 9, 100] if form.bits > 16 else [])
    return each(opcode, f"{form.bits} = {form.bits}", [column], reference, since=since)


def approximations():
    def power(x):
        return math.inf if x > 1000 else 2.0 ** float(x)

    def logarithm(x):
        return -math.inf if x == 0 else math.log2(x) if x > 0 else math.nan

    def reciprocal(x):
        return exact.divide(Fraction(1), x)

    for flush in ("", ".ftz"):
        yield approximation(f"ex2.approx{flush}.f32", power, 2**-21)
        yield approximation(f"lg2.approx{flush}.f32", logarithm, 2**-22, 2**-22)
        yield approximation(f"rcp.approx{flush}.f32", reciprocal, 2**-22)
        yield approximation(f"sqrt.approx{flush}.f32", exact.root, 2**-22)
        yield approximation(f"rsqrt.approx{flush}.f32", lambda x: reciprocal(exact.root(x)), 2**-22)
    for name in ("sin", "cos"):

        def wave(x, name=name):
            return getattr(math, name)(x) if math.isfinite(x) else math.nan

        yield approximation(f"{name}.approx.f32", wave, 0, 2**-20, limit=math.pi)
    yield approximation("tanh.approx.f32", math.tanh, 2**-10)
    yield approximation("tanh.approx.f16", math.tanh, 0, 2**-10)
    yield approximation("ex2.approx.f16", power, 2**-9)
    yield approximation("ex2.approx.ftz.bf16", power, 2**-6, since=90)
    yield approximation("rsqrt.approx.f64", lambda x: reciprocal(exact.root(x)), Fraction(1, 2**22))
    yield approximation("rcp.approx.ftz.f64", reciprocal, Fraction(1, 2**18))
    single = FORMATS["f32"]
    moderate = [single.round(x) for x in (1, -3, 0.1, 1e-10, 7e9, math.inf, 0.0)]
    for opcode in ("div.approx.f32", "div.full.f32"):
        yield each(
            opcode,
            "32 = 32 32",
            [moderate] * 2,
            lambda *row: single.near(exact.divide(*map(single.value, row)), 2**-21),
        )


def comparisons():
    tests = RELATIONS | {"ne": lambda a, b: a < b or a > b}
    tests |= {f"{name}u": lambda a, b, test=test: a != a or b != b or test(a, b) for name, test in tests.items()}
    tests |= {"nan": lambda a, b: a != a or b != b, "num": lambda a, b: a == a and b == b}
    forms = [f"{name}.f32" for name in tests] + words_of("lt.ftz.f32 gt.f64 neu.f64 lt.f16 equ.f16 le.bf16")
    for text in forms:
        form = FORMATS[text.split(".")[-1]]

        def holds(*row, text=text, form=form):
            return tests[text.split(".")[0]](*(form.value(bits, "ftz" in text) for bits in row))

        since = 90 if "bf16" in text else 86
        yield each(f"setp.{text}", f"1 = {form.bits} {form.bits}", [form.edges()] * 2, holds, since=since)
    half, single = FORMATS["f16"], FORMATS["f32"]
    pairs = [high << 16 | low for low, high in zip(half.edges(), reversed(half.edges()), strict=True)]

    def less(a, b):
        return tuple(operator.lt(*(half.value(bits >> shift & 0xFFFF) for bits in (a, b))) for shift in (0, 16))

    yield each("setp.lt.f16x2", "1 1 = 32 32", [pairs] * 2, less, "%x|%y, %a, %b")
    yield each(
        "set.lt.f16x2.f16x2", "32 = 32 32", [pairs] * 2, lambda *row: 0x3C00 * (less(*row)[0] + (less(*row)[1] << 16))
    )
    yield each(
        "slct.b32.f32", "32 = 32 32 32", [[1], [2], single.edges()], lambda a, b, c: a if single.value(c) >= 0 else b
    )
    for name, test in {
        "finite": math.isfinite,
        "infinite": math.isinf,
        "number": lambda x: x == x,
        "notanumber": math.isnan,
        "normal": lambda x: x == 0 or 2**-126 <= abs(x) < math.inf,
        "subnormal": lambda x: 0 < abs(x) < 2**-126,
    }.items():
        yield each(f"testp.{name}.f32", "1 = 32", [single.edges()], lambda a, test=test: test(single.value(a)))


# Ties, and the ends of the narrower types' ranges.
TIES = [0.5, 1.5, -2.5, 1 + 2**-8, 1 + 2**-11, 1 + 2**-24, 65520, 2**-25, 2**-134, 2**-150, 3.4e38, -3.39e38]
ENDS = [127, -128, 255.5, 32768, -32768, 65536, 2**31, -(2**31), 2**32, 2**63, -(2**63), 2**64]


def conversion(opcode, since=86):
    *words, target, source = opcode.split(".")
    to, of = FORMATS.get(target), FORMATS.get(source)
    whole = next((TO_WHOLE[word] for word in words if word in TO_WHOLE), None)

    def reference(a):
        x = of.value(a, "ftz" in words and source == "f32") if of else value(source, a)
        if whole and isinstance(x, Fraction):
            x = whole(x) or (-0.0 if x < 0 else 0.0)
        if to:
            return to.any_nan() if x != x and "sat" not in words and source in ("f64", "bf16") else finish(to, x, words)
        if x != x:
            return value(target, 1 << int(target[1:]) - 1) if source == "f64" or target[1:] == "64" else 0
        return int(clamp(target, x))

    widths = [FORMATS[name].bits if name in FORMATS else max(32, int(name[1:])) for name in (target, source)]
    ties = [
        sign * (2**top + 2 ** (top - kept) + rest)
        for sign in (1, -1)
        for top in (14, 30, 62)
        for kept in (8, 11, 24, 53)
        if kept <= top
        for rest in (-1, 0, 1)
    ]
    column = of.samples([x for x in TIES + ENDS if of.round(x) & of.sign - 1]) if of else edges(widths[1]) + ties
    return each(opcode, "{} = {}".format(*widths), [column], reference, since=since)


def conversions():
    for pair in words_of("f16.f32 f32.f64 f16.f64 f32.s32 f32.u32 f32.s64 f32.u64 f64.s64 f64.u64 f16.s32"):
        yield from (conversion(f"cvt.{mode}.{pair}") for mode in (MODES if pair[:3] != "f16" else MODES[:3]))
    for pair in ("s32.f32", "u64.f64", "f32.f32", "f64.f64", "f16.f16"):
        yield from (conversion(f"cvt.{mode}.{pair}") for mode in TO_WHOLE)
    for pair in words_of("u32.f32 s64.f32 u64.f32 s16.f32 u16.f32 s8.f32 u8.f32 s32.f64 u32.f64 s64.f64 s16.f64"):
        yield conversion(f"cvt.rzi.{pair}")
    for (
        text
    ) in words_of("""rzi.s32.f16 rzi.u16.f16 rzi.s64.f16 rpi.ftz.s32.f32 f32.f16 f64.f16 f64.f32 ftz.f64.f32 ftz.f32.f32
        sat.f32.f32 rn.ftz.f32.f64 rn.bf16.f32 rz.bf16.f32 rn.relu.f16.f32 rn.sat.f16.f32 rn.f32.s16 rn.f32.u8
        rn.f64.s32 rn.f64.u32 rn.f16.u16 rn.f16.s64 rn.f16.u64 f32.bf16"""):
        yield conversion(f"cvt.{text}")
    for (
        text
    ) in words_of("""rn.bf16.f64 f64.bf16 rn.bf16.s32 rn.bf16.u64 rzi.s32.bf16 rni.bf16.bf16 rn.bf16.f16 rn.f16.bf16
        rn.satfinite.f16.f32"""):
        yield conversion(f"cvt.{text}", since=90)
    single = FORMATS["f32"]
    for name in ("f16", "bf16"):

        def pack(a, b, form=FORMATS[name]):
            return form.round(single.value(a)) << 16 | form.round(single.value(b))

        yield each(f"cvt.rn.{name}x2.f32", "32 = 32 32", [single.edges()] * 2, pack)
