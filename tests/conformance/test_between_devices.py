"""Each device with another's host buffers and signals, and with its failures."""

import itertools
import threading

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from tests.conformance.kernels import WORDS, add, assert_works, filled, holding, launch, words
from tests.machines import DEVICES

NBYTES = 4 * WORDS
KINDS = ["cpu", *(name for name in ("amd:0", "amd:2", "nv:0", "nv:4", "cuda:0", "qcom:0") if name in DEVICES)]
"""One device for each way of getting and mapping host memory."""
UNMAPPED = np.uint64(0x7000_0000)


@pytest.fixture
def other(device):
    """Of another driver."""
    return bg.device("amd:0" if device.name.startswith(("nv", "cuda")) else "nv:0")


@pytest.mark.parametrize("name", KINDS, ids=DEVICES.get)
def test_host_buffers_and_signals_of_any_device_are_in_reach(device, name):
    owner = bg.device(name)
    source, target = holding(owner, range(WORDS), host=True), owner.alloc(NBYTES, host=True)
    own, gate, done = device.alloc(NBYTES), owner.signal(), owner.signal()
    device.submit(device.commands().wait(done, 1).copy(target, own))
    device.submit(device.commands("copy").wait(gate, 1).copy(own, source).signal(done, 1))
    assert done.value == 0
    gate.set(1)
    assert words(target) == list(range(WORDS))


def test_devices_take_turns_across_2_to_the_32(device, other, kind):
    values = [7, 2**32 - 1, 2**32, 2**32 + 5, 2**33 + 1, 2**34 + 2, 2**63, 2**64 - 1]
    for signal in (device.signal(), other.signal()):
        log = device.alloc(NBYTES, host=True)
        log.write(np.zeros(WORDS, np.uint32))
        sides = {device: device.commands(kind), other: other.commands(kind)}
        marks = [holding(device, [value % 1000], host=True) for value in values[1:]]
        for turn, (before, after) in enumerate(itertools.pairwise(values)):
            commands = sides[(device, other)[turn % 2]].wait(signal, before)
            commands.copy(log[4 * turn + 4 : 4 * turn + 8], log[:4]).copy(log[:4], marks[turn]).signal(signal, after)
        last = [each.submit(commands) for each, commands in sides.items()]
        signal.set(values[0])
        signal.wait(values[-1], 30)
        for submission in last:
            submission.wait(30)
        assert words(log)[1:8] == [0] + [value % 1000 for value in values[1:-1]]


def test_a_freed_buffer_outlives_another_devices_work(device, other):
    source, target, gate = holding(device, range(WORDS), host=True), filled(other), other.signal()
    commands = other.commands("copy").wait(gate, 1).copy(target, source)
    other.submit(commands)
    address = source.address
    source.free()
    assert address not in [buffer.address for buffer in [device.alloc(NBYTES, host=True) for _ in range(4)]]
    with pytest.raises(bg.Error, match="was freed"):
        other.submit(commands)
    gate.set(1)
    assert words(target) == list(range(WORDS))


def test_write_waits_for_another_devices_work(device, other):
    source, target, gate = holding(device, [1] * WORDS, host=True), filled(other), other.signal()
    other.submit(other.commands("copy").wait(gate, 1).copy(target, source))
    threading.Timer(0.02, gate.set, [1]).start()
    source.write(np.zeros(WORDS, np.uint32))
    assert words(target) == [1] * WORDS


def test_a_timeout_fails_those_who_wait_for_its_work(device, other):
    never, ready = other.signal(), device.signal()
    stuck = other.submit(other.commands().wait(never, 1).signal(ready, 1))
    waiting = device.submit(device.commands().wait(ready, 1))
    with pytest.raises(bg.DeviceTimeout):
        stuck.wait(0.01)
    assert_works(device)
    for wait in (waiting.wait, lambda seconds: ready.wait(1, seconds)):
        with pytest.raises(bg.DeviceTimeout, match=f"^{other}: no progress for 0.01 s"):
            wait(60)
    assert_works(other)


