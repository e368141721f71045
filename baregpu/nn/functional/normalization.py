"""Normalisation."""

from collections.abc import Sequence

import numpy as np

from baregpu.nn.arguments import widened
from baregpu.tensor import statistics
from baregpu.tensor.creation import astype
from baregpu.tensor.elementwise import sqrt
from baregpu.tensor.tensor import Tensor


def _trailing_axes(x: Tensor, normalized_shape: Sequence[int], **parameters: Tensor | None) -> tuple[int, ...]:
    sizes = tuple(normalized_shape)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ValueError(f"shape {x.shape} does not end in the normalized shape {sizes}")
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != sizes:
            raise ValueError(f"{name} has shape {parameter.shape}, not the normalized shape {sizes}")
    return tuple(range(-len(sizes), 0))


def _standardized(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    scale = 1 / sqrt(statistics.var(x, axis=axes, keepdims=True) + eps)
    return (x - statistics.mean(x, axis=axes, keepdims=True)) * scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = widened(input)
    axes = _trailing_axes(x, normalized_shape, weight=weight, bias=bias)
    return astype(_affine(_standardized(x, axes, eps), weight, bias), input.dtype)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """The default `eps` is the machine epsilon of the dtype that it computes in."""
    x = widened(input)
    axes = _trailing_axes(x, normalized_shape, weight=weight)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    scale = 1 / sqrt(statistics.mean(x * x, axis=axes, keepdims=True) + eps)
    return astype(_affine(x * scale, weight, None), input.dtype)
