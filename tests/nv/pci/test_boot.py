"""Booting: on every kind of machine, and with every kind of failure."""

import dataclasses
import re

import pytest

import baregpu as bg
from baregpu.autogen import nv_regs as regs
from baregpu.drivers.nv import probe
from baregpu.drivers.nv.pci import gpu as gpu_module
from baregpu.drivers.nv.pci import models
from baregpu.drivers.nv.pci.falcon import Falcon
from baregpu.drivers.nv.pci.gpu import Gpu
from baregpu.drivers.nv.pci.sequencer import Sequencer
from tests.conformance.kernels import assert_works
from tests.nv.pci.machines import ADA, BLACKWELL, CHIPS, HOPPER, counters, only_on

FSP_CHIPS = HOPPER, BLACKWELL
REQUIRED_STEPS = {
    "wait for the card's own boot": (CHIPS, "still booting"),
    "allow DMA": (CHIPS, "master"),
    "queue the system's description": (CHIPS, None),
    "run FWSEC-FRTS": ((ADA,), "FRTS"),
    "reset the GSP into RISC-V": ((ADA,), "fresh from a reset"),
    "run the booter": ((ADA,), None),
    "send the chain of trust": (FSP_CHIPS, None),
}
"""Each, with its chips and what the card says when it is left out. None: it waits for ever, and says nothing."""
OPTIONAL_STEPS = (
    "set the flush page",  # tinygrad boots real cards without one
    "wait for the RISC-V core",  # only a check, and a version for debuggers
    "wait for the end of lockdown",  # only a check: init-done comes later still
)
BOOKKEEPING = (
    "map the registers",
    "identify the chip",
    "place the firmware in host memory",
    "wait for the GSP's firmware",
    "ask for the card's description",
    "open VRAM",
)
"""Without these the driver has nothing to go on with."""


def leave_out(monkeypatch, step):
    run = Gpu._boot_step
    monkeypatch.setattr(Gpu, "_boot_step", lambda gpu, name, action: name == step or run(gpu, name, action))


def failed_boot(machines, options=""):
    host = machines.host(options, doomed=True)
    with pytest.raises(bg.DeviceUnavailable) as failure:
        machines.boot_on(host)
    return host, failure.value


def refusals(machines, monkeypatch):
    """What the card says of a boot that fails, before the driver's report, whose reads it might also object to."""
    logged = []
    monkeypatch.setattr(gpu_module, "report", lambda gpu: logged.extend(gpu.function.host.kernel_log()) or [])
    failed_boot(machines)
    return "\n".join(logged)


@pytest.mark.parametrize("options", ["user", "iommu=passthrough,aspm,firmware=zst", "aspm=firmware,firmware=xz"])
def test_a_cold_card_boots_and_unloads_and_the_mock_objects_to_nothing(machines, options):
    host = machines.host(options)
    gpu = machines.boot_on(host)
    assert counters(host).resets == 0
    gpu.close()
    assert gpu.steps[-1] == "clear the flush page"
    assert host.kernel_log() == []


@only_on("sm_86")
def test_ampere_computes_with_older_fuses_and_a_bar_that_grows(machines):
    card = machines.open("fuses=old,bar=resizable")
    assert_works(card)
    assert card.transport.gpu.vram.visible == card.transport.gpu.vram.size


def test_every_step_is_classified(machines):
    required = {step for step, (chips, _) in REQUIRED_STEPS.items() if machines.chip in chips}
    assert set(machines.boot_on(machines.host()).steps) - {*OPTIONAL_STEPS, *BOOKKEEPING} == required


@pytest.mark.parametrize(
    ("machines", "step"),
    [(chip, step) for step, (chips, _) in REQUIRED_STEPS.items() for chip in chips],
    indirect=["machines"],
)
def test_the_card_refuses_a_boot_without(machines, monkeypatch, step):
    leave_out(monkeypatch, step)
    assert re.search(REQUIRED_STEPS[step][1] or "^$", refusals(machines, monkeypatch))


@only_on(ADA)
@pytest.mark.parametrize(
    ("owner", "method", "reason"),
    [
        (Falcon, "_reset_engine", "reset"),
        (Falcon, "_await_scrubbing", "scrub"),
        (Falcon, "allow_physical_dma", "context"),
        (Falcon, "_fetch", "^$"),  # An empty falcon just halts.
        (Sequencer, "_reset", "RISC-V core is selected"),
        (Sequencer, "_modify", "register writes"),
        (Sequencer, "_resume", "^$"),
    ],
)
def test_the_card_refuses_a_boot_without_part_of_a_step(machines, monkeypatch, owner, method, reason):
    monkeypatch.setattr(owner, method, lambda *_, **__: None)
    assert re.search(reason, refusals(machines, monkeypatch))


def test_the_card_computes_without_the_optional_steps(machines, monkeypatch):
    for step in OPTIONAL_STEPS:
        leave_out(monkeypatch, step)
    assert_works(machines.open())


@pytest.mark.parametrize(
    ("obstacle", "remedy"),
    [
        ("permission", "no permission.*sudo"),
        ("busy", "another process"),
        ("capability", "CAP_SYS_ADMIN"),
        ("memlock", "RLIMIT_MEMLOCK.*ulimit"),
        ("lockdown", "locked down.*Secure Boot"),
        ("translated", "IOMMU.*vfio-pci"),
        ("driver", "nvidia|nouveau"),
    ],
)
def test_an_obstacle_is_named_before_anything_is_written(machines, obstacle, remedy):
    assert_obstacle(machines, obstacle, remedy)


@only_on(ADA, BLACKWELL)
def test_the_audio_function_may_hold_the_group(machines):
    assert_obstacle(machines, "audio", "audio function.*vfio-pci")


