"""Registers, operands and categories 1 to 4."""

import numpy as np
import pytest

from baregpu.autogen import ir3
from baregpu.mockgpu.engine.errors import IllegalInstruction
from tests.mockgpu.ir3.harness import LANE, words

f16, f32 = np.float16, np.float32
TINY = np.finfo(f32).tiny
X, Y, Z = np.random.default_rng(0).integers(0, 2**32, (3, 64), np.uint32)
X[:6], Y[:6] = (0, 1, 2**31, 2**32 - 1, 2**31 - 1, 0x800000), (0, 2**32 - 1, 2**31, 33, 1, 3)
SX, SY = (each.view(np.int32).astype(np.int64) for each in (X, Y))
UX, UY = X.astype(np.int64), Y.astype(np.int64)


def signed24(x):
    return (x & 0xFFFFFF ^ 0x800000) - 0x800000


def zeros_above(values):
    return [32 - int(x).bit_length() if x else -1 for x in values]


INTEGERS = {
    "add.u r3.x, r2.x, -7": UX - 7,
    "sub.s r3.x, r2.x, r2.y": SX - SY,
    "(sat)add.u r3.x, r2.x, r2.y": np.minimum(UX + UY, 2**32 - 1),
    "(sat)sub.s r3.x, r2.x, r2.y": np.clip(SX - SY, -(2**31), 2**31 - 1),
    "(ei)add.s r3.x, r2.x, r2.y": SX + SY >> 1,
    "min.s r3.x, r2.x, r2.y": np.minimum(SX, SY),
    "cmps.u.lt r3.x, r2.x, r2.y": X < Y,
    "absneg.s r3.x, (neg)(abs)r2.x": -abs(SX),
    "and.b r3.x, r2.x, (neg)r2.y": X & ~Y,
    "ashr.b r3.x, r2.x, r2.y": SX >> (UY & 31),
    "clz.b r3.x, r2.x": zeros_above(X),
    "clz.s r3.x, r2.x": zeros_above(np.where(SX < 0, ~SX, SX)),
    "mul.s24 r3.x, r2.x, r2.y": signed24(UX) * signed24(UY),
    "mad.u24 r3.x, r2.x, r2.y, r2.z": (X & 0xFFFFFF) * (Y & 0xFFFFFF) + Z,
    "mull.u r3.x, r2.x, r2.y; madsh.m16 r3.x, r2.x, r2.y, r3.x; madsh.m16 r3.x, r2.y, r2.x, r3.x": X * Y,
    "sel.b32 r3.x, r2.z, r2.x, r2.y": np.where(X, Z, Y),
    "shrg r3.x, 5, r2.x, r2.y": X >> 5 | Y,
    # hr4.x and hr4.y are the halves of r2.x, and hr6.y is the upper half of r3.x.
    "add.u hr6.y, hr4.x, hr4.y": (X + (X >> 16)) << 16,
    "add.s r3.x, hr4.x, hr4.y": (X + (X >> 16)).astype(np.int16),
    "mul.u24 r3.x, hr4.x, hr4.y": (X & 0xFFFF) * (X >> 16),
    "cov.u8s32 r3.x, hr4.x": X.astype(np.int8),
}


@pytest.mark.parametrize("text", INTEGERS)
def test_integers(machine, text):
    np.testing.assert_array_equal(machine.lanes(text, X, Y, Z)[0], words(INTEGERS[text]))


def test_mad_rounds_its_product(machine):
    a, b = np.random.default_rng(1).standard_normal((2, 64), f32)
    assert (a.astype(float) * b != a * b).all()
    assert not machine.lanes("mad.f32 r3.x, r2.x, r2.y, (neg)r2.z", a, b, a * b)[0].any()
    a, b = a.astype(f16), b.astype(f16)
    assert not machine.lanes("mad.f16 hr6.x, hr4.x, hr4.z, (neg)hr5.x", a, b, a * b)[0].any()


