"""Kernels from Mesa's compiler give NumPy's results on the mock Adreno, and the sanitizer finds nothing."""

from dataclasses import replace

import numpy as np
import pytest

import baregpu as bg
from baregpu.autogen import ir3
from baregpu.core.adreno_image import Texture, pack_image
from baregpu.mockgpu.ir3.decoder import decode
from tests.outside import mesa_arithmetic as arithmetic
from tests.outside import mesa_programs as programs
from tests.outside.amd_clang import launch
from tests.outside.mesa import disassemble
from tests.outside.mesa_nir import Shader

pytestmark = pytest.mark.mockgpu("a630", options="sanitize")
TYPES = arithmetic.INTEGERS + arithmetic.FLOATS
RANDOM = np.random.default_rng(0)


def run(device, shader, *arguments, grid=(1, 1, 1), uses=(), **options):
    """`uses` names what the code must hold, so that a test keeps testing what it was written for."""
    kernel = shader.compile(**options)
    text = "\n".join(disassemble(kernel.code))
    assert [name for name in uses if name not in text] == []
    launch(device, pack_image("a630", [kernel]), "main", *arguments, grid=grid, block=shader.block)
    return kernel


def wrong_rows(device, table):
    output = np.zeros((len(table.rows), arithmetic.THREADS), np.uint64)
    run(device, table.shader, output, *table.operands.values(), grid=(arithmetic.THREADS // 64, 1, 1))
    return table.wrong_rows(output)


def run_program(device, program, **options):
    output = np.zeros_like(program.expected)
    arguments = output, program.table, np.uint32(programs.UNIFORM)
    kernel = run(device, program.shader, *arguments, grid=(programs.GROUPS, 1, 1), **options)
    np.testing.assert_array_equal(output, program.expected)
    return kernel


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("table", [arithmetic.operations, arithmetic.conversions])
def test_arithmetic(mockgpu, table, dtype):
    assert wrong_rows(mockgpu, table(dtype)) == {}


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32", "float16", "float32"])
@pytest.mark.parametrize("table", [arithmetic.with_constants, arithmetic.folded])
def test_operands_and_modifiers(mockgpu, table, dtype):
    assert wrong_rows(mockgpu, table(dtype)) == {}


@pytest.mark.parametrize("seed", range(12))
def test_random_control_flow(mockgpu, seed):
    wave_size = (64, 128)[seed // 2 % 2]
    kernel = run_program(mockgpu, programs.Program(seed, preamble=seed % 2 == 0), wave_size=wave_size)
    assert kernel.wave_size == wave_size


def test_spilling(mockgpu):
    kernel = run_program(mockgpu, programs.Program(1, statements=4, variables=200))
    assert kernel.private_bytes > 4 * max(programs.ARRAYS)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_repeated_instructions(mockgpu, dtype):
    data, bits = RANDOM.uniform(1, 2, (64, 2, 4)).astype(dtype), 8 * np.dtype(dtype).itemsize
    s = Shader("wr", exact=False)
    a, b = (s.load(s.arg(1), s.iadd(s.imul(s.index(), 8), start), bits, 4) for start in (0, 4))
    s.store(s.arg(0), s.imul(s.index(), 4), s.ffloor(s.fadd(s.fmul(a, b), s.fmul(b, np.dtype(dtype).type(9)))))
    run(mockgpu, s, output := np.zeros((64, 4), dtype), data, uses=["(rpt3)mul"])
    a, b = data[:, 0], data[:, 1]
    np.testing.assert_array_equal(output, np.floor(a * b + b * 9))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("SY", r"missing wait in kernel 'main'.* which ldg .* it needs \(sy\)"),
        ("SS", r"missing wait in kernel 'main'.* which sqrt .* it needs \(ss\)"),
        ("JP", r"missing join in kernel 'main'.* no \(jp\)"),
    ],
)
def test_a_kernel_without_one_of_its_flags_is_reported(mockgpu, flag, message):
    s = Shader("w", preamble=False)
    x = s.variable(s.load(s.arg(0), s.index()))
    with s.range(s.thread_id()):
        s.set(x, s.fadd(s.fsqrt(s.get(x)), np.float32(1)))
    s.store(s.arg(0), s.index(), s.get(x))
    kernel = s.compile()
    words = np.frombuffer(kernel.code, "<u8").copy()
    has_flag = [flag in decode(word).fields for word in words.tolist()]
    words[has_flag] &= ~np.uint64(1 << ir3.CAT0["nop"].fields[flag][0])
    with pytest.raises(bg.SanitizerError, match=message):
        launch(mockgpu, pack_image("a630", [replace(kernel, code=words.tobytes())]), "main", np.ones(64, np.float32))


def test_ids_in_three_dimensions(mockgpu):
    block, grid = (5, 3, 7), (2, 3, 2)
    s, sizes = Shader("w", block), np.multiply(block, grid).tolist()
    place = s.iadd(s.imul(s.iadd(s.imul(s.index(2), sizes[1]), s.index(1)), sizes[0]), s.index(0))
    s.store(s.arg(0), s.imul(place, 3), s.vec3(*map(s.thread_id, range(3))))
    output = np.zeros((*sizes[::-1], 3), np.uint32)
    run(mockgpu, s, output, grid=grid)
    np.testing.assert_array_equal(output, np.moveaxis(np.indices(sizes[::-1])[::-1], 0, -1) % block)


@pytest.mark.parametrize(("bits", "count"), [(8, 1), (8, 4), (16, 1), (16, 3), (32, 2), (32, 4), (64, 2)])
def test_vectors_through_shared_memory(mockgpu, bits, count):
    s = Shader("wr", (128, 1, 1), shared_bytes=128 * count * bits // 8)
    own = s.imul(s.thread_id(), count)
    s.store(0, own, s.load(s.arg(1), own, bits, count))
    s.barrier()
    s.store(s.arg(0), own, s.load(0, s.imul(s.isub(127, s.thread_id()), count), bits, count))
    data = RANDOM.integers(0, 2**bits, (128, count), f"uint{bits}")
    run(mockgpu, s, output := np.zeros_like(data), data, uses=["stl", "bar", "ldl"])
    np.testing.assert_array_equal(output, data[::-1])


def test_a_tree_sum_of_1024_threads(mockgpu):
    s = Shader("wr", (1024, 1, 1), shared_bytes=4096)
    thread = s.thread_id()
    s.store(0, thread, s.load(s.arg(1), s.index()))
    s.barrier()
    with s.range(10) as level:
        with s.when(s.ult(thread, s.ushr(512, level))):
            s.store(0, thread, s.iadd(s.load(0, thread), s.load(0, s.iadd(thread, s.ushr(512, level)))))
        s.barrier()
    with s.when(s.ieq(thread, 0)):
        s.store(s.arg(0), s.group_id(), s.load(0, 0))
    data = RANDOM.integers(0, 2**32, (3, 1024), np.uint32)
    output = np.zeros(3, np.uint32)
    assert run(mockgpu, s, output, data, grid=(3, 1, 1)).wave_size == 128
    np.testing.assert_array_equal(output, data.sum(axis=1, dtype=np.uint32))


@pytest.mark.parametrize(
    ("bits", "length", "by"), [(16, 16, "a0.x"), (32, 16, "a0.x"), (8, 512, "stp"), (16, 512, "stp")]
)
def test_a_private_array(mockgpu, bits, length, by):
    s = Shader("wr")
    array = s.array(length, bits)
    with s.range(length) as index:
        s.set(array, s.alu(f"u2u{bits}", s.imul(index, s.thread_id())), index)
    s.set(array, s.constant(7, bits), s.iand(s.thread_id(), length - 1))
    s.store(s.arg(0), s.thread_id(), s.get(array, s.load(s.arg(1), s.thread_id())))
    thread, picks = np.arange(64), RANDOM.integers(0, length, 64, np.uint32)
    picks[:4] = thread[:4]
    run(mockgpu, s, output := np.zeros(64, f"uint{bits}"), picks, uses=[by])
    np.testing.assert_array_equal(output, np.where(picks == thread % length, 7, picks * thread).astype(output.dtype))


ATOMICS = {
    "iadd": np.add, "iand": np.bitwise_and, "ior": np.bitwise_or, "ixor": np.bitwise_xor,
    "imin": np.minimum, "imax": np.maximum, "umin": np.minimum, "umax": np.maximum,
    "xchg": lambda old, new: new, "cmpxchg": lambda old, new: np.where(np.arange(64) % 2, old, new),
}  # fmt: skip


@pytest.mark.parametrize("space", ["global", "shared"])
def test_atomics(mockgpu, space):
    """Each operation has a row of cells, one for each thread. A last cell counts all threads."""
    size = 64 * len(ATOMICS)
    s = Shader("wwr", shared_bytes=4 * size + 4)
    thread, base = s.thread_id(), s.arg(0) if space == "global" else 0
    places = [s.iadd(thread, 64 * row) for row in range(len(ATOMICS))]
    if space == "shared":
        with s.when(s.ieq(thread, 0)):
            s.store(0, size, 0)
        for place in places:
            s.store(0, place, s.load(s.arg(0), place))
        s.barrier()
    for name, place in zip(ATOMICS, places, strict=True):
        expected = [s.iadd(s.load(s.arg(1), place), s.iand(thread, 1))] * (name == "cmpxchg")
        s.store(s.arg(1), place, s.atomic(name, base, place, *expected, s.load(s.arg(2), thread)))
    s.store(s.arg(1), s.iadd(thread, size), s.atomic("iadd", base, size, 1))
    for place in places if space == "shared" else ():
        s.store(s.arg(0), place, s.load(0, place))
    before, values = (
        RANDOM.integers(0, 2**32, (len(ATOMICS) + 1, 64), np.uint32),
        RANDOM.integers(0, 2**32, 64, np.uint32),
    )
    before[-1] = 0
    run(mockgpu, s, cells := before.copy(), returned := before * (np.arange(11) == 9)[:, None], values, uses=["atomic"])
    np.testing.assert_array_equal(returned[:-1], before[:-1])
    assert sorted(returned[-1]) == list(range(64))
    for (name, meaning), old, new in zip(ATOMICS.items(), before, cells, strict=False):
        view = np.int32 if name in ("imin", "imax") else np.uint32
        np.testing.assert_array_equal(new.view(view), meaning(old.view(view), values.view(view)), name)


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_texels_inside_and_outside_a_texture(mockgpu, stored, bits):
    data = RANDOM.normal(size=(6, 8, 4)).astype(np.float16).astype(stored)
    s = Shader("wr", (8, 8, 1))
    x, y = s.thread_id(0), s.thread_id(1)
    texel = s.texel(1, Texture(data.itemsize, 5, 6, data.strides[0]), s.isub(x, 1), s.isub(y, 1), bits)
    s.store(s.arg(0), s.imul(s.iadd(s.imul(y, 8), x), 4), texel)
    run(mockgpu, s, output := np.ones((8, 8, 4), f"float{bits}"), data, uses=["isam"])
    np.testing.assert_array_equal(output, np.pad(data[:, :5], ((1, 1), (1, 2), (0, 0))))


def test_operations_across_a_wave(mockgpu):
    data = RANDOM.integers(0, 2**32, 64, np.uint32)
    s, lanes = Shader("wr"), np.arange(64)
    x = s.load(s.arg(1), s.thread_id())
    odd = s.ine(s.iand(x, 1), 0)
    ballot = s.intrinsic("ballot", odd, count=4)
    results = [
        (s.intrinsic("shuffle_xor_uniform_ir3", x, 5), data[lanes ^ 5]),
        (s.intrinsic("rotate", x, 3), np.roll(data, -3)),
        (s.intrinsic("read_first_invocation", x), data[0]),
        (s.channel(ballot, 1), np.packbits(data & 1, bitorder="little").view(np.uint32)[1]),
        (s.b2i32(s.intrinsic("vote_any", odd, bits=1)), 1),
        (s.b2i32(s.intrinsic("vote_all", odd, bits=1)), 0),
        (s.b2i32(s.intrinsic("elect", bits=1)), lanes == 0),
    ]
    for row, (result, _) in enumerate(results):
        s.store(s.arg(0), s.iadd(s.thread_id(), 64 * row), result)
    run(mockgpu, s, output := np.zeros((len(results), 64), np.uint32), data, uses=["shfl", "movmsk"], wave_size=64)
    np.testing.assert_array_equal(output, [np.broadcast_to(expected, 64) for _, expected in results])
