"""Host memory that a card reads and writes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from baregpu.core.units import MIB, CpuAddress, DmaAddress
from baregpu.host.memory import Mapping

HUGE_PAGE_BYTES = 2 * MIB


class DmaRun(NamedTuple):
    """Whole pages that are contiguous for the card."""

    address: DmaAddress
    size: int


class DmaMemory:
    """Cached, coherent memory that neither moves nor goes away until `free`.

    `runs` cover `mapping` in order. Only a single page is sure to be contiguous: without an IOMMU there may be
    a run for each.
    """

    def __init__(
        self, mapping: Mapping, runs: Sequence[DmaRun], free: Callable[[], None], file: str | None = None
    ) -> None:
        self.mapping = mapping
        self.size = mapping.size
        self.runs = tuple(runs)
        self.file = file
        """Without an IOMMU, the file that keeps the pages if this process is killed."""
        self._free = [free]

    def address(self, offset: int = 0) -> DmaAddress:
        """Where the card finds one byte."""
        rest = offset
        for run in self.runs:
            if 0 <= rest < run.size:
                return DmaAddress(run.address + rest)
            rest -= run.size
        raise IndexError(f"offset {offset:#x} lies outside {self.size:#x} bytes of DMA memory")

    def pages(self, page_bytes: int = 4096) -> Iterator[DmaAddress]:
        """The address of each page, for a flat table."""
        for run in self.runs:
            yield from map(DmaAddress, range(run.address, run.address + run.size, page_bytes))

    def free(self) -> None:
        """Only once the card can no longer reach it: unmapped there, and its TLBs flushed. Twice does no harm."""
        if self._free:
            self._free.pop()()


class Grant(NamedTuple):
    """A card's way to some pages."""

    runs: Sequence[DmaRun]
    revoke: Callable[[], None]
    file: str | None = None


class DmaSource(ABC):
    """One way to get DMA memory. Sizes are whole pages, and failures are OSErrors."""

    @abstractmethod
    def allocate(self, size: int, at: CpuAddress) -> tuple[Mapping, Grant]:
        """New memory, in a range from `Host.reserve`, which is the caller's to unmap."""

    @abstractmethod
    def share(self, memory: DmaMemory) -> Grant: ...

    @abstractmethod
    def pin(self, mapping: Mapping) -> Grant:
        """Ordinary pages of this process."""

    @abstractmethod
    def reach_bar(self, mapping: Mapping, physical: int) -> Grant:
        """Pages of another function's BAR: as the CPU has mapped them, and where they lie."""

    @abstractmethod
    def reclaim_abandoned(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Only closes files, so a forked child may call it."""
