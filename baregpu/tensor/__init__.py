"""Lazy tensors, the functions on them, and jit."""

# First, since the modules that hold its base classes import it in turn.
from baregpu.tensor import tensor as tensor
