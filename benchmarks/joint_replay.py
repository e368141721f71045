"""The host's CPU time for a step on six cards must not grow with the number of kernels, or of transfers."""

import statistics
import sys
import time

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.cli.timing import median_of
from benchmarks.report import Result, report

CARDS = [f"amd:{number}" for number in range(6)]
WIDTH = 64
FEW, MANY_KERNELS, MANY_SUMS = (10, 1), (1000, 1), (10, 64)
"""Kernels on each card, and sums across the cards. A language model of 32 layers has 64 such sums."""


@bg.jit
def step(x: bg.Tensor, kernels: int, sums: int) -> bg.Tensor:
    for _ in range(kernels):
        x = x + 1
        bg.eval(x)  # keeps the additions from fusing
    for _ in range(sums):
        x = bg.minimum(x, bg.sum(x, axis=0))
    return x


def host_seconds() -> dict[tuple[int, int], float]:
    x = bg.asarray(np.zeros((len(CARDS), WIDTH), np.float32), device=CARDS[0]).shard(CARDS, axis=0)
    samples: dict[tuple[int, int], list[float]] = {size: [] for size in (FEW, MANY_KERNELS, MANY_SUMS)}

    def sample() -> float:
        # In turns, each after the same work, so that none finds the host's caches warmer than another does.
        for size, seconds in samples.items():
            bg.eval(step(x, *MANY_KERNELS))
            start = time.thread_time()
            result = step(x, *size)
            seconds.append(time.thread_time() - start)
            if not np.all(result.numpy() == size[0]):
                sys.exit(f"a step of {size[0]} additions and {size[1]} sums gave a wrong result")
        return 0.0

    median_of(sample)
    return {size: statistics.median(seconds[2:]) for size, seconds in samples.items()}


with machine.mocked("gfx1100:pci*6", ""):
    times = host_seconds()
titles = {MANY_KERNELS: "1,000 kernels on each / of 10", MANY_SUMS: "64 all-reduces / of 1"}
report(
    *(
        Result(
            f"replay on six cards of {title}",
            f"{times[size] * 1e6:.0f} and {times[FEW] * 1e6:.0f} us",
            times[size] / times[FEW],
            most=1.5,
        )
        for size, title in titles.items()
    )
)
