"""Builds the machine that MOCKGPU and MOCKGPU_OPTIONS describe."""

from collections.abc import Callable
from functools import partial

from baregpu.core.errors import Error
from baregpu.mockgpu.amd.card import VENDOR_ID, Card, build_card
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kfd.driver import KfdDriver
from baregpu.mockgpu.pci.config import Identity
from baregpu.mockgpu.pci.device import PciDevice, Slot
from baregpu.mockgpu.pci.function import HIGH_WINDOW_BYTES
from baregpu.mockgpu.pci.kernel import PciKernel, publish_held_card
from baregpu.mockgpu.pci.storage import exclusive
from baregpu.mockgpu.spec import (
    ADRENO_CHIPS,
    AMD_CHIPS,
    BARE_CHIPS,
    NVIDIA_CHIPS,
    Options,
    check_options_apply,
    parse_gpus,
    parse_options,
)


def create_host(spec: str, options: str) -> MockHost:
    """A fresh machine. Each kind of device adds its own files to the host."""
    gpus, variants = parse_gpus(spec), parse_options(options)
    check_options_apply(options, gpus)
    amd = {number: gpu for number, gpu in enumerate(gpus) if gpu.chip in AMD_CHIPS}
    held = {number: build_card(gpu.chip, variants) for number, gpu in amd.items() if not gpu.pci}
    bare = {number: gpu.chip for number, gpu in enumerate(gpus) if gpu.pci}
    if not bare and (variants.fault or variants.obstacle):
        chip = next((gpu.chip for gpu in gpus if gpu.chip in BARE_CHIPS), BARE_CHIPS[0])
        raise Error(f"MOCKGPU_OPTIONS: `fault` and `obstacle` need a bare card; write MOCKGPU={chip}:pci")
    if (variants.fuses == "old" or variants.boot == "nvidia") and set(bare.values()).isdisjoint(NVIDIA_CHIPS):
        raise Error("MOCKGPU_OPTIONS: `fuses` and `boot=nvidia` need a bare NVIDIA card; write MOCKGPU=sm_89:pci")
    host = MockHost()
    host.fabric.options = variants
    if variants.sanitize or variants.seed is not None:
        _add_checks(host, variants)
    host.add_text("/proc/sys/kernel/osrelease", f"{variants.linux}.0\n")
    if held:
        _load_amdgpu(host, held, variants)
    if nvidia := {number: gpu.chip for number, gpu in enumerate(gpus) if gpu.chip in NVIDIA_CHIPS and not gpu.pci}:
        _load_nvidia(host, nvidia, variants)
    for number, gpu in enumerate(gpus):
        if gpu.chip in ADRENO_CHIPS:
            from baregpu.mockgpu.kgsl.driver import KgslDriver

            KgslDriver(host, number, variants).install()
    if bare:
        _plug_in(host, bare, variants)
    return host


def _plug_in(host: MockHost, chips: dict[int, str], options: Options) -> None:
    builders: dict[int, Callable[[Slot], PciDevice]] = {}
    faults: list[str] = []
    for number, chip in chips.items():
        if chip in AMD_CHIPS:
            from baregpu.mockgpu.amd.pci import device as amd

            builders[number] = partial(amd.create_device, build_card(chip, options))
            faults += amd.FAULTS
        else:
            from baregpu.mockgpu.nv import card
            from baregpu.mockgpu.nv.pci import device as nvidia

            builders[number] = partial(nvidia.create_device, card.build_card(chip, options))
            faults += nvidia.faults_of(chip)
    if options.fault and options.fault.name not in faults:
        known = ", ".join(dict.fromkeys(faults))
        raise Error(f"MOCKGPU_OPTIONS: unknown fault {options.fault.name!r}; choose from {known}")
    with exclusive(options.state):
        PciKernel(host, options).install(builders)


def _add_checks(host: MockHost, options: Options) -> None:
    from baregpu.mockgpu.notes import SanitizerNotes, SeededNotes
    from baregpu.mockgpu.turns import Turns

    fabric = host.fabric
    if options.seed is not None:
        fabric.turns = Turns(options.seed)
        host.buffers = SeededNotes(fabric.turns)
    if options.sanitize:
        from baregpu.mockgpu.sanitizer.machine import Sanitizer

        fabric.sanitizer = Sanitizer(fabric.reports)
        host.buffers = SanitizerNotes(fabric.turns, fabric.sanitizer)


def _load_amdgpu(host: MockHost, cards: dict[int, Card], options: Options) -> None:
    KfdDriver(host, cards, options).install()
    for number, card in cards.items():
        start = (number + 1) * HIGH_WINDOW_BYTES
        publish_held_card(host, number, Identity(VENDOR_ID, card.device_id), {0: range(start, start + card.bar_bytes)})


def _load_nvidia(host: MockHost, chips: dict[int, str], options: Options) -> None:
    from baregpu.mockgpu import libcuda
    from baregpu.mockgpu.nv import card
    from baregpu.mockgpu.nvrm.driver import NvidiaDriver

    cards = {number: card.build_card(chip, options) for number, chip in chips.items()}
    NvidiaDriver(host, cards, options).install()
    libcuda.install(host, cards, options)
