"""What changes when a wave has 64 lanes, on RDNA and on CDNA3; and workgroups that the grid's edge cuts short."""

import numpy as np
import pytest

from baregpu.mockgpu.memory import MemoryFault
from tests.mockgpu.rdna.harness import WAVE64, element, from_ir, load, only_on, store
from tests.mockgpu.rdna.test_lanes import OLD, dpp

LANE = np.arange(64)
DATA = np.random.default_rng(0).integers(1, 1 << 30, 64, np.int32)
everywhere = only_on(*WAVE64)


def cross_lane(machine, call):
    body = f"""{load("x", "%in", "i32")} %bytes = mul i32 %thread, 20
        %y = call i32 @llvm.amdgcn.{call}
        {store("y", "%out", "i32")}"""
    machine.run(from_ir("in,out", body), DATA, out := np.zeros_like(DATA))
    return out


SHARED = {
    f"ds.swizzle(i32 %x, i32 {16 << 10 | 31})": DATA[LANE ^ 16],
    "readlane(i32 %x, i32 41)": DATA[LANE * 0 + 41],
    "writelane(i32 77, i32 35, i32 %x)": np.where(LANE == 35, 77, DATA),
    "mbcnt.lo(i32 -1, i32 %x)": DATA + np.minimum(LANE, 32),
    "mbcnt.hi(i32 -2, i32 %x)": DATA + np.maximum(LANE - 33, 0),
    dpp(0x140, rows=9): np.where((LANE < 16) | (LANE >= 48), DATA[LANE ^ 15], OLD),
}
RDNA_ONLY = {
    "permlane64(i32 %x)": DATA[LANE ^ 32],
    "permlanex16(i32 0, i32 %x, i32 u0x76543210, i32 u0xFEDCBA98, i1 false, i1 false)": DATA[LANE ^ 16],
    f"mov.dpp8(i32 %x, i32 {0o01234567})": DATA[LANE ^ 7],
}
CDNA_ONLY = {
    dpp(0x130): np.where(LANE < 63, np.roll(DATA, -1), OLD),
    dpp(0x134): np.roll(DATA, -1),
    dpp(0x138, zero="true"): np.where(LANE > 0, np.roll(DATA, 1), 0),
    dpp(0x13C): np.roll(DATA, 1),
    dpp(0x142, rows=0xA): np.where(LANE & 16, DATA[(LANE & 48) - 1], OLD),
    dpp(0x143, rows=0xC): np.where(LANE >= 32, DATA[31], OLD),
    dpp(0x153): DATA[LANE & 48 | 3],
}


@everywhere
def test_cross_lane(machine):
    for call, expected in (SHARED | (CDNA_ONLY if machine.chip == "gfx942" else RDNA_ONLY)).items():
        np.testing.assert_array_equal(cross_lane(machine, call), expected, call)


@everywhere
def test_rdna3_permutes_each_half_by_itself(machine):
    sources = LANE & 32 | LANE * 5 % 32 if "gfx1100" in machine.chip else LANE * 5 % 64
    np.testing.assert_array_equal(cross_lane(machine, "ds.bpermute(i32 %bytes, i32 %x)"), DATA[sources])
    np.testing.assert_array_equal(cross_lane(machine, "ds.permute(i32 %bytes, i32 %x)")[sources], DATA)


@everywhere
def test_masks_and_branches_see_the_upper_lanes(machine):
    body = f"""{load("x", "%in", "i64")} %late = icmp ugt i32 %thread, 39
        br i1 %late, label %some, label %done
      some:
        %odd = trunc i64 %x to i1
        %votes = call i64 @llvm.amdgcn.ballot(i1 %odd)
        %lowest = call i32 @llvm.amdgcn.readfirstlane(i32 %thread)
        %wide = zext i32 %lowest to i64
        %sum = add i64 %votes, %x
        %y = add i64 %sum, %wide
        {store("y", "%out", "i64")} br label %done
      done:"""
    data = np.random.default_rng(0).integers(0, 1 << 64, 64, np.uint64)
    machine.run(from_ir("in,out", body), data, out := np.zeros_like(data), threads=60)
    votes = sum(int(data[lane] % 2) << lane for lane in range(40, 60))
    assert out.tolist() == [(votes + int(x) + 40) % 2**64 * (40 <= lane < 60) for lane, x in enumerate(data)]


@everywhere
def test_scratch_and_shared_memory(machine):
    body = f"""%own = alloca [50 x i32], addrspace(5)
        %slot = urem i32 %thread, 50
        {store("thread", "%own", "i32", "%slot", 5).replace("store", "store volatile")}
        {load("x", "%own", "i32", "%slot", 5).replace("load", "load volatile")}
        {store("x", "@tile", "i32", "%thread", 3)}
        fence syncscope("workgroup") release
        call void @llvm.amdgcn.s.barrier()
        fence syncscope("workgroup") acquire
        %other = sub i32 199, %thread
        {load("y", "@tile", "i32", "%other", 3)} {store("y", "%out", "i32", "%thread")}"""
    kernel = from_ir("out", body, "@tile = addrspace(3) global [200 x i32] poison")
    machine.run(kernel, out := np.zeros(200, np.int32), threads=200)
    assert out.tolist() == list(reversed(range(200)))
    with pytest.raises(MemoryFault, match="wave 3, lane 7"):
        machine.run(kernel, out[:-1], threads=200)


@only_on("gfx1100", "gfx942")
@pytest.mark.parametrize("threads", [(23, 7, 5), (20, 3, 4), (3, 2, 1)])
def test_partial_workgroups(machine, threads):
    block, body, index = (10, 3, 4), "", "0"
    for axis, size in reversed(list(zip("xyz", block, strict=True))):
        body += f"""%g{axis} = call i32 @llvm.amdgcn.workgroup.id.{axis}()
            %t{axis} = call i32 @llvm.amdgcn.workitem.id.{axis}()
            %first{axis} = mul i32 %g{axis}, {size}
            %id{axis} = add i32 %first{axis}, %t{axis}
            %scaled{axis} = mul i32 {index}, 32
            %index{axis} = add i32 %scaled{axis}, %id{axis}\n"""
        index = f"%index{axis}"
    body += element("own", "%out", "i32", index) + "atomicrmw add ptr addrspace(1) %own, i32 1 monotonic"
    groups, last = -(-np.array(threads) // block), np.array(threads) % block
    out, expected = np.zeros((2, 32, 32, 32), np.int32)
    machine.run(
        from_ir("out", body), out, groups=tuple(groups.tolist()), threads=block, last_block=tuple(last.tolist())
    )
    expected[tuple(map(slice, reversed(threads)))] = 1
    np.testing.assert_array_equal(out, expected)
