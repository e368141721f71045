"""A bare card's way into memory that is not its own. Another card's VRAM is reached through that card's BAR."""

import threading

from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import CpuAddress, GpuAddress
from baregpu.drivers.am.pci.chip import HDP_MEMORY_FLUSH
from baregpu.drivers.am.pci.gpu import Gpu
from baregpu.drivers.am.pci.memory import PciRegion
from baregpu.drivers.am.pci.models import REGISTER_BAR, VRAM_BAR
from baregpu.drivers.am.pci.vram import GPU_PAGE_BYTES
from baregpu.hcq.allocator import Region, Window
from baregpu.host.memory import PAGE_BYTES, Mapping


class Peers:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._routes: dict[Gpu, bool] = {}
        self._flush_registers: dict[Gpu, GpuAddress] = {}
        self._lock = threading.Lock()

    def map_host(self, region: Region) -> Window:
        function, memory = self._gpu.function, self._gpu.memory
        assert region.cpu_address is not None
        dma = region.dma if isinstance(region, PciRegion) else None
        if dma and dma.file and dma.mapping.size:
            grant = function.share_dma(dma)
        else:
            grant = function.pin_dma(region.cpu_address, region.size)
        return memory.open_window([grant], region.address if dma else None)

    def reaches(self, peer: Gpu) -> bool:
        if peer not in self._routes:
            vram = peer.chip.vram
            # With larger pages, the CPU's view of a BAR could not be cut as finely as VRAM is.
            self._routes[peer] = (
                vram.visible == vram.size and PAGE_BYTES == GPU_PAGE_BYTES and self._gpu.function.reaches(peer.function)
            )
        return self._routes[peer]

    def map_peer(self, peer: Gpu, region: PciRegion) -> Window:
        register, bar = self._flush_register_of(peer), peer.function.info.bars[VRAM_BAR].address
        parts = (
            self._gpu.function.reach_bar(Mapping(CpuAddress(peer.window.address + offset), size), bar + offset)
            for offset, size in region.vram
        )
        return self._gpu.memory.open_window(parts, region.address)._replace(flush_register=register)

    def _flush_register_of(self, peer: Gpu) -> GpuAddress:
        """Its page holds nothing else, which is why Linux moves it there too, and lets processes map it."""
        with self._lock:
            if peer not in self._flush_registers:
                offset = HDP_MEMORY_FLUSH.offset * WORD_BYTES
                page = peer.function.map_registers(REGISTER_BAR, offset, PAGE_BYTES).mapping
                physical = peer.function.info.bars[REGISTER_BAR].address + offset
                grant = self._gpu.function.reach_bar(Mapping(page.address, page.size), physical)
                self._flush_registers[peer] = self._gpu.memory.open_window([grant]).address
            return self._flush_registers[peer]
