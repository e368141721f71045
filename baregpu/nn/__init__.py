"""Neural networks, with PyTorch's names and arguments."""

from baregpu.nn import functional, init
from baregpu.nn.containers import ModuleDict, ModuleList, Sequential
from baregpu.nn.module import Module
from baregpu.nn.parameter import Parameter

__all__ = ["Module", "ModuleDict", "ModuleList", "Parameter", "Sequential", "functional", "init"]
