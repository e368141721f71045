"""Each rank runs this, and compares every collective with NumPy. Its arguments are each rank's devices."""

import sys

import numpy as np
import pytest

import baregpu as bg
from baregpu import distributed as dist
from baregpu.core.dtypes import as_dtype
from baregpu.distributed import exchange

DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
)
REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def same(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, as_dtype(expected.dtype))
    np.testing.assert_array_equal(tensor.numpy().astype(np.float64), expected.astype(np.float64))


def every_dtype(rank, ranks, device):
    for name in DTYPES.split():
        dtype = getattr(bg, name)
        data = np.random.default_rng(0).integers(-9, 10, (ranks, 37, 3)).clip(-9 * dtype.is_float).astype(dtype.numpy)
        if dtype.is_float:
            data[0, 0, 0] = data[-1, 1, 0] = np.nan
        x, wide = bg.asarray(data[rank], device=device), data.astype(np.float64)
        for op, combine in REDUCTIONS.items():
            if dtype is bg.bool and op in ("sum", "prod"):
                continue
            expected = combine.reduce(wide).astype(dtype.numpy)
            same(dist.all_reduce(x, op), expected)
            same(dist.reduce_scatter(x, op), np.array_split(expected, ranks)[rank])
        if dtype.is_float:
            same(dist.all_reduce(x, "mean"), wide.mean(0).astype(dtype.numpy))
        same(dist.all_gather(x), np.concatenate(data))
        same(dist.broadcast(x, ranks - 1), data[-1])
        same(x, data[rank])


def shapes(rank, ranks, device):
    for length in (0, 1, 90):
        data = np.arange(ranks * 2 * length, dtype=np.float32).reshape(ranks, 2, length)
        x = bg.asarray(data[rank], device=device)
        same(dist.all_reduce(x), data.sum(0))
        same(dist.broadcast(x), data[0])
        same(dist.reduce_scatter(x, axis=-1), np.array_split(data.sum(0), ranks, 1)[rank])
        uneven = [data[each, :, : length * each] for each in range(ranks)]
        same(dist.all_gather(bg.asarray(uneven[rank], device=device), axis=1), np.concatenate(uneven, 1))
    x = bg.asarray(np.float16(60000), device=device)
    mean = dist.all_reduce(x, "mean")
    same(mean, np.float16(60000))
    mean[...] = 0
    same(x, np.float16(60000))


def several_cards(rank, cards):
    """The ranks have unequal numbers of them."""
    devices, first, count = cards[rank], sum(map(len, cards[:rank])), sum(map(len, cards))
    data = np.arange(count * 14, dtype=np.float32).reshape(count, 7, 2)
    xs = [bg.asarray(data[first + n], device=device) for n, device in enumerate(devices)]
    sums, means = dist.all_reduce(xs), dist.all_reduce(xs, "mean")
    joined, parts = dist.all_gather(xs), dist.reduce_scatter(xs)
    for n, x in enumerate(xs):
        assert sums[n].device is means[n].device is joined[n].device is parts[n].device is x.device
        same(sums[n], data.sum(0))
        np.testing.assert_allclose(means[n].numpy(), data.mean(0), rtol=1e-6)
        same(joined[n], np.concatenate(data))
        same(parts[n], np.array_split(data.sum(0), count)[first + n])
    for axis in (None, 0):
        x = bg.asarray(data[rank], device="cpu").shard(devices, axis)
        for result, expected in ((dist.all_reduce(x), data[: len(cards)].sum(0)), (dist.broadcast(x), data[0])):
            assert result.sharding == x.sharding
            same(result, expected)


def gradients(rank, ranks, device):
    leaves = [bg.zeros((2, 3), dtype=dtype, device=device) for dtype in (bg.float32, bg.bfloat16, bg.float32) * 2]
    for n, leaf in enumerate(leaves[:-1]):
        leaf.grad = bg.asarray(np.full(leaf.shape, n + 2 * rank, leaf.dtype.numpy), device=device)
    dist.average_gradients(leaves)
    for n, leaf in enumerate(leaves[:-1]):
        same(leaf.grad, np.full(leaf.shape, n + ranks - 1, leaf.dtype.numpy))
    assert leaves[-1].grad is None


def disagreements(rank):
    """Each raises on both ranks, which are still in step afterwards."""
    x = bg.zeros(2, device="cpu")
    other = bg.zeros(2, device="cpu")
    other.grad = x
    for message, *calls in [
        (r"float32\[2\].*rank 1.*float32\[1\]", lambda: dist.all_reduce(x), lambda: dist.all_reduce(x[:1])),
        ("float32.*bool", lambda: dist.all_gather(x), lambda: dist.all_gather(x > 0)),
        ("'sum'.*'max'", lambda: dist.reduce_scatter(x), lambda: dist.reduce_scatter(x, "max")),
        ("root=0.*root=1", lambda: dist.broadcast(x, 0), lambda: dist.broadcast(x, 1)),
        ("barrier.*all_reduce", dist.barrier, lambda: dist.all_reduce(x)),
        ("None.*float32", lambda: dist.average_gradients([x]), lambda: dist.average_gradients([other])),
    ]:
        with pytest.raises(ValueError, match=f"the ranks disagree: rank 0 calls .*{message}"):
            calls[rank]()
    assert dist.all_reduce(x + 1).numpy().tolist() == [2, 2]


def main(cards):
    rank, ranks = dist.rank(), dist.world_size()
    assert ranks == len(cards)
    for check in (every_dtype, shapes, gradients):
        check(rank, ranks, cards[rank][0])
    several_cards(rank, cards)
    if ranks > 1:
        disagreements(rank)
    return f"rank {rank} is {dist.local_rank()} of {dist.local_size()} in its box\n"


if __name__ == "__main__":
    exchange.PIECE_BYTES = 96
    sys.stdout.write(main([names.split(",") for names in sys.argv[1:]]))
