"""Dtypes, special values and accuracy."""

import operator

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.dtypes import DTYPES
from tests.tensor.programs import same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [0.0, -0.0, 1.0, -1.5, 2.5, 1.1, 300.7, -129.0, 65519.9, 65520.0, 3e9, -1e19, 1e-7, 1e-40, 1e300]


def samples(dtype):
    if dtype.is_float:
        return np.array([*FLOATS, np.inf, -np.inf, np.nan]).astype(dtype.numpy)
    least, greatest = dtype.limits
    return np.array([least, greatest, 0, 1, greatest // 3, least // 5, min(greatest, 7)], dtype.numpy)


def flushed(array):
    """With zeros for subnormal float32 and bfloat16, as in Adreno's arithmetic."""
    if array.dtype.name not in ("float32", "bfloat16"):
        return array
    return np.where(abs(array) < 2.0**-126, np.copysign(np.zeros_like(array), array), array)


def arithmetic_of(device):
    """What the device makes of operands and results."""
    return flushed if device.name.startswith("qcom") else np.asarray


def identical(tensor, expected, note=""):
    """Any NaN equals any other, but the zeros differ."""
    actual, expected = tensor.numpy(), np.asarray(expected)
    assert actual.dtype == expected.dtype, note
    if tensor.dtype.is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]), str(note))
    np.testing.assert_array_equal(actual, expected, str(note), strict=True)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_casts(device, dtype):
    array = samples(dtype)
    tensor = bg.asarray(array, device=device)
    for target in DTYPES.values():
        if dtype.is_float and target.is_integer:
            least, greatest = target.limits
            expected = np.array(
                [0 if v != v else int(min(max(float(v), least), greatest)) for v in array], target.numpy
            )
        elif target is bg.bool:
            expected = arithmetic_of(device)(array) != 0
        else:
            expected = (array.astype(np.float32) if dtype.is_narrow else array).astype(target.numpy)
        identical(bg.astype(tensor, target), expected, target)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_operators(device, dtype):
    tensor, seen = bg.asarray(samples(dtype), device=device), arithmetic_of(device)
    array = seen(samples(dtype))

    def check(*operations):
        actual = bg.concat([operation(tensor[:, None], tensor) for operation in operations])
        identical(actual, seen(np.concat([operation(array[:, None], array) for operation in operations])), operations)

    check(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    if dtype is not bg.bool:
        check(operator.add, operator.sub, operator.mul, lambda a, b: -a * abs(b))
    if dtype.is_float:
        check(operator.truediv)
    else:
        check(operator.and_, operator.or_, operator.xor, lambda a, b: ~a & b)
    extremes = bg.concat([bg.maximum(tensor[:, None], tensor), bg.minimum(tensor[:, None], tensor)])
    expected = np.concat([np.maximum(array[:, None], array), np.minimum(array[:, None], array)])
    np.testing.assert_array_equal(seen(extremes.numpy()).astype(np.longdouble), expected.astype(np.longdouble))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_reductions(device, dtype):
    array = np.random.default_rng(0).integers(0, 3, (3, 70)).astype(dtype.numpy)
    tensor, exact = bg.asarray(array, device=device), array.astype(np.int64)
    total = dtype.numpy if dtype.is_float else np.uint64 if dtype.kind == "uint" else np.int64
    identical(bg.sum(tensor, axis=1), exact.sum(1).astype(total))
    same(bg.argmax(tensor, axis=1), exact.argmax(1))
    if dtype is not bg.bool:
        identical(tensor @ tensor[0], (exact @ exact[0]).astype(dtype.numpy))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (bg.int8, bg.uint8, bg.int16),
        (bg.uint32, bg.int8, bg.int64),
        (bg.bool, bg.uint16, bg.uint16),
        (bg.int64, bg.float16, bg.float16),
        (bg.float16, bg.bfloat16, bg.float32),
        (bg.float8_e4m3fn, bg.float8_e5m2, bg.float32),
        (bg.float8_e5m2, bg.bfloat16, bg.bfloat16),
        (bg.float32, bg.float64, bg.float64),
    ],
)
def test_promotion(a, b, result):
    x, y = (bg.ones(2, dtype=dtype, device="cpu") for dtype in (a, b))
    assert (x * y).dtype is (y * x).dtype is result
    assert (y * 2).dtype is b
    assert (y * 2.0).dtype is (y / y).dtype is bg.exp(y).dtype is (b if b.is_float else bg.float32)


