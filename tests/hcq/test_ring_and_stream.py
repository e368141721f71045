import random

import numpy as np
import pytest

from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Late, RelocationTable, Section
from baregpu.native.loader import address_of


@pytest.mark.parametrize("seed", range(5))
def test_a_ring_delivers_what_fits_and_refuses_the_rest(seed):
    chance, ring, sent, received = random.Random(seed), Ring(memoryview(bytearray(256))), b"", b""
    for _ in range(500):
        data = chance.randbytes(4 * chance.randrange(40))
        if len(sent) - len(received) + len(data) < ring.size:
            ring.write(data)
            sent += data
        else:
            with pytest.raises(ValueError, match="do not fit"):
                ring.write(data)
        ring.consumed = chance.randrange(ring.consumed, ring.written + 1, 4)
        received += bytes(ring.memory[position % 256] for position in range(len(received), ring.consumed))
        assert (ring.written + ring.bytes_before_wrap) % ring.size == 0
    assert ring.written == len(sent) > 10 * ring.size
    assert received == sent[: ring.consumed]


@pytest.mark.parametrize("seed", range(5))
def test_patching_late_equals_placing_at_once(seed):
    chance, late, early = random.Random(seed), Section(), Section()
    values = np.array([chance.getrandbits(64) for _ in range(6)], np.uint64)
    for _ in range(200):
        slot, addend, shift = chance.randrange(6), chance.randrange(-(2**40), 2**40), chance.choice([0, 8, 32])
        width, gap = chance.choice([4, 8]), chance.randbytes(chance.randrange(4))
        for section, value in ((late, Late(slot, addend)), (early, (int(values[slot]) + addend) % 2**64)):
            section.place(section.reserve(width), value, width, shift)
            section.content += gap
    assert late.content != early.content
    table, applied = RelocationTable(late.relocations), ~values
    others = np.where([True, False, False, True, False, True], values + np.uint64(1 << 33), values)
    for current in (others, values):
        table.apply(address_of(late.content), address_of(current), address_of(applied))
        assert np.array_equal(applied, current)
        assert (late.content == early.content) == (current is values)
