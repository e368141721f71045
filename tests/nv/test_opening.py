import itertools
import json

import pytest

import baregpu as bg
from baregpu.autogen import nv_abi
from baregpu.core.units import KIB, MIB
from baregpu.drivers.nv import probe
from baregpu.drivers.nv.rm import address_space, files
from tests.conformance.kernels import assert_works
from tests.machines import NVIDIA_CARDS, run_command


def works(device):
    """Also after every channel has been stopped and started, and memory has gone back to the driver."""
    assert_works(device)
    device.cancel_work(bg.DeviceFault("a drill"))
    device.alloc(4 * MIB)
    device.drop_caches()
    assert_works(device)


@pytest.mark.parametrize("version", nv_abi.BRANCHES)
@pytest.mark.parametrize("chip", NVIDIA_CARDS)
def test_each_driver_branch(open_gpu, chip, version):
    device = open_gpu(chip, f"nvidia={version}")
    assert device.chip.name == chip
    works(device)
    assert device.host.kernel_log() == []


@pytest.mark.parametrize("options", ["container=docker", "container=gvisor", "bar=small"])
@pytest.mark.parametrize("chip", NVIDIA_CARDS)
def test_each_kind_of_machine(machine, chip, options):
    (found,) = probe(machine(chip, options))
    assert (found.name, found.chip, found.problem) == ("nv:0", chip, None)
    works(found.open())


def test_cards_open_in_any_order(machine):
    found = probe(machine("sm_89,gfx1100,sm_90"))
    devices = [candidate.open() for candidate in reversed(found)]
    assert [(device.name, device.chip.name) for device in devices] == [("nv:1", "sm_90"), ("nv:0", "sm_89")]
    for device in devices:
        assert_works(device)


def test_probing_opens_no_gpu(machine, monkeypatch):
    host, opened = machine("sm_90*2"), []
    open_file = host.open
    monkeypatch.setattr(host, "open", lambda path: opened.append(path) or open_file(path))
    assert len(probe(host)) == 2
    assert opened == ["/dev/nvidiactl"]


@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        ("nvidia=575.57.08", "driver 575.57.08", "cuda"),
        ("uvm=missing", "/dev/nvidia-uvm is missing", "nvidia-modprobe -u"),
        ("deny=nvidiactl", "may not open /dev/nvidiactl", "usermod"),
        ("deny=nvidiactl,container=gvisor", "may not open /dev/nvidiactl", "usermod"),
        ("deny=nvidia", "may not open /dev/nvidia0", "usermod"),
        ("deny=uvm", "may not open /dev/nvidia-uvm", "usermod"),
    ],
)
def test_an_obstacle_has_its_remedy(machine, options, cause, remedy):
    (found,) = probe(machine("sm_90", options))
    assert cause in found.problem
    assert remedy in found.problem


def test_an_unknown_driver_falls_back_to_libcuda():
    result = run_command(["-m", "baregpu", "selftest", "--json"], MOCKGPU="sm_89", MOCKGPU_OPTIONS="nvidia=575.57.08")
    assert (result.returncode, json.loads(result.stdout)["device"]) == (0, "cuda:0")


def test_a_failed_call_is_named_with_its_status(machine, monkeypatch):
    (found,) = probe(machine("sm_90", "nvidia=580"))
    with monkeypatch.context() as patch:
        patch.setattr(nv_abi, "select", lambda version, select=nv_abi.select: select(570))
        with pytest.raises(bg.DeviceUnavailable, match=r"refused NV2080_CTRL_CMD_\w+: NV_ERR_\w+ \(0x\w+\)"):
            found.open()
    assert_works(found.open())


def test_running_out_of_vram_leaks_nothing(open_gpu):
    device = open_gpu("sm_86", "vram=256M")
    assert_works(device)
    device.drop_caches()
    free = device.free_bytes(host=False)
    for _ in range(3):
        with pytest.raises(bg.OutOfMemory, match=r"asked for 256\.0 MiB"):
            device.alloc(256 * MIB)
    assert device.free_bytes(host=False) >= free
    sensors = device.sensors()
    assert sensors.memory_used_bytes + device.free_bytes(host=False) == sensors.memory_total_bytes
    assert_works(device)


def test_buffers_of_middling_size_waste_little(open_gpu):
    device = open_gpu("sm_86", "vram=256M")
    free = device.free_bytes(host=False)
    buffers = [device.alloc(180 * KIB) for _ in range(100)]
    assert free - device.free_bytes(host=False) < 1.1 * sum(map(len, buffers))


@pytest.mark.parametrize("call", range(3))
def test_ctrl_c_as_any_call_of_an_allocation_returns(open_gpu, monkeypatch, call):
    device, calls = open_gpu(), itertools.count()
    free = device.free_bytes(host=False)

    def interrupted(*arguments, ioctl=files.ioctl):
        ioctl(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "ioctl", interrupted)
        patch.setattr(address_space, "ioctl", interrupted)
        device.alloc(512 * MIB)
    assert device.free_bytes(host=False) == free
    assert_works(device)
