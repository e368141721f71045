"""The first 16 bits of an AQL packet (hsa.h)."""

from __future__ import annotations

from typing import NamedTuple

from baregpu.autogen import hsa

TYPE_MASK = (1 << hsa.HSA_PACKET_HEADER_WIDTH_TYPE) - 1
_SCOPE_MASK = (1 << hsa.HSA_PACKET_HEADER_WIDTH_SCACQUIRE_FENCE_SCOPE) - 1
HEADER_MASK = 0xFFFF


class Header(NamedTuple):
    kind: int
    barrier: bool
    """Whether the packet starts only once all earlier ones have ended, on every XCC."""
    acquire: int
    release: int
    """Each is an HSA_FENCE_SCOPE: of the fence before the packet's work, and of the one after it."""

    @classmethod
    def decode(cls, word: int) -> Header:
        return cls(
            word & TYPE_MASK,
            bool(word >> hsa.HSA_PACKET_HEADER_BARRIER & 1),
            word >> hsa.HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE & _SCOPE_MASK,
            word >> hsa.HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE & _SCOPE_MASK,
        )
