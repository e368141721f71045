"""Queues in registers: their doorbells, their interrupts, and the ways to stop them."""

import struct

import pytest

from tests.mockgpu.card.rig import DATA, IH_POINTER, PAGE, READ, VALID, ComputeQueue, CopyQueue
from tests.mockgpu.client import (
    dispatch,
    eventually,
    halves,
    program,
    release_mem,
    sdma_poll,
    settle,
    wait_reg_mem,
)
from tests.mockgpu.test_dispatch import ENDLESS, STORE_IDS

CODE, BUFFER = 0x1_0000_0000, 0x2_0000_0000
DRAIN, RESET_WAVES = 1, 2
END_OF_PIPE, TRAP = (0x14, 0xB5), (0xA, 0x31)


def launch(rig, words, address=BUFFER):
    rig.put(DATA, struct.pack(f"<{len(words)}I", *words))
    rig.map(CODE, DATA)
    rig.map(BUFFER, DATA + PAGE)
    return program(CODE, halves(address), (32, 1, 1)) + dispatch()


def interrupt(queue, context=0):
    return release_mem(queue.signal + 8, 1, int_sel=2, context=context)


def start_endless_kernel(rig):
    queue = ComputeQueue(rig)
    queue.push(launch(rig, ENDLESS))
    settle()
    assert rig.read("CP_STAT") and not queue.done()
    return queue


def test_a_kernel_faults_and_after_a_reset_of_its_queue_the_next_one_runs(rig):
    queue = ComputeQueue(rig)
    assert "global_store_b32" in queue.fails(launch(rig, STORE_IDS, BUFFER + PAGE))
    assert rig.fault_status()["CID"] == 8
    rig.write("CP_HQD_DEQUEUE_REQUEST", DRAIN)
    assert rig.read("CP_HQD_ACTIVE") and "never drains" in rig.log
    rig.write("CP_HQD_DEQUEUE_REQUEST", RESET_WAVES)
    assert not rig.read("CP_HQD_ACTIVE") and not queue.done()
    ComputeQueue(rig).run(launch(rig, STORE_IDS))
    assert rig.word(DATA + PAGE + 4 * 31) == 31


def test_code_needs_the_execute_bit(rig):
    packets = launch(rig, STORE_IDS)
    rig.map(CODE, DATA, flags=READ | VALID)
    assert "execute fault" in ComputeQueue(rig).fails(packets)
    assert (rig.fault_status()["CID"], rig.fault_status()["PERMISSION_FAULTS"]) == (9, 8)


@pytest.mark.parametrize(
    "reset",
    [
        lambda rig: rig.write("SPI_COMPUTE_QUEUE_RESET", 1),
        lambda rig: rig.write("CP_HQD_DEQUEUE_REQUEST", RESET_WAVES),
        lambda rig: [rig.write("GRBM_SOFT_RESET", SOFT_RESET_CPC=on) for on in (1, 0)],
        lambda rig: rig.mec_entry(),
    ],
    ids=["SPI", "waves", "soft", "pipe"],
)
def test_only_a_reset_ends_an_endless_kernel(rig, reset):
    queue = start_endless_kernel(rig)
    rig.write("CP_HQD_DEQUEUE_REQUEST", DRAIN)
    rig.write("CP_HQD_ACTIVE", 0)
    assert rig.read("CP_HQD_ACTIVE")
    reset(rig)
    assert (rig.read("CP_HQD_ACTIVE"), rig.read("CP_STAT"), queue.done()) == (0, 0, False)
    ComputeQueue(rig).run()
    assert rig.card.counters.resets == 0


def test_a_stuck_queue_takes_a_mode1_reset(cold):
    rig = cold(options="fault=stuck-queue").boot()
    start_endless_kernel(rig)
    rig.write("CP_HQD_DEQUEUE_REQUEST", RESET_WAVES)
    rig.mec_entry()
    assert rig.read("CP_HQD_ACTIVE")
    rig.mode1_reset()
    ComputeQueue(rig.boot()).run()


def test_a_waiting_queue_drains_and_shows_how_far_it_got(rig):
    queue = ComputeQueue(rig)
    queue.run()
    finished = queue.written
    queue.push(wait_reg_mem(queue.signal, 100))
    eventually(lambda: rig.word(queue.ring + PAGE) == finished and rig.read("CP_HQD_PQ_WPTR_LO") == queue.written)
    rig.write("CP_HQD_DEQUEUE_REQUEST", DRAIN)
    assert (rig.read("CP_HQD_ACTIVE"), rig.read("CP_HQD_PQ_RPTR")) == (0, finished)
    rig.put(queue.ring + PAGE + 8, struct.pack("<I", 100))
    rig.write("CP_HQD_ACTIVE", 1)
    eventually(queue.done)


