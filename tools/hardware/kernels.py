"""The fast kernels: their results on awkward shapes, and then their rates on large ones."""

from collections.abc import Iterator
from dataclasses import replace

from baregpu import machine
from baregpu.cli.bench_kernels import Trial, is_small
from baregpu.cli.bench_problems import BENCHMARKS, Problem
from baregpu.cli.bench_workloads import workload_of
from baregpu.core.errors import Error
from baregpu.hcq.device import Device
from tools.hardware.measures import Figures

AIM = 0.9
"""Of PyTorch's rate or, for a matrix-vector product, of a copy's. A convolution has none."""
REHEARSAL_SHARE = 0.01
"""Of the usual time for a measure, on a mock."""


def _large(name: str, dtype: str, **switches: bool) -> Problem:
    return Problem(name, BENCHMARKS[name].card_shape, dtype, **switches)


TIMED = [
    *(_large("matmul", dtype) for dtype in ("float16", "bfloat16", "tf32")),
    *(_large("gemv", dtype) for dtype in ("float16", "Q8_0", "Q4_K")),
    _large("conv", "float16"),
    _large("attention", "float16"),
    _large("attention", "bfloat16", causal=True),
    _large("attention", "float16", causal=True, backward=True),
    _large("attention", "float16", decode=True),
]
AWKWARD = [
    Problem("matmul", (200, 136, 328), "float16"),  # Ragged tiles of aligned rows
    Problem("matmul", (131, 77, 203), "bfloat16"),  # Rows that wide loads cannot take
    Problem("matmul", (64, 64, 8192), "float16"),  # Too few tiles, so it is split along K
    Problem("matmul", (136, 264, 72), "tf32"),
    Problem("matmul", (256, 256, 256), "float8_e4m3fn"),
    Problem("gemv", (1001, 777), "bfloat16"),
    Problem("gemv", (67, 1280), "Q6_K"),
    Problem("conv", (3, 24, 13, 40, 3), "float16", backward=True),
    Problem("attention", (2, 3, 203, 64), "float16", causal=True, backward=True),
    Problem("attention", (1, 2, 3001, 128), "bfloat16", decode=True),
]
LARGE_AND_AWKWARD = [  # Only a large problem gets the largest tiles. These would take a mock too long.
    Problem("matmul", (4001, 3976, 1000), "float16"),
    Problem("attention", (4, 32, 1111, 128), "bfloat16", causal=True, backward=True),
]


def rate_name(problem: Problem) -> str:
    return f"{problem}, {'GB/s' if problem.name == 'gemv' else 'GFLOP/s'}"


def copy_name(problem: Problem) -> str:
    return f"A copy that moves as much as {problem}, GB/s"


def timed(name: str, *, small: bool) -> list[Problem]:
    return [
        replace(problem, shape=BENCHMARKS[name].mock_shape) if small else problem
        for problem in TIMED
        if problem.name == name
    ]


def measure(device: Device, name: str) -> Iterator[Figures]:
    """It goes on after a wrong result, since which other ones are right tells much about the cause."""
    mock, wrong = machine.is_mock(device.name), 0
    small = is_small(device)
    awkward, large = AWKWARD if small else AWKWARD + LARGE_AND_AWKWARD, timed(name, small=small)
    for problem in [*(each for each in awkward if each.name == name), *large]:
        print(problem, end=": ")
        try:
            trial, figures = Trial(workload_of(problem), device), {}
            if problem in large:
                figures = trial.figures(REHEARSAL_SHARE if mock else 1)
                trial.checked_results()  # A race may show only once caches and clocks are warm.
        except Error as error:
            if device.failure:
                raise
            print(error)
            wrong += 1
            continue
        print("right")
        if figures and name == "gemv":
            yield {rate_name(problem): figures["gb_per_s"], copy_name(problem): figures["copy_gb_per_s"]}
        elif figures:
            yield {rate_name(problem): figures["gflops"]}
    if wrong:
        raise Error(f"{wrong} of the problems above failed")
