"""What differs between the chips, as far as booting goes."""

from dataclasses import dataclass

from baregpu.core.units import MIB

REVISION = 0xA1


@dataclass(frozen=True, slots=True, kw_only=True)
class Asic:
    name: str
    """As in the path of its firmware."""
    signature_section: str
    """Of the GSP's firmware file."""
    subsystem_id: int
    audio_id: int = 0
    """Of its second function, if it has one."""
    mmu_version: int = 2
    cot_version: int = 0
    """Of FSP's chain-of-trust message. Zero for a chip that boots through FWSEC and SEC2."""
    display: bool = True
    register_bar_bytes: int = 16 * MIB
    instance_bar_bytes: int = 32 * MIB
    vram_bar: int = 1
    """The index in config space of what NVIDIA calls BAR1. Its BAR2 follows at this index plus 2."""

    @property
    def has_fsp(self) -> bool:
        return self.cot_version > 0

    @property
    def instance_bar(self) -> int:
        return self.vram_bar + 2


ASICS = {
    "sm_86": Asic(name="ga102", signature_section=".fwsignature_ga10x", subsystem_id=0x147D, audio_id=0x1AEF),
    "sm_89": Asic(name="ad102", signature_section=".fwsignature_ad10x", subsystem_id=0x165B, audio_id=0x22BA),
    "sm_90": Asic(
        name="gh100",
        signature_section=".fwsignature_gh100",
        subsystem_id=0x16C1,
        mmu_version=3,
        cot_version=1,
        display=False,
        vram_bar=2,
    ),
    "sm_120": Asic(
        name="gb202",
        signature_section=".fwsignature_gb20x",
        subsystem_id=0x2057,
        audio_id=0x22E8,
        mmu_version=3,
        cot_version=2,
        register_bar_bytes=64 * MIB,
    ),
}
