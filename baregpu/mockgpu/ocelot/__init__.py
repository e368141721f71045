"""Runs dispatches on a user's gpuocelot, in place of our own engine. docs/emulators.md describes it."""

from baregpu.mockgpu.ocelot.executor import Executor

__all__ = ["Executor"]
