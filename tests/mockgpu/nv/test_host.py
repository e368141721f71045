"""The GPFIFO, method headers, and the host's own methods."""

import struct
import time

import pytest

from baregpu.autogen import nv_c86f as host
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.failures import Xid
from tests.mockgpu.nv.rig import (
    COMPUTE,
    COPY,
    END_SEGMENT,
    ENTRIES,
    GP_GET,
    GP_PUT,
    IMMEDIATE,
    INC,
    NON_INC,
    ONE_INC,
    call,
    halves,
    header,
    semaphore,
    until,
)

A_WHILE = 0.05
ADD = {"operation": "REDUCTION", "REDUCTION": "IADD", "REDUCTION_FORMAT": "UNSIGNED"}


@pytest.mark.parametrize(("chip", "reported"), [("sm_86", 20 % ENTRIES), ("sm_90", 20 % ENTRIES), ("sm_120", 0)])
def test_the_gpfifo_wraps_and_only_older_chips_report_gp_get(make_rig, chip, reported):
    rig = make_rig(chip)
    counter = rig.alloc(8)
    for _ in range(4):
        rig.run(*[semaphore(counter, 1, **ADD)] * 5)
    assert (rig.space.load64(counter), rig.userd[GP_GET]) == (20, reported)


def test_work_needs_the_doorbell_and_an_enabled_channel(rig):
    flag = rig.alloc(8)
    rig.queue(semaphore(flag, 1))
    time.sleep(A_WHILE)
    rig.channel.disable()
    rig.channel.ring()
    time.sleep(A_WHILE)
    assert rig.space.load64(flag) == 0
    rig.channel.enable()
    until(lambda: rig.space.load64(flag) == 1)
    rig.channel.poll_doorbell()
    rig.queue(semaphore(flag, 2))
    until(lambda: rig.space.load64(flag) == 2)


def test_each_kind_of_header(rig):
    counter = rig.alloc(8)
    *setup, execute = semaphore(counter, 1, **ADD)
    rig.run(
        [*setup, execute, 0, header(INC, 0, host.ILLEGAL, 0)],
        [header(IMMEDIATE, 0, host.SEM_PAYLOAD_LO, 10), header(NON_INC, 0, host.SEM_EXECUTE, 3), *[execute] * 3],
        [header(ONE_INC, 0, host.SEM_PAYLOAD_HI, 3), 1, execute, execute, END_SEGMENT << 29, *call(0, host.ILLEGAL, 0)],
        [1 << 16 | 2 << 4, *call(0, host.ILLEGAL, 0), 1 << 16 | 1 << 4],  # For another subdevice, and then this one
    )
    assert rig.space.load64(counter) == 1 + 30 + 2 * (1 << 32 | 10)


def test_a_methods_data_may_go_on_in_the_next_segment(rig):
    flag = rig.alloc(8)
    words = semaphore(flag, 7)
    rig.run(words[:1], words[1:3], words[3:])
    assert rig.space.load64(flag) == 7


def test_hopper_reaches_segments_beyond_40_bits_and_ampere_does_not(make_rig):
    hopper, ampere = make_rig("sm_90"), make_rig("sm_86")
    flag = hopper.alloc(8)
    words = semaphore(flag, 7)
    hopper.alloc(struct.pack("<6I", *words), address=3 << 40 | 0x1000)
    for rig in (hopper, ampere):
        rig.entry(4 << 32 | 3 << 8)
        rig.entry(0x1000 | len(words) << 42)
    hopper.run()
    assert hopper.space.load64(flag) == 7
    assert "opcode 4" in ampere.refusal().text


@pytest.mark.parametrize(
    ("operation", "size", "payload", "blocked", "passing"),
    [
        ("ACQUIRE", "64BIT", 1 << 40, 0, 1 << 40),
        ("ACQ_STRICT_GEQ", "64BIT", 1 << 32, (1 << 32) - 1, 1 << 63),
        ("ACQ_CIRC_GEQ", "32BIT", 0xFFFFFFF0, 0xFFFFFF00, 3),
        ("ACQ_AND", "32BIT", 4, 3, 6),
        ("ACQ_NOR", "32BIT", 0xFFFFFFFE, 1, 2),
    ],
)
def test_an_acquire_stalls_until_another_channel_releases(make_rig, operation, size, payload, blocked, passing):
    rig = make_rig()
    other = make_rig(compute=False, beside=rig)
    signal, flag = rig.alloc(struct.pack("<Q", blocked)), rig.alloc(8)
    rig.start(semaphore(signal, payload, operation, PAYLOAD_SIZE=size) + semaphore(flag, 1))
    until(lambda: rig.fabric.waiting)
    assert rig.space.load64(flag) == 0
    other.run(semaphore(signal, passing))
    until(lambda: rig.space.load64(flag) == 1)


def test_a_stalled_channel_stops_without_a_failure(rig):
    rig.start(semaphore(rig.alloc(8), 1, "ACQUIRE"))
    until(lambda: rig.fabric.waiting)
    rig.channel.stop()
    rig.channel.join()
    assert not rig.fabric.waiting and not rig.failures


