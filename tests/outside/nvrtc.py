"""Compiles CUDA with NVRTC from its wheel, and runs the result through the public interface."""

import ctypes
import functools
from importlib import metadata

import numpy as np

LEVELS = {"G": ["-G"], "O0": ["-lineinfo", "-Ofc=max"], "O3": ["-lineinfo"]}


def _file(name):
    return next(file for file in metadata.files("nvidia-cuda-nvrtc") if file.name.startswith(name)).locate()


@functools.cache
def _library():
    ctypes.CDLL(str(_file("libnvrtc-builtins.so")))  # NVRTC opens this by name, and a wheel is on no search path.
    return ctypes.CDLL(str(_file("libnvrtc.so")))


@functools.cache
def cubin(source, chip, level, *options, name="kernel.cu"):
    library, program, headers = _library(), ctypes.c_void_p(), _file("nvrtc.h").parent
    words = [word.encode() for word in (f"-arch={chip}", f"-I{headers}", f"-I{headers}/cccl", *LEVELS[level], *options)]

    def result(kind):
        size = ctypes.c_size_t()
        library[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        library[f"nvrtcGet{kind}"](program, data)
        return data.raw

    assert not library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None)
    try:
        failed = library.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
        assert not failed, result("ProgramLog").decode()
        return result("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def run(device, image, name, out, *arguments, grid=1, block=64, shared_bytes=0):
    """`out` is the first argument as the kernel finds it. Gives it as the kernel leaves it."""

    def upload(value):
        if not isinstance(value, np.ndarray):
            return value
        buffer = device.alloc(value.nbytes)
        buffer.write(np.ascontiguousarray(value).view(np.uint8))
        return buffer

    args, commands = [upload(value) for value in (out, *arguments)], device.commands()
    commands.dispatch(device.load(image, name), args, (grid, 1, 1), (block, 1, 1), shared_bytes=shared_bytes)
    device.submit(commands).wait(60)
    return np.frombuffer(args[0].read(), out.dtype).reshape(out.shape)
