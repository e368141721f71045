"""Collectives, as slices, RECEIVEs and sums. Whatever no output needs is dropped later, and costs nothing."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, Node, node
from baregpu.compiler.graph.sharding.layout import Layout, Partial, Split, balanced, between
from baregpu.compiler.index import Dim, Shape, capacity
from baregpu.compiler.ops import Op
from baregpu.core.units import KIB, ceil_div

SMALL_BYTES = 64 * KIB
"""Up to here a hop costs more than its bytes: PCIe moves them in a few microseconds."""
SLICE_ALIGNMENT = 256


class Spread(NamedTuple):
    """A value as its parts. Devices are numbers."""

    devices: tuple[int, ...]
    parts: Sequence[Node]
    layout: Layout = None

    @property
    def shape(self) -> Shape:
        shape = self.parts[0].shape
        return shape if self.layout is None else build.resized(shape, self.layout.axis, sum(self.layout.sizes))


def received(x: Node, source: int, target: int) -> Node:
    if 0 in x.shape:
        return build.constant(0, x.dtype, x.shape)
    return x if source == target or build.is_constant(x) else node(Kind.RECEIVE, x.dtype, x.shape, (x,), source)


def whole(x: Spread, device: int) -> Node:
    if x.layout is not None:
        return build.concat([received(*pair, device) for pair in zip(x.parts, x.devices, strict=True)], x.layout.axis)
    holder = _holder(x, device)
    return received(x.parts[holder], x.devices[holder], device)


def fetched(x: Spread, device: int, axis: int, start: int, size: int) -> Node:
    """One range of an axis, on `device`. Only that range travels."""
    if size == 0:
        return build.constant(0, x.parts[0].dtype, build.resized(x.shape, axis, 0))
    if x.layout is None or x.layout.axis != axis:
        return whole(x._replace(parts=[_narrowed(part, axis, start, size) for part in x.parts]), device)
    pieces = []
    for holder, part, (first, length) in zip(x.devices, x.parts, x.layout.ranges, strict=True):
        low, high = max(start, first), min(start + size, first + length)
        if low < high:
            pieces.append(received(_narrowed(part, axis, low - first, high - low), holder, device))
    return build.concat(pieces, axis)


def _narrowed(x: Node, axis: int, start: Dim, size: Dim) -> Node:
    """A constant needs no offset, so that all the devices share a kernel."""
    if x.op is Kind.BROADCAST and x.sources[0].shape[axis] == 1:
        return build.broadcast(x.sources[0], build.resized(x.shape, axis, size))
    return build.narrow(x, axis, start, size)


def _holder(x: Spread, device: int) -> int:
    """The replica that serves a device."""
    return x.devices.index(device) if device in x.devices else device % len(x.devices)


def redistributed(x: Spread, devices: tuple[int, ...], layout: Layout) -> Spread:
    """An all-gather, an all-to-all or a scatter, in one hop."""
    if layout is None:
        return Spread(devices, [whole(x, device) for device in devices])
    parts = [fetched(x, device, layout.axis, *span) for device, span in zip(devices, layout.ranges, strict=True)]
    return Spread(devices, parts, layout)


def broadcast(x: Spread, devices: tuple[int, ...], peers: bool) -> Spread:
    """Replicas for `devices`. A large value is scattered and then gathered, so that its holder sends it only once."""
    shape, others = x.shape, tuple(device for device in devices if device not in x.devices)
    if x.layout is None and peers and len(others) > len(x.devices) and (cut := _cut(x.parts[0], len(others))):
        flat = x._replace(parts=[build.reshape(part, cut[0]) for part in x.parts])
        scattered = redistributed(flat, others, cut[1])
        parts = [build.reshape(whole(scattered if device in others else flat, device), shape) for device in devices]
        return Spread(devices, parts)
    return redistributed(x, devices, None)


def reduce_scatter(terms: Spread, how: Partial, layout: Split) -> Spread:
    parts = []
    for device, (start, size) in zip(terms.devices, layout.ranges, strict=True):
        pieces = [_narrowed(term, layout.axis, start, size) for term in terms.parts]
        parts.append(_combined(terms._replace(parts=pieces), how, device))
    return Spread(terms.devices, parts, layout)


def all_reduce(terms: Spread, how: Partial, peers: bool) -> Spread:
    """Every device gets the same bits: each element is combined on one device, or on all in the same order."""
    devices = terms.devices
    # Between two devices, the one hop sends no more than the two would.
    if len(devices) > 2 and (cut := _cut(terms.parts[0], len(devices))):
        flat = terms._replace(parts=[build.reshape(term, cut[0]) for term in terms.parts])
        totals = reduce_scatter(flat, how, cut[1])
        return Spread(devices, [build.reshape(whole(totals, device), terms.shape) for device in devices])
    if len(devices) > 2 and not peers:  # each transfer is two copies, so their number counts for more than the hops
        return redistributed(Spread(devices[:1], [_combined(terms, how, devices[0])]), devices, None)
    return Spread(devices, [_combined(terms, how, device) for device in devices])


def _combined(terms: Spread, how: Partial, device: int) -> Node:
    """Narrow floats travel as they are, and are rounded once."""
    here = [build.widened(received(*pair, device)) for pair in zip(terms.parts, terms.devices, strict=True)]
    total = functools.reduce(functools.partial(build.elementwise, how.op), here)
    return build.cast(build.combine(Op.DIVIDE, total, len(here)) if how.mean else total, terms.parts[0].dtype)


def _cut(x: Node, count: int) -> tuple[Shape, Split] | None:
    """A shape for a large value, and even shares of it. They are contiguous unless a size is symbolic."""
    if x.nbytes <= SMALL_BYTES:
        return None
    fixed = {axis: size for axis, size in enumerate(x.shape) if isinstance(size, int)}
    if len(fixed) < len(x.shape):
        axis = max(fixed, key=fixed.__getitem__, default=None)
        return None if axis is None or fixed[axis] < count else (x.shape, Split(axis, balanced(fixed[axis], count)))
    length, unit = capacity(x.shape), SLICE_ALIGNMENT // x.dtype.itemsize
    starts = [start * unit for start, _ in Split(0, balanced(ceil_div(length, unit), count)).ranges]
    return (length,), Split(0, between([min(edge, length) for edge in (*starts, length)]))