def test_releases_write_4_8_or_16_bytes(rig):
    place, before = rig.alloc(b"\xff" * 48), timer_nanoseconds()
    rig.run(
        semaphore(place, 5 << 32 | 1, PAYLOAD_SIZE="32BIT"),
        semaphore(place + 8, 5 << 32 | 2),
        semaphore(place + 16, 5 << 32 | 3, PAYLOAD_SIZE="32BIT", RELEASE_TIMESTAMP="EN"),
        call(0, host.SEMAPHOREA, *halves(place + 32), 4, host.SEMAPHORED.encode(OPERATION="RELEASE")),
    )
    short, wide, stamped, first, old, second = struct.unpack("<6Q", rig.space.read(place, 48))
    assert (short, wide, stamped, old) == (0xFFFFFFFF00000001, 5 << 32 | 2, 3, 4)
    assert before <= first <= second <= timer_nanoseconds()


@pytest.mark.parametrize(
    ("reduction", "form", "old", "payload", "new"),
    [
        ("IMIN", "SIGNED", 5, 0xFFFFFFFF, 0xFFFFFFFF),
        ("IMIN", "UNSIGNED", 5, 0xFFFFFFFF, 5),
        ("IXOR", "SIGNED", 5, 3, 6),
        ("INC", "UNSIGNED", 4, 5, 5),
        ("INC", "UNSIGNED", 5, 5, 0),
        ("DEC", "UNSIGNED", 0, 5, 5),
    ],
)
def test_reductions(rig, reduction, form, old, payload, new):
    place = rig.alloc(struct.pack("<I", old))
    rig.run(semaphore(place, payload, "REDUCTION", PAYLOAD_SIZE="32BIT", REDUCTION=reduction, REDUCTION_FORMAT=form))
    assert rig.space.load32(place) == new


@pytest.mark.parametrize(("waits", "last"), [("EN", 1), ("DIS", 2)])
def test_a_release_that_does_not_wait_for_idle_overtakes_the_engine(rig, waits, last):
    place = rig.alloc(8)
    rig.run(rig.transfer(place, rig.alloc(struct.pack("<Q", 2)), 8) + semaphore(place, 1, RELEASE_WFI=waits))
    assert rig.space.load64(place) == last


def test_interrupts_barriers_and_the_reference(rig):
    barrier = call(0, host.MEM_OP_A, 0, 0, 0, host.MEM_OP_D.encode(OPERATION="MEMBAR"))
    rig.run(barrier + call(0, host.NON_STALL_INTERRUPT, 0) + call(0, host.SET_REFERENCE, 77))
    assert rig.interrupts == [None] and rig.userd[0x48 // 4] == 77


@pytest.mark.parametrize(
    ("words", "xid", "text"),
    [
        (call(0, host.ILLEGAL, 0), Xid.PBDMA_ERROR, "in ILLEGAL"),
        (call(0, 0xF0, 0), Xid.PBDMA_ERROR, "method 0xf0"),
        ([2 << 29 | 1 << 18], Xid.PBDMA_ERROR, "obsolete"),
        ([6 << 29], Xid.PBDMA_ERROR, "no header"),
        (call(COMPUTE, 0x3FFC, 0, 0), Xid.PBDMA_ERROR, "beyond the last method"),
        (call(5, 0x100, 0), Xid.PBDMA_ERROR, "software methods"),
        (call(0, 0x100, 0), Xid.PBDMA_ERROR, "a graphics class"),
        (call(0, host.SEM_ADDR_HI, 1 << 8), Xid.PBDMA_ERROR, "which no field holds"),
        (call(0, host.MEM_OP_D, OPERATION="MMU_TLB_INVALIDATE"), Xid.PBDMA_ERROR, "privileged"),
        (semaphore(0x1004, 0), Xid.PBDMA_ERROR, "not aligned to its 8 bytes"),
        (semaphore(0x1008, 0, RELEASE_TIMESTAMP="EN"), Xid.PBDMA_ERROR, "not aligned to its 16 bytes"),
        (semaphore(0x1000, 0, "REDUCTION", REDUCTION="IADD"), Xid.PBDMA_ERROR, "no signed 64-bit reduction ADD"),
        (semaphore(0x1000, 0, 7), Xid.PBDMA_ERROR, "OPERATION=7"),
        (semaphore(0x1000, 0), Xid.MMU_FAULT, "write fault at 0x1000"),
        (call(COMPUTE, host.SET_OBJECT, 0xCBC0), Xid.GR_CLASS_ERROR, "has class 0xc9c0, not 0xcbc0"),
        (call(COMPUTE, 0x2000, 0), Xid.GR_CLASS_ERROR, "clc9c0.h, or the mock does not model it, in method 0x2000"),
        (call(COPY, 0x2000, 0), Xid.COPY_ERROR, "clc7b5.h"),
    ],
)
def test_bad_methods_stop_the_channel(make_rig, words, xid, text):
    rig = make_rig("sm_89")
    flag = rig.alloc(8)
    failure = rig.refusal(words + semaphore(flag, 1))
    assert failure.xid == xid and text in failure.text
    assert rig.space.load64(flag) == 0


@pytest.mark.parametrize(
    ("entry", "text"),
    [(1 << 32, "ILLEGAL"), (1 << 42 | (1 << 40) - 4, "end of its 40 bits"), (1 << 42 | 0x5000, "read fault at 0x5000")],
)
def test_bad_entries(rig, entry, text):
    rig.entry(entry)
    failure = rig.refusal()
    assert text in failure.text and "GPFIFO entry 0" in failure.text


def test_gp_put_must_lie_in_the_gpfifo(rig):
    rig.userd[GP_PUT] = ENTRIES
    assert "GP_PUT is 8" in rig.refusal().text


def test_an_engine_needs_its_object(rig):
    rig.classes.remove(0xCBC0)
    assert "0xcbc0, of which the channel has no object" in rig.refusal(call(COMPUTE, host.SET_OBJECT, 0xCBC0)).text
