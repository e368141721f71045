import random

import pytest

from baregpu.core.errors import OutOfMemory
from baregpu.hcq.ranges import RangeAllocator, Run


@pytest.mark.parametrize("seed", range(5))
def test_random_use_follows_a_set_of_addresses(seed):
    chance, allocator, free, taken = random.Random(seed), RangeAllocator(100, 400), set(range(100, 500)), []
    for _ in range(300):
        if taken and chance.random() < 0.45:
            run = taken.pop(chance.randrange(len(taken)))
            allocator.free(run)
            free |= set(range(run.address, run.end))
        else:
            size, alignment, high = chance.randint(1, 60), chance.choice([1, 4, 32]), chance.random() < 0.5
            below = chance.choice([None, 256])
            places = [a for a in range(0, (below or 500) - size + 1, alignment) if free >= set(range(a, a + size))]
            if not places:
                with pytest.raises(OutOfMemory):
                    allocator.allocate(size, alignment, below=below, high=high)
                continue
            taken.append(allocator.allocate(size, alignment, below=below, high=high))
            assert taken[-1] == (places[-1 if high else 0], size)
            free -= set(range(taken[-1].address, taken[-1].end))
        assert allocator.free_bytes == len(free)


def test_pieces_fill_the_holes_or_take_nothing():
    allocator = RangeAllocator(0, 100)
    allocator.reserve(30, 11)
    with pytest.raises(OutOfMemory):
        allocator.allocate_pieces(88, 8, 4)
    assert allocator.allocate_pieces(80, 8, 4) == [(44, 56), (0, 24)]


def test_mistakes_are_refused():
    allocator = RangeAllocator(0, 100)
    run = allocator.allocate(10)
    with pytest.raises(ValueError, match="not free"):
        allocator.reserve(5, 10)
    allocator.free(run)
    with pytest.raises(ValueError, match="not allocated"):
        allocator.free(Run(0, 10))
