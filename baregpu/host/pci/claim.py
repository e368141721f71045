"""Taking a card."""

from contextlib import ExitStack

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable
from baregpu.host.interface import Host
from baregpu.host.pci import lock, sysfs
from baregpu.host.pci.config import ConfigSpace
from baregpu.host.pci.direct import SysfsAccess
from baregpu.host.pci.function import PciFunction, explained
from baregpu.host.pci.obstacles import obstacle
from baregpu.host.pci.sysfs import PciInfo
from baregpu.host.pci.vfio import VfioAccess

WAKE_SECONDS = 0.01
"""From D3hot to D0 (PCI Power Management Specification, 5.6.1)."""


def claim(host: Host, info: PciInfo, *, dma_bits: int = 44) -> PciFunction:
    """Take a function for this process alone: through VFIO if it is bound to vfio-pci, otherwise through sysfs.

    An obstacle raises DeviceUnavailable before anything is written. On return the function is powered, answers
    in its BARs, and has a link that stays awake; bus mastering is off. No DMA address exceeds `dma_bits` bits.
    """
    with explained(f"cannot take PCI {info.address}"), ExitStack() as undo:
        info = sysfs.describe(host, info.address)  # A driver may have come since the scan.
        if lock.held_here(host, info.address):
            raise DeviceUnavailable(f"this process holds PCI {info.address} already; release it first")
        problem = obstacle(host, info)
        if problem or not lock.acquire(host, info):
            raise DeviceUnavailable(
                f"PCI {info.address} cannot be used: {problem or lock.busy_message(lock.path(info))}"
            )
        undo.callback(lock.release, host, info.address)
        access = VfioAccess(host, info) if info.driver else SysfsAccess(host, info)
        undo.enter_context(access.files)
        access.dma_bits = dma_bits
        access.open(dma_bits)
        access.config.check_responds()
        _power_up(host, access.config)
        # An owner that was killed has left bus mastering on. Nobody would handle a legacy interrupt.
        wanted = pci.PCI_COMMAND_MEMORY | pci.PCI_COMMAND_INTX_DISABLE
        access.config.update(pci.PCI_COMMAND, 2, clear=pci.PCI_COMMAND_MASTER, set=wanted)
        function = PciFunction(access)
        function.keep_link_awake()
        undo.pop_all()
        return function


def _power_up(host: Host, config: ConfigSpace) -> None:
    power = config.capability(pci.PCI_CAP_ID_PM)
    if power and config.read(power + pci.PCI_PM_CTRL, 2) & pci.PCI_PM_CTRL_STATE_MASK:
        saved = config.save()  # Leaving D3hot may reset the function.
        config.update(power + pci.PCI_PM_CTRL, 2, clear=pci.PCI_PM_CTRL_STATE_MASK)
        host.clock.sleep(WAKE_SECONDS)
        config.restore(saved)
