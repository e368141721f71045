"""Ordinary CUDA, as NVRTC compiles it at each level, gives what NumPy does."""

import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import baregpu as bg
from tests.outside import nvrtc

# A chip and options for each level. The sanitizer must find nothing.
BUILDS = [("sm_86", "G", ""), ("sm_90", "O0", ""), ("sm_120", "O3", ""), ("sm_89", "O3", "sanitize,seed=1")]
builds = pytest.mark.parametrize(
    ("mockgpu", "level"),
    [pytest.param(chip, level, marks=pytest.mark.mockgpu(options=options)) for chip, level, options in BUILDS],
    indirect=["mockgpu"],
)
T = np.arange(64)
IN = np.random.default_rng(0).integers(-1000, 1000, 64, np.int32)


def source(name):
    return (Path(__file__).parent / "cuda" / f"{name}.cu").read_text()


def sums(size):
    return IN.reshape(-1, size).sum(1).repeat(size)


def alike(t):
    """The threads of t's warp that leave the same remainder by 3."""
    return T[(t // 32 == T // 32) & (t % 3 == T % 3)]


def byte_operations():
    a, b = IN.view(np.uint32) * np.uint32(0x01030507), IN[::-1].view(np.uint32) * np.uint32(0x0B0D1113)
    x, y = (words.view(np.uint8).astype(int) for words in (a, b))
    each = np.minimum(x + y, 255) ^ abs(x - y) ^ (x > y) * 255 ^ (x + y + 1) // 2
    halves = np.maximum(a.view(np.int16), b.view(np.int16)).view(np.int32)
    return each.astype(np.uint8).view(np.int32) ^ halves ^ abs(x - y).reshape(-1, 4).sum(1)


LANGUAGE = {
    "recursion": np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89])[T % 12] * 2 + 1 - T % 9 % 2,
    "frames": [sum(n * n + 1 for n in range(1, t % 7 + 1)) for t in T],
    "pointers": T * np.where(T & 1, -1, 3) + T * np.where(T & 2, 300, -100) + np.where(T & 4, IN * IN, 3 * IN + 1),
    "virtuals": np.choose(T % 3, [T, T * T, 2 * T * T]),
    "stack": [500 * sum((t % 20 - i) * i for i in range(t % 20)) for t in T],
    "structures": 2 * (10 * (T % 6 + 1) + np.array([1, -2, 3, -4, 5])[T % 5] - T),
    "spaces": np.where(T & 1, T + 2, IN[::-1] + 1) + IN[T // 4 * 4 + 2] * (-10) ** (T % 4),
    "named_barriers": np.where(T < 32, 0, 5 * IN[::-1] + 10) + np.count_nonzero(T % 3),
    "copy": IN[::-1],
    "lock": sums(64),
    "lanes": sums(32) + [len(alike(t)) for t in T] + np.array([4, 5, 6, 7, 12, 13, 14, 15])[T % 8],
    "bytes": byte_operations(),
}
LIBRARIES = {
    "tiles": sums(8) + IN.reshape(-1, 8).cumsum(1).ravel() * (T // 8 % 2),
    "wide_tiles": sums(64),
    "partitions": [IN[alike(t)].sum() + alike(t)[1] for t in T],
    "arrive_and_wait": IN[(T + 99) % 64] + 3,
    "pipeline": sum((step + 1) * IN[(T + step) % 64] for step in range(4)),
    "group_copy": IN[::-1],
}
GEMMS = {
    "half_row_row_row": (np.float16, np.float32),
    "half_col_col_col": (np.float16, np.float32),
    "only_half_row_col_col": (np.float16, np.float16),
    "bfloat_row_col_row": (ml_dtypes.bfloat16, np.float32),
    "tf32_col_row_row": (np.float32, np.float32),
    "int8_row_row_row": (np.int8, np.int32),
    "double_row_row_col": (np.float64, np.float64),
}


def wrong_kernels(device, image, expected):
    def result(name):
        return nvrtc.run(device, image, name, np.zeros(64, np.int32), IN, shared_bytes=256 * (name == "spaces"))

    return [name for name, wanted in expected.items() if not np.array_equal(result(name), wanted)]


@builds
def test_the_language(mockgpu, level):
    image = nvrtc.cubin(source("language"), mockgpu.chip.name, level)
    assert not wrong_kernels(mockgpu, image, LANGUAGE)
    assert np.array_equal(nvrtc.run(mockgpu, image, "grid_constant", IN * 0, IN[:8].tobytes()), IN[T % 8])


@pytest.mark.parametrize("level", ["G", "O3"])
def test_function_pointers_through_libcuda(level):
    device = bg.device("cuda:0")
    image = nvrtc.cubin(source("language"), device.chip.name, level)
    assert not wrong_kernels(device, image, {name: LANGUAGE[name] for name in ("pointers", "virtuals")})


@builds
def test_cooperative_groups_barriers_pipelines_and_wmma(mockgpu, level):
    image = nvrtc.cubin(source("libraries"), mockgpu.chip.name, level)
    assert not wrong_kernels(mockgpu, image, LIBRARIES)
    a, b, c = np.random.default_rng(1).integers(-5, 6, (3, 32, 32))
    for name, (element, total) in GEMMS.items():
        left, right, start = (
            x.T if order == "col" else x for x, order in zip((a, b, c), name.split("_")[-3:], strict=True)
        )
        found = nvrtc.run(
            mockgpu, image, name, start.astype(total), left.astype(element), right.astype(element), block=32
        )
        assert np.array_equal(found.T if name.endswith("col") else found, a @ b + c), name


@pytest.mark.mockgpu("sm_89", options="sanitize")
@pytest.mark.parametrize(
    ("name", "wait", "report"),
    [("named_barriers", "bar.sync 1, 64;", "race|uninitialized"), ("copy", "cp.async.wait_all;", "uninitialized")],
)
def test_the_sanitizer_sees_a_missing_wait(mockgpu, name, wait, report):
    image = nvrtc.cubin(source("language").replace(wait, ""), "sm_89", "O3")
    with pytest.raises(bg.SanitizerError, match=report):
        nvrtc.run(mockgpu, image, name, IN * 0, IN)


MATH = {
    **{name: getattr(math, name) for name in "sin cos tan asin acos atan sinh cosh tanh asinh atanh".split()},  # noqa: SIM905
    **{name: getattr(math, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt cbrt erf erfc".split()},  # noqa: SIM905
    "tgamma": math.gamma,
    "rsqrt": lambda x: x**-0.5,
    "exp10": lambda x: 10**x,
    "pow(x, x)": lambda x: x**x,
    "atan2(x, x - 1)": lambda x: math.atan2(x, x - 1),
    "hypot(x, x + x)": lambda x: math.hypot(x, x + x),
    "sin(ldexp(x, 90))": lambda x: math.sin(math.ldexp(x, 90)),  # The slow path, with its table of 2/pi
    "fmod(x * 1024, (F)0.375)": lambda x: math.fmod(x * 1024, 0.375),
    "remainder(x * 64, (F)3)": lambda x: math.remainder(x * 64, 3),
    "round(x * 64)": lambda x: math.floor(x * 64 + 0.5),
}
MAX_ULP = 10  # The CUDA programming guide's loosest bound among these, which is tgamma's


@builds
def test_the_math_library(mockgpu, level):
    calls = "".join(f"*out = {name if '(' in name else f'{name}(x)'}; out += 64;" for name in MATH)
    text = f"""template <class F> __device__ void all(F *out, F x) {{ {calls} }}
        extern "C" __global__ void float32(float *out, float *in) {{ all(out + threadIdx.x, in[threadIdx.x]); }}
        extern "C" __global__ void float64(double *out, double *in) {{ all(out + threadIdx.x, in[threadIdx.x]); }}"""
    image = nvrtc.cubin(text, mockgpu.chip.name, level)
    for dtype in ("float32", "float64"):
        x = np.random.default_rng(2).uniform(0.01, 0.99, 64).astype(dtype)
        found = nvrtc.run(mockgpu, image, dtype, np.zeros((len(MATH), 64), dtype), x)
        wanted = np.array([[function(float(one)) for one in x] for function in MATH.values()], dtype)
        errors = (abs(found - wanted) / np.spacing(abs(wanted))).max(1)
        assert not {name: error for name, error in zip(MATH, errors, strict=True) if not error <= MAX_ULP}


REPORTING = r"""
extern "C" __global__ void talk(int *out) {
    if (threadIdx.x < 2)
        out[threadIdx.x] = printf("%d|%-5s|%.2f|%#llx|%c|%*hhd|%%\n", -threadIdx.x, threadIdx.x ? "one" : "zero", 2.5f,
                                  1ull << 40, 'a' + threadIdx.x, 4, 257);
}
"""


@pytest.mark.parametrize("level", nvrtc.LEVELS)
def test_printf_prints_through_libcuda(level, capsys):
    device = bg.device("cuda:0")
    counts = nvrtc.run(device, nvrtc.cubin(REPORTING, device.chip.name, level), "talk", np.zeros(2, np.int32))
    assert capsys.readouterr().out == "0|zero |2.50|0x10000000000|a|   1|%\n-1|one  |2.50|0x10000000000|b|   1|%\n"
    assert counts.tolist() == [7, 7]


@pytest.mark.mockgpu("sm_90")
@pytest.mark.parametrize("level", ["G", "O3"])
def test_a_failed_assertion_names_its_file_and_line(mockgpu, level):
    text = '\nextern "C" __global__ void check(int *out) { assert(out[threadIdx.x] != 7); }'
    image = nvrtc.cubin(text, "sm_90", level)
    nvrtc.run(mockgpu, image, "check", np.zeros(64, np.int32))
    message = "kernel.cu:2: void check(int *): assertion `out[threadIdx.x] != 7` failed"
    with pytest.raises(bg.DeviceFault, match=f"{re.escape(message)}.* lane 7"):
        nvrtc.run(mockgpu, image, "check", np.arange(64, dtype=np.int32))


def test_our_driver_refuses_printf_by_name():
    with pytest.raises(bg.CompileError, match="needs 'vprintf', which only libcuda provides"):
        bg.device("nv:0").load(nvrtc.cubin(REPORTING, "sm_90", "O3"), "talk")
