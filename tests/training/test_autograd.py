import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.graph.node import Kind, topological
from baregpu.tensor import cell


def values(x):
    return x.numpy().tolist()


def test_gradients_pass_through_views_assignment_and_casts(engine, leaf):
    x, w = leaf([[1, 2], [3, 4]], engine), leaf([5, 6], engine)
    y = x * x
    row = y[0]
    y.T[1] = w
    row *= 2
    y += bg.astype(bg.astype(x, bg.float16), bg.float32)
    bg.sum(y).backward()
    assert values(y) == [[3, 12], [12, 10]]
    assert (values(x.grad), values(w.grad)) == ([[5, 1], [7, 1]], [2, 1])


def test_a_plain_tensor_gets_a_history_by_assignment(leaf):
    w, out = leaf([1, 2]), bg.zeros(3, device="cpu")
    tail = out[1:]
    out[:2] = w * w
    assert (tail.requires_grad, tail.is_leaf) == (True, False)
    bg.sum(tail).backward()
    assert values(w.grad) == [0, 4]


def test_gradients_accumulate_and_old_ones_stay(leaf):
    x = leaf([1, 2])
    bg.sum(x * x).backward()
    first = x.grad
    (x * 3).backward(bg.asarray([1.0, 10.0], device="cpu"))
    assert x.grad is first
    x.grad = None
    bg.sum(x).backward()
    assert (values(first), values(x.grad)) == ([5, 34], [1, 1])


def test_equal_values_have_their_own_gradients(leaf):
    x = leaf([1, 2])
    twin = copy.deepcopy(x)
    a, b, part = x * 2, x * 2, x[1:]
    found = bg.autograd.grad(bg.sum(a + 3 * b + 5 * twin) + bg.sum(7 * part[0]), [a, b, twin, part, x])
    assert list(map(values, found)) == [[1, 1], [3, 3], [5, 5], [7], [8, 15]]
    assert x.grad is None


def test_a_gradient_uses_the_values_of_the_forward_pass(leaf):
    x = leaf([1, 2])
    loss = bg.sum(x * x)
    with bg.no_grad():
        x[0] = 100
    x.data -= 1
    loss.backward()
    assert (values(x), values(x.grad), x.is_leaf) == ([99, 1], [2, 4], True)


def test_detach_shares_memory_and_stops_gradients(leaf):
    x = leaf([1, 2])
    again = x.detach().requires_grad_()
    with bg.no_grad():
        quiet = x[:]
    bg.sum(x * x.detach() + 3 * again + quiet).backward()
    x.detach()[0] = 7
    assert (values(x.grad), values(again.grad), values(x), values(again)) == ([1, 2], [3, 3], [7, 2], [7, 2])


def test_gradients_cross_devices(engine, leaf):
    x = leaf([1, 2])
    moved = (x * x).to_device(engine)
    bg.sum(moved * moved).backward()
    assert (values(x.grad), x.grad.device) == ([4, 32], x.device)


def test_backward_reads_what_is_in_memory(leaf, monkeypatch):
    x, w = bg.asarray(np.eye(3, dtype=np.float32), device="cpu"), leaf(np.ones((3, 3)))
    hidden = bg.tanh(x @ w)
    bg.eval(hidden)
    product = hidden @ x
    loss = bg.sum(bg.where(product > 0, product, 0))
    loss.item()
    ops, evaluate = [], cell.evaluate
    monkeypatch.setattr(cell, "evaluate", lambda *a: ops.extend(n.op for n in topological(a[1])) or evaluate(*a))
    loss.backward()
    np.testing.assert_allclose(w.grad.numpy(), 1 - np.tanh(1) ** 2, rtol=1e-5)
    assert (ops.count(Kind.MATMUL), ops.count("tanh")) == (2, 0)


def test_the_mode_belongs_to_its_thread(leaf):
    x = leaf(1)

    @bg.no_grad()
    def items():
        yield (x * 2).requires_grad

    with bg.no_grad(), ThreadPoolExecutor(1) as pool:
        assert not (x * 2).requires_grad
        assert pool.submit(lambda: (x * 2).requires_grad).result()
        assert bg.enable_grad(lambda: x * 2)().requires_grad
    assert [(quiet, bg.is_grad_enabled()) for quiet in items()] == [(False, True)]


