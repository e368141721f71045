"""Max, average and adaptive pooling in one to three dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from baregpu.core.dtypes import int64
from baregpu.nn.arguments import Sizes, check_spatial, finished, for_each_rank, per_axis, widened
from baregpu.nn.windows import Windows
from baregpu.tensor import statistics
from baregpu.tensor.creation import arange, asarray
from baregpu.tensor.elementwise import where
from baregpu.tensor.gathering import take
from baregpu.tensor.manipulation import permute_dims, reshape, stored
from baregpu.tensor.tensor import Array, Tensor

OutputSize = int | Sequence[int | None]
"""None keeps an axis as it is."""


def _windows(
    count: int, input: Tensor, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Windows:
    check_spatial(input, count)
    sizes, widths = per_axis("kernel_size", kernel_size, count), per_axis("padding", padding, count, least=0)
    if any(width > size // 2 for width, size in zip(widths, sizes, strict=True)):
        raise ValueError(f"padding {widths} must be at most half of kernel_size {sizes}")
    strides = sizes if stride in (None, (), []) else per_axis("stride", stride or 0, count)
    return Windows.fitted(input.shape, sizes, strides, per_axis("dilation", dilation, count), widths, widths, ceil)


def _gathered(x: Tensor, windows: Windows, fill: float) -> Tensor:
    """[..., *counts, taps]."""
    count = len(windows.sizes)
    covered = windows.cover(x, x.ndim - count, fill)
    # Padding once costs less than a test of every tap.
    patches = windows.slide(stored(covered) if any(windows.before) else covered, x.ndim - count)
    return reshape(patches, (*patches.shape[:-count], math.prod(windows.sizes)))


def _greatest(x: Tensor, count: int, gather: Callable[[Tensor, float], Tensor], return_indices: bool) -> Any:
    """`gather` lays out each output's candidates on a last axis. Only the first of equals gets a gradient."""
    candidates = gather(x, x.dtype.limits[0])
    if not (x.requires_grad or return_indices):
        return statistics.max(candidates, axis=-1)
    first = statistics.argmax(candidates.detach(), axis=-1, keepdims=True)
    chosen = arange(candidates.shape[-1], device=x.device) == first
    values = statistics.sum(where(chosen, candidates, 0), axis=-1, dtype=x.dtype)
    if not return_indices:
        return values
    sizes = x.shape[-count:]
    places = reshape(arange(math.prod(sizes), device=x.device), sizes)
    inside = gather(places, math.prod(sizes))
    # Where all elements equal the padding, the first that is no padding counts.
    indices = statistics.min(where(chosen | (values == x.dtype.limits[0])[..., None], inside, int64.limits[1]), axis=-1)
    return values, indices


def max_pool(
    count: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """With `return_indices`, also each maximum's position among its channel's flattened elements."""
    windows = _windows(count, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _greatest(input, count, lambda x, fill: _gathered(x, windows, fill), return_indices)


def avg_pool(
    count: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = _windows(count, input, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0")
    total = statistics.sum(_gathered(widened(input), windows, 0.0), axis=-1)
    if divisor_override is not None:
        return finished(input, total / divisor_override)
    divisor: Tensor | int = 1
    for axis in range(-count, 0):
        starts = np.arange(windows.counts[axis]) * windows.strides[axis] - windows.before[axis]
        margin = windows.before[axis] if count_include_pad else 0
        taps = np.minimum(starts + windows.sizes[axis], input.shape[axis] + margin) - np.maximum(starts, -margin)
        divisor = divisor * _per_position(taps, total, trailing=-axis - 1)
    return finished(input, total / divisor)


def _per_position(counts: Array, like: Tensor, trailing: int) -> Tensor | int:
    if (counts == counts[0]).all():
        return int(counts[0])
    return asarray(counts.reshape(-1, *[1] * trailing), dtype=like.dtype, device=like.device)


def _output_sizes(count: int, input: Tensor, output_size: OutputSize) -> tuple[int, ...]:
    check_spatial(input, count)
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * count
    if len(wanted) != count:
        raise ValueError(f"output_size must be 1 or {count} integers, not {output_size!r}")
    sizes = [old if new is None else new for old, new in zip(input.shape[-count:], wanted, strict=True)]
    return per_axis("output_size", sizes, count)


def _bins(x: Tensor, axis: int, bins: int) -> tuple[Tensor, Array]:
    """`axis` as [bins, longest bin], and each bin's length. A shorter bin repeats its last element."""
    length = x.shape[axis]
    starts, ends = np.arange(bins) * length // bins, -(-np.arange(1, bins + 1) * length // bins)
    if length % bins == 0:
        return reshape(x, (*x.shape[:axis], bins, length // bins, *x.shape[axis + 1 :])), ends - starts
    positions = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
    return take(x, asarray(positions, device=x.device), axis=axis), ends - starts


def adaptive_avg_pool(count: int, input: Tensor, output_size: OutputSize) -> Tensor:
    sizes, x = _output_sizes(count, input, output_size), widened(input)
    first = x.ndim - count
    if all(size == 1 for size in sizes):
        return finished(input, statistics.mean(x, axis=tuple(range(first, x.ndim)), keepdims=True))
    for axis, size in enumerate(sizes, first):
        trailing = x.ndim - axis - 1
        x, lengths = _bins(x, axis, size)
        own = _per_position(lengths, x, trailing + 1)
        if isinstance(own, Tensor):
            x = where(reshape(arange(x.shape[axis + 1], device=x.device), (-1, *[1] * trailing)) < own, x, 0.0)
        x = statistics.sum(x, axis=axis + 1) / _per_position(lengths, x, trailing)
    return finished(input, x)


def adaptive_max_pool(count: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    sizes = _output_sizes(count, input, output_size)

    def gather(x: Tensor, _fill: float) -> Tensor:
        first = x.ndim - count
        for number, size in enumerate(sizes):
            x = _bins(x, first + 2 * number, size)[0]
        x = permute_dims(x, (*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)))
        return reshape(x, (*x.shape[:-count], math.prod(x.shape[-count:])))

    return _greatest(input, count, gather, return_indices)


max_pool1d, max_pool2d, max_pool3d = for_each_rank("max_pool{}d", max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank("avg_pool{}d", avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank("adaptive_avg_pool{}d", adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank("adaptive_max_pool{}d", adaptive_max_pool)
