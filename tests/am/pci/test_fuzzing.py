"""Seeded mutations of the discovery table and of the firmware files."""

import ctypes

import pytest

from baregpu.autogen import amd_discovery as abi
from baregpu.autogen import amd_ucode
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.am.pci import discovery
from baregpu.drivers.am.pci.family import FAMILIES
from baregpu.drivers.am.pci.firmware import Firmware
from baregpu.drivers.am.pci.mmio import Block
from baregpu.drivers.am.pci.models import NAVI_31, firmware_files
from baregpu.host import firmware
from tests.am.pci.test_tables import card_info, checksum, discovery_table
from tests.mutations import fuzz

HEADER_BYTES = 256


def resealed(binary):
    """With right checksums, or a mutation would seldom get further than the first."""
    if len(binary) < ctypes.sizeof(abi.binary_header):
        return binary
    binary = bytearray(binary)
    header = abi.binary_header.from_buffer(binary)
    for number, size_place in ((abi.IP_DISCOVERY, slice(6, 8)), (abi.GC, slice(8, 12)), (abi.HARVEST_INFO, None)):
        table = binary[header.table_list[number].offset :]
        size = int.from_bytes(table[size_place], "little") if size_place else ctypes.sizeof(abi.harvest_table)
        header.table_list[number].checksum = checksum(table[:size])
    header.binary_checksum = checksum(binary[10 : header.binary_size])
    return bytes(binary)


def use_table(binary):
    """The driver loops over the shader arrays, and makes a mask of their units."""
    shaders = discovery.parse(resealed(binary)).shaders
    assert 0 < shaders.gc_num_se * shaders.gc_num_sa_per_se <= 16
    assert 0 < shaders.gc_num_wgp0_per_sa + shaders.gc_num_wgp1_per_sa <= 16


@pytest.mark.parametrize("wide", [False, True])
def test_mutated_discovery_tables(wide):
    outcomes = fuzz(use_table, discovery_table([(abi.SDMA0_HWID, 1)], wide), rounds=400)
    assert outcomes["accepted"] and len(outcomes) > 6


@pytest.mark.parametrize("engines", [0, 3])
def test_a_table_with_copy_engines_that_the_chip_cannot_have(engines):
    blocks = {name: discovery.Ip(version, []) for name, version in NAVI_31.versions.items()}
    with pytest.raises(DeviceUnavailable, match=f"lists {engines} copy engines"):
        discovery.check_versions(discovery.Discovery(blocks, engines, None), NAVI_31)


def test_a_table_that_leaves_out_a_segment_of_registers():
    with pytest.raises(DeviceUnavailable, match="does not say where GRBM_STATUS is"):
        Block(None, FAMILIES["gfx1100"]().registers["GC"], []).address("GRBM_STATUS")


def fuzz_firmware(host, chip, monkeypatch, rounds):
    info, family = card_info(host), FAMILIES[chip]()
    files = {name: firmware.load(host, name) for name, _ in firmware_files(info).values()}
    monkeypatch.setattr(firmware, "load", lambda host, name: files[name])
    for name, good in list(files.items()):

        def parse(data, name=name, good=good):
            files[name] = good._replace(data=data)
            Firmware(host, info, family)

        outcomes = fuzz(parse, good.data, rounds, places=range(HEADER_BYTES // 2))
        assert outcomes["accepted"] and len(outcomes) > 2, name
        files[name] = good


def test_mutated_firmware(machines, monkeypatch):
    fuzz_firmware(machines.host(), machines.chip, monkeypatch, rounds=50)


def test_a_psp_file_with_countless_parts_is_refused_at_once(machines, monkeypatch):
    """Each may ask for a copy of 1 MiB."""
    host, load = machines.host(), firmware.load
    place = amd_ucode.psp_firmware_header_v2_0.psp_fw_bin_count.offset

    def damaged(host, name):
        path, data = load(host, name)
        return path, data[:place] + b"\0\0\1\0" + data[place + 4 :] if "sos" in name else data

    monkeypatch.setattr(firmware, "load", damaged)
    with pytest.raises(DeviceUnavailable, match=r"sos.bin is damaged: it lists \d+ parts"):
        Firmware(host, card_info(host), FAMILIES[machines.chip]())