def test_progress_on_the_awaited_device_counts(monkeypatch):
    a, b = bg.device("amd:0"), bg.device("nv:0")
    gate, ready = a.signal(), b.signal()
    a.submit(a.commands().wait(gate, 12).signal(ready, 1))
    waiting = b.submit(b.commands().wait(ready, 1))

    # Time moves only with the gate: 12 s in all, against a timeout of 3.
    monkeypatch.setattr(b.host.clock, "now", lambda: gate.load())
    monkeypatch.setattr(waiting.queue, "sleep", lambda *_: gate.set(min(gate.load() + 1, 12)))
    waiting.wait(3)


def faulting(device):
    commands, out = device.commands(), filled(device)
    return launch(commands, add, out, UNMAPPED, 1)


@pytest.mark.parametrize("name", ["amd:0", "amd:1", "nv:0", "cuda:0"])
def test_a_fault_reaches_the_end_of_a_chain_of_waits(name):
    with machine.mocked("gfx1100,gfx1100:pci,sm_89", "cus=4"):
        culprit = bg.device(name)
        second, third = [bg.device(each) for each in ("amd:1", "nv:0", "amd:0") if each != name][:2]
        first_done, second_done, shared = second.signal(), third.signal(), holding(second, [3] * WORDS, host=True)
        last = third.submit(third.commands("copy").wait(second_done, 1))
        middle = second.submit(second.commands().wait(first_done, 1).signal(second_done, 1))
        commands = faulting(culprit).barrier().copy(culprit.alloc(NBYTES), shared).signal(first_done, 1)
        broken = culprit.submit(commands)
        with pytest.raises(bg.DeviceFault, match=f"^{name}: .*'add'"):
            last.wait(60)
        assert_works(second)
        assert_works(third)
        for submission in (middle, broken):
            with pytest.raises(bg.DeviceFault, match=f"^{name}: "):
                submission.wait(60)
        assert words(shared) == [3] * WORDS


def test_a_card_that_falls_off_the_bus_fails_those_who_wait_for_it():
    with machine.mocked("gfx1100:pci,sm_89", ""):
        lost, healthy = bg.device("amd:0"), bg.device("nv:0")
        never, ready = healthy.signal(), healthy.signal()
        lost.submit(lost.commands().wait(never, 1).signal(ready, 1))
        waiting = healthy.submit(healthy.commands().wait(ready, 1))
        lost.host.cards[0].config.on_bus = False
        with pytest.raises(bg.DeviceUnavailable, match=r"^amd:0: "):
            waiting.wait(60)
        assert_works(healthy)


def test_threads_that_hold_their_queues_do_not_deadlock_on_each_others_faults():
    """Each submits a third replay, which blocks with its queue locked, while it waits for the other card."""
    with machine.mocked("sm_89*2", ""):
        devices = [bg.device("nv:0"), bg.device("nv:1")]
        signals, gate, outcomes = [device.signal() for device in devices], devices[0].signal(), []

        def replay(device, awaited):
            commands = device.commands("copy").wait(awaited, 1)
            commands.copy(commands.parameter(NBYTES), filled(device))
            try:
                for submission in [device.submit(commands, [device.alloc(NBYTES)]) for _ in range(3)]:
                    submission.wait(60)
            except bg.DeviceFault as fault:
                outcomes.append(fault)

        for device, signal in zip(devices, signals, strict=True):
            out = filled(device)
            device.submit(launch(device.commands().wait(gate, 1), add, out, UNMAPPED, 1).signal(signal, 1))
        threads = [
            threading.Thread(target=replay, args=pair, daemon=True) for pair in zip(devices, signals[::-1], strict=True)
        ]
        for thread in threads:
            thread.start()
        while not all(len(device.queue("copy").in_flight) == 2 for device in devices):
            threads[0].join(0.001)
        gate.set(1)
        for thread in threads:
            thread.join(60)
        assert len(outcomes) == 2
        for device in devices:
            device.healthy()
            assert_works(device)
