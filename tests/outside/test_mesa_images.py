"""Mesa's code for images and storage buffers. Our driver binds no UAVs, so these run straight on the engine."""

import numpy as np
import pytest
from tinygrad.runtime.autogen import mesa

from baregpu.mockgpu.ir3.launch import Image, Sampler
from tests.mockgpu.ir3.harness import Machine
from tests.outside.mesa import disassemble
from tests.outside.mesa_nir import Shader

RANDOM = np.random.default_rng(0)
FLAT = {"image_dim": mesa.GLSL_SAMPLER_DIM_2D}


def run(machine, shader, uses, **descriptors):
    kernel = shader.compile(wave_size=64)
    assert [name for name in uses if name not in "\n".join(disassemble(kernel.code))] == []
    fields = ("constants", "full_vectors", "half_vectors", "branch_stack", "thread_id_register", "group_id_register")
    settings = {field: getattr(kernel, field) for field in fields}
    machine.run(machine.launch(kernel.code, block=shader.block, **settings, **descriptors))


def image(machine, array, name):
    return Image(machine.map(array), name, array.shape[1], array.shape[0], array.strides[0])


@pytest.mark.parametrize(("access", "load"), [(0, "ldib"), (mesa.ACCESS_CAN_REORDER, "isam")])
@pytest.mark.parametrize("bits", [16, 32])
def test_an_image_is_transposed_into_another(bits, access, load):
    s = Shader("", (8, 8, 1))
    s.nir.contents.info.num_images = 2
    x, y = s.thread_id(0), s.thread_id(1)
    texel = s.intrinsic(
        "image_load", 1, s.vec4(x, y, 0, 0), 0, 0, count=4, access=access, dest_type=mesa.nir_type_float32, **FLAT
    )
    s.intrinsic(
        "image_store", 0, s.vec4(y, x, 0, 0), 0, s.fneg(texel), 0, count=4, src_type=mesa.nir_type_float32, **FLAT
    )
    machine, data = Machine(sanitize=True), RANDOM.uniform(1, 2, (8, 8, 4)).astype(f"float{bits}")
    output = np.zeros_like(data)
    target, source = (image(machine, each, f"{bits}_" * 4 + "FLOAT") for each in (output, data))
    run(machine, s, [load, "stib"], uavs=(target, source), textures=(source,), samplers=(Sampler(),))
    np.testing.assert_array_equal(output, -data.transpose(1, 0, 2))


def test_a_storage_buffer_is_loaded_stored_and_updated():
    s = Shader("")
    s.nir.contents.info.num_ssbos = 2
    offset, aligned = s.imul(s.thread_id(), 8), {"align_mul": 8, "count": 2}
    pair = s.intrinsic("load_ssbo", 0, offset, **aligned)
    s.intrinsic("store_ssbo", s.iadd(pair, 1), 0, offset, write_mask=3, **aligned)
    s.intrinsic("ssbo_atomic", 1, 0, s.channel(pair, 0), atomic_op=mesa.nir_atomic_op_iadd)
    s.intrinsic("ssbo_atomic_swap", 1, 4, 5, 9, atomic_op=mesa.nir_atomic_op_cmpxchg)
    machine, before = Machine(sanitize=True), RANDOM.integers(0, 2**20, (1, 128), np.uint32)
    arrays = before.copy(), np.array([[0, 5]], np.uint32)
    run(machine, s, ["ldib", "stib", "atomic.b"], uavs=tuple(image(machine, each, "32_UINT") for each in arrays))
    np.testing.assert_array_equal(arrays[0], before + 1)
    assert arrays[1].tolist() == [[before[0, ::2].sum(), 9]]
