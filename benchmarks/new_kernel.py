"""From loading a small kernel that the mock has never seen to its result, in a new process with empty caches."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import baregpu as bg
from benchmarks.report import Result, report

CHIPS = ("gfx1100", "gfx942", "sm_90")
VALUES = np.linspace(-2, 2, 1024, dtype=np.float32)


def seconds() -> float:
    """The device has run one other kernel, as in a suite's second test. Our compiler's time counts too."""
    x = bg.asarray(VALUES)
    bg.eval(x + x)
    start = time.perf_counter()
    result = bg.sum(bg.exp(x) * x).item()
    elapsed = time.perf_counter() - start
    if not np.isclose(result, np.sum(np.exp(VALUES) * VALUES), rtol=1e-4):
        sys.exit("the result differs from NumPy's")
    return elapsed


def cold(chip: str) -> Result:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"MOCKGPU": chip, "BAREGPU_CACHE": cache}
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.new_kernel", "measure"], env=environment)
    return Result(f"seconds to a new kernel's result on the mock {chip}", "sum(exp(x) * x)", float(output), most=0.3)


if sys.argv[1:]:
    print(seconds())
else:
    report(*(cold(chip) for chip in CHIPS))
