"""Moving tensors between devices, splitting them, and taking them apart."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, buffer, untracked
from baregpu.compiler.graph.sharding.layout import Layout as Layout
from baregpu.compiler.graph.sharding.layout import Split, join, move, parts_of
from baregpu.compiler.graph.sharding.layout import balanced as balanced
from baregpu.compiler.index import Shape
from baregpu.tensor import shapes, tensor
from baregpu.tensor.cell import Cell, evaluate_cells
from baregpu.tensor.context import context
from baregpu.tensor.parts import ShardedStorage, laid_out, layout_of, parts_in
from baregpu.tensor.placement import DeviceGroup, Devices, Place, Sharding, members, place_of, resolve

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


def chosen_layout(shape: Shape, place: Place, axis: int | None, sizes: Sequence[int] | None) -> Layout:
    """Checks what a user asked for."""
    if axis is None:
        if sizes is not None:
            raise ValueError("sizes need an axis to split; axis=None replicates")
        return None
    axis, count = shapes.as_axis(axis, len(shape)), len(members(place))
    length = shape[axis]
    if not isinstance(length, int):
        raise ValueError(f"cannot split axis {axis} of shape {shape}, whose length depends on a symbol")
    found = balanced(length, count) if sizes is None else tuple(map(operator.index, sizes))
    if len(found) != count or min(found) < 0 or sum(found) != length:
        raise ValueError(f"sizes must be {count} lengths, one for each device, that add up to {length}, not {found}")
    return Split(axis, found) if count > 1 else None


def layout(x: Tensor) -> Layout:
    return layout_of(x.device, x._cell.value) if isinstance(x.device, DeviceGroup) else None


def placed(x: Tensor, place: Place, wanted: Layout) -> Tensor:
    """Eagerly it is queued at once, or each use would transfer it again."""
    cell = x._cell
    if place is x.device and not isinstance(place, DeviceGroup):
        return x
    if place is x.device:
        # A lazy value waits, so that each device need compute only its own part.
        source, at_once = cell.node, cell.value.op is Kind.BUFFER
        if (moved := laid_out(place, source, wanted)) is source:
            return x
    elif build.is_constant(cell.node):
        at_once, moved = False, laid_out(place, cell.node, wanted)
    else:
        at_once = not build.is_constant(cell.value)
        if at_once and context.trace is None:
            cell.leaf()
        moved = move(cell.node, members(x.device), members(place), wanted)
    result = Cell(place, moved)
    if at_once and context.trace is None:
        result.leaf()
    return tensor.Tensor(result)


def placed_like(x: Tensor, model: Tensor) -> Tensor:
    return placed(x, model.device, layout(model))


def _to_device(self: Tensor, device: Devices, /, *, stream: None = None) -> Tensor:
    """One device gathers a sharded tensor, and several get a replica each. One that is there already stays as it is."""
    if stream is not None:
        raise ValueError("to_device does not support stream; leave it None")
    place = resolve(device)
    return self if place is self.device else placed(self, place, None)


def _shard(self: Tensor, devices: Devices, axis: int | None = 0, *, sizes: Sequence[int] | None = None) -> Tensor:
    """The same value, split along `axis` among the devices, as evenly as can be or by `sizes`. None replicates it."""
    place = listed(devices)
    return placed(self, place, chosen_layout(tensor.shape_of(self), place, axis, sizes))


def listed(devices: Devices) -> Place:
    if devices is None:
        raise TypeError("name the devices, such as ['amd:0', 'amd:1']")
    return resolve(devices)


def _sharding(self: Tensor) -> Sharding:
    return Sharding(members(self.device), *(layout(self) or (None, None)))


def _shards(self: Tensor) -> list[Tensor]:
    """What each device holds, with no copy. They are values, not views: assigning to one leaves this tensor alone."""
    if not isinstance(self.device, DeviceGroup):
        return [self.__copy__()]
    devices = self.device.devices
    leaf = self._cell.leaf() if context.trace is None else None
    cells = list(map(Cell, devices, parts_of(self._cell.node, devices, layout(self))))
    for cell, part in zip(cells, parts_in(leaf.arg) if leaf else (), strict=False):
        cell.settle(buffer(part, cell.value.dtype, cell.value.shape))
    return list(map(tensor.Tensor, cells))


class Placement:
    """A base of Tensor."""

    __slots__ = ()

    to_device, shard, shards = _to_device, _shard, _shards

    @property
    def sharding(self) -> Sharding:
        return _sharding(self)  # type: ignore[arg-type]


def gathered_place(parts: Sequence[Tensor], axis: int | None) -> Place:
    """The group of tensors that are one to a device and alike, but for their lengths along `axis`."""
    if not isinstance(parts, list | tuple):
        raise TypeError(f"expected a list with one tensor for each device, not a {type(parts).__name__}")
    if not parts:
        raise ValueError("expected one tensor for each device, but the list is empty")
    first, kinds = parts[0], []
    for part in parts:
        shape = tensor.shape_of(part)
        if isinstance(part.device, DeviceGroup):
            raise ValueError(f"expected tensors on one device each, not one on {part.device}; take its shards()")
        if part.dtype is not first.dtype:
            raise TypeError(f"the tensor on {first.device} is {first.dtype}, but that on {part.device} is {part.dtype}")
        kinds.append(shape if axis is None else build.resized(shape, shapes.as_axis(axis, len(shape)), 0))
        if kinds[-1] != kinds[0]:
            raise ValueError(f"shape {first.shape} on {first.device} does not fit shape {part.shape} on {part.device}")
    return place_of(tuple(members(part.device)[0] for part in parts))


def from_shards(parts: Sequence[Tensor], /, axis: int | None = 0) -> Tensor:
    """The sharded tensor whose parts along `axis` these are, one on each device, with no copy.

    With `axis=None` they are its replicas. That they are equal is not checked, and the gradient goes to the first.
    """
    place = gathered_place(parts, axis)
    if not isinstance(place, DeviceGroup):
        return parts[0].__copy__()
    wanted = None
    if axis is not None:
        axis = shapes.as_axis(axis, parts[0].ndim)
        sizes = tuple(size for part in parts if isinstance(size := tensor.shape_of(part)[axis], int))
        if len(sizes) < len(parts):
            raise ValueError(f"cannot join parts along axis {axis}, whose length depends on a symbol")
        wanted = Split(axis, sizes)
    cells = [part._cell for part in parts]
    if context.trace is None:
        evaluate_cells(cells)
    joined = join([cell.node for cell in cells], place.devices, wanted)
    result = Cell(place, joined)
    if context.trace is None:
        storage = ShardedStorage([cell.leaf().arg for cell in cells], wanted)
        result.settle(buffer(storage, joined.dtype, shapes.within_limits(untracked(joined).shape)))
    return tensor.Tensor(result)
