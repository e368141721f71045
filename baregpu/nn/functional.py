"""Layers as functions, with PyTorch's names and arguments. Half precision is computed with in float32."""

from collections.abc import Sequence

from baregpu.tensor import statistics
from baregpu.tensor.arithmetic import working_dtype
from baregpu.tensor.creation import astype
from baregpu.tensor.elementwise import exp, sqrt
from baregpu.tensor.manipulation import take
from baregpu.tensor.shapes import as_axis
from baregpu.tensor.tensor import Tensor, node_of, shape_of

__all__ = ["embedding", "layer_norm", "linear", "softmax"]


def _widened(input: Tensor) -> Tensor:
    dtype = node_of(input).dtype
    if not dtype.is_float:
        raise TypeError(f"expected a floating-point tensor, not {dtype}")
    return astype(input, working_dtype(dtype))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.T
    return product if bias is None else product + bias


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    if len(shape_of(weight)) != 2:
        raise ValueError(f"an embedding's weight has two axes, not shape {weight.shape}")
    return take(weight, input, axis=0)


def softmax(input: Tensor, dim: int) -> Tensor:
    x = _widened(input)
    dim = as_axis(dim, x.ndim)
    if 0 in shape_of(x):
        return astype(x, input.dtype)
    weights = exp(x - statistics.max(x, axis=dim, keepdims=True))
    return astype(weights / statistics.sum(weights, axis=dim, keepdims=True), input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x, sizes = _widened(input), tuple(normalized_shape)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ValueError(f"shape {x.shape} does not end in the normalized shape {sizes}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != sizes:
            raise ValueError(f"{name} has shape {parameter.shape}, not the normalized shape {sizes}")
    axes = tuple(range(-len(sizes), 0))
    scale = 1 / sqrt(statistics.var(x, axis=axes, keepdims=True) + eps)
    result = (x - statistics.mean(x, axis=axes, keepdims=True)) * scale
    if weight is not None:
        result = result * weight
    return astype(result if bias is None else result + bias, input.dtype)
