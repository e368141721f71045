"""The process must not grow over 1,000 training steps, eager or jitted. On cpu, it holds the device's memory too."""

import gc
import resource
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import baregpu as bg
from baregpu import nn
from baregpu.core.units import MIB
from benchmarks.report import Result, report

WARM_UP, STEPS = 200, 1000


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MIB


def measure(name: str, wrap: Callable[..., Callable[..., bg.Tensor]]) -> Result:
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(8 * 6 * 6, 10)
    model = nn.Sequential(*layers).to("cpu")
    optimizer = bg.optim.AdamW(model.parameters())
    schedule = bg.optim.lr_scheduler.CosineAnnealingLR(optimizer, WARM_UP + STEPS)
    generator = np.random.default_rng(0)

    @wrap
    def step(x: bg.Tensor, y: bg.Tensor) -> bg.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    def run(count: int) -> None:
        for _ in range(count):
            batch = generator.random((64, 1, 8, 8), np.float32), generator.integers(10, size=64)
            loss = step(*(bg.asarray(part, device="cpu") for part in batch))
        loss.item()

    run(WARM_UP)
    before, start = resident_mib(), time.perf_counter()
    run(STEPS)
    detail = f"{(time.perf_counter() - start) / STEPS * 1e3:.2f} ms a step, from {before:.0f} MiB"
    return Result(f"MiB of growth over {STEPS:,} {name} steps, on cpu", detail, resident_mib() - before, most=2)


report(measure("eager", lambda step: step), measure("jitted", bg.jit))
