"""Padding and sliding windows, which cost only index arithmetic, and the sum that undoes a window."""

import math
from collections.abc import Sequence

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, Node, Window
from baregpu.compiler.index import Dim, Shape


def flip(x: Node, axes: Sequence[int]) -> Node:
    region = tuple(
        (size - 1, -1) if axis in axes and size not in (0, 1) else (0, 1) for axis, size in enumerate(x.shape)
    )
    return build.slice_of(x, region, x.shape)


def place(x: Node, region: build.Region, shape: Shape, fill: bool | int | float = 0) -> Node:
    """The tensor of `shape` whose slice `region` is `x`, and which holds `fill` elsewhere."""
    if 0 in x.shape:
        return build.unaffected(build.constant(fill, x.dtype, shape), x)
    x = flip(x, [axis for axis, (_, step) in enumerate(region) if step < 0])
    region = tuple(
        (start + (size - 1) * step, -step) if step < 0 else (start, step)
        for (start, step), size in zip(region, x.shape, strict=True)
    )
    if build.is_whole(x, region, shape):
        return x
    return build.derive(Kind.PAD, x.dtype, shape, (x, build.constant(fill, x.dtype)), region)


def pad(x: Node, widths: Sequence[tuple[Dim, Dim]], fill: bool | int | float = 0) -> Node:
    """So many elements before and after each axis."""
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    return place(x, tuple((before, 1) for before, _ in widths), shape, fill)


def pad_axis(x: Node, axis: int, before: Dim, after: Dim, fill: bool | int | float = 0) -> Node:
    return pad(x, [(before, after) if each == axis else (0, 0) for each in range(len(x.shape))], fill)


def slide(x: Node, windows: Sequence[Window]) -> Node:
    """Each window's axis counts its positions, and a new axis at the end runs through it."""
    shape = list(x.shape)
    for window in windows:
        shape[window.axis] = window.positions(shape[window.axis])
    shape += [window.size for window in windows]
    if all(window.size == 1 for window in windows):
        strides = {window.axis: window.stride for window in windows}
        region = tuple((0, strides.get(axis, 1)) for axis in range(len(x.shape)))
        return build.reshape(build.slice_of(x, region, tuple(shape[: len(region)])), tuple(shape))
    return build.derive(Kind.WINDOW, x.dtype, tuple(shape), (x,), tuple(windows))


def fold(x: Node, windows: Sequence[Window], shape: Shape) -> Node:
    """The transpose of `slide`: each element of `shape` sums the places where the windows show it."""
    if 0 in x.shape:
        return build.unaffected(build.constant(0, x.dtype, shape), x)
    return build.cast(
        build.derive(Kind.FOLD, build.widened(x).dtype, shape, (build.widened(x),), tuple(windows)), x.dtype
    )


def overlaps(window: Window) -> int:
    """At most so many of a window's positions show the same element."""
    period = window.stride // math.gcd(window.stride, window.dilation)
    return -(-window.size // period)
