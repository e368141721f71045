"""Builds OpenCL C and HIP with clang 19 and no device library, and runs the result through a device's queues."""

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import baregpu as bg
from baregpu.machine import mocked
from tests.outside.random_programs import FLAGS

TARGETS = (("gfx1100", 32), ("gfx1100", 64), ("gfx1201", 32), ("gfx1201", 64), ("gfx942", 64))


class Build(NamedTuple):
    chip: str
    wave: int
    dialect: str = "hip"
    level: str = "-O2"

    def __str__(self):
        return f"{self.chip}-wave{self.wave}-{self.dialect}{self.level}"


BUILDS = [
    *(Build("gfx1100", 32, "hip", "-O0"), Build("gfx1100", 32, "opencl", "-O3"), Build("gfx1100", 64, "hip", "-O1")),
    *(Build("gfx1201", 32, "hip", "-O2"), Build("gfx1201", 64, "opencl", "-O0")),
    *(Build("gfx942", 64, "opencl", "-O0"), Build("gfx942", 64, "hip", "-O3")),
]
"""Each target, dialect and level at least once."""


@functools.cache
def compile_kernels(source, build, *flags):
    language = {
        "opencl": ["-xcl", "-cl-std=CL2.0", "--target=amdgcn-amd-amdhsa", f"-mcpu={build.chip}"],
        "hip": [
            "-xhip",
            f"--offload-arch={build.chip}",
            "--offload-device-only",
            "--no-gpu-bundle-output",
            "-nogpuinc",
        ],
    }[build.dialect]
    options = ["-nogpulib", "-w", build.level, *FLAGS[build.dialect], *["-mwavefrontsize64"] * (build.wave == 64)]
    with tempfile.TemporaryDirectory() as folder:
        text, image = Path(folder, "kernels.src"), Path(folder, "kernels.hsaco")
        text.write_text(source)
        subprocess.run(["clang-19", *language, *options, f"-DWAVE={build.wave}", *flags, text, "-o", image], check=True)
        return image.read_bytes()


@contextlib.contextmanager
def own_device(chip, options=""):
    """On a machine of its own, which a failed kernel cannot spoil for other tests."""
    with mocked(chip, options):
        yield bg.device("amd:0")


def launch(device, image, name, *arguments, grid=(1,), block=(64,), **options):
    """Arrays are copied to the device and back. NumPy scalars go by value."""
    passed = [device.alloc(x.nbytes) if isinstance(x, np.ndarray) else x for x in arguments]
    pairs = [(x, buffer) for x, buffer in zip(arguments, passed, strict=True) if isinstance(x, np.ndarray)]
    for array, buffer in pairs:
        buffer.write(array.tobytes())
    device.submit(device.commands().dispatch(device.load(image, name), passed, grid, block, **options)).wait(120)
    for array, buffer in pairs:
        array[...] = np.frombuffer(buffer.read(), array.dtype).reshape(array.shape)
