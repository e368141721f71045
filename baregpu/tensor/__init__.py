"""Lazy tensors, the functions on them, and jit."""
