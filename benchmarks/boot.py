"""Starting a mock card over bare PCIe: the time of a cold boot, what a warm start does, and page-table traffic."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.report import BARE_NVIDIA, Result, report

ROUNDS = 5
FIRST_RESULT = """
import baregpu as bg
a = bg.asarray([1.0, 2.0])
assert (a + a).numpy()[1] == 4 and a.device.name != "cpu"
"""
COUNT = f"""{FIRST_RESULT}
import json
from baregpu import machine
counters, tables = machine.host().cards[0].counters, a.device.transport.gpu.memory.tables
before = tables.entries_written
a.device.alloc(1 << 30)
print(json.dumps([counters.firmware_loads, counters.resets, tables.entries_written - before]))
"""


def run(program: str, machine: str, options: str = "") -> bytes:
    environment = {**os.environ, "MOCKGPU": machine, "MOCKGPU_OPTIONS": options}
    return subprocess.run([sys.executable, "-c", program], check=True, env=environment, stdout=subprocess.PIPE).stdout


def seconds(machine: str) -> float:
    start = time.perf_counter()
    run(FIRST_RESULT, machine)
    return time.perf_counter() - start


def cold_boot(chip: str, most: float) -> Result:
    rounds = [(seconds(f"{chip}:pci"), seconds(chip)) for _ in range(1 + ROUNDS)][1:]
    bare, held = map(statistics.median, zip(*rounds, strict=True))
    title = f"{chip}: seconds more to a first result than through the kernel driver"
    return Result(title, f"{bare:.2f} and {held:.2f} s", bare - held, most=most)


results = [cold_boot(chip, most=3) for chip in BARE_NVIDIA]
for chip in ("gfx1100", "gfx1201"):
    with tempfile.TemporaryDirectory() as state:
        cold_loads, _, entries = json.loads(run(COUNT, f"{chip}:pci", f"state={state}"))
        loads, resets, _ = json.loads(run(COUNT, f"{chip}:pci", f"state={state}"))
    results += [
        cold_boot(chip, most=2),
        Result(
            f"{chip}: firmware loads and resets in a warm start",
            f"{cold_loads} loads when cold",
            loads + resets,
            most=0,
        ),
        Result(f"{chip}: page-table entries for 1 GiB", "as the walker counts them", entries, most=600),
    ]
report(*results)
