"""The elementwise functions whose results are exact, against NumPy; bitcast; and the dtype functions."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import baregpu as bg
from baregpu.core.dtypes import DTYPES
from tests.tensor.test_numbers import arithmetic_of, identical, samples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_float]
FLOAT8 = [bg.float8_e4m3fn, bg.float8_e5m2]


def operands(dtype, count=512):
    """Every pair of special values, then random bits against random bits and small numbers."""
    rng, special = np.random.default_rng(0), samples(dtype)
    special = np.concat([special, np.array([-1, 2, -3, dtype.bits - 1, dtype.bits]).astype(dtype.numpy)])
    small = rng.uniform(-70, 70, (2, count)).astype(np.float32 if dtype.is_float else int).astype(dtype.numpy)
    wild = np.frombuffer(rng.bytes(2 * count * dtype.itemsize), dtype.numpy).reshape(2, count)
    a = np.concat([np.repeat(special, special.size), wild[0], wild[0], small[0]])
    b = np.concat([np.tile(special, special.size), wild[1], small[1], small[1]])
    return a[a.size % 4 :], b[b.size % 4 :]


def check(names, device, *arrays, seen=np.asarray, **known):
    """In one kernel, to save compilations. `seen` is what the device makes of operands and results."""
    tensors = [bg.asarray(array, device=device) for array in arrays]
    actual = bg.concat([getattr(bg, name)(*tensors)[None] for name in names.split()])
    for name, row in zip(names.split(), actual.numpy(), strict=True):
        expected = known[name] if name in known else getattr(np, name)(*map(seen, arrays)).astype(row.dtype)
        identical(bg.asarray(seen(row), device="cpu"), seen(expected), name)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_and_shifts(engine, dtype):
    check("floor_divide remainder bitwise_left_shift bitwise_right_shift", engine, *operands(dtype))


@pytest.mark.parametrize("dtype", [bg.int8, bg.uint32, bg.int64], ids=str)
def test_integer_powers(engine, dtype):
    a, b = operands(dtype)
    expected = np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))
    identical(bg.asarray(a, device=engine) ** bg.asarray(b, device=engine), expected)


@pytest.mark.parametrize("dtype", [bg.float16, bg.float32, bg.float64], ids=str)
def test_float_division_and_rounding(engine, dtype):
    (a, b), seen = operands(dtype), arithmetic_of(engine)
    # A remainder is flushed before it takes the divisor's sign.
    rest = np.remainder(seen(np.fmod(seen(a), seen(b))), seen(b))
    check("floor_divide remainder copysign", engine, a, b, seen=seen, remainder=rest)
    check("floor ceil trunc round sign square reciprocal", engine, a, seen=seen)
    identical(bg.nextafter(*(bg.asarray(x, device=engine) for x in (a, b))), np.where(a == b, b, np.nextafter(a, b)))


@pytest.mark.parametrize("dtype", [bg.int16, bg.uint8, *FLOATS], ids=str)
def test_predicates(dtype):
    a, b = operands(dtype)
    check("isnan isinf isfinite signbit logical_not", "cpu", a)
    check("logical_and logical_or logical_xor greater greater_equal less equal not_equal", "cpu", a, b)


@pytest.mark.parametrize("dtype", [bg.int16, bg.uint8], ids=str)
def test_float_functions_of_integers(dtype):
    a, _ = operands(dtype)
    check("floor round sign bitwise_invert negative positive real imag", "cpu", a)
    x = bg.asarray(a, device="cpu")
    assert bg.ceil(x).dtype is bg.sign(x).dtype is bg.conj(x).dtype is dtype
    assert bg.sin(x).dtype is bg.reciprocal(x).dtype is (x**0.5).dtype is bg.hypot(x, 1).dtype is bg.float32


@pytest.mark.parametrize("name", ["floordiv", "mod", "pow", "lshift", "rshift"])
def test_operators_with_scalars_and_in_place(name):
    array, operation = np.arange(7, dtype=np.int32), getattr(operator, name)
    tensor = bg.asarray(array, device="cpu")
    actual = bg.concat([operation(tensor, 3), operation(-5, tensor)])
    identical(actual, np.concat([operation(array, 3), operation(-5, array)]))
    assert getattr(operator, f"i{name}")(tensor, 2) is tensor
    identical(tensor, operation(array, 2))


def test_clip():
    array = np.float32([-np.inf, -2, -0.0, 1, 5, np.nan])
    x = bg.asarray(array, device="cpu")
    for low, high in [(0.5, 2), (None, 1), (-1, None), (None, None), (3, 2), (np.nan, 1), (array[::-1, None], 4)]:
        identical(bg.clip(x, low, high), np.clip(array, low, high))
    small = bg.asarray(np.uint8([0, 9, 255]), device="cpu")
    identical(bg.clip(small, -5, 1000), np.uint8([0, 9, 255]))
    identical(bg.clip(small, max=bg.asarray([300, 4, 300], device="cpu")), np.uint8([0, 4, 255]))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_rounds_as_ml_dtypes(engine, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    identical(bg.astype(bg.asarray(codes, device=engine), bg.float32), codes.astype(np.float32))
    # Each value and each tie, and the float32 on either side.
    values = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] + np.uint32([0, 1, 0xFFFF])).view(np.float32)
    identical(bg.astype(bg.asarray(values, device=engine), dtype), values.astype(dtype.numpy))


def test_float8_with_no_infinity_is_below_large_scalars():
    x = bg.asarray([448, -448, np.nan], dtype=bg.float8_e4m3fn, device="cpu")
    identical((x < 1000) & (x > -bg.inf), [True, True, False])


def test_bitcast(engine):
    array = np.frombuffer(np.random.default_rng(0).bytes(3 * 16), np.uint8).reshape(3, 16)
    tensor = bg.asarray(array, device=engine)
    for dtype in (bg.float16, bg.int64, bg.bfloat16, bg.float32, bg.float8_e5m2, bg.float64, bg.int8):
        tensor = bg.bitcast(tensor, dtype)
        assert tensor.dtype is dtype and tensor.shape == (3, 16 // dtype.itemsize)
        assert tensor.numpy().tobytes() == array.tobytes()
    assert bg.bitcast(tensor[:0], bg.int32).shape == (0, 4)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: bg.bitcast(x, bg.float64), ValueError, r"shape \(3,\)"),
        (lambda x: bg.bitcast(x[0], bg.int8), ValueError, r"shape \(\)"),
        (lambda x: bg.bitcast(x > 0, bg.int8), TypeError, "bool"),
        (lambda x: x**-1, ValueError, "negative power"),
        (lambda x: x << 1.0, TypeError, "float32"),
        (lambda x: ~(x / 2), TypeError, "float32"),
        (lambda x: (x > 0) // True, TypeError, "bool"),
        (lambda x: bg.clip(x, 0.5), TypeError, "int32"),
        (lambda x: bg.atan2(x, x[:2]), ValueError, r"\(3,\).*\(2,\)"),
        (lambda x: bg.add(1, 2), TypeError, "Tensor"),
        (bg.finfo, TypeError, "int32"),
        (lambda x: bg.isdtype(x.dtype, "float"), ValueError, "real floating"),
        (lambda x: bg.result_type(1, 2.0), ValueError, "tensor or dtype"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(bg.ones(3, dtype=bg.int32, device="cpu"))


def test_dtype_functions():
    for dtype in FLOATS:
        for field in ("bits", "eps", "max", "min", "smallest_normal"):
            assert getattr(bg.finfo(dtype), field) == float(getattr(ml_dtypes.finfo(dtype.numpy), field))
    for dtype in INTEGERS:
        assert (bg.iinfo(dtype).min, bg.iinfo(dtype).max) == (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        for kind in ("bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"):
            assert bg.isdtype(dtype, kind) == np.isdtype(dtype.numpy, kind)
    for a, b in [*itertools.product(INTEGERS, repeat=2), *itertools.product([bg.float16, bg.float64], repeat=2)]:
        assert bg.can_cast(a, b) == np.can_cast(a.numpy, b.numpy)
    assert not bg.can_cast(bg.bfloat16, bg.float16) and not bg.can_cast(bg.int8, bg.float32)
    assert bg.isdtype(bg.float8_e5m2, (bg.int8, "real floating"))
    assert bg.result_type(bg.int8, bg.ones(1, dtype=bg.uint8, device="cpu"), 7) is bg.int16
    assert bg.result_type(bg.int8, 1.0) is bg.float32


@pytest.mark.parametrize("shape", [(), (5,)])
def test_loops_and_branches_on_every_chip(device, shape):
    """A scalar runs on AMD's scalar unit."""
    array = np.full(shape, 1e30, np.float32)
    x = bg.asarray(array, device=device)
    actual = bg.sin(x) + x % 7 + bg.astype(x, bg.int32) // bg.astype(bg.log(x), bg.int32) % 3
    np.testing.assert_allclose(actual.numpy(), np.sin(array) + array % 7 + (2**31 - 1) // 69 % 3, rtol=1e-6)
