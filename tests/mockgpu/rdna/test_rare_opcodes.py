"""Opcodes that only builtins give, against NumPy, ml_dtypes and exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.mockgpu.rdna.harness import only_on
from tests.mockgpu.rdna.test_arithmetic import check, evaluate, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def call(name, arguments="T %a, T %b, T %c", result="T"):
    return f"call {result} @llvm.amdgcn.{name}({arguments})"


def parts(x, dtype=np.uint8):
    return x.view(dtype).reshape(len(x), -1).astype(np.int64)


def test_differences_and_averages(machine):
    a, b, c = inputs = samples(np.uint32)
    distance = abs(parts(a) - parts(b))
    cases = {
        call("sad.u8"): distance.sum(1) + c,
        call("sad.hi.u8"): (distance.sum(1) << 16) + c,
        call("sad.u16"): abs(parts(a, np.uint16) - parts(b, np.uint16)).sum(1) + c,
        call("msad.u8"): (distance * (parts(b) != 0)).sum(1) + c,
        call("lerp"): ((parts(a) + parts(b) + parts(c) % 2) // 2).astype(np.uint8).view(np.uint32)[:, 0],
    }
    check(machine, inputs, {text: x.astype(np.uint32) for text, x in cases.items()})


def test_sliding_differences(machine):
    a, b, c = inputs = samples(np.uint64)
    window = parts(b)[:, None, :4]
    distance = abs(np.lib.stride_tricks.sliding_window_view(parts(a), 4, axis=1)[:, :4] - window)
    cases = {
        f"%$b = trunc T %b to i32; {call(name, 'T %a, i32 %$b, T %c')}": x.sum(2) + parts(c, np.uint16)
        for name, x in (("qsad.pk.u16.u8", distance), ("mqsad.pk.u16.u8", distance * (window != 0)))
    }
    check(machine, inputs, {text: x.astype(np.uint16).view(np.uint64)[:, 0] for text, x in cases.items()})


def test_saturating_dot_products(machine):
    a, b, c = inputs = samples(np.uint32)
    signed = np.clip((parts(a, np.int8) * parts(b, np.int8)).sum(1) + c.view(np.int32), -(2**31), 2**31 - 1)
    unsigned = np.minimum((parts(a) * parts(b)).sum(1) + c, 2**32 - 1)
    cases = {call(f"{s}dot4", "T %a, T %b, T %c, i1 1"): x for s, x in (("s", signed), ("u", unsigned))}
    check(machine, inputs, {text: x.astype(np.uint32) for text, x in cases.items()})


def test_quads_of_a_mask(machine):
    inputs = [x[:256] for x in samples(np.uint32)]
    bits = inputs[0][:, None] >> np.arange(32) & 1
    quads = bits.reshape(-1, 8, 4).any(2)

    def packed(rows):
        return (rows.astype(np.uint64) << np.arange(rows.shape[1], dtype=np.uint64)).sum(1)

    cases = {
        call("s.quadmask", "T %a"): packed(quads).astype(np.uint32),
        call("s.wqm", "T %a"): packed(quads.repeat(4, 1)).astype(np.uint32),
        call("s.bitreplicate", "T %a", "i64"): packed(bits.repeat(2, 1)),
    }
    check(machine, inputs, cases, uniform=True)


def test_cube_faces_and_normalized_integers(machine):
    x, y, z = inputs = list(np.random.default_rng(0).uniform(-1.5, 1.5, (3, 256)).astype(np.float32))
    face = 2 * np.argmax(np.abs(inputs), 0)
    major = np.choose(face // 2, inputs)
    face += major < 0
    cases = {  # OpenGL's table of cube map faces
        call("cubeid"): face.astype(np.float32),
        call("cubesc"): np.choose(face, [-z, z, x, x, x, -x]),
        call("cubetc"): np.choose(face, [-y, -y, z, -z, -y, -y]),
        call("cubema"): 2 * major,
    }
    bytes_ = np.clip(np.rint(x * 200), 0, 255).astype(np.uint32)
    cases[f"%$x = fmul T %a, 200.0; {call('cvt.pk.u8.f32', 'T %$x, i32 1, i32 -1', 'i32')}"] = bytes_ << 8 | 0xFFFF00FF
    for kind, low, dtype in (("i", -1, np.int16), ("u", 0, np.uint16)):
        text = f"%$r = {call(f'cvt.pknorm.{kind}16', 'T %a, T %b', '<2 x i16>')}; bitcast <2 x i16> %$r to i32"
        pairs = np.rint(np.clip(np.stack([x, y], 1).astype(float), low, 1) * np.iinfo(dtype).max)
        cases[text] = pairs.astype(dtype).view(np.uint32)[:, 0]
    check(machine, inputs, cases)


@only_on("gfx1100")
def test_zero_wins_in_the_legacy_multiply_add(machine):
    a, b = np.array([[0, np.inf, np.nan, 3], [np.inf, 0, 0, 5]], np.float32).repeat(16, 1)
    check(machine, [a, b, np.ones_like(a)], {call("fma.legacy"): np.where(a == 3, 16, 1).astype(np.float32)})


def test_three_segments_of_two_over_pi_reduce_any_angle(machine):
    """As the device library's sin and cos use them."""
    x = np.ldexp(np.random.default_rng(0).uniform(1, 2, 128), np.arange(128) * 8 + 7)
    texts = [call("trig.preop", f"T %a, i32 {segment}") for segment in range(3)]
    for angle, *segments in zip(x, *evaluate(machine, [x, x, x], texts, [np.float64] * 3), strict=True):
        scale = 2**128 if angle >= 2.0**945 else 1
        quarters = Fraction(angle) / scale * sum(map(Fraction, segments)) % 4
        assert math.sin(quarters * math.pi / 2) == pytest.approx(math.sin(angle), abs=1e-14)


