"""`baregpu bench`. Each measure checks its results, and a figure from a mock is labelled as one."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.cli.devices import open_device
from baregpu.core.errors import Error
from baregpu.hcq.device import Device

MIN_ROUNDS = 5
MEASURE_SECONDS = 1.0
MATMUL_SIZE = 1024


def median_of(sample: Callable[[], float]) -> float:
    """After two rounds that fill the caches."""
    sample(), sample()
    samples: list[float] = []
    deadline = time.perf_counter() + MEASURE_SECONDS
    while len(samples) < MIN_ROUNDS or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def median_seconds(action: Callable[[], object]) -> float:
    def sample() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return median_of(sample)


def replay_host_seconds(device: Device, lengths: tuple[int, ...]) -> list[float]:
    """The calling thread's CPU time for one call of a jitted chain of kernels, for each length, without the wait."""

    @bg.jit
    def chain(x: bg.Tensor, length: int) -> bg.Tensor:
        for _ in range(length):
            x = x + 1
            bg.eval(x)  # keeps the additions from fusing
        return x

    x = bg.asarray(np.zeros(64, np.float32), device=device)
    samples: dict[int, list[float]] = {length: [] for length in lengths}

    def sample() -> float:
        # In turns, each after the same work, so that none finds the host's caches warmer than another does.
        for length in lengths:
            bg.eval(chain(x, max(lengths)))
            start = time.thread_time()
            result = chain(x, length)
            samples[length].append(time.thread_time() - start)
            if not np.all(result.numpy() == length):
                raise Error(f"{device.name}: a chain of {length} additions gave a wrong result")
        return 0.0

    median_of(sample)
    return [statistics.median(samples[length][2:]) for length in lengths]


def launch(device: Device) -> dict[str, float]:
    short, long = replay_host_seconds(device, (10, 1000))
    a = bg.asarray(np.ones(64, np.float32), device=device)
    return {
        "replay_10_kernels_host_us": short * 1e6,
        "replay_1000_kernels_host_us": long * 1e6,
        "eager_add_round_trip_us": median_seconds(lambda: bg.eval(a + a)) * 1e6,
    }


def matmul(device: Device) -> dict[str, float]:
    a, b = np.random.default_rng(0).standard_normal((2, MATMUL_SIZE, MATMUL_SIZE), np.float32)
    x, y = bg.asarray(a, device=device), bg.asarray(b, device=device)
    ours = median_seconds(lambda: bg.eval(x @ y))
    if not np.allclose((x @ y).numpy(), a @ b, rtol=1e-4, atol=1e-3):
        raise Error(f"{device.name}: the product differs from NumPy's")
    gflop = 2 * MATMUL_SIZE**3 / 1e9
    return {"size": MATMUL_SIZE, "gflops": gflop / ours, "numpy_gflops": gflop / median_seconds(lambda: a @ b)}


MEASURES = {"launch": launch, "matmul": matmul}


def run(options: argparse.Namespace) -> None:
    devices = [open_device(name) for name in (options.device.split(",") if options.device is not None else [None])]
    results = []
    for device in devices:
        figures, mock = MEASURES[options.name](device), machine.is_mock(device.name)
        results.append({"device": device.name, "chip": device.chip.name, "mock": mock, **figures})
        if not options.json:
            print(f"{device.name} ({device.chip.name}){': a mock, so these are not the speeds of a GPU' * mock}")
            for name, value in figures.items():
                print(f"  {name:<30} {value:10.{0 if isinstance(value, int) else 1}f}")
    if options.json:
        print(json.dumps({"benchmark": options.name, "results": results}))
