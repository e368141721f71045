"""Host memory that is contiguous for the card, for firmware that takes one address and a size."""

from contextlib import ExitStack

from baregpu.core.errors import OutOfMemory
from baregpu.core.units import align_up, format_bytes
from baregpu.host.memory import PAGE_BYTES
from baregpu.host.pci.dma import HUGE_PAGE_BYTES, DmaMemory
from baregpu.host.pci.function import PciFunction

ATTEMPTS = 16


def contiguous_dma(function: PciFunction, size: int) -> DmaMemory:
    """At least `size` zeroed bytes in one run. Without an IOMMU, more than a page takes a huge one."""
    whole = size if function.isolated or size <= PAGE_BYTES else align_up(size, HUGE_PAGE_BYTES)
    with ExitStack() as rejected:  # Held, so that Linux does not offer the same pages again.
        for _ in range(ATTEMPTS):
            memory = function.allocate_dma(whole)
            if len(memory.runs) == 1:
                return memory
            rejected.callback(memory.free)
    raise OutOfMemory(
        f"PCI {function.info.address} needs {format_bytes(size)} of contiguous host memory, which Linux did not give. "
        "Use VFIO with an IOMMU; or, on Linux 6.1 or later with transparent huge pages, "
        "run `echo 1 | sudo tee /proc/sys/vm/compact_memory`"
    )
