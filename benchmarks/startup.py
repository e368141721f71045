"""From starting Python to a first result on cpu with a warm cache, beside tinygrad."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.report import Result, report

ROUNDS = 7
OURS = "import baregpu as bg; a = bg.asarray([1.0, 2.0], device='cpu'); assert (a + a).numpy()[1] == 4"
PEER = "from tinygrad import Tensor; a = Tensor([1.0, 2.0], device='CPU'); assert (a + a).numpy()[1] == 4"
# pip has compiled the peer to bytecode. The first round must be allowed to do the same for a checkout of ours.
ENVIRONMENT = {**os.environ, "MOCKGPU": "", "PYTHONDONTWRITEBYTECODE": ""}


def seconds(program: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True, env=ENVIRONMENT)
    return time.perf_counter() - start


warm = [(seconds(OURS), seconds(PEER)) for _ in range(1 + ROUNDS)][1:]
ours, peer = map(statistics.median, zip(*warm, strict=True))
report(Result("import and first result on cpu / tinygrad", f"{ours:.2f} and {peer:.2f} s", ours / peer, most=1))
