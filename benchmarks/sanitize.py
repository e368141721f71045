"""What `sanitize` costs in time and memory. Each figure is from a new process."""

import json
import os
import resource
import subprocess
import sys
import time

import baregpu as bg
from baregpu.cli.bench import MATMUL_SIZE, matmul
from baregpu.cli.main import DEFAULT_MODEL
from baregpu.models import LanguageModel
from benchmarks.report import MACHINE, MOCKS, Result, report

PROMPT = [15496, 11, 314, 1101, 257, 3303, 2746, 11]
TOKENS = 12


def matmul_seconds(device: str) -> float:
    return 2 * MATMUL_SIZE**3 / 1e9 / matmul(bg.device(device))["gflops"]


def decode_seconds(device: str) -> float:
    model = LanguageModel.from_pretrained(DEFAULT_MODEL, device=device)
    times = [time.perf_counter() for _ in model.generate_tokens(PROMPT, max_tokens=TOKENS)]
    return (times[-1] - times[2]) / (len(times) - 3)


WORK = {"matmul": matmul_seconds, "GPT-2": decode_seconds}


def measure(work: str, device: str, options: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.sanitize", work, device]
    environment = os.environ | {"MOCKGPU": MACHINE, "MOCKGPU_OPTIONS": options}
    figures: list[float] = json.loads(subprocess.check_output(command, env=environment))
    return figures


if sys.argv[1:]:
    print(json.dumps([WORK[sys.argv[1]](sys.argv[2]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
else:
    results = []
    for device, chip in zip(MOCKS, MACHINE.split(",")[: len(MOCKS)], strict=True):
        for work in WORK:
            (plain, plain_peak), (checked, checked_peak) = (measure(work, device, each) for each in ("", "sanitize"))
            title = f"{work} on the mock {chip}, with `sanitize` / without"
            results.append(
                Result(f"time of {title}", f"{checked * 1e3:.0f} and {plain * 1e3:.0f} ms", checked / plain, most=10)
            )
            detail = f"{checked_peak:.0f} and {plain_peak:.0f} MiB"
            results.append(Result(f"peak memory of {title}", detail, checked_peak / plain_peak, most=6))
    report(*results)
