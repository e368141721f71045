"""A card's road to host memory and to the CPU."""

from collections.abc import Callable
from typing import NamedTuple


class DmaFault(Exception):
    """DMA that reaches no memory of the card's owner. The message says why, and is in the kernel log already."""

    def __init__(self, address: int, write: bool, reason: str) -> None:
        super().__init__(f"DMA {'write' if write else 'read'} at {address:#x}: {reason}")
        self.address, self.write, self.reason = address, write, reason


class DmaWindow(NamedTuple):
    """DMA addresses from `start` up to `end`, which are contiguous in this process from `host_address`."""

    start: int
    end: int
    host_address: int


class Bus:
    """Every method may be called from any thread. No lock of the bus is held while a listener runs."""

    def __init__(self) -> None:
        self.unmap_listeners: list[Callable[[int, int], None]] = []
        """Each is told the start and size of DMA addresses that no longer translate: all of them, when bus mastering
        goes off. The host memory stays valid until it returns, by when the card must have dropped those windows."""
        self.faults: list[DmaFault] = []
        """The latest ones. Without an IOMMU, most would have corrupted a real machine's memory."""

    def translate(self, address: int, write: bool = False) -> DmaWindow:
        """The longest window around a DMA address, readable and writable, or DmaFault."""
        raise NotImplementedError

    def read(self, address: int, size: int) -> bytes:
        raise NotImplementedError

    def write(self, address: int, data: bytes) -> None:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Send the first MSI vector. It is lost unless MSI and bus mastering are on."""
        raise NotImplementedError
