"""A convolution and its two gradients, each as one matmul. Nothing else in `nn` knows how they are computed.

The image is copied once, padded and with its channels last. Its windows are a view of that copy, so the matmul
reads them in place, in runs as long as the channels, and they are never stored.
"""

import math
from dataclasses import dataclass
from typing import Any

from baregpu.core.units import ceil_div
from baregpu.nn.windows import Windows, padded
from baregpu.tensor import statistics
from baregpu.tensor.manipulation import flip, permute_dims, reshape, stored
from baregpu.tensor.placement import members
from baregpu.tensor.tensor import Tensor

MAX_PARTIAL_ELEMENTS = 1 << 20
MIN_PARTIAL_DEPTH = 256
"""A small weight's gradient is summed in parts, since one long sum would occupy only a few workgroups."""


@dataclass(frozen=True)
class Geometry:
    windows: Windows
    groups: int
    image: tuple[int, ...]
    """The spatial sizes that the windows slide over, without padding."""


def correlate(image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """[batch, in, *image] and [out, in / groups, *kernel] give [batch, out, *counts]."""
    groups, (outputs, inputs, *kernel) = geometry.groups, weight.shape
    count = len(kernel)
    filters = permute_dims(
        reshape(weight, (groups, outputs // groups, inputs, *kernel)), (0, *range(3, 3 + count), 2, 1)
    )
    product = _filtered(image, filters, geometry.windows, outputs // groups)
    product = permute_dims(product, (1, 0, 2 + count, *range(2, 2 + count)))
    return reshape(product, (image.shape[0], outputs, *geometry.windows.counts))


def spread(values: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The transpose of `correlate` in its image: [batch, out, *counts] gives [batch, in, *image].

    Pixels at the same place within a stride use the same taps. So each place is an output channel of a correlation
    with stride 1, and no zeros are put between the values.
    """
    windows, groups, count = geometry.windows, geometry.groups, len(geometry.image)
    strides, inputs = windows.strides, weight.shape[1]
    filters = _phases(weight, geometry)
    taps = filters.shape[1 : 1 + count]
    gaps = tuple(dilation if stride == 1 else 1 for stride, dilation in zip(strides, windows.dilations, strict=True))
    before, counts, kept = [], [], []
    for tap, gap, stride, padding, size in zip(taps, gaps, strides, windows.before, geometry.image, strict=True):
        skipped, start = divmod(padding, stride)
        before.append((tap - 1) * gap - skipped)
        counts.append(ceil_div(start + size, stride))
        kept.append(slice(start, start + size))
    sweep = Windows(taps, (1,) * count, gaps, tuple(before), tuple(counts))
    batch = values.shape[0]
    product = _filtered(values, filters, sweep, math.prod(strides) * inputs)
    product = reshape(product, (groups, batch, *counts, *strides, inputs))
    interleaved = (axis for number in range(count) for axis in (2 + number, 2 + count + number))
    image = permute_dims(product, (1, 0, 2 + 2 * count, *interleaved))
    sizes = (length * stride for length, stride in zip(counts, strides, strict=True))
    return reshape(image, (batch, groups * inputs, *sizes))[:, :, *kept]


def weight_gradient(image: Tensor, values: Tensor, geometry: Geometry) -> Tensor:
    """The transpose of `correlate` in its weight."""
    windows, groups = geometry.windows, geometry.groups
    (batch, outputs), inputs, count = values.shape[:2], image.shape[1] // groups, len(geometry.image)
    weights = outputs * inputs * math.prod(windows.sizes)
    parts = _parts(batch, math.prod(windows.counts), weights, len(members(image.device)))
    patches = _patches(image, windows, groups, parts)
    rows = reshape(stored(_channels_last(values, groups)), (*patches.shape[:3], outputs // groups))
    filters = reshape(statistics.sum(patches.mT @ rows, axis=1), (groups, *windows.sizes, inputs, outputs // groups))
    return reshape(
        permute_dims(filters, (0, 2 + count, 1 + count, *range(1, 1 + count))), (outputs, inputs, *windows.sizes)
    )


def _parts(batch: Any, pixels: int, weights: int, devices: int) -> Any:
    if not isinstance(batch, int):
        return batch
    if devices > 1:  # however the batch is split, no part may lie across two devices
        return batch if batch * weights <= MAX_PARTIAL_ELEMENTS * devices else 1
    most = min(batch, MAX_PARTIAL_ELEMENTS // weights, batch * pixels // MIN_PARTIAL_DEPTH)
    return next((parts for parts in range(most, 1, -1) if batch % parts == 0), 1)


def _channels_last(image: Tensor, groups: int) -> Tensor:
    """[groups, batch, *spatial, channels of a group]."""
    batch, channels, *sizes = image.shape
    grouped = reshape(image, (batch, groups, channels // groups, *sizes))
    return permute_dims(grouped, (1, 0, *range(3, grouped.ndim), 2))


def _patches(image: Tensor, windows: Windows, groups: int, parts: Any) -> Tensor:
    """[groups, parts of the batch, windows in a part, taps x channels of a group]."""
    batch, count, channels = image.shape[0], len(windows.sizes), image.shape[1] // groups
    patches = windows.slide(stored(windows.cover(_channels_last(image, groups), 2, 0.0)), 2)
    patches = permute_dims(patches, (*range(2 + count), *range(3 + count, 3 + 2 * count), 2 + count))
    rows = math.prod(windows.counts) * (batch // parts if isinstance(batch, int) else 1)
    return reshape(patches, (groups, parts, rows, math.prod(windows.sizes) * channels))


def _filtered(image: Tensor, filters: Tensor, windows: Windows, columns: int) -> Tensor:
    """Filters of [groups, *taps, channels of a group, ...] give [groups, batch, *counts, columns]."""
    groups, batch = filters.shape[0], image.shape[0]
    # A symbolic axis cannot be merged with the pixels.
    patches = _patches(image, windows, groups, 1 if isinstance(batch, int) else batch)
    product = patches @ reshape(stored(filters), (groups, 1, patches.shape[-1], columns))
    return reshape(product, (groups, batch, *windows.counts, columns))


def _phases(weight: Tensor, geometry: Geometry) -> Tensor:
    """[groups, *taps reversed, out / groups, *strides, in / groups]."""
    windows, groups = geometry.windows, geometry.groups
    outputs, inputs, *kernel = weight.shape
    split: list[int] = []
    for axis, (size, stride, dilation) in enumerate(zip(kernel, windows.strides, windows.dilations, strict=True), 2):
        if stride > 1 and dilation > 1:
            spaced = padded(weight[*[slice(None)] * (axis + 1), None], axis + 1, [(0, dilation - 1)], 0.0)
            weight = reshape(spaced, (*weight.shape[:axis], size * dilation, *weight.shape[axis + 1 :]))
            size = (size - 1) * dilation + 1
        taps = ceil_div(size, stride)
        weight = padded(weight, axis, [(0, taps * stride - weight.shape[axis])], 0.0)
        split += [taps, stride]
    weight = reshape(weight, (groups, outputs // groups, inputs, *split))
    taps_axes, stride_axes = tuple(range(3, weight.ndim, 2)), range(4, weight.ndim, 2)
    return permute_dims(flip(weight, axis=taps_axes), (0, *taps_axes, 1, *stride_axes, 2))
