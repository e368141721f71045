"""A bare card on a machine that has other GPUs, and other drivers."""

import errno

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from baregpu.drivers import nv
from baregpu.drivers.nv import cuda
from baregpu.drivers.nv.rm.files import CONTROL_NODE
from baregpu.hcq.registry import Registry
from baregpu.host.pci import sysfs
from baregpu.host.pci.claim import claim
from tests.nv.pci.machines import ADA, VENDOR, counters, only_on


@pytest.mark.parametrize(
    ("spec", "options", "default"),
    [
        ("sm_89:pci", "", "nv:0"),
        ("sm_89:pci", "obstacle=permission", "cpu"),
        ("sm_89:pci", "obstacle=driver", "cpu"),
        ("sm_89:pci,sm_90", "iommu", "nv:0"),
        ("sm_89:pci,sm_90", "iommu,nvidia=999.01", "cuda:0"),
        ("sm_89:pci,gfx1100", "", "amd:0"),
    ],
)
def test_a_bare_card_does_not_displace_the_default_and_probing_leaves_it_alone(spec, options, default):
    with machine.mocked(spec, options):
        registry = Registry()
        registry.probe = machine.probe
        card, writes = machine.host().cards[0], []
        card.config.write_listeners.append(lambda *write: writes.append(write))
        assert registry._default_name() == default
        assert registry.candidates()
        card.config.write_listeners.pop()
        assert not writes and card._chip is None


@only_on(ADA)
@pytest.mark.parametrize(
    ("options", "asked"), [("", False), ("obstacle=busy", False), ("obstacle=permission", True), ("iommu", True)]
)
def test_probing_does_not_load_nvidia_onto_a_bare_card(machines, monkeypatch, options, asked):
    """After rmmod its device file is still there. Opening that, or starting libcuda, would load the module."""
    host, loads = machines.host(options), []
    host.add_text(CONTROL_NODE, "")
    may_open = host.may_open
    monkeypatch.setattr(host, "may_open", lambda path: path == CONTROL_NODE or may_open(path))

    def start_libcuda(host):
        loads.append("cuda")
        raise OSError(errno.ENOENT, "no libcuda")

    monkeypatch.setattr("baregpu.drivers.nv.rm.probing.gpu_nodes", lambda host: loads.append("nv") or [])
    monkeypatch.setattr(cuda, "Api", start_libcuda)
    assert [(each.name, each.bare) for each in nv.probe(host) + cuda.probe(host)] == [("nv:0", True)]
    assert loads == (["nv", "cuda"] if asked else [])


@only_on(ADA)
def test_a_card_that_a_kernel_driver_takes_meanwhile_is_not_reset(machines, monkeypatch):
    host = machines.host()
    function = claim(host, sysfs.scan(host, VENDOR)[0])
    with monkeypatch.context() as patches:
        patches.setattr(sysfs, "link_name", lambda host, path: "nvidia")
        with pytest.raises(bg.DeviceUnavailable, match="nvidia has taken it"):
            function.reset()
    assert counters(host).resets == 0
    function.release()


@pytest.mark.mockgpu("gfx1100,sm_89:pci")
def test_kfd_gives_host_memory_that_a_bare_card_can_pin(mockgpu):
    amd, card = bg.device("amd:0"), bg.device("nv:0")
    assert amd.transport._mixed
    source, target = amd.alloc(16, host=True), card.alloc(16)
    source.write(np.arange(4, dtype=np.uint32))
    card.submit(card.commands("copy").copy(target, source)).wait(30)
    assert target.read() == source.read()
