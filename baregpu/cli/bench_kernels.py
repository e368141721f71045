"""`baregpu bench matmul`, `gemv`, `conv` and `attention`: their timing, tables and JSON."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.cli.bench_problems import Problem, problem_of
from baregpu.cli.bench_sweeps import MOCK_LABEL
from baregpu.cli.bench_workloads import Workload, workload_of
from baregpu.cli.timing import median_seconds
from baregpu.core.errors import Error
from baregpu.core.units import align_up
from baregpu.hcq.device import Device
from baregpu.tensor.tensor import Array

CARD_BURST = 10
"""Calls before each wait, which would otherwise be a good part of a card's time."""
COPY_ALIGNMENT = 256
FIGURES = ("time_us", "gflops", "numpy_gflops", "gb_per_s", "copy_gb_per_s")


def burst_seconds(call: Callable[[], Any], wait: Callable[[Any], object], burst: int, share: float = 1) -> float:
    """The time of one call. `wait` gets the result of a burst's last."""

    def action() -> None:
        for _ in range(burst - 1):
            call()
        wait(call())

    return median_seconds(action, share) / burst


class Trial:
    """A workload whose inputs are on a device, and whose results there have been checked."""

    def __init__(self, workload: Workload, device: Device) -> None:
        self.workload, self.device = workload, device
        leaves = (len(workload.inputs) - 1) * workload.problem.backward
        inputs = [
            bg.asarray(values, device=device, requires_grad=number < leaves)
            for number, values in enumerate(workload.inputs)
        ]

        @bg.jit
        def step(*tensors: bg.Tensor) -> list[bg.Tensor]:
            return [each.detach() for each in workload.run(bg, *tensors)]

        self.call: Callable[[], list[bg.Tensor]] = lambda: step(*inputs)
        self._burst = 1 if device.name == "cpu" or machine.is_mock(device.name) else CARD_BURST
        self.bytes = sum(each.nbytes for each in (*workload.inputs, *self.checked_results()))

    def checked_results(self) -> list[Array]:
        results = [each.numpy() for each in self.call()]
        self.workload.check(results, self.device.name)
        return results

    def figures(self, share: float = 1) -> dict[str, float]:
        """Each takes a `share` of the usual time."""
        seconds = burst_seconds(self.call, lambda results: bg.eval(*results), self._burst, share)
        figures = {"time_us": seconds * 1e6, "gflops": self.workload.flop / 1e9 / seconds}
        if self.workload.problem.name == "gemv" or self.workload.problem.decode:
            figures |= {"gb_per_s": self.bytes / 1e9 / seconds, "copy_gb_per_s": self._copy_rate(share)}
        return figures

    def _copy_rate(self, share: float) -> float:
        """Bytes read plus bytes written, by a copy that moves as many as the workload does."""
        device, size = self.device, align_up(self.bytes // 2, COPY_ALIGNMENT)
        source, target = device.alloc(size), device.alloc(size)
        device.submit(device.commands().fill(source, 1)).wait()
        commands = device.commands().copy(target, source)
        seconds = burst_seconds(lambda: device.submit(commands), lambda last: last.wait(), self._burst, share)
        return 2 * size / 1e9 / seconds


def is_small(device: Device) -> bool:
    """Whether a large card's problems would take it too long, or not fit."""
    return machine.is_mock(device.name) or device.chip.vendor in ("cpu", "qcom")


def numpy_gflops(workload: Workload) -> float:
    """Of a matmul in float32, on the host."""
    a, b = (each.astype(np.float32) for each in workload.inputs)
    return workload.flop / 1e9 / median_seconds(lambda: a @ b)


def run(options: argparse.Namespace, devices: Sequence[Device]) -> None:
    problems = [problem_of(options, cpu=each.name == "cpu", small=is_small(each)) for each in devices]
    results = []
    for problem, device in zip(problems, devices, strict=True):
        try:
            results.append(_measure(problem, device))
        except MemoryError:
            raise Error(f"the host has too little memory for {problem}; give a smaller --shape") from None
        if not options.json:
            print(*_lines(problem, results[-1]), sep="\n", flush=True)
    if options.json:
        print(json.dumps({"benchmark": options.name, "results": results}))


def _measure(problem: Problem, device: Device) -> dict[str, Any]:
    trial, mock = Trial(workload_of(problem), device), machine.is_mock(device.name)
    result = {"device": device.name, "chip": device.chip.name, "mock": mock, **asdict(problem), **trial.figures()}
    if problem.name == "matmul":
        result["numpy_gflops"] = numpy_gflops(trial.workload)
        if len(set(problem.shape)) == 1:
            result["size"] = problem.shape[0]
    if mock:
        from baregpu.cli import bench_counts

        result["counts"] = bench_counts.of(lambda: bg.eval(*trial.call()), trial.workload.flop, trial.bytes)
    return result


def _lines(problem: Problem, result: dict[str, Any]) -> list[str]:
    lines = [f"{result['device']} ({result['chip']}){f': {MOCK_LABEL}' * result['mock']}", f"  {problem}"]
    lines += [f"  {'size':<30} {result['size']:10}"] if "size" in result else []
    lines += [f"  {name:<30} {result[name]:10.1f}" for name in FIGURES if name in result]
    if result.get("counts"):
        from baregpu.cli import bench_counts

        lines += bench_counts.lines(result["counts"])
    return lines
