"""Padding and sliding windows. Names and arguments follow NumPy."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from baregpu.compiler.graph import build, windows
from baregpu.compiler.graph.node import Node, Window
from baregpu.compiler.index import Dim, lower, upper
from baregpu.core.units import ceil_div
from baregpu.tensor import arithmetic, shapes
from baregpu.tensor.manipulation import tiled
from baregpu.tensor.symbol import is_size, unwrap, wrap
from baregpu.tensor.tensor import Tensor, derived, node_of, shape_of, view

MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
Sizes = int | Sequence[int]


def pad(x: Tensor, /, pad_width: Any, mode: str = "constant", *, constant_values: bool | int | float = 0) -> Tensor:
    """`pad_width` is one width, one (before, after), or a (before, after) for each axis."""
    source = node_of(x)
    if mode not in MODES:
        raise ValueError(f"pad has no mode {mode!r}; choose from {', '.join(MODES)}")
    fill = constant_values.item() if isinstance(constant_values, np.generic) else constant_values
    if not isinstance(fill, int | float):
        raise TypeError(f"constant_values must be one number, not {type(fill).__name__}")
    widths = _widths(pad_width, source)
    shapes.within_limits(tuple(size + sum(pair) for size, pair in zip(source.shape, widths, strict=True)))
    if mode == "constant":
        arithmetic.as_node(fill, source.dtype)  # checks its range
        return derived(x, windows.pad(source, widths, fill))
    if fill != 0:
        raise ValueError(f"constant_values has no meaning in mode {mode!r}")
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            source = _extended(source, axis, before, after, mode)
    return derived(x, source)


def _widths(pad_width: Any, x: Node) -> list[tuple[Dim, Dim]]:
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (len(x.shape), 2))
    except ValueError:
        raise ValueError(f"pad_width {pad_width} does not fit shape {x.shape}") from None
    widths = [(unwrap(before), unwrap(after)) for before, after in pairs]
    if any(lower(width) < 0 for pair in widths for width in pair):
        raise ValueError(f"pad_width {pad_width} is negative; slice to crop")
    return widths


def _extended(x: Node, axis: int, before: Dim, after: Dim, mode: str) -> Node:
    if lower(x.shape[axis]) == 0:
        raise ValueError(f"mode {mode!r} cannot extend the empty axis {axis} of shape {x.shape}")
    if mode == "edge" or x.shape[axis] == 1:
        first, last = (build.narrow(x, axis, start, 1) for start in (0, x.shape[axis] - 1))
        return build.concat([tiled(first, axis, before), x, tiled(last, axis, after)], axis)
    length, period = operator.index(wrap(x.shape[axis])), x
    if mode != "wrap":
        skipped = int(mode == "reflect")
        period = build.concat([x, build.narrow(windows.flip(x, [axis]), axis, skipped, length - 2 * skipped)], axis)
    size = upper(period.shape[axis])

    def part(start: Dim, count: Dim) -> Node:
        return build.narrow(tiled(period, axis, ceil_div(upper(start + count), size)), axis, start, count)

    return build.concat([part(-before % size, before), x, part(length % size, after)], axis)


def sliding_window_view(
    x: Tensor, /, window_shape: Sizes, axis: Sizes | None = None, *, stride: Sizes = 1, dilation: Sizes = 1
) -> Tensor:
    """A read-only view. Each of the axes counts the window's positions, and new axes at the end run through it."""
    old = shape_of(x)
    chosen = _windows(len(old), window_shape, axis, stride, dilation)
    new = list(old)
    for window in chosen:
        if lower(old[window.axis]) < window.span:
            raise ValueError(f"a window that spans {window.span} does not fit axis {window.axis} of shape {old}")
        new[window.axis] = window.positions(old[window.axis])
    shape = shapes.within_limits((*new, *(window.size for window in chosen)))
    return view(x, shape, lambda base: windows.slide(base, chosen), None)


def _windows(rank: int, sizes: Any, axis: Sizes | None, strides: Any, dilations: Any) -> list[Window]:
    axes = shapes.as_axes(axis, rank)
    columns = []
    for name, given in {"window_shape": sizes, "stride": strides, "dilation": dilations}.items():
        columns.append([operator.index(each) for each in ([given] * len(axes) if is_size(given) else given)])
        if len(columns[-1]) != len(axes) or min(columns[-1], default=1) < 1:
            raise ValueError(f"{name} needs a positive number for each of the axes {tuple(axes)}, not {given}")
    return [Window(*each) for each in zip(axes, *columns, strict=True)]
