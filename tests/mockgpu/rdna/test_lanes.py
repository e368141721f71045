"""Divergence, register indexing, and operations across lanes."""

import numpy as np
import pytest

from baregpu.mockgpu.rdna import IllegalInstruction
from tests.mockgpu.rdna.harness import element, from_ir, load, store

LANE = np.arange(32)
DATA = np.random.default_rng(0).integers(1, 1 << 30, (2, 32), np.int32)
OLD = -7


def from_lanes(sources):
    return DATA[:, sources]


def dpp(control, rows=15, banks=15, zero="false"):
    return f"update.dpp(i32 {OLD}, i32 %x, i32 {control}, i32 {rows}, i32 {banks}, i1 {zero})"


CROSS_LANE = {
    "ds.bpermute(i32 %bytes, i32 %x)": from_lanes(LANE * 5 % 32),
    "ds.permute(i32 %bytes, i32 %x)": from_lanes(np.argsort(LANE * 5 % 32)),
    f"ds.swizzle(i32 %x, i32 {16 << 10 | 31})": from_lanes(LANE ^ 16),
    f"ds.swizzle(i32 %x, i32 {2 << 5 | 24})": from_lanes(LANE & 24 | 2),
    f"ds.swizzle(i32 %x, i32 {0x801B})": from_lanes(LANE ^ 3),
    f"ds.swizzle(i32 %x, i32 {0xC020})": from_lanes((LANE + 1) % 32),
    "readlane(i32 %x, i32 9)": from_lanes(LANE * 0 + 9),
    "readfirstlane(i32 %x)": from_lanes(LANE * 0),
    "writelane(i32 77, i32 3, i32 %x)": np.where(LANE == 3, 77, DATA),
    "mbcnt.lo(i32 -2, i32 %x)": DATA + np.maximum(LANE - 1, 0),
    "ballot(i1 %odd)": (DATA.astype(np.int64) % 2 << LANE).sum(1, keepdims=True).astype(np.int32) + DATA * 0,
    "permlane16(i32 0, i32 %x, i32 u0x89ABCDEF, i32 u0x01234567, i1 false, i1 false)": from_lanes(LANE ^ 15),
    "permlanex16(i32 0, i32 %x, i32 u0x76543210, i32 u0xFEDCBA98, i1 false, i1 false)": from_lanes(LANE ^ 16),
    f"mov.dpp8(i32 %x, i32 {0o01234567})": from_lanes(LANE ^ 7),
    dpp(0xB1): from_lanes(LANE ^ 1),
    dpp(0x102): np.where(LANE % 16 < 14, from_lanes((LANE + 2) % 32), OLD),
    dpp(0x111, zero="true"): np.where(LANE % 16 > 0, from_lanes(LANE - 1), 0),
    dpp(0x123): from_lanes(LANE & 16 | LANE - 3 & 15),
    dpp(0x140, rows=2): np.where(LANE >= 16, from_lanes(LANE ^ 15), OLD),
    dpp(0x141, banks=5): np.where(LANE % 8 < 4, from_lanes(LANE ^ 7), OLD),
    dpp(0x155): from_lanes(LANE & 16 | 5),
    dpp(0x168): from_lanes(LANE ^ 8),
}


@pytest.mark.parametrize("call", CROSS_LANE)
def test_cross_lane(machine, call):
    body = f"""{load("x", "%in", "i32")} %bytes = mul i32 %lane, 20
        %odd = trunc i32 %x to i1
        %y = call i32 @llvm.amdgcn.{call}
        {store("y", "%out", "i32")}"""
    machine.run(from_ir("in,out", body), DATA, out := np.zeros_like(DATA))
    np.testing.assert_array_equal(out, CROSS_LANE[call])


def test_inactive_lanes_read_as_zero_and_keep_their_registers(machine):
    body = f"""{load("x", "%in", "i32")} %bytes = mul i32 %lane, 8
        %low = icmp ult i32 %lane, 12
        br i1 %low, label %some, label %all
      some:
        %fetched = call i32 @llvm.amdgcn.ds.bpermute(i32 %bytes, i32 %x)
        br label %all
      all:
        %y = phi i32 [%fetched, %some], [%x, %entry]
        {store("y", "%out", "i32")}"""
    machine.run(from_ir("in,out", body), DATA, out := np.zeros_like(DATA))
    np.testing.assert_array_equal(out, np.where(LANE < 6, from_lanes(LANE * 2 % 32), np.where(LANE < 12, 0, DATA)))


def test_lanes_leave_a_loop_at_different_times(machine):
    body = f"""%start = add i32 %i, 2
        br label %loop
      loop:
        %x = phi i32 [%start, %entry], [%next, %loop]
        %steps = phi i32 [0, %entry], [%more, %loop]
        %odd = trunc i32 %x to i1
        %triple = mul i32 %x, 3
        %up = add i32 %triple, 1
        %down = lshr i32 %x, 1
        %next = select i1 %odd, i32 %up, i32 %down
        %more = add i32 %steps, 1
        %one = icmp eq i32 %next, 1
        br i1 %one, label %done, label %loop
      done:
        {store("more", "%out", "i32")}"""

    def collatz(x):
        return 0 if x == 1 else 1 + collatz(3 * x + 1 if x % 2 else x // 2)

    machine.run(from_ir("out", body), out := np.zeros(6400, np.int32), groups=100)
    assert out.tolist() == [collatz(x + 2) for x in range(6400)]


def test_register_indexing_is_bounded_by_the_allocation(machine):
    body = f"""{load("row", "%in", "<16 x i32>")} %changed = insertelement <16 x i32> %row, i32 -1, i32 %to
        %y = extractelement <16 x i32> %changed, i32 %from
        {store("y", "%out", "i32")}"""
    kernel, data = from_ir("in,out,i32 %to,i32 %from", body), np.arange(64 * 16, dtype=np.int32).reshape(64, 16)
    for to, expected in ((3, data[:, 11]), (11, -1)):
        machine.run(kernel, data, out := np.zeros(64, np.int32), np.int32(to), np.int32(11))
        np.testing.assert_array_equal(out, expected)
    for indexes in ((300, 0), (0, -1)):
        with pytest.raises(IllegalInstruction, match=r"v_movrel.*M0 points beyond"):
            machine.run(kernel, data, out, *np.int32(indexes))


def test_thread_and_workgroup_ids_in_three_dimensions(machine):
    grid, start, block = (4, 3, 5), (1, 0, 2), (5, 3, 3)
    body, index = "", "0"
    for kind, sizes in (("workgroup", grid), ("workitem", block)):
        for axis, size in reversed(list(zip("xyz", sizes, strict=True))):
            name = f"%{kind}.{axis}"
            body += f"""{name} = call i32 @llvm.amdgcn.{kind}.id.{axis}()
                {name}.scaled = mul i32 {index}, {size}
                {name}.index = add i32 {name}.scaled, {name}\n"""
            index = f"{name}.index"
    body += element("own", "%out", "i32", index) + "atomicrmw add ptr addrspace(1) %own, i32 1 monotonic"
    out = np.zeros((*grid[::-1], 45), np.int32)
    machine.run(from_ir("out", body), out, groups=grid, threads=block, start=start)
    expected = np.zeros_like(out)
    expected[2:, :, 1:] = 1
    np.testing.assert_array_equal(out, expected)
