"""seed=N decides which queue goes first."""

import pytest

import baregpu as bg
from baregpu import machine
from baregpu.mockgpu.machine import create_host
from tests.conformance.kernels import filled, words

ROUNDS = 12


def winners(chip, seed):
    """Two queues race to fill one buffer."""
    with machine.mocked(chip, f"seed={seed}"):
        device = bg.device()
        target, found = filled(device), []
        racers = [device.commands("compute").fill(target, 1), device.commands("copy").fill(target, 2)]
        for _ in range(ROUNDS):
            for commands in racers:
                device.submit(commands)
            device.synchronize(30)
            found.append(words(target)[0] & 0xFF)
        return found


@pytest.mark.parametrize("chip", ["gfx1100", "sm_89"])
def test_a_seed_repeats_its_order_of_queues(chip):
    first = winners(chip, 1)
    assert set(first) == {1, 2}
    assert winners(chip, "01") == first  # The same seed, on a new machine
    assert winners(chip, 2) != first


@pytest.mark.parametrize("options", ["seed", "seed=-1", "seed=x", f"seed={1 << 64}", "sanitize=1"])
def test_bad_values_are_refused(options):
    with pytest.raises(bg.Error, match="bad value"):
        create_host("gfx1100", options)


def test_the_sanitizer_needs_our_own_engine():
    with pytest.raises(bg.Error, match="'sanitize' cannot see into ocelot"):
        create_host("sm_89", "sanitize,engine=ocelot:libgpuocelot.so")
