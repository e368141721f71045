"""Taking a card."""

from baregpu.host.interface import Host
from baregpu.host.pci.function import PciFunction
from baregpu.host.pci.sysfs import PciInfo


def claim(host: Host, info: PciInfo, *, dma_bits: int = 44) -> PciFunction:
    """Take a function for this process alone: through VFIO if it is bound to vfio-pci, otherwise through sysfs.

    An obstacle raises DeviceUnavailable before anything is written. On return the function is powered, answers
    in its BARs, and has a link that stays awake; bus mastering is off. No DMA address exceeds `dma_bits` bits.
    """
    raise NotImplementedError
