"""Memory by address, and what the sanitizer and counting make of it."""

import numpy as np
import pytest

from baregpu.mockgpu.engine.errors import Finding, IllegalInstruction
from baregpu.mockgpu.ir3.launch import Image
from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.pages import GARBAGE_WORD
from tests.mockgpu.ir3.harness import LANE, Machine, halves

POINTER = "(rpt1)mov.u32u32 r4.x, (r)c1.x; (rpt5)nop;"


@pytest.mark.parametrize(("kind", "count"), [("u8", 3), ("u16", 1), ("u16", 4), ("u32", 3)])
def test_global_loads_and_stores(machine, kind, count):
    dtype = f"uint{kind[1:]}"
    data = np.random.default_rng(0).integers(1, 255, (64, 8)).astype(dtype)
    expected, size = data.copy(), data.itemsize
    expected[:, 4 : 4 + count] = data[:, 1 : 1 + count]
    text = f"""{POINTER}
        ldg.a DST=r5.y SRC1=r4.x SRC2=r0.x SRC2_SHIFT=3 OFF=1 SIZE={count} TYPE={kind}
        mad.u24 r4.x, c1.z, r0.x, r4.x
        stg SRC3=r5.y SRC1=r4.x OFF_LO={4 * size} SIZE={count} TYPE={kind}
    """
    machine.lanes(text, constants=[*halves(machine.map(data)), 8 * size], full_vectors=12)
    np.testing.assert_array_equal(data, expected)


def test_a_loaded_byte_must_be_masked(machine):
    text = f"{POINTER} ldg DST=r5.x SRC1=r4.x SIZE=1 TYPE=u8; cov.u16u32 r3.x, hr5.x"
    word = machine.lanes(text, constants=halves(machine.map(np.uint8([7]))))[0, 0]
    assert word & 0xFF == 7 != word


def test_addresses_have_64_bits(machine):
    data = np.arange(64, dtype=np.uint32)
    address = machine.map(data, address=(64 << 32) - 128)
    text = f"""{POINTER}
        ldg.a DST=r3.x SRC1=r4.x SRC2=r2.x SIZE=1 TYPE=u32
        ldg DST=r3.y SRC1=r2.y OFF=-8 SIZE=1 TYPE=u32
    """
    result = machine.lanes(text, LANE + 2**31, 0, 64, constants=halves(address - 2**33))
    np.testing.assert_array_equal(result[:2], [data, [30] * 64])


def test_faults_name_the_instruction_and_the_lane(machine):
    address = machine.map(np.zeros(10, np.uint32), Access.READ)
    access = "SRC1=r4.x SRC2=r0.x SIZE=1 TYPE=u32"
    machine.lanes(
        f"{POINTER} cmps.u.lt p0.x, r0.x, 10; predt; ldg.a DST=r3.x {access}; prede", constants=halves(address)
    )
    with pytest.raises(MemoryFault, match=rf"read fault at {address + 40:#x}.*ldg.a at 0x.*wave 0, lane 10"):
        machine.lanes(f"{POINTER} ldg.a DST=r3.x {access}", constants=halves(address))
    with pytest.raises(MemoryFault, match=r"does not permit it \(stg.a"):
        machine.lanes(f"{POINTER} stg.a SRC3=r3.x {access}", constants=halves(address))
    with pytest.raises(MemoryFault, match="outside the workgroup's shared memory"):
        machine.lanes("ldl DST=r3.x SRC=r2.x SIZE=1 TYPE=u32", 1024, shared_bytes=1024)


def test_private_memory(machine):
    area = {"private_address": machine.map(np.zeros(2 * 64 * 512, np.uint8)), "private_bytes": 512, "private_waves": 2}
    text = "stp DST=r2.w SRC=r2.x OFF_LO=4 SIZE=2 TYPE=u32; bar; ldp DST=r3.x SRC=r2.w OFF=4 SIZE=2 TYPE=u32"
    index = np.arange(128)
    result = machine.lanes(text, index, 7 * index, 0, index % 5 * 4, threads=128, **area)
    np.testing.assert_array_equal(result[:2], [index, 7 * index])
    with pytest.raises(MemoryFault, match="outside the thread's scratch"):
        machine.lanes(text, 0, 0, 0, 504, **area)
    with pytest.raises(IllegalInstruction, match="PERWAVEMEMLAYOUT"):
        machine.lanes(text, private_per_wave=True, **area)


