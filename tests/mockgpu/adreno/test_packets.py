"""The form of packets, jumps, and the packets that wait and move words."""

import threading
import time

import pytest

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.mockgpu.adreno import IllegalPacket, describe
from baregpu.mockgpu.adreno.card import always_on_counter
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.engine.errors import Stopped
from baregpu.mockgpu.memory import MemoryFault
from tests.mockgpu.adreno.rig import BASE, IDLE, UNMAPPED, event, packet, split, type4, type7, write

SCRATCH = a6xx.CP_SCRATCH_0.offset
ALL = 0xFFFFFFFF


def store(address, *words):
    return packet(pm4.CP_MEM_WRITE, *words, ADDR=address)


def wait(address, function, reference, mask=ALL, **fields):
    operands = {"POLL": pm4.POLL_MEMORY, "POLL_ADDR": address, "REF": reference, "MASK": mask}
    return packet(pm4.CP_WAIT_REG_MEM, FUNCTION=function, **operands, **fields)


def test_the_headers_of_a_real_trace_are_accepted(rig):
    """From the example in adreno_pm4.xml, but for the register: CP_REG_TEST, then CP_COND_REG_EXEC."""
    out = rig.place()
    rig.submit([*type4(SCRATCH, 0), 0x70B90001, SCRATCH, 0x70C70002, 0x10000000, 4, *store(out, 1)])
    assert rig.words(out) == [0]


