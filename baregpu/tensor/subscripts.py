"""Reading and assigning `x[key]`, as NumPy does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.compiler.graph import build, scans, scatter, windows
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, lower, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import int64
from baregpu.tensor import arithmetic, indexing, masks, shapes, tensor
from baregpu.tensor.cell import Cell
from baregpu.tensor.context import context

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


def array_operand(x: Tensor, array: Any) -> Node:
    """A tensor on the device of `x`, or data from the host, which goes there. An empty list holds integers."""
    if not isinstance(array, tensor.Tensor):
        array = np.asarray(array)
        array = array if array.size or array.dtype.kind != "f" else array.astype(np.int64)
    node = tensor.operands(x, array)[1][1]
    assert isinstance(node, Node)
    return node


def as_indices(x: Tensor, indices: Any, length: Dim) -> Node:
    """Indices on the host are checked. Those on the device cannot be, and are clamped to the axis."""
    if not isinstance(indices, tensor.Tensor) and (indices := np.asarray(indices)).size:
        if indices.dtype.kind not in "iu":
            raise IndexError(f"an array of indices must hold integers, not {indices.dtype}")
        for extreme in (int(indices.min()), int(indices.max())):
            if not -lower(length) <= extreme < lower(length):
                raise IndexError(f"index {extreme} is out of range for an axis of size {length}")
    node = array_operand(x, indices)
    if not node.dtype.is_integer:
        raise IndexError(f"an array of indices must hold integers, not {node.dtype}")
    if length == 0 and 0 not in node.shape:
        raise IndexError("cannot take elements from an empty axis")
    return node


def taken(x: Tensor, indices: Any, axis: int) -> Tensor:
    source = tensor.node_of(x)
    return tensor.derived(x, _take(source, as_indices(x, indices, source.shape[axis]), axis))


def _take(source: Node, positions: Node, axis: int) -> Node:
    shape = shapes.within_limits((*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :]))
    return build.reshape(build.take(source, build.reshape(positions, (shapes.merged(positions.shape),)), axis), shape)


class _Picked:
    """A selection with the axes that its arrays pick from merged into one, which lies where their result will."""

    def __init__(self, view: Tensor, chosen: indexing.Selection) -> None:
        self.view, self.picks = view, chosen.picks
        self.sizes = chosen.shape
        own = [axis for pick in chosen.picks for axis in pick.axes]
        others = [axis for axis in range(len(chosen.shape)) if axis not in own]
        self.axis = 0 if chosen.picks_lead else own[0]
        self.order = [*others[: self.axis], *own, *others[self.axis :]]
        self.lengths = [chosen.shape[axis] for axis in own]
        self.rest = tuple(chosen.shape[axis] for axis in others)
        # Symbolic axes cannot be merged, so several are first padded to their greatest sizes.
        self.padded = tuple(self.lengths if len(own) == 1 else map(upper, self.lengths))
        self.shape = self.around(self.padded if len(own) == 1 else (capacity(self.padded),))

    def around(self, middle: Shape) -> Shape:
        return (*self.rest[: self.axis], *middle, *self.rest[self.axis :])

    def along(self, vector: Node) -> Node:
        return build.reshape(vector, build.resized((1,) * len(self.shape), self.axis, shapes.merged(vector.shape)))

    def read(self) -> Node:
        apart = build.permute(tensor.node_of(self.view), self.order)
        return build.reshape(_grown(apart, self.around(self.padded)), self.shape)

    def restored(self, merged: Node) -> Node:
        apart = build.reshape(merged, self.around(self.padded))
        apart = build.slice_of(apart, ((0, 1),) * len(self.order), self.around(tuple(self.lengths)))
        return build.permute(apart, [self.order.index(axis) for axis in range(len(self.order))])

    def positions(self) -> Node:
        """On the merged axis."""
        arrays = [node for pick in self.picks for node in self._indices(pick)]
        if len(arrays) == 1:
            return arrays[0]
        try:
            shape = shapes.broadcast_shapes(*(array.shape for array in arrays))
        except ValueError as error:
            raise IndexError(f"the arrays of a key must broadcast, but {error}") from None
        flat = build.constant(0, int64, shape)
        for array, length in zip(arrays, self.lengths, strict=True):
            position = build.cast(scatter.clamped(array, length), int64)
            flat = build.combine(Op.ADD, build.combine(Op.MULTIPLY, flat, upper(length)), position)
        return flat

    def _indices(self, pick: indexing.Pick) -> list[Node]:
        if not pick.is_mask:
            return [as_indices(self.view, pick.array, self.sizes[pick.axis])]
        if not isinstance(pick.array, tensor.Tensor):
            return [array_operand(self.view, each) for each in np.nonzero(np.atleast_1d(pick.array))]
        mask = array_operand(self.view, pick.array)
        return masks.true_positions(self.view, build.reshape(mask, mask.shape or (1,)))

    def assigned(self, value: Node) -> Node:
        """The selection's new contents."""
        first, *others = self.picks
        is_device_mask = first.is_mask and isinstance(first.array, tensor.Tensor)
        if not others and is_device_mask and 0 not in tensor.shape_of(first.array):
            mask = array_operand(self.view, first.array)
            return self.restored(self._masked(self.along(_grown(mask, self.padded) if mask.shape else mask), value))
        positions = self.positions()
        value = _fitted(value, self.around(positions.shape))
        value = build.reshape(value, self.around((shapes.merged(positions.shape),)))
        return self.restored(scatter.scatter(self.read(), self.along(positions), value, self.axis, add=False))

    def _masked(self, mask: Node, value: Node) -> Node:
        """The value's own shape says how many elements it expects, so a recording needs no count."""
        count = ((1,) * len(self.shape) + value.shape)[self.axis - len(self.shape)]
        counts = build.cast(mask, int64)
        if count != 1 and context.trace is None:
            count = int(tensor.derived(self.view, build.reduce(Op.ADD, counts, range(len(mask.shape)))))
        value = _fitted(value, self.around((count,)))
        if count == 0:
            return self.read()
        if count != 1:
            value = build.gather(value, scans.exclusive_scan(Op.ADD, counts, self.axis), self.axis)
        return build.choose(mask, build.broadcast(value, self.shape), self.read())


