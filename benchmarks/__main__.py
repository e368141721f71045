"""Runs the named benchmarks, or all, each in a process of its own. Fails if a target is missed."""

import os
import shutil
import subprocess
import sys

from benchmarks.report import MACHINE

NAMES = (
    *("matmul", "decode", "replay", "eager", "startup", "first_token", "boot", "transports"),
    *("compile", "training_memory", "load_memory", "sanitize", "outside_matmul", "new_kernel"),
    *("copies", "all_reduce", "joint_replay", "profiler", "attention"),
    *("cpu_decode", "chain", "traffic"),
    *("cpu_matmul", "cpu_networks"),
    "user_kernel",
    *("gemm_code", "adreno_code"),
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
clang = shutil.which("clang") or shutil.which("clang-19")
if clang is None:
    sys.exit("tinygrad, a peer, compiles with clang; install it")
# tinygrad probes the real PCI bus unless it is given a device.
environment = {**os.environ, "MOCKGPU": MACHINE, "MOCKGPU_OPTIONS": "", "DEV": "CPU", "CC": clang}
runs = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment) for name in sys.argv[1:] or NAMES]
sys.exit(any(run.returncode for run in runs))
