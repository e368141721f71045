"""Saving and loading nested state as safetensors."""

from baregpu.checkpoint.state import load, save

__all__ = ["load", "save"]
