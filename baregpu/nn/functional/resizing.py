"""Interpolation, one axis at a time. Which elements an output reads depends only on shapes, so tables hold it."""

import math
from collections.abc import Sequence

import numpy as np

from baregpu.nn.arguments import Sizes, check_choice, check_spatial, finished, per_axis, widened
from baregpu.nn.functional.pooling import adaptive_avg_pool
from baregpu.tensor import statistics
from baregpu.tensor.creation import asarray
from baregpu.tensor.gathering import take
from baregpu.tensor.manipulation import broadcast_to, reshape
from baregpu.tensor.tensor import Array, Tensor, shape_of

MODES = {"nearest": None, "nearest-exact": None, "area": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
"""The spatial axes that each smooth mode is for."""
CUBIC_SLOPE = -0.75
ANTIALIASED_CUBIC_SLOPE = -0.5
"""Of the kernel at distance 1: PyTorch follows OpenCV without antialiasing, and Pillow with it."""


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    check_choice("mode", mode, MODES)
    count = len(shape_of(input)) - 2
    if count not in (1, 2, 3) or MODES[mode] not in (None, count):
        raise ValueError(f"mode {mode!r} needs batch, channels and {MODES[mode] or '1 to 3'} axes, not {input.shape}")
    check_spatial(input, count)
    if align_corners is not None and MODES[mode] is None:
        raise ValueError(f"align_corners has no meaning for mode {mode!r}")
    if antialias and (MODES[mode] != 2 or align_corners):
        raise ValueError("antialias needs mode 'bilinear' or 'bicubic', without align_corners")
    sizes, steps = _targets(input.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_avg_pool(count, input, sizes)
    x = input if MODES[mode] is None else widened(input)
    for axis, (new, step) in enumerate(zip(sizes, steps, strict=True), start=2):
        old = x.shape[axis]
        # PyTorch's linear modes leave an axis alone whenever its size stays, whatever the scale factor.
        if new == old and (step == 1 or (mode.endswith("linear") and not antialias)):
            continue
        if MODES[mode] is None:
            x = _nearest(x, axis, new, step, offset=0.5 if mode == "nearest-exact" else 0)
            continue
        outputs = np.arange(new)
        centres = outputs * (old - 1) / max(new - 1, 1) if align_corners else (outputs + 0.5) * step - 0.5
        x = _blend(x, axis, *_taps(centres, old, step, mode == "bicubic", antialias))
    return finished(input, x)


def _targets(
    old: tuple[int, ...], size: Sizes | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[tuple[int, ...], list[float]]:
    """The new sizes, and how far apart their elements lie in the input."""
    if size is not None and scale_factor is None and not recompute:
        sizes = per_axis("size", size, len(old))
    elif size is None and scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * len(old)
        if len(factors) != len(old) or not all(1 <= n * f < math.inf for n, f in zip(old, factors, strict=True)):
            raise ValueError(f"scale_factor {scale_factor} cannot resize the spatial axes {old}")
        sizes = tuple(math.floor(length * factor) for length, factor in zip(old, factors, strict=True))
        if not recompute:
            return sizes, [1 / factor for factor in factors]
    else:
        raise ValueError("pass either size, or scale_factor with or without recompute_scale_factor")
    return sizes, [length / new for length, new in zip(old, sizes, strict=True)]


def _nearest(x: Tensor, axis: int, new: int, step: float, offset: float) -> Tensor:
    before, old, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # In float32, so that a position on an edge falls to the same side as in PyTorch.
    positions = ((np.arange(new, dtype=np.float32) + offset) * np.float32(step)).astype(np.int64).clip(0, old - 1)
    if new % old == 0 and (positions == np.arange(new) // (new // old)).all():
        repeated = broadcast_to(reshape(x, (*before, old, 1, *after)), (*before, old, new // old, *after))
        return reshape(repeated, (*before, new, *after), copy=True)
    return take(x, asarray(positions, device=x.device), axis=axis)


def _taps(centres: Array, length: int, step: float, cubic: bool, antialias: bool) -> tuple[Array, Array]:
    """The positions that each output reads, and their weights."""
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil((2 if cubic else 1) * stretch)
    positions = np.floor(centres).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    t = np.abs(positions - centres[:, None]) / stretch
    if cubic:
        a = ANTIALIASED_CUBIC_SLOPE if antialias else CUBIC_SLOPE
        weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4) * (t < 2))
    else:
        weights = np.maximum(1 - t, 0)
    if antialias:
        weights = weights * ((positions >= 0) & (positions < length))
        weights /= weights.sum(axis=1, keepdims=True)
    return positions.clip(0, length - 1), weights


def _blend(x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    factors = asarray(weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1)), dtype=x.dtype, device=x.device)
    return statistics.sum(take(x, asarray(positions, device=x.device), axis=axis) * factors, axis=axis + 1)
