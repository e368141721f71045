"""The memory of a sharded tensor, and the layout of a value that is not computed yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, Node, node, untracked
from baregpu.compiler.graph.sharding.layout import Devices, Layout, Split, move, part_shapes
from baregpu.compiler.graph.sharding.partition import Partition
from baregpu.compiler.graph.sharding.values import Parts
from baregpu.compiler.index import upper
from baregpu.hcq.buffer import Buffer, as_bytes
from baregpu.hcq.device import Device
from baregpu.hcq.joint import JointSubmission
from baregpu.hcq.queue import Submission
from baregpu.tensor.placement import DeviceGroup, Place, place_of
from baregpu.tensor.program import Storage

Array = np.ndarray[Any, np.dtype[Any]]


class ShardedStorage:
    """Stands in for a Storage. Other tensors may share single parts."""

    __slots__ = ("layout", "parts")

    def __init__(self, parts: Sequence[Storage], layout: Layout) -> None:
        self.parts = parts
        self.layout = layout

    @property
    def buffer(self) -> tuple[Buffer, ...]:
        return tuple(part.buffer for part in self.parts)

    @property
    def writer(self) -> Submission | JointSubmission | None:
        writers = [writer for writer in dict.fromkeys(part.writer for part in self.parts) if writer is not None]
        if len(writers) < 2:
            return writers[0] if writers else None
        return JointSubmission([each for w in writers for each in (w.parts if isinstance(w, JointSubmission) else [w])])

    @writer.setter
    def writer(self, writer: Submission | JointSubmission | None) -> None:
        for part in self.parts:
            part.writer = writer


def storage_of(parts: Sequence[Storage], layout: Layout) -> Storage | ShardedStorage:
    return parts[0] if len(parts) == 1 else ShardedStorage(parts, layout)


def parts_in(storage: Storage | ShardedStorage) -> Sequence[Storage]:
    return storage.parts if isinstance(storage, ShardedStorage) else (storage,)


def home(leaf: Node) -> Place:
    return place_of(tuple(part.buffer.device for part in parts_in(leaf.arg)))


def layout_in(storage: Storage | ShardedStorage) -> Layout:
    return storage.layout if isinstance(storage, ShardedStorage) else None


def copied(storage: Storage) -> Storage:
    storage.check_writer()
    device = storage.buffer.device
    copy = device.alloc(storage.buffer.nbytes, name="tensor")
    return Storage(copy, device.submit(device.commands().copy(copy, storage.buffer)))


def uploaded(array: Array, place: Place, layout: Layout) -> Storage | ShardedStorage:
    """Each device gets only its part."""
    if isinstance(place, DeviceGroup):
        pieces = [array] * len(place) if layout is None else _pieces(array, layout)
        return ShardedStorage(list(map(_uploaded, pieces, place)), layout)
    return _uploaded(array, place)


def _uploaded(array: Array, device: Device) -> Storage:
    memory = device.alloc(array.nbytes, name="tensor")
    memory.write(array)
    return Storage(memory)


def downloaded(leaf: Node) -> Array:
    storage = leaf.arg
    if (writer := storage.writer) is not None:
        writer.wait()
    result = np.empty(tuple(map(upper, leaf.shape)), leaf.dtype.numpy)
    if not isinstance(storage, ShardedStorage):
        storage.buffer.device.download(storage.buffer, as_bytes(result))
        return result
    pieces = [result] if storage.layout is None else _pieces(result, storage.layout)
    for part, piece in zip(storage.parts, pieces, strict=False):
        landing = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
        part.buffer.device.download(part.buffer, as_bytes(landing))
        if landing is not piece:
            piece[...] = landing
    return result


def _pieces(array: Array, layout: Split) -> list[Array]:
    return [array[*[slice(None)] * layout.axis, start : start + size] for start, size in layout.ranges]


def stated_layout(x: Node) -> tuple[Layout] | None:
    """The layout, if it takes no look at the whole graph."""
    while x.op is Kind.UPDATE:
        x = x.sources[0]
    if x.op is Kind.BUFFER:
        return (layout_in(x.arg),)
    if x.op is Kind.MOVE:
        return (x.arg[2],)
    return (None,) if build.is_constant(x) else None


def layout_of(place: Place, x: Node) -> Layout:
    """The one that `x` will have once it is computed."""
    if not isinstance(place, DeviceGroup):
        return None
    if stated := stated_layout(x := untracked(x)):
        return stated[0]

    def leaf(devices: Devices, each: Node) -> Parts | None:
        if each.op not in (Kind.BUFFER, Kind.MOVE) or not (stated := stated_layout(each)):
            return None
        shapes = part_shapes(each.shape, stated[0], len(devices))
        return stated[0], [node(Kind.PARAMETER, each.dtype, shape) for shape in shapes]

    return Partition(Device.reaches).run([(place.devices, x)], leaf)[0].layout


def laid_out(place: Place, x: Node, layout: Layout) -> Node:
    """`x`, which is at `place` already, with this layout."""
    if not isinstance(place, DeviceGroup) or stated_layout(untracked(x)) == (layout,):
        return x
    return move(x, place.devices, place.devices, layout)


def laid_out_like(place: Place, x: Node, model: Node) -> Node:
    return laid_out(place, x, layout_of(place, model)) if isinstance(place, DeviceGroup) else x
