"""Adreno's packets: type 4 writes registers, and type 7 has the command processor do something."""

import functools
import struct

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as cp
from baregpu.core.adreno_bits import AdrenoRegister, Payload
from baregpu.core.registers import WORD_BYTES

MAX_IB_BYTES = 0xFFFFF * WORD_BYTES
ADDRESS_BYTES = 8
TICKS_PER_SECOND = 19.2e6

Setting = tuple[AdrenoRegister, int]


def odd_parity(value: int) -> int:
    """The bit that makes the number of ones odd. The command processor faults on a header without."""
    return ~value.bit_count() & 1


@functools.cache
def type4(offset: int, count: int) -> bytes:
    fields = cp.TYPE4.encode(REG=offset, REG_PARITY=odd_parity(offset), COUNT=count, COUNT_PARITY=odd_parity(count))
    return (cp.CP_TYPE4_PKT | fields).to_bytes(WORD_BYTES, "little")


@functools.cache
def type7(opcode: int, count: int) -> bytes:
    parities = {"OPCODE_PARITY": odd_parity(opcode), "COUNT_PARITY": odd_parity(count)}
    return (cp.CP_TYPE7_PKT | cp.TYPE7.encode(OPCODE=opcode, COUNT=count, **parities)).to_bytes(WORD_BYTES, "little")


def fields(register: AdrenoRegister, **values: int) -> Setting:
    return register, register.encode(**values)


def set_registers(*settings: Setting) -> bytes:
    """In this order, with one packet for each run of neighbours."""
    runs: list[tuple[int, bytearray]] = []
    for register, value in settings:
        if not runs or runs[-1][0] + len(runs[-1][1]) // WORD_BYTES != register.offset:
            runs.append((register.offset, bytearray()))
        runs[-1][1].extend(value.to_bytes(register.words * WORD_BYTES, "little"))
    return b"".join(type4(offset, len(data) // WORD_BYTES) + data for offset, data in runs)


def packet(payload: Payload, words: int | None = None, **values: int) -> bytes:
    words = payload.words if words is None else words
    return type7(payload.opcode, words) + payload.encode(**values).to_bytes(words * WORD_BYTES, "little")


def event(kind: int) -> bytes:
    return packet(cp.CP_EVENT_WRITE, 1, EVENT=kind)


def load_state(block: int, kind: int, units: int, address: int = 0) -> bytes:
    """It ends with the address, which may be patched."""
    source = {"STATE_SRC": cp.SS6_INDIRECT, "EXT_SRC_ADDR": address}
    return packet(cp.CP_LOAD_STATE6_FRAG, STATE_BLOCK=block, STATE_TYPE=kind, NUM_UNIT=units, **source)


WAIT_FOR_IDLE = packet(cp.CP_WAIT_FOR_IDLE)
DRAIN = packet(cp.CP_WAIT_MEM_WRITES) + WAIT_FOR_IDLE
"""For the command processor's own stores, and for all kernels."""
INVALIDATE_CACHE = event(cp.CACHE_INVALIDATE)
ROLL_CONTEXT = event(cp.DEBUG_LABEL)

_ADDRESS_AND_WORD = struct.Struct("<QI")
_FLUSH = packet(cp.CP_EVENT_WRITE, EVENT=cp.CACHE_FLUSH_TS)[: -_ADDRESS_AND_WORD.size]
_WRITE = type7(cp.CP_MEM_WRITE.opcode, cp.CP_MEM_WRITE.words + 1)
_GROUPS = struct.Struct("<3I")
_EXECUTE = packet(cp.CP_EXEC_CS)[: -_GROUPS.size]
_CLOCK = a6xx.CP_ALWAYS_ON_COUNTER
_READ_CLOCK = packet(cp.CP_REG_TO_MEM, None, REG=_CLOCK.offset, CNT=_CLOCK.words, **{"64B": 1})[:-ADDRESS_BYTES]


def flush_then_write(address: int, word: int) -> bytes:
    """Once earlier kernels have ended, and the GPU's cache has been written back. Later packets do not wait."""
    return _FLUSH + _ADDRESS_AND_WORD.pack(address, word)


def write_word(address: int, word: int) -> bytes:
    return _WRITE + _ADDRESS_AND_WORD.pack(address, word)


def release(address: int, value: int) -> bytes:
    """A store of 64 bits has two halves. hcq.epochs relies on the low one coming first."""
    high, low = divmod(value, 1 << 32)
    return flush_then_write(address, low) + flush_then_write(address + WORD_BYTES, high)


def timestamp(address: int) -> bytes:
    return WAIT_FOR_IDLE + _READ_CLOCK + address.to_bytes(ADDRESS_BYTES, "little")


def execute(groups: tuple[int, int, int]) -> bytes:
    return _EXECUTE + _GROUPS.pack(*groups)
