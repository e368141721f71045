import math

import numpy as np
import pytest

from baregpu.profiler.clocks import INTERVAL_NS, Conversion, Reading


@pytest.mark.parametrize(("rate", "first"), [(100e6, 12345), (1e9, 1_790_000_000 * 10**9)])
@pytest.mark.parametrize("drift", [0, 50e-6, -50e-6])
def test_an_hour_of_a_drifting_clock_stays_within_microseconds(rate, first, drift):
    random = np.random.default_rng(0)

    def ticks(host):
        wander = 2e6 * np.sin(host / 3e11)  # as the card warms and cools
        return first + np.rint((host * (1 + drift) + wander) * rate / 1e9).astype(np.int64)

    asked = np.arange(0, 3600 * 10**9, INTERVAL_NS)
    before, after = random.uniform(2e3, 10e3, (2, len(asked)))
    after[::7] = 2e6  # The host was descheduled.
    conversion = Conversion(map(Reading, ticks(asked).tolist(), asked - before, asked + after), rate)

    starts = np.sort(random.integers(0, asked[-1], 10_000))
    found = conversion.host_times(ticks(starts))
    assert np.abs(found - starts).max() < 50e3  # Without the readings, the drift alone comes to 180 ms.
    assert np.abs(conversion.host_times(ticks(starts + 10_000)) - found - 10_000).max() <= 12


def test_noisy_readings_close_together_do_not_stretch_a_kernel():
    conversion = Conversion([Reading(1000, 0, 40_000), Reading(51_000, 65_000, 400_000)], 1e9)
    assert conversion.host_times(np.array([2000, 32_000])).tolist() == [21_000, 51_000]


def test_work_never_precedes_its_submission():
    conversion = Conversion([Reading(0, 0, 100_000), Reading(10**6, 1_090_000, math.inf)], 1e9)
    assert conversion.host_times(np.array([10**6])).tolist() == [1_090_000]
