import numpy as np
import pytest

import baregpu as bg
from baregpu.core.units import MIB
from baregpu.drivers.nv import methods
from baregpu.native import nvjitlink
from tests.conformance import cubins
from tests.conformance.kernels import WORDS, add, assert_works, filled, launch, spin, words
from tests.machines import NVIDIA_CARDS


def chain(device, length):
    a, b, commands = filled(device), filled(device), device.commands()
    for _ in range(length):
        launch(commands, add, b, a, 1)
        a, b = b, a
    return commands, a


@pytest.mark.parametrize("chip", NVIDIA_CARDS)
def test_one_method_launches_a_chain_and_the_trace_shows_it(open_gpu, chip, monkeypatch, capsys):
    monkeypatch.setenv("BAREGPU_DEBUG", "packets,ioctl")
    device = open_gpu(chip)
    commands, out = chain(device, 12)
    assert "RM_ALLOC of KEPLER_CHANNEL_GROUP_A" in capsys.readouterr().err
    device.submit(commands).wait(30)
    trace = capsys.readouterr().err
    assert (trace.count("SEND_PCAS_A"), trace.count("QMD_MAJOR_VERSION"), trace.count("QMD0_POINTER")) == (1, 12, 11)
    assert words(out) == [12] * WORDS


@pytest.mark.parametrize("chip", NVIDIA_CARDS)
def test_a_fault_inside_a_chain_names_its_kernel(open_gpu, chip):
    device = open_gpu(chip)
    commands, out = chain(device, 9)
    launch(launch(commands, spin, np.uint64(0x7000), 1), add, out, out, 100)
    with pytest.raises(bg.DeviceFault, match=r"at 0x7000 \(Xid 31.* in kernel 'spin' \("):
        device.submit(commands).wait(30)
    assert words(out) == [9] * WORDS


def test_a_trap_is_a_fault_and_local_memory_is_set_up_again(open_gpu):
    device = open_gpu()
    out, kernel = device.alloc(4), cubins.load(device, cubins.stack(100), "stack")
    commands = device.commands().dispatch(kernel, [out, np.uint32(9)], (1,), (1,))
    device.submit(commands).wait(30)
    trap = cubins.load(device, ".visible .entry stop() { trap; }", "stop")
    with pytest.raises(bg.DeviceFault, match=r"Xid 13.*'stop'"):
        device.submit(device.commands().dispatch(trap, [], (1,), (1,))).wait(30)
    out.write(bytes(4))
    device.submit(commands)
    assert words(out) == [9]


def test_local_memory_is_given_up_with_the_caches_and_comes_back(open_gpu):
    device = open_gpu()
    out, kernel = device.alloc(4), cubins.load(device, cubins.stack(100), "stack")
    commands = device.commands().dispatch(kernel, [out, np.uint32(9)], (1,), (1,))
    device.submit(commands).wait(30)
    assert device.device_memory.held_bytes() > 400 * MIB
    device.drop_caches()
    assert device.device_memory.held_bytes() < 40 * MIB
    out.write(bytes(4))
    device.submit(commands)
    assert words(out) == [9]


def test_under_gvisor_a_fault_has_no_address(open_gpu):
    device = open_gpu("sm_90", "container=gvisor")
    with pytest.raises(bg.DeviceFault, match=r"Xid 31.*'spin'") as fault:
        device.submit(launch(device.commands(), spin, np.uint64(0x7000), 1)).wait(30)
    assert fault.value.address is None
    assert_works(device)


def test_running_off_the_end_of_a_region_faults(open_gpu):
    device = open_gpu()
    buffer, _ = device.alloc(2 * MIB), device.alloc(2 * MIB)
    with pytest.raises(bg.DeviceFault) as fault:
        device.submit(launch(device.commands(), spin, np.uint64(buffer.address + buffer.nbytes), 1)).wait(30)
    assert fault.value.address == buffer.address + buffer.nbytes


def test_commands_may_span_gpfifo_entries(open_gpu, monkeypatch):
    device = open_gpu()
    buffer, commands = filled(device), device.commands("copy")
    for number in range(WORDS):
        commands.fill(buffer[4 * number :][:4], np.uint32(number))
    monkeypatch.setattr(methods, "MAX_SEGMENT_BYTES", 100)
    device.submit(commands).wait(30)
    assert words(buffer) == list(range(WORDS))
    assert commands.queue.ring.written > 20 * 8


def test_large_copies_need_no_nvjitlink(open_gpu, monkeypatch):
    def missing():
        raise bg.CompileError("not installed")

    monkeypatch.setattr(nvjitlink, "version", missing)
    device = open_gpu()
    source, out = device.alloc(MIB), device.alloc(MIB)
    device.submit(device.commands().fill(source, 9).copy(out, source))
    assert out.read() == b"\x09" * MIB


def test_the_report_shows_each_channel(open_gpu):
    device = open_gpu()
    assert_works(device)
    card, *channels = device.report()
    assert "132 SMs" in card
    assert len(channels) == len(device.queues)
    assert all("no error" in line for line in channels)
