"""Activations."""

from baregpu.nn.arguments import widened
from baregpu.tensor import statistics
from baregpu.tensor.creation import astype
from baregpu.tensor.elementwise import exp
from baregpu.tensor.shapes import as_axis
from baregpu.tensor.tensor import Tensor, shape_of


def silu(input: Tensor) -> Tensor:
    x = widened(input)
    return astype(x / (1 + exp(-x)), input.dtype)


def softmax(input: Tensor, dim: int) -> Tensor:
    x = widened(input)
    dim = as_axis(dim, x.ndim)
    if 0 in shape_of(x):
        return astype(x, input.dtype)
    weights = exp(x - statistics.max(x, axis=dim, keepdims=True))
    return astype(weights / statistics.sum(weights, axis=dim, keepdims=True), input.dtype)
