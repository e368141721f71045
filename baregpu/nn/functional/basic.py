"""Linear maps and lookups."""

from baregpu.tensor.manipulation import take
from baregpu.tensor.tensor import Tensor, shape_of


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.T
    return product if bias is None else product + bias


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    if len(shape_of(weight)) != 2:
        raise ValueError(f"an embedding's weight has two axes, not shape {weight.shape}")
    return take(weight, input, axis=0)
