"""Command buffers under a profile, on every driver."""

import threading
import time

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from baregpu.core.units import MIB
from baregpu.drivers.nv import methods
from baregpu.profiler import collector, session
from baregpu.profiler.timed import TimedRecording
from tests.conformance.kernels import FOREVER, WORDS, add, assert_works, filled, launch, loaded, spin, words


def chain(device, out, length):
    commands = device.commands()
    for _ in range(length):
        launch(commands, add, out, out, 1)
    return commands


def test_each_command_is_a_slice_on_its_queue_at_the_time_that_the_host_saw(device, profiled):
    host, data, ready = device.alloc(4 * WORDS, host=True), filled(device), device.signal()
    host.write(np.full(WORDS, 5, np.uint32))
    upload = device.commands("copy").fill(data, 0).copy(data, host).signal(ready, 1)
    compute = device.commands().wait(ready, 1)
    for _ in range(9):
        launch(compute, add, data, data, 1)
    compute.copy(host, data).finalise()
    with profiled:
        work = device.submit(compute)
        time.sleep(0.02)
        released = time.monotonic_ns()
        device.submit(upload)
        work.wait(30)
        done = time.monotonic_ns()
    assert words(host) == [14] * WORDS

    trace, place = profiled.trace, "host" if device.name == "cpu" else device.name
    tracks = {name: [each for each in trace.slices if each.track == name] for name in ("copy", "compute")}
    assert [each.name for each in tracks["copy"]] == ["fill", f"copy host to {place}", "signal"]
    assert [each.name for each in tracks["compute"]] == ["wait", *["add"] * 9, f"copy {place} to host"]
    assert [each.args["bytes"] for each in trace.of("copy")] == [4 * WORDS] * 2
    assert "flops" not in trace.of("kernel")[0].args
    assert trace.of("kernel")[0].args["source"] == "work = device.submit(compute)"
    origin, error = trace.metadata["start_monotonic_ns"], 2 * trace.metadata["clock_error_ns"][device.name] + 1000
    assert released - origin - error <= tracks["copy"][1].end <= tracks["compute"][0].end
    assert tracks["compute"][-1].end <= done - origin + error
    assert [(submit.track, first.name) for submit, first in sorted(trace.flows, key=lambda flow: flow[0].start)] == [
        ("MainThread", "wait"),
        ("MainThread", "fill"),
    ]
    mock = device.name != "cpu"
    labels = trace.metadata["mock"], "mock" in tracks["copy"][0].process, "MOCK" in profiled.table
    assert labels == (mock, mock, mock)


@pytest.mark.parametrize("name", ["cpu", "amd:0", "amd:4", "nv:0", "cuda:0"])
def test_time_goes_to_the_kernel_that_took_it(name, profiled):
    device = bg.device(name)
    out, commands = filled(device), device.commands()
    for steps in (1, 20_000_000 if name == "cpu" else 1_000_000, 1):
        launch(commands, spin, out, steps)
    device.submit(commands).wait()
    with profiled:
        for _ in range(3):
            device.submit(commands)
    durations = np.reshape([each.end - each.start for each in profiled.trace.of("kernel")], (3, 3))
    assert durations.min(axis=0).argmax() == 1


def test_timestamps_leave_a_chain_of_qmds_whole():
    device = bg.device("nv:0")
    timed = TimedRecording(chain(device, filled(device), 5).finalise(), None)
    assert timed.recording.image[: timed.recording.command_bytes].count(methods.LAUNCH[-8:]) == 1


def test_commands_that_are_queued_many_times_keep_the_times_of_each(engine, profiled):
    out, gate = filled(engine), engine.signal()
    commands = launch(engine.commands().wait(gate, 1), add, out, out, 1)
    with profiled:
        for _ in range(5):
            engine.submit(commands)
        gate.set(1)
    assert words(out) == [5] * WORDS
    assert len({each.end for each in profiled.trace.of("kernel")}) == 5


