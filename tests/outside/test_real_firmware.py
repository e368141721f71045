"""The driver parses Debian's firmware for both chips, and boots the mock with it. Needs apt with a Debian mirror."""

import pytest

from baregpu.autogen import amd_ucode
from baregpu.drivers.am.pci.family import FAMILIES
from baregpu.drivers.am.pci.firmware import Firmware
from baregpu.host.pci import sysfs
from baregpu.mockgpu.machine import create_host
from tests.outside.debian_firmware import firmware_folder
from tests.outside.journals import CHIPS, named, run_ours

pytestmark = pytest.mark.parametrize("chip", CHIPS)

AMD = 0x1002
SIGNED_MAGIC = slice(16, 20)


def parse(chip):
    host = create_host(f"{chip}:pci", f"firmware={firmware_folder()}")
    card = next(info for info in sysfs.scan(host, AMD) if info.address == host.cards[0].slot.address)
    return Firmware(host, card, FAMILIES[chip]())


def test_each_image_is_cut_out_where_its_signed_header_starts(chip):
    firmware = parse(chip)
    for file in firmware.files.values():
        assert file.data == (firmware_folder() / file.name).read_bytes()
    for image in (firmware.smu, *firmware.graphics):
        assert image.data[SIGNED_MAGIC] == b"$PS1", image.kind
    assert {"KDB", "SPL", "SYS_DRV", "SOS", "TOC"} <= set(firmware.components)
    assert {start & 0xFFFFFFFF for start in firmware.entry_points.values()} == {amd_ucode.RS64_FW_UC_START_ADDR_LO}


def test_the_card_boots_with_every_image(chip):
    """The mock's PSP checks each image's type, size and digest against the header that AMD signed."""
    firmware = parse(chip)
    journal = run_ours(chip, f"firmware={firmware_folder()}")
    assert named(journal, "refusal") == []
    loaded = {entry.name: entry.value for entry in journal if entry.kind == "firmware"}
    assert set(firmware.components) - {"RL"} <= set(loaded)
    for image in (firmware.smu, *firmware.graphics):
        assert 0 < loaded[image.kind] <= len(image.data)
    assert loaded["SMU"] > 100_000  # no stand-in
