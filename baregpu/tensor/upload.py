"""Filling a tensor a part at a time, so that the host never holds all of it."""

import math

import numpy as np

from baregpu.compiler.graph.node import buffer
from baregpu.core.dtypes import DType
from baregpu.hcq.registry import REGISTRY
from baregpu.tensor.cell import Cell
from baregpu.tensor.creation import DeviceLike
from baregpu.tensor.program import Storage
from baregpu.tensor.shapes import within_limits
from baregpu.tensor.tensor import Array, Tensor


class Upload:
    def __init__(self, shape: tuple[int, ...], dtype: DType, device: DeviceLike) -> None:
        self._shape, self._dtype, self._device = within_limits(shape), dtype, REGISTRY.device(device)
        self._memory = self._device.alloc(math.prod(shape) * dtype.itemsize, name="tensor")
        self._filled = 0

    def append(self, part: Array) -> None:
        """The next elements, in row-major order."""
        data = np.ascontiguousarray(part, self._dtype.numpy)
        self._memory[self._filled : self._filled + data.nbytes].write(data)
        self._filled += data.nbytes

    def finish(self) -> Tensor:
        assert self._filled == self._memory.nbytes
        return Tensor(Cell(self._device, buffer(Storage(self._memory), self._dtype, self._shape)))
