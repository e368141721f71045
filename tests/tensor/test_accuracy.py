"""The error of each float function, and that every engine gives the same bits."""

import numpy as np
import pytest

import baregpu as bg
from tests.machines import DEVICES, ENGINES
from tests.tensor.accuracy import BINARY, UNARY, arguments, measure, specials
from tests.tensor.test_numbers import flushed, identical

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MAX_ULP = {
    0.501: "sqrt",
    0.51: "log2 log10",
    1.0: "sin cos",
    1.3: "tan exp log log1p acos erf pow hypot",
    1.8: "atan atan2 sinh cosh asinh atanh",
    2.6: "expm1 asin tanh acosh",
    3.5: "logaddexp",
}
BOUNDS = {name: bound for bound, names in MAX_ULP.items() for name in names.split()}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "qcom:0"], ids=DEVICES.get, indirect=True)
def test_accuracy(engine, name, dtype):
    error, actual = measure(name, dtype, engine, 10_000)
    assert error <= BOUNDS[name]
    if engine.name != "cpu":
        identical(bg.asarray(actual, device="cpu"), measure(name, dtype, "cpu", 10_000)[1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_adreno_gives_the_same_bits_but_for_subnormal_numbers(name, dtype):
    given = arguments(name, dtype, 10_000)
    actual = flushed(getattr(bg, name)(*(bg.asarray(each, device="qcom:0") for each in given)).numpy())
    exact = getattr(bg, name)(*(bg.asarray(flushed(each), device="cpu") for each in given)).numpy()
    expected = flushed(exact)
    if (name, dtype) == ("logaddexp", "float32"):  # the term that it adds to the greater operand is flushed too
        expected = flushed(np.where(abs(given[0] - given[1]) > 126 * np.log(2), flushed(np.maximum(*given)) + 0, exact))
    identical(bg.asarray(actual, device="cpu"), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_results_are_exact(dtype):
    whole = np.arange(11, dtype=dtype)
    tensor = bg.asarray(whole, device="cpu")
    identical(10**tensor, 10**whole)
    identical(bg.log10(10**tensor), whole)
    identical(bg.log2(2 ** (tensor * -14)), whole * -14 + 0)
    identical(bg.hypot(3 * tensor, 4 * tensor), 5 * whole)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5])
def test_constant_exponents_keep_the_special_cases(exponent):
    base = specials("float32")
    expected = np.power(base.astype(np.float64), np.full(base.shape, float(exponent))).astype(np.float32)
    actual = (bg.asarray(base, device="cpu") ** exponent).numpy()
    np.testing.assert_allclose(actual, expected, rtol=2**-22)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