def test_threads_share_commands_and_devices_share_a_clock(profiled):
    devices = [bg.device(name) for name in ("amd:0", "nv:0", "cpu")]
    outs = [filled(device) for device in devices]
    chains = [chain(device, out, 2) for device, out in zip(devices, outs, strict=True)]

    def work():
        for commands in chains * 4:
            commands.device.submit(commands)

    with profiled:
        threads = [threading.Thread(target=work, name=f"worker {number}") for number in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [words(out)[0] for out in outs] == [24] * 3
    assert [len(profiled.trace.of("kernel", device.name)) for device in devices] == [24] * 3
    assert {each.track for each in profiled.trace.of("submit")} == {thread.name for thread in threads}


def test_a_copy_between_cards_names_both(profiled):
    with machine.mocked("gfx1100*2", ""):
        first, second = bg.device("amd:0"), bg.device("amd:1")
        source, target, done = filled(first, 3), filled(second), second.signal()
        consumer = launch(second.commands().wait(done, 1), add, target, target, 1)
        with profiled:
            second.submit(consumer)
            first.submit(first.commands("copy").copy(target, source).signal(done, 1))
        assert words(target) == [4] * WORDS
    (copy,), (kernel,) = profiled.trace.of("copy"), profiled.trace.of("kernel")
    assert (copy.name, copy.process) == ("copy amd:0 to amd:1", "amd:0 (mock gfx1100)")
    assert copy.end <= kernel.start + 2 * sum(profiled.trace.metadata["clock_error_ns"].values())


def test_the_counter_follows_memory_in_use(engine, profiled):
    engine.synchronize()
    before = engine.alloc(16 * MIB)
    with profiled:
        first, second = engine.alloc(4 * MIB), engine.alloc(8 * MIB)
        first.free()
        del second, before
    values = [value for _, value in profiled.trace.counters[engine.name, "memory in use"]]
    assert values[0] >= 16 * MIB
    assert [step // MIB for step in np.diff(values) if abs(step) >= MIB] == [4, 8, -4, -8, -16]


def test_a_profile_keeps_no_buffer_alive(profiled):
    device = bg.device("amd:0")
    with profiled:
        source, target = device.alloc(2 * MIB), device.alloc(2 * MIB)
        device.submit(device.commands("copy").copy(target, source)).wait()
        del source, target
    values = [value for _, value in profiled.trace.counters["amd:0", "memory in use"]]
    assert max(values) - values[-1] >= 4 * MIB


@pytest.mark.parametrize("card", ["gfx1100", "sm_89"])
@pytest.mark.parametrize("waits", [True, False])
def test_a_fault_is_raised_and_marks_its_kernel(card, waits, profiled):
    def run():
        device = bg.device()
        out = filled(device)
        work = device.submit(launch(launch(chain(device, out, 2), spin, np.uint64(0x123456000), 1), add, out, out, 1))
        if waits:
            work.wait(30)

    with pytest.raises(bg.DeviceFault), machine.mocked(card, ""), profiled:
        run()
    kernels = [(each.name, "unfinished" in each.args) for each in profiled.trace.of("kernel")]
    assert kernels == [("add", False), ("add", False), ("spin", True)]
    assert "had not ended with the profile: 2." in profiled.table


def test_cancelled_work_is_marked_and_later_work_follows_it(profiled):
    device = bg.device("amd:0")
    stuck = launch(device.commands(), spin, filled(device), FOREVER)
    with profiled:
        with pytest.raises(bg.DeviceTimeout):
            device.submit(stuck).wait(0.3)
        assert_works(device)
    assert [(each.name, "unfinished" in each.args) for each in profiled.trace.of("kernel")] == [
        ("spin", True),
        ("add", False),
    ]


def test_work_that_waits_beyond_the_end_is_not_cancelled(engine, profiled, monkeypatch):
    monkeypatch.setattr(session, "BRIEF_SECONDS", 0.05)
    out, gate = filled(engine), engine.signal()
    with profiled:
        work = engine.submit(launch(engine.commands().wait(gate, 1), add, out, out, 1))
    gate.set(1)
    work.wait(30)
    assert words(out) == [1] * WORDS
    assert not profiled.trace.of("kernel")
    assert "had not ended with the profile: 2." in profiled.table


def test_the_end_waits_patiently_for_work_that_waits_for_another_card(profiled, monkeypatch):
    monkeypatch.setattr(session, "BRIEF_SECONDS", 0)
    with machine.mocked("gfx1100*2", ""):
        first, second = bg.device("amd:0"), bg.device("amd:1")
        out, done = filled(second), first.signal()
        slow = launch(first.commands(), spin, filled(first), 5_000_000).signal(done, 1)
        first.submit(slow)
        with profiled:
            second.submit(launch(second.commands().wait(done, 1), add, out, out, 1))
    assert len(profiled.trace.of("kernel", "amd:1")) == 1 and "had not ended" not in profiled.table


def test_the_end_raises_the_fault_of_a_card_that_is_waited_for(profiled):
    def run():
        first, second = bg.device("amd:0"), bg.device("amd:1")
        gate, done = first.signal(), first.signal()
        first.submit(launch(first.commands().wait(gate, 1), spin, np.uint64(0x123456000), 1).signal(done, 1))
        with profiled:
            second.submit(second.commands().wait(done, 1))
            gate.set(1)

    with machine.mocked("gfx1100*2", ""), pytest.raises(bg.DeviceFault, match="amd:0"):
        run()


def test_a_full_profile_says_so_and_the_work_goes_on(profiled, monkeypatch):
    monkeypatch.setattr(collector, "MAX_EVENTS", 50)
    device = bg.device("cpu")
    out = filled(device)
    commands = chain(device, out, 4)
    with profiled:
        for _ in range(40):
            device.submit(commands).wait()
    assert words(out) == [160] * WORDS
    assert 20 <= len(profiled.trace.of("kernel")) <= 40
    assert "holds 50 events" in profiled.table
    assert [event["name"] for event in profiled.trace.events if event["ph"] == "i"] == ["the profile is full"]


def test_names_stay_text(profiled, monkeypatch):
    device, name = bg.device("cpu"), 'a"},\\\n\x1b[2Jé\udc80'
    out = filled(device)
    monkeypatch.setattr(type(loaded(add, device)), "name", name)
    with profiled:
        thread = threading.Thread(target=device.submit, args=[chain(device, out, 1)], name=name)
        thread.start()
        thread.join()
    assert profiled.trace.of("kernel")[0].name == profiled.trace.of("submit")[0].track == name
    assert r'a"},\\n\x1b[2Jé\udc80' in profiled.table


@pytest.mark.parametrize("name", ["amd:0", "amd:1", "amd:2", "nv:0", "cuda:0"])
def test_the_sanitizer_finds_nothing_in_profiled_work(name, profiled):
    with machine.mocked("gfx1100,gfx1201:pci,gfx942,sm_89", "sanitize,seed=3"), profiled:
        device = bg.device(name)
        out = filled(device)
        commands = chain(device, out, 9)
        for _ in range(3):
            device.submit(commands)
        assert words(out) == [27] * WORDS
    assert len(profiled.trace.of("kernel", name)) == 27
    assert profiled.trace.metadata["clock_error_ns"][name] is not None
