"""The command processor of the Adreno 630; see docs/mock-adreno.md."""

from baregpu.mockgpu.adreno.card import always_on_counter
from baregpu.mockgpu.adreno.compute import CommandProcessor, describe
from baregpu.mockgpu.adreno.packets import IllegalPacket
from baregpu.mockgpu.adreno.registers import ProtectedRegister

__all__ = ["CommandProcessor", "IllegalPacket", "ProtectedRegister", "always_on_counter", "describe"]
