"""The data-parallel example follows the losses of one card."""

import functools

import numpy as np
import pytest

from examples.train_data_parallel import train
from tests.models.test_parallel import on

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


@pytest.mark.parametrize("devices", [on("gfx1100,sm_89")])
def test_several_cards(mockgpu, devices):
    follows_one_card(devices)