def _grown(x: Node, shape: Shape) -> Node:
    return windows.place(x, ((0, 1),) * len(shape), shape)


def _fitted(value: Node, shape: Shape) -> Node:
    extra = max(len(value.shape) - len(shape), 0)
    if any(size not in (1, own) for size, own in zip(value.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)):
        raise ValueError(f"cannot assign shape {value.shape} to shape {shape}")
    return build.broadcast(build.reshape(value, value.shape[extra:]), shape)


def _getitem(self: Tensor, key: Any) -> Tensor:
    """Integers, slices, None and ... give a view. Arrays of integers and masks give a new tensor."""
    chosen = indexing.select(tensor.shape_of(self), key)
    view = tensor.view(self, chosen.shape, chosen.read, chosen.write)
    if not chosen.picks:
        return view
    picked = _Picked(view, chosen)
    positions = picked.positions()
    return tensor.derived(self, _take(picked.read(), positions, picked.axis))


def _setitem(self: Tensor, key: Any, value: Any) -> None:
    chosen = indexing.select(tensor.shape_of(self), key)
    view = tensor.view(self, chosen.shape, chosen.read, chosen.write)
    value = tensor.host_array(value, self.dtype) if isinstance(value, list | tuple) else value
    new = arithmetic.as_node(tensor.operands(self, value)[1][1], self.dtype)
    source = Cell(self.device, _Picked(view, chosen).assigned(new) if chosen.picks else _fitted(new, chosen.shape))
    del new  # or it would count as a reader of the old contents
    view._cell.assign(source)


class Subscripts:
    """A base of Tensor."""

    __slots__ = ()

    __getitem__ = _getitem
    __setitem__ = _setitem
