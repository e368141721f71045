"""Matmul and GPT-2's decoding on a mock card over bare PCIe, beside the same chip behind its kernel driver."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from benchmarks.report import BARE_NVIDIA, Result, report

ROUNDS = 3


def baregpu(machine: str, *arguments: str) -> Any:
    command, environment = [sys.executable, "-m", "baregpu", *arguments, "--json"], {**os.environ, "MOCKGPU": machine}
    return json.loads(subprocess.run(command, check=True, env=environment, capture_output=True).stdout)


RATES: dict[tuple[str, str], Callable[[str], float]] = {
    ("matmul", "GFLOP/s"): lambda machine: baregpu(machine, "bench", "matmul", "--shape=1024", "--dtype=float32")[
        "results"
    ][0]["gflops"],
    ("decode", "tokens/s"): lambda machine: baregpu(machine, "generate", "Hello,")["decode_tokens_per_s"],
}

results = []
for chip in ("gfx1100", "gfx1201", *BARE_NVIDIA):
    for (name, unit), rate in RATES.items():
        rounds = [(rate(f"{chip}:pci"), rate(chip)) for _ in range(ROUNDS)]
        bare, held = map(statistics.median, zip(*rounds, strict=True))
        results.append(
            Result(
                f"{chip} {name}: bare PCIe / kernel driver", f"{bare:.1f} and {held:.1f} {unit}", bare / held, least=0.8
            )
        )
report(*results)
