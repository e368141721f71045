"""The middle of the Adreno back end: its results against the cpu's, and the instructions that it chooses."""

from collections import Counter

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.index import Var
from baregpu.compiler.ir3 import pipeline
from baregpu.compiler.ir3.machine import If, Instruction, Loop, scalars
from baregpu.compiler.ir3.select import MAX_ARGUMENTS, select
from baregpu.compiler.pipeline import compile_tile
from baregpu.compiler.ssa.lower import lower_tile
from baregpu.compiler.tile.expr import Image, below, constant, index_value, load, part, texel, vector_lane, where
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.adreno_image import MAX_TEXTURES, Texture, unpack_image
from baregpu.core.chips import A630
from baregpu.core.dtypes import float32, int32, uint8, uint16, uint32
from tests.compiler.tile_programs import results, run

pytestmark = pytest.mark.mockgpu("a630", options="sanitize")
THREADS = 64


def new_kernel(threads=THREADS):
    return TileKernel("test", (1, 1, 1), (threads, 1, 1))


def everything(body):
    for each in body:
        yield each
        if not isinstance(each, Instruction):
            yield from everything(each.body)


def selected(kernel):
    """Without the instructions whose results nothing reads."""
    read, kept = set(), []
    code = list(everything(select(pipeline.optimised(lower_tile(kernel, A630))).body))
    for each in code:
        if not isinstance(each, Instruction):
            read.update(each.test.sources, each.initial, each.outputs)
    for each in reversed(code):
        if not isinstance(each, Instruction) or not each.results or not read.isdisjoint(each.results):
            kept.insert(0, each)
            read.update(scalar for source in getattr(each, "sources", ()) for scalar in scalars(source))
    return kept


def loop_opcodes(kernel):
    code = selected(kernel)
    inside = set(everything([each for each in code if isinstance(each, Loop)][-1].body))
    return Counter(getattr(each, "opcode", "branch") for each in code if each in inside)


