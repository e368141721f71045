"""The AMD front end of the mock's execution engine: RDNA3, RDNA4 and CDNA3."""

from baregpu.mockgpu.engine.errors import IllegalInstruction, InvalidLaunch, Stopped
from baregpu.mockgpu.rdna.cdna3 import CDNA3
from baregpu.mockgpu.rdna.engine import Engine
from baregpu.mockgpu.rdna.launch import Launch
from baregpu.mockgpu.rdna.rdna3 import RDNA3
from baregpu.mockgpu.rdna.rdna4 import RDNA4

__all__ = ["CDNA3", "RDNA3", "RDNA4", "Engine", "IllegalInstruction", "InvalidLaunch", "Launch", "Stopped"]
