"""Reading and assigning `x[key]`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import lower
from baregpu.tensor import arithmetic, indexing, shapes, tensor
from baregpu.tensor.cell import Cell

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


def _getitem(self: Tensor, key: Any) -> Tensor:
    """Integers, slices, None and ... give a view, as in NumPy. One array of integers may be among them."""
    chosen = indexing.select(tensor.shape_of(self), key)
    result = tensor.view(self, chosen.shape, chosen.read, chosen.write)
    if chosen.array is None:
        return result
    rank, axis = result.ndim, chosen.array_axis
    result = taken(result, chosen.array, axis)
    if chosen.array_leads:
        own = range(axis, axis + 1 + result.ndim - rank)
        result = tensor.permuted(result, [*own, *(other for other in range(result.ndim) if other not in own)])
    return result


def _setitem(self: Tensor, key: Any, value: Any) -> None:
    chosen = indexing.select(tensor.shape_of(self), key)
    if chosen.array is not None:
        raise IndexError("assignment takes integers, slices, None and ..., but no array of indices")
    value = tensor.host_array(value, self.dtype) if isinstance(value, list | tuple) else value
    new = arithmetic.as_node(tensor.operands(self, value)[1][1], self.dtype)
    extra = max(len(new.shape) - len(chosen.shape), 0)
    if shapes.broadcast_shapes(new.shape, chosen.shape) != (1,) * extra + chosen.shape:
        raise ValueError(f"cannot assign shape {new.shape} to shape {chosen.shape}")
    source = Cell(self.device, build.broadcast(build.reshape(new, new.shape[extra:]), chosen.shape))
    del new  # or it would count as a reader of the old contents
    tensor.view(self, chosen.shape, chosen.read, chosen.write)._cell.assign(source)


def taken(x: Tensor, indices: Any, axis: int) -> Tensor:
    """Indices on the host are checked. Those on the device cannot be, and are clamped to the axis."""
    source = tensor.node_of(x)
    length = source.shape[axis]
    if not isinstance(indices, tensor.Tensor):
        indices = np.asarray(indices)
        indices = indices if indices.size else indices.astype(np.int64)
    if not (indices.dtype.is_integer if isinstance(indices, tensor.Tensor) else indices.dtype.kind in "iu"):
        raise IndexError(f"an array of indices must hold integers, not {indices.dtype}")
    if not isinstance(indices, tensor.Tensor) and indices.size:
        for extreme in (int(indices.min()), int(indices.max())):
            if not -lower(length) <= extreme < lower(length):
                raise IndexError(f"index {extreme} is out of range for an axis of size {length}")
    positions = tensor.operands(x, indices)[1][1]
    assert isinstance(positions, Node)
    if length == 0 and 0 not in positions.shape:
        raise IndexError("cannot take elements from an empty axis")
    shape = shapes.within_limits((*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :]))
    flat = build.reshape(positions, shapes.reshaped(positions.shape, -1))
    return tensor.derived(x, build.reshape(build.take(source, flat, axis), shape))


class Subscripts:
    """A base of Tensor."""

    __slots__ = ()

    __getitem__ = _getitem
    __setitem__ = _setitem