def test_atomics(machine):
    cell = np.int32([100])
    text = f"{POINTER} atomic.g.min DST=r3.x SRC1=r4.x SRC2=r2.x TYPE=s32"
    assert machine.lanes(text, 5 - LANE, constants=halves(machine.map(cell)))[0, :3].tolist() == [100, 5, 4]
    assert cell[0] == -58
    text = "stl DST=r3.x SRC=r3.x SIZE=1 TYPE=u32; atomic.cmpxchg DST=r3.x SRC1=0 SRC1_IM=1 SRC2=r2.x TYPE=u32"
    np.testing.assert_array_equal(machine.lanes(text, LANE + 1, LANE, shared_bytes=1024)[0], LANE)


def test_ldg_k_fills_constants(machine):
    text = f"{POINTER} ldg.k DST=8 SRC1=r4.x OFF=4 LOAD_SIZE_IM=1 TYPE=u32; (rpt3)mov.u32u32 r3.x, (r)c2.x"
    assert machine.lanes(text, constants=halves(machine.map(LANE.copy())))[:, 9].tolist() == [1, 2, 3, 4]


EXCHANGE = """
    shl.b r4.x, r0.x, 2; (rpt2)nop; xor.b r4.y, r4.x, 256; (rpt5)nop
    stl DST=r4.x SRC=r0.x SIZE=1 TYPE=u32
    (ss)(sy)bar; (ss)(sy)nop
    ldl DST=r3.x SRC=r4.y SIZE=1 TYPE=u32
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("(ss)(sy)bar", "nop"), r"race .*stl at 0x\w+ \(entry\+0x48\)"),
        (("256", "512"), "uninitialized read .* ldl"),
        (("(ss)(sy)bar", "cmps.u.lt p0.x, r0.x, 8; (rpt5)nop; br p0.x, #2; (ss)(sy)bar; (jp)nop"), "divergent barrier"),
        (("(rpt2)nop", "nop"), r"missing delay .*xor.b at 0x\w+ \(instruction 7\), workgroup \(0, 0, 0\), wave 0: "),
    ],
)
def test_the_sanitizer(change, message):
    result = Machine(sanitize=True).lanes(EXCHANGE, threads=128, shared_bytes=1024)
    np.testing.assert_array_equal(result[0], np.arange(128) ^ 64)
    with pytest.raises(Finding, match=message):
        Machine(sanitize=True).lanes(EXCHANGE.replace(*change), threads=128, shared_bytes=1024)


def test_the_sanitizer_sees_texels_inside_the_image():
    machine, text = Machine(sanitize=True), "isam DST=r3.x SRC1=r0.x WRMASK=15 TYPE=f32 FULL=1"
    address = machine.map(np.repeat(np.uint32([1] * 8 + [GARBAGE_WORD]), 4))
    machine.lanes(text, textures=(Image(address, "32_32_32_32_FLOAT", 8),))
    with pytest.raises(Finding, match=r"uninitialized read .* isam .* lane 8"):
        machine.lanes(text, textures=(Image(address, "32_32_32_32_FLOAT", 9),))


def test_counts(machine):
    kernels, address = machine.count(), machine.map(np.ones((8, 4), np.float32))
    text = """
        (rpt2)nop; (nop2)add.u r1.x, r0.y, 0
        isam DST=r3.x SRC1=r0.x WRMASK=15 TYPE=f32 FULL=1
        (rpt3)mad.f32 r3.x, r2.x, r2.x, (r)r3.x
        stp DST=r1.x SRC=r3.x SIZE=2 TYPE=u32
        end
    """
    area = {"private_address": machine.map(np.zeros(4 * 64 * 512, np.uint8)), "private_bytes": 512, "private_waves": 4}
    textures = (Image(address, "32_32_32_32_FLOAT", 8),)
    machine.run(machine.launch(text, grid=(3, 1, 1), full_vectors=24, thread_id_register=0, textures=textures, **area))
    (counts,) = kernels
    assert counts.name == "test"
    assert counts.mix == {"wait": 15, "vector": 15, "global": 3, "scratch": 3, "branch": 3}
    assert (counts.loaded.requested, counts.loaded.distinct, counts.scratch_accesses) == (3 * 128, 128, 3)
    assert (counts.resources.occupancy.waves, counts.resources.occupancy.limited_by) == (8, ("registers",))
