"""Methods, the commands of a pushbuffer. Those used here are the same in every class from Ampere to Blackwell."""

import struct

from baregpu.autogen import nv_c7b5 as copy
from baregpu.autogen import nv_c7c0 as compute
from baregpu.autogen import nv_c56f as host
from baregpu.core.nvidia_bits import Method
from baregpu.core.registers import WORD_BYTES

HOST, COMPUTE, COPY = 0, 1, 4
"""Subchannels. The host's own methods work on any; a copy engine is always on 4."""
MAX_SEGMENT_BYTES = ((1 << host.GP_ENTRY1["LENGTH"].width) - 1) * WORD_BYTES
LENGTH_SHIFT = 32 + host.GP_ENTRY1["LENGTH"].shift
ENTRY = struct.Struct("<Q")
SEMAPHORE = struct.Struct("<IQQI")
"""Header, address, payload and operation."""
TIMESTAMP_OFFSET = 8
"""A release with a timestamp stores it behind the payload."""


def header(subchannel: int, first: Method, count: int) -> int:
    """For `count` words, which go to `first` and the methods after it."""
    address = first.offset // WORD_BYTES
    return host.DMA.encode(
        SEC_OP="INC_METHOD", METHOD_COUNT=count, METHOD_SUBCHANNEL=subchannel, METHOD_ADDRESS=address
    )


def call(subchannel: int, first: Method, *words: int) -> bytes:
    return struct.pack(f"<{1 + len(words)}I", header(subchannel, first, len(words)), *words)


def call_with(subchannel: int, method: Method, **fields: int | str) -> bytes:
    return call(subchannel, method, method.encode(**fields))


def halves(value: int) -> tuple[int, int]:
    """The engines take the upper word first."""
    return divmod(value, 1 << 32)


def gpfifo_entries(address: int, size: int) -> bytes:
    """What makes a channel run a pushbuffer. A method's words may go on in the next entry's segment."""
    entries = b""
    while size > MAX_SEGMENT_BYTES:
        entries += ENTRY.pack(address | MAX_SEGMENT_BYTES // WORD_BYTES << LENGTH_SHIFT)
        address, size = address + MAX_SEGMENT_BYTES, size - MAX_SEGMENT_BYTES
    return entries + ENTRY.pack(address | size // WORD_BYTES << LENGTH_SHIFT) if size else entries


SEMAPHORE_HEADER = header(HOST, host.SEM_ADDR_LO, 5)
# While it waits, the engine runs other channels.
ACQUIRE = host.SEM_EXECUTE.encode(OPERATION="ACQ_STRICT_GEQ", PAYLOAD_SIZE="64BIT", ACQUIRE_SWITCH_TSG="EN")
# It waits for the engine to be idle, and then for its writes to be visible to the whole system.
RELEASE = host.SEM_EXECUTE.encode(OPERATION="RELEASE", PAYLOAD_SIZE="64BIT", RELEASE_WFI="EN")
RELEASE_WITH_TIMESTAMP = host.SEM_EXECUTE.update(RELEASE, RELEASE_TIMESTAMP="EN")
STORE_WORD = host.SEM_EXECUTE.encode(OPERATION="RELEASE", PAYLOAD_SIZE="32BIT", RELEASE_WFI="DIS")


def semaphore(operation: int, address: int, value: int) -> bytes:
    return SEMAPHORE.pack(SEMAPHORE_HEADER, address, value, operation)


WAIT_FOR_IDLE = call_with(HOST, host.WFI, SCOPE="ALL")
WAKE_HOST = call(HOST, host.NON_STALL_INTERRUPT, 0)
INVALIDATE_CACHES = call_with(
    COMPUTE, compute.INVALIDATE_SHADER_CACHES_NO_WFI, INSTRUCTION=1, GLOBAL_DATA=1, CONSTANT=1
) + call(COMPUTE, compute.INVALIDATE_SKED_CACHES, 0)
"""The scheduler, SKED, keeps QMDs by their address, and ours are rewritten by the CPU."""
LAUNCH = call(COMPUTE, compute.SEND_PCAS_A, 0) + call_with(
    COMPUTE, compute.SEND_SIGNALING_PCAS2_B, PCAS_ACTION="INVALIDATE_PREFETCH_COPY_SCHEDULE"
)
"""Its second word takes the QMD's address."""

COPY_ADDRESSES = call(COPY, copy.OFFSET_IN_UPPER, 0, 0, 0, 0)
"""Source, then destination."""
FILL_ADDRESS = call(COPY, copy.OFFSET_OUT_UPPER, 0, 0)
_TRANSFER = struct.Struct("<4I")
_LENGTH_HEADER, _LAUNCH_HEADER = header(COPY, copy.LINE_LENGTH_IN, 1), header(COPY, copy.LAUNCH_DMA, 1)
_LAUNCH_DMA = {
    (fill, ordered): copy.LAUNCH_DMA.encode(
        DATA_TRANSFER_TYPE="NON_PIPELINED" if ordered else "PIPELINED",
        SRC_MEMORY_LAYOUT="PITCH",
        DST_MEMORY_LAYOUT="PITCH",
        REMAP_ENABLE=fill,
        FLUSH_ENABLE=1,
    )
    for fill in (False, True)
    for ordered in (False, True)
}
_FILL_COMPONENTS = copy.SET_REMAP_COMPONENTS.encode(DST_X="CONST_A", COMPONENT_SIZE="FOUR", NUM_DST_COMPONENTS="ONE")


def fill_pattern(pattern: int) -> bytes:
    return call(COPY, copy.SET_REMAP_CONST_A, pattern, 0, _FILL_COMPONENTS)


def transfer(size: int, *, fill: bool, ordered: bool) -> bytes:
    """With `ordered`, it starts once the engine's earlier transfers have ended. A fill counts words."""
    length = size // WORD_BYTES if fill else size
    return _TRANSFER.pack(_LENGTH_HEADER, length, _LAUNCH_HEADER, _LAUNCH_DMA[fill, ordered])