@pytest.mark.parametrize("words", [type7(pm4.CP_NOP.opcode, 0, 0, 0), type4(SCRATCH, 0, 0, 0)], ids=["7", "4"])
def test_no_flipped_bit_of_a_header_passes(rig, words):
    rig.submit(words)
    for bit in range(32):
        with pytest.raises(IllegalPacket, match=r"PARITY|reserved bits|neither a type-4"):
            rig.submit([words[0] ^ 1 << bit, *words[1:]])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (type7(0x2C, 3), "does not model it, in CP_BLIT at 0x7"),
        (type7(0x7E), "in the packet with opcode 0x7e"),
        (type4(0x8800, 0), "does not model RB_CNTL"),
        (type4(0xA9BF, 0), "does not model register 0xa9bf"),
        (type4(SCRATCH), "at least one register"),
        (type7(pm4.CP_EXEC_CS.opcode, 0, 1, 1), "cannot have 3 words"),
        (store(BASE, 1, 2)[:-1], "ends 1 words after its indirect buffer"),
        (store(BASE + 2, 1), "ADDR 0x700000002 is no multiple of 4"),
        (event(0x26), "does not model the event LRZ_FLUSH_INVALIDATE"),
        (event(pm4.CACHE_FLUSH_TS), "CACHE_FLUSH_TS needs an address"),
        (event(pm4.CACHE_INVALIDATE, BASE), "CACHE_INVALIDATE takes no address"),
        (wait(BASE, 7, 0), "no comparison 7"),
        (packet(pm4.CP_SET_MARKER, MODE=pm4.RM6_IB1LIST_START), "only the kernel driver"),
        (packet(pm4.CP_SET_DRAW_STATE, COUNT=4, ADDR=BASE), "only DISABLE_ALL_GROUPS"),
        (packet(pm4.CP_INDIRECT_BUFFER, IB_BASE=BASE), "1 to 1048575 words, not 0"),
        (type7(pm4.CP_INDIRECT_BUFFER.opcode, *split(BASE), 1 << 20), "not 1048576"),
        (packet(pm4.CP_INDIRECT_BUFFER, IB_BASE=BASE + 2, IB_SIZE=1), "not aligned"),
        (packet(pm4.CP_INDIRECT_BUFFER_CHAIN, IB_BASE=BASE, IB_SIZE=1) + IDLE, "must be the last"),
        (packet(pm4.CP_COND_REG_EXEC, MODE=pm4.PRED_TEST), "no CP_REG_TEST"),
        (packet(pm4.CP_COND_EXEC, BOOL_ADDR=BASE + 128, TIMESTAMP_ADDR=BASE, DWORDS=1), "skips beyond"),
        (packet(pm4.CP_REG_TO_MEM, REG=SCRATCH, DEST=BASE), "has not set CP_SCRATCH_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(rig, words, message):
    with pytest.raises(IllegalPacket) as caught:
        rig.submit(words)
    assert message in describe(rig, caught.value, BufferNames())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (type4(0x800, 0), "write CP_RB_BASE"),
        (type4(0xAE02, 0), "write SP_NC_MODE_CNTL "),
        (type4(0x20000, 0), "write register 0x20000"),
        (write(a6xx.CP_ALWAYS_ON_COUNTER), "write CP_ALWAYS_ON_COUNTER"),
        (type7(pm4.CP_CONTEXT_REG_BUNCH.opcode, 0xB604, 0), "write TPL1_NC_MODE_CNTL"),
        (packet(pm4.CP_MEM_TO_REG, REG=0x882, SRC=BASE), "write register 0x882"),
        (packet(pm4.CP_REG_TO_MEM, REG=0x800, DEST=BASE), "read CP_RB_BASE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_protected_registers(rig, words, message):
    with pytest.raises(IllegalPacket, match=f"may not {message}"):
        rig.submit(words)


def test_buffers_nest_once_and_chain_at_either_level(rig):
    out = rig.place([0] * 4)
    inner = store(out, 1) + rig.call(store(out + 4, 2), pm4.CP_INDIRECT_BUFFER_CHAIN)
    last = rig.call(rig.call(store(out + 12, 4)), pm4.CP_INDIRECT_BUFFER_CHAIN)
    rig.submit(rig.call(inner) + store(out + 8, 3) + last)
    assert rig.words(out, 4) == [1, 2, 3, 4]
    with pytest.raises(IllegalPacket, match="no third level"):
        rig.submit(rig.call(rig.call(IDLE)))
    rig.submit(rig.call(IDLE))


def test_a_faulting_access_is_dropped_but_a_faulting_fetch_is_not(rig):
    out = rig.place()
    rig.submit(rig.call(store(UNMAPPED, 1) + store(out, 2)))
    assert ([fault.address for fault in rig.faults], rig.words(out)) == ([UNMAPPED], [2])
    with pytest.raises(MemoryFault):
        rig.submit(packet(pm4.CP_INDIRECT_BUFFER, IB_BASE=UNMAPPED, IB_SIZE=1))
    assert len(rig.faults) == 1


def test_copies_and_sums(rig):
    data, out = rig.place([ALL, 0, 1, 0, 5, 0]), rig.place([9] * 8)
    three = {"SRC_A": data, "SRC_B": data + 8, "SRC_C": data + 16}
    rig.submit(
        packet(pm4.CP_MEM_TO_MEM, DOUBLE=1, DST=out, **three)
        + packet(pm4.CP_MEM_TO_MEM, words=7, NEG_B=1, DST=out + 8, SRC_A=data + 8, SRC_B=data + 16)
        + packet(pm4.CP_MEMCPY, DWORDS=3, SRC=data + 8, DST=out + 16)
    )
    assert rig.words(out, 8) == [5, 1, ALL - 3, 9, 1, 0, 5, 9]


def test_registers_go_through_memory_and_arithmetic(rig):
    data, out = rig.place([0xF00000FF, 2]), rig.place([0, 0])
    rig.submit(
        packet(pm4.CP_MEM_TO_REG, REG=SCRATCH, CNT=2, SRC=data)
        + packet(pm4.CP_REG_RMW, DST_REG=SCRATCH, SRC0=0xF000000F, ROTATE=8, SRC1=SCRATCH + 1, SRC1_IS_REG=1)
        + packet(pm4.CP_REG_RMW, DST_REG=SCRATCH + 1, SRC0=ALL, SRC1=ALL, SRC1_ADD=1)
        + packet(pm4.CP_REG_TO_MEM, REG=SCRATCH, CNT=2, DEST=out)
    )
    assert rig.words(out, 2) == [0xFF2, 1]


def test_events_and_the_counter_store(rig):
    out, before = rig.place([7] * 6), always_on_counter()
    rig.submit(
        event(pm4.CACHE_FLUSH_TS, out, 5)
        + event(pm4.RB_DONE_TS, out + 8, TIMESTAMP=1)
        + packet(pm4.CP_REG_TO_MEM, REG=a6xx.CP_ALWAYS_ON_COUNTER.offset, DEST=out + 16, **{"64B": 1})
    )
    assert rig.words(out, 2) == [5, 7]
    assert before <= rig.space.load64(out + 8) <= rig.space.load64(out + 16) <= always_on_counter()


@pytest.mark.parametrize(
    ("function", "reference", "mask", "signed", "holds"),
    [
        (pm4.WRITE_GE, 1, ALL, 0, True),
        (pm4.WRITE_GE, 1, ALL, 1, False),
        (pm4.WRITE_LT, 0, ALL, 1, True),
        (pm4.WRITE_EQ, 5, 0xFF, 0, True),
        (pm4.WRITE_NE, 5, 0xFF, 0, False),
        (pm4.WRITE_GT, 5, 0xFF, 0, False),
        (pm4.WRITE_LE, 5, 0xFF, 0, True),
    ],
)
def test_comparisons(rig, function, reference, mask, signed, holds):
    test = {"FUNCTION": function, "SIGNED_COMPARE": signed, "REF": reference, "MASK": mask}
    word, out = {"POLL": pm4.POLL_MEMORY, "POLL_ADDR": rig.place([0x80000005])}, rig.place()
    rig.submit(packet(pm4.CP_COND_WRITE5, **test, **word, WRITE_MEMORY=1, WRITE_ADDR=out, WRITE_DATA=1))
    assert rig.words(out) == [holds]


@pytest.mark.parametrize(("flag", "then", "runs"), [(1, 3, True), (0, 3, False), (1, 6, False), (1, ALL, True)])
def test_cond_exec(rig, flag, then, runs):
    data, out = rig.place([flag, then]), rig.place([0, 0])
    guard = packet(pm4.CP_COND_EXEC, BOOL_ADDR=data, TIMESTAMP_ADDR=data + 4, ACTIVE_TIMESTAMP=5, DWORDS=4)
    rig.submit(guard + store(out, 1) + store(out + 4, 1))
    assert rig.words(out, 2) == [runs, 1]


@pytest.mark.parametrize("kind", ["CP_WAIT_REG_MEM", "CP_WAIT_MEM_GTE", "stop"])
def test_a_wait_holds_the_queue(rig, kind):
    signal, out, ends = rig.place([ALL if kind == "CP_WAIT_MEM_GTE" else 1]), rig.place(), []
    waits = wait(signal, pm4.WRITE_GE, 2)
    if kind == "CP_WAIT_MEM_GTE":
        waits = packet(pm4.CP_WAIT_MEM_GTE, POLL_ADDR=signal, REF=2)

    def run():
        try:
            rig.submit(waits + store(out, 1))
        except Stopped:
            ends.append("stopped")

    (thread := threading.Thread(target=run, daemon=True)).start()
    while rig not in rig.fabric.waiting and thread.is_alive():
        time.sleep(0.001)
    assert rig.words(out) == [0]
    rig.stop() if kind == "stop" else rig.space.store32(signal, 2)
    thread.join(10)
    assert (rig.words(out), ends) == (([0], ["stopped"]) if kind == "stop" else ([1], []))
