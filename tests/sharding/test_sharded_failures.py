"""One card fails while the others wait for its term of an all-reduce."""

import numpy as np
import pytest

import baregpu as bg
from baregpu.tensor.upload import tensor_in
from tests.tensor.programs import same
from tests.tensor.test_joint import stall, unmapped

CARDS = ["amd:0", "amd:1", "amd:2"]
ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)

pytestmark = pytest.mark.mockgpu("gfx1100*4", options="")


def column_sums(x):
    return bg.sum(x * 2, axis=0)


@pytest.mark.parametrize("wrap", [lambda function: function, bg.jit], ids=["eager", "jitted"])
def test_a_timeout_raises_and_the_next_step_works(mockgpu, wrap):
    step, x = wrap(column_sums), bg.asarray(ARRAY).shard(CARDS)
    same(step(x), ARRAY.sum(0) * 2)
    stall(bg.device("amd:2"))
    total = step(x)
    with pytest.raises(bg.DeviceTimeout):
        bg.eval(total, timeout=0.1)
    with pytest.raises(bg.Error, match="amd:"):
        total.numpy()
    same(step(x), ARRAY.sum(0) * 2)


def test_a_fault_reaches_every_replica_and_leaves_the_other_cards_working(mockgpu):
    x = bg.asarray(ARRAY).shard(CARDS)
    parts = x.shards()
    broken = tensor_in(unmapped(parts[1]._cell.leaf().arg).buffer, bg.float32, (1, 4))
    total = column_sums(bg.from_shards([parts[0], broken, parts[2]]))
    with pytest.raises(bg.DeviceFault, match="amd:1"):
        total.numpy()
    for replica in total.shards():
        with pytest.raises(bg.DeviceFault, match="amd:1"):
            replica.numpy()
    same(column_sums(bg.from_shards(parts[::2])), ARRAY[::2].sum(0) * 2)
