"""The boot of Ampere and Ada: FWSEC, the booters and the sequencer."""

from contextlib import suppress

import pytest

from tests.mockgpu.nvidia_card.rig import GSP, MAILBOX0, MIB, RISCV_CPUCTL, SEC2, WPR2_HI, WPR2_LO, Stuck


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    ("chip", "options", "pio"), [("sm_86", "", False), ("sm_89", "fuses=old", False), ("sm_89", "vram=1G", True)]
)
def test_a_boot_starts_the_gsp(cold, chip, options, pio):
    rig = cold(chip, options, pio=pio).boot()
    assert (rig.status, rig.log) == (0, "")
    assert rig.stages == ["card booted", "FWSEC-FRTS", "GSP started"]
    assert rig.read(GSP + RISCV_CPUCTL) == 0x80
    handover = rig.firmware.handover
    assert handover.libos_arguments == rig.libos
    assert handover.reserved == range((rig.read(WPR2_LO) << 8) - MIB, rig.top)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("wait for the card", "still booting"),
        ("reset", "only after a reset"),
        ("release", "held in reset"),
        ("scrubbing", "still scrubbing"),
        ("no context", "waits for a context"),
        ("dma wait", "before its DMA was idle"),
        ("frts", "FWSEC has not set up FRTS"),
        ("second reset", "fresh from a reset"),
        ("libos", "lack the address"),
    ],
)
def test_each_step_is_needed(cold, step, reason):
    rig = cold(skip=[step])
    with suppress(Stuck):
        rig.boot()
    assert reason in rig.log
    assert rig.firmware.handover is None


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("core", 0x10, "RISC-V core is selected"),
        ("transcfg", 1, "virtual addresses"),
        ("high base", 0x100, "DMA never ends"),
        ("code command", 0x610, "no secure block"),
        ("code", flipped, "no whole program"),
        ("data", flipped, "DMEM does not begin"),
        ("paraaddr", 0, "BROM_PARAADDR is 0x0"),
        ("engine", 4, "ENGIDMASK is 0x4"),
        ("ucode", 1, "UCODE_ID is 0x1"),
        ("algorithm", 0, "MOD_SEL is 0x0"),
        ("bootvec", 0, "tag of BOOTVEC"),
        ("fwsec signature", 1, "FWSEC lacks its signature for fuse version 3"),
        ("booter signature", 1, "booter_load lacks its signature for fuse version 1"),
        ("command", 0, "neither FRTS nor SB"),
        ("flags", 0, "READ_VBIOS_DESC"),
        ("media", 1, "FRTS_REGION_DESC"),
        ("frts", lambda right: right + MIB, "below the VGA workspace"),
        ("frts", lambda right: right - MIB, "do not name the FRTS region"),
        ("magic", 0, "has magic 0x0"),
        ("fbSize", MIB, "but the card has"),
        ("gspFwOffset", lambda right: right - 4096, "gspFwOffset is"),
        ("gspFwHeapSize", 130 * MIB, "reach beyond gspFwOffset"),
        ("gspFwHeapSize", 64 * MIB, "less than 88"),
        ("gspFwRsvdStart", 0, "must begin with its heap"),
        ("sizeOfRadix3Elf", 4096, "no signed .fwimage"),
        ("pages", lambda pages: [*pages[:-2], pages[-1], pages[-2]], "not the signed .fwimage"),
        ("pages", lambda pages: [pages[0] | 1, *pages[1:]], "which is no page"),
        ("pages", lambda pages: [0, *pages[1:]], "cannot read the GSP's image"),
        ("family", "ga10x", "not ad102's .fwsignature_ad10x"),
        ("sizeOfBootloader", 4096, "not ad102's boot loader"),
        ("bootloaderCodeOffset", 0, "boot loader's offsets"),
    ],
)
def test_a_wrong_value_is_refused(cold, name, change, reason):
    rig = cold(**{name: change})
    with suppress(Stuck):
        assert rig.boot().status
    assert reason in rig.log
    assert rig.firmware.handover is None


def test_the_falcon_core_may_be_started_with_nothing_to_run(cold):
    rig = cold()
    rig.poll(0x118234, 0xFF, 0xFF)
    rig.reset(GSP)
    rig.mail(GSP, 7)
    rig.start(GSP)
    assert (rig.read(GSP + MAILBOX0), rig.log) == (7, "")


def test_a_second_boot_needs_an_unload(cold):
    rig = cold().boot().boot()
    assert rig.read(0x1438) >> 16 and rig.status
    assert "FWSEC: WPR2 is up already" in rig.log and "holds a GSP's firmware already" in rig.log
    assert (rig.unload(), rig.read(WPR2_HI), rig.read(0x1454)) == (0, 0, 0)
    assert rig.boot().status == 0
    assert rig.stages[3:] == ["FWSEC-SB", "WPR2 down", "FWSEC-FRTS", "GSP started"]


def test_the_unloader_leaves_a_running_gsp_alone(cold):
    rig = cold().boot()
    assert rig.booter("booter_unload", 0xFF << 32 | 0xFF)
    assert rig.booter("booter_unload", 0x1000)
    assert "still runs" in rig.log and "must hold 0xff" in rig.log
    assert rig.read(WPR2_HI) and rig.firmware.handover


def sequenced(rig):
    resumed = []
    with suppress(Stuck):
        rig.sequence(rig.card.chip.processor.sequence(lambda: resumed.append(True)))
    return bool(resumed)


def test_the_sequencer_revives_the_gsp(cold):
    rig = cold().boot()
    assert sequenced(rig) and rig.firmware.handover
    assert (rig.read(SEC2 + MAILBOX0), rig.read(GSP + RISCV_CPUCTL), rig.log) == (0, 0x80, "")


@pytest.mark.parametrize(("options", "seen"), [("", [0x80, 0]), ("fault=sequencer-early", [0, 0])])
def test_a_suspended_gsp_is_not_active(cold, options, seen):
    rig = cold(options=options).boot()
    rig.card.chip.processor.sequence(list)
    assert [rig.read(GSP + RISCV_CPUCTL) for _ in seen] == seen
    assert rig.read(GSP + MAILBOX0) == 1 << 31


@pytest.mark.parametrize("more", [{"skip": [opcode]} for opcode in (0, 1, 5, 6, 8)] + [{"libos again": 4096}], ids=str)
def test_the_sequencer_must_be_followed(cold, more):
    assert not sequenced(cold(**more).boot())


@pytest.mark.parametrize("stage", ["gfw", "scrub", "dma", "fwsec", "booter", "resume", "unload"])
def test_a_stage_can_be_silent(cold, stage):
    rig = cold(options=f"fault={stage}-silent")
    with pytest.raises(Stuck):
        rig.boot().sequence(rig.card.chip.processor.sequence(list))
        rig.unload()
    assert not rig.log


@pytest.mark.parametrize("stage", ["fwsec", "booter", "resume", "unload"])
def test_a_stage_can_refuse(cold, stage):
    rig = cold(options=f"fault={stage}-refused").boot()
    assert rig.status or not sequenced(rig) or rig.unload()
    assert f"fault={stage}-refused" in rig.log
