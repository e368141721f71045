"""float32 matmul on the mock, beside NumPy."""

import baregpu as bg
from baregpu.cli.bench import matmul
from benchmarks.report import ADRENO, MOCKS, Result, report

results = []
for name, least in (dict.fromkeys(MOCKS, 0.05) | {ADRENO: 0.01}).items():
    device = bg.device(name)
    figures = matmul(device)
    ours, peer = figures["gflops"], figures["numpy_gflops"]
    title = f"matmul 1024^3 on the mock {device.chip.name} / NumPy"
    results.append(Result(title, f"{ours:.1f} and {peer:.0f} GFLOP/s", ours / peer, least=least))
report(*results)
