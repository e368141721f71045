"""Booting: on every kind of machine, and with every kind of failure."""

import re

import numpy as np
import pytest

import baregpu as bg
from baregpu.drivers.am import probe
from baregpu.drivers.am.pci import engines, gfx, models, psp, smu, transport
from baregpu.drivers.am.pci.copy_engines import CopySlots
from baregpu.drivers.am.pci.gpu import Gpu
from baregpu.drivers.am.pci.vram import TMR_BYTES
from baregpu.hcq.commands import CommandBuffer
from baregpu.mockgpu.amd.pci.compute import ComputeQueue
from baregpu.mockgpu.amd.pci.graphics import Graphics
from baregpu.mockgpu.amd.pci.sdma import CopyQueue
from tests.am.pci.machines import assert_computes, counters, store
from tests.machines import run_command

REQUIRED_STEPS = {
    "set up the bus interface": "byte 0x7f000",  # where HDP's flush was to go
    "open the doorbells": "doorbell",
    "enable the MM hub": "MM",
    "allow DMA": "master",
    "load the PSP's keys and drivers": "must be loaded before SOS",
    "start the secure OS": "the secure OS is not running",
    "create the PSP ring": "there is no ring",
    "load the table of contents": "TOC.* must be loaded first",
    "load the SMU firmware": "SMU's firmware must be loaded first",
    "set up trusted memory": "no trusted memory",
    "load the graphics firmware": "must be loaded first",
    "start the RLC autoload": "has not started the RLC's autoload",
    "connect to the SMU": "SetDriverDramAddrHigh",
    "enable the SMU's features": "EnableAllSmuFeatures",
    "wait for the RLC autoload": "nobody waited for the RLC's autoload",
    "point the processors at their firmware": "firmware's entry",
    "enable the GFX hub": "GC",
    "set the graphics constants": "SH_MEM_CONFIG",
    "route the doorbells": "doorbell",
    "start the MEC": "halted",
    "start the copy engines": "HALT",
}
"""Each, with what the card says when it is left out."""
OPTIONAL_STEPS = (
    "learn what VRAM the firmware keeps",  # only newer firmware tells, and the driver stays clear of the top anyway
    "keep the graphics core powered",  # GFXOFF is off until a driver allows it (amdgpu_gfx_off_ctrl)
    "start the RLC",  # the autoload has: gfx_v11_0_rlc_resume adds only what power gating needs
    "enable the interrupt ring",  # engines write their fences without it (amdgpu_fence_fallback)
    "raise the clocks",  # amdgpu leaves them to the SMU by default
    "gate the memory paths' clocks",  # amdgpu runs with cg_mask=0
    "gate the graphics clocks",
    "test the rings",
)
"""A card computes without these, but slowly, wastefully, or blind to errors."""
BOOKKEEPING = ("map the BARs", "discover the blocks", "make the page tables")
"""Without these the driver has nothing to tell the card."""


def leave_out(monkeypatch, step):
    run = Gpu._step
    monkeypatch.setattr(Gpu, "_step", lambda gpu, name, action: name == step or run(gpu, name, action))


def failed_boot(machines, options=""):
    host = machines.host(options, doomed=True)
    with pytest.raises(bg.DeviceUnavailable) as failure:
        machines.open_on(host)
    return host, failure.value


@pytest.mark.parametrize(
    "options",
    ["", "user", "iommu,aspm", "iommu=passthrough,firmware=zst", "iommu=noiommu,firmware=xz", "aspm=firmware"],
)
def test_a_cold_card_boots_and_the_mock_objects_to_nothing(machines, options):
    card = machines.open(options)
    assert_computes(card)
    assert counters(card).resets == 0
    card.close()
    assert card.host.kernel_log() == []


@pytest.mark.parametrize("options", ["", "iommu", "bar=small", "fault=reset-loses-bars"])
def test_a_card_that_amdgpu_left_running_is_reset(machines, options):
    card = machines.open(f"boot=amdgpu,{options}")
    assert_computes(card)
    assert (counters(card).resets, counters(card).refusals) == (1, 0)


def test_too_little_vram_is_not_blamed_on_the_bar(machines):
    with pytest.raises(bg.DeviceUnavailable, match="MiB of VRAM leave no room"):
        machines.open("vram=64M")


def test_a_resizable_bar_grows(machines):
    vram = machines.open("bar=resizable").transport.gpu.chip.vram
    assert vram.visible == vram.size


def test_harvested_compute_units_are_not_counted(machines):
    assert machines.open("cus=54").card.compute_units == 54


def test_every_step_is_classified(card):
    assert set(card.transport.gpu.steps) == {*REQUIRED_STEPS, *OPTIONAL_STEPS, *BOOKKEEPING}


