"""The mock's sysfs and VFIO refuse what Linux refuses, and its options are checked."""

import ctypes
import errno

import pytest

from baregpu.autogen import pci_regs as pci
from baregpu.autogen import vfio
from baregpu.core.errors import Error
from baregpu.host.pci import sysfs
from baregpu.host.pci.container import call
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.pci.config import LINK_CONTROL
from tests.host.toy import FIRST, ONES, take

FOLDER = f"{sysfs.DEVICES}/{FIRST}"


def refusal(action, *arguments):
    with pytest.raises(OSError) as caught:
        action(*arguments)
    return caught.value.errno


@pytest.mark.parametrize(
    ("options", "name", "text", "code"),
    [
        ("", "enable", "0", errno.EIO),
        ("", "enable", "yes", errno.EINVAL),
        ("", "resource0_resize", "7", errno.EINVAL),
        ("", "vendor", "1", errno.EACCES),
        ("bar=small", "resource0_resize", "12", errno.ENOSPC),
        ("iommu", "enable", "1", errno.EBUSY),
        ("iommu", "resource0_resize", "8", errno.EBUSY),
        ("obstacle=capability", "enable", "1", errno.EPERM),
        ("obstacle=permission", "enable", "1", errno.EACCES),
    ],
)
def test_attributes(machine, options, name, text, code):
    assert refusal(machine(options).write_text, f"{FOLDER}/{name}", text) == code


def test_config_and_bars_in_sysfs(machine):
    assert len(machine("obstacle=permission").open_for_reading(f"{FOLDER}/config").read(0, 256)) == 64
    host = machine("obstacle=lockdown")
    assert refusal(host.open(f"{FOLDER}/config").write, pci.PCI_COMMAND, b"\6") == errno.EPERM
    assert refusal(host.open(f"{FOLDER}/resource0").map, 0, 4096) == errno.EPERM
    host = machine()
    assert refusal(host.open(f"{FOLDER}/resource5").map_registers, 4096, 1 << 20) == errno.EINVAL
    assert host.open(f"{FOLDER}/resource5").map_registers(0, 4096).read32(0) == ONES
    assert "memory decoding is off" in host.kernel_log()[-1]


def test_vfio_drops_writes_to_link_control(machine):
    config = take(machine("iommu")).config
    config.write(LINK_CONTROL, 2, pci.PCI_EXP_LNKCTL_ASPM_L1)
    assert config.read(LINK_CONTROL, 2) == 0


def test_a_group_that_is_not_viable(machine):
    host = machine("obstacle=audio")
    container, group = host.open("/dev/vfio/vfio"), host.open("/dev/vfio/14")
    assert refusal(group.ioctl, vfio.VFIO_GROUP_SET_CONTAINER, ctypes.c_int(container.fd)) == errno.EPERM


def test_the_order_and_the_rules_of_a_container(machine):
    host = machine("iommu")
    container, group, page = host.open("/dev/vfio/vfio"), host.open("/dev/vfio/14"), host.allocate(8192)

    def map_at(address, source=page.address):
        request = vfio.vfio_iommu_type1_dma_map(flags=3, vaddr=source, iova=address, size=8192)
        call(container, vfio.VFIO_IOMMU_MAP_DMA, request)

    assert refusal(host.open, "/dev/vfio/14") == errno.EBUSY
    assert refusal(container.ioctl_value, vfio.VFIO_SET_IOMMU, vfio.VFIO_TYPE1v2_IOMMU) == errno.EINVAL
    group.ioctl(vfio.VFIO_GROUP_SET_CONTAINER, ctypes.c_int(container.fd))
    assert refusal(group.ioctl_open, vfio.VFIO_GROUP_GET_DEVICE_FD, FIRST) == errno.EINVAL
    assert refusal(container.ioctl_value, vfio.VFIO_SET_IOMMU, vfio.VFIO_NOIOMMU_IOMMU) == errno.ENODEV
    container.ioctl_value(vfio.VFIO_SET_IOMMU, vfio.VFIO_TYPE1v2_IOMMU)
    map_at(0x10000)
    assert refusal(map_at, 0x11000) == errno.EEXIST
    assert [refusal(map_at, address) for address in (0x20001, 0xFEDFF000, 1 << 48)] == [errno.EINVAL] * 3
    assert refusal(map_at, 0x20000, host.reserve(8192).address) == errno.EFAULT
    half = vfio.vfio_iommu_type1_dma_unmap(iova=0x10000, size=4096)
    assert refusal(call, container, vfio.VFIO_IOMMU_UNMAP_DMA, half) == errno.EINVAL
    page.unmap()
    assert "unmapped while the card had it" in host.kernel_log()[-1] and not host.kernel.process.pinned


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("obstacle=cat", "permission or driver"),
        ("iommu=off", "on or passthrough"),
        ("user=me", "no value"),
        ("state=", "a folder"),
        ("state=/dev/null/card", "cannot keep state"),
        ("firmware=/no/such/folder", "a folder that exists"),
        ("fault=die@soon", "NAME@N"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Error, match=f"MOCKGPU_OPTIONS.*{message}"):
        create_host("gfx1100:pci", options)


def test_state_of_another_machine_is_refused(tmp_path):
    create_host("gfx1100:pci", f"state={tmp_path},vram=1G").exit_process()
    with pytest.raises(Error, match="another kind of machine"):
        create_host("gfx1100:pci", f"state={tmp_path},vram=2G")
