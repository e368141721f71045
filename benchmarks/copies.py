"""Copies between the host and the mock beside NumPy's, and the memory that a large one takes."""

import resource
import sys

import numpy as np

import baregpu as bg
from baregpu.cli import sweeps
from baregpu.cli.timing import median_seconds
from baregpu.core.units import GIB, KIB, MIB
from benchmarks.report import MOCKS, Result, report

SIZE = 256 * MIB
LARGE = 4 * GIB
TARGETS = {"to_device": 0.4, "from_device": 0.4, "to_device_pinned": 0.8, "from_device_pinned": 0.8}


def rates(name: str) -> list[Result]:
    source = sweeps.pattern(SIZE)
    target, device = np.empty_like(source), bg.device(name)
    peer = SIZE / sweeps.GIGA / median_seconds(lambda: np.copyto(target, source))
    ours, title = sweeps.copies(device, SIZE, share=1), f"on the mock {device.chip.name} / NumPy"
    device.drop_caches()
    return [
        Result(f"256 MiB {way} {title}", f"{ours[way]:.1f} and {peer:.1f} GB/s", ours[way] / peer, least=least)
        for way, least in TARGETS.items()
    ]


def memory() -> Result:
    """First in the process, since it goes by the peak."""
    device, array = bg.device(MOCKS[0]), sweeps.pattern(LARGE)
    buffer, ends = device.alloc(LARGE), array[[0, -1]]
    device.submit(device.commands().fill(buffer, 1)).wait()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    buffer.write(array)
    array.fill(0)
    buffer.read_into(array)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * KIB / MIB
    if not np.array_equal(array[[0, -1]], ends):
        sys.exit("4 GiB did not come back")
    return Result("MiB that a 4 GiB copy takes beyond its source and destination", "up and down", growth, most=256)


report(memory(), *(result for name in MOCKS for result in rates(name)))
