"""The memory of a card over bare PCIe, for any vendor: VRAM, host memory and peers behind one set of page tables."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Generic

from baregpu.core.units import KIB, MIB, CpuAddress, GpuAddress, align_up
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.page_tables import Attributes, PageTables
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.hcq.transport import BaseTransport, ChannelT
from baregpu.host.limits import available_memory
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.host.pci.dma import DmaMemory
from baregpu.host.pci.function import PciFunction

SMALL_PAGE_BYTES = 4 * KIB
BIG_PAGE_BYTES = 64 * KIB
"""NVIDIA's big page, and the smallest fragment that AMD's TLB keeps in its large partition."""
HUGE_PAGE_BYTES = 2 * MIB
CONSOLE_BYTES = 64 * MIB
"""If the machine booted on this card, Linux's console may still draw into the start of its memory."""
TABLE_POOL_BYTES = 32 * MIB


class Addresses:
    """GPU-virtual addresses, of one card or of several. Any thread may take and return them."""

    def __init__(self, extent: Run, *, guard: int, least_alignment: int, most_alignment: int) -> None:
        """`guard` bytes stay unmapped after each range, so that running off its end faults."""
        self._ranges = RangeAllocator(*extent)
        self._guard = guard
        self._least_alignment = least_alignment
        self._most_alignment = most_alignment
        self._lock = threading.Lock()

    def take(self, size: int, undo: ExitStack, alignment: int = 1) -> Run:
        # Pages and fragments are only as large as both addresses are aligned.
        natural = min(1 << size.bit_length() - 1, self._most_alignment)
        with self._lock:
            run = self._ranges.allocate(
                align_up(size + self._guard, self._least_alignment), max(natural, alignment, self._least_alignment)
            )
        undo.callback(self.give_back, run)
        return run

    def give_back(self, run: Run) -> None:
        with self._lock:
            self._ranges.free(run)


@dataclass(eq=False, slots=True)
class PciRegion(Region):
    addresses: Addresses
    reservation: Run
    vram: Sequence[Run]
    dma: DmaMemory | None


class BareMemory(ABC, Generic[Attributes]):
    """One card's address space. A peer's VRAM is reached through that card's BAR, as if it were host memory."""

    in_vram: Attributes
    on_bus: Attributes
    first_address = 0
    """The GPU address at which the page tables start."""

    def __init__(
        self,
        function: PciFunction,
        lock: AbstractContextManager[object],
        tables: PageTables[Attributes],
        heap: RangeAllocator,
        addresses: Addresses,
    ) -> None:
        self.function = function
        self.tables = tables
        self.heap = heap
        self._lock = lock
        self._addresses = addresses
        self._routes: dict[BareMemory[Any], bool] = {}

    @abstractmethod
    def whole_bar(self) -> tuple[Mapping, int] | None:
        """If a BAR shows all of VRAM: how the CPU has mapped it, and its physical address."""

    def allocate(self, size: int, host: bool) -> PciRegion:
        with self._lock, ExitStack() as undo:
            dma, vram = None, []
            if host:
                dma = self.function.allocate_dma(size)
                undo.callback(dma.free)
                size = dma.size
            else:
                # From the top, which leaves the part that the BAR shows for as long as possible.
                granule = BIG_PAGE_BYTES if size >= BIG_PAGE_BYTES else SMALL_PAGE_BYTES
                size = align_up(size, granule)
                alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else granule
                vram = self.heap.allocate_pieces(size, alignment, granule, high=True)
                undo.callback(self._free_vram, vram)
            reservation = self._addresses.take(size, undo)
            runs, attributes = (dma.runs, self.on_bus) if dma else (vram, self.in_vram)
            self.tables.map(reservation.address - self.first_address, runs, attributes)
            undo.pop_all()
        cpu_address = dma.mapping.address if dma else None
        return PciRegion(GpuAddress(reservation.address), size, cpu_address, self._addresses, reservation, vram, dma)

    def free(self, region: PciRegion) -> None:
        with self._lock:
            self.tables.unmap(region.address - self.first_address)
            self._free_vram(region.vram)
        if region.dma:
            region.dma.free()
        self._addresses.give_back(region.reservation)

    def map_host(self, region: Region) -> Window:
        assert region.cpu_address is not None
        dma = region.dma if isinstance(region, PciRegion) else None
        if dma and dma.file and dma.mapping.size:
            grant = self.function.share_dma(dma)
        else:
            grant = self.function.pin_dma(region.cpu_address, region.size)
        return self.open_window([grant], self._same_address(region))

    def reaches(self, peer: BareMemory[Any]) -> bool:
        """Only among cards of one driver, which knows what makes a write through the BAR visible."""
        if peer not in self._routes:
            # With larger pages, the CPU's view of a BAR could not be cut as finely as VRAM is.
            self._routes[peer] = (
                type(peer) is type(self)
                and peer.whole_bar() is not None
                and PAGE_BYTES == SMALL_PAGE_BYTES
                and self.function.reaches(peer.function)
            )
        return self._routes[peer]

    def map_peer(self, peer: BareMemory[Any], region: PciRegion) -> Window:
        bar = peer.whole_bar()
        assert bar is not None
        mapping, physical = bar
        parts = (
            self.function.reach_bar(Mapping(CpuAddress(mapping.address + offset), size), physical + offset)
            for offset, size in region.vram
        )
        return self.open_window(parts, self._same_address(region))

    def open_window(self, parts: Iterable[DmaMemory], address: GpuAddress | None = None) -> Window:
        """Map memory on the bus that is somebody else's. Closing the window frees the parts."""
        with self._lock, ExitStack() as undo:
            runs: list[tuple[int, int]] = []
            for part in parts:
                undo.callback(part.free)
                runs += part.runs
            start = address or self._addresses.take(sum(size for _, size in runs), undo).address
            return self._map_window(self.tables, start, runs, self.on_bus, undo)

    def _map_window(
        self,
        tables: PageTables[Attributes],
        start: int,
        runs: Iterable[tuple[int, int]],
        attributes: Attributes,
        undo: ExitStack,
    ) -> Window:
        tables.map(start - self.first_address, runs, attributes)
        held = undo.pop_all()

        def close() -> None:
            with self._lock:
                tables.unmap(start - self.first_address)
            held.close()

        return Window(GpuAddress(start), close)

    def _same_address(self, region: Region) -> GpuAddress | None:
        """Cards that draw on the same addresses see a region at the same one."""
        return region.address if isinstance(region, PciRegion) and region.addresses is self._addresses else None

    def _free_vram(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self.heap.free(run)


class BareMemoryTransport(BaseTransport[ChannelT]):
    """The half of a bare card's transport that deals with memory."""

    memory: BareMemory[Any]

    def allocate(self, size: int, host: bool) -> Region:
        return self.memory.allocate(size, host)

    def free(self, region: Region) -> None:
        assert isinstance(region, PciRegion)
        self.memory.free(region)

    def free_bytes(self, host: bool) -> int:
        return (available_memory(self.memory.function.host) or 0) if host else self.memory.heap.free_bytes

    def map_host(self, region: Region) -> Window:
        return self.memory.map_host(region)

    def reaches(self, peer: object) -> bool:
        return isinstance(peer, BareMemoryTransport) and self.memory.reaches(peer.memory)

    def map_peer(self, peer: object, region: Region) -> Window:
        assert isinstance(peer, BareMemoryTransport) and isinstance(region, PciRegion)
        return self.memory.map_peer(peer.memory, region)
