import numpy as np
import pytest

import baregpu as bg
from tests.sharding import sharded
from tests.tensor.programs import same

MACHINES = {
    "gfx1100:pci*6": [f"amd:{number}" for number in range(6)],
    "gfx1100*4": [f"amd:{number}" for number in range(4)],
    "sm_89*2": ["nv:0", "nv:1"],
    "gfx1100*2,sm_89": ["amd:0", "nv:0", "amd:1"],
}


@pytest.mark.parametrize("name", ["expression", "symbolic", "mutations", "jitted mutations"])
def test_random_programs(name):
    """test_partitioning.py has many more, which it does not compile."""
    sharded.check(name, 1, ["cpu", "amd:0"])


@pytest.mark.mockgpu(options="sanitize,seed=7")
@pytest.mark.parametrize(("mockgpu", "devices"), MACHINES.items(), ids=MACHINES, indirect=["mockgpu"])
def test_machines_under_the_sanitizer(mockgpu, devices):
    """A scatter, a large all-reduce of a gradient into state that stays in place, and a gather."""
    array = np.arange(len(devices) * 18_432, dtype=np.float32).reshape(len(devices), -1)
    weight = bg.asarray(np.zeros_like(array[0]), device=devices, requires_grad=True)

    @bg.jit
    def step(x):
        rows = x.shard(devices)
        weight.data += bg.autograd.grad(rows * weight, weight, rows * 0 + 1)[0]
        return rows.to_device(devices[-1])

    for _ in range(3):
        same(step(bg.asarray(array)), array)
    for part in weight.shards():
        same(part, array.sum(0) * 3)


@pytest.mark.mockgpu("gfx1100*4")
@pytest.mark.parametrize("count", range(1, 5))
@pytest.mark.parametrize("length", range(5))
def test_short_tensors(mockgpu, count, length):
    array = np.arange(length, dtype=np.float32)
    x = bg.asarray(array).shard(MACHINES["gfx1100*4"][:count])
    same((x + 1) - 1, array)
    assert [len(part) for part in x.shards()] == [len(part) for part in np.array_split(array, count)]
