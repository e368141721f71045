"""tinygrad's compiler for NVIDIA: NVRTC from its wheel, with cubins that the mock can run."""

import ctypes
import os
from importlib import metadata


def _library(name):
    return str(next(file for file in metadata.files("nvidia-cuda-nvrtc") if file.name.startswith(name)).locate())


def prepare():
    os.environ["NVRTC_PATH"] = _library("libnvrtc.so")  # tinygrad reads it on import
    ctypes.CDLL(_library("libnvrtc-builtins.so"))  # NVRTC opens this by name, and a wheel is on no search path

    from tinygrad import Device

    Device["NV"].compiler.compile_options.append("-lineinfo")  # keeps the PTX in the cubin
