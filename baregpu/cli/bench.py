"""`baregpu bench`. Each measure checks its results, and a figure from a mock is labelled as one."""

import argparse
import json
import statistics
import time
from collections.abc import Sequence

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.cli import bench_sweeps
from baregpu.cli.devices import open_device, usable_gpus
from baregpu.cli.timing import median_of, median_seconds
from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.hcq.device import Device

MATMUL_SIZE = 1024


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
    names: Sequence[str | None] = [None] if options.device is None else options.device.split(",")
    if options.name not in MEASURES:
        names = (options.device is None and not settings.default_device() and usable_gpus()) or names
        devices = list(map(open_device, names))
        if len(set(devices)) < len(devices):
            raise Error(f"--device {options.device} names a device twice")
        return bench_sweeps.run(options, devices)
    if options.plot is not None or options.max_bytes:
        raise Error(f"--plot and --max-bytes are for copy and allreduce, not for {options.name}")
    devices = list(map(open_device, names))
    results = []
    for device in devices:
        figures, mock = MEASURES[options.name](device), machine.is_mock(device.name)
        results.append({"device": device.name, "chip": device.chip.name, "mock": mock, **figures})
        if not options.json:
            print(f"{device.name} ({device.chip.name}){f': {bench_sweeps.MOCK_LABEL}' * mock}")
            for name, value in figures.items():
                print(f"  {name:<30} {value:10.{0 if isinstance(value, int) else 1}f}")
    if options.json:
        print(json.dumps({"benchmark": options.name, "results": results}))
