"""NumPy arrays in pinned host memory, which copy engines reach without staging."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.core.dtypes import DType
from baregpu.native.loader import address_of

if TYPE_CHECKING:
    from baregpu.hcq.buffer import Buffer
    from baregpu.hcq.device import Device


class _Owner:
    """The base of every such array. Nobody else has the buffer, so nobody can free it under them."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        data = (buffer.cpu_address, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (buffer.nbytes,), "data": data}


def pinned_array(device: Device, shape: int | Sequence[int], dtype: Any) -> np.ndarray[Any, Any]:
    sizes = tuple(map(operator.index, shape)) if isinstance(shape, Sequence) else (operator.index(shape),)
    element = np.dtype(dtype.numpy if isinstance(dtype, DType) else dtype)
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    if element.hasobject or not element.itemsize:
        raise TypeError(f"pinned memory holds numbers, not {element}")
    buffer = device.alloc(math.prod(sizes) * element.itemsize, host=True, name="pinned array")
    return np.asarray(_Owner(buffer)).view(element).reshape(sizes)


def pinned_range(data: memoryview) -> Buffer | None:
    """The buffer that these contiguous bytes are, if they are part of a pinned array."""
    owner: object = data.obj
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, _Owner) or not data.nbytes:
        return None
    start = address_of(data) - (owner.buffer.cpu_address or 0)
    return owner.buffer[start : start + data.nbytes]
