"""The host page that the card reads to flush its writes. A falcon's reset can time out without one.

The sources are nova-core's fb.rs and NVIDIA's kmemsysProgramSysmemFlushBuffer, from which nouveau differs on Hopper.
"""

from baregpu.autogen import nv_regs as regs
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.pci.models import AD102, GA102, GB202, GH100, Model
from baregpu.host.pci.mmio import halves

_BEFORE_HOPPER = regs.PFB_NISO_FLUSH_SYSMEM_ADDR, regs.PFB_NISO_FLUSH_SYSMEM_ADDR_HI
REGISTERS = {
    GA102: (*_BEFORE_HOPPER, regs.NV_PFB_NISO_FLUSH_SYSMEM_ADDR_SHIFT),
    AD102: (*_BEFORE_HOPPER, regs.NV_PFB_NISO_FLUSH_SYSMEM_ADDR_SHIFT),
    GH100: (regs.PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_HI, 0),
    GB202: (regs.PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_HI, 0),
}
"""The low one, the high one, and by how much they shift the address."""


class FlushPage:
    """It is the first thing that a boot sets and the last that an unload clears, so it also marks a card in use."""

    def __init__(self, mmio: Mmio, model: Model) -> None:
        self._mmio = mmio
        self._low, self._high, self._shift = REGISTERS[model]

    def is_set(self) -> bool:
        return bool(self._mmio.read(self._low) or self._mmio.read(self._high))

    def set(self, address: int) -> None:
        low, high = halves(address >> self._shift)
        self._mmio.write(self._high, high)
        self._mmio.write(self._low, low)
