"""Buffer instructions: addresses, and the range check that stands in for a fault."""

import numpy as np
import pytest

from baregpu.mockgpu.rdna import IllegalInstruction
from tests.mockgpu.rdna.harness import from_ir, only_on, store

pytestmark = only_on("gfx1100", "gfx1201 wave64", "gfx942")

WORDS = np.arange(1, 1025, dtype=np.int32)
LANE = np.arange(64)
STRUCTURED, RAW = 1, 3  # RDNA's OOB_SELECT


def run(machine, body, data, records, stride=0, check=RAW, formatted=True, width=1):
    address, out = machine.map(data), np.full((64, width), -1, np.int32)
    flags = 0x20000 * formatted if machine.chip == "gfx942" else 0x4000 * formatted | check << 28
    resource = np.uint32([address & 0xFFFFFFFF, address >> 32 | stride << 16, records, flags])
    body = f"%r = load <4 x i32>, ptr addrspace(4) %resource\n %bytes = mul i32 %thread, {4 * width}\n {body}"
    machine.run(from_ir("ptr addrspace(4) %resource,out", body), resource, out)
    return out


def test_each_word_of_a_raw_load_has_its_own_check(machine):
    body = f"""%x = call <4 x i32> @llvm.amdgcn.raw.buffer.load(<4 x i32> %r, i32 %bytes, i32 8, i32 0)
        {store("x", "%out", "<4 x i32>")}"""
    out = run(machine, body, WORDS[:101].copy(), records=404, width=4)
    assert out.ravel().tolist() == [*WORDS[2:101], *[0] * 157]
    assert not run(machine, body, WORDS, records=404, width=4, formatted=False).any()
    with pytest.raises(IllegalInstruction, match="swizzled"):
        run(machine, body, WORDS, records=404, width=4, stride=0x8000)


def test_stores_and_atomics_out_of_range_are_dropped(machine):
    body = f"""call void @llvm.amdgcn.raw.buffer.store(i32 %thread, <4 x i32> %r, i32 %bytes, i32 0, i32 0)
        %x = call i32 @llvm.amdgcn.raw.buffer.atomic.add(i32 100, <4 x i32> %r, i32 %bytes, i32 0, i32 0)
        {store("x", "%out", "i32")}"""
    out = run(machine, body, data := np.full(64, 7, np.int32), records=160)
    np.testing.assert_array_equal(data, np.where(LANE < 40, LANE + 100, 7))
    np.testing.assert_array_equal(out[:, 0], np.where(LANE < 40, LANE, 0))


def test_structured_buffers_check_the_index(machine):
    body = f"""%half = call i16 @llvm.amdgcn.struct.buffer.load(<4 x i32> %r, i32 %thread, i32 4, i32 0, i32 0)
        %x = zext i16 %half to i32
        {store("x", "%out", "i32")}"""
    out = run(machine, body, WORDS, records=50, stride=12, check=STRUCTURED)
    np.testing.assert_array_equal(out[:, 0], np.where(LANE < 50, WORDS[3 * LANE + 1], 0))


def test_scalar_loads(machine):
    body = f"""%x = call <4 x i32> @llvm.amdgcn.s.buffer.load(<4 x i32> %r, i32 8, i32 0)
        {store("x", "%out", "<4 x i32>")}"""
    assert (run(machine, body, WORDS[:5].copy(), records=20, width=4) == [3, 4, 5, 0]).all()
