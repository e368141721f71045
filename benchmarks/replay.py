"""The host's CPU time for a replay must not grow with the number of kernels."""

import baregpu as bg
from baregpu.cli.bench import replay_host_seconds
from benchmarks.report import ADRENO, MOCKS, Result, report

results = []
for name in ("cpu", *MOCKS, ADRENO):
    short, long = replay_host_seconds(bg.device(name), (10, 1000))
    detail = f"{long * 1e6:.1f} and {short * 1e6:.1f} us"
    results.append(Result(f"replay of 1,000 kernels / of 10, on {name}", detail, long / short, most=1.5))
report(*results)
