"""Ordinary OpenCL C and HIP, from clang 19, gives NumPy's results on every AMD chip, and runs clean under sanitize."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.outside.amd_clang import BUILDS, compile_kernels, launch, own_device

KERNELS = Path(__file__).with_name("clang_kernels")
SOURCE = (KERNELS / "prelude.h").read_text() + (KERNELS / "ordinary.h").read_text()
GROUPS, BLOCK = 2, 96  # The last wave of 64 is half empty.
THREADS = GROUPS * BLOCK
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module", params=BUILDS, ids=str)
def build(request):
    return request.param


@pytest.fixture(params=["", "sanitize"], ids=["plain", "sanitize"])
def run(request, build):
    with own_device(build.chip, request.param) as device:
        yield functools.partial(launch, device, compile_kernels(SOURCE, build), grid=(GROUPS,), block=(BLOCK,))


def test_divergent_loops(run):
    def steps(start):
        n, count = start, 0
        while n != 1:
            if count == 100:
                return start
            n, count = (n // 4, count + 2) if n % 4 == 0 else (n // 2 if n % 2 == 0 else 3 * n + 1, count + 1)
        return count

    run("collatz", x := np.arange(1, THREADS + 1, dtype=np.uint32))
    assert x.tolist() == [steps(n) for n in range(1, THREADS + 1)]


def test_calls_with_structures_and_flat_pointers(run):
    rows = RNG.integers(-30000, 30000, (THREADS, 12), np.int16)
    run("flat_calls", rows, out := np.zeros(THREADS, np.int64))
    wide = rows.astype(np.int64)
    picked = [row[thread % BLOCK % 9 :: 9].sum() for thread, row in enumerate(wide)]
    assert_array_equal(out, wide.sum(1) + 3 * wide.min(1) + 5 * wide.max(1) + picked)


def test_scratch(run):
    rows = RNG.integers(0, 256, (THREADS, 23), np.uint8)
    expected = np.sort(rows)
    run("sort_privately", rows, np.int32(23))
    assert_array_equal(rows, expected)


def test_indexed_registers_and_constants(run):
    x, weights = RNG.integers(-99, 99, (THREADS, 16)).astype(np.float32), np.array([1, 4, 6, 4, 1, -2, 8, 3])
    expected, threads = x.copy(), np.arange(THREADS)
    expected[:, 5] = x[threads, threads % 16] * weights[threads % 8]
    expected[threads, threads % 16] += weights[5]
    run("index_registers", x, np.int32(5))
    assert_array_equal(x, expected)


def test_tiled_matmul(run):
    a, b = RNG.integers(-9, 9, (2, 20, 20)).astype(np.float32)
    run("matmul", a, b, c := np.zeros_like(a), np.int32(20), grid=(2, 2), block=(16, 16))
    assert_array_equal(c, a @ b)


def test_accesses_of_each_width(run):
    rows = RNG.integers(0, 256, (5, BLOCK * 16), np.uint8)
    expected = rows.copy()
    for row, size in zip(expected, (1, 2, 4, 8, 16), strict=True):
        row[: BLOCK * size] = row[: BLOCK * size].reshape(BLOCK, size)[::-1].flatten()
    run("reverse_each_width", rows, grid=(1,))
    assert_array_equal(rows, expected)


@pytest.mark.parametrize("name", ["i32", "u32", "i64", "u64"])
def test_integer_atomics(run, name):
    def updated(x, initial):
        results = [np.add.reduce(x, dtype=x.dtype), np.subtract.reduce(x, initial=0, dtype=x.dtype)]
        results += [x.min(initial=0), x.max(initial=0), np.bitwise_and.reduce(x | 0x5555) & initial]
        return [*results, np.bitwise_or.reduce(x & 0x5555), np.bitwise_xor.reduce(x)]

    x = RNG.integers(0, 256, THREADS * int(name[1:]) // 8, np.uint8).view(f"{name[0]}{int(name[1:]) // 8}")
    cells, tickets = np.zeros(8 + 7 * GROUPS, x.dtype), np.zeros_like(x)
    cells[4] = 0x7777
    run(f"atomics_{name}", x, cells, tickets)
    assert list(cells) == [*updated(x, 0x7777), THREADS, *updated(x[:BLOCK], 0), *updated(x[BLOCK:], 0)]
    assert sorted(tickets) == list(range(THREADS))


def test_float_atomics_and_compare_exchange(run):
    x = RNG.integers(-99, 99, THREADS).astype(np.float32)
    run("float_atomics", x, single := np.zeros(2, np.float32), double := np.zeros(2), product := np.ones(1, np.uint32))
    assert [*single, *double] == [x.sum(), x.min(), x.sum(), x.max()]
    assert product[0] == math.prod(range(1, 2 * THREADS, 2)) % 2**32


def test_release_and_acquire_between_workgroups(run):
    parts, count, total = (np.zeros(size, np.uint32) for size in (9, 1, 1))
    run("last_one_sums", parts, count, total, np.uint32(9), grid=(9,))
    assert total[0] == sum(n * n for n in range(9))


def test_cross_lane_operations(run, build):
    x, lane = RNG.integers(-999, 999, (128 // build.wave, build.wave), np.int32), np.arange(build.wave)
    run("lanes", x, out := np.zeros((*x.shape, 10), np.int64), grid=(1,), block=(128,))
    odd = x & 1
    expected = [
        *(lane, (odd << lane).sum(1, keepdims=True), odd.cumsum(1) - odd, x[:, [-3]]),
        *(x[:, lane ^ 21], x[:, lane ^ 9], x[:, lane ^ 5], x + x[:, lane - 2] * (lane % 16 >= 2), x[:, lane ^ 3]),
        x[:, [7]] * (lane >= 7),
    ]
    assert_array_equal(out, np.stack(np.broadcast_arrays(*expected), -1))


def test_buffer_resources(run):
    x = RNG.integers(0, 2**30, (64, 4), np.uint32)
    run("buffers", x, out := np.full(THREADS, 7, np.uint32), np.int32(x.nbytes))
    assert_array_equal(out, [*(np.pad(x[:, 2] + x[:, 3], (0, 64)) + x.view(np.uint8).flat[:128]), *[7] * 64])


def test_dispatch_packet_and_hidden_arguments(run):
    out = np.zeros((2 * 4, 3 * 3, 4 * 5, 10), np.uint32)
    run("geometry", out, np.uint8(200), np.uint64(9 << 32), grid=(4, 3, 2), block=(5, 3, 4))
    z, y, x = np.indices(out.shape[:3])
    assert_array_equal(out, np.stack(np.broadcast_arrays(x + 200, y + 9, z, 4, 3, 2, 5 | 3 << 16, 20, 9, 8), -1))


def test_shared_memory_sized_at_launch(run):
    x = RNG.integers(-99, 99, (GROUPS, BLOCK), np.int32)
    expected = x.cumsum(1)
    run("scan", x, shared_bytes=4 * BLOCK)
    assert_array_equal(x, expected)


def test_transcendentals(run):
    x = RNG.uniform(0.01, 20, THREADS).astype(np.float32)
    run("transcendentals", x, out := np.zeros((THREADS, 6), np.float32))
    x = x.astype(float)
    expected = [np.exp(x), np.log(x), np.exp2(-x), np.log10(x), np.sin(2 * np.pi * x), x**-0.5]
    np.testing.assert_allclose(out, np.stack(expected, -1), rtol=3 * 2.0**-23)  # OpenCL allows 3 ulp.


@pytest.mark.parametrize("build", [build for build in BUILDS if build.dialect == "hip"], ids=str, scope="module")
def test_recursion_and_virtual_calls(run):
    run("virtual_calls", x := np.arange(THREADS, dtype=np.uint32) % 8)
    assert x.tolist() == [(n % 8) ** 2 if n % 3 else [0, 1, 1, 2, 3, 5, 8, 13][n % 8] for n in range(THREADS)]
