"""What the conformance suite cannot see of a bare card: probing, RM's calls, sensors and failures of the firmware."""

import re
from functools import partial

import numpy as np
import pytest

import baregpu as bg
from baregpu.autogen import nv_status
from baregpu.drivers.nv import probe
from baregpu.drivers.nv.pci.client import FirmwareAbi
from baregpu.drivers.nv.pci.fifo import CHANNEL_IDS
from baregpu.mockgpu.nv.pci.gsp import calls
from baregpu.mockgpu.nvrm.status import Failed
from tests.conformance.kernels import assert_works, launch, spin
from tests.machines import BARE_NVIDIA_CARDS


@pytest.fixture
def open_bare(open_gpu):
    opened = []
    yield lambda *machine: opened.append(open_gpu(*machine)) or opened[-1]
    for device in opened:
        device.close()


def test_bare_cards_are_numbered_after_those_of_the_kernel_driver(machine):
    host = machine("sm_120:pci,sm_90,sm_89:pci,sm_86", "")
    found = [(each.name, each.chip, each.bare, each.problem) for each in probe(host)]
    chips = [("sm_90", False), ("sm_86", False), ("sm_120", True), ("sm_89", True)]
    assert found == [(f"nv:{number}", *facts, None) for number, facts in enumerate(chips)]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("obstacle=driver", "driver/unbind"),
        ("obstacle=permission", "sudo"),
        ("obstacle=busy", "fuser"),
        ("firmware=missing", "570.144"),
    ],
)
def test_an_obstacle_is_named_and_stops_the_opening(machine, options, remedy):
    (found,) = probe(machine("sm_89:pci", options))
    assert remedy in found.problem
    with pytest.raises(bg.DeviceUnavailable, match=re.escape(remedy)):
        found.open()


@pytest.mark.parametrize("spec", BARE_NVIDIA_CARDS)
def test_both_transports_find_the_same_card(open_gpu, open_bare, spec):
    assert open_bare(spec).card == open_gpu(spec.removesuffix(":pci")).card


def test_recoveries_outlast_the_channel_ids_and_leak_nothing(open_bare, monkeypatch):
    monkeypatch.setattr("baregpu.drivers.nv.pci.fifo.CHANNEL_IDS", CHANNEL_IDS[:3])
    device, free = open_bare("sm_120:pci"), []
    for address in range(0x1000, 0x5000, 0x1000):
        with pytest.raises(bg.DeviceFault, match="Xid 31") as fault:
            device.submit(launch(device.commands(), spin, np.uint64(address), 1)).wait(30)
        assert fault.value.address == address
        assert_works(device)
        free.append(device.free_bytes(host=False))
    assert free[1] == free[-1] and "was shut down: Xid 31" in "\n".join(device.report())


def test_the_trace_shows_records_and_calls(open_bare, monkeypatch, capsys):
    monkeypatch.setenv("BAREGPU_DEBUG", "rpc")
    open_bare("sm_90:pci")
    trace = capsys.readouterr().err
    steps = ("-> GSP_SET_SYSTEM_INFO", "<- EVENT_GSP_INIT_DONE", "GPU_PROMOTE_CTX", "RM_ALLOC of HOPPER_COMPUTE_A")
    assert sorted(steps, key=trace.index) == list(steps)


def test_a_copy_channel_is_made_as_by_nvidias_kernel_driver(open_bare, monkeypatch, capsys):
    """The fifth copy engine, 0xd, would be the first choice, but the mock's firmware gives it no hardware."""
    device = open_bare("sm_90:pci")
    monkeypatch.setenv("BAREGPU_DEBUG", "rpc")
    device.transport.open_channel("copy", 4096)
    trace = capsys.readouterr().err
    steps = ("CHANNEL_GROUP_A", "METHOD_BUFFERS numValidEntries=0x2", "GPFIFO_A", "COPY_A version=0x1 engineType=0xe")
    assert sorted(steps, key=trace.index) == list(steps)


def test_a_closed_card_says_so(open_bare):
    device = open_bare("sm_89:pci")
    assert_works(device)
    device.close()
    for use in (lambda: device.alloc(4), device.sensors):
        with pytest.raises(bg.DeviceUnavailable, match="was shut down"):
            use()
    assert device.report()


def test_events_are_read_while_the_program_leaves_the_card_alone(open_bare, monkeypatch):
    monkeypatch.setattr("baregpu.drivers.nv.pci.transport.LISTEN_SECONDS", 0.01)
    device = open_bare("sm_89:pci")
    submission = device.submit(launch(device.commands(), spin, np.uint64(0x1000), 1))
    device.host.clock.wait_until(lambda: device.transport.gpu.rpc.events.errors, seconds=30, what="the report")
    with pytest.raises(bg.DeviceFault):
        submission.wait()


@pytest.mark.parametrize(("fault", "reason"), [("rpc-refused", "refused RM_FREE"), ("gsp-checksum", "wrong checksum")])
def test_a_channel_that_cannot_be_stopped_takes_the_card_with_it(open_bare, fault, reason):
    sound = open_bare("sm_90:pci")
    sound.queue("compute")
    device = open_bare("sm_90:pci", f"fault={fault}@{sound.host.cards[0].counters.rpcs + 1}")
    with pytest.raises(bg.Error):
        device.submit(device.commands().wait(device.signal(), 1)).wait(0.01)
    with pytest.raises(bg.DeviceUnavailable, match=f"{reason}.*restart the process"):
        device.alloc(4)
    assert device.host.cards[0].counters.resets == 1


def test_the_clocks_rise_with_the_first_queue(open_bare):
    device = open_bare("sm_89:pci")
    at_rest = device.sensors()
    device.queue("copy")
    device.host.clock.wait_until(lambda: device.sensors().core_mhz > at_rest.core_mhz, seconds=30, what="the boost")
    assert device.sensors().power_w == at_rest.power_w


@pytest.fixture
def answer(monkeypatch):
    """Changes a control of the mock's firmware. The handler is given the usual one first."""

    def change(name, handler):
        command = getattr(FirmwareAbi(570), f"NV2080_CTRL_CMD_{name}")
        layout, usual = calls.CONTROLS[command]
        monkeypatch.setitem(calls.CONTROLS, command, (layout, partial(handler, usual)))

    return change


def test_a_board_that_refuses_the_boost_still_computes(open_bare, answer):
    def refuse(usual, subdevice, params):
        raise Failed(nv_status.NV_ERR_NOT_SUPPORTED, "this board has no boost")

    answer("INTERNAL_PERF_BOOST_SET_2X", refuse)
    device = open_bare("sm_90:pci")
    assert_works(device)
    assert device.host.cards[0].counters.refusals == 1


def test_engines_on_the_second_page_of_the_table_are_found(open_bare, answer):
    def others_first(usual, subdevice, params):
        if params.baseIndex:
            params.baseIndex -= len(params.entries)
            usual(subdevice, params)
        else:
            params.numEntries, params.bMore = len(params.entries), True

    answer("FIFO_GET_DEVICE_INFO_TABLE", others_first)
    assert_works(open_bare("sm_90:pci"))
