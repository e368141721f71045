"""What the one ringbuffer and KGSL's ways ask of the driver."""

import sys
import time

import numpy as np
import pytest

import baregpu as bg
from baregpu.autogen import kgsl
from baregpu.drivers.qcom import context, feeder, movers, pm4
from baregpu.drivers.qcom.faults import PageFaults
from baregpu.mockgpu.host import MockHost
from tests.conformance.kernels import WORDS, add, assert_works, coordinates, filled, launch, spin, words
from tests.machines import run_command, run_python

UNMAPPED = np.uint64(0x123456000)


def commands_in(requests):
    return [argument for number, argument in requests if number == kgsl.IOCTL_KGSL_GPU_COMMAND]


def test_headers_are_those_that_silicon_takes():
    """From the command streams in Mesa's src/freedreno/tests/reference."""
    packets = pm4.WAIT_FOR_IDLE + pm4.INVALIDATE_CACHE + pm4.type4(0xBB08, 1)
    assert np.frombuffer(packets, "<u4").tolist() == [0x70268000, 0x70460001, 0x31, 0x40BB0801]


def test_the_gpu_never_waits_and_held_work_goes_on_without_the_caller(qcom, requests):
    gate, done, out = qcom.signal(), qcom.signal(), filled(qcom)
    qcom.submit(qcom.commands().wait(gate, 1).fill(out, np.uint32(9)).signal(done, 1))
    assert not commands_in(requests)
    qcom.submit(qcom.commands("copy").fill(filled(qcom), 1)).wait(30)
    gate.set(1)
    done.wait(1, timeout=30)
    assert words(out) == [9] * WORDS and len(commands_in(requests)) == 2


def test_waits_that_are_over_cost_no_further_command(qcom, requests):
    gate, out, commands = qcom.signal(5), filled(qcom), qcom.commands()
    for value in range(5):
        launch(commands.wait(gate, value), add, out, out, 1)
    qcom.submit(commands)
    assert words(out) == [5] * WORDS and len(commands_in(requests)) == 1


def test_many_waits_that_are_over_do_not_fill_kgsls_ringbuffer(qcom):
    gate, done, commands = qcom.signal(1), qcom.signal(), qcom.commands()
    for value in range(1100):
        commands.wait(gate, 1).signal(done, value + 1)
    qcom.submit(commands).wait(30)
    assert done.value == 1100


def test_kgsl_gets_no_more_than_it_takes_without_blocking(qcom, requests, monkeypatch):
    out = filled(qcom)
    commands, stalled = launch(qcom.commands(), add, out, out, 1), qcom.feeder.context.issued
    with monkeypatch.context() as patch:
        patch.setattr(qcom.feeder.context, "_retired", stalled)
        patch.setattr(context.Context, "retired", lambda _: stalled)
        for _ in range(100):
            qcom.submit(commands)
        assert len(commands_in(requests)) == context.MAX_OUTSTANDING
    assert words(out) == [100] * WORDS


