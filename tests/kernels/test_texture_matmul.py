"""Adreno's matmul and convolution, which read textures. Operands are small integers, so that sums are exact."""

from dataclasses import replace

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.templates.texture_matmul import TextureMatmulSchedule
from baregpu.counting import counting
from baregpu.nn.functional import conv2d
from tests.kernels.harness import scheduled
from tests.kernels.test_gpu_matmul import check, integers, stored
from tests.kernels.test_matvec import quantised

pytestmark = [pytest.mark.mockgpu("a630", options="sanitize"), pytest.mark.usefixtures("mockgpu")]


def tiled(rows=8, columns=4, **changes):
    def choose(default, fused, chip):
        return replace(TextureMatmulSchedule.for_tile(fused, rows, columns), **changes) if fused.is_matmul else None

    return scheduled(choose)


@pytest.mark.parametrize(
    ("dtype", "shape", "flips", "tile", "packed"),
    [
        (bg.float32, (37, 64, 64), (False, False), (8, 4), 0),
        (bg.float32, (64, 19, 128), (True, True), (4, 8), 0),
        (bg.float16, (70, 128, 64), (False, False), (8, 8), 0),
        (bg.float32, (37, 64, 45), (False, False), (4, 4), 2),
        (bg.float16, (17, 33, 64), (False, False), (8, 4), 1),
        (bg.bfloat16, (24, 64, 64), (True, False), (4, 4), 2),
    ],
    ids=str,
)
def test_an_operand_is_packed_only_if_no_image_shows_it(dtype, shape, flips, tile, packed):
    a, b = integers(shape[0], shape[2]), integers(shape[2], shape[1])
    x, y = stored(a, dtype, flips[0]), stored(b, dtype, flips[1])
    with tiled(*tile), counting() as kernels:
        check(x @ y, a @ b)
    assert len(kernels) == 1 + packed


def test_one_array_seen_two_ways_and_read_by_the_epilogue():
    a = integers(64, 128)
    x = bg.asarray(a)
    with scheduled() as used:
        check(bg.maximum(x[:, 64:] @ x[:, :64].mT + x[:, 1:65], 0), np.maximum(a[:, 64:] @ a[:, :64].T + a[:, 1:65], 0))
    assert list(map(type, used)) == [TextureMatmulSchedule]


def test_batches_do_not_reach_into_each_other():
    a, b = integers(3, 10, 64), integers(3, 64, 64)
    a[1, 0], a[1, 9, 63], b[2, 0, 5] = np.nan, np.inf, -np.inf
    with tiled(), np.errstate(invalid="ignore"):
        check(bg.asarray(a) @ bg.asarray(b), (a[..., None] * b[:, None]).sum(axis=2))


def test_more_rows_than_an_image_has():
    a, b = integers(16390, 12), integers(12, 9)
    with scheduled() as used:
        check(bg.asarray(a) @ bg.asarray(b), a @ b)
    assert list(map(type, used)) == [TextureMatmulSchedule]


def test_symbolic_rows_and_depth():
    a, b = integers(40, 64), integers(64, 64)
    x, y = bg.asarray(a), bg.asarray(b)
    by_rows, by_depth = bg.jit(lambda x, n: bg.sum(x[:n] @ y, axis=0)), bg.jit(lambda x, n: x[:, :n] @ y[:n])
    with tiled():
        for n in (40, 13, 1, 0):
            check(by_rows(x, bg.symbol(n, max=40)), (a[:n] @ b).sum(axis=0))
            check(by_depth(x, bg.symbol(n, max=64)), a[:, :n] @ b[:n])


def test_quantised_weights_are_decoded_once():
    (matrix, values), x = quantised("Q4_0", 12, 256, None), integers(2, 11, 256)
    with tiled(4, 4):
        result = matrix(bg.asarray(x)).numpy()
    expected = x.astype(np.float64) @ values.T
    np.testing.assert_allclose(result, expected, atol=np.abs(expected).max() * 1e-5)


@pytest.mark.parametrize(
    ("channels", "options", "launches"),
    [(64, {"padding": 1}, 4), (64, {"stride": 2, "dilation": 2}, 4), (3, {"padding": 1}, 6)],
    ids=str,
)
def test_convolution(channels, options, launches):
    image, weight = integers(2, channels, 9, 11), integers(64, channels, 3, 3)
    expected = conv2d(bg.asarray(image, device="cpu"), bg.asarray(weight, device="cpu"), **options).numpy()
    x, w = bg.asarray(image), bg.asarray(weight)
    with scheduled() as used, counting() as kernels:
        check(conv2d(x, w, **options), expected)
    assert TextureMatmulSchedule in map(type, used)
    assert len(kernels) == launches


def test_a_grid_longer_than_the_chip_allows_is_folded():
    a = np.arange(65_537, dtype=np.int32)
    with scheduled(lambda default, *_: replace(default, items_per_group=1, width=1)):
        check(bg.asarray(a) + 1, a + 1)
