"""Differentiation, with PyTorch's names and arguments."""

from baregpu.tensor.gradients.custom import Function
from baregpu.tensor.gradients.passes import backward, grad

__all__ = ["Function", "backward", "grad"]
