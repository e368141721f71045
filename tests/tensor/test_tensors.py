"""Mistakes, memory and long chains."""

import numpy as np
import pytest

import baregpu as bg
from tests.tensor.programs import same

MISTAKES = {
    ValueError: [
        "x + x.T", "x @ x", "x @ 2", "bg.reshape(x, (4, -1))", "bg.reshape(x, (-1, -1))", "bg.permute_dims(x, (0, 0))",
        "bg.broadcast_to(x, (3,))", "bg.concat([])", "bg.concat([x, x.T])", "bg.max(x[:0])", "bg.argmax(x[:0])",
        "x[::0]", "x[0] = x", "x[0] += x", "bg.broadcast_to(x, (2, 2, 3))[0] = 1", "x.item()", "bg.zeros(-1)",
        "bg.zeros((2**40, 2**40))", "bg.zeros((1,) * 33)", "bg.concat([bg.zeros(2**56)] * 2)", "n + 2**40", "n ** -1",
        "x + 10**400", "bg.arange(2**63, 2**63 + 2)", "bg.arange(0, np.inf)", "bg.arange(0, 1, 0)",
        "bg.asarray([300], dtype=bg.uint8)", "x + x.to_device('amd:0')", "bg.nn.functional.layer_norm(x, [3], x)",
        "bg.nn.functional.embedding(n, x[0])", "bg.symbol(3, max=2)", "n[:1] = [2**40]",
        "bg.ones((2**40, 1)) @ bg.ones((1, 2**40))",
    ],
    TypeError: [
        "x & x", "x + 'a'", "x == [1, 2, 3]", "n += 0.5", "(x > 0) + (x > 0)", "bg.where(x, x, x)",
        "bg.astype(x, None)", "bg.asarray(['a'])", "bg.asarray(1j)", "bg.exp(1.0)", "bg.sum([1])", "bg.eval([x])",
        "bg.concat([x, 1], axis=None)", "n + bg.astype(n, bg.uint64)", "bg.zeros(2.5)", "len(x[0, 0])", "bg.jit(3)",
    ],
    IndexError: [
        "x[2]", "x[0, -4]", "x[0, 0, 0]", "x[..., ...]", "x[1.0]", "x[n > 0]", "x[[2]]", "x[[0, 1], [0, 1, 2]]",
        "x[[2]] = 1", "x[:0][n]", "bg.sum(x, axis=2)", "bg.nn.functional.softmax(x[:0], 2)",
    ],
}  # fmt: skip


@pytest.mark.parametrize(("error", "line"), [(error, line) for error, lines in MISTAKES.items() for line in lines])
def test_a_mistake_raises_on_its_own_line(error, line):
    x, n = bg.ones((2, 3), device="cpu"), bg.ones(3, dtype=bg.int32, device="cpu")
    with pytest.raises(error):
        exec(line, {"bg": bg, "np": np, "x": x, "n": n})
    same(x, np.ones((2, 3), np.float32))


@pytest.mark.parametrize("size", [2**42, 2**56])
def test_a_result_that_fits_no_memory(device, size):
    with pytest.raises(bg.OutOfMemory):
        bg.eval(bg.zeros(size, device=device))


@pytest.mark.parametrize("key", [np.s_[[1, 0]], np.s_[:, [[2], [-1]]], np.s_[1, :, [0, 3]], np.s_[None, ..., [1], 2]])
def test_an_array_in_a_key(key):
    array = np.arange(24).reshape(2, 3, 4)
    same(bg.asarray(array, device="cpu")[key], array[key])


def address(tensor):
    return tensor._cell.leaf().arg.buffer.address


def test_assignment_copies_only_while_the_old_value_is_needed(device):
    x = bg.asarray([1, 2, 3], device=device)
    first, tail = address(x), x[1:]
    x[0] = 7
    tail += x[:2]
    assert address(x) == first
    before = x * 2
    x[0] = 0
    assert address(x) != first
    same(before, [14, 18, 10])
    same(x, [0, 9, 5])


def test_a_chain_of_100_000_operations():
    x = bg.asarray([0, 1], device="cpu")
    for _ in range(100_000):
        x = x + 1
    same(x, [100_000, 100_001])


def test_a_long_chain_of_views():
    x = view = bg.asarray(np.arange(20_002), device="cpu")
    for _ in range(20_000):
        view = view[1:]
    view[0] = -1
    same(view, [-1, 20_001])
    assert x[20_000].item() == -1


def test_index_expressions_stay_small_under_repeated_regrouping():
    array = np.arange(105).reshape(3, 5, 7)
    tensor = bg.asarray(array, device="cpu")
    for _ in range(40):
        array, tensor = (
            array.transpose(2, 1, 0).reshape(3, 5, 7),
            bg.reshape(bg.permute_dims(tensor, (2, 1, 0)), (3, 5, 7)),
        )
    same(tensor, array)
