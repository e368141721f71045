"""Probing, on sysfs trees written out here."""

import errno

import pytest

from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.am import probe
from baregpu.drivers.am.generation import GENERATIONS
from baregpu.drivers.am.kfd.channel import save_area
from baregpu.drivers.am.kfd.topology import NODES, Node
from baregpu.host.interface import Host

PCI = "/sys/bus/pci/devices"


class Files(Host):
    def __init__(self, *trees, forbidden=()):
        self.files = {path: text for tree in trees for path, text in tree.items()}
        self.forbidden = forbidden

    def open(self, path):
        raise AssertionError("probing must not open a device")

    def may_open(self, path):
        return path not in self.forbidden

    def exists(self, path):
        return path in self.files or bool(self.list_dir(path))

    def read_text(self, path):
        if path in self.forbidden:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return self.files[path]

    def read_link(self, path):
        if path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return self.files[path]

    def list_dir(self, path):
        return sorted({name[len(path) + 1 :].split("/")[0] for name in self.files if name.startswith(f"{path}/")})


def card(bus, vendor=0x1002, kind=0x030000, driver="amdgpu"):
    address = f"0000:{bus:02x}:00.0"
    ids = {
        "vendor": vendor,
        "class": kind,
        "device": 0x73BF,
        "revision": 0,
        "subsystem_vendor": 0,
        "subsystem_device": 0,
    }
    files = {f"{PCI}/{address}/{name}": f"{value:#x}\n" for name, value in ids.items()} | {
        f"{PCI}/{address}/resource": ""
    }
    if driver:
        files |= {f"{PCI}/{address}/driver": f"../drivers/{driver}", f"/sys/bus/pci/drivers/{driver}/{address}": ""}
    return files


def node(number, bus, version=110000, partition=0):
    return card(bus) | {
        "/dev/kfd": "",
        f"/dev/dri/renderD{127 + number}": "",
        f"{NODES}/0/gpu_id": "0\n",
        f"{NODES}/{number}/gpu_id": f"{1000 + number}\n",
        f"{NODES}/{number}/properties": (
            f"simd_count 192\nsimd_per_cu 2\ngfx_target_version {version}\nlocation_id {bus << 8 | partition}\n"
            f"domain 0\ndrm_render_minor {127 + number}\n"
        ),
        f"{NODES}/{number}/mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {24 << 30}\n",
    }


def test_a_machine_without_amd_gpus():
    assert probe(Files()) == []
    assert probe(Files(card(1, vendor=0x10DE), card(2, kind=0x040300))) == []


def test_gpus_are_numbered_by_pci_address():
    found = probe(Files(node(1, 0xC3), node(2, 0x03), card(0x43, driver=None)))
    assert [(gpu.name, gpu.chip, gpu.problem is None) for gpu in found] == [
        ("amd:0", "gfx1100", True),
        ("amd:1", "unknown", False),
        ("amd:2", "gfx1100", True),
    ]
    assert found[0].description == "96 CUs, 24.0 GiB, PCI 0000:03:00.0, KFD"


@pytest.mark.parametrize(("version", "name"), [(100306, "gfx1036"), (90010, "gfx90a"), (110002, "gfx1102")])
def test_an_unsupported_chip_is_refused_by_name(version, name):
    (gpu,) = probe(Files(node(1, 3, version)))
    assert gpu.chip == name
    assert gpu.problem.startswith(f"{name} is not supported")


@pytest.mark.parametrize("path", ["/dev/kfd", "/dev/dri/renderD128"])
def test_device_nodes_that_are_forbidden_or_missing(path):
    assert f"{path}; run `sudo usermod" in probe(Files(node(1, 3), forbidden=[path]))[0].problem
    host = Files(node(1, 3))
    del host.files[path]
    assert probe(host)[0].problem.startswith(f"{path} is missing")


def test_the_partitions_of_an_mi300x_share_its_address_and_keep_their_order():
    """As in a container that was not given the first."""
    host = Files(node(9, 3, 90402, partition=1), node(10, 3, 90402, partition=2), forbidden=["/dev/dri/renderD137"])
    first, second = probe(host)
    assert first.problem is None and "renderD137" in second.problem
    assert "PCI 0000:03:00.0" in first.description and "PCI 0000:03:00.0" in second.description


def test_a_gpu_that_a_container_hides():
    hidden, visible = probe(Files(node(1, 3), node(2, 4), forbidden=[f"{NODES}/1/gpu_id"]))
    assert "--device /dev/kfd" in hidden.problem
    assert visible.problem is None


@pytest.mark.parametrize(("driver", "remedy"), [(None, "sudo modprobe amdgpu"), ("vfio-pci", "driver/unbind")])
def test_a_card_that_only_amdgpu_could_drive(driver, remedy):
    (gpu,) = probe(Files(card(3, driver=driver)))
    assert "not device 0x73bf" in gpu.problem
    assert remedy in gpu.problem
    with pytest.raises(DeviceUnavailable, match=remedy):
        gpu.open()


def test_the_save_area_of_a_7900_xtx():
    """Worked out from kfd_queue.c: 96 CUs of 0x75000 bytes, and 3,072 waves."""
    gpu = Node(1, {"simd_count": 192, "simd_per_cu": 2}, 0)
    assert save_area(gpu, GENERATIONS["gfx1100"]) == (0xA000, 0x2BEA000, 0x2C02000)


def test_the_sizes_that_the_kernel_states_win():
    gpu = Node(1, {"simd_count": 192, "simd_per_cu": 2, "ctl_stack_size": 0xB000, "cwsr_size": 0x3000000}, 0)
    assert save_area(gpu, GENERATIONS["gfx1100"]) == (0xB000, 0x3000000, 0x3018000)
