"""The RDNA3 front end of the mock's execution engine."""

from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch, Stopped
from baregpu.mockgpu.rdna.engine import Engine
from baregpu.mockgpu.rdna.launch import Launch

__all__ = ["Engine", "IllegalInstruction", "InvalidLaunch", "Launch", "Stopped"]
