"""The registers outside the shader block that a queue's packets may name, by their address in words."""

from baregpu.autogen import kfd
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd.packets import IllegalPacket

_NBIO_SEGMENT_2 = 0xD20
HDP_FLUSH_REQUEST = _NBIO_SEGMENT_2 + 0x106  # regBIF_BX_PF0_GPU_HDP_FLUSH_REQ in nbio_4_3_0_offset.h
HDP_FLUSH_DONE = _NBIO_SEGMENT_2 + 0x107
_REMAP_PAGE = 0x7F000  # MMIO_REG_HOLE_OFFSET in nbio_v4_3.c
_REMAPPED_FLUSHES = (
    (_REMAP_PAGE + kfd.KFD_MMIO_REMAP_HDP_MEM_FLUSH_CNTL) // WORD_BYTES,
    (_REMAP_PAGE + kfd.KFD_MMIO_REMAP_HDP_REG_FLUSH_CNTL) // WORD_BYTES,
)


class HostDataPath:
    """The HDP flush handshake. The mock keeps no CPU writes in flight, so a flush is done at once."""

    def __init__(self) -> None:
        self._done = 0

    def read(self, register: int) -> int:
        if register != HDP_FLUSH_DONE:
            raise IllegalPacket(f"the mock does not model reading register {register:#x}")
        return self._done

    def write(self, register: int, value: int) -> None:
        if register == HDP_FLUSH_REQUEST:
            self._done |= value
        elif register not in _REMAPPED_FLUSHES:
            raise IllegalPacket(f"the mock does not model writing register {register:#x}")
