"""float32 matmul on the mock, beside NumPy."""

import baregpu as bg
from baregpu.cli.bench import matmul
from benchmarks.report import Result, report

figures = matmul(bg.device("amd:0"))
ours, peer = figures["gflops"], figures["numpy_gflops"]
report(Result("matmul 1024^3 on the mock / NumPy", f"{ours:.1f} and {peer:.0f} GFLOP/s", ours / peer, least=0.015))
