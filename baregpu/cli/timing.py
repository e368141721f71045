"""How the benchmarks take a time."""

import statistics
import time
from collections.abc import Callable

MIN_ROUNDS = 5
MEASURE_SECONDS = 1.0


def median_of(sample: Callable[[], float], share: float = 1) -> float:
    """After two rounds that fill the caches. A measure that is one of many takes a `share` of the usual time."""
    sample(), sample()
    samples: list[float] = []
    deadline = time.perf_counter() + MEASURE_SECONDS * share
    while len(samples) < MIN_ROUNDS or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def median_seconds(action: Callable[[], object], share: float = 1) -> float:
    def sample() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return median_of(sample, share)