def test_known_traps(device):
    def put(values, dtype=None):
        return bg.asarray(values, dtype=dtype, device=device)

    assert bg.argmax(put([-(2**31), 0], bg.int32)).item() == 1
    assert put([-np.inf, 2, 3])[[2, 1, 0]].numpy().tolist() == [3, 2, -np.inf]
    assert (put([-np.inf, np.inf, 0]) ** 0).numpy().tolist() == [1, 1, 1]
    assert np.isnan(bg.astype(put(np.array(0x7FFFFFFF, np.uint32).view(np.float32)), bg.bfloat16).item())
    assert bg.astype(put(1.1), bg.bfloat16).item() == 1.1015625
    assert bg.astype(put([65519.9, 65520.0]), bg.float16).numpy().tolist() == [65504, np.inf]
    assert bg.mean(put(np.full(65536, 60000, np.float16))).item() == 60000
    holed = put([1.0, np.nan, 3.0, np.nan])
    assert np.isnan(bg.max(holed).item()) and np.isnan(bg.min(holed).item())
    assert bg.argmax(holed).item() == bg.argmin(holed).item() == 1
    same(put([1, -1, 0]) / put([0, 0, 0]), np.float32([np.inf, -np.inf, np.nan]))


def test_subnormal_numbers_are_moved_and_cast_whole(device):
    array = np.float32([1e-45, -1e-40, 1.1e-38, -0.0])
    x, chosen = bg.asarray(array, device=device), np.array([True, True, False, True])
    actual = bg.stack([x[::-1], -x, abs(x), bg.where(bg.asarray(chosen, device=device), x, -x), bg.copysign(x, -1)])
    identical(actual, np.stack([array[::-1], -array, abs(array), np.where(chosen, array, -array), -abs(array)]))
    identical(bg.astype(bg.astype(x, bg.float64), bg.float32), array)
    identical(x + x, arithmetic_of(device)(array) * 2)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    identical(bg.asarray(halves, device=device) * 0.75, halves * 0.75)


def test_empty_tensors(device):
    empty = bg.asarray(np.zeros((0, 3), np.float32), device=device)
    same(bg.sum(empty, axis=0), np.zeros(3, np.float32))
    same(bg.mean(empty), np.float32(np.nan))
    same(empty.T @ empty, np.zeros((3, 3), np.float32))
    same(empty @ empty.T, np.zeros((0, 0), np.float32))
    same(bg.concat([empty, bg.ones((1, 3), device=device), empty]), np.ones((1, 3), np.float32))
    same(bg.concat([empty, empty], axis=None), np.zeros(0, np.float32))
    same(empty[:, []], np.zeros((0, 0), np.float32))


def test_more_than_2_to_the_31_elements(device):
    row = np.arange(70_001, dtype=np.int32)
    tensor = bg.asarray(row, device=device)
    flat = bg.reshape(bg.astype(tensor, bg.int64)[:, None] * row.size + tensor, -1)
    same(flat[2**31 - 2 :: 2**28], np.arange(2**31 - 2, row.size**2, 2**28))
    same(flat[[2**32 + 5, -1]], np.array([2**32 + 5, row.size**2 - 1]))


@pytest.mark.parametrize("shape", [(200_003,), (2, 70_001)])
def test_long_reductions(device, shape):
    array = np.random.default_rng(0).integers(-1000, 1000, shape).astype(np.int32)
    tensor = bg.asarray(array, device=device)
    same(bg.sum(tensor, axis=-1), array.sum(-1))
    same(bg.argmin(tensor, axis=-1), array.argmin(-1))


def test_indices_on_the_device_are_clamped(device):
    x = bg.asarray([10, 20, 30], device=device)
    same(x[bg.asarray([-(2**63), -4, -1, 3, 2**63 - 1], device=device)], [10, 10, 30, 30, 30])
    same(x[bg.asarray(np.uint64([2**64 - 1, 1]), device=device)], [30, 20])


def test_layers(device):
    x, w, b = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in [(5, 24), (24, 24), 24])
    tx, tw, tb = (bg.asarray(array, device=device) for array in (x, w, b))
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    functional = bg.nn.functional
    for actual, expected in [
        (functional.linear(tx, tw, tb), x @ w.T + b),
        (functional.softmax(tx + 100, -1), np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (functional.layer_norm(tx, [24], tb, tb), normal * b + b),
        (functional.embedding(bg.asarray([[3, 0]], device=device), tw), w[[[3, 0]]]),
        (bg.var(tx, axis=0, correction=1), x.var(0, ddof=1)),
        (bg.arange(1.0, -1.0, -0.3, device=device), np.arange(1.0, -1.0, -0.3)),
        (tb**-3, b**-3),
    ]:
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, atol=1e-5)
