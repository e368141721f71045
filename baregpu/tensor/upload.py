"""Filling a tensor a part at a time, so that the host never holds all of it."""

import math
from pathlib import Path

import numpy as np

from baregpu.compiler.graph.node import buffer
from baregpu.compiler.index import Shape
from baregpu.core.dtypes import DType
from baregpu.core.units import MIB, align_up
from baregpu.hcq.allocator import ALIGNMENT
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY
from baregpu.tensor.cell import Cell
from baregpu.tensor.program import Storage
from baregpu.tensor.shapes import within_limits
from baregpu.tensor.tensor import Array, Tensor

POOL_BYTES = 4 * MIB
LARGEST_POOLED = MIB

Card = str | Device
"""One device, and no group."""


class Pool:
    """Packs small tensors that live and die together. The allocator would round each one up to a size class."""

    def __init__(self) -> None:
        self._spare: list[Buffer] = []

    def take(self, device: Device, nbytes: int) -> Buffer:
        if nbytes > LARGEST_POOLED:
            return device.alloc(nbytes, name="weights")
        for number, spare in enumerate(self._spare):
            if spare.device is device and spare.nbytes >= nbytes:
                self._spare[number] = spare[align_up(nbytes, ALIGNMENT) :]
                return spare[:nbytes]
        self._spare.append(device.alloc(POOL_BYTES, name="weights"))
        return self.take(device, nbytes)


class Upload:
    def __init__(self, shape: tuple[int, ...], dtype: DType, device: Card, pool: Pool) -> None:
        self._shape, self._dtype = within_limits(shape), dtype
        self._memory = pool.take(REGISTRY.device(device), math.prod(shape) * dtype.itemsize)
        self._filled = 0

    def append(self, part: Array) -> None:
        """The next elements, in row-major order."""
        data = np.ascontiguousarray(part, self._dtype.numpy)
        self._memory[self._filled : self._filled + data.nbytes].write(data)
        self._filled += data.nbytes

    def append_file(self, path: Path, offset: int, nbytes: int) -> None:
        """The next elements, which the file holds as the device does."""
        self._memory[self._filled : self._filled + nbytes].write_file(path, offset)
        self._filled += nbytes

    def finish(self) -> Tensor:
        assert self._filled == self._memory.nbytes
        return tensor_in(self._memory, self._dtype, self._shape)


def tensor_in(memory: Buffer, dtype: DType, shape: Shape) -> Tensor:
    return Tensor(Cell(memory.device, buffer(Storage(memory), dtype, shape)))
