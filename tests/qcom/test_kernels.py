"""Textures, and shared and private memory."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.pipeline import compile_tile
from baregpu.compiler.tile.expr import Image, index_value, load, part, texel, vector_lane
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.adreno_image import Texture, pack_image, unpack_image
from baregpu.core.chips import A630
from tests.conformance.kernels import add, filled, image_of, words

WIDTH, HEIGHT, PITCH = 5, 3, 128
pytestmark = pytest.mark.mockgpu("a630", options="sanitize")


def edited(device, image, **changes):
    (kernel,) = unpack_image(image.code)[1]
    signature = replace(kernel.signature, shared_bytes=changes.pop("shared_bytes", kernel.signature.shared_bytes))
    return device.load(pack_image("a630", [replace(kernel, signature=signature, **changes)]), image.name)


def sampler(device, dtype):
    """Copies a texture, and a border of one texel around it."""
    texture = Texture(dtype.numpy.itemsize, WIDTH, HEIGHT, PITCH)
    kernel = TileKernel("sample", (HEIGHT + 2, 1, 1), (WIDTH + 2, 1, 1))
    out = kernel.pointer(bg.float32, (HEIGHT + 2) * (WIDTH + 2) * 4, writable=True)
    source = kernel.pointer(dtype, texture.nbytes // texture.channel_bytes, alignment=64)
    value = texel(Image(source, texture), kernel.thread() - 1, kernel.group() - 1)
    for channel in range(4):
        place = (kernel.group() * (WIDTH + 2) + kernel.thread()) * 4 + channel
        kernel.store(out, place, part(value, vector_lane(4), channel))
    image = compile_tile(kernel, A630)
    loaded = device.load(image.code, image.name)
    return texture, lambda commands, *args: commands.dispatch(loaded, args, image.grid, image.block)


@pytest.mark.parametrize("dtype", [bg.float16, bg.float32])
def test_a_replay_shows_another_buffer_through_the_texture(mockgpu, dtype):
    (texture, sample), commands = sampler(mockgpu, dtype), mockgpu.commands()
    size, rows = (HEIGHT + 2) * (WIDTH + 2) * 16, (HEIGHT, PITCH // texture.channel_bytes)
    data = [np.random.default_rng(seed).normal(size=rows).astype(dtype.numpy) for seed in range(4)]
    buffers = [mockgpu.alloc(64 + texture.nbytes) for _ in data]
    for buffer, values in zip(buffers, data, strict=True):
        buffer[64:].write(values)
    outs = [mockgpu.alloc(size) for _ in data]
    sample(commands, outs[0], buffers[0][64:])
    sample(commands, commands.parameter(size), commands.parameter(64 + texture.nbytes)[64:])
    for out, buffer in zip(outs[1:], buffers[1:], strict=True):
        mockgpu.submit(commands, [out, buffer])
    for out, values in zip(outs, data, strict=True):
        expected = np.pad(values[:, : 4 * WIDTH].astype(np.float32), [(1, 1), (4, 4)])
        assert out.read() == expected.tobytes()


def test_memory_that_cannot_be_the_texture_is_refused(mockgpu):
    texture, sample = sampler(mockgpu, bg.float32)
    out, memory, commands = mockgpu.alloc(1024), mockgpu.alloc(1024), mockgpu.commands()
    for short in (memory[: texture.nbytes - 1], mockgpu.commands().parameter(texture.nbytes - 1)):
        with pytest.raises(ValueError, match=r"argument 1 of kernel 'sample' is a texture of 384 bytes, but .* 383"):
            sample(commands, out, short)
    for shifted in (memory[16:], np.uint64(memory.address + 16)):
        with pytest.raises(ValueError, match="multiple of 64 bytes, not 16 beyond"):
            sample(commands, out, shifted)
    sample(commands, out, commands.parameter(512)[16:])
    with pytest.raises(ValueError, match="multiple of 64 bytes, not 16 beyond"):
        mockgpu.submit(commands, [memory])
    memory.write(bytes(1024))
    mockgpu.submit(commands, [memory[48:]]).wait(30)


def test_dynamic_shared_memory_is_added_to_the_kernels_own(mockgpu):
    threads, stride = 64, 100
    kernel = TileKernel("reverse", (1, 1, 1), (threads, 1, 1))
    out, shared = kernel.pointer(bg.uint32, threads, writable=True), kernel.shared(bg.uint32, threads * stride)
    kernel.store(shared, kernel.thread() * stride, index_value(kernel.thread(), bg.uint32))
    kernel.barrier()
    kernel.store(out, kernel.thread(), load(shared, (threads - 1 - kernel.thread()) * stride))
    loaded, result = edited(mockgpu, compile_tile(kernel, A630), shared_bytes=1000), filled(mockgpu)

    def run(dynamic):
        mockgpu.submit(mockgpu.commands().dispatch(loaded, [result], (1,), (threads,), dynamic)).wait(30)

    run(4 * threads * stride - 1000)
    assert words(result) == list(reversed(range(threads)))
    with pytest.raises(bg.Error, match="shared"):
        run(4096)


def test_kernels_share_private_memory_while_they_live(mockgpu):
    image, out = image_of(add, mockgpu), filled(mockgpu)
    gc.collect()
    mockgpu.quarantine.empty()
    before = mockgpu.device_memory.used_bytes()
    kernels = [edited(mockgpu, image, private_bytes=size) for size in (600, 1024)]
    assert 1024 * 4096 <= mockgpu.device_memory.used_bytes() - before < 1.1 * 1024 * 4096
    for number in range(2):
        args = [out, out, np.int64(1)]
        mockgpu.submit(mockgpu.commands().dispatch(kernels[number], args, image.grid, image.block)).wait(30)
    assert set(words(out)) == {2}
    kernels.clear()
    gc.collect()
    mockgpu.quarantine.empty()
    assert mockgpu.device_memory.used_bytes() <= before


def test_a_kernel_that_is_longer_than_the_instruction_cache(mockgpu):
    image, out = image_of(add, mockgpu), filled(mockgpu)
    kernel = edited(mockgpu, image, code=bytes(8192) + unpack_image(image.code)[1][0].code)
    mockgpu.submit(mockgpu.commands().dispatch(kernel, [out, out, np.int64(3)], image.grid, image.block))
    assert kernel.before_launch and set(words(out)) == {3}
