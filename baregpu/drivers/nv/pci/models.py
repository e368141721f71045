"""The chips that this driver boots, known by their PCI ids alone: probing may not touch a card."""

from dataclasses import dataclass

from baregpu.core.units import KIB, MIB
from baregpu.drivers.nv.pci.images.files import file_name
from baregpu.host import firmware
from baregpu.host.interface import Host
from baregpu.host.pci import obstacles
from baregpu.host.pci.sysfs import PciInfo

REGISTER_BAR = 0
DMA_BITS = 47
"""What Ampere and Ada can address. Later chips reach further."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """The numbers are those of nouveau's rm/r570/rm.c and subdev/fsp, and of nova-core's HALs."""

    name: str
    chip_id: int
    """In NV_PMC_BOOT_42."""
    device_ids: range
    sm_version: int
    """A key of `generation.GENERATIONS`."""
    mmu_version: int = 2
    config_mirror: int = 0x88000
    """Where BAR 0 shows config space."""
    cot_version: int = 0
    """Of the chain-of-trust message. Zero for a chip without an FSP."""
    non_wpr_heap_bytes: int = MIB
    pmu_bytes: int = 0


GA102 = Model(name="GA102", chip_id=0x172, device_ids=range(0x2200, 0x2280), sm_version=0x806)
AD102 = Model(name="AD102", chip_id=0x192, device_ids=range(0x2680, 0x2700), sm_version=0x809)
GH100 = Model(
    name="GH100",
    chip_id=0x180,
    device_ids=range(0x2300, 0x2340),  # Above are the GH200s, whose memory hangs on the CPU's link.
    sm_version=0x900,
    mmu_version=3,
    config_mirror=0x92000,
    cot_version=1,
    non_wpr_heap_bytes=2 * MIB,
)
GB202 = Model(
    name="GB202",
    chip_id=0x1B2,
    device_ids=range(0x2B80, 0x2C00),
    sm_version=0xC00,
    mmu_version=3,
    config_mirror=0x92000,
    cot_version=2,
    non_wpr_heap_bytes=2 * MIB + 128 * KIB,
    pmu_bytes=24 * MIB + 128 * KIB,
)
MODELS = (GA102, AD102, GH100, GB202)
FAMILY_NAMES = {0x14: "GV1", 0x16: "TU1", 0x17: "GA1", 0x18: "GH1", 0x19: "AD1", 0x1A: "GB1", 0x1B: "GB2"}
"""By architecture, which is a chip id without its last digit."""
IRREGULAR_NAMES = {0x167: "TU117", 0x168: "TU116"}


def chip_name(chip_id: int) -> str:
    architecture, implementation = divmod(chip_id, 16)
    family = FAMILY_NAMES.get(architecture)
    regular = f"{family}0{implementation:X}" if family else f"chip {chip_id:#x}"
    return IRREGULAR_NAMES.get(chip_id, regular)


def model_of(info: PciInfo) -> Model | None:
    return next((model for model in MODELS if info.device in model.device_ids), None)


def vram_bar(info: PciInfo) -> int:
    """The number that PCI gives NVIDIA's BAR1. Where BAR0 has 64 bits, as on an H100, it takes two numbers."""
    return 1 if 1 in info.bars else 2


def obstacle(host: Host, info: PciInfo) -> str | None:
    """Why a card cannot be booted, and the remedy. Only reads."""
    model = model_of(info)
    if model is None:
        known = ", ".join(model.name for model in MODELS)
        return f"device {info.device:04x} has none of the chips that boot over bare PCIe ({known}); load nvidia"
    if problem := obstacles.obstacle(host, info):
        return problem
    if len(info.bars) < 3 or REGISTER_BAR not in info.bars:
        return "Linux gave a BAR of it no address; enable Above 4G Decoding in the BIOS, or boot with pci=realloc"
    loaders = ("fmc",) if model.cot_version else ("booter_load", "booter_unload")
    for part in (*loaders, "bootloader", "gsp"):
        name = file_name(model.name.lower(), part)
        if firmware.find(host, name) is None:
            return f"the firmware {name} is missing; {firmware.remedy(name)}"
    return None