def branches(kernel):
    return [each for each in selected(kernel) if isinstance(each, If)]


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_give_what_the_cpu_does(mockgpu, seed):
    for ours, expected in zip(results(seed, mockgpu), results(seed, bg.device("cpu")), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_operations_that_share_an_instruction(mockgpu):
    kernel = new_kernel()
    out, source = kernel.pointer(uint32, THREADS * 28, writable=True), kernel.pointer(float32, THREADS * 3)
    x, y, z = (load(source, kernel.thread() * 3 + at) for at in range(3))
    i, j = x.bitcast(uint32), y.bitcast(int32)
    floats = [
        x * y + z,
        z - x * z,
        -(y * y) - x,
        abs(x) * -y + -abs(z),
        -abs(-x) + 2,
        y.like(1.5) - y * 3,
        abs(-z) * -4,
    ]
    floats += [z - z.like(3) * 0.5, x * abs(y) - z]
    floats += [where(~(x < y), z, x), where(~x.equals(y), z, y), where(i.equals(0), y, z)]
    words = [(i >> 20) & 0x7F, (i << 3) | 5, (i << 7) & j.bitcast(uint32), (i & 0xF00) | (i >> 24)]
    words += [(~each).cast(uint32) for each in (j < 0, i <= 0x3F800000, y < z, y.equals(z), j.differs(0))]
    words += [where(j < -5, j, j.like(-5)), where(i <= 77, i.like(77), i), (j >> 20) * 3 - (j >> 22) * 1000]
    for number, value in enumerate([*(where(each.equals(each), each, each.like(9)) for each in floats), *words]):
        kernel.store(out, kernel.thread() * 28 + number, value.bitcast(uint32))
    opcodes = {getattr(each, "opcode", None) for each in selected(kernel)}
    assert opcodes >= {"mad.f32", "mad.s24", "shrm", "shlm", "shlg", "min.s", "max.u", "cmps.s.ge", "cmps.u.gt"}
    values = np.random.default_rng(0).choice(np.float32([0, -0.0, 1, -2.5, 3, 7, np.inf, np.nan]), THREADS * 3)
    arguments = np.zeros(THREADS * 28, np.uint32), values
    np.testing.assert_array_equal(run(kernel, mockgpu, *arguments), run(kernel, bg.device("cpu"), *arguments))


def tile_of_a_matmul(depth):
    """Each thread sums 8 x 4 outputs, from loads of four floats."""
    kernel, lane = new_kernel(), vector_lane(4)
    out = kernel.pointer(float32, THREADS * 32, writable=True, alignment=16)
    left, right = (kernel.pointer(float32, count * depth, alignment=16) for count in (64, 32))
    row, column = kernel.thread() // 8 * 8, kernel.thread() % 8 * 4
    totals = kernel.zeros(float32, 8, lane)
    with kernel.loop(depth // 4) as turn:
        rows = [load(left, (row + y) * depth + turn * 4 + lane.index) for y in range(8)]
        for step in range(4):
            columns = load(right, (turn * 4 + step) * 32 + column + lane.index)
            for y in range(8):
                kernel.store(totals, y, part(rows[y], lane, step).times_plus(columns, load(totals, y)))
    for y in range(8):
        kernel.store(out, (row + y) * 32 + column + lane.index, load(totals, y))
    return kernel


def test_a_matmul_loop_has_little_but_its_products_and_loads(mockgpu):
    kernel, generator = tile_of_a_matmul(depth=512), np.random.default_rng(0)
    opcodes = loop_opcodes(kernel)
    assert opcodes.pop("mad.f32") == 128
    assert opcodes.pop("ldg.a.u32", 0) + opcodes.pop("ldg.u32", 0) == 12
    assert opcodes.total() <= 5
    left, right = (generator.integers(-4, 5, shape).astype(np.float32) for shape in ((64, 512), (512, 32)))
    (out,) = run(kernel, mockgpu, np.zeros(THREADS * 32, np.float32), left, right)
    np.testing.assert_array_equal(out.reshape(64, 32), left @ right)


def test_a_mask_in_a_loop_is_one_comparison():
    kernel = new_kernel()
    out, source = kernel.pointer(float32, THREADS, writable=True), kernel.pointer(float32, 9000)
    total = kernel.zeros(float32)
    with kernel.loop(100) as turn:
        place = kernel.thread() * 7 + turn - 20
        kernel.store(total, 0, load(total, 0) + load(source, place, below(-1, place)))
    kernel.store(out, kernel.thread(), load(total, 0))
    assert loop_opcodes(kernel) == {"branch": 1, "ldg.a.u32": 1, "add.f": 1, "add.u": 1}


@pytest.mark.parametrize(("dtype", "fields"), [(uint8, (0, 0)), (uint16, (0, 0)), (uint32, (2, 3))], ids=str)
def test_only_the_index_of_a_word_has_a_shift_and_an_offset(mockgpu, dtype, fields):
    kernel = new_kernel()
    out, source = kernel.pointer(dtype, THREADS, writable=True), kernel.pointer(dtype, THREADS * 4)
    kernel.store(out, kernel.thread(), load(source, kernel.thread() * 4 + 3))
    assert [(each.shift, each.offset) for each in selected(kernel) if each.opcode.startswith("ldg.a")] == [fields]
    values = np.arange(THREADS * 4).astype(dtype.name)
    np.testing.assert_array_equal(run(kernel, mockgpu, np.zeros(THREADS, dtype.name), values)[0], values[3::4])


def test_a_loop_keeps_only_as_many_invariants_as_fit(mockgpu):
    kernel = new_kernel(threads=1024)
    out, total = kernel.pointer(uint32, 1024, writable=True), kernel.zeros(uint32)
    with kernel.loop(3):
        for number in range(1, 100):
            kernel.store(total, 0, (load(total, 0) >> 1) + (index_value(kernel.thread(), uint32) ^ number))
    kernel.store(out, kernel.thread(), load(total, 0))
    assert unpack_image(compile_tile(kernel, A630).code)[1][0].private_bytes == 0
    assert 0 < loop_opcodes(kernel)["xor.b"] < 99
    empty = np.zeros(1024, np.uint32)
    np.testing.assert_array_equal(run(kernel, mockgpu, empty), run(kernel, bg.device("cpu"), empty))


def test_accesses_with_one_mask_share_a_branch_and_need_no_select():
    kernel = new_kernel()
    out, a, b = (kernel.pointer(float32, 50, writable=number == 0) for number in range(3))
    place, mask = kernel.thread(), below(kernel.thread(), 50)
    x, y = (kernel.kept(load(each, place, mask)) for each in (a, b))
    kernel.store(out, place % 50, where(mask, x, x.like(0)) + y)
    assert len(branches(kernel)) == 1
    assert not any(getattr(each, "opcode", "") == "sel.b32" for each in selected(kernel))


def test_a_small_branch_becomes_a_select():
    kernel = new_kernel()
    out, total = kernel.pointer(uint32, THREADS, writable=True), kernel.zeros(uint32)
    with kernel.when(below(kernel.thread(), 9)):
        kernel.store(total, 0, index_value(kernel.thread(), uint32) ^ 5)
    kernel.store(out, kernel.thread(), load(total, 0))
    assert not branches(kernel)


def test_only_a_branch_that_no_thread_can_sway_is_uniform():
    kernel = TileKernel("test", (9, 1, 1), (THREADS, 1, 1))
    out, source = kernel.pointer(uint32, 9, writable=True), kernel.pointer(uint32, THREADS)
    size, count = kernel.scalar(Var("size", 9)), kernel.zeros(uint32)
    with kernel.loop(kernel.thread() + 1):
        kernel.store(count, 0, load(count, 0) + 1)
    conditions = [below(kernel.group(), size), load(source, size) < 4]
    conditions += [
        below(kernel.thread(), size),
        load(source, kernel.thread()) < 4,
        load(out, 0) < 4,
        load(count, 0) < 4,
    ]
    for number, condition in enumerate(conditions):
        kernel.store(out, number, constant(1, uint32), condition)
    assert [each.uniform for each in branches(kernel)] == [True, True, False, False, False, False]


@pytest.mark.parametrize("dtype", [uint8, uint32])
@pytest.mark.parametrize(("stride", "size"), [(1 << 20, 1 << 30), (1 << 31, 1 << 42), (-(1 << 33) - 1, 1 << 42)])
def test_far_terms_of_an_address_cancel(mockgpu, dtype, stride, size):
    """The array is declared far larger than its buffer, and the argument brings each access back into that."""
    kernel = new_kernel()
    out = kernel.pointer(dtype, size, writable=True)
    far = (kernel.scalar(Var("row", 100)) - 77) * stride
    kernel.store(out, far + kernel.thread(), index_value(kernel.thread() + 1, dtype))
    (result,) = run(kernel, mockgpu, np.zeros(THREADS, dtype.numpy), 77)
    assert result.tolist() == list(range(1, THREADS + 1))


@pytest.mark.parametrize("size", [THREADS, 1 << 34])
def test_an_offset_whose_terms_are_hidden(mockgpu, size):
    """Its factors are too long for one multiplication, and the sum that they make is negative without its constant."""
    kernel = new_kernel()
    out = kernel.pointer(uint32, size, writable=True)
    place = kernel.scalar(Var("row", 1 << 24)) * -3 + kernel.thread() + 3 * 1001
    kernel.store(out, place, index_value(kernel.thread() + 1, uint32))
    (result,) = run(kernel, mockgpu, np.zeros(THREADS, np.uint32), 1001)
    assert result.tolist() == list(range(1, THREADS + 1))


def test_shared_arrays_beyond_the_reach_of_an_offset(mockgpu):
    kernel = new_kernel()
    out = kernel.pointer(uint32, THREADS, writable=True)
    small, large = kernel.shared(uint8, THREADS + 1), kernel.shared(uint32, 8000)
    kernel.store(small, kernel.thread() + 1, index_value(kernel.thread(), uint8))
    kernel.store(large, 7999 - kernel.thread() * 100, index_value(kernel.thread() * 1000, uint32))
    kernel.barrier()
    total = load(small, THREADS - kernel.thread()).cast(uint32) + load(large, 1699 + kernel.thread() * 100)
    kernel.store(out, kernel.thread(), total)
    (result,) = run(kernel, mockgpu, np.zeros(THREADS, np.uint32))
    assert result.tolist() == [1001 * thread for thread in reversed(range(THREADS))]


def sum_of_arguments(count):
    kernel = new_kernel(threads=1)
    out, total = kernel.pointer(uint32, 1, writable=True), constant(0, uint32)
    for number in range(count - 1):
        total += index_value(kernel.scalar(Var(f"value{number}", 1 << 20)), uint32) ^ (5000 + number)
    kernel.store(out, 0, total)
    return kernel


def test_arguments_that_leave_no_room_for_constants(mockgpu):
    values = range(MAX_ARGUMENTS - 1)
    (result,) = run(sum_of_arguments(MAX_ARGUMENTS), mockgpu, np.zeros(1, np.uint32), *values)
    assert result[0] == sum(value ^ (5000 + value) for value in values)
    with pytest.raises(bg.CompileError, match="513 arguments, and Adreno takes 512"):
        compile_tile(sum_of_arguments(MAX_ARGUMENTS + 1), A630)


def test_too_many_images():
    kernel, lane = new_kernel(), vector_lane(4)
    out, source = kernel.pointer(float32, 4, writable=True), kernel.pointer(float32, 1 << 12, alignment=64)
    for height in range(1, MAX_TEXTURES + 2):
        kernel.store(out, lane.index, texel(Image(source, Texture(4, 16, height, 256)), 0, 0))
    with pytest.raises(bg.CompileError, match="17 images"):
        compile_tile(kernel, A630)


def test_a_pass_that_breaks_the_order_is_named(monkeypatch):
    def backwards(function):
        function.body.instructions.reverse()

    monkeypatch.setattr(pipeline, "PASSES", (backwards,))
    with pytest.raises(bg.CompileError, match="after backwards"):
        compile_tile(sum_of_arguments(2), A630)
