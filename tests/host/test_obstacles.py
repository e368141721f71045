"""Each obstacle is told apart and names its remedy, before anything is written."""

import pytest

from baregpu.core.errors import DeviceUnavailable
from baregpu.host.pci import sysfs
from baregpu.host.pci.obstacles import obstacle
from baregpu.mockgpu.spec import OBSTACLES
from tests.host.toy import FIRST, SECOND, take

CASES = {
    "obstacle=permission": ("no permission to write", "sudo -E"),
    "obstacle=permission,iommu": ("no permission to open /dev/vfio/14", "setfacl -m u:$USER:rw /dev/vfio/14"),
    "obstacle=driver": (
        "the kernel driver amdgpu holds it",
        f"echo {FIRST} | sudo tee {sysfs.DEVICES}/{FIRST}/driver/",
    ),
    "obstacle=busy": ("another process holds it", f"fuser -v {sysfs.DEVICES}/{FIRST}/config"),
    "obstacle=busy,iommu": ("another process holds it", "fuser"),
    "obstacle=capability": ("without CAP_SYS_ADMIN", "--cap-add SYS_ADMIN"),
    "obstacle=capability,iommu=noiommu": ("without CAP_SYS_ADMIN", "--cap-add SYS_ADMIN"),
    "obstacle=memlock": ("RLIMIT_MEMLOCK allows 8.0 MiB", "prlimit --memlock=unlimited"),
    "obstacle=memlock,user": ("RLIMIT_MEMLOCK allows 8.0 MiB", "prlimit --memlock=unlimited"),
    "obstacle=lockdown": ("locked down (integrity)", "Secure Boot"),
    "obstacle=lockdown,iommu=passthrough": ("locked down (integrity)", "modprobe vfio-pci"),
    "obstacle=audio": ("snd_hda_intel holds its audio function 0000:03:00.1", "0000:03:00.1/driver/unbind"),
    "obstacle=translated": ("an IOMMU translates its DMA", "iommu=pt"),
    "obstacle=io_uring": ("io_uring is not available", "kernel.io_uring_disabled=0"),
    "obstacle=container": ("sysfs is mounted read-only", "--privileged"),
    "user,iommu=noiommu": ("needs CAP_SYS_RAWIO", "sudo -E"),
    "user,aspm": ("may sleep (ASPM)", f"{FIRST}/link/l1_aspm {sysfs.DEVICES}/0000:01:00.0/link/l1_aspm"),
}


def test_every_obstacle_of_the_mock_has_a_case():
    assert {f"obstacle={name}" for name in OBSTACLES} <= CASES.keys()


@pytest.mark.parametrize("options", CASES)
def test_cause_and_remedy(machine, options):
    host = machine(options)
    problem = obstacle(host, sysfs.describe(host, FIRST))
    cause, _, remedy = problem.partition("; ")
    assert CASES[options][0] in cause and CASES[options][1] in remedy and "\n" not in problem
    with pytest.raises(DeviceUnavailable) as caught:
        take(host)
    assert problem in str(caught.value)
    assert host.cards[0].config_writes == [] and host.list_dir("/dev/shm") == [] and not host.open_files


@pytest.mark.parametrize("name", ["capability", "lockdown", "io_uring", "container"])
def test_what_is_no_obstacle_behind_an_iommu(machine, name):
    function = take(machine(f"iommu,obstacle={name}"))
    function.map_memory(0, size=4096).view()[0] = 1
    assert function.isolated and function.allocate_dma(1).size == 4096


def test_probing_writes_nothing_and_keeps_nothing(any_host):
    assert obstacle(any_host, sysfs.describe(any_host, FIRST)) is None
    assert any_host.cards[0].config_writes == [] and not any_host.open_files


@pytest.mark.parametrize("options", ["", "iommu"])
def test_one_owner_at_a_time(machine, tmp_path, options):
    one, other = (machine(f"state={tmp_path},{options}", cards=2) for _ in range(2))
    function = take(one)
    assert obstacle(one, function.info) is None
    with pytest.raises(DeviceUnavailable, match=r"this process holds .* already"):
        take(one)
    with pytest.raises(DeviceUnavailable, match="another process holds it"):
        take(other)
    take(other, SECOND)
    function.release()
    take(other)


def test_a_group_that_a_virtual_machine_holds(machine):
    host = machine("iommu")
    host.open("/dev/vfio/14")
    assert "fuser -v /dev/vfio/14" in obstacle(host, sysfs.describe(host, FIRST))


def test_aspm_that_only_the_firmware_knows_of_stops_an_ordinary_user(machine):
    host = machine("user,aspm=firmware")
    with pytest.raises(DeviceUnavailable, match=r"ASPM.*setpci -s 0000:01:00.0 CAP_EXP\+10.w=0:3"):
        take(host)
    assert not host.open_files


def test_a_card_that_is_off_the_bus(any_host):
    any_host.cards[0].config.on_bus = False
    with pytest.raises(DeviceUnavailable, match="off the bus"):
        take(any_host)
    assert not any_host.open_files


def test_a_card_that_was_unplugged(machine):
    host = machine()
    info = sysfs.describe(host, FIRST)._replace(address="0000:77:00.0")
    assert "lspci -s 0000:77:00.0" in obstacle(host, info)
