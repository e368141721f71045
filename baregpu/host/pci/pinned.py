"""DMA memory without an IOMMU, where the card is given physical addresses and nothing checks what it does.

Two things keep those addresses right. A long-term pin stops Linux from moving the pages, which mlock does not. And
the pages belong to a file in tmpfs that is named after the card: if this process is killed while the card still
writes, they are not handed out again until the next owner has stopped the card.
"""

import errno
import os
from contextlib import ExitStack, closing, suppress

from baregpu.core.units import CpuAddress, DmaAddress
from baregpu.host.interface import Host, PinTable
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.host.pci import process
from baregpu.host.pci.dma import HUGE_PAGE_BYTES, DmaMemory, DmaRun, DmaSource, Grant
from baregpu.host.pci.obstacles import SHARED_MEMORY

MADV_COLLAPSE = 25
"""Since Linux 6.1. It makes huge pages even where tmpfs would not by itself."""
NAME_RANDOM_BYTES = 8


class PinnedMemory(DmaSource):
    def __init__(self, host: Host, address: str, dma_bits: int) -> None:
        self._host = host
        self._dma_bits = dma_bits
        self._prefix = f"baregpu-{address}-"
        self._own_prefix = f"{self._prefix}{os.urandom(NAME_RANDOM_BYTES).hex()}-"
        self._tables: list[PinTable] = []
        self._free_slots: list[tuple[PinTable, int]] = []
        self._pagemap = host.open_for_reading(process.PAGEMAP)

    def allocate(self, size: int, at: CpuAddress) -> tuple[Mapping, Grant]:
        with ExitStack() as undo:
            path = self._new_name()
            with closing(self._host.create(path)) as file:
                undo.callback(self._remove, path)
                file.grow(size)
                mapping = file.map(0, size, at)
            if size >= HUGE_PAGE_BYTES:
                mapping.advise(MADV_COLLAPSE)
            return mapping, self._pin(mapping, path, undo)

    def share(self, memory: DmaMemory) -> Grant:
        if memory.file is None:
            raise OSError(errno.EXDEV, "the memory is that of a card behind an IOMMU, and would not outlive a crash")
        with ExitStack() as undo:
            # The pages stay until the next owners of both cards have removed their names.
            path = self._new_name()
            self._host.link(memory.file, path)
            undo.callback(self._remove, path)
            return self._pin(memory.mapping, path, undo)

    def pin(self, mapping: Mapping) -> Grant:
        """No file keeps these if the process is killed."""
        with ExitStack() as undo:
            return self._pin(mapping, None, undo)

    def reach_bar(self, mapping: Mapping, physical: int) -> Grant:
        return Grant([DmaRun(DmaAddress(physical), mapping.size)], revoke=lambda: None)

    def reclaim_abandoned(self) -> None:
        for name in self._host.list_dir(SHARED_MEMORY):
            if name.startswith(self._prefix) and not name.startswith(self._own_prefix):
                with suppress(OSError):  # Anybody may put anything there.
                    self._host.remove(f"{SHARED_MEMORY}/{name}")

    def close(self) -> None:
        self._pagemap.close()
        for table in self._tables:
            table.close()

    def _pin(self, mapping: Mapping, path: str | None, undo: ExitStack) -> Grant:
        for offset in range(0, mapping.size, PinTable.MAX_SLOT_BYTES):
            table, slot = self._take_slot()
            undo.callback(self._free_slots.append, (table, slot))
            table.pin(slot, CpuAddress(mapping.address + offset), min(PinTable.MAX_SLOT_BYTES, mapping.size - offset))
            undo.callback(table.unpin, slot)
        # Only now, for pinning itself moves pages out of the zones that must stay movable.
        frames = process.page_frames(self._pagemap, mapping)
        if not all(frames):
            raise OSError(errno.EPERM, f"{process.PAGEMAP} does not show its physical addresses")
        if max(frames) * PAGE_BYTES >> self._dma_bits:
            raise OSError(errno.ERANGE, f"it lies beyond the {self._dma_bits} address bits of the card")
        return Grant(_runs(frames), undo.pop_all().close, path)

    def _take_slot(self) -> tuple[PinTable, int]:
        if not self._free_slots:
            table = self._host.open_pin_table(PinTable.MAX_SLOTS)
            self._tables.append(table)
            self._free_slots.extend((table, slot) for slot in reversed(range(PinTable.MAX_SLOTS)))
        return self._free_slots.pop()

    def _new_name(self) -> str:
        return f"{SHARED_MEMORY}/{self._own_prefix}{os.urandom(NAME_RANDOM_BYTES).hex()}"

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):  # Somebody tidied up.
            self._host.remove(path)


def _runs(frames: list[int]) -> list[DmaRun]:
    starts = [index for index, frame in enumerate(frames) if index == 0 or frame != frames[index - 1] + 1]
    return [
        DmaRun(DmaAddress(frames[start] * PAGE_BYTES), (end - start) * PAGE_BYTES)
        for start, end in zip(starts, [*starts[1:], len(frames)], strict=True)
    ]
