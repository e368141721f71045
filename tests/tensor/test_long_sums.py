"""Sums of so many terms that they go in pieces. The limits are lowered for the mocks."""

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.graph import build, scatter
from tests.tensor.programs import same
from tests.tensor.test_arrays import numbers


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(scatter, "MANY_INDICES", 32)
    monkeypatch.setattr(build, "VERY_LONG_REDUCTION", 64)
    monkeypatch.setattr(build, "REDUCTION_CHUNK", 16)


def test_a_float32_sum_does_not_stall():
    count = 1 << 22
    tenths = bg.full(count, 0.1, device="cpu")
    bg.eval(tenths)
    totals = [
        bg.scatter_add(bg.zeros(1, device="cpu"), 0, bg.zeros_like(tenths, dtype=bg.int32), tenths),
        bg.jit(lambda x, n: bg.sum(x[:n]))(tenths, bg.symbol(count, max=count)),
        bg.sum(bg.reshape(tenths, (2, -1)) @ bg.ones(count // 2, device="cpu")),
    ]
    np.testing.assert_allclose([each.item() for each in totals], count / 10, rtol=5e-5)


@pytest.mark.usefixtures("short_pieces")
def test_scatter_add_in_pieces(engine):
    base, values, index = numbers((9, 2)), numbers((128, 2), seed=1), np.maximum(numbers((128, 2), "int64", 8), 0)
    recorded = bg.jit(lambda x, i, v, n, m: bg.scatter_add(x[: m + 8], 0, i[:n], v[:n]))
    tensors = [bg.asarray(each, device=engine) for each in (base, index, values)]
    for n, m in ((0, 1), (16, 0), (77, 1), (128, 0)):
        expected = base[: m + 8].copy()
        np.add.at(expected, (index[:n], [0, 1]), values[:n])
        same(recorded(*tensors, bg.symbol(n, max=128), bg.symbol(m, max=1)), expected)


@pytest.mark.usefixtures("short_pieces")
def test_gradients_of_scatter_add_in_pieces(engine):
    index, weights = abs(numbers(100, "int64", 5)), numbers((6, 4))
    base, values = (bg.ones((n, 4), device=engine, requires_grad=True) for n in (6, 100))
    places = bg.broadcast_to(bg.asarray(index, device=engine)[:, None], (100, 4))
    bg.sum((bg.scatter_add(base, 0, places, values) * weights)[index]).backward()
    expected = weights * np.bincount(index).astype(np.float32)[:, None]
    same(base.grad, expected)
    same(values.grad, expected[index])


@pytest.mark.usefixtures("short_pieces")
def test_symbolic_reductions_and_products_in_chunks(engine):
    def results(xp, a, b):
        return xp.sum(a, axis=-1), xp.max(b, axis=0), a @ b

    a, b = numbers((2, 3, 101)), numbers((101, 2), seed=1)
    x, y = bg.asarray(a, device=engine), bg.asarray(b, device=engine, requires_grad=True)

    @bg.jit
    def recorded(x, y, n):
        found = results(bg, x[..., : n + 1], y[: n + 1])
        return [each.detach() for each in found], bg.autograd.grad(bg.sum(found[-1]), y)[0]

    same(x @ y, a @ b)
    for n in (0, 14, 15, 16, 100):
        found, gradient = recorded(x, y, bg.symbol(n, max=100))
        for actual, expected in zip(found, results(np, a[..., : n + 1], b[: n + 1]), strict=True):
            same(actual, expected)
        same(gradient, np.tile((a.sum((0, 1)) * (np.arange(101) <= n))[:, None], 2))


def test_ties_in_different_chunks_share_the_gradient_evenly():
    x = bg.asarray(np.ones(70000, np.float32), device="cpu", requires_grad=True)
    bg.max(x).backward()
    same(x.grad, np.full(70000, 1 / 70000, np.float32))


def test_a_long_sum_from_a_symbol_to_the_end():
    length = 1 << 19
    rest = bg.jit(lambda x, start: bg.sum(x[start:]))
    assert rest(bg.ones(length, device="cpu"), bg.symbol(3, max=length)).item() == length - 3
