"""From a cold card to running queues, and each way to get that wrong."""

import struct
import time

import pytest

from baregpu.autogen import amd_discovery, smu_13_0_0, smu_14_0_2
from baregpu.core.errors import Error
from tests.mockgpu.card.rig import (
    FB,
    IMAGE,
    MIB,
    PSP_RING,
    READY,
    SMU_TABLE,
    STEPS,
    ComputeQueue,
    CopyQueue,
    payload,
)
from tests.mockgpu.client import halves, settle

ALL_ONES = 0xFFFFFFFF
OK, UNKNOWN, REJECTED = 1, 0xFE, 0xFD
COMPLAINTS = {
    "doorbell_aperture": "RCC_DOORBELL_APER_EN is clear",
    "mm_hub": "out of reach through the MM hub",
    "boot_loader": "the secure OS is not running",
    "psp_ring": "there is no ring",
    "toc": "must be loaded first (psp_tmr_init)",
    "smu_firmware": "the SMU's firmware must be loaded first",
    "tmr": "no trusted memory region",
    "graphics_firmware": "RLC_G",
    "autoload": "has not started the RLC's autoload",
    "smu_table": "SetDriverDramAddrHigh and Low must come first",
    "smu_features": "has not had EnableAllSmuFeatures",
    "autoload_wait": "nobody waited for the RLC's autoload",
    "gc_hub": "GCMC_VM_MX_L1_TLB_CNTL needs",
    "page_tables": "ENABLE_CONTEXT is clear",
    "shader_memory": "SH_MEM_CONFIG is not set for VMID 1",
    "doorbell_ports": "DOORBELL_ENTRY_0_CTRL needs ENABLE",
    "doorbell_range": "outside CP_MEC_DOORBELL_RANGE",
    "mec_entry": "was not reset with the firmware's entry",
    "mec_run": "leaves pipe 0 halted",
    "sdma_run": "has HALT or",
}


def refusals(rig):
    return "\n".join(entry.name for entry in rig.card.journal if entry.kind == "refusal")


@pytest.mark.parametrize("options", ["", "iommu,bar=small,vram=1G"])
def test_amdgpus_order_boots_the_card(cold, chip, options):
    rig = cold(chip, options).boot()
    ComputeQueue(rig).run()
    CopyQueue(rig).run(plain=True)
    assert rig.read("RLC_RLCS_BOOTLOAD_STATUS", "BOOTLOAD_COMPLETE")
    assert (rig.log, rig.card.counters.refusals, rig.card.counters.resets) == ("", 0, 0)
    loads = [entry.name for entry in rig.card.journal if entry.kind == "firmware"]
    assert (loads[0], loads[-1], len(loads)) == ("KDB", "RLC_G", rig.card.counters.firmware_loads)
    assert ("smu", "SetDriverDramAddrLow", SMU_TABLE) in rig.card.journal


@pytest.mark.parametrize(
    ("chip", "step"),
    [(chip, step) for chip in ("gfx1100", "gfx1201") for step in COMPLAINTS if (chip, step) != ("gfx1201", "tmr")],
)
def test_a_missing_step_is_named_and_nothing_runs(cold, chip, step):
    assert set(STEPS) - set(COMPLAINTS) == {"interrupt_ring", "invalidation_ranges"}  # Those have tests of their own.
    rig = cold(chip).boot(skip=[step])
    queue = CopyQueue(rig) if step == "sdma_run" else ComputeQueue(rig)
    queue.push()
    deadline = time.monotonic() + 20
    while COMPLAINTS[step] not in refusals(rig):
        assert time.monotonic() < deadline, refusals(rig)
        time.sleep(0.001)
    time.sleep(0.005)
    assert not queue.done()


def test_the_discovery_table_adds_up_and_shows_through_the_window(cold, chip):
    rig = cold(chip, "bar=small")
    start = (rig.mmio.read32(4 * 0xDE3) << 20) - amd_discovery.DISCOVERY_TMR_OFFSET
    table = b""
    for offset in range(start, start + 1024, 4):
        rig.mmio.write32(0, offset & 0x7FFFFFFF | 1 << 31)
        rig.mmio.write32(24, offset >> 31)
        table += struct.pack("<I", rig.mmio.read32(4))
    header = amd_discovery.binary_header.from_buffer_copy(table)
    assert header.binary_signature == amd_discovery.BINARY_SIGNATURE
    assert header.binary_checksum == sum(table[10 : header.binary_size]) & 0xFFFF
    for info in header.table_list[:3]:
        assert info.size and info.checksum == sum(table[info.offset : info.offset + info.size]) & 0xFFFF
    version = (12, 0, 1) if rig.new else (11, 0, 0)
    assert struct.pack("<H6B2I", amd_discovery.GC_HWID, 0, 4, *version, 0, 0x1260, 0xA000) in table
    assert rig.mmio.read32(4 * 0x16061) == READY


