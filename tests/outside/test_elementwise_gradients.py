"""The gradient of each elementwise function against PyTorch's, at ties, kinks, poles and infinities too."""

import numpy as np
import pytest
import torch

import baregpu as bg
from baregpu.compiler.ops import COMPARISONS, Op, accepts
from baregpu.tensor.gradients.ops import RULES
from tests.tensor import accuracy

POINTS = np.array([0, 1e-30, 0.3, 0.5, 1, 1.7, 2, 3, 30, 1000, np.inf])
POINTS = np.concat([POINTS, -POINTS])
UNARY = [
    *accuracy.UNARY,
    *["abs", "negative", "positive", "square", "reciprocal", "sign", "floor", "ceil", "trunc", "round"],
]
BINARY = [
    *accuracy.BINARY,
    *["add", "subtract", "multiply", "divide", "remainder", "maximum", "minimum", "copysign", "nextafter"],
]
CASES = {
    **{name: (1, lambda xp, x, name=name: getattr(xp, name)(x)) for name in UNARY},
    **{name: (2, lambda xp, a, b, name=name: getattr(xp, name)(a, b)) for name in BINARY},
    **{f"x**{n}": (1, lambda xp, x, n=n: x**n) for n in (0, 1, 2, 3, 4, -1, -2, 2.5)},
    **{f"{n}**x": (1, lambda xp, x, n=n: n**x) for n in (0.0, 2.0)},
    "clip": (1, lambda xp, x: xp.clip(x, 0, 2)),
    "clip above": (1, lambda xp, x: xp.clip(x, None, 2)),
    "clip to tensors": (3, lambda xp, x, low, high: xp.clip(x, low, high)),
    "where": (2, lambda xp, a, b: xp.where(a > b, a, b * 2)),
}


def gradients(xp, function, arrays, order):
    inputs = [xp.asarray(array, device="cpu").requires_grad_() for array in arrays]
    result = function(xp, *inputs)
    weights = xp.asarray(np.random.default_rng(0).integers(-1, 3, arrays[0].size) * 1.5, device="cpu")
    if order == 2:
        result = xp.autograd.grad(xp.sum(result), inputs, create_graph=True)[0] * inputs[0]
    xp.sum(result * weights).backward()
    return np.array([each.grad.numpy() for each in inputs])


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    count, function = CASES[name]
    arrays = [np.tile(grid.ravel(), 4) for grid in np.meshgrid(*[POINTS] * count)]
    actual, expected = (gradients(xp, function, arrays, 1) for xp in (bg, torch))
    if name == "clip to tensors":  # below two equal bounds, PyTorch gives neither a gradient; we give the lower one
        below = (arrays[1] == arrays[2]) & (arrays[0] < arrays[1])
        expected[1, below] = gradients(torch, lambda _, x: x, arrays[:1], 1)[0, below]
    defined = ~np.isnan(expected)
    np.testing.assert_allclose(actual[defined], expected[defined], rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", ["sin", "asinh", "erf", "tanh", "pow", "atan2", "logaddexp", "divide", "x**3"])
def test_second_derivatives(name):
    count, function = CASES[name]
    arrays = list(np.random.default_rng(1).uniform(0.1, 3, (count, 40)))
    np.testing.assert_allclose(*(gradients(xp, function, arrays, 2) for xp in (bg, torch)), rtol=1e-10)


def test_every_operation_on_floats_has_a_rule():
    assert {op for op in Op if accepts(op, bg.float32)} - COMPARISONS - {Op.BITCAST} == set(RULES)
