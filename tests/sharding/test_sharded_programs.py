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


@pytest.mark.parametrize("name", sharded.CHECKS)
@pytest.mark.parametrize("seed", range(2))
def test_random_programs(name, seed):
    sharded.check(name, seed, ["cpu", "amd:0"])


@pytest.mark.mockgpu(options="sanitize,seed=7")
@pytest.mark.parametrize(("mockgpu", "devices"), MACHINES.items(), ids=MACHINES, indirect=["mockgpu"])
def test_machines_under_the_sanitizer(mockgpu, devices):
    sharded.check("gradients", 3, devices)
    array = np.arange(7 * 5000, dtype=np.int32).reshape(7, 5000)
    total = bg.zeros(5000, dtype=bg.int32, device=devices)
    add = bg.jit(lambda x: total.__iadd__(bg.sum(x.shard(devices), axis=0, dtype=bg.int32)).to_device(devices[-1]))
    for times in (1, 2, 3):
        same(add(bg.asarray(array)), array.sum(0, dtype=np.int32) * times)


@pytest.mark.mockgpu("gfx1100*4")
@pytest.mark.parametrize("count", range(1, 5))
@pytest.mark.parametrize("length", range(5))
def test_short_tensors(mockgpu, count, length):
    array = np.arange(length, dtype=np.float32)
    x = bg.asarray(array).shard(MACHINES["gfx1100*4"][:count])
    same((x + 1) - 1, array)
    assert [len(part) for part in x.shards()] == [len(part) for part in np.array_split(array, count)]
