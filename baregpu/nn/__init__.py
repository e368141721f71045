"""Neural networks, with PyTorch's names and arguments."""

from baregpu.nn import functional

__all__ = ["functional"]