@pytest.mark.parametrize("arrived", [False, True])
def test_ctrl_c_around_the_ioctl_runs_the_command_once(qcom, monkeypatch, arrived):
    out, call = filled(qcom), qcom.file.call
    commands = launch(qcom.commands(), add, out, out, 1)

    def interrupted(number, argument):
        if number != kgsl.IOCTL_KGSL_GPU_COMMAND or arrived:
            call(number, argument)
        if number == kgsl.IOCTL_KGSL_GPU_COMMAND:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(qcom.file, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qcom.submit(commands)
    assert words(out) == [1] * WORDS


def test_kgsls_timestamps_wrap(qcom):
    for quarter in range(1, 5):
        qcom.synchronize()
        current = qcom.feeder.context
        current.issued = current._retired = quarter * (1 << 30) - 20
        for _ in range(2):
            assert_works(qcom)
    out = filled(qcom)
    commands = launch(qcom.commands(), add, out, out, 1)
    for _ in range(100):
        qcom.submit(commands)
    assert words(out) == [100] * WORDS and qcom.feeder.context.issued > 1 << 32


def test_commands_beyond_one_indirect_buffer_and_copies_beyond_one_dispatch(qcom, requests, monkeypatch):
    monkeypatch.setattr(pm4, "MAX_IB_BYTES", 300)
    monkeypatch.setattr(movers, "MAX_BYTES", 64)
    a, b = filled(qcom), filled(qcom)
    qcom.submit(launch(qcom.commands().fill(a, np.uint32(4)).copy(b, a), add, a, b, 1))
    assert words(a) == [5] * WORDS and commands_in(requests)[0].numcmds > 4


def test_a_replay_costs_the_same_for_any_number_of_kernels(qcom):
    def calls(kernels):
        commands, seen, out = qcom.commands(), [], filled(qcom)
        memory = commands.parameter(4 * WORDS)
        for _ in range(kernels):
            launch(commands, add, memory, memory, 1)
        qcom.submit(commands, [filled(qcom)]).wait(30)
        qcom.feeder.context._retired = qcom.feeder.context.issued
        sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_filename))
        try:
            qcom.submit(commands, [out])
        finally:
            sys.setprofile(None)
        assert words(out) == [kernels] * WORDS
        return sum("/hcq/" in name or "/drivers/" in name for name in seen)

    assert calls(200) == calls(2)


def test_the_gpu_stays_awake_between_timestamps(qcom, requests):
    gate, commands = qcom.signal(), qcom.commands()
    commands.timestamp()
    commands.wait(gate, 1).timestamp()
    submission = qcom.submit(commands)
    qcom.host.clock.wait_until(lambda: len(commands_in(requests)) > 2, seconds=30, what="two heartbeats")
    gate.set(1)
    submission.wait(30)


def test_the_gpu_stays_awake_during_a_profile_and_no_longer(qcom, requests, tmp_path):
    with bg.profile(tmp_path / "trace.json", summary=False):
        assert_works(qcom)
        requests.clear()
        qcom.host.clock.wait_until(lambda: len(commands_in(requests)) > 1, seconds=30, what="two heartbeats")
    assert not qcom.feeder.clock_users
    requests.clear()
    time.sleep(3 * feeder.HEARTBEAT_SECONDS)
    assert len(commands_in(requests)) <= 1


# Faults.


@pytest.mark.parametrize("look", ["wait", "read", "synchronize", "signal"])
def test_a_page_fault_fails_work_that_has_run_to_its_end(qcom, look):
    out, done = filled(qcom), bg.device("cpu").signal()
    submission = qcom.submit(launch(qcom.commands(), add, out, UNMAPPED, 1).signal(done, 1))
    qcom.host.clock.wait_until(
        lambda: submission.queue.timeline.value >= submission.value, seconds=30, what="the kernel's end"
    )
    looks = {"wait": submission.wait, "read": out.read, "synchronize": qcom.synchronize, "signal": lambda: done.wait(1)}
    with pytest.raises(bg.DeviceFault, match=r"page fault at 0x123456\w+ in kernel 'add'"):
        looks[look]()
    with pytest.raises(bg.DeviceFault):
        submission.wait()
    assert_works(qcom)


