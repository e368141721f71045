"""The data-parallel example learns. tests/outside has it on several cards and ranks."""

import functools

import numpy as np

from examples.train_data_parallel import train

STEPS = 4


@functools.cache
def alone():
    return train(STEPS, ["cpu"])


def follows_one_card(devices):
    losses, accuracy = train(STEPS, devices)
    np.testing.assert_allclose(losses, alone()[0], rtol=1e-5)
    assert accuracy == alone()[1]


def test_it_learns():
    losses, accuracy = train(200, ["cpu"])
    assert losses[-1] < losses[0] / 10
    assert accuracy > 0.93
