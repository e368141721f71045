"""What differs between the chips: their blocks, and where those lie."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from baregpu.core.units import KIB, MIB

Version = tuple[int, int, int]


class IpBlock(NamedTuple):
    version: Version
    bases: tuple[int, ...]
    """Where its segments of registers start, in words."""
    registers: str = ""
    """The module of `baregpu.autogen` that has them."""
    prefix: str = ""
    """Which of that module's registers are this block's."""


# Linux learns these from the card. They are what its headers give for the generation before
# (sienna_cichlid_ip_offset.h, yellow_carp_offset.h), and agree with the addresses that it uses before discovery.
_GC = (0x1260, 0xA000, 0x1C000, 0x2402C00)
_MMHUB = (0x1A000, 0x2408800)
_NBIO = (0, 0x14, 0xD20, 0x10400, 0x241B000, 0x4040000)
_MP = (0x16000, 0xDC0000, 0xE00000, 0xE40000, 0x243FC00)
_MP1_14 = (0x16000, 0x16200, *_MP[2:])  # mp_14_0_2_offset.h has the same mailboxes, counted from segment 1.
_OSSSYS = (0x10A0, 0x240A000)
_HDP = (0xF20, 0x240A400)
_ATHUB = (0xC00, 0x2408C00)
_SMUIO = (0x16800, 0x16A00, 0x440000, 0x2401000)
_THM = (0x16600, 0x2400C00)


@dataclass(frozen=True, slots=True, kw_only=True)
class Asic:
    tag: str
    """How signed firmware names the chip."""
    revision: int
    blocks: dict[str, IpBlock]
    """By their names in soc15_hw_ip.h."""
    smu_interface: str
    smu_interface_version: int
    sources: str
    """The module that has its interrupt sources, and their prefix there."""
    source_prefix: str
    register_bar_bytes: int
    doorbell_bar_bytes: int
    mec_pipes: int
    power_limit_watts: int
    boot_time_tmr: bool
    """Whether the boot firmware has set aside the trusted memory region (psp_early_init)."""

    @property
    def generation(self) -> int:
        return self.blocks["GC"].version[0]

    def firmware_name(self, kind: str, block: str, suffix: str = "") -> str:
        """As amdgpu_ucode_ip_version_decode spells it."""
        return f"amdgpu/{kind}_{'_'.join(map(str, self.blocks[block].version))}{suffix}.bin"


def bindings(name: str) -> ModuleType:
    """Imported on demand, so that a card that nobody opens costs nothing."""
    return importlib.import_module(f"baregpu.autogen.{name}")


NAVI_31 = Asic(
    tag="NV31",
    revision=0xC8,
    blocks={
        "GC": IpBlock((11, 0, 0), _GC, "gc_11_0_0"),
        "SDMA0": IpBlock((6, 0, 0), _GC),
        "SDMA1": IpBlock((6, 0, 0), _GC),
        "MMHUB": IpBlock((3, 0, 0), _MMHUB, "mmhub_3_0_0"),
        "ATHUB": IpBlock((3, 0, 0), _ATHUB, "athub_3_0_0"),
        "NBIF": IpBlock((4, 3, 0), _NBIO, "nbio_4_3_0"),
        "MP0": IpBlock((13, 0, 0), _MP, "mp_13_0_0", "MP0_"),
        "MP1": IpBlock((13, 0, 0), _MP, "mp_13_0_0", "MP1_"),
        "OSSSYS": IpBlock((6, 0, 0), _OSSSYS, "osssys_6_0_0"),
        "HDP": IpBlock((6, 0, 0), _HDP, "hdp_6_0_0"),
        "SMUIO": IpBlock((13, 0, 6), _SMUIO, "smuio_13_0_6"),
        "THM": IpBlock((13, 0, 3), _THM, "thm_13_0_2"),
    },
    smu_interface="smu_13_0_0",
    smu_interface_version=0x3D,
    sources="soc21",
    source_prefix="GFX_11_0_0__SRCID__",
    register_bar_bytes=MIB,
    doorbell_bar_bytes=2 * MIB,
    mec_pipes=4,
    power_limit_watts=303,
    boot_time_tmr=False,
)
NAVI_48 = Asic(
    tag="NV48",
    revision=0xC0,
    blocks={
        "GC": IpBlock((12, 0, 1), _GC, "gc_12_0_0"),
        "SDMA0": IpBlock((7, 0, 1), _GC),
        "SDMA1": IpBlock((7, 0, 1), _GC),
        "MMHUB": IpBlock((4, 1, 0), _MMHUB, "mmhub_4_1_0"),
        "ATHUB": IpBlock((4, 1, 0), _ATHUB, "athub_4_1_0"),
        "NBIF": IpBlock((6, 3, 1), _NBIO, "nbif_6_3_1"),
        "MP0": IpBlock((14, 0, 3), _MP, "mp_14_0_2", "MPASP_"),
        "MP1": IpBlock((14, 0, 3), _MP1_14, "mp_14_0_2", "MP1_"),
        "OSSSYS": IpBlock((7, 0, 0), _OSSSYS, "osssys_7_0_0"),
        "HDP": IpBlock((7, 0, 0), _HDP, "hdp_7_0_0"),
        "SMUIO": IpBlock((14, 0, 2), _SMUIO, "smuio_14_0_2"),
        "THM": IpBlock((14, 0, 2), _THM, "thm_14_0_2"),
    },
    smu_interface="smu_14_0_2",
    smu_interface_version=0x2E,
    sources="soc24",
    source_prefix="GFX_12_0_0__SRCID__",
    register_bar_bytes=512 * KIB,
    doorbell_bar_bytes=2 * MIB,
    mec_pipes=2,
    power_limit_watts=304,
    boot_time_tmr=True,
)
ASICS = {"gfx1100": NAVI_31, "gfx1201": NAVI_48}