def test_denormals_are_flushed_but_moves_keep_them(machine):
    text = "mul.f r3.x, r2.x, r2.y; mad.f32 r3.y, r2.x, r2.y, r2.z; mov.f32f32 r3.z, r2.x; cmps.f.ne r3.w, r2.x, (0.0)"
    x = f32([-TINY / 2, TINY])
    result = machine.lanes(text, x, f32([2**30, 0.5]), f32([0, TINY]))[:, :2]
    np.testing.assert_array_equal(result, [words(f32([-0.0, 0])), words(f32([0, TINY])), words(x), [0, 1]])
    assert machine.lanes("add.f hr6.x, hr4.x, hr4.x", f16([2**-15, 2**-14]))[0, :2].tolist() == [0, 0x800]


def test_nans_zeros_and_saturation(machine):
    text = "min.f r3.x, r2.x, r2.y; max.f r3.y, r2.x, r2.y; cmps.f.ne r3.z, r2.x, r2.y; (sat)add.f r3.w, r2.x, r2.y"
    result = machine.lanes(text, f32([np.nan, 2, 0, 3]), f32([1, np.nan, -0.0, 4]))[:, :4]
    expected = [f32([1, 2, -0.0, 3]), f32([1, 2, 0, 4]), [1, 1, 0, 1], f32([0, 0, 0, 1])]
    np.testing.assert_array_equal(result, list(map(words, expected)))


@pytest.mark.parametrize(
    ("rounding", "integers", "steps", "largest"),
    [
        ("", [1, -1, 2], [0, 0], [65504, -65504]),
        ("(even)", [2, -2, 2], [1, 1], [np.inf, -np.inf]),
        ("(pos_infinity)", [2, -1, 3], [1, 0], [np.inf, -65504]),
        ("(neg_infinity)", [1, -2, 2], [0, 1], [65504, -np.inf]),
    ],
)
def test_conversions_round_as_told(machine, rounding, integers, steps, largest):
    text = f"cov.f32s32 {rounding}r3.x, r2.x; cov.s32f32 {rounding}r3.y, r2.y; cov.f32f16 {rounding}hr7.x, r2.z"
    signs, steps = np.array([1, -1]), np.array(steps)
    inputs = f32([1.5, -1.5, 2.5, 3e9, np.nan]), signs * (2**25 + 3), f32([2049.5, -2049.5, 1e6, -1e6])
    whole, single, half, _ = machine.lanes(text, *inputs)
    assert whole.view(np.int32)[:5].tolist() == [*integers, 2**31 - 1, 0]
    assert single.view(f32)[:2].tolist() == list(signs * (2**25 + 4 * steps))
    assert half.astype(np.uint16).view(f16)[:4].tolist() == [*signs * (2048 + 2 * steps), *largest]


def test_a_half_destination_rounds_toward_zero(machine):
    assert machine.lanes("add.f hr6.x, r2.x, (1.0)", f32([2048.5]))[0, 0] == words(f16(2048))


@pytest.mark.parametrize(
    ("name", "function", "absolute"),
    [
        ("rcp", np.reciprocal, 0),
        ("rsq", lambda x: x**-0.5, 0),
        ("exp2", np.exp2, 0),
        ("log2", np.log2, 2**-23),
        ("sin", np.sin, 2**-19),
    ],
)
def test_special_functions_are_near_but_not_correctly_rounded(machine, name, function, absolute):
    x = np.linspace(0.3, 3, 64, dtype=f32)
    result, exact = machine.lanes(f"{name} r3.x, r2.x", x)[0].view(f32), function(x.astype(float))
    assert (abs(result - exact) <= 3 * np.spacing(abs(result)) + absolute).all()
    assert (result != exact.astype(f32)).sum() > 16


def test_repeats_advance_the_sources_that_ask(machine):
    result = machine.lanes("(rpt3)mad.u24 r3.x, (r)c1.x, r2.x, (r)r2.x", 10, 1, 2, 3, constants=[5, 6, 7, 8])
    assert result[:, 0].tolist() == [60, 61, 72, 83]


