"""Which steps run on which devices, in what order, and by when."""

import importlib.util
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from baregpu.cli.bench_problems import BENCHMARKS
from baregpu.cli.selftest import RUNGS
from tools.hardware.measures import DIGEST, MEASURES
from tools.hardware.process import INTERRUPTED, Outcome, run_step
from tools.hardware.report import TORCH, Report, torch_on

RUNG_SECONDS = 30
MEASURE_SECONDS = 45
SUITE_SECONDS = 120
KERNEL_SECONDS = 90
TRACED = {"BAREGPU_DEBUG": "ioctl,packets"}
# The share of the whole time by which each phase ends. What a phase leaves over goes to the next.
LADDER_END, SUITE_END, MEASURES_END, KERNELS_END = 0.16, 0.32, 0.47, 0.93


class Plan:
    def __init__(self, report: Report, chips: Mapping[str, str], start: float, seconds: float) -> None:
        self.report, self.chips, self.start, self.seconds = report, chips, start, seconds
        self.deadline = start

    def run(self, *, with_torch: bool) -> None:
        """What could leave a card in a bad state comes last."""
        self._begin(LADDER_END)
        sound = self._on_each(list(self.chips), self._climb)
        self._begin(SUITE_END)
        self._on_each(sound, lambda name: self._conform(name, "conformance", "calm"))
        self._begin(MEASURES_END)
        self._measure(sound, with_torch)
        self._begin(KERNELS_END)
        self._measure_kernels(sound, with_torch)
        self._begin(1.0)
        # When a hung wave does not let itself be preempted, amdgpu resets the whole card.
        safe = [name for name in sound if _family(name) in ("nv", "cuda", "qcom")]
        self._on_each(safe, lambda name: self._conform(name, "conformance: faults and hangs", "provoking"))

    def _begin(self, end: float) -> None:
        self.deadline = self.start + self.seconds * end

    def _on_each(self, names: Sequence[str], check: Callable[[str], bool]) -> list[str]:
        """The devices that pass. Families take turns, with a share of the time each, as nv and cuda share cards."""
        families, end, passed = list(dict.fromkeys(map(_family, names))), self.deadline, []
        for done, family in enumerate(families):
            self.deadline = time.monotonic() + (end - time.monotonic()) / (len(families) - done)
            members = [name for name in names if _family(name) == family]
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                try:
                    passed += [name for name, ok in zip(members, pool.map(check, members), strict=True) if ok]
                except KeyboardInterrupt:
                    INTERRUPTED.set()
                    raise
        return passed

    def _step(
        self, name: str, title: str, arguments: list[str], seconds: float, variables: Mapping[str, str] | None = None
    ) -> Outcome:
        self.report.record(name, title, None)
        outcome = run_step(arguments, min(seconds, self.deadline - time.monotonic()), variables)
        self.report.record(name, title, outcome)
        return outcome

    def _climb(self, name: str) -> bool:
        """It goes on after a failure: which of the other rungs pass tells much about the cause."""
        sound = True
        for number, rung in enumerate(RUNGS):
            outcome = self._step(name, rung, ["rung", name, rung], RUNG_SECONDS)
            if outcome.status in ("failed", "timed out"):
                if sound:
                    self._step(name, f"{rung}, again with a trace", ["rung", name, rung], RUNG_SECONDS, TRACED)
                sound = False
                if number == 0:
                    break
        return sound

    def _conform(self, name: str, title: str, part: str) -> bool:
        return self._step(name, title, ["conformance", name, part], SUITE_SECONDS).passed

    def _measure(self, names: Sequence[str], with_torch: bool) -> None:
        """One at a time, and on the first device of each family and chip."""
        firsts: dict[tuple[str, str], str] = {}
        for name in names:
            firsts.setdefault((_family(name), self.chips[name]), name)
        for measure in MEASURES:
            for name in firsts.values():
                self._step(name, f"benchmark: {measure}", ["measure", name, measure], MEASURE_SECONDS)
        for (family, chip), name in firsts.items():
            if family == "nv" and ("cuda", chip) in firsts:
                self._compare(name, firsts["cuda", chip])
        cudas = [name for name in self.chips if _family(name) == "cuda"]
        if with_torch and cudas and importlib.util.find_spec("torch"):
            self._step(TORCH, f"benchmarks on {cudas[0]}", ["torch", cudas[0]], MEASURE_SECONDS)

    def _measure_kernels(self, names: Sequence[str], with_torch: bool) -> None:
        """On the first device of each chip: nv and cuda run the same cubins."""
        firsts = {self.chips[name]: name for name in reversed(names)}
        for name in reversed(firsts.values()):
            for benchmark in BENCHMARKS:
                self._step(name, f"kernels: {benchmark}", ["kernels", name, benchmark], KERNEL_SECONDS)
            if with_torch and importlib.util.find_spec("torch"):
                self._step(torch_on(name), "kernels", ["torch kernels", self.chips[name]], 2 * KERNEL_SECONDS)

    def _compare(self, nv: str, cuda: str) -> None:
        """Both run the same cubins, so any difference is a driver's."""
        self.report.pairs.append((nv, cuda))
        ours, theirs = (self.report.figures.get(name, {}).get(DIGEST) for name in (nv, cuda))
        outcome = Outcome("passed" if ours == theirs else "failed", log=f"The digests are {ours} and {theirs}.")
        if not (ours and theirs):
            outcome = replace(outcome, status="not run", log="one of them has no result")
        self.report.record(nv, f"the same bits as {cuda}", outcome)


def _family(name: str) -> str:
    return name.partition(":")[0]
