"""bg.kernel's results: the documented kernels, random programs, and what the compiler makes of them."""

import dataclasses

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.graph.node import Kind
from baregpu.compiler.pipeline import default_schedule, schedule_kernel
from baregpu.compiler.templates.custom import CustomSchedule
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import Barrier, walk
from baregpu.core.chips import CHIPS
from baregpu.counting import counting
from baregpu.tensor.tensor import node_of
from tests.kernels.custom_examples import Output, causal_attention, documented
from tests.kernels.custom_programs import check_random_case
from tests.kernels.harness import forced

pid = bg.kernel.program_id
ONE_OF_EACH_MATRIX_UNIT = ["gfx1100", "gfx1201", "gfx942", "sm_89"]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.mockgpu("gfx1100", options="sanitize")
def test_the_documented_code_runs(mockgpu):
    documented.cache_clear()
    assert documented().x.device is mockgpu


@pytest.mark.mockgpu("a630", options="sanitize")
def test_tiles_that_fill_shared_memory_go_without_padding(mockgpu):
    a, b = normal(130, 40), normal(40, 9)
    product = documented().matmul(bg.asarray(a), bg.asarray(b), block=128, depth=32)
    np.testing.assert_allclose(product.numpy(), a @ b, atol=1e-4)


def test_softmax_and_matmul_on_every_device(device):
    x, a, b = normal(3, 1500), normal(40, 37, dtype=np.float16), normal(37, 19, dtype=np.float16)
    np.testing.assert_allclose(documented().softmax(bg.asarray(x, device=device)).numpy(), softmax(x), rtol=1e-5)
    product = documented().matmul(bg.asarray(a, device=device), bg.asarray(b, device=device), block=32, depth=16)
    np.testing.assert_allclose(product.numpy(), a.astype(np.float32) @ b, rtol=1e-3, atol=1e-3)


def test_softmax_of_nan_and_infinity(engine):
    x = np.array([[0, np.nan, 1], [-np.inf, 0, 0], [1e30, 0, -1e30]], np.float32)
    np.testing.assert_array_equal(documented().softmax(bg.asarray(x, device=engine)).numpy(), softmax(x))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 5, 3), (4, 0, 3), (70, 45, 99)])
def test_matmul_of_views_with_awkward_sizes(sizes):
    rows, depth, columns = sizes
    a, b = normal(depth, rows), normal(1, columns)
    left, right = bg.asarray(a, device="cpu").T, bg.broadcast_to(bg.asarray(b, device="cpu"), (depth, columns))
    expected = a.T @ np.broadcast_to(b, (depth, columns))
    np.testing.assert_allclose(documented().matmul(left, right, block=50, depth=7).numpy(), expected, atol=1e-4)


def check_attention(device, dtype, tolerance):
    q, k, v = normal(3, 45, 16, dtype=dtype)
    scores = np.where(np.tri(45, dtype=bool), q.astype(np.float32) @ k.T.astype(np.float32), -np.inf)
    found = causal_attention(*(bg.asarray(each, device=device) for each in (q, k, v)))
    np.testing.assert_allclose(found.numpy(), softmax(scores) @ v.astype(np.float32), atol=tolerance)


def test_attention_on_cpu():
    check_attention("cpu", np.float32, 1e-5)


@pytest.mark.mockgpu(options="sanitize")
@pytest.mark.parametrize("mockgpu", ONE_OF_EACH_MATRIX_UNIT, indirect=True)
def test_attention_uses_matrix_instructions(mockgpu):
    with counting() as kernels:
        check_attention(mockgpu, bg.bfloat16.numpy if mockgpu.chip.name == "gfx942" else np.float16, 2e-2)
    assert kernels[-1].mix["matrix"] > 0


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_cpu(seed):
    check_random_case(seed, "cpu")


@pytest.mark.mockgpu(options="sanitize")
@pytest.mark.parametrize(("mockgpu", "seed"), [("gfx1100", 1), ("gfx942", 3), ("sm_89", 4)], indirect=["mockgpu"])
def test_random_programs_under_the_sanitizer(mockgpu, seed):
    check_random_case(seed, mockgpu, depth=2)