@pytest.mark.parametrize("look", ["wait", "read", "signal", "after the recovery"])
def test_a_page_fault_fails_another_devices_work_that_waited_for_it(qcom, look):
    cpu = bg.device("cpu")
    done, relayed, out = qcom.signal(), cpu.signal(), cpu.alloc(64)
    faulting = qcom.submit(launch(qcom.commands(), add, filled(qcom), UNMAPPED, 1).signal(done, 1))
    if look == "after the recovery":
        with pytest.raises(bg.DeviceFault):
            faulting.wait(30)
    cpu.submit(cpu.commands("copy").wait(done, 1).signal(relayed, 1))
    last = cpu.submit(cpu.commands().wait(relayed, 1).fill(out, 7))
    qcom.host.clock.wait_until(lambda: last.queue.timeline.value >= last.value, seconds=30, what="the fill")
    with pytest.raises(bg.DeviceFault, match="qcom:0: page fault at 0x123456"):
        {"read": out.read, "signal": lambda: relayed.wait(1)}.get(look, last.wait)()
    with pytest.raises(bg.DeviceFault):
        last.wait()
    cpu.synchronize()
    assert_works(qcom)
    qcom.submit(qcom.commands().signal(done, 2))
    cpu.submit(cpu.commands().wait(done, 2).fill(out, 8)).wait(30)


def faulting_among_others(device):
    out = device.alloc(1 << 16)
    commands = launch(launch(device.commands(), add, out, filled(device), 1), spin, UNMAPPED, 1)
    return launch(commands, coordinates, out, 0)


def test_after_a_page_fault_that_the_gpu_went_past_each_suspect_is_named(qcom, monkeypatch):
    with pytest.raises(bg.DeviceFault, match="in kernel 'add' or 'spin' or 'coordinates'"):
        qcom.submit(faulting_among_others(qcom)).wait(30)
    for module in ("queue", "device"):
        monkeypatch.setattr(f"baregpu.drivers.qcom.{module}.MAX_SUSPECTS", 2)
    with pytest.raises(bg.DeviceFault, match=r"one of 3 kernels; `echo 2 \| sudo tee") as fault:
        qcom.submit(faulting_among_others(qcom)).wait(30)
    assert (fault.value.address, fault.value.kernel) == (UNMAPPED, None)


@pytest.mark.mockgpu("a630", options="pagefault=halt")
@pytest.mark.parametrize("logged", [True, False])
def test_a_gpu_that_halts_tells_the_kernel_even_without_the_log(mockgpu, monkeypatch, logged):
    if not logged:
        monkeypatch.setattr(mockgpu.host, "kernel_log", list)
    with pytest.raises(bg.DeviceFault) as fault:
        mockgpu.submit(faulting_among_others(mockgpu)).wait(30)
    assert (fault.value.address, fault.value.kernel) == (UNMAPPED if logged else None, "spin")
    monkeypatch.undo()
    mockgpu.page_faults.forget()
    assert_works(mockgpu)


def test_a_command_that_the_gpu_cannot_run_resets_it(qcom, monkeypatch):
    kept = filled(qcom, 3)
    with monkeypatch.context() as patch:
        patch.setattr(pm4, "timestamp", lambda _: (0x70260000).to_bytes(4, "little"))  # wrong parity
        (commands := qcom.commands()).timestamp()
        with pytest.raises(bg.DeviceFault, match=r"KGSL has reset it.*wrong COUNT_PARITY"):
            qcom.submit(commands).wait(30)
    assert words(kept) == [3] * WORDS
    assert_works(qcom)


def test_only_new_lines_of_the_log_count_even_when_it_is_full():
    host = MockHost()
    for number in range(5000):
        host.log.add(f"[{number}] GPU PAGE FAULT: addr = 1000 pid= 1")
    faults = PageFaults(host, "qcom:0")
    host.log.add("something else")
    assert not faults.poll()
    host.log.add("GPU PAGE FAULT: addr = AB000 pid= 1")
    assert faults.poll() and faults.address == 0xAB000


def test_a_page_fault_does_not_leave_the_device_in_a_tensor(qcom):
    x = bg.arange(8, device=qcom)
    x.numpy()
    qcom.submit(launch(qcom.commands(), add, filled(qcom), UNMAPPED, 1))
    with pytest.raises(bg.DeviceFault):
        ((x + 1).to_device("cpu") + 1).numpy()
    assert (x.to_device("cpu") + 1).numpy().tolist() == list(range(1, 9))


# Memory.


