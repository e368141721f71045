"""What LLVM makes of each operation, on the vector ALU and on the scalar one, against NumPy."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.mockgpu.rdna.harness import from_ir, load, store

COUNT = 4096
INTEGERS = [np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_both_alus = pytest.mark.parametrize("uniform", [False, True], ids=["vector", "scalar"])


def ir_type(dtype):
    dtype = np.dtype(dtype)
    return {2: "half", 4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def signed(x):
    return x.view(f"i{x.itemsize}")


def samples(dtype):
    """Three arrays: every pair of edge cases, then random bits, then numbers of modest size."""
    rng, size = np.random.default_rng(1), np.dtype(dtype).itemsize
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.5, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 65504, 2**31]
        edges = np.array(edges + [-edge for edge in edges], dtype)
        modest = (rng.standard_normal((3, COUNT // 4)) * 20).astype(dtype)
    else:
        top = 1 << 8 * size - 1
        edges = np.array([0, 1, 2, 7, top - 1, top, top + 1, 2 * top - 2, 2 * top - 1], dtype)
        modest = rng.integers(-100, 100, (3, COUNT // 4)).astype(dtype)
    values = rng.integers(0, 256, (3, COUNT * size), np.uint8).view(dtype)
    values[:2, : len(edges) ** 2] = np.array(list(itertools.product(edges, edges)), dtype).T
    values[:, -COUNT // 4 :] = modest
    if np.dtype(dtype).kind == "f":
        values[np.isnan(values)] = np.nan
    return [row.copy() for row in values]


def evaluate(machine, inputs, expressions, dtypes, uniform=False, attributes=""):
    """Each expression is IR over %a, %b and %c, in which T is their type and %$ a name of its own."""
    kind, index = ir_type(inputs[0].dtype), "%group" if uniform else "%i"
    body = "".join(load(name, f"%in.{name}", kind, index) for name in "abc")
    for number, (text, dtype) in enumerate(zip(expressions, dtypes, strict=True)):
        *steps, last = text.replace("T", kind).replace("$", f"t{number}.").split(";")
        if dtype == np.bool_:
            steps, last = [*steps, f"%bit{number} = {last}"], f"zext i1 %bit{number} to i8"
        body += "\n".join([*steps, f"%r{number} = {last}", store(f"r{number}", f"%out{number}", ir_type(dtype), index)])
    outputs = [np.zeros(len(inputs[0]), dtype) for dtype in dtypes]
    names = ",".join(["in.a", "in.b", "in.c", *(f"out{number}" for number in range(len(outputs)))])
    threads = 1 if uniform else 64
    kernel = from_ir(names, body, attributes=attributes)
    machine.run(kernel, *inputs, *outputs, groups=len(inputs[0]) // threads, threads=threads)
    return outputs


def check(machine, inputs, cases, uniform=False, attributes=""):
    outputs = evaluate(machine, inputs, cases, [x.dtype for x in cases.values()], uniform, attributes)
    for (text, expected), output in zip(cases.items(), outputs, strict=True):
        np.testing.assert_array_equal(output, expected, err_msg=text)
        if expected.dtype.kind == "f" and "imum" not in text and "num(" not in text:
            assert (np.signbit(output) == np.signbit(expected))[~np.isnan(expected)].all(), text


def exactly(function, *arrays):
    """Apply a function of Python integers, and wrap around."""
    modulus = 1 << 8 * arrays[0].itemsize
    return np.array([function(*map(int, row)) % modulus for row in zip(*arrays, strict=True)], f"u{arrays[0].itemsize}")


@on_both_alus
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(machine, dtype, uniform):
    a, b, c = samples(dtype)
    bits, sa, sb = 8 * a.itemsize, signed(a), signed(b)
    count, masked = b & dtype(bits - 1), f"%$n = and T %b, {bits - 1};"
    cases = {
        **{"add T %a, %b": a + b, "sub T %a, %b": a - b, "mul T %a, %b": a * b},
        **{"and T %a, %b": a & b, "or T %a, %b": a | b, "xor T %a, %b": a ^ b},
        masked + "shl T %a, %$n": a << count,
        masked + "lshr T %a, %$n": a >> count,
        masked + "ashr T %a, %$n": sa >> signed(count),
        "%$p = mul T %c, %b; add T %$p, %a": c * b + a,
        "%$p = lshr T %a, 3; and T %$p, 15": a >> 3 & 15,
        "%$p = shl T %c, 2; ashr T %$p, 5": signed(c << 2) >> 5,
        "%$p = xor T %a, -1; %$q = and T %$p, %b; %$r = and T %a, %c; or T %$q, %$r": ~a & b | a & c,
        "%$p = icmp ult T %b, %c; select i1 %$p, T %a, T -77": np.where(b < c, sa, -77).astype(sa.dtype),
        "call T @llvm.umin(T %a, T %b)": np.minimum(a, b),
        "call T @llvm.smax(T %a, T %b)": np.maximum(sa, sb),
        "%$p = call T @llvm.smax(T %c, T -5); call T @llvm.smin(T %$p, T 9)": np.clip(signed(c), -5, 9),
        "call T @llvm.abs(T %a, i1 false)": np.abs(sa),
        "call T @llvm.usub.sat(T %a, T %b)": np.where(a < b, 0, a - b),
        "call T @llvm.ctpop(T %a)": exactly(int.bit_count, a),
        "call T @llvm.ctlz(T %a, i1 false)": exactly(lambda x: bits - x.bit_length(), a),
        "call T @llvm.cttz(T %a, i1 false)": exactly(lambda x: (x & -x).bit_length() - 1 if x else bits, a),
        "call T @llvm.fshl(T %a, T %b, T 5)": a << 5 | b >> bits - 5,
    }
    if bits > 8:
        cases["call T @llvm.bswap(T %a)"] = a.byteswap()
    for name, relation in {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}.items():
        cases |= {f"icmp u{name} T %a, %b": relation(a, b), f"icmp s{name} T %a, %b": relation(sa, sb)}
    cases |= {"icmp eq T %a, %b": a == b, "icmp ne T %a, 7": a != 7}
    check(machine, (a, b, c), cases, uniform)


@on_both_alus
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division(machine, dtype, uniform):
    a, b, c = samples(dtype)
    b >>= c % (8 * a.itemsize) * (c & 1)
    b[(b == 0) | (signed(b) == -1)] = 3

    def quotient(x, y):
        return int(Fraction(x, y))

    cases = {
        **{"udiv T %a, %b": a // b, "urem T %a, %b": a % b, "udiv T %a, 7": a // 7, "urem T %c, 100": c % 100},
        "sdiv T %a, %b": exactly(quotient, signed(a), signed(b)),
        "srem T %a, %b": np.fmod(signed(a), signed(b)),
        "sdiv T %c, -7": exactly(lambda x: quotient(x, -7), signed(c)),
    }
    check(machine, (a, b, c), cases, uniform)


def fused(a, b, c):
    """a * b + c, rounded once."""
    result = (a.astype(np.longdouble) * b + c).astype(a.dtype)
    for index in np.flatnonzero(np.isfinite(result) & (result != 0)):
        exact = Fraction(float(a[index])) * Fraction(float(b[index])) + Fraction(float(c[index]))
        near = [result[index], *(np.nextafter(result[index], a.dtype.type(way)) for way in (-np.inf, np.inf))]
        result[index] = min(filter(np.isfinite, near), key=lambda x: abs(Fraction(float(x)) - exact))
    return result


@on_both_alus
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic(machine, dtype, uniform):
    a, b, c = samples(dtype)
    unordered = np.isnan(a) | np.isnan(b)
    cases = {
        **{"fadd T %a, %b": a + b, "fsub T %a, %b": a - b, "fmul T %a, %b": a * b, "fdiv T %a, %b": a / b},
        **{"fdiv T 1.0, %c": 1 / c, "fmul T %c, 0.5": c * 0.5, "fadd T %c, 100.0": c + 100, "fneg T %a": -a},
        "%$p = call T @llvm.fabs(T %a); fsub T %c, %$p": c - abs(a),
        "call T @llvm.fma(T %a, T %b, T %c)": fused(a, b, c),
        "call T @llvm.fma(T %a, T %b, T 10.0)": fused(a, b, np.full_like(a, 10)),
        "call T @llvm.fma(T %a, T 10.0, T %c)": fused(a, np.full_like(a, 10), c),
        "call T @llvm.sqrt(T %a)": np.sqrt(a),
        **{f"call T @llvm.{name}(T %a)": getattr(np, name)(a) for name in ("floor", "ceil", "trunc", "rint")},
        "call T @llvm.maximum(T %a, T %b)": np.maximum(a, b),
        "call T @llvm.minimum(T %a, T %b)": np.minimum(a, b),
        "call T @llvm.maxnum(T %a, T %b)": np.fmax(a, b),
        "%$p = call T @llvm.minnum(T %c, T %b); call T @llvm.minnum(T %$p, T %a)": np.fmin(np.fmin(c, b), a),
        "%$p = call T @llvm.maxnum(T %c, T 0.0); call T @llvm.minnum(T %$p, T 1.0)": np.fmin(np.fmax(c, 0), 1),
        "call T @llvm.copysign(T %a, T %c)": np.copysign(a, c),
        "call T @llvm.ldexp(T %a, i32 -13)": np.ldexp(a, -13),
        "%$p = call {T, i32} @llvm.frexp(T %a); extractvalue {T, i32} %$p, 0": np.frexp(a)[0],
        "call i1 @llvm.is.fpclass(T %a, i32 148)": np.isneginf(a) | (a != 0) & (abs(a) < np.finfo(dtype).tiny),
        **{"fcmp olt T %a, %b": a < b, "fcmp oge T %a, %b": a >= b, "fcmp oeq T %a, %b": a == b},
        **{"fcmp une T %a, %b": a != b, "fcmp ule T %a, %b": ~(a > b), "fcmp uno T %a, %b": unordered},
        "fcmp one T %a, %b": (a != b) & ~unordered,
    }
    check(machine, (a, b, c), cases, uniform)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_division_rounds_correctly_over_the_whole_range(machine, dtype):
    rng = np.random.default_rng(2)
    a, b = rng.integers(0, 256, (2, np.dtype(dtype).itemsize << 20), np.uint8).view(dtype)
    a[::2] = b[::2] * np.finfo(dtype).tiny * rng.random(len(a) // 2, dtype)  # Denormal quotients
    check(machine, (a, b, b), {"fdiv T %a, %b": a / b, "call T @llvm.sqrt(T %b)": np.sqrt(b)})


@on_both_alus
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_conversions(machine, dtype, uniform):
    a, b, c = samples(dtype)
    cases = {}
    for target in map(np.dtype, INTEGERS + FLOATS):
        to, wider = ir_type(target), target.itemsize > a.itemsize
        if target == a.dtype:
            continue
        if a.dtype.kind == "u" and target.kind == "u":
            cases[f"{'zext' if wider else 'trunc'} T %a to {to}"] = a.astype(target)
            cases[f"{'sext' if wider else 'trunc'} T %b to {to}"] = signed(b).astype(target)
        elif a.dtype.kind == "u":
            cases[f"uitofp T %a to {to}"] = a.astype(target)
            cases[f"sitofp T %a to {to}"] = signed(a).astype(target)
        elif target.kind == "f":
            cases[f"{'fpext' if wider else 'fptrunc'} T %a to {to}"] = a.astype(target)
        else:
            for sign, integer in (("u", target), ("s", np.dtype(f"i{target.itemsize}"))):
                low, high = np.iinfo(integer).min, np.iinfo(integer).max
                clamped = [0 if x != x else int(min(max(x, low), high)) for x in a.tolist()]
                cases[f"call {to} @llvm.fpto{sign}i.sat(T %a)"] = np.array(clamped, integer)
    check(machine, (a, b, c), cases, uniform)


def test_half_operands_of_single_precision_fma(machine):
    a, b, c = samples(np.float16)
    widened = "%$a = fpext T %a to float; %$b = fpext T %b to float; %$c = fpext T %c to float; %$n = fneg float %$c;"
    fma = "call float @llvm.fma(float %$a, float %$b, float %$n)"
    expected = fused(*(x.astype(np.float32) for x in (a, b, -c)))
    check(machine, (a, b, c), {widened + fma: expected})
    check(machine, (a, b, c), {f"{widened} %$r = {fma}; fptrunc float %$r to half": expected.astype(np.float16)})


def test_packed_halves(machine):
    a, b, c = samples(np.uint32)

    def packed(kind, operation):
        pair = f"<2 x {kind}>"
        views = f"%$a = bitcast T %a to {pair}; %$x = bitcast T %b to {pair};"
        swap = f"%$b = shufflevector {pair} %$x, {pair} poison, <2 x i32> <i32 1, i32 0>;"
        return f"{views} {swap} %$r = {operation.replace('P', pair)}; bitcast {pair} %$r to T"

    x, y = a.view(np.uint16), (b << 16 | b >> 16).view(np.uint16)
    cases = {
        packed("i16", "sub P %$a, %$b"): x - y,
        packed("i16", "mul P %$a, splat (i16 -3)"): signed(x) * -3,
        packed("i16", "add P %$a, <i16 1000, i16 7>"): x + np.resize(np.uint16([1000, 7]), len(x)),
        packed("i16", "call P @llvm.smax(P %$a, P %$b)"): np.maximum(signed(x), signed(y)),
        packed("half", "fsub P %$a, %$b"): x.view(np.float16) - y.view(np.float16),
        packed("half", "fmul P %$a, splat (half 2.0)"): x.view(np.float16) * 2,
    }
    outputs = evaluate(machine, (a, b, c), cases, [np.uint32] * len(cases))
    for (text, expected), output in zip(cases.items(), outputs, strict=True):
        np.testing.assert_array_equal(output.view(expected.dtype), expected, err_msg=text)


def test_transcendental_opcodes_are_within_one_ulp(machine):
    a, _, _ = samples(np.float32)
    a[abs(a) < np.finfo(np.float32).tiny] = 0.25
    x = a.astype(np.float64)
    turn = x - np.rint(x)
    cases = {"exp2": np.exp2(x), "log": np.log2(x), "rcp": 1 / x, "rsq": x**-0.5}
    cases |= {"sin": np.sin(2 * np.pi * turn), "cos": np.cos(2 * np.pi * turn)}
    cases["rsq"][np.isneginf(x)] = np.nan
    outputs = evaluate(machine, (a, a, a), [f"call T @llvm.amdgcn.{name}(T %a)" for name in cases], [np.float32] * 6)
    for (name, exact), output in zip(cases.items(), outputs, strict=True):
        # The reference's pi is rounded, so its zeros of sin and cos are not quite zero.
        floor = 1e-15 if name in ("sin", "cos") else np.finfo(np.float32).tiny
        np.testing.assert_allclose(output, exact.astype(np.float32), rtol=2**-23, atol=floor, err_msg=name)


def test_denormals_are_flushed_when_the_mode_says_so(machine):
    a, b, c = samples(np.float32)

    def flush(x):
        return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)

    cases = {"fmul T %a, %b": flush(flush(a) * flush(b)), "fadd T %a, %b": flush(flush(a) + flush(b))}
    check(machine, (a, b, c), cases, attributes='"denormal-fp-math-f32"="preserve-sign,preserve-sign"')
    a, b, c = (x[-COUNT // 4 :] for x in (a, b, c))
    check(
        machine, (a, b, c), {"fdiv T %a, %b": a / b}, attributes='"denormal-fp-math-f32"="preserve-sign,preserve-sign"'
    )