def test_an_unknown_register_is_an_error_that_names_it(cold):
    rig = cold()
    with pytest.raises(Error, match=r"word 0x1a001 .* MMHUB"):
        rig.mmio.write32(4 * 0x1A001, 1)
    with pytest.raises(Error, match="byte 0x7f000"):
        rig.mmio.write32(0x7F000, 0)
    rig.write("BIF_BX0_REMAP_HDP_MEM_FLUSH_CNTL", 0x7F000)
    rig.mmio.write32(0x7F000, 0)
    assert rig.card.counters.hdp_flushes == 1


def test_the_boot_loader_wants_its_order(cold, chip):
    rig = cold(chip).boot(until="boot_loader")
    assert rig.boot_command("SOS", rig.sos_images()["SOS"]) & 0xFFFF
    assert "KDB must be loaded before SOS (psp_hw_start)" in rig.log
    assert rig.read(rig.mailbox + "81") == 0
    rig.boot_loader()
    assert rig.read(rig.mailbox + "81")
    assert not rig.boot_command("KDB", rig.sos_images()["KDB"]) & READY


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda image, rig: image[:300] + bytes([image[300] ^ 1]) + image[301:], "does not match its digest"),
        (lambda image, rig: image[:-4], "but has only"),
        (lambda image, rig: rig.file("smu"), "no signed image starts there"),
        (lambda image, rig: rig.graphics_images()["IMU_I"], "is signed as IMU_I"),
        (lambda image, rig: image[:100] + b"84VN" + image[104:], "signed for NV48"),
    ],
)
def test_a_wrong_image_is_refused(cold, spoil, complaint):
    rig = cold().boot(until="smu_firmware")
    assert rig.load("SMU", spoil(payload(rig.file("smu")), rig)).status
    assert complaint in rig.log
    assert rig.message(2)[0] == 0
    assert rig.smu_firmware().status == 0


def test_foreign_firmware_has_the_other_chips_version(cold):
    rig = cold("gfx1100", "firmware=foreign").boot(until="psp_ring")
    assert struct.unpack_from("<2H", rig.file("gc", "_mec"), 12) == (12, 0)
    assert "signed for NV48, and this is NV31" in rig.log


def test_an_image_needs_its_place_and_an_hdp_flush(cold):
    rig = cold().boot(until="graphics_firmware")
    image = rig.graphics_images()["IMU_I"]
    assert rig.load("IMU_I", image, flush=False).status
    assert "no HDP flush" in rig.log
    assert rig.submit(6, *halves(FB + IMAGE + 256), len(image), 68).status
    assert "not aligned to 4 KiB" in rig.log
    assert rig.submit(6, *halves(IMAGE), len(image), 68).status
    assert "outside the system aperture" in rig.log
    assert rig.submit(0x7777).status == 0x100


def test_the_trusted_region_is_checked_and_then_protected(cold):
    rig = cold().boot(until="tmr")
    assert rig.tmr(size=4 * MIB).status and "less than" in rig.log
    assert rig.tmr(start=4 * MIB + 4096).status and "aligned to 1 MiB" in rig.log
    assert rig.tmr(start=PSP_RING) is None
    assert "lies in the PSP's trusted region" in rig.log


def test_autoload_names_what_is_missing(cold, chip):
    rig = cold(chip).boot(until="graphics_firmware")
    rig.graphics_firmware(but="IMU_D")
    assert rig.autoload().status
    assert "AUTOLOAD_RLC: IMU_D must be loaded first" in rig.log