@pytest.mark.mockgpu("a630", options="sanitize")
def test_the_sanitizer_knows_which_part_of_an_untouched_buffer_the_host_wrote(mockgpu):
    halves, out = mockgpu.alloc(8 * WORDS), mockgpu.alloc(4 * WORDS)
    halves[: 4 * WORDS].write(bytes(4 * WORDS))
    mockgpu.submit(launch(mockgpu.commands(), add, out, halves[: 4 * WORDS], 1)).wait(30)
    with pytest.raises(bg.Error, match="uninitialized read"):
        mockgpu.submit(launch(mockgpu.commands(), add, out, halves[4 * WORDS :], 1)).wait(30)


@pytest.mark.parametrize(("start", "size"), [(0, 64), (3, 10), (60, 8), (64, 100), (1, 255)])
def test_a_partial_write_keeps_what_the_gpu_wrote_around_it(qcom, start, size):
    buffer = filled(qcom)
    buffer.read()
    qcom.submit(qcom.commands().fill(buffer, 7))
    buffer[start : start + size].write(b"x" * size)
    seen = qcom.alloc(len(buffer), host=True)
    qcom.submit(qcom.commands().copy(seen, buffer))
    assert seen.read() == buffer.read() == (b"\7" * start + b"x" * size).ljust(len(buffer), b"\7")


def test_every_small_size_and_alignment_is_copied(qcom):
    cases = [(to, start, size) for to in range(4) for start in range(4) for size in (1, 15, 16, 17, 36)]
    source, out, commands = qcom.alloc(64), qcom.alloc(64 * len(cases)), qcom.commands("copy")
    source.write(content := bytes(range(1, 65)))
    commands.fill(out, 0)
    for number, (to, start, size) in enumerate(cases):
        commands.copy(out[64 * number + to :][:size], source[start : start + size])
    qcom.submit(commands)
    assert out.read() == b"".join((bytes(to) + content[at : at + size]).ljust(64, b"\0") for to, at, size in cases)


@pytest.mark.mockgpu("a630", options="kgsl=incoherent")
def test_without_io_coherence_only_other_devices_memory_is_out_of_reach(mockgpu):
    assert_works(mockgpu)
    assert (bg.arange(3, device=mockgpu) * 2).numpy().tolist() == [0, 2, 4]
    with pytest.raises(bg.DeviceUnavailable, match="no I/O coherence"):
        mockgpu.submit(mockgpu.commands().copy(filled(mockgpu), filled(bg.device("cpu"))))


def test_tensors_move_to_and_from_other_devices_and_a_fork_leaves_the_pages_with_the_parent():
    source = """
        import numpy as np, baregpu as bg
        x = bg.arange(1000, device="cpu")
        for name in ("qcom:0", "amd:0", "qcom:0", "cpu"):
            x = x.to_device(name) + 1
        assert np.array_equal(x.numpy(), np.arange(4, 1004))
        qcom, ours = bg.device("qcom:0"), bg.device("cpu").alloc(1 << 20)
        qcom.submit(qcom.commands().copy(ours, qcom.alloc(1 << 20))).wait(30)
        for line in open("/proc/self/smaps"):
            if not line.split()[0].endswith(":"):
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            elif line.startswith("VmFlags") and start <= ours.cpu_address < end:
                print("dc" in line.split())
    """
    assert run_python(source, MOCKGPU="gfx1100,a630") == "True\n"


def test_the_traces_name_packets_registers_and_ioctls():
    result = run_command(["-m", "baregpu", "selftest"], MOCKGPU="a630", BAREGPU_DEBUG="packets,ioctl")
    assert result.returncode == 0, result.stderr[-2000:]
    for text in ("SP_CS_CNTL_0 FULLREGFOOTPRINT=", "CP_EXEC_CS NGROUPS_X=", "(CACHE_FLUSH_TS)", "(the CPU waits until"):
        assert text in result.stderr
    assert "[ioctl] GPU_COMMAND cmdlist=" in result.stderr
