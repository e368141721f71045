"""A card's road to host memory and to the CPU."""

import bisect
import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from baregpu.mockgpu.diagnostics import KernelLog
from baregpu.mockgpu.pci.config import ConfigSpace
from baregpu.mockgpu.traffic import HOST

ALL_ADDRESSES = 1 << 64
REMEMBERED_FAULTS = 64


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
    place: int = HOST


class Domain:
    """A space of DMA addresses: the machine's physical memory, or what one IOMMU domain maps."""

    def __init__(self, miss_reason: str, on_miss: Callable[[], None] = lambda: None) -> None:
        self.miss_reason = miss_reason
        self.lock = threading.RLock()
        """While it is held, no window's memory goes away."""
        self.buses: list[Bus] = []
        self.bars: Callable[[int], DmaWindow | None] = lambda address: None
        """The cards' own windows, which physical addresses reach too."""
        self._on_miss = on_miss
        self._windows: list[DmaWindow] = []

    def add(self, windows: Iterable[DmaWindow]) -> None:
        with self.lock:
            for window in windows:
                bisect.insort(self._windows, window)

    def overlapping(self, start: int, end: int) -> list[DmaWindow]:
        with self.lock:
            return self._windows[self._span(start, end)]

    def remove(self, start: int, end: int) -> None:
        """Drop each window that overlaps the range. On return no card touches their memory any more."""
        with self.lock:
            span = self._span(start, end)
            gone = self._windows[span]
            del self._windows[span]
        if gone:
            for bus in self.buses:
                bus.announce(gone[0].start, gone[-1].end - gone[0].start)

    def find(self, address: int) -> DmaWindow | None:
        if not (found := self.overlapping(address, address + 1)):
            if bar := self.bars(address):
                return bar
            self._on_miss()
            found = self.overlapping(address, address + 1)
        return found[0] if found else None

    def _span(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._windows, start, key=lambda window: window.end)
        return slice(first, bisect.bisect_left(self._windows, end, key=lambda window: window.start))


class Bus:
    """Every method may be called from any thread. No lock of the bus is held while a listener runs."""

    def __init__(self, address: str, log: KernelLog, domain: Domain) -> None:
        self.unmap_listeners: list[Callable[[int, int], None]] = []
        """Each is told the start and size of DMA addresses that no longer translate: all of them, when bus mastering
        goes off. The host memory stays valid until it returns, by when the card must have dropped those windows."""
        self.faults: list[DmaFault] = []
        """The latest ones. Without an IOMMU, most would have corrupted a real machine's memory."""
        self.eventfd: int | None = None
        """Where VFIO sends the card's MSI."""
        self.own_windows: Callable[[], Iterable[range]] = tuple
        self.number = 0
        """The card's, among all GPUs of the machine."""
        self.routes_to_peers = True
        """Whether the root complex passes requests on to other cards."""
        self._name = address
        self._log = log
        self._domain = domain
        self._config: ConfigSpace | None = None
        self._was_master = False
        self._interrupt_lock = threading.RLock()
        domain.buses.append(self)

    def translate(self, address: int, write: bool = False) -> DmaWindow:
        """The longest window around a DMA address, readable and writable, or DmaFault."""
        if not (self._config and self._config.bus_master):
            reason = "bus mastering is off (PCI Express Base Specification, 7.5.1.1.3)"
        elif any(address in window for window in self.own_windows()):
            reason = "the address lies in one of the card's own BARs, and so never leaves its switch"
        elif window := self._domain.find(address):
            if window.place == HOST or self.routes_to_peers:
                self._was_master = True
                return window
            reason = "the address lies in another card's BAR, and this root complex drops that (pci_p2pdma_whitelist)"
        else:
            reason = self._domain.miss_reason
        fault = DmaFault(address, write, reason)
        self.faults[:] = [*self.faults[1 - REMEMBERED_FAULTS :], fault]
        self._log.add(f"pci {self._name}: {fault}")
        raise fault

    def read(self, address: int, size: int) -> bytes:
        with self._spans(address, size, write=False) as spans:
            return b"".join(ctypes.string_at(host, length) for host, _, length in spans)

    def write(self, address: int, data: bytes) -> None:
        with self._spans(address, len(data), write=True) as spans:
            for host, done, length in spans:
                ctypes.memmove(host, bytes(data[done : done + length]), length)

    def held(self) -> AbstractContextManager[object]:
        """Meanwhile, no window that `translate` gives loses its memory."""
        return self._domain.lock

    def interrupt(self) -> None:
        """Send the first MSI vector. It is lost unless MSI and bus mastering are on."""
        with self._interrupt_lock:
            if self.eventfd is not None and self._config and self._config.bus_master and self._config.msi_enabled:
                os.eventfd_write(self.eventfd, 1)

    # The rest is for the machine.

    def connect(self, config: ConfigSpace) -> None:
        self._config = config
        config.change_listeners.append(self._config_changed)

    def route_interrupts(self, eventfd: int | None) -> None:
        with self._interrupt_lock:
            old, self.eventfd = self.eventfd, None if eventfd is None else os.dup(eventfd)
            if old is not None:
                os.close(old)

    def enter(self, domain: Domain) -> None:
        self._domain.buses.remove(self)
        self._domain = domain
        domain.buses.append(self)
        self.announce(0, ALL_ADDRESSES)

    def announce(self, start: int, size: int) -> None:
        for listener in self.unmap_listeners:
            listener(start, size)

    def _config_changed(self) -> None:
        if self._was_master and self._config and not self._config.bus_master:
            self._was_master = False
            self.announce(0, ALL_ADDRESSES)

    @contextmanager
    def _spans(self, address: int, size: int, *, write: bool) -> Iterator[Iterator[tuple[int, int, int]]]:
        def spans() -> Iterator[tuple[int, int, int]]:
            done = 0
            while done < size:
                window = self.translate(address + done, write)
                length = min(size - done, window.end - address - done)
                yield window.host_address + address + done - window.start, done, length
                done += length

        with self._domain.lock:
            yield spans()
