"""The card on its bus: identity, resets, stored state and the machine around it."""

from itertools import pairwise

import pytest

from baregpu.core.errors import Error
from baregpu.host.pci.sysfs import describe
from baregpu.mockgpu.pci.config import EXPRESS
from tests.mockgpu.nvidia_card.rig import GSP, MIB, RISCV_CPUCTL, WPR2_HI

GIB = 1 << 30


@pytest.mark.parametrize(
    ("chip", "boot_0", "mirror", "identity", "bars"),
    [
        ("sm_86", 0x172000A1, 0x88000, 0x220410DE, {0: 16 * MIB, 1: 32 * GIB, 3: 32 * MIB}),
        ("sm_89", 0x192000A1, 0x88000, 0x268410DE, {0: 16 * MIB, 1: 32 * GIB, 3: 32 * MIB}),
        ("sm_90", 0x180000A1, 0x92000, 0x233010DE, {0: 16 * MIB, 2: 128 * GIB, 4: 32 * MIB}),
        ("sm_120", 0x1B2000A1, 0x92000, 0x2B8510DE, {0: 64 * MIB, 1: 32 * GIB, 3: 32 * MIB}),
    ],
)
def test_identity(cold, chip, boot_0, mirror, identity, bars):
    rig = cold(chip)
    assert (rig.read(0), rig.read(0xA00), rig.read(mirror)) == (boot_0, boot_0 & ~0xFF | 0xA1000, identity)
    assert {index: bar.size for index, bar in rig.function.info.bars.items()} == bars
    local = rig.read(0x100CE0)
    assert rig.read(0x1183A4) == local >> 4 << (local & 15) == rig.top // MIB
    assert rig.read(0x820C04) == (chip == "sm_90") != rig.host.exists("/sys/bus/pci/devices/0000:03:00.1")


def test_an_unknown_register_is_named(cold):
    with pytest.raises(Error, match=r"no register at 0xa04 \(the nearest is PMC_BOOT_42"):
        cold().read(0xA04)


def test_cards_of_all_kinds_share_a_machine(machine):
    host = machine("sm_120:pci*2,gfx1100:pci,sm_89,sm_89:pci", "fault=psp-silent")
    bars = [bar for card in host.cards.values() for bar in describe(host, card.slot.address).bars.values()]
    bars.sort(key=lambda bar: bar.address)
    assert all(low.address + low.size <= high.address for low, high in pairwise(bars))
    assert host.list_dir("/lib/firmware/nvidia") and host.exists("/dev/nvidiactl")
    assert all(card._chip is None for card in host.cards.values())


@pytest.mark.parametrize(("spec", "fault"), [("sm_90:pci", "fwsec-silent"), ("sm_89:pci,gfx1100", "psp-silent")])
def test_a_fault_needs_a_card_that_has_it(machine, spec, fault):
    with pytest.raises(Error, match=r"unknown fault .* gfw-silent"):
        machine(spec, f"fault={fault}")


@pytest.mark.parametrize(("chip", "options"), [("sm_89", ""), ("sm_120", "iommu")])
def test_a_card_left_running_boots_after_a_reset(cold, chip, options):
    rig = cold(chip, f"boot=nvidia,{options}")
    assert rig.read(WPR2_HI) and rig.read(GSP + RISCV_CPUCTL) == 0x80
    rig.boot()
    assert "WPR2 is up already" in rig.log and rig.firmware.handover is None
    rig.function.reset()
    assert (rig.read(WPR2_HI), rig.read(0x1183A4), rig.card.counters.resets) == (0, 0, 1)
    rig.function.set_bus_master(True)
    assert rig.boot().status == 0


@pytest.mark.parametrize(("address", "offset", "bit"), [("03:00.0", EXPRESS + 8, 0x8000), ("00:01.1", 0x3E, 0x40)])
def test_a_reset_through_config_space_loses_the_bars(cold, address, offset, bit):
    rig = cold().boot()
    config = rig.host.open(f"/sys/bus/pci/devices/0000:{address}/config")
    with rig.card.config.preserved():
        config.write(offset, bit.to_bytes(2, "little"))
        assert rig.read(0) == 0xFFFFFFFF
    assert (rig.read(WPR2_HI), rig.firmware.handover) == (0, None)


def test_a_card_outlives_its_process(cold, tmp_path):
    first = cold(options=f"state={tmp_path},vram=1G").boot()
    wpr2 = first.read(WPR2_HI)
    first.host.exit_process()
    second = cold(options=f"state={tmp_path},vram=1G")
    assert (second.read(WPR2_HI), second.read(GSP + RISCV_CPUCTL)) == (wpr2, 0x80)
    assert (second.unload(), second.boot().status) == (0, 0)


def test_a_card_falls_off_the_bus(cold):
    rig = cold(options="fault=offbus@2")
    rig.write(0x1400, 5)
    assert rig.read(0x1400) == 5
    rig.write(0x1400, 6)
    assert rig.read(0x1400) == 0xFFFFFFFF


def test_the_flash_can_be_blank(cold):
    assert cold().read(0x300000) & 0xFFFF == 0xAA55
    assert cold(options="fault=vbios").read(0x300000) == 0xFFFFFFFF
