"""The cards that this driver boots, known by their PCI ids alone: probing may not touch a card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.host import firmware
from baregpu.host.interface import Host
from baregpu.host.pci import obstacles
from baregpu.host.pci.sysfs import PciInfo

VRAM_BAR = 0
DOORBELL_BAR = 2
REGISTER_BAR = 5
REVISION_WITH_OWN_RLC = (0x744C, 0xCE)
"""The RX 7900 GRE (gfx_v11_0_init_microcode)."""


class Version(NamedTuple):
    """Of an IP: one of a chip's hardware blocks."""

    major: int
    minor: int
    revision: int

    def __str__(self) -> str:
        return ".".join(map(str, self))


@dataclass(frozen=True)
class Model:
    name: str
    chip: str
    versions: Mapping[str, Version]
    """The blocks that the driver programs. The card's discovery table must agree."""


def _versions(**versions: tuple[int, int, int]) -> dict[str, Version]:
    return {block: Version(*numbers) for block, numbers in versions.items()}


NAVI_31 = Model(
    "Navi 31",
    "gfx1100",
    _versions(
        GC=(11, 0, 0),
        MP0=(13, 0, 0),
        MP1=(13, 0, 0),
        SDMA0=(6, 0, 0),
        MMHUB=(3, 0, 0),
        ATHUB=(3, 0, 0),
        NBIF=(4, 3, 0),
        OSSSYS=(6, 0, 0),
        HDP=(6, 0, 0),
    ),
)
NAVI_48 = Model(
    "Navi 48",
    "gfx1201",
    _versions(
        GC=(12, 0, 1),
        MP0=(14, 0, 3),
        MP1=(14, 0, 3),
        SDMA0=(7, 0, 1),
        MMHUB=(4, 1, 0),
        ATHUB=(4, 1, 0),
        NBIF=(6, 3, 1),
        OSSSYS=(7, 0, 0),
        HDP=(7, 0, 0),
    ),
)
MODELS: Mapping[int, Model] = {0x744C: NAVI_31, 0x7550: NAVI_48}
"""By PCI device id. The workstation cards are left out: they have ECC, and some need other firmware."""


class FirmwareFile(NamedTuple):
    name: str
    version: Version


def firmware_files(info: PciInfo) -> dict[str, FirmwareFile]:
    """By role (amdgpu_ucode_ip_version_decode)."""

    def file(prefix: str, block: str, suffix: str = "") -> FirmwareFile:
        version = MODELS[info.device].versions[block]
        return FirmwareFile(f"amdgpu/{prefix}_{'_'.join(map(str, version))}{suffix}.bin", version)

    return {
        "sos": file("psp", "MP0", "_sos"),
        "smu": file("smu", "MP1"),
        "sdma": file("sdma", "SDMA0"),
        **{role: file("gc", "GC", f"_{role}") for role in ("pfp", "me", "mec", "imu")},
        "rlc": file("gc", "GC", "_rlc_1" if (info.device, info.revision) == REVISION_WITH_OWN_RLC else "_rlc"),
    }


def obstacle(host: Host, info: PciInfo) -> str | None:
    """Why a card of a known model cannot be booted, and the remedy. Only reads."""
    if problem := obstacles.obstacle(host, info):
        return problem
    for bar in (VRAM_BAR, DOORBELL_BAR, REGISTER_BAR):
        if bar not in info.bars:
            return (
                f"Linux gave its BAR {bar} no address; enable Above 4G Decoding in the BIOS, or boot with pci=realloc"
            )
    for name, _ in firmware_files(info).values():
        if firmware.find(host, name) is None:
            return f"the firmware {name} is missing; {firmware.remedy(name)}"
    return None
