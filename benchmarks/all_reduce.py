"""The bytes that each card sends in a large all-reduce, as the mock counts them."""

import sys

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.core.units import MIB
from baregpu.mockgpu.host import MockHost
from benchmarks.report import Result, report

SIZE = 48 * MIB
MACHINES = {"gfx1100:pci*6": "amd", "gfx1100*4": "amd", "sm_90*2": "nv"}


def traffic(spec: str, family: str) -> list[Result]:
    count = int(spec.partition("*")[2])
    with machine.mocked(spec, ""):
        host = machine.host()
        assert isinstance(host, MockHost)
        parts = [bg.asarray(np.full(SIZE // 4, n, np.float32), device=f"{family}:{n}") for n in range(count)]
        reduce = bg.jit(bg.collectives.all_reduce)
        bg.eval(*reduce(parts))  # This one uploads the kernels.
        before = [host.fabric.traffic.of(n) for n in range(count)]
        bg.eval(*(sums := reduce(parts)))
        moved = np.array([host.fabric.traffic.of(n) for n in range(count)]) - before
        if any((each.numpy() != sum(range(count))).any() for each in sums):
            sys.exit(f"the sum on {spec} is wrong")
    to_peers, _, to_host, from_host = moved.T
    least, title = 2 * SIZE * (count - 1) / count, f"in an all-reduce of 48 MiB on {spec}"
    detail = f"{to_peers.max() / MIB:.1f} and {least / MIB:.1f} MiB"
    return [
        Result(f"most bytes that a card sends {title} / 2S(N-1)/N", detail, to_peers.max() / least, most=1.05),
        Result(f"bytes through the host {title}", "all cards", float((to_host + from_host).sum()), most=0),
    ]


report(*(result for spec, family in MACHINES.items() for result in traffic(spec, family)))
