"""All that somebody without the card needs to mend the driver."""

from typing import TYPE_CHECKING

from baregpu.autogen import nv_regs as regs
from baregpu.host.pci.report import configuration, identity, sectioned

if TYPE_CHECKING:
    from baregpu.drivers.nv.pci.gpu import Gpu

CHIP = regs.PMC_BOOT_0, regs.PMC_BOOT_42
MEMORY = regs.USABLE_FB_SIZE_IN_MB, regs.PFB_PRI_MMU_WPR2_ADDR_LO, regs.PFB_PRI_MMU_WPR2_ADDR_HI


def report(gpu: "Gpu") -> list[str]:
    """Works after any step, and on a card that is off the bus."""
    return sectioned(
        {
            "card": lambda: identity(gpu.function, gpu.model.name),
            "steps": lambda: [", ".join(gpu.steps)],
            "notes": lambda: gpu.notes,
            "firmware": lambda: gpu.firmware_report,
            "last register accesses": lambda: gpu.mmio.history(),
            "PCI configuration": lambda: configuration(gpu.function),
            "chip": lambda: gpu.mmio.status(*CHIP),
            "processors": lambda: gpu.loader.report(),
            "VRAM": lambda: gpu.mmio.status(*MEMORY) if hasattr(gpu, "loader") else [],
            "logs": lambda: gpu.libos.report(),
            "calls": lambda: gpu.rpc.report(),
        }
    )
