"""The bus interface: the windows onto VRAM and far registers, the HDP flush, and the routing of doorbells."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.core.units import MIB
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.pci.core import Refused

VRAM_SELECTED = 1 << 31  # In MM_INDEX, whose other bits go on in MM_INDEX_HI (amdgpu_device_mm_access).
_MEMORY_SIZE = "RCC_DEV0_EPF0_RCC_CONFIG_MEMSIZE"
_APERTURE = "RCC_DEV0_EPF0_RCC_DOORBELL_APER_EN"
_FLUSHES = {
    "BIF_BX0_REMAP_HDP_MEM_FLUSH_CNTL": "BIF_BX_PF0_HDP_MEM_COHERENCY_FLUSH_CNTL",
    "BIF_BX0_REMAP_HDP_REG_FLUSH_CNTL": "BIF_BX_PF0_HDP_REG_COHERENCY_FLUSH_CNTL",
}


class Port(NamedTuple):
    """How the doorbells of one block must be routed."""

    number: int
    target: int
    """AWID."""
    window: int
    """AWADDR_31_28_VALUE."""
    ranged: bool
    source: str


GC_PORTS = (Port(0, 0x3, 3, False, "nbio_v4_3_gc_doorbell_init"), Port(3, 0x6, 3, False, "nbio_v4_3_gc_doorbell_init"))
IH_PORTS = (Port(1, 0x0, 0, True, "nbio_v4_3_ih_doorbell_range"),)
SDMA_PORTS = (Port(2, 0xE, 3, True, "nbio_v4_3_sdma_doorbell_range"),)


class Nbio:
    def __init__(self, core: Core, read: Callable[[int], int], write: Callable[[int, int], None]) -> None:
        """`read` and `write` reach any register, by its address in words."""
        self._core, self._registers = core, core.registers
        self._read, self._write = read, write
        self._ports = "GDC_S2A0_S2A_DOORBELL_ENTRY" if core.asic.generation >= 12 else "S2A_DOORBELL_ENTRY"
        registers = core.registers
        registers.readers["BIF_BX_PF0_MM_DATA"] = self._read_window
        registers.writers["BIF_BX_PF0_MM_DATA"] = self._write_window
        for index in ("BIF_BX0_PCIE_INDEX", "BIF_BX0_PCIE_INDEX2", "BIF_BX_PF0_RSMU_INDEX"):
            data = index.replace("INDEX", "DATA")
            registers.readers[data] = partial(self._read_far, index)
            registers.writers[data] = partial(self._write_far, index)
        registers.writers["BIF_BX_PF0_HDP_MEM_COHERENCY_FLUSH_CNTL"] = self._flush
        registers.writers["BIF_BX_PF0_GPU_HDP_FLUSH_REQ"] = self._flush_by_handshake
        registers.read_only(_MEMORY_SIZE)

    def power_on(self) -> None:
        self._registers.set(_MEMORY_SIZE, self._core.vram.size // MIB)
        self._registers.update("BIF_BX0_BIF_FB_EN", FB_READ_EN=1, FB_WRITE_EN=1)
        for remap, flush in _FLUSHES.items():
            self._registers.set(remap, self._registers.addresses[flush] * WORD_BYTES)

    def remapped(self, address: int) -> str | None:
        """The flush register that the driver has moved to this address (nbio_v4_3_remap_hdp_registers)."""
        for remap, flush in _FLUSHES.items():
            if self._registers.get(remap) == address * WORD_BYTES:
                return flush
        return None

    def misrouted(self, ports: tuple[Port, ...], offset: int) -> str:
        """Why a doorbell, `offset` bytes into its BAR, does not get through these ports; or nothing."""
        if not self._registers.field(_APERTURE, "BIF_DOORBELL_APER_EN"):
            return f"{_APERTURE} is clear (nbio_v4_3_enable_doorbell_aperture)"
        for port in ports:
            name = f"{self._ports}_{port.number}_CTRL"
            enabled, target, window, first, words = (
                self._registers.field(name, f"S2A_DOORBELL_PORT{port.number}_{field}")
                for field in ("ENABLE", "AWID", "AWADDR_31_28_VALUE", "RANGE_OFFSET", "RANGE_SIZE")
            )
            if (enabled, target, window) != (1, port.target, port.window):
                return (
                    f"{name} needs ENABLE, AWID {port.target:#x} and AWADDR_31_28_VALUE {port.window} ({port.source})"
                )
            if port.ranged and not 0 <= offset // WORD_BYTES - first < words:
                return f"word {offset // WORD_BYTES:#x} is outside the range of {name} ({port.source})"
        return ""

    def _flush(self, value: int) -> None:
        self._core.counters.hdp_flushes += 1

    def _flush_by_handshake(self, clients: int) -> None:
        self._flush(0)
        self._registers.set("BIF_BX_PF0_GPU_HDP_FLUSH_DONE", clients)

    def _far_address(self, index: str) -> int:
        address = self._registers.get(f"{index}_HI") << WORD_BITS | self._registers.get(index)
        return self._check_target(index, address)

    def _check_target(self, index: str, address: int) -> int:
        if address % WORD_BYTES:
            raise Refused(f"{index} holds {address:#x}, but counts bytes (amdgpu_device_indirect_rreg)")
        name = self._registers.names.get(address // WORD_BYTES, "")
        if name.startswith("BIF_BX") and "_DATA" in name:
            raise Refused(f"{index} points at {name}, a window itself, which the mock does not model")
        return address // WORD_BYTES

    def _read_far(self, index: str) -> int:
        return self._read(self._far_address(index))

    def _write_far(self, index: str, value: int) -> None:
        self._write(self._far_address(index), value)

    def _window_offset(self) -> int | None:
        """Where in VRAM the window is, or None if it shows a register."""
        index = self._registers.get("BIF_BX_PF0_MM_INDEX")
        if not index & VRAM_SELECTED:
            return None
        offset = self._registers.get("BIF_BX_PF0_MM_INDEX_HI") * VRAM_SELECTED + index - VRAM_SELECTED
        if offset % WORD_BYTES or offset >= self._core.vram.size:
            raise Refused(f"MM_INDEX selects {offset:#x}, which is no word of VRAM (amdgpu_device_mm_access)")
        return offset

    def _read_window(self) -> int:
        if (offset := self._window_offset()) is None:
            return self._read(self._check_target("MM_INDEX", self._registers.get("BIF_BX_PF0_MM_INDEX")))
        return int.from_bytes(self._core.vram.read(offset, WORD_BYTES), "little")

    def _write_window(self, value: int) -> None:
        if (offset := self._window_offset()) is None:
            self._write(self._check_target("MM_INDEX", self._registers.get("BIF_BX_PF0_MM_INDEX")), value)
        else:
            self._core.vram.write(offset, value.to_bytes(WORD_BYTES, "little"))
