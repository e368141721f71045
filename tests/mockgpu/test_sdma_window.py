"""SDMA's copy of a box, with packets spelled out from ROCr's sdma_registers.h."""

import numpy as np
import pytest

from tests.mockgpu.client import SDMA, Client, Queue, halves


def side(address, x, y, z, pitch, slice_pitch, pitch_shift):
    return [*halves(address), x | y << 16, z | pitch - 1 << pitch_shift, slice_pitch - 1]


@pytest.mark.parametrize(("chip", "pitch_shift"), [("gfx1100", 13), ("gfx1201", 16)])
def test_a_box_moves_between_pitched_arrays(machine, chip, pitch_shift):
    client = Client(machine(chip))
    queue, source, target = Queue(client, SDMA), client.buffer(words=range(4 * 6 * 8)), client.buffer()
    sides = side(source.address, 3, 2, 1, 8, 48, pitch_shift) + side(target.address, 1, 0, 0, 5, 20, pitch_shift)
    queue.run([1 | 4 << 8 | 2 << 29, *sides, 3 | 2 << 16, 1])
    expected = np.zeros((3, 4, 5))
    expected[:2, :3, 1:] = np.arange(4 * 6 * 8).reshape(4, 6, 8)[1:3, 2:5, 3:7]
    np.testing.assert_array_equal(target.words[: expected.size], expected.ravel())
    assert "elementsize=5" in queue.rejects([1 | 4 << 8 | 5 << 29, *sides, 0, 0])
