import copy
import re

import numpy as np
import pytest

import baregpu as bg
from tests.tensor.programs import same

PAIR = ["cpu", "amd:0"]
ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)


def split(axis=0, **options):
    return bg.asarray(ARRAY, device="cpu").shard(PAIR, axis, **options)


def addresses(x):
    return [part._cell.leaf().arg.buffer.address for part in x.shards()]


def test_a_group_serves_as_a_device():
    x = split(-1, sizes=[3, 1])
    assert x.sharding == (tuple(map(bg.device, PAIR)), 1, (3, 1))
    assert "device='cpu,amd:0', axis=1, sizes=(3, 1)" in repr(x)
    for device in (x.device, copy.copy(x.device), PAIR, "cpu, amd:0"):
        ones = bg.ones(4, device=device)
        assert ones.device is x.device and ones.sharding.axis is None
    assert (x + ones).sharding == bg.zeros_like(x).sharding == copy.deepcopy(x).sharding == x.sharding
    assert x.to_device(PAIR) is x
    gathered = x.shard(["amd:0"])
    assert gathered.sharding == ((bg.device("amd:0"),), None, None)
    same(gathered, ARRAY)
    same(x.shard(["nv:0", "cpu"], 0), ARRAY)


def test_parts_are_shared_until_one_side_is_assigned_to():
    parts = [bg.asarray(ARRAY[:, :1], device="cpu"), bg.asarray(ARRAY[:, 1:], device="amd:0")]
    x = bg.from_shards(parts, axis=1)
    assert x.sharding[1:] == (1, (1, 3))
    assert addresses(x) == [address for part in parts for address in addresses(part)]
    first = x.shards()[0]
    del parts
    before = addresses(x)
    x[0] = -1
    same(first, ARRAY[:, :1])
    same(x, np.concatenate([np.full((1, 4), -1, np.float32), ARRAY[1:]]))
    assert [old == new for old, new in zip(before, addresses(x), strict=True)] == [False, True]


def test_state_keeps_its_layout_and_its_memory():
    state = split(1)
    step = bg.jit(lambda x: state.__iadd__(x)[0, 0].to_device("cpu"))
    before = addresses(state)
    for times, other in enumerate([split(0), split(0), split(None)], 2):
        assert step(other).device.name == "cpu"
        same(state, ARRAY * times)
    assert state.sharding == split(1).sharding and addresses(state) == before


def test_a_recording_notices_a_gradient_that_was_given_another_layout():
    weight, x = split(1).requires_grad_(), split(1)
    step = bg.jit(lambda: weight.backward(x))
    for _ in range(2):
        step()
    weight.grad.data = split(None)
    step()
    same(weight.grad, ARRAY * 2)


def test_random_numbers_are_those_of_the_first_device():
    def draws(place):
        generator = bg.random.Generator(3)
        generator.uniform(2, device="cpu")
        draw = bg.jit(lambda x: x * generator.bernoulli(0.5, x.shape, device=x.device))
        return [draw(place).numpy() for _ in range(2)], {k: int(v) for k, v in generator.get_state().items()}

    np.testing.assert_equal(draws(split(1)), draws(bg.asarray(ARRAY, device="cpu")))


def test_looking_up_rows_keeps_their_bits():
    table = np.array([[-0.0, np.nan], [np.inf, 1], [2, 3]], np.float16)
    x = bg.asarray(table, device="cpu").shard(PAIR)
    assert bg.take(x, bg.asarray([0, -1, 1], device=PAIR), axis=0).numpy().tobytes() == table[[0, -1, 1]].tobytes()


@pytest.mark.parametrize(("shape", "axis"), [((70_001,), 0), ((3, 30_000), 1), ((2, 1 << 16), 1)])
def test_long_reductions_send_only_their_results(interpreted, received, shape, axis):
    array = np.random.default_rng(0).integers(-9, 9, shape, np.int32)
    x = bg.asarray(array, device="cpu").shard(PAIR, axis)
    received.clear()
    same(bg.sum(x, dtype=bg.int32), array.sum(dtype=np.int32))
    assert received == [(), ()]


def test_very_many_rows_get_their_gradient_where_they_are(interpreted, received):
    tokens = np.random.default_rng(0).integers(0, 5, 20_001)
    table, picks = bg.zeros((5, 2), device=PAIR, requires_grad=True), bg.asarray(tokens, device="cpu").shard(PAIR)
    rows = bg.take(table, picks, axis=0) * bg.astype(picks, bg.float32)[:, None]
    (gradient,) = bg.autograd.grad(rows, table, bg.ones_like(rows))
    same(gradient, np.float32(np.bincount(tokens, tokens))[:, None].repeat(2, 1))
    assert [shape for shape in received if shape[-1] == 2] == [(5, 2)] * 2


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + x.to_device("cpu"), ValueError, "on cpu,amd:0 and cpu cannot"),
        (lambda x: bg.concat([x, x.shard(PAIR[::-1])]), ValueError, "on cpu,amd:0 and amd:0,cpu cannot"),
        (lambda x: x.__setitem__(0, bg.ones(4, device="nv:0")), ValueError, "on cpu,amd:0 and nv:0 cannot"),
        (lambda x: x.shard([]), ValueError, "must not be empty"),
        (lambda x: bg.from_dlpack(ARRAY, device=[]), ValueError, "must not be empty"),
        (lambda x: x.shard(None), TypeError, "name the devices"),
        (lambda x: x.shard("amd:0,amd"), ValueError, "amd:0 comes twice"),
        (lambda x: x.shard("amd:0,"), bg.DeviceUnavailable, "'' is not a device name"),
        (lambda x: x.shard(PAIR, 2), IndexError, "axis 2"),
        (lambda x: x.shard(PAIR, sizes=[4, -1]), ValueError, "add up to 3"),
        (lambda x: x.shard(PAIR, sizes=[3]), ValueError, "must be 2 lengths"),
        (lambda x: x.shard(PAIR, None, sizes=[2, 1]), ValueError, "need an axis"),
        (lambda x: bg.jit(lambda n: x[:n].shard(PAIR))(bg.symbol(1, max=3)), ValueError, "depends on a symbol"),
        (lambda x: bg.from_shards(x.shards(), 1), ValueError, "(2, 4) on cpu does not fit shape (1, 4) on amd:0"),
        (lambda x: bg.from_shards([x]), ValueError, "take its shards()"),
        (lambda x: np.from_dlpack(x), BufferError, "only to the cpu"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mistake(split())