def test_inference_and_a_finished_pass_keep_nothing(leaf):
    w, x = leaf([1, 2]), bg.asarray([3.0, 4.0], device="cpu")
    memory = weakref.ref(x._cell.leaf().arg)
    with bg.no_grad():
        inferred = x * w
    bg.eval(inferred)
    loss = bg.sum(x * w * w)
    del x
    loss.backward()
    assert memory() is None
    assert loss.item() == 19


def test_higher_orders(leaf):
    x = leaf(2)
    y, found = x * x * x * x, []
    for _ in range(3):
        (y,) = bg.autograd.grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [32, 48, 48]


class Powers(bg.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, scale):
        grown = bg.exp(x)
        ctx.save_for_backward(x, grown)
        ctx.scale = scale
        return scale * x * x, grown, bg.argmax(x)

    @staticmethod
    def backward(ctx, of_square, of_grown, _):
        Powers.calls += 1
        x, grown = ctx.saved_tensors
        return 2 * ctx.scale * x * of_square + grown * of_grown, None


def test_a_function_with_several_outputs_and_a_second_order(leaf):
    x, Powers.calls = leaf([0, 1]), 0
    square, grown, position = Powers.apply(x, 3)
    (first,) = bg.autograd.grad(bg.sum(square + grown), x, create_graph=True)
    assert (Powers.calls, position.requires_grad) == (1, False)
    bg.sum(first).backward()
    np.testing.assert_allclose([first.numpy(), x.grad.numpy()], [[1, 6 + np.e], [7, 6 + np.e]], rtol=1e-6)


@pytest.mark.parametrize(("gradient", "message"), [(lambda g: g[:1], r"\(1,\).*\(2,\)"), (lambda g: (g, g), "2 gr")])
def test_a_function_must_give_gradients_that_fit(leaf, gradient, message):
    class Wrong(bg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: gradient(g))

    x = leaf([1, 2])
    with pytest.raises(ValueError, match=message):
        bg.sum(Wrong.apply(x)).backward()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x.backward(), ValueError, r"shape \(2,\) needs a gradient"),
        (lambda x: x.backward(x[:1]), ValueError, r"\(1,\).*\(2,\)"),
        (lambda x: bg.sum(x.detach()).backward(), bg.Error, "does not require"),
        (lambda x: x.to_device("cpu", stream=1), ValueError, "stream"),
        (lambda x: x.__iadd__(1), bg.Error, "no_grad"),
        (lambda x: x[:1].__setitem__(0, 1), bg.Error, "no_grad"),
        (lambda x: (x * 2).requires_grad_(False), bg.Error, "detach"),
        (lambda x: bg.argmax(x).requires_grad_(), TypeError, "floating-point"),
        (lambda x: setattr(x, "grad", x[:1]), ValueError, r"\(1,\).*\(2,\)"),
        (lambda x: bg.autograd.grad(bg.sum(x), x * 2), bg.Error, "allow_unused"),
        (lambda x: [y.backward() for y in [bg.sum(x * x)] * 2], bg.Error, "retain_graph"),
    ],
)
def test_mistakes_are_named(leaf, mistake, error, message):
    x = leaf([1, 2])
    with pytest.raises(error, match=message):
        mistake(x)
    assert values(x) == [1, 2]


def test_a_long_chain_needs_no_recursion(leaf):
    x = y = unused = leaf(1)
    for _ in range(100_000):
        y = -y
    for _ in range(10_000):
        unused = -unused
    del unused
    y.backward()
    assert (y.item(), x.grad.item()) == (1, 1)


def test_only_str_computes(leaf):
    y = leaf([1, 2]) * 2
    assert repr(y) == "Tensor(shape=(2,), dtype=float32, device='cpu', requires_grad=True)"
    assert str(y) == repr(y) == "Tensor([2., 4.], shape=(2,), dtype=float32, device='cpu', requires_grad=True)"
    assert f"{y[0]:.2f}" == "2.00"
    assert y.__array_namespace__() is bg
