"""Filling a tensor a part at a time, so that the host never holds all of it."""

import math

import numpy as np

from baregpu.compiler.graph.node import buffer
from baregpu.core.dtypes import DType
from baregpu.core.units import MIB, align_up
from baregpu.hcq.allocator import ALIGNMENT
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY
from baregpu.tensor.cell import Cell
from baregpu.tensor.creation import DeviceLike
from baregpu.tensor.program import Storage
from baregpu.tensor.shapes import within_limits
from baregpu.tensor.tensor import Array, Tensor

POOL_BYTES = 4 * MIB
LARGEST_POOLED = MIB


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
    def __init__(self, shape: tuple[int, ...], dtype: DType, device: DeviceLike, pool: Pool) -> None:
        self._shape, self._dtype, self._device = within_limits(shape), dtype, REGISTRY.device(device)
        self._memory = pool.take(self._device, math.prod(shape) * dtype.itemsize)
        self._filled = 0

    def append(self, part: Array) -> None:
        """The next elements, in row-major order."""
        data = np.ascontiguousarray(part, self._dtype.numpy)
        self._memory[self._filled : self._filled + data.nbytes].write(data)
        self._filled += data.nbytes

    def finish(self) -> Tensor:
        assert self._filled == self._memory.nbytes
        return Tensor(Cell(self._device, buffer(Storage(self._memory), self._dtype, self._shape)))
