"""A PCI function that this process has claimed."""

from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping, Registers
from baregpu.host.pci.config import ConfigSpace
from baregpu.host.pci.dma import DmaMemory
from baregpu.host.pci.sysfs import PciInfo


class PciFunction:
    """Any thread may call any method. Failures are DeviceUnavailable, or OutOfMemory for DMA memory.

    A forked child inherits no mapping and no lock. There `release` and `DmaMemory.free` do nothing, and the rest raise.
    """

    info: PciInfo
    """Kept up to date by `resize_bar`."""
    config: ConfigSpace
    isolated: bool
    """Whether an IOMMU confines the card to its DMA memory."""
    access: str
    """How it is reached, for reports: "VFIO", "VFIO without an IOMMU" or "sysfs"."""

    def map_registers(self, bar: int, offset: int = 0, size: int | None = None) -> Registers:
        """Whole pages of a BAR, uncached: registers or doorbells. By default all of it."""
        raise NotImplementedError

    def map_memory(self, bar: int, offset: int = 0, size: int | None = None, at: CpuAddress | None = None) -> Mapping:
        """Whole pages of a BAR as bulk memory, write-combined where Linux offers that. Reading it is slow.

        `at` lies in a range from `Host.reserve`. A range beyond the BAR is a ValueError.
        """
        raise NotImplementedError

    def resize_bar(self, bar: int, wanted: int | None = None) -> int:
        """Try to grow a BAR to hold `wanted` bytes, or as far as it goes, and return the size that it has now.

        Call it while no BAR is mapped, for all may move. It is no error that the card, the bridges or a bound
        driver (vfio-pci too) do not allow it: the caller then works through the small window.
        """
        raise NotImplementedError

    def set_bus_master(self, enabled: bool) -> None:
        """Let the card start DMA and send interrupts, or stop it."""
        raise NotImplementedError

    def keep_link_awake(self) -> None:
        """Turn off ASPM on each link of the card. `claim` has done it, and `config.restore` keeps it so."""
        raise NotImplementedError

    def allocate_dma(self, size: int, at: CpuAddress | None = None) -> DmaMemory:
        """Zeroed host memory for the card, in whole pages. `at` lies in a range from `Host.reserve`.

        Freeing it unmaps that part of the range, as `Mapping.unmap` does.
        """
        raise NotImplementedError

    def share_dma(self, memory: DmaMemory) -> DmaMemory:
        """Let this card reach another card's DMA memory too. Free the result first; that leaves the mapping."""
        raise NotImplementedError

    def reclaim_abandoned_memory(self) -> None:
        """Give Linux back the DMA memory of owners that were killed.

        Call it once the card's engines are stopped or reset, so that nothing of theirs can run again.
        """
        raise NotImplementedError

    def enable_interrupts(self) -> bool:
        """Route the card's first MSI or MSI-X vector here. False where only polling is possible: without VFIO."""
        raise NotImplementedError

    @property
    def interrupt_count(self) -> int:
        """Read this, then look at the card, then pass it to `wait_for_interrupt`: so none is missed."""
        raise NotImplementedError

    def wait_for_interrupt(self, seen: int, seconds: float) -> int:
        """Sleep until `interrupt_count` is past `seen`, for at most `seconds`, and return it.

        An interrupt wakes every waiting thread. It may return early, and without interrupts it does so after a
        short pause: callers look at the card again in any case.
        """
        raise NotImplementedError

    def release(self, *, stopped: bool = True) -> None:
        """Turn off bus mastering, free all DMA memory, unmap the BARs and let others have the card. Twice is fine.

        Pass `stopped=False` if its engines may still run: unprotected memory is then left for the next owner.
        """
        raise NotImplementedError
