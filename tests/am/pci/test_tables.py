"""What the driver reads from a card and from files, in shapes that the mock card does not offer."""

import ctypes
import struct

import pytest

import baregpu as bg
from baregpu.autogen import amd_discovery as abi
from baregpu.autogen import amd_ucode
from baregpu.core.units import GIB, MIB
from baregpu.drivers.am.pci import discovery, psp
from baregpu.drivers.am.pci.family import FAMILIES
from baregpu.drivers.am.pci.firmware import Firmware
from baregpu.drivers.am.pci.models import firmware_files
from baregpu.hcq.ranges import Run
from baregpu.host import firmware
from baregpu.host.pci import sysfs
from baregpu.mockgpu.amd.pci.psp import Psp as MockPsp
from tests.am.pci.machines import assert_computes


def checksum(data):
    return sum(data) & 0xFFFF


def discovery_table(harvested=(), wide=False):
    """A graphics core and two copy engines."""
    header = abi.binary_header(binary_signature=abi.BINARY_SIGNATURE, version_major=1)
    start, die = ctypes.sizeof(header), bytes(abi.die_header(num_ips=3))
    for block, instance in ((abi.GC_HWID, 0), (abi.SDMA0_HWID, 0), (abi.SDMA0_HWID, 1)):
        die += bytes(abi.ip_v3(hw_id=block, instance_number=instance, num_base_address=2, major=11, revision=3))
        die += struct.pack("<2Q", 7 << 32 | 0x1260, 0xC000A000) if wide else struct.pack("<2I", 0x1260, 0xA000)
    blocks = abi.ip_discovery_header(signature=abi.DISCOVERY_TABLE_SIGNATURE, num_dies=1)
    blocks.base_addr_64_bit, blocks.size = wide, ctypes.sizeof(blocks) + len(die)
    blocks.die_info[0].die_offset = start + ctypes.sizeof(blocks)
    shaders = abi.gc_info_v1_0(gc_num_se=6, gc_num_sa_per_se=2, gc_num_wgp0_per_sa=4)
    shaders.header = abi.gpu_info_header(table_id=abi.GC_TABLE_ID, version_major=1, size=ctypes.sizeof(shaders))
    harvest = abi.harvest_table(header=abi.harvest_info_header(signature=abi.HARVEST_TABLE_SIGNATURE))
    for entry, (block, instance) in zip(harvest.list, harvested, strict=False):
        entry.hw_id, entry.number_instance = block, instance
    body = b""
    for number, table in enumerate((bytes(blocks) + die, bytes(shaders), bytes(harvest))):
        header.table_list[number] = abi.table_info(offset=start + len(body), checksum=checksum(table))
        body += table
    header.binary_size = start + len(body)
    header.binary_checksum = checksum(bytes(header)[10:] + body)
    return bytes(header) + body


@pytest.mark.parametrize("wide", [False, True])
def test_blocks_with_narrow_and_wide_addresses(wide):
    found = discovery.parse(discovery_table(wide=wide))
    assert found.blocks["GC"] == ((11, 0, 3), [0x1260, 0xA000])
    assert (found.copy_engines, found.shaders.gc_num_se) == (2, 6)


def test_harvested_blocks_are_left_out():
    found = discovery.parse(discovery_table([(abi.SDMA0_HWID, 1), (abi.GC_HWID, 0)]))
    assert (set(found.blocks), found.copy_engines) == ({"SDMA0"}, 1)


def test_a_damaged_or_short_discovery_table_is_refused():
    table = discovery_table()
    for place in range(8, len(table)):
        for damaged in (table[:place] + bytes([table[place] ^ 0x10]) + table[place + 1 :], table[:place]):
            with pytest.raises(bg.DeviceUnavailable, match="discovery table cannot be used"):
                discovery.parse(damaged)


def card_info(host):
    return next(info for info in sysfs.scan(host) if info.class_code >> 16 == 3)


def test_no_word_of_a_firmware_header_can_cause_more_than_a_refusal(machines, monkeypatch):
    host = machines.host()
    info, family = card_info(host), FAMILIES[machines.chip]()
    files = {name: firmware.load(host, name) for name, _ in firmware_files(info).values()}
    monkeypatch.setattr(firmware, "load", lambda host, name: files[name])
    refusals = 0
    for name, good in list(files.items()):
        for place in range(0, ctypes.sizeof(amd_ucode.rlc_firmware_header_v2_3), 4):
            files[name] = good._replace(data=good.data[:place] + b"\xf0\xff\xff\x7f" + good.data[place + 4 :])
            try:
                images = Firmware(host, info, family).graphics
                assert all(0 < len(image.data) <= MIB for image in images)
            except bg.DeviceUnavailable as error:
                assert name in str(error)
                refusals += 1
        files[name] = good
    assert refusals >= 5 * len(files)  # at least its size, format, version, and one part's offset and size


def test_the_7900_gre_has_its_own_rlc_firmware():
    info = sysfs.PciInfo("", 0x1002, 0x744C, 0xCE, 0, 0, 0, None, {})
    assert firmware_files(info)["rlc"].name == "amdgpu/gc_11_0_0_rlc_1.bin"


@pytest.mark.parametrize("chip", ["gfx1201"])
def test_a_reserve_that_does_not_end_with_vram_is_ignored(machines, monkeypatch):
    def report(mock, command):
        command.resp.uresp.fw_reserve_info.reserve_size = 128 * MIB  # from 0, over the driver's own

    monkeypatch.setattr(MockPsp, "_report_reserve", report)
    card = machines.open()
    assert_computes(card)
    assert "does not end with VRAM" in "\n".join(card.report())


def test_vram_that_the_firmware_keeps_stays_out_of_use_in_the_next_process_too(machines, monkeypatch, tmp_path):
    kept = Run(GIB, 3 * MIB)
    with monkeypatch.context() as patch:
        patch.setattr(psp.Psp, "reservations", lambda psp: [kept])
        machines.open(f"state={tmp_path},vram=2G")
    machines.end_processes()
    card = machines.open(f"state={tmp_path},vram=2G")
    assert_computes(card)
    region = card.allocate_region(card.free_bytes(host=False) // MIB * MIB, host=False)
    assert all(run.end <= kept.address or kept.end <= run.address for run in region.vram)
