"""AQL, the packets of a compute queue that spans several XCCs, and the PM4 of gfx9 that they call.

Sources: hsa.h, ROCr's amd_aql_queue.cpp and amd_gpu_agent.cpp, Linux's gfx_v9_4_3.c.

Each XCC has its own command processor and its own L2. They share out a dispatch, but each runs all of the PM4 that a
packet calls, and PM4 sees only its own XCC's kernels and caches. So the header's barrier bit and fences do all that
concerns the whole card, and whatever must happen once is left to the first XCC.
"""

import ctypes
import functools

from baregpu.autogen import hsa, pm4_gfx9
from baregpu.autogen import pm4 as names
from baregpu.core.registers import WORD_BYTES, BitFields
from baregpu.drivers.am import pm4
from baregpu.drivers.am.packets import Template
from baregpu.drivers.am.scratch import Scratch
from baregpu.drivers.am.signal import stores
from baregpu.drivers.am.transport import Interrupt

PACKET_BYTES = ctypes.sizeof(hsa.hsa_kernel_dispatch_packet_t)
WORDS_AFTER_JUMP = 10
JUMP_ADDRESS: int = vars(hsa.amd_aql_pm4_ib_t)["ib_jump_cmd"].offset + names.INDIRECT_BUFFER.byte_offset("address")
FIRST_XCC = 1
SWIZZLE_ENABLE = 1 << 31
SCRATCH_FORMAT = 0xEA4FAC
"""A buffer descriptor's last word: 32-bit elements, interleaved among 64 lanes (ROCr's FillBufRsrcWord3)."""

HEADER = BitFields(
    "header",
    {
        "type": (hsa.HSA_PACKET_HEADER_TYPE, hsa.HSA_PACKET_HEADER_WIDTH_TYPE),
        "barrier": (hsa.HSA_PACKET_HEADER_BARRIER, hsa.HSA_PACKET_HEADER_WIDTH_BARRIER),
        "acquire": (hsa.HSA_PACKET_HEADER_ACQUIRE_FENCE_SCOPE, hsa.HSA_PACKET_HEADER_WIDTH_ACQUIRE_FENCE_SCOPE),
        "release": (hsa.HSA_PACKET_HEADER_RELEASE_FENCE_SCOPE, hsa.HSA_PACKET_HEADER_WIDTH_RELEASE_FENCE_SCOPE),
    },
)
BARRIER = HEADER.encode(barrier=1)
ACQUIRE_AGENT = HEADER.encode(acquire=hsa.HSA_FENCE_SCOPE_AGENT)
ACQUIRE_SYSTEM = HEADER.encode(acquire=hsa.HSA_FENCE_SCOPE_SYSTEM)
RELEASE_AGENT = HEADER.encode(release=hsa.HSA_FENCE_SCOPE_AGENT)
RELEASE_SYSTEM = HEADER.encode(release=hsa.HSA_FENCE_SCOPE_SYSTEM)

PUBLISH_WRITES = bytes(hsa.hsa_barrier_and_packet_t(header=hsa.HSA_PACKET_TYPE_BARRIER_AND | BARRIER | RELEASE_SYSTEM))
"""Waits for all XCCs, and writes their caches back."""

SEE_ALL_WRITES = pm4_gfx9.ACQUIRE_MEM.pack(
    sh_icache_action_ena=1,
    sh_kcache_action_ena=1,
    tcl1_action_ena=1,
    tc_action_ena=1,
    tc_wb_action_ena=1,
    coher_size=pm4.WHOLE_ADDRESS_SPACE,
    poll_interval=pm4.ACQUIRE_POLL_INTERVAL,
)
"""PM4, for every XCC. Unlike a header's fence it covers code too."""


def _release(data_sel: int, int_sel: int, **caches: int) -> Template:
    return Template(
        pm4_gfx9.RELEASE_MEM,
        "address",
        "data",
        "int_ctxid",
        event_type=names.CACHE_FLUSH_AND_INV_TS_EVENT,
        event_index=names.PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE,
        data_sel=data_sel,
        int_sel=int_sel,
        **caches,
    )


_DATA = names.PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA
_QUIETLY = names.PACKET3_RELEASE_MEM__INT_SEL__NONE
_STORE = _release(_DATA, _QUIETLY, tc_wb_action_en=1, tc_nc_action_en=1)
_STORE_AND_INTERRUPT = _release(_DATA, names.PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_AFTER_WRITE_CONFIRM)
_STORE_CLOCK = _release(names.PACKET3_RELEASE_MEM__DATA_SEL__SEND_GPU_CLOCK_COUNTER, _QUIETLY)


@functools.lru_cache(maxsize=256)
def _jump(header: int, nbytes: int) -> tuple[bytes, bytes]:
    packet = hsa.amd_aql_pm4_ib_t(dw_cnt_remain=WORDS_AFTER_JUMP)
    packet.header.header = hsa.HSA_PACKET_TYPE_VENDOR_SPECIFIC | header
    packet.header.AmdFormat = hsa.HSA_AMD_PACKET_TYPE_PM4_IB
    packet.ib_jump_cmd[:] = [*memoryview(pm4.call(nbytes)(0)).cast("I")]
    return bytes(packet)[:JUMP_ADDRESS], bytes(packet)[JUMP_ADDRESS + 8 :]


def call(header: int, address: int, nbytes: int) -> bytes:
    """The packet that runs so many bytes of PM4."""
    head, tail = _jump(header, nbytes)
    return head + address.to_bytes(8, "little") + tail


@functools.lru_cache(maxsize=256)
def _predicate(nbytes: int) -> bytes:
    return pm4_gfx9.PRED_EXEC.pack(exec_count=nbytes // WORD_BYTES, virtual_xcc_id_select=FIRST_XCC)


def once(packets: bytes) -> bytes:
    """Only the first XCC runs this PM4."""
    return _predicate(len(packets)) + packets


def signal(address: int, value: int, wake: Interrupt | None = None) -> bytes:
    packets = b"".join([_STORE(address + offset, stored, 0) for offset, stored in stores(value)])
    return once(packets + _STORE_AND_INTERRUPT(wake.mailbox, wake.context, wake.context) if wake else packets)


def timestamp(address: int) -> bytes:
    return once(_STORE_CLOCK(address, 0, 0))


def use_scratch(descriptor: int, scratch: Scratch) -> bytes:
    """PM4 that names `scratch` in the amd_queue_t at `descriptor`, from which each dispatch takes it."""
    base, per_xcc = scratch.buffer.address, scratch.buffer.nbytes // scratch.card.xccs
    queue = hsa.amd_queue_t(
        compute_tmpring_size=scratch.ring_size,
        scratch_backing_memory_location=base,
        scratch_backing_memory_byte_size=per_xcc,
        scratch_wave64_lane_byte_size=scratch.bytes_per_wave // scratch.card.generation.chip.wave_size,
    )
    queue.scratch_resource_descriptor[:] = [base & 0xFFFFFFFF, base >> 32 | SWIZZLE_ENABLE, per_xcc, SCRATCH_FORMAT]
    start, end = (vars(hsa.amd_queue_t)[name].offset for name in ("compute_tmpring_size", "queue_properties"))
    fields = bytes(queue)[start:end]
    write = names.WRITE_DATA.pack(
        count=names.WRITE_DATA.words - 2 + len(fields) // WORD_BYTES,
        dst_sel=names.PACKET3_WRITE_DATA__DST_SEL__MEMORY,
        wr_confirm=1,
        address=descriptor + start,
    )
    return once(write + fields)