def test_half_constants_are_demoted_or_packed(machine):
    text, constants = "add.f hr6.x, hc1.x, h(0.5); mov.u16u16 hr6.z, hc2.y", [*words(f32([1.5, 0, 0, 0])), 0, 0x70009]
    assert machine.lanes(text, constants=constants)[:2, 0].tolist() == [words(f16(2)), 9]
    assert machine.lanes(text, constants=constants, constant_demotion=False)[1, 0] == 0x3FC0


def test_half_registers_can_be_a_file_of_their_own(machine):
    text = "mov.u16u16 hr4.x, 9; cov.u16u32 r3.x, hr4.x; mov.u32u32 r3.y, r2.x"
    assert machine.lanes(text, 0x10001, merged_registers=False, half_vectors=5)[:2, 0].tolist() == [9, 0x10001]
    assert machine.lanes(text, 0x10001)[:2, 0].tolist() == [9, 0x10009]


def test_each_lane_has_its_own_address_register(machine):
    text = "cov.u32s16 a0.x, r2.w; add.u r4.x, r<a0.x+8>, c<a0.x+4>; mov.u32u32 r<a0.x+12>, r4.x"
    result = machine.lanes(text, 10, 20, 30, LANE % 3, constants=[1, 2, 3])
    np.testing.assert_array_equal(result[:3], [(n == LANE % 3) * 11 * (n + 1) for n in range(3)])
    with pytest.raises(IllegalInstruction, match="writes beyond its registers"):
        machine.lanes(text, 0, 0, 0, LANE)


def test_swz_reads_before_it_writes(machine):
    text = "swz DST0=r2.x DST1=r2.y SRC0=r2.y SRC1=r2.x SRC_TYPE=u32 DST_TYPE=u32; (rpt1)mov.u32u32 r3.x, (r)r2.x"
    assert machine.lanes(text, 1, 2)[:2, 0].tolist() == [2, 1]


def test_a_shared_register_takes_the_first_active_lane(machine):
    text = "cmps.u.lt p0.x, r0.x, 5; predf; mov.u32u32 r49.x, r2.x; prede; mov.u32u32 r3.x, r49.x"
    assert (machine.lanes(text, LANE * 3)[0] == 15).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("add.u r8.x, r0.x, 1", r"add.u \[\w{16}\] at 0x\w+28: r8.x lies beyond the thread's 32 full registers"),
        ("add.u r3.x, c8.x, 1", "c8.x lies beyond the 8 vectors of CONSTLEN"),
        ("dp4acc DST=r3.x", "dp4acc .* only later chips"),
        ("sad.s32 r3.x, r2.x, r2.y, r2.z", "sad.s32 .* only later chips"),
        ("add.u a0.x, r0.x, 1", "only later chips have a scalar ALU"),
        ("(sat)sel.b32 r3.x, r0.x, r0.x, r0.x", r"sel.b32\(sat\)"),
        ("cov.u8f32 r3.x, hr0.x", "cov does not work from u8 to f32"),
        ("add.u r3.x, c0.x, c0.y", "only one source can be a constant or a shared register"),
        ("add.u r3.x, r48.x, c0.y", "only one source can be a constant or a shared register"),
        ("mad.u24 r3.x, r0.x, r48.x, r0.x", "second source cannot be a shared register"),
        ("cbits.b r3.x, r0.x", "only 16 bits"),
        (f"word {ir3.LATER['lock'].bits}", "lock .* no instruction of the Adreno 630"),
        ("word 0x4500000000000000", "category 2 .* no instruction of the Adreno 630"),
    ],
)
def test_refusals_name_the_instruction_once_it_is_reached(machine, text, message):
    machine.lanes(f"jump #2; {text}")
    with pytest.raises(IllegalInstruction, match=message):
        machine.lanes(text)
