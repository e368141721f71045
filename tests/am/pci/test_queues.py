"""Hardware queues, interrupts, and recovery."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import baregpu as bg
from baregpu.autogen import amd_ih
from baregpu.core.units import KIB
from baregpu.drivers.am.pci.hubs import GfxHub
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.queue import Queue
from tests.am.kernels import ENDLESS, load, words
from tests.am.pci.machines import assert_computes, counters, store
from tests.am.pci.test_memory import at

NOWHERE = 0x123456000


def hang(card):
    flag = card.alloc(4)
    flag.write(np.uint32(0))
    return card.submit(card.commands().dispatch(load(card, ENDLESS, "endless"), [flag], (1, 1, 1), (1, 1, 1)))


@pytest.mark.parametrize("kind", ["compute", "copy"])
def test_every_hardware_queue_works_and_one_more_is_refused(card, kind):
    count = 8 if (card.chip.name, kind) == ("gfx1201", "compute") else 16
    queues = [card.create_queue(kind, 4 * KIB) for _ in range(count)]
    with pytest.raises(bg.Error, match=f"all {count} {kind} queues of the card are in use"):
        card.create_queue(kind)
    for _ in range(2):
        chain = card.signal()
        submissions = [card.submit(CommandBuffer(q).wait(chain, n).signal(chain, n + 1)) for n, q in enumerate(queues)]
        submissions[-1].wait(30)
        assert chain.value == count
        with pytest.raises(bg.DeviceTimeout):
            card.submit(CommandBuffer(queues[-1]).wait(card.signal(), 1)).wait(0.02)


@pytest.mark.parametrize("options", ["", "iommu"])
def test_faults_are_decoded_and_the_next_kernel_works(machines, options):
    card = machines.open(options)
    kept = card.alloc(4)
    kept.write(np.uint32(41))
    loads = counters(card).firmware_loads
    for number in range(2):
        address = NOWHERE + number * 0x1000
        with pytest.raises(
            bg.DeviceFault, match=rf"{address:#x}, which is not mapped \(write by TCP.*'store'"
        ) as fault:
            store(card, np.uint64(address + 8)).wait(30)
        assert fault.value.address == address
        assert_computes(card)
    with pytest.raises(bg.DeviceFault, match=r"read by SDMA\d"):
        card.submit(card.commands("copy").copy(card.alloc(4), at(card, NOWHERE, 4))).wait(30)
    assert_computes(card)
    assert words(kept) == [41]
    assert (counters(card).firmware_loads, counters(card).resets) == (loads, 0)


def test_the_report_keeps_what_a_recovery_wipes(card):
    with pytest.raises(bg.DeviceFault):
        store(card, np.uint64(NOWHERE)).wait(30)
    before, now = "\n".join(card.report()).split("\nNow:")
    evidence = f"GCVM_L2_PROTECTION_FAULT_ADDR_LO32 = {NOWHERE >> 12:#010x}"
    assert evidence in before.partition("GFX hub:")[2]
    assert "compute queue 0: CP_HQD_ACTIVE = 0x00000001" in now
    assert "cannot be read" not in before + now


def test_a_bad_command_is_reported_through_the_interrupt_ring(card):
    queue = card.queue("compute")
    queue.ring.write(struct.pack("<II", 0xC000FF00, 0))
    with pytest.raises(bg.DeviceFault, match="a command that the compute queue does not know"):
        card.submit(card.commands()).wait(30)
    assert_computes(card)


def test_the_interrupt_ring_may_overflow_and_still_reports(machines, monkeypatch):
    monkeypatch.setattr(amd_ih, "IH_RING_SIZE", 4 * KIB)
    card = machines.open("iommu")
    commands, timeline = card.commands(), card.queue("compute").timeline
    for _ in range(300):
        last = card.submit(commands)
    card.host.clock.wait_until(lambda: timeline.value == last.value, seconds=30, what="the work")
    assert card.transport.gpu.chip.block("OSSSYS").field("IH_RB_WPTR", "RB_OVERFLOW")
    assert card.poll_fault() is None
    test_a_bad_command_is_reported_through_the_interrupt_ring(card)


@pytest.mark.parametrize("notice", [lambda submission, _: submission.wait(30), lambda _, out: out.read()])
def test_a_fault_is_raised_even_if_its_kernel_ran_to_the_end(card, monkeypatch, notice):
    """As on silicon, where the access goes to a dummy page. The mock stops such a kernel."""
    out = card.alloc(4, host=True)
    submission = store(card, out)
    Queue.wait_for(submission.queue, submission.value)
    faults = [bg.DeviceFault("a late fault")]
    monkeypatch.setattr(GfxHub, "may_have_fault", lambda hub: bool(faults))
    monkeypatch.setattr(GfxHub, "fault", lambda hub: faults.pop() if faults else None)
    with pytest.raises(bg.DeviceFault, match="a late fault"):
        notice(submission, out)
    assert_computes(card)


@pytest.mark.parametrize("options", ["", "iommu"])
def test_the_next_kernel_works_after_a_hang(machines, options):
    card = machines.open(options)
    assert_computes(card)  # the idle queues have moved on from their start
    with pytest.raises(bg.DeviceTimeout, match="'endless'"):
        hang(card).wait(0.1)
    assert_computes(card)
    assert counters(card).refusals == 0


def test_a_queue_that_will_not_stop_ends_dma_and_the_next_process_resets(machines, tmp_path):
    card = machines.open_on(machines.host(f"state={tmp_path},fault=stuck-queue", doomed=True))
    submission = hang(card)
    with pytest.raises(bg.DeviceUnavailable, match=r"did not recover.*restart the process"):
        submission.wait(0.1)
    assert "command 0x0402" in "\n".join(card.report()).partition("\nNow:")[2]  # memory, and no bus mastering
    machines.end_processes()
    card = machines.open(f"state={tmp_path}")
    assert counters(card).resets == 1
    assert_computes(card)


def test_threads_share_the_interrupt_and_the_page_tables(machines):
    card = machines.open("iommu")
    assert_computes(card)

    def work(number):
        for turn in range(10):
            out = card.alloc(256 * KIB * number)
            store(card, out, turn).wait(30)
            assert words(out[:4]) == [turn]
            card.drop_caches()

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, range(1, 5)))
    assert card.transport.gpu.function.interrupt_count > 0
    assert counters(card).refusals == 0
