"""SDMA, the packets of a copy queue (sdma_v6_0.c, sdma_v7_0.c, ROCr's amd_blit_sdma.cpp, Mesa's radv_sdma.c).

Version 7 keeps the layout of every field used here. Its copy grows by a word only for compressed images.
Version 4.4.2 has the same layouts, but no cache requests: there the compute queue's system fences do that work.
"""

import functools

from baregpu.autogen import pm4
from baregpu.autogen import sdma_v6 as sdma
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.packets import Template
from baregpu.drivers.am.signal import LOW_WORD, slot_offset, stores
from baregpu.drivers.am.transport import Interrupt

FILL_WORDS = 2
AT_LEAST = 5
POLL_INTERVAL = 4
POLL_FOREVER = 0xFFF

DRAIN = bytes(WORD_BYTES)
"""A NOP. The engine overlaps copies, and finishes them all before a NOP or a fence."""


def _cache_request(**caches: int) -> bytes:
    control = sdma.GCR_CONTROL.encode(gl2_wb=1, glk_wb=1, **caches)
    return sdma.GCR_REQ.pack(sub_op=sdma.SDMA_SUBOP_USER_GCR, gcr_control=control)


SEE_ALL_WRITES = _cache_request(gl2_inv=1, gl1_inv=1, glv_inv=1, glk_inv=1)
PUBLISH_WRITES = _cache_request()

_POLL_AT_LEAST = Template(
    sdma.POLL_REGMEM,
    "addr",
    "value",
    mem_poll=1,
    func=AT_LEAST,
    mask=LOW_WORD,
    interval=POLL_INTERVAL,
    retry_count=POLL_FOREVER,
)
_POLL_ONLY_IF_EQUAL = Template(sdma.COND_EXE, "addr", "reference", exec_count=sdma.POLL_REGMEM.words)
_STORE_CLOCK = Template(sdma.TIMESTAMP_GET_GLOBAL, "write_addr")


class Fences:
    """The packets that store to host memory once earlier copies have ended, and those that wait for such a store."""

    def __init__(self, generation: Generation) -> None:
        memory_type = 0 if generation.cdna else pm4.MTYPE_UC
        self.write_word = Template(sdma.FENCE, "addr", "data", mtype=memory_type, sys=generation.marks_system_fences)
        self.see_all_writes = b"" if generation.cdna else SEE_ALL_WRITES
        self._publish_writes = b"" if generation.cdna else PUBLISH_WRITES

    def wait(self, address: int, value: int) -> bytes:
        return wait(address, value) + self.see_all_writes

    def signal(self, address: int, value: int) -> bytes:
        packets = self._publish_writes
        for offset, stored in stores(value):
            packets += self.write_word(address + offset, stored & LOW_WORD)
            if stored > LOW_WORD:
                packets += self.write_word(address + offset + WORD_BYTES, stored >> 32)
        return packets

    def wake_host(self, interrupt: Interrupt) -> bytes:
        return self.write_word(interrupt.mailbox, interrupt.context) + sdma.TRAP.pack(int_context=interrupt.context)


def wait(address: int, value: int) -> bytes:
    low_word = address + slot_offset(value)
    packets = _POLL_AT_LEAST(low_word, value & LOW_WORD)
    if epoch := value >> 32:
        high_word = low_word + WORD_BYTES
        packets = _POLL_AT_LEAST(high_word, epoch) + _POLL_ONLY_IF_EQUAL(high_word, epoch) + packets
    return packets


def timestamp(address: int) -> bytes:
    """`address` is a multiple of 32."""
    return DRAIN + _STORE_CLOCK(address)


@functools.lru_cache(maxsize=256)
def copy(nbytes: int) -> Template:
    """Takes a source and a destination."""
    return Template(sdma.COPY_LINEAR, "src_addr", "dst_addr", count=nbytes - 1)


@functools.lru_cache(maxsize=256)
def fill(nbytes: int, pattern: int) -> Template:
    """Takes a destination. The count is in bytes, although the engine fills words."""
    return Template(sdma.CONSTANT_FILL, "dst_addr", fillsize=FILL_WORDS, src_data=pattern, count=nbytes - 1)
