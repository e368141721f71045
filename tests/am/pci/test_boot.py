"""Booting: on every kind of machine, and with every kind of failure."""

import re

import pytest

import baregpu as bg
from baregpu.drivers.am import probe
from baregpu.drivers.am.pci import models, psp
from baregpu.drivers.am.pci.gpu import Gpu
from tests.am.pci.machines import assert_computes, counters, store
from tests.machines import run_command

REQUIRED_STEPS = {
    "set up the bus interface": "byte 0x7f000",  # where HDP's flush was to go
    "open the doorbells": "doorbell",
    "enable the MM hub": "MM",
    "allow DMA": "master",
    "load the PSP's keys and drivers": "must be loaded before SOS",
    "start the secure OS": "the secure OS did not happen",
    "create the PSP ring": "there is no ring",
    "load the table of contents": "TOC|0 bytes of trusted memory",
    "load the SMU firmware": "SMU's firmware must be loaded first",
    "set up trusted memory": "no trusted memory",
    "load the graphics firmware": "must be loaded first",
    "start the RLC autoload": "has not started the RLC's autoload",
    "connect to the SMU": "SetDriverDramAddrHigh",
    "enable the SMU's features": "EnableAllSmuFeatures",
    "point the processors at their firmware": "firmware's entry",
    "enable the GFX hub": "GC",
    "set the graphics constants": "SH_MEM_CONFIG",
    "route the doorbells": "doorbell",
    "start the MEC": "halted",
    "start the copy engines": "HALT",
}
"""Each, with what the card, or a postcondition, says when it is left out."""
OTHER_STEPS = {
    # The driver's own bookkeeping, and checks.
    *("map the BARs", "discover the blocks", "make the page tables", "test the rings", "wait for the RLC autoload"),
    "learn what VRAM the firmware keeps",
    # A card computes without these, but slowly, wastefully, or blind to errors.
    *("keep the graphics core powered", "start the RLC", "raise the clocks", "enable the interrupt ring"),
    *("gate the memory paths' clocks", "gate the graphics clocks"),
}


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


def test_a_resizable_bar_grows(machines):
    vram = machines.open("bar=resizable").transport.gpu.chip.vram
    assert vram.visible == vram.size


def test_harvested_compute_units_are_not_counted(machines):
    assert machines.open("cus=54").card.compute_units == 54


def test_every_step_is_classified(card):
    assert set(card.transport.gpu.steps) == {*REQUIRED_STEPS, *OTHER_STEPS}


@pytest.mark.parametrize("step", REQUIRED_STEPS)
def test_the_card_refuses_a_boot_without(machines, monkeypatch, step):
    monkeypatch.setattr(psp, "PSP_SECONDS", 0.1)  # the mock's PSP answers at once or never
    run = Gpu._step
    monkeypatch.setattr(Gpu, "_step", lambda gpu, name, action: name == step or run(gpu, name, action))
    if (machines.chip, step) == ("gfx1201", "set up trusted memory"):
        return assert_computes(machines.open())  # its boot loader has done that
    host, error = failed_boot(machines)
    assert re.search(REQUIRED_STEPS[step], "\n".join([*host.kernel_log(), str(error)]))


def test_the_card_refuses_a_boot_over_amdgpu_s_without_a_reset(machines, monkeypatch):
    monkeypatch.setattr(Gpu, "_reset", lambda gpu: None)
    host, _ = failed_boot(machines, "boot=amdgpu")
    assert "needs a mode-1 reset" in host.kernel_log()[-1]


@pytest.mark.parametrize(
    ("obstacle", "remedy"),
    [
        ("permission", "no permission.*sudo"),
        ("driver", "amdgpu"),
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
