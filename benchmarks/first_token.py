"""`make run` after the downloads: the time to its first token, and its peak memory."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from baregpu.core.units import KIB, MIB
from benchmarks.report import Result, report

ROOT = Path(__file__).parent.parent
PROMPT = "Hello,"
WEIGHT_BYTES = 124_439_808 * 4
"""GPT-2's parameters. Its file is larger, since it also holds attention masks."""


def first_token_seconds(cache: str) -> float:
    start = time.perf_counter()
    command, environment = ["make", "--silent", "run", f"PROMPT={PROMPT}"], {**os.environ, "BAREGPU_CACHE": cache}
    environment.pop("MOCKGPU", None)  # the Makefile's own machine
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout is not None
        run.stdout.read(len(PROMPT) + 1)
        seconds = time.perf_counter() - start
        run.communicate()
    if run.returncode:
        sys.exit("`make run` failed")
    return seconds


with tempfile.TemporaryDirectory() as downloads, tempfile.TemporaryDirectory() as empty:
    first_token_seconds(downloads)
    cold, warm = first_token_seconds(empty), first_token_seconds(empty)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * KIB
report(
    Result("seconds to the first token, cold", "nothing compiled yet", cold, most=60),
    Result("seconds to the first token, warm", "kernels on disk", warm, most=10),
    Result("peak memory / weights", f"{peak // MIB} and {WEIGHT_BYTES // MIB} MiB", peak / WEIGHT_BYTES, most=2.5),
)