def assert_obstacle(machines, obstacle, remedy):
    host = machines.host(f"obstacle={obstacle}")
    (candidate,) = probe(host)
    assert re.search(remedy, candidate.problem)
    with pytest.raises(bg.DeviceUnavailable, match=remedy):
        candidate.open()
    assert counters(host).register_reads == counters(host).register_writes == 0


@pytest.mark.parametrize(
    ("variant", "why"), [("missing", "is not in"), ("truncated", "truncated"), ("foreign", "(another chip|version)")]
)
def test_bad_firmware_is_refused_by_name_before_any_write(machines, variant, why):
    host, error = failed_boot(machines, f"firmware={variant}")
    assert re.search(rf"nvidia/\w+/gsp/\w+-570\.144\.bin .*{why}.*linux-firmware", str(error))
    assert counters(host).register_writes == 0


@only_on(ADA)
def test_another_chip_is_refused_by_name(machines, monkeypatch):
    monkeypatch.setattr(models, "MODELS", [dataclasses.replace(models.GA102, device_ids=models.AD102.device_ids)])
    monkeypatch.setattr(gpu_module, "Firmware", lambda host, _, load=gpu_module.Firmware: load(host, "AD102"))
    host, error = failed_boot(machines)
    assert "its chip is AD102, not the GA102" in str(error)
    assert counters(host).register_writes == 0
    names = [models.chip_name(chip_id) for chip_id in (0x167, 0x170, 0x194, 0x1A0, 0x1B3, 0x134)]
    assert names == ["TU117", "GA100", "AD104", "GB100", "GB203", "chip 0x134"]


@only_on(HOPPER)
def test_confidential_computing_is_refused_by_name(machines):
    host = machines.host()
    mode = regs.PGC6_AON_SECURE_SCRATCH_GROUP_20_CC
    read = host.cards[0].read_register
    host.cards[0].read_register = lambda bar, offset: 1 if offset == mode.offset else read(bar, offset)
    with pytest.raises(bg.DeviceUnavailable, match="confidential-computing mode; turn that off"):
        machines.boot_on(host)
    assert (counters(host).register_writes, counters(host).resets) == (0, 0)


FAILURES = [
    (ADA, "gfw-silent", r"card's own boot.*GFW_BOOT = 0x0+\b.*power-cycle"),
    (ADA, "vbios", "'place the firmware in host memory'.*VBIOS"),
    (ADA, "scrub-silent", "'run FWSEC-FRTS'.*scrubbing of GSP's"),
    (ADA, "dma-silent", "GSP's DMA from host memory"),
    (ADA, "fwsec-silent", "the end of FWSEC-FRTS on GSP"),
    (ADA, "fwsec-refused", "FWSEC-FRTS failed"),
    (ADA, "booter-silent", "the end of booter_load on SEC2"),
    (ADA, "booter-refused", "'run the booter'.*SEC2_FALCON_MAILBOX0 = 0x0*[1-9a-f].*power-cycle"),
    (ADA, "resume-silent", "SEC2's handover"),
    (ADA, "resume-refused", "SEC2"),
    (HOPPER, "gfw-silent", "the FSP's secure boot"),
    (HOPPER, "fsp-silent", "the FSP's reply"),
    (BLACKWELL, "fsp-refused", "'send the chain of trust'.*the FSP refused.*SCRATCH_GROUP_2"),
    (HOPPER, "fmc-silent", "the end of the GSP's lockdown"),
    (BLACKWELL, "fmc-refused", "the FMC failed with error 0x"),
    (BLACKWELL, "gsp-silent", "the start of the GSP's firmware.*GSP_FALCON_MAILBOX0"),
]


@pytest.mark.parametrize(("machines", "fault", "message"), FAILURES, indirect=["machines"])
def test_a_failed_boot_names_its_step_and_leaves_a_stopped_card(machines, fault, message):
    host, error = failed_boot(machines, f"fault={fault}")
    assert re.search(message, str(error))
    assert "\n" not in str(error)
    assert counters(host).resets == bool(counters(host).register_writes)
    assert not host.open_files


def test_a_failed_boot_tells_enough_to_mend_the_driver(machines):
    _, error = failed_boot(machines, "fault=gsp-silent")
    (note,) = error.__notes__
    for wanted in ("10de:", "BAR 0: ", "bootloader-570.144.bin", "write GSP_FALCON_OS", "WPR2_ADDR_HI", "LOGINIT"):
        assert wanted in note
    assert "cannot be read" not in note


@pytest.mark.parametrize("writes", [0, 3, 120])
def test_a_card_that_falls_off_the_bus_during_its_boot(machines, writes):
    host, error = failed_boot(machines, f"fault=offbus@{writes}")
    assert "off the bus" in str(error)
    assert not host.open_files


def test_a_card_that_falls_off_the_bus_later(machines):
    card = machines.open()
    card.host.cards[0].config.on_bus = False
    for use in (lambda: card.alloc(1 << 26), lambda: assert_works(card)):
        with pytest.raises(bg.DeviceUnavailable, match="off the bus"):
            use()
    assert "off the bus" in "\n".join(card.report())


@only_on(ADA)
def test_the_trace_names_steps_registers_and_fields(machines, monkeypatch, capfd):
    monkeypatch.setenv("BAREGPU_DEBUG", "mmio")
    machines.boot_on(machines.host())
    trace = capfd.readouterr().err
    assert re.search(r"\[mmio\] \S+ write SEC2_FALCON_DMATRFCMD = 0x\w+ SEC=0x1 IMEM=0x1 SIZE=0x6", trace)
    assert "step: run the booter" in trace
