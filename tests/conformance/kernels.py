"""Kernels that every device can run, and small helpers."""

import functools

import numpy as np

from baregpu.compiler.index import Var
from baregpu.compiler.pipeline import compile_tile
from baregpu.compiler.tile.expr import constant, index_value, load
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.dtypes import uint32

WORDS = 64
"""What `add` works on."""
FOREVER = 1 << 61
GRID = (5, 3, 2)
QUEUES = ("compute", "copy")


def block_of(device):
    return (1, 1, 1) if device.name == "cpu" else (4, 2, 2)


def add(device):
    """out = source + amount"""
    threads = block_of(device)[0]
    kernel = TileKernel("add", (WORDS // threads, 1, 1), (threads, 1, 1))
    out, source = kernel.pointer(uint32, WORDS, writable=True), kernel.pointer(uint32, WORDS)
    amount = kernel.scalar(Var("amount", 2**31 - 1))
    index = kernel.group() * threads + kernel.thread()
    kernel.store(out, index, load(source, index) + index_value(amount, uint32))
    return kernel


def coordinates(device):
    """out[z, y, x] = base + 10000 z + 100 y + x"""
    block = block_of(device)
    kernel = TileKernel("coordinates", GRID, block)
    width, height, depth = (groups * threads for groups, threads in zip(GRID, block, strict=True))
    out, base = kernel.pointer(uint32, width * height * depth, writable=True), kernel.scalar(Var("base", 2**30))
    x, y, z = (kernel.group(axis) * block[axis] + kernel.thread(axis) for axis in range(3))
    kernel.store(out, (z * height + y) * width + x, index_value(base + z * 10000 + y * 100 + x, uint32))
    return kernel


def spin(device, barrier=False):
    """A chain of steps that no compiler can shorten. With a barrier, a GPU's workgroup has several waves."""
    threads = 128 if barrier and device.name != "cpu" else 1
    kernel = TileKernel("spin", (1, 1, 1), (threads, 1, 1))
    out, steps = kernel.pointer(uint32, threads, writable=True), kernel.scalar(Var("steps", FOREVER))
    state = kernel.registers(uint32)
    kernel.store(state, 0, constant(1, uint32))
    with kernel.loop(steps):
        kernel.store(state, 0, load(state, 0) * 1664525 + (load(state, 0) >> 7) + 1)
        if barrier:
            kernel.barrier()
    kernel.store(out, kernel.thread(), load(state, 0))
    return kernel


def spin_with_barrier(device):
    return spin(device, barrier=True)


def spin_result(steps):
    state = 1
    for _ in range(steps):
        state = (state * 1664525 + (state >> 7) + 1) % 2**32
    return state


@functools.cache
def image_of(build, device):
    return compile_tile(build(device), device.chip)


@functools.cache
def loaded(build, device):
    image = image_of(build, device)
    return device.load(image.code, image.name)


def launch(commands, build, *args):
    image = image_of(build, commands.device)
    args = [np.int64(arg) if isinstance(arg, int) else arg for arg in args]
    return commands.dispatch(loaded(build, commands.device), args, image.grid, image.block)


def holding(device, values, host=False):
    data = np.asarray(values, np.uint32)
    buffer = device.alloc(data.nbytes, host=host)
    buffer.write(data)
    return buffer


def filled(device, value=0):
    return holding(device, [value] * WORDS)


def words(buffer):
    return np.frombuffer(buffer.read(), np.uint32).tolist()


def assert_works(device):
    out = filled(device)
    device.submit(launch(device.commands(), add, out, filled(device, 70), 7)).wait(30)
    assert words(out) == [77] * WORDS
