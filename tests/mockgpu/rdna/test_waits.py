"""LLVM's code runs clean under sanitize, and is reported without any one of its waits. tests/outside has each rule."""

import struct

import numpy as np
import pytest

import baregpu as bg
from tests.mockgpu.rdna.harness import load, object_of, store

S_NOP = struct.pack("I", 0xBF800000)
# The opcodes of SOPP that wait for loads: s_waitcnt, or RDNA4's s_wait_loadcnt, s_wait_dscnt and s_wait_kmcnt.
WAITS = {"gfx1100": (9,), "gfx1201": (64, 70, 71), "gfx942": (12,)}
LDS = "@near = internal addrspace(3) global [64 x i32] poison"
BODY = f"""
    {load("x", "%data", "i32")}
    {store("x", "@near", "i32", "%thread", 3)}
    %y = load volatile i32, ptr addrspace(3) %x.to
    %sum = add i32 %y, 1
    {store("sum", "%data", "i32")}
"""


def run(device, image):
    data = device.alloc(256)
    data.write(np.arange(64, dtype=np.int32).tobytes())
    device.submit(device.commands().dispatch(device.load(image, "test"), [data], (1,), (64,))).wait(60)
    return np.frombuffer(data.read(), np.int32).tolist()


@pytest.mark.mockgpu(options="sanitize")
@pytest.mark.parametrize("mockgpu", WAITS, indirect=True)
def test_each_wait_is_missed(mockgpu):
    chip = mockgpu.chip.name
    image = object_of(chip, "data", BODY, LDS)
    endings = [struct.pack("H", 0xBF80 | number) for number in WAITS[chip]]
    places = [at for at in range(0, len(image), 4) if image[at + 2 : at + 4] in endings]
    loads = {"gfx942": ("s_load_dwordx2", "global_load_dword", "ds_read_b32")}
    for at, name in zip(places, loads.get(chip, ("s_load_b64", "global_load_b32", "ds_load_b32")), strict=True):
        with pytest.raises(bg.SanitizerError, match=f"missing wait in kernel 'test'.* while {name} at"):
            run(mockgpu, image[:at] + S_NOP + image[at + 4 :])
    assert run(mockgpu, image) == list(range(1, 65))
