"""tinygrad's file access, on a mock of NVIDIA's kernel driver. Its NV driver above that is untouched."""

import ctypes
import os
from importlib import metadata


def _library(name):
    return str(next(file for file in metadata.files("nvidia-cuda-nvrtc") if file.name.startswith(name)).locate())


def connect(host):
    os.environ["NVRTC_PATH"] = _library("libnvrtc.so")  # tinygrad reads it on import
    ctypes.CDLL(_library("libnvrtc-builtins.so"))  # NVRTC opens this by name, and a wheel is on no search path

    from tinygrad import Device
    from tinygrad.runtime import ops_nv
    from tinygrad.runtime.support.hcq import FileIOInterface

    class MockFile(FileIOInterface):
        def __init__(self, path, _flags=0):
            self.file = host.open(path)
            self.fd = self.file.fd

        def __del__(self):
            if hasattr(self, "file"):
                self.file.close()

        def ioctl(self, request, argument):
            return self.file.ioctl(request, argument)

        def mmap(self, start, size, _protection, _flags, offset):
            return self.file.map(offset, size, start or None).address

    ops_nv.FileIOInterface = MockFile
    Device["NV"].compiler.compile_options.append("-lineinfo")  # keeps the PTX in the cubin, for the mock to run
