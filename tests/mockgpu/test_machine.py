"""MOCKGPU, MOCKGPU_OPTIONS, and the files that a mock machine shows."""

import pytest

from baregpu.core.errors import Error
from baregpu.mockgpu.machine import create_host
from tests.mockgpu.client import NODES, properties, wave_save_sizes


@pytest.mark.parametrize(("spec", "count"), [("1", 1), ("gfx1100*2", 2), (" gfx1100 , 1*2", 3), ("gfx1100*16", 16)])
def test_each_gpu_has_a_node_and_a_render_file(machine, spec, count):
    host = machine(spec)
    nodes = range(1, count + 1)
    assert sorted(map(int, host.list_dir(NODES))) == [0, *nodes]
    ids = {int(host.read_text(f"{NODES}/{node}/gpu_id")) for node in nodes}
    assert len(ids) == count and all(count < gpu_id < 1 << 16 for gpu_id in ids)
    minors = [properties(host, f"{NODES}/{node}")["drm_render_minor"] for node in nodes]
    assert host.list_dir("/dev/dri") == [f"renderD{minor}" for minor in minors]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("", "", "cannot read ''"),
        ("gfx1100,", "", "cannot read ''"),
        ("gfx1100*x\ny", "", "cannot read"),
        ("voodoo", "", "unknown chip 'voodoo'"),
        ("a630:pci", "", "no PCI card; write a630"),
        ("a630,1,a630", "", "only one Adreno"),
        ("a630", "cus=8", "'cus=8' needs an AMD card"),
        ("a630", "p2p=patched", "needs an NVIDIA card"),
        ("a630", "watchdog=0", "milliseconds, from 1"),
        ("1", "deny=kgsl", "'deny=kgsl' needs an Adreno"),
        ("gfx942:pci", "", "gfx942:pci is not available"),
        ("sm_89,gfx1100:pci", "fuses=old", "need a bare NVIDIA card"),
        ("sm_89:pci", "boot=amdgpu", "needs an AMD card"),
        ("sm_89", "cus=8", "'cus=8' needs an AMD card"),
        ("sm_89", "deny=kfd", "'deny=kfd' needs an AMD card"),
        ("1", "nvidia=580", "'nvidia=580' needs an NVIDIA card"),
        ("1", "engine=ocelot:lib.so", "serves no card of this machine"),
        ("sm_89", "engine=ocelot:", "engine takes ocelot:LIBRARY"),
        ("sm_89", "nvidia=latest", "550 or 570 or 580 or 610"),
        ("gfx942,sm_89", "fault=hang", "write MOCKGPU=sm_89:pci"),
        ("gfx1100:usb", "", "unknown transport 'usb'"),
        ("gfx1100*0", "", "from 1 to 16"),
        ("gfx1100*9,gfx1100*8", "", "from 1 to 16"),
        ("gfx1100*" + "9" * 5000, "", "the limit is 1024"),
        ("1", "turbo", "unknown option 'turbo'"),
        ("1", "cus=7", "an even number"),
        ("1", "cus", "an even number"),
        ("1", "vram=1M", "a size from 64M"),
        ("1", "linux=2.6", "6.1 or 6.12 or 7.2"),
        ("1", "cus=2,cus=4", "given twice"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_settings_get_one_line(spec, options, message):
    with pytest.raises(Error, match=message) as caught:
        create_host(spec, options)
    assert str(caught.value).startswith("MOCKGPU") and "\n" not in str(caught.value)


def test_the_default_card_is_a_7900_xtx(machine):
    host = machine()
    assert host.read_text(f"{NODES}/0/gpu_id") == "0\n"
    assert properties(host, f"{NODES}/0")["simd_count"] == 0
    expected = {"gfx_target_version": 110000, "simd_count": 192, "array_count": 12, "device_id": 0x744C}
    assert expected.items() <= properties(host, f"{NODES}/1").items()
    bank = properties(host, f"{NODES}/1/mem_banks/0")
    assert (bank["heap_type"], bank["size_in_bytes"]) == (1, 24 << 30)
    assert host.read_text("/sys/class/drm/renderD128/device/ip_discovery/die/0/11/0/major") == "11\n"


def test_variants_show_in_the_topology(machine):
    host = machine("1*2", "cus=60, vram=16G, bar=small")
    node, bank = properties(host, f"{NODES}/1"), properties(host, f"{NODES}/1/mem_banks/0")
    assert (node["simd_count"], node["p2p_links_count"]) == (120, 0)
    assert (node["ctl_stack_size"], node["cwsr_size"]) == wave_save_sizes(60)[:2]
    assert (bank["heap_type"], bank["size_in_bytes"]) == (2, 16 << 30)
    assert "cwsr_size" not in properties(machine("1", "linux=6.1"), f"{NODES}/1")


@pytest.mark.parametrize(("option", "path"), [("deny=kfd", "/dev/kfd"), ("deny=render", "/dev/dri/renderD128")])
def test_missing_permission(machine, option, path):
    assert machine().may_open(path)
    host = machine("1", option)
    assert host.exists(path) and not host.may_open(path)
    with pytest.raises(PermissionError):
        host.open(path)


@pytest.mark.parametrize("path", ["/dev/null", "/sys/kernel", "/proc/self/maps", "/dev/dri/../null"])
def test_no_real_file_shows(machine, path):
    host = machine()
    assert not host.exists(path) and not host.may_open(path)
    for use in (host.open, host.read_text, host.list_dir):
        with pytest.raises(FileNotFoundError):
            use(path)


def test_files_and_folders_are_told_apart(machine):
    host = machine()
    with pytest.raises(IsADirectoryError):
        host.read_text(NODES)
    with pytest.raises(IsADirectoryError):
        host.open("/dev/dri")
    with pytest.raises(NotADirectoryError):
        host.list_dir("/dev/kfd")
