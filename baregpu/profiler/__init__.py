"""Traces of all that the devices do. docs/profiler.md describes them."""

from baregpu.profiler.session import profile

__all__ = ["profile"]
