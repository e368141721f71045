"""Expressions and random programs that clang compiles for both the GPU and the host agree bit for bit."""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.outside import random_programs
from tests.outside.amd_clang import BUILDS, compile_kernels, launch, own_device

PRELUDE = (Path(__file__).with_name("clang_kernels") / "prelude.h").read_text()
COUNT = 512

# Over a, b and c of type T. U is its unsigned twin, and BITS its width.
WRAPPING = (
    "(U)a + (U)b; (U)a - (U)b; (u64)a * b + c; a & ~b | c; a ^ b ^ c; (u64)a << (b & BITS - 1); a >> (b & BITS - 1)"
)
INTEGER = f"""{WRAPPING}; MIN(a, b); MAX(MIN(a, b), c); MAX(MIN(a, 100), 3); a < b ? c : a; a / 7; a % 10;
    b > 0 ? a / b : 0; b > 0 ? a % b : 0; (U)MAX(a, b) - (U)MIN(a, b) + c; __builtin_popcountl((U)a);
    a ? __builtin_clzl((U)a) : 64; a ? __builtin_ctzl((U)a) : 64; __builtin_bswap64(a) >> 64 - BITS;
    __builtin_bitreverse64(a) >> 64 - BITS; (u64)(U)a << 3 | (U)b >> BITS - 3; (u128)a * b >> BITS;
    __builtin_add_overflow(a, b, &c) + (U)c; __builtin_mul_overflow(a, b, &c); (f32)a < (f32)b; (T)((f64)a / 3)"""
PACKED_INTEGER = """a + b; a - b; a * b + c; a << (b & (T)7); a >> (b & (T)7); a.yx.xyxy.REST + b;
    MIN_OF(a, b); MAX_OF(a, b);
    __builtin_elementwise_add_sat(a, b); __builtin_elementwise_sub_sat(a, b); __builtin_convertvector(a < b, T) & c"""
FLOAT = """a + b; a - b; a * b; -a * b + c; FLOOR(a); __builtin_elementwise_ceil(a); __builtin_elementwise_trunc(a);
    __builtin_elementwise_rint(a); __builtin_elementwise_abs(a) - b; __builtin_elementwise_copysign(a, b);
    MIN_OF(a, b) + 0; MAX_OF(MIN_OF(a, b), c) + 0; MIN_OF(MAX_OF(a * b, (T)0), (T)1) + 0; a * 2 + 1"""
SCALAR_FLOAT = f"""{FLOAT}; a < b ? c : a; !(a >= b); __builtin_isnan(a) + 2 * __builtin_isinf(b);
    __builtin_isnormal(a);
    __builtin_elementwise_round(a); SMALL(a) ? (i16)a : 0; SMALL(a) ? (i64)(a * 4) : 0; SMALL(a) && a > 0 ? (u32)a : 0;
    (f32)a * (f32)b + (f32)c; (f16)(f32)a"""
PRECISE = "a / b; __builtin_elementwise_sqrt(a); FMA(a, b, c); FMA(a, -b, 1.0f + c)"
EXPRESSIONS = {
    **dict.fromkeys(("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"), INTEGER),
    **dict.fromkeys(("u16x2", "i16x2", "u8x4", "u32x4"), PACKED_INTEGER),
    "f16": SCALAR_FLOAT,
    "f16x2": f"{FLOAT}; a.yx * -b; (T){{a.y, b.x}} + c",
    "f32": f"{SCALAR_FLOAT}; {PRECISE}; __builtin_ldexpf(a, SMALL(b) ? b : 3); (f64)a * b",
    "f32x2": f"{FLOAT}; {PRECISE}; a.yx * -b; a.xx + b.yy; (T){{a.y, b.x}}",
    "f64": f"{SCALAR_FLOAT}; {PRECISE}; __builtin_ldexp(a, SMALL(b) ? b : 3); (f32)a",
}
MACROS = """
typedef unsigned __int128 u128;
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN_OF __builtin_elementwise_min
#define MAX_OF __builtin_elementwise_max
#define FMA __builtin_elementwise_fma
#define FLOOR __builtin_elementwise_floor
#define SMALL(a) ((a) > -8000 && (a) < 8000)
"""


def parts(name):
    """The kind, bits and length of a type."""
    kind, bits, length = re.fullmatch(r"(.)(\d+)x?(\d?)", name).groups()
    return kind, int(bits), int(length or 1)


def expressions(name):
    return [text.strip() for text in EXPRESSIONS[name].split(";")]


