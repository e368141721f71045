"""The MODE register, and clocks."""

import time
from fractions import Fraction

import numpy as np
import pytest

from baregpu.mockgpu.rdna import IllegalInstruction
from tests.mockgpu.rdna.harness import from_ir, load, only_on, store

pytestmark = only_on("gfx1100", "gfx1201", "gfx942")

ROUNDING_FIELD, DENORMAL_FIELD, OVERFLOW_FIELD = 1 | 3 << 11, 1 | 4 << 6 | 3 << 11, 1 | 23 << 6
STRICT = 'metadata !"round.dynamic", metadata !"fpexcept.strict") strictfp'


def in_mode(field, value):
    """The product of two numbers after s_setreg, and what s_getreg then gives."""
    body = f"""{load("a", "%in", "float")} {load("b", "%factors", "float")}
        call void @llvm.amdgcn.s.setreg(i32 {field}, i32 {value}) strictfp
        %y = call float @llvm.experimental.constrained.fmul(float %a, float %b, {STRICT}
        %read = call i32 @llvm.amdgcn.s.getreg(i32 {field}) strictfp
        {store("y", "%out", "float")} store i32 %read, ptr addrspace(1) %mode"""
    return from_ir("in,factors,out,mode,i32 %value", body, attributes="strictfp")


def rounded(exact, direction):
    nearest = np.float32(exact)
    is_above = Fraction(float(nearest)) > exact
    other = np.nextafter(nearest, np.float32(-np.inf if is_above else np.inf))
    low, high = sorted((nearest, other))
    return (nearest, high, low, min(low, high, key=abs))[direction]


def test_rounding_modes(machine):
    a, b = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float32)
    products = [Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b, strict=True)]
    out, mode = np.zeros_like(a), np.zeros(1, np.int32)
    for value, direction in (("%value", 1), ("%value", 2), ("%value", 0), ("3", 3)):
        machine.run(in_mode(ROUNDING_FIELD, value), a, b, out, mode, np.int32(direction))
        assert out.tolist() == [rounded(product, direction) for product in products]
        assert mode[0] == direction
    machine.run(in_mode(DENORMAL_FIELD, "15"), a, b, out, mode, np.int32(0), float_mode=0xF2)
    assert out.tolist() == [rounded(product, 2) for product in products]
    # The calling thread worked too, and must round to nearest again.
    assert (a * b).tolist() == [rounded(product, 0) for product in products]


def test_denormal_modes(machine):
    a, b, out = np.full(64, 1e-30, np.float32), np.full(64, 1e-10, np.float32), np.zeros(64, np.float32)
    for kept in (15, 0):
        machine.run(in_mode(DENORMAL_FIELD, "%value"), a, b, out, np.zeros(1, np.int32), np.int32(kept))
        np.testing.assert_array_equal(out, a * b * bool(kept))


@pytest.mark.parametrize("value", ["1", "%value"])
def test_other_modes_are_refused(machine, value):
    with pytest.raises(IllegalInstruction, match=r"s_setreg.*bits of MODE"):
        machine.run(in_mode(OVERFLOW_FIELD, value), *np.zeros((4, 64), np.float32), np.int32(1))


def test_the_real_time_clock_counts_at_100_megahertz(machine):
    body = """%now = call i64 @llvm.readsteadycounter()
        %cycles = call i64 @llvm.readcyclecounter()
        store i64 %now, ptr addrspace(1) %out
        store i64 %cycles, ptr addrspace(1) %more"""
    before = time.monotonic_ns()
    machine.run(from_ir("out,more", body), out := np.zeros(1, np.int64), cycles := np.full(1, -1, np.int64))
    after = time.monotonic_ns()
    assert before // 10 <= out[0] <= after // 10
    assert 0 <= cycles[0] < 1 << 20 if machine.chip == "gfx1100" else before <= cycles[0] <= after