def test_queue_registers_follow_the_selection(rig):
    first, second = ComputeQueue(rig, 0), ComputeQueue(rig, 1)
    rig.select(queue=0)
    assert rig.read("CP_HQD_PQ_DOORBELL_CONTROL", "DOORBELL_OFFSET") * 4 == first.doorbell
    rig.write("CP_HQD_PQ_BASE", 1)
    assert "while compute queue 1.0.0 is active" in rig.log
    rig.write("CP_HQD_DEQUEUE_REQUEST", DRAIN)
    second.run(plain=True)
    rig.select(me=0)
    rig.write("CP_HQD_ACTIVE", 1)
    assert "selects 0.0.0, which is no compute queue" in rig.log
    ComputeQueue(rig, 2, pipe=1)
    assert "never got RS64_MEC_P1_STACK" in rig.log


def test_a_halted_engine_pauses_its_queues(rig):
    queue = ComputeQueue(rig, NO_UPDATE_RPTR=1)
    rig.update("CP_MEC_RS64_CNTL", MEC_HALT=1)
    queue.push()
    settle()
    assert not queue.done()
    rig.mec_run()
    eventually(queue.done)
    settle()
    assert rig.word(queue.ring + PAGE) == 0


def test_a_copy_queues_doorbell_must_lie_in_its_ports_range(rig):
    rig.update("S2A_DOORBELL_ENTRY_2_CTRL", S2A_DOORBELL_PORT2_RANGE_OFFSET=0x100)
    queue = CopyQueue(rig)
    queue.push(plain=True)
    rig.expect("word 0x200 is outside the range")
    assert not queue.done()
    rig.doorbell_ports()
    queue.run()


@pytest.mark.parametrize(
    "reset",
    [
        lambda rig: rig.write("SDMA0_QUEUE_RESET_REQ", 1),
        lambda rig: [rig.write("GRBM_SOFT_RESET", SOFT_RESET_SDMA0=on) for on in (1, 0)],
    ],
)
def test_a_copy_queue_in_an_endless_poll_takes_a_reset(cold, chip, reset):
    rig = cold(chip).boot()
    queue = CopyQueue(rig)
    queue.push(sdma_poll(queue.signal, 100))
    eventually(lambda: rig.host.fabric.waiting)
    rig.update("SDMA0_QUEUE0_RB_CNTL", RB_ENABLE=0)
    assert not rig.read("SDMA0_QUEUE0_CONTEXT_STATUS", "IDLE")
    CopyQueue(rig)
    assert "stuck in a packet" in rig.log
    reset(rig)
    CopyQueue(rig).run()


def test_completions_reach_the_ring_if_they_are_enabled(cold, chip):
    rig = cold(chip).boot()
    compute, copy = ComputeQueue(rig, 2), CopyQueue(rig)
    compute.run(interrupt(compute, 7))
    copy.run([6, 9])
    rig.write("CP_ME1_PIPE0_INT_CNTL", 0)
    rig.write("SDMA0_CNTL", 0)
    compute.run(interrupt(compute))
    copy.run([6, 0])
    assert rig.events() == [(*END_OF_PIPE, 0x24, 1, 7, 0), (*TRAP, 0, 1, 9, 0)]
    assert rig.word(IH_POINTER) == 64


def test_bad_packets_and_instructions_raise_their_interrupts(rig):
    ComputeQueue(rig, 0).fails([0xC000FF00, 0])
    ComputeQueue(rig, 1).fails(launch(rig, [0xFFFFFFFF, 0xFFFFFFFF]))
    assert [event[1] for event in rig.events()] == [0xB7, 0xEF]


def test_an_event_without_a_ring_is_lost(cold):
    queue = ComputeQueue(cold().boot(skip=["interrupt_ring"]))
    queue.run(interrupt(queue))
    assert "CP_EOP_INTERRUPT is lost" in queue.rig.log


def test_the_ring_overflows(rig):
    rig.interrupt_ring(size=5)
    queue = ComputeQueue(rig)
    queue.run(interrupt(queue) * 3)
    assert not rig.read("IH_RB_WPTR", "RB_OVERFLOW")
    queue.run(interrupt(queue))
    assert rig.word(IH_POINTER) == rig.read("IH_RB_WPTR") == 1
    rig.update("IH_RB_CNTL", WPTR_OVERFLOW_CLEAR=1)
    assert rig.read("IH_RB_WPTR") == 0


def test_an_msi_is_sent_once_until_the_read_pointer_rearms_it(cold):
    rig = cold(options="iommu").boot()
    function, memory = rig.function, rig.function.allocate_dma(PAGE)
    assert function.enable_interrupts()
    rig.interrupt_ring(MC_SPACE=2, RPTR_REARM=1, WPTR_WRITEBACK_ENABLE=0)
    rig.write_pair("IH_RB_BASE", memory.address() >> 8, "", "_HI")
    rig.write("S2A_DOORBELL_ENTRY_1_CTRL", 1 | 0x2F0 << 7 | 2 << 17)
    rig.write("IH_DOORBELL_RPTR", OFFSET=0x2F0, ENABLE=1)
    queue = ComputeQueue(rig)
    queue.run(interrupt(queue))
    seen = function.wait_for_interrupt(0, 5)
    assert seen and tuple(memory.mapping.view()[:2]) == END_OF_PIPE
    queue.run(interrupt(queue))
    assert function.wait_for_interrupt(seen, 0.02) == seen
    rig.doorbells.write32(4 * 0x2F0, 32)
    assert function.wait_for_interrupt(seen, 5) > seen
