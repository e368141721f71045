import numpy as np
import pytest

import baregpu as bg
from baregpu import collectives, machine
from tests.tensor.programs import same

pytestmark = [pytest.mark.mockgpu("gfx1100*3"), pytest.mark.usefixtures("mockgpu")]

DEVICES = ["amd:0", "amd:1", "amd:2"]
TERMS = np.float32([[1, -2, 3, 0, 5], [4, -2, 1, 2, 2], [1, -5, 2, 7, 2]])


def spread(arrays, **options):
    return [bg.asarray(array, device=device, **options) for array, device in zip(arrays, DEVICES, strict=True)]


def assert_each(tensors, arrays):
    assert [each.device.name for each in tensors] == DEVICES
    for tensor, array in zip(tensors, arrays, strict=True):
        same(tensor, array)


@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", "int8"), ("mean", "float32"), ("prod", "float16"), ("max", "bool"), ("min", "float32")]
)
def test_all_reduce(op, dtype):
    terms = TERMS.astype(dtype)
    assert_each(collectives.all_reduce(spread(terms), op), [getattr(terms, op)(0).astype(dtype)] * 3)


def test_a_mean_of_half_floats_does_not_overflow():
    terms = np.full((3, 5), 60_000, np.float16)
    assert_each(collectives.all_reduce(spread(terms), "mean"), terms)


@pytest.mark.parametrize("wrap", [lambda function: function, bg.jit], ids=["eager", "jit"])
def test_the_others(wrap):
    total = TERMS.sum(0)
    parts = wrap(collectives.reduce_scatter)(spread(TERMS), sizes=(4, 0, 1))
    assert_each(parts, np.split(total, [4, 4]))
    assert_each(wrap(collectives.all_gather)(parts), [total] * 3)
    assert_each(wrap(collectives.broadcast)(bg.asarray(total, device="cpu"), DEVICES), [total] * 3)
    same(wrap(collectives.all_reduce)(parts[:1], "mean")[0], total[:4])


@pytest.mark.parametrize(
    ("collective", "plain"),
    [
        (lambda xs: collectives.all_reduce(xs, "mean"), lambda x: [bg.mean(x, axis=0)] * 3),
        (lambda xs: collectives.all_reduce(xs, "max"), lambda x: [bg.max(x, axis=0)] * 3),
        (collectives.reduce_scatter, lambda x: [bg.sum(x, axis=0)[start : start + 2] for start in (0, 2, 4)]),
        (lambda xs: [each[3:8] for each in collectives.all_gather(xs)], lambda x: [bg.reshape(x, -1)[3:8]] * 3),
        (lambda xs: collectives.broadcast(xs[1], DEVICES), lambda x: [x[1]] * 3),
    ],
    ids=["mean", "max", "reduce_scatter", "all_gather", "broadcast"],
)
def test_gradients(collective, plain):
    def backward(results):
        seeds = [bg.asarray(3 * row[: len(each)], device=each.device) for row, each in zip(TERMS, results, strict=True)]
        bg.autograd.backward(results, seeds)

    leaves, whole = spread(TERMS, requires_grad=True), bg.asarray(TERMS, device="cpu", requires_grad=True)
    backward(collective(leaves))
    backward(plain(whole))
    assert_each([bg.zeros_like(each) if each.grad is None else each.grad for each in leaves], whole.grad.numpy())


def test_equal_constants_on_several_devices_keep_their_own_values():
    leaves = [bg.zeros(5, device=device, requires_grad=True) for device in DEVICES]
    bg.sum(collectives.all_reduce([bg.exp(each) for each in leaves])[0]).backward()
    assert_each([each.grad for each in leaves], np.ones((3, 5), np.float32))


def sent(work):
    """Bytes from each card, to its peers and to the host."""
    traffic = machine.host().fabric.traffic
    before = np.array([traffic.of(number) for number in range(3)])
    bg.eval(*work())
    return (np.array([traffic.of(number) for number in range(3)]) - before)[:, [0, 2]].T


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_large_all_reduce_sends_the_least_that_it_can(dtype):
    terms = np.random.default_rng(0).standard_normal((3, 7, 9001)).astype(dtype)
    tensors, results = spread(terms), []
    to_peers, to_host = sent(lambda: results.extend(collectives.all_reduce(tensors)) or results)
    np.testing.assert_allclose(to_peers, 2 * terms[0].nbytes * 2 / 3, rtol=0.01)
    assert not to_host.any()
    assert_each(results, [terms.sum(0, dtype="float32").astype(dtype)] * 3)


def test_a_large_broadcast_leaves_its_card_once():
    x = bg.asarray(np.arange(1 << 16, dtype=np.int32))
    assert list(sent(lambda: collectives.broadcast(x, DEVICES))[0]) == [1 << 18, 1 << 17, 1 << 17]
    assert_each(collectives.broadcast(x, DEVICES), [x.numpy()] * 3)


@pytest.mark.mockgpu("gfx1100*3", options="p2p=off")
def test_without_peer_access_a_small_all_reduce_goes_through_one_card(received):
    assert_each(collectives.all_reduce(spread(TERMS)), [TERMS.sum(0)] * 3)
    assert len(received) == 4


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda xs: collectives.all_reduce(xs, "avg"), ValueError, "sum, mean, prod, max, min"),
        (lambda xs: collectives.all_reduce([]), ValueError, "empty"),
        (lambda xs: collectives.all_reduce(xs[0]), TypeError, "a list"),
        (lambda xs: collectives.all_reduce([xs[0], TERMS]), TypeError, "expected a Tensor"),
        (lambda xs: collectives.all_reduce([xs[0], xs[0]]), ValueError, "amd:0 comes twice"),
        (lambda xs: collectives.all_reduce([xs[0], xs[1][1:]]), ValueError, "on amd:0 does not fit .* on amd:1"),
        (lambda xs: collectives.all_gather([xs[0], xs[1] > 0]), TypeError, "amd:0 is float32, but that on amd:1"),
        (lambda xs: collectives.all_reduce([x > 0 for x in xs]), TypeError, "not defined for bool"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(spread(TERMS))