@pytest.mark.parametrize("step", REQUIRED_STEPS)
def test_the_card_refuses_a_boot_without(machines, monkeypatch, step):
    monkeypatch.setattr(psp, "PSP_SECONDS", 0.1)  # the mock's PSP answers at once or never
    leave_out(monkeypatch, step)
    if step == "load the table of contents":  # the driver would miss the size that it tells, before the card objects
        monkeypatch.setattr(psp.Psp, "reservations", lambda psp: setattr(psp, "_tmr_bytes", TMR_BYTES) or [])
    if (machines.chip, step) == ("gfx1201", "set up trusted memory"):
        return assert_computes(machines.open())  # its boot loader has done that
    host = machines.host(doomed=True)
    logged = []  # before the driver's report, whose reads the card might also object to
    monkeypatch.setattr(transport, "report", lambda gpu: logged.extend(host.kernel_log()) or [])
    with pytest.raises(bg.DeviceUnavailable):
        machines.open_on(host)
    assert re.search(REQUIRED_STEPS[step], "\n".join(logged))


@pytest.mark.parametrize("step", OPTIONAL_STEPS)
def test_the_card_computes_without(machines, monkeypatch, step):
    leave_out(monkeypatch, step)
    assert_computes(machines.open())


def test_a_card_whose_smu_answers_is_reset_whatever_its_flag_says(machines, monkeypatch):
    running = smu.Smu.is_running
    host = machines.host("boot=amdgpu")
    monkeypatch.setattr(smu.Smu, "is_running", lambda smu: host.cards[0].counters.resets and running(smu))
    assert_computes(machines.open_on(host))


def test_an_idle_core_is_not_enough_without_a_complete_autoload(machines, monkeypatch):
    monkeypatch.setattr(gfx, "AUTOLOAD_SECONDS", 0.01)
    monkeypatch.setattr(Graphics, "_read_boot_status", lambda graphics: 0)
    with pytest.raises(bg.DeviceUnavailable, match="the RLC's autoload did not happen"):
        machines.open()


@pytest.mark.parametrize(("kind", "queue"), [("compute", ComputeQueue), ("copy", CopyQueue)])
def test_a_second_pipe_or_engine_that_fails_is_left_unused(machines, monkeypatch, kind, queue):
    stalled, dead = queue.stalled, re.compile(r"compute queue 1\.1\.|SDMA1")
    monkeypatch.setattr(queue, "stalled", lambda queue: "it is dead" if dead.match(queue.name) else stalled(queue))
    monkeypatch.setattr(engines, "TEST_SECONDS", 0.5)
    card = machines.open()
    assert re.search(rf"the test of {kind} queue 1 did not happen.*stays unused", "\n".join(card.report()))
    for extra in [card.create_queue(kind, 4096) for _ in range(3)]:
        card.submit(CommandBuffer(extra).signal(card.signal(), 1)).wait(30)
    with pytest.raises(bg.DeviceFault):
        store(card, np.uint64(0x123456000)).wait(30)
    assert_computes(card)


def test_a_slot_that_takes_a_second_ring_only_after_a_reset(machines, monkeypatch):
    monkeypatch.setattr(engines, "TEST_SECONDS", 0.5)
    unload = CopySlots.unload

    def unload_and_halt(slots, slot):
        unload(slots, slot)
        slots._engines[slot].update(f"{slots._core}_CNTL", HALT=1)

    monkeypatch.setattr(CopySlots, "unload", unload_and_halt)
    card = machines.open()
    assert_computes(card)
    assert "reset between rings" in "\n".join(card.report())


def test_the_card_refuses_a_boot_over_amdgpu_s_without_a_reset(machines, monkeypatch):
    monkeypatch.setattr(Gpu, "_reset", lambda gpu: None)
    host, _ = failed_boot(machines, "boot=amdgpu")
    assert "needs a mode-1 reset" in host.kernel_log()[-1]


@pytest.mark.parametrize(
    ("obstacle", "remedy"),
    [
        ("permission", "no permission.*sudo"),
        ("driver", "amdgpu.*bare PCIe with `echo [0-9a-f:.]+ . sudo tee /sys/.*/driver/unbind`"),
        ("busy", "another process"),
        ("capability", "CAP_SYS_ADMIN"),
        ("memlock", "RLIMIT_MEMLOCK.*ulimit"),
        ("lockdown", "locked down.*Secure Boot"),
        ("audio", "audio function.*vfio-pci"),
        ("translated", "IOMMU.*vfio-pci"),
    ],
)
def test_an_obstacle_is_named_before_anything_is_written(machines, obstacle, remedy):
    host = machines.host(f"obstacle={obstacle}")
    (candidate,) = probe(host)
    assert re.search(remedy, candidate.problem)
    with pytest.raises(bg.DeviceUnavailable, match=remedy):
        candidate.open()
    assert host.cards[0].counters.register_writes == 0


