"""PM4, the packets of a compute queue, from gfx10 on (gfx_v11_0.c, gfx_v12_0.c, Mesa's radv_cs.c, kfdtest).

gfx9 shares those that do not work on caches; aql.py has the rest.

Caches, from the shader outwards: L0 (vector, scalar and instruction) and L1 are never written back and never
coherent, so whoever reads invalidates them. L2 is coherent among shaders, and before gfx12 with the command
processor, but not with SDMA or the host.
"""

import functools
import struct

from baregpu.autogen import pm4
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.packets import Template
from baregpu.drivers.am.signal import LOW_WORD, slot_offset, stores
from baregpu.drivers.am.transport import Interrupt

IB_ALIGNMENT_BYTES = 32
MAX_IB_BYTES = (WORD_BYTES << pm4.INDIRECT_BUFFER["ib_size"].width) - IB_ALIGNMENT_BYTES
ONE_WORD_NOP = (1 << pm4.HEADER["count"].width) - 1
"""The count of a NOP that is only a header."""
BYPASS = pm4.PACKET3_WRITE_DATA__CACHE_POLICY__BYPASS
"""gfx12 reads the same value as "last use", and Linux keeps it for its fences."""
WHOLE_ADDRESS_SPACE = (1 << 56) - 1
ACQUIRE_POLL_INTERVAL = 10
WAIT_POLL_INTERVAL = 4

WAIT_FOR_KERNELS = pm4.EVENT_WRITE.pack(
    event_type=pm4.CS_PARTIAL_FLUSH, event_index=pm4.PACKET3_EVENT_WRITE__EVENT_INDEX__CS_PARTIAL_FLUSH
)


def _acquire(**caches: int) -> bytes:
    return pm4.ACQUIRE_MEM.pack(coher_size=WHOLE_ADDRESS_SPACE, poll_interval=ACQUIRE_POLL_INTERVAL, **caches)


def _release(data_sel: int, int_sel: int, event_type: int = pm4.BOTTOM_OF_PIPE_TS, **caches: int) -> Template:
    """Takes effect once earlier kernels have ended, and after earlier releases. The queue goes on meanwhile."""
    return Template(
        pm4.RELEASE_MEM,
        "address",
        "data",
        "int_ctxid",
        event_type=event_type,
        event_index=pm4.PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE,
        cache_policy=BYPASS,
        data_sel=data_sel,
        int_sel=int_sel,
        **caches,
    )


_STORE_CLOCK = _release(
    pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_GPU_CLOCK_COUNTER,
    pm4.PACKET3_RELEASE_MEM__INT_SEL__SEND_DATA_AFTER_WRITE_CONFIRM,
)
_STORE_AND_INTERRUPT = _release(
    pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA,
    pm4.PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_AFTER_WRITE_CONFIRM,
)
_WAIT_FIELDS = {
    "function": pm4.PACKET3_WAIT_REG_MEM__FUNCTION__GREATER_THAN_OR_EQUAL_REFERENCE_VALUE,
    "mem_space": pm4.PACKET3_WAIT_REG_MEM__MEM_SPACE__MEMORY_SPACE,
    "poll_interval": WAIT_POLL_INTERVAL,
    "optimize_ace_offload_mode": 1,  # lets the processor serve its other queues while this one waits
}
_WAIT_32 = Template(pm4.WAIT_REG_MEM, "address", "reference", mask=LOW_WORD, **_WAIT_FIELDS)
_WAIT_64 = Template(pm4.WAIT_REG_MEM64, "address", "reference", mask=(1 << 64) - 1, **_WAIT_FIELDS)
_WRITE_WORD = Template(
    pm4.WRITE_DATA, "address", count=pm4.WRITE_DATA.words - 1, dst_sel=pm4.PACKET3_WRITE_DATA__DST_SEL__MEMORY
)
DISPATCH = Template(pm4.DISPATCH_DIRECT, "dim_x", "dim_y", "dim_z", "initiator", shader_type=1)


