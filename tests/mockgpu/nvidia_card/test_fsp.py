"""The boot of Hopper and Blackwell: FSP's messages, the chain of trust and lockdown."""

import pytest

from tests.mockgpu.nvidia_card.rig import GSP, MAILBOX0, MIB, RISCV_CPUCTL, WPR2_HI, Stuck

LOCKDOWN = 1 << 13


@pytest.mark.parametrize(("chip", "more"), [("sm_90", {}), ("sm_120", {}), ("sm_120", {"packet": 100})])
def test_a_boot_goes_through_lockdown(cold, chip, more):
    rig = cold(chip, **more).boot()
    assert (rig.reply, rig.status, rig.log) == (0, 0, "")
    hidden, locked, *_, released = rig.seen
    assert hidden[0] == 0xBADF4100 and locked[0] & LOCKDOWN and locked[1] and not released[0] & LOCKDOWN
    assert rig.read(GSP + RISCV_CPUCTL) == 0x80
    handover = rig.firmware.handover
    assert (handover.libos_arguments, handover.frts_offset) == (rig.libos, rig.top - 3 * MIB)
    assert handover.reserved == range(rig.top - 136 * MIB, rig.top)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"skip": ["wait for the card"]}, "still booting"),
        ({"skip": ["tail"]}, "the tail comes first"),
        ({"vendor": 0x1002}, "vendor-defined"),
        ({"packet": 400, "sequence": 0}, "neither starts a message"),
        ({"options": "fault=fsp-silent"}, ""),
    ],
)
def test_a_bad_packet_gets_no_reply(cold, more, reason):
    rig = cold("sm_90", **more)
    with pytest.raises(Stuck):
        rig.boot()
    assert reason in rig.log


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"version": 1}, "gb202 takes version 2"),
        ({"frts": MIB}, "a multiple of 2 MiB"),
        ({"hash": bytes(48)}, "the hash is not"),
        ({"signature": bytes(96)}, "the signature is not"),
        ({"image": lambda image: image[:-8]}, "not the signed FMC"),
        ({"options": "firmware=foreign"} | {"family": "tu10x"}, "the public key is not"),
        ({"options": "fault=fsp-refused"}, "fault=fsp-refused"),
    ],
)
def test_fsp_rejects_a_wrong_chain_of_trust(cold, more, reason):
    rig = cold("sm_120", **more).boot()
    assert (rig.reply, rig.status, rig.read(WPR2_HI)) == (0xA1, 0xBADF4100, 0)
    assert reason in rig.log


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"rm boot": 0}, "bIsGspRmBoot"),
        ({"arguments": 0}, "LibOS arguments"),
        ({"family": "cc_gh100"}, "not gh100's .fwsignature_gh100"),
        ({"pmuReservedSize": 24 * MIB}, "leaves no room"),
        ({"gspFwHeapSize": 1 << 60}, "do not fit"),
        ({"frtsSize": 0}, "do not name the FRTS region"),
        ({"options": "fault=fmc-refused"}, "fault=fmc-refused"),
        ({"options": "fault=fmc-silent"}, ""),
    ],
)
def test_fmc_fails_in_lockdown(cold, more, reason):
    rig = cold("sm_90", **more).boot()
    assert rig.reply == 0 and rig.status and rig.seen[-1][0] & LOCKDOWN
    assert reason in rig.log and rig.firmware.handover is None


def test_a_second_boot_needs_an_unload(cold):
    rig = cold("sm_90").boot()
    assert rig.boot().reply == 0x9E
    rig.card.chip.processor.suspend()
    assert (rig.read(GSP + MAILBOX0), rig.read(GSP + RISCV_CPUCTL), rig.read(WPR2_HI)) == (1 << 31, 0x10, 0)
    assert (rig.boot().reply, rig.status) == (0, 0)


def test_a_reply_must_be_taken_before_the_next_message(cold):
    rig = cold("sm_90", skip=["take reply"])
    rig.poll(0x200BC, 0xFF, 0xFF)
    assert rig.send(0x13, bytes(8)) == 0xA0
    with pytest.raises(AssertionError):
        rig.boot()
    assert "has not been taken" in rig.log
