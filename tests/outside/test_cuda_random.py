"""Random programs give the same bits on the mock as on the host. `python -m THIS FIRST END` tries other seeds."""

import subprocess
import sys

import numpy as np
import pytest

import baregpu as bg
from baregpu.native import nvjitlink
from tests.outside import nvrtc
from tests.outside import random_programs as programs

BUILDS = [*(("nvrtc", level) for level in nvrtc.LEVELS), ("clang", "O0"), ("clang", "O3")]
CLANG = (
    "clang-19 -xcuda - -w -S -o - --cuda-device-only --cuda-gpu-arch=sm_86 --cuda-feature=+ptx78 -nogpuinc -nogpulib"
)


def compiled(seed, chip, compiler, level):
    if compiler == "nvrtc":
        return nvrtc.cubin(programs.source([seed], "cuda", recursion=True), chip, level, "--fmad=false")
    source = programs.source([seed], "clang-cuda", recursion=True)
    command = [*CLANG.split(), f"-{level}", *programs.FLAGS["clang-cuda"]]
    return nvjitlink.link(
        subprocess.run(command, input=source, text=True, check=True, stdout=subprocess.PIPE).stdout, chip
    )


def agrees(seed, device, compiler, level):
    wanted = programs.expected([seed], recursion=True)[seed]
    image = compiled(seed, device.chip.name, compiler, level)
    arguments = np.zeros_like(wanted), programs.inputs(seed)
    found = nvrtc.run(device, image, f"random{seed}", *arguments, grid=programs.GROUPS, block=programs.BLOCK)
    return np.array_equal(found, wanted)


@pytest.mark.parametrize("seed", range(2 * len(BUILDS)))
def test_the_mock_agrees_with_the_host(seed):
    assert agrees(seed, bg.device(f"nv:{seed % 4}"), *BUILDS[seed % len(BUILDS)])


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        build = BUILDS[seed % len(BUILDS)]
        print(seed, *build, "agrees" if agrees(seed, bg.device(f"nv:{seed % 4}"), *build) else "DIFFERS", flush=True)