class Coherence:
    """The packets that work on caches, which differ between generations."""

    def __init__(self, generation: Generation) -> None:
        older = int(generation.has_l1_and_metadata_caches)
        near = {"glk_inv": 1, "glv_inv": 1, "gl1_inv": older}
        self.barrier = WAIT_FOR_KERNELS + _acquire(**near)
        self.see_all_writes = _acquire(**near, gli_inv=1, gl2_inv=1, gl2_wb=1, glm_inv=older, glm_wb=older)
        """Also what the host and other queues wrote, code included."""
        self.before_dma = self.after_dma = b""
        if generation.cp_dma_bypasses_l2:
            # A dirty line would hide the source, or later overwrite the destination; a clean one would go stale.
            self.before_dma, self.after_dma = _acquire(gl2_wb=1), _acquire(gl2_wb=1, gl2_inv=1)
        self._flush_and_store = _release(
            pm4.PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA,
            pm4.PACKET3_RELEASE_MEM__INT_SEL__SEND_DATA_AFTER_WRITE_CONFIRM,
            pm4.CACHE_FLUSH_AND_INV_TS_EVENT,
            gcr_gl2_wb=1,
            gcr_glm_wb=older,
            gcr_glm_inv=older,  # the metadata cache cannot be written back without it
            gcr_seq=1,
        )

    def signal(self, address: int, value: int) -> bytes:
        return b"".join([self._flush_and_store(address + offset, stored, 0) for offset, stored in stores(value)])

    def wait(self, address: int, value: int) -> bytes:
        return poll(address, value) + self.see_all_writes


def poll(signal: int, value: int) -> bytes:
    return (_WAIT_32 if value <= LOW_WORD else _WAIT_64)(signal + slot_offset(value), value)


def timestamp(address: int) -> bytes:
    return _STORE_CLOCK(address, 0, 0)


def write_word(address: int, value: int) -> bytes:
    return _WRITE_WORD(address) + struct.pack("<I", value)


def wake_host(interrupt: Interrupt) -> bytes:
    return _STORE_AND_INTERRUPT(interrupt.mailbox, interrupt.context, interrupt.context)


@functools.lru_cache(maxsize=256)
def call(nbytes: int) -> Template:
    """Takes the address of an indirect buffer of this size."""
    return Template(pm4.INDIRECT_BUFFER, "address", ib_size=nbytes // WORD_BYTES, valid=1)


@functools.lru_cache(maxsize=256)
def dma(nbytes: int, fill: bool, last: bool) -> Template:
    """Takes a source, or a pattern, and a destination. After the `last` one the queue waits for all of them."""
    through_l2 = pm4.PACKET3_DMA_DATA__SEL__ADDRESS_USING_L2
    source = pm4.PACKET3_DMA_DATA__SRC_SEL__DATA if fill else through_l2
    return Template(pm4.DMA_DATA, "src", "dst", src_sel=source, dst_sel=through_l2, byte_count=nbytes, cp_sync=last)


@functools.cache
def nop(nbytes: int) -> bytes:
    if nbytes == 0:
        return b""
    count = ONE_WORD_NOP if nbytes == WORD_BYTES else nbytes // WORD_BYTES - 2
    header = pm4.HEADER.encode(type=pm4.PACKET_TYPE3, opcode=pm4.PACKET3_NOP, count=count)
    return header.to_bytes(nbytes, "little")


def set_registers(generation: Generation, first: str, *values: int) -> bytes:
    """Write consecutive compute registers. The values are the packet's last words."""
    offset = generation.register(first).address(generation.gc.SEGMENT_BASES) - pm4.PACKET3_SET_SH_REG_START
    header = pm4.SET_SH_REG.pack(count=len(values), shader_type=1, reg_offset=offset)
    return header + struct.pack(f"<{len(values)}I", *values)
