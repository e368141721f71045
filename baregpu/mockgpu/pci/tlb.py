"""What every card's page-table walker feeds: an address space whose mappings stay until they are flushed."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
import numpy.typing as npt

from baregpu.mockgpu.memory import ADDRESS_LIMIT, Access, Mapping
from baregpu.mockgpu.pages import GARBAGE_WORD
from baregpu.mockgpu.pci.bus import DmaWindow
from baregpu.mockgpu.traffic import GpuSpace

GARBAGE_ENTRY = GARBAGE_WORD << 32 | GARBAGE_WORD
REMEMBERED = 256


class Miss(Exception):
    """Why an address has no translation. `kind` is the vendor's name for the fault."""

    def __init__(self, kind: str, reason: str, *, mistake: bool = True) -> None:
        super().__init__(reason)
        self.kind = kind
        self.mistake = mistake
        """Whether the MMU's registers or its tables are wrong, and not merely the address."""


class Tlb(GpuSpace, ABC):
    """It keeps its mappings until `clear`. One mapping covers a whole run of like entries."""

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu, self._walk)
        self.misses: dict[int, Miss] = {}
        """The latest ones, by address."""
        self._dma: list[tuple[int, int, int]] = []  # DMA address, size and GPU address of cached system memory

    @abstractmethod
    def _translate(self, address: int) -> Mapping:
        """Raises Miss."""

    def clear(self) -> None:
        with self._lock:
            self._dma.clear()
            self.places.clear()
            super().clear()

    def forget_dma(self, start: int, size: int) -> None:
        """The host memory behind these DMA addresses is about to go. The rest of the TLB stays as stale as it is."""
        with self._lock:
            gone = [item for item in self._dma if item[0] < start + size and start < item[0] + item[1]]
            self._dma = [item for item in self._dma if not (item[0] < start + size and start < item[0] + item[1])]
            for _, length, address in gone:
                self.unmap(address, length)
            self.unmap(0, 0)  # An invalidation on another thread may not yet have waited for the engines.

    def _fit(self, mapping: Mapping, index: int) -> Mapping:
        fitted = super()._fit(mapping, index)
        self.places[fitted.start] = self._walked_to
        return fitted

    def _walk(self, address: int) -> Mapping | None:
        self._walked_to = self.gpu
        try:
            return self._translate(address)
        except Miss as miss:
            if len(self.misses) >= REMEMBERED:
                self.misses.clear()
            self.misses[address] = miss
            return None

    def _in_window(self, address: int, window: DmaWindow, dma: int, below: int, above: int, allowed: Access) -> Mapping:
        """`address` is at `dma`, and the same goes on for so many bytes below and above it, within the window."""
        below, above = min(below, dma - window.start), min(above, window.end - dma)
        self._walked_to = window.place
        self._dma.append((dma - below, below + above, address - below))
        return mapping_around(address, window.host_address + dma - window.start, below, above, allowed)


def mapping_around(address: int, host_address: int, below: int, above: int, permissions: Access) -> Mapping:
    return Mapping(address - below, min(address + above, ADDRESS_LIMIT - 1), host_address - below, permissions)


def stretch_around(good: npt.NDArray[np.bool_], position: int) -> tuple[int, int]:
    """The stretch of true values that includes `position`."""
    marks = good.tobytes()
    end = marks.find(0, position)
    return marks.rfind(0, 0, position) + 1, len(marks) if end < 0 else end
