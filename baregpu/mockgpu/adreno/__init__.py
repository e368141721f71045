"""The command processor of the Adreno 630; see docs/mock-adreno.md."""

from baregpu.mockgpu.adreno.compute import CommandProcessor, describe
from baregpu.mockgpu.adreno.packets import IllegalPacket

__all__ = ["CommandProcessor", "IllegalPacket", "describe"]
