"""The PTX front end of the mock's execution engine."""

from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch, Stopped
from baregpu.mockgpu.ptx.engine import Engine
from baregpu.mockgpu.ptx.launch import Executor, Launch

__all__ = ["Engine", "Executor", "IllegalInstruction", "InvalidLaunch", "Launch", "Stopped"]