def test_smu_messages(cold, chip):
    rig, api = cold(chip).boot(until="smu_features"), smu_14_0_2 if chip == "gfx1201" else smu_13_0_0
    memory_clock = api.PPCLK_UCLK << 16
    assert rig.message(api.PPSMC_MSG_GetDpmFreqByIndex, memory_clock)[0] == REJECTED
    assert rig.smu_features()[0] == OK
    assert rig.message(0x7F)[0] == UNKNOWN
    assert rig.message(api.PPSMC_MSG_GetDpmFreqByIndex, memory_clock | 0xFF) == (OK, 4)
    assert rig.message(api.PPSMC_MSG_GetDpmFreqByIndex, memory_clock | 4)[0] == REJECTED
    _, level = rig.message(api.PPSMC_MSG_GetDpmFreqByIndex, memory_clock | 2)
    rig.message(api.PPSMC_MSG_SetSoftMinByFreq, memory_clock | level)
    rig.message(api.PPSMC_MSG_TransferTableSmu2Dram, api.TABLE_SMU_METRICS)
    metrics = api.SmuMetrics_t.from_buffer_copy(rig.vram, SMU_TABLE)
    assert metrics.CurrClock[api.PPCLK_UCLK] == level
    assert 20 < metrics.AvgTemperature[api.TEMP_EDGE] < 100
    rig.write("MP1_SMN_C2PMSG_66", api.PPSMC_MSG_GetSmuVersion)
    assert "still holds the last response" in rig.log
    rig.message(api.PPSMC_MSG_AllowGfxOff)
    assert rig.read("CP_STAT") == ALL_ONES
    rig.message(api.PPSMC_MSG_DisallowGfxOff)
    assert rig.read("CP_STAT") == 0


def test_a_card_that_amdgpu_left_needs_a_reset(cold, chip):
    rig = cold(chip, "boot=amdgpu").boot()
    queue = ComputeQueue(rig, 1)
    queue.push()
    settle()
    assert "needs a mode-1 reset first" in refusals(rig) and not queue.done()
    assert rig.mode1_reset() == OK
    before = rig.card.counters.refusals
    ComputeQueue(rig.boot()).run()
    assert (rig.card.counters.refusals, rig.card.counters.resets) == (before, 1)


def test_a_mode1_reset_takes_time_and_loses_nearly_everything(rig, monkeypatch):
    monkeypatch.setattr("baregpu.mockgpu.amd.pci.chip.RESET_SECONDS", 0.3)
    rig.put(100 * MIB, b"data")
    rig.write("SCRATCH_REG7", 5)
    rig.message(2, mailbox=(75, 53, 54))
    assert rig.read("SCRATCH_REG7") == ALL_ONES
    assert "while bus mastering is on" in rig.log
    time.sleep(0.3)
    assert (rig.read("SCRATCH_REG7"), rig.read(rig.mailbox + "81"), rig.read(rig.mailbox + "35")) == (0, 0, READY)
    assert rig.vram[100 * MIB : 100 * MIB + 4] != b"data"
    assert not rig.card.config.bus_master


def test_a_reset_may_lose_the_bars(cold):
    rig = cold(options="fault=reset-loses-bars").boot()
    saved = rig.function.config.save()
    rig.mode1_reset()
    assert rig.read(rig.mailbox + "35") == ALL_ONES
    rig.function.config.restore(saved)
    assert rig.read(rig.mailbox + "35") == READY


@pytest.mark.parametrize(
    ("fault", "loads"), [("psp-silent@3", 2), ("load-refused@7", 6), ("smu-silent", 21), ("rlc-silent", 21)]
)
def test_injected_faults_stop_the_boot(cold, fault, loads):
    rig = cold(options=f"fault={fault}").boot(until="gc_hub")
    assert not rig.read("RLC_RLCS_BOOTLOAD_STATUS")
    assert f"as fault={fault.partition('@')[0]} asks" in rig.log
    assert rig.card.counters.firmware_loads == loads


def test_the_card_falls_off_the_bus(cold):
    rig = cold(options="fault=offbus@2")
    rig.write("SCRATCH_REG0", 1)
    assert rig.read("SCRATCH_REG0") == 1
    rig.write("SCRATCH_REG0", 2)
    assert rig.read("SCRATCH_REG0") == rig.function.config.read(0, 4) == ALL_ONES


def test_an_unknown_fault_is_refused(machine):
    with pytest.raises(Error, match="unknown fault 'nope'; choose from offbus, die"):
        machine("gfx1100:pci", "fault=nope")


def test_a_damaged_discovery_table_fails_its_checksum(cold):
    rig = cold(options="fault=discovery")
    table = rig.vram[rig.card.vram.size - amd_discovery.DISCOVERY_TMR_OFFSET :]
    header = amd_discovery.binary_header.from_buffer_copy(table)
    assert header.binary_signature == amd_discovery.BINARY_SIGNATURE
    assert header.binary_checksum != sum(table[10 : header.binary_size]) & 0xFFFF