@pytest.mark.parametrize(
    ("machine", "name", "dtype"),
    [
        *(("gfx1201", "fp8", ml_dtypes.float8_e4m3fn), ("gfx1201", "bf8", ml_dtypes.float8_e5m2)),
        *(("gfx942", "fp8", ml_dtypes.float8_e4m3fnuz), ("gfx942", "bf8", ml_dtypes.float8_e5m2fnuz)),
    ],
    indirect=["machine"],
)
class TestFloat8:
    def test_widening(self, machine, name, dtype):
        inputs = samples(np.uint32)
        values = inputs[0].view(dtype).reshape(-1, 4).astype(np.float32).T
        cases = {call(f"cvt.f32.{name}", f"T %a, i32 {byte}", "float"): values[byte] for byte in range(4)}
        for byte in range(4):
            pair = call(f"cvt.pk.f32.{name}", f"T %a, i1 {byte // 2}", "<2 x float>")
            cases[f"%$r = {pair}; extractelement <2 x float> %$r, i32 {byte % 2}"] = values[byte]
        check(machine, inputs, cases)

    def test_narrowing(self, machine, name, dtype):
        exact = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        ties = (exact + np.roll(exact, 1)) / 2
        a = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), exact * 1.07, *samples(np.float32)]
        )
        texts = [call(f"cvt.pk.{name}.f32", f"T %a, T %b, i32 {0x11223344}, i1 {high}", "i32") for high in (0, 1)]
        for high, out in enumerate(evaluate(machine, [a, -a, a], texts, [np.uint32] * 2)):
            halves = out.view(np.uint16).reshape(-1, 2)
            assert (halves[:, 1 - high] == (0x1122, 0x3344)[high]).all()
            ours = halves[:, high].copy().view(dtype).reshape(-1, 2).astype(np.float32)
            np.testing.assert_array_equal(ours, np.stack([a, -a], 1).astype(dtype).astype(np.float32))

    def test_stochastic_rounding_is_unbiased(self, machine, name, dtype):
        noise = (np.arange(256, dtype=np.uint32) << 24).view(np.float32)
        text = f"%$n = bitcast T %b to i32; {call(f'cvt.sr.{name}.f32', 'T %a, i32 %$n, i32 0, i32 2', 'i32')}"
        for value in (1 + 19 / 64, -float(ml_dtypes.finfo(dtype).smallest_subnormal) * 1.25):
            (out,) = evaluate(machine, [np.full(256, value, np.float32), noise, noise], [text], [np.uint32])
            assert out.view(dtype).astype(float).reshape(-1, 4).mean(0).tolist() == [0, 0, value, 0]


@only_on("gfx1201")
def test_dot_products_of_small_floats(machine):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 4))
    c = np.arange(64, dtype=np.float32)
    addend = "%$c = bitcast T %c to float"
    inputs = [a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2), c]
    text = f"{addend}; {call('dot4.f32.fp8.bf8', 'T %a, T %b, float %$c', 'float')}"
    check(machine, [x.view(np.uint32).ravel() for x in inputs], {text: ((a * b).sum(1) + c).astype(np.float32)})
    expected = ((a * b)[:, :2].sum(1) + c).astype(np.float32)
    for kind, name, dtype in (("half", "f16", np.float16), ("bfloat", "bf16", ml_dtypes.bfloat16)):
        pairs = "; ".join(f"%${x} = bitcast T %{x} to <2 x {kind}>" for x in "ab") + f"; {addend}"
        factors = f"<2 x {kind}> %$a, <2 x {kind}> %$b"
        narrow = call(f"fdot2.{name}.{name}", f"{factors}, {kind} %$n", kind)
        wide = call("fdot2" + ".f32.bf16" * (name == "bf16"), f"{factors}, float %$c, i1 0", "float")
        texts = [
            f"{pairs}; {wide}",
            f"{pairs}; %$n = fptrunc float %$c to {kind}; %$r = {narrow}; fpext {kind} %$r to float",
        ]
        inputs = [x.view(np.uint32).ravel() for x in (a[:, :2].astype(dtype), b[:, :2].astype(dtype), c)]
        check(machine, inputs, dict.fromkeys(texts, expected))
