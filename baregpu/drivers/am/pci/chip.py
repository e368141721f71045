"""What every hardware block works with: the registers, VRAM, and the three kinds of address that VRAM has."""

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.pci.discovery import Discovery
from baregpu.drivers.am.pci.family import Family
from baregpu.drivers.am.pci.mmio import MEMORY_SIZE, Block, Mmio, fixed_register
from baregpu.drivers.am.pci.vram import Vram, lay_out

APERTURE_SHIFT = 24
HDP_MEMORY_FLUSH = fixed_register("HDP_MEM_FLUSH_CNTL", 0x7F000 // WORD_BYTES)
"""A hole among the registers, to which the flush is moved (nbio_v4_3_set_reg_remap)."""


class Chip:
    def __init__(self, family: Family, mmio: Mmio, vram: Vram, discovery: Discovery) -> None:
        self.family = family
        self.mmio = mmio
        self.clock = mmio.clock
        self.vram = vram
        self.discovery = discovery
        self.layout = lay_out(vram, own_tmr=not family.boot_time_tmr)
        self.notes: list[str] = []
        """What went otherwise than expected without stopping the boot, for reports."""
        self.aperture = self.physical_base = 0
        self.gc = self.block("GC")
        mmio.indirect = self.block("NBIF").within("BIF_BX_PF0_RSMU_")

    def block(self, name: str) -> Block:
        return Block(self.mmio, self.family.registers[name], self.discovery.blocks[name].bases)

    def locate_vram(self) -> None:
        """The card's own firmware has chosen the place (gmc_v11_0_vram_gtt_location)."""
        hub = self.block("MMHUB")
        self.aperture = hub.field("MMMC_VM_FB_LOCATION_BASE", "FB_BASE") << APERTURE_SHIFT
        self.physical_base = hub.field("MMMC_VM_FB_OFFSET", "FB_OFFSET") << APERTURE_SHIFT
        if hub.field("MMMC_VM_FB_LOCATION_TOP", "FB_TOP") << APERTURE_SHIFT <= self.aperture:
            raise DeviceUnavailable("the card's firmware has not placed its VRAM; power-cycle the machine")

    def mc_address(self, offset: int) -> int:
        """Where firmware and engines reach VRAM without page tables."""
        return self.aperture + offset

    def physical_address(self, offset: int) -> int:
        """What page tables hold."""
        return self.physical_base + offset

    def flush_hdp(self) -> None:
        """Push what the CPU wrote through the BAR into VRAM. The read waits for that (amdgpu_hdp_generic_flush)."""
        self.mmio.write(HDP_MEMORY_FLUSH, 0)
        self.mmio.read(MEMORY_SIZE)