def function(name, head, index):
    _, bits, length = parts(name)
    lines = [
        f"{{ T a = in[i], b = in[i + {COUNT}], c = in[i + {2 * COUNT}]; out[i + {number * COUNT}] = {text}; }}"
        for number, text in enumerate(expressions(name))
    ]
    text = f"{head}(GLOBAL const T *in, GLOBAL T *out) {{ {index} {{\n" + "\n".join(lines) + "\n} }\n"
    words = {"T": name, "U": f"u{bits}", "BITS": str(bits), "REST": "xyzw"[:length]}
    return re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[0]], text)


SOURCE = PRELUDE + MACROS
SOURCE += "".join(function(name, f"KERNEL vector_{name}", "u32 i = INDEX;") for name in EXPRESSIONS)
# The same for a whole wave, which the scalar unit then computes where it can.
SOURCE += "".join(
    function(name, f"KERNEL scalar_{name}", "u32 i = GROUP;").replace(f"{name} *", f"{name} *__restrict ")
    for name in EXPRESSIONS
)


def operands(name):
    """Every pair of edge cases, then random bits, then numbers of modest size."""
    kind, bits, length = parts(name)
    dtype, rng = np.dtype(f"{kind}{bits // 8}"), np.random.default_rng(1)
    values = rng.integers(0, 256, (3, COUNT * length * bits // 8), np.uint8).view(dtype)
    if kind == "f":
        info = np.finfo(dtype)
        edges = [sign * x for x in (0, 0.5, 2.5, np.inf, info.max, info.smallest_subnormal) for sign in (1, -1)]
        values[np.isnan(values)] = np.nan
    else:
        edges = [0, 1, 2, 7, np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).max // 2 + 1]
    values[:2, : len(edges) ** 2] = np.array(list(itertools.product(edges, edges)), dtype).T
    values[:, -COUNT // 4 :] = rng.uniform(-100 * (kind != "u"), 100, (3, COUNT // 4))
    return values


@functools.cache
def host_library():
    loop = f"for (u32 i = 0; i < {COUNT}; i++)"
    source = PRELUDE + MACROS + "#define GLOBAL\n" + "".join(function(x, f"void host_{x}", loop) for x in EXPRESSIONS)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-w", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-Xclang", "-ffloat16-excess-precision=none"]
        subprocess.run(
            ["clang-19", "-xc", "-", *flags, "-lm", "-o", f"{folder}/host.so"], input=source.encode(), check=True
        )
        return ctypes.CDLL(f"{folder}/host.so")


@pytest.mark.parametrize("build", [build for build in BUILDS if build.level != "-O0"], ids=str)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(build, name):
    values = operands(name)
    expected = np.zeros((len(expressions(name)), values.shape[1]), values.dtype)
    host_library()[f"host_{name}"](*(ctypes.c_void_p(array.ctypes.data) for array in (values, expected)))
    for unit, block in (("vector", 64), ("scalar", 1)):
        out, image = np.zeros_like(expected), compile_kernels(SOURCE, build, "-fwrapv")
        with own_device(build.chip) as device:
            launch(device, image, f"{unit}_{name}", values, out, grid=(COUNT // block,), block=(block,))
        for text, ours, theirs in zip(expressions(name), out, expected, strict=True):
            wrong = (ours != theirs) & ((ours == ours) | (theirs == theirs))
            wrong |= (ours == 0) & (np.signbit(ours) != np.signbit(theirs))
            assert not wrong.any(), (unit, text, values[:, wrong][:, 0], ours[wrong][0], theirs[wrong][0])


def check_random_programs(device, build, seeds):
    """Read the machine code before blaming the engine. When it optimises, clang 19 divides ~(x & 15) in 24 bits
    (seed 115), and makes a dot product of (y & x * x) + x * x on bytes (seed 181 with recursion).
    """
    recursion = build.dialect == "hip"
    image = compile_kernels(random_programs.source(seeds, build.dialect, recursion=recursion), build)
    for seed, expected in random_programs.expected(seeds, recursion=recursion).items():
        sizes = {"grid": (random_programs.GROUPS,), "block": (random_programs.BLOCK,)}
        launch(device, image, f"random{seed}", out := np.zeros_like(expected), random_programs.inputs(seed), **sizes)
        np.testing.assert_array_equal(out, expected, err_msg=f"seed {seed}")


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_random_programs_under_sanitize(build):
    with own_device(build.chip, "sanitize") as device:
        check_random_programs(device, build, [BUILDS.index(build)])
