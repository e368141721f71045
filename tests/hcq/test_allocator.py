import itertools
import random

import pytest

from baregpu.core.errors import OutOfMemory
from baregpu.core.units import KIB, MIB
from baregpu.hcq import allocator as module
from baregpu.hcq.allocator import ALIGNMENT, LARGEST_SLAB_BLOCK, SLAB_BYTES, Allocator, Region, size_class

CPU_OFFSET = 1 << 50


class Driver:
    def __init__(self):
        self.regions, self.calls, self.full = set(), 0, False
        self.allocator = Allocator(self.allocate, self.regions.remove)

    def allocate(self, size):
        if self.full:
            raise OutOfMemory("full")
        self.calls += 1
        region = Region(self.calls << 32, size, (self.calls << 32) + CPU_OFFSET)
        self.regions.add(region)
        return region


def test_size_classes_fit_and_waste_little():
    for size in [0, 1, *((1 << bits) + step for bits in range(8, 40) for step in (-1, 0, 1))]:
        rounded = size_class(size)
        assert rounded >= size and rounded % ALIGNMENT == 0 and size_class(rounded) == rounded
        assert rounded <= (max(2 * size, ALIGNMENT) if size <= MIB else size * 17 // 16)


@pytest.mark.parametrize("seed", range(10))
def test_live_blocks_never_overlap_and_everything_goes_back(seed):
    chance, driver, live = random.Random(seed), Driver(), []
    allocator = driver.allocator
    for _ in range(1000):
        if (roll := chance.random()) < 0.55:
            size = chance.randrange(1 << chance.choice([4, 10, 17, 17, 22]))
            live.append(allocator.take(size))
            assert live[-1].size >= size and live[-1].cpu_address == live[-1].address + CPU_OFFSET
        elif roll < 0.97 and live:
            live.pop(chance.randrange(len(live))).release()
        else:
            allocator.trim()
            assert driver.regions == {block.region for block in live}
    live.sort(key=lambda block: block.address)
    assert all(a.address + a.size <= b.address for a, b in itertools.pairwise(live))
    assert allocator.held_bytes() == sum(region.size for region in driver.regions)
    for block in live:
        assert 0 <= block.address - block.region.address <= block.region.size - block.size
        block.release()
    allocator.trim()
    assert (driver.regions, allocator.held_bytes(), allocator.cached_bytes()) == (set(), 0, 0)


def test_the_driver_is_asked_once_for_a_slab_and_never_for_a_cached_block():
    driver = Driver()
    blocks = [driver.allocator.take(LARGEST_SLAB_BLOCK) for _ in range(SLAB_BYTES // LARGEST_SLAB_BLOCK)]
    blocks[3].release()
    assert driver.allocator.take(100 * KIB) is blocks[3]
    assert driver.calls == 1
    driver.full = True
    with pytest.raises(OutOfMemory):
        driver.allocator.take(LARGEST_SLAB_BLOCK)
    driver.full = False
    assert driver.allocator.take(LARGEST_SLAB_BLOCK).region is not blocks[0].region


def test_a_miss_drops_an_oversized_cache(monkeypatch):
    monkeypatch.setattr(module, "CACHE_LIMIT", 3 * MIB)
    driver = Driver()
    driver.allocator.take(4 * MIB).release()
    driver.allocator.take(8 * MIB)
    assert driver.allocator.held_bytes() == 8 * MIB