@pytest.mark.parametrize("mockgpu", ["gfx1100", "sm_89"], indirect=True)
def test_softmax_reads_and_writes_each_row_once(mockgpu):
    x = bg.asarray(normal(4, 2048))
    softmax = documented().softmax
    with counting() as kernels:
        bg.eval(softmax(x))
    (kernel,) = kernels
    assert kernel.loaded.requested == kernel.stored.requested == 4 * x.size


@bg.kernel
def gather_and_scatter(x, positions, gathered, scattered):
    at = positions[:]
    gathered[:] = x.load(at[:, None] + bg.astype(bg.arange(4), at.dtype), fill=-1)
    scattered[at] = 1
    for number in range(2):
        start = bg.astype(positions[number], bg.int64)
        scattered[start : start + 4] = 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32, np.uint8])
def test_no_index_leads_outside(engine, dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    at = np.array([greatest, least or greatest - 9, greatest // 2 + 1, 10, 8, greatest // 4 + 3, greatest - 1], dtype)
    x = np.arange(10, dtype=np.float32)
    outputs = [Output((7, 4), bg.float32), Output(10, bg.int8, fill=7)]
    gathered, scattered = gather_and_scatter(
        *(bg.asarray(each, device=engine) for each in (x, at)), grid=1, outputs=outputs
    )
    wrapped = at[:, None] + np.arange(4, dtype=dtype)
    np.testing.assert_array_equal(gathered.numpy(), np.where((wrapped >= 0) & (wrapped < 10), wrapped, -1.0))
    reached = [1, 1, 1] if dtype is np.uint64 else [7, 7, 7]  # As an int64, its greatest value is -1.
    assert scattered.numpy().tolist() == [*reached, 7, 7, 7, 7, 7, 1, 7]


KEYS = [
    lambda xp: (1, slice(None), slice(1, 5, 2)),
    lambda xp: (..., None, 2),
    lambda xp: (slice(None), xp.arange(3)[:, None], xp.arange(2)),
    lambda xp: (xp.arange(2), slice(None), 4 - xp.arange(2)),
    lambda xp: (1, slice(None), xp.arange(3)),
    lambda xp: (None, slice(None), xp.arange(3), None),
    lambda xp: (0, 1, 2),
]


def test_indices_are_read_as_numpy_reads_them():
    x = normal(2, 4, 5)

    @bg.kernel
    def pick(x, *outputs):
        for key, output in zip(KEYS, outputs, strict=True):
            assert x[key(bg)].shape == output.shape
            output[...] = x[key(bg)]

    expected = [x[key(np)] for key in KEYS]
    found = pick(bg.asarray(x, device="cpu"), grid=1, outputs=[Output(each.shape, bg.float32) for each in expected])
    bg.eval(*found)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)


FUNCTIONS = [
    lambda x: bg.astype(x * 3, bg.int8) // 2 + bg.astype(x, bg.float16),
    lambda x: bg.nn.functional.softmax(bg.nn.functional.gelu(x), dim=1),
    lambda x: bg.argmax(x, axis=2) + bg.any(x > 1, axis=-1),
    lambda x: bg.var(x, axis=(0, 2)),
    lambda x: x @ x.mT,
    lambda x: x[0] @ x[1, 0],
    lambda x: bg.take(bg.pad(x, 1), bg.arange(3, device=x.device) * 2, axis=2),
]


def test_tiles_compute_as_tensors_do(engine):
    x = bg.asarray(normal(2, 3, 6), device=engine)

    @bg.kernel
    def apply(x, *outputs):
        for function, output in zip(FUNCTIONS, outputs, strict=True):
            assert function(x[...]).dtype is output.dtype
            output[...] = function(x[...])

    expected = [function(x.to_device("cpu")) for function in FUNCTIONS]
    found = apply(x, grid=1, outputs=[Output(each.shape, each.dtype) for each in expected])
    bg.eval(*found)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


def test_loops_with_bounds_from_data_and_stores(engine):
    @bg.kernel
    def fibonacci(counts, rows):
        def step(number, state):
            rows[pid(), number] = state["a"]
            return {"a": state["b"], "b": state["a"] + state["b"]}

        bg.kernel.loop(0, counts[pid()], step, {"a": 0, "b": 1})
        bg.kernel.loop(5, 4 + pid(), lambda number: rows.store(pid(), number, value=9), step=-1)

    found = fibonacci(bg.asarray([-3, 2, 99], device=engine), grid=3, outputs=Output((3, 6), bg.int32, fill=-1))
    assert found.numpy().tolist() == [[-1] * 5 + [9], [0, 1, -1, -1, -1, -1], [0, 1, 1, 2, 3, 5]]


def launches(result, chip=CHIPS["cpu"]):
    assert node_of(result).op is Kind.CALL
    return schedule_kernel(node_of(result), chip)


@pytest.mark.parametrize(
    ("store", "grid", "filled"),
    [
        (lambda y: y.store(pid(), value=1), 6, False),
        (lambda y: y.store(pid() // 2, pid() % 2 * 4 + bg.arange(4), value=1), 12, False),
        (lambda y: bg.kernel.loop(0, 8, lambda at: y.store(..., slice(at, at + 3), value=1), step=3), 1, False),
        (lambda y: y.store(pid(), value=1), 5, True),
        (lambda y: y.store(pid() + 1, value=1), 6, True),
        (lambda y: y.store(pid(), pid(), value=1), 8, True),
        (lambda y: y.store(pid(), bg.arange(8) * 2, value=1), 6, True),
        (lambda y: y.store(pid() // 2, pid() % 2 * 4 + bg.arange(4), value=1), 11, True),
        (lambda y: y.store(..., value=1, mask=bg.arange(8) < 7), 1, True),
        (lambda y: y.store(slice(0), value=1), 1, True),
    ],
)
def test_an_output_is_filled_unless_it_is_written_in_full(store, grid, filled):
    result = bg.kernel(store)(grid=grid, outputs=Output((6, 8), bg.int32, fill=2), device="cpu")
    assert len(launches(result)) == 1 + filled
    assert set(result.numpy().flat) <= {1, 2}
    assert (result.numpy() == 2).any() == filled


@bg.kernel
def gram(y):
    x = bg.astype(bg.reshape(bg.arange(32 * 32) % 5, (32, 32)), bg.float16)
    product = bg.kernel.dot(x, x.T)
    y[...] = product - bg.max(product, axis=0)


def gram_of(device):
    return gram(grid=1, outputs=Output((32, 32), bg.float32), device=device)


def check_gram(device):
    x = np.arange(32 * 32).reshape(32, 32) % 5
    np.testing.assert_array_equal(gram_of(device).numpy(), x @ x.T - (x @ x.T).max(axis=0))


def test_an_emulator_gets_one_thread_and_no_barrier():
    (kernel,) = launches(gram_of("cpu"), dataclasses.replace(CHIPS["gfx1100"], plain_kernels=True))
    assert kernel.block == (1, 1, 1)
    assert not any(isinstance(statement, Barrier) for statement in walk(kernel.body))


@pytest.mark.parametrize(
    ("device", "schedule"),
    [
        ("cpu", CustomSchedule(1, 2)),
        ("cpu", CustomSchedule(1, 64)),
        ("amd:0", CustomSchedule(1, 1)),
        ("amd:0", CustomSchedule(256, 8, True)),
        ("nv:0", CustomSchedule(128, 2, False)),
    ],
)
def test_other_schedules(device, schedule):
    with forced(schedule) as used:
        check_gram(device)
    assert used == [schedule]


def test_schedules_have_alternatives_and_reasons():
    fused, chip = Fused(node_of(gram_of("cpu"))), CHIPS["sm_89"]
    others = default_schedule(fused, chip).alternatives(fused, chip)
    assert len([each for each in others if each.problem(fused, chip) is None]) >= 3
    assert "power of two" in CustomSchedule(48, 4).problem(fused, chip)
    assert "width" in CustomSchedule(32, 0).problem(fused, chip)
    assert "one thread" in CustomSchedule(32, 4).problem(fused, CHIPS["cpu"])
    assert "bg.kernel" in CustomSchedule(32, 4).problem(Fused(node_of(bg.arange(3, device="cpu"))), chip)


@pytest.mark.mockgpu("sm_89", options="sanitize")
def test_a_mask_that_is_the_same_for_every_vector(mockgpu):
    """LLVM aborts on a masked load for NVIDIA whose mask it finds to be constant."""
    x = normal(64, 4)
    three = bg.kernel(lambda x, y: y.store(..., value=x.load(..., mask=bg.arange(4) < 3)))
    found = three(bg.asarray(x), grid=1, outputs=Output(x.shape, bg.float32))
    np.testing.assert_array_equal(found.numpy(), x * [1, 1, 1, 0])
