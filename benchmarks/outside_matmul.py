"""tinygrad's float32 matmul through its own KFD driver, under `baregpu mock run`, beside NumPy."""

import os
import subprocess
import sys

import numpy as np

from baregpu.cli.bench import MATMUL_SIZE
from baregpu.cli.timing import median_seconds
from baregpu.mockgpu.run import active
from benchmarks.report import Result, report

CHIP = "gfx1100"

if not active():
    command = [sys.executable, "-m", "baregpu", "mock", "run", "--", sys.executable, "-m", "benchmarks.outside_matmul"]
    variables = {"MOCKGPU": CHIP, "DEV": "KFD+AMD:LLVM"}
    sys.exit(subprocess.run(command, env=os.environ | variables).returncode)

from tinygrad import Device, Tensor  # noqa: E402  (it reads DEV on import)

a, b = np.random.default_rng(0).standard_normal((2, MATMUL_SIZE, MATMUL_SIZE), np.float32)
x, y = Tensor(a).realize(), Tensor(b).realize()


def multiply() -> None:
    (x @ y).realize()
    Device["AMD"].synchronize()


if not np.allclose((x @ y).numpy(), a @ b, rtol=1e-4, atol=1e-3):
    sys.exit("tinygrad's product differs from NumPy's")
gflop = 2 * MATMUL_SIZE**3 / 1e9
ours, peer = gflop / median_seconds(multiply), gflop / median_seconds(lambda: a @ b)
title = f"tinygrad's matmul {MATMUL_SIZE}^3 under `mock run` on {CHIP} / NumPy"
report(Result(title, f"{ours:.1f} and {peer:.0f} GFLOP/s", ours / peer, least=0.01))