def test_probing_does_not_touch_a_usable_card(machines):
    host = machines.host()
    (candidate,) = probe(host)
    assert (candidate.chip, candidate.problem) == (machines.chip, None)
    assert host.cards[0].counters.register_reads == host.cards[0].counters.register_writes == 0


@pytest.mark.parametrize(
    ("variant", "why"), [("missing", "is missing"), ("truncated", "is truncated"), ("foreign", "is for IP version")]
)
def test_bad_firmware_is_refused_by_name_before_any_write(machines, variant, why):
    host, error = failed_boot(machines, f"firmware={variant},bar=small")
    assert re.search(rf"amdgpu/\w+\.bin {why}.*linux-firmware", str(error))
    assert host.cards[0].counters.register_writes == 0


def test_an_unknown_ip_version_is_refused_by_name(machines, monkeypatch):
    model = next(model for model in models.MODELS.values() if model.chip == machines.chip)
    found = model.versions["MMHUB"]
    monkeypatch.setitem(model.versions, "MMHUB", found._replace(revision=9))
    host, error = failed_boot(machines)
    assert f"it has MMHUB {found}" in str(error)
    assert host.cards[0].counters.register_writes == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("discovery", "'discover the blocks'.*checksum"),
        ("psp-silent@1", "loading of KDB did not happen.*C2PMSG_35"),
        ("psp-silent@14", "the PSP's answer to the firmware"),
        ("load-refused@14", "the PSP refused the firmware"),
        ("smu-silent@1", "the SMU's answer to GetSmuVersion"),
        ("rlc-silent", "the RLC's autoload.*BOOTLOAD_STATUS"),
    ],
)
def test_a_failed_boot_names_its_step_and_lets_go_of_the_card(machines, fault, message):
    host, error = failed_boot(machines, f"fault={fault}")
    assert re.search(message, str(error))
    assert "\n" not in str(error)
    assert not host.open_files


def test_a_failed_boot_tells_enough_to_mend_the_driver(machines):
    _, error = failed_boot(machines, "fault=rlc-silent")
    (note,) = error.__notes__
    for wanted in (
        r"1002:\w{4} revision",
        r"BAR 5: ",
        r"GC 1\d\.0\.\d, registers at 0x1260",
        r"_mec\.bin: version 0x",
        r"enable the SMU's features, wait for the RLC autoload\n",
        r"write MP1_SMN_C2PMSG_66 = ",
        r"IH_RB_CNTL = 0x\w+ RB_ENABLE=0x1",
        r"graphics core:\n  RLC_RLCS_BOOTLOAD_STATUS = 0x00000000",
        r"link status",
    ):
        assert re.search(wanted, note), wanted
    assert "cannot be read" not in note


@pytest.mark.parametrize("writes", [0, 1, 120, 180, 500])
def test_a_card_that_falls_off_the_bus_during_its_boot(machines, writes):
    _, error = failed_boot(machines, f"fault=offbus@{writes}")
    assert "off the bus" in str(error)


def test_a_card_that_falls_off_the_bus_later(machines):
    first = machines.open()
    assert_computes(first)
    card = machines.open(f"fault=offbus@{counters(first).register_writes + 100}")
    with pytest.raises(bg.DeviceUnavailable, match="off the bus"):
        for _ in range(200):
            store(card, card.alloc(1 << 20)).wait(30)
            card.drop_caches()
    for use in (lambda: card.alloc(1 << 22), card.sensors, lambda: assert_computes(card)):
        with pytest.raises(bg.DeviceUnavailable, match="off the bus"):
            use()
    assert "off the bus" in "\n".join(card.report())


def test_sensors(card):
    before = card.sensors()
    kept = card.alloc(64 << 20)
    after = card.sensors()
    assert after.memory_used_bytes - before.memory_used_bytes == kept.nbytes
    assert after.memory_total_bytes == card.host.cards[0].card.vram_bytes
    assert after.core_mhz == card.host.cards[0].card.engine_clock_mhz
    assert (after.temperature_c, after.power_w) == (35, 20)


def test_the_trace_names_registers_and_fields():
    program = "import baregpu; baregpu.device('amd:0')"
    trace = run_command(["-c", program], MOCKGPU="gfx1100:pci", BAREGPU_DEBUG="mmio").stderr
    assert re.search(r"\[mmio\] \S+ write GCVM_CONTEXT0_CNTL = 0x\w+ ENABLE_CONTEXT=0x1 PAGE_TABLE_DEPTH=0x3", trace)
    assert "write SDMA1_QUEUE0_RB_CNTL" in trace
    assert "SMU message EnableAllSmuFeatures" in trace
