"""Physical memory as the card's own units reach it: by aperture and address."""

import ctypes
import enum
from collections.abc import Callable, Iterator

from baregpu.mockgpu.pci.bus import Bus, DmaFault, DmaWindow
from baregpu.mockgpu.pci.vram import Vram


class Aperture(enum.Enum):
    VRAM = "VRAM"
    SYSTEM = "system memory"


class Unreachable(Exception):
    """No memory answers at that address."""


class PhysicalMemory:
    def __init__(self, vram: Vram, bus: Bus, bar1: Callable[[], range], protected: Callable[[], range]) -> None:
        self._vram, self._bus, self._bar1, self._protected = vram, bus, bar1, protected

    def window(self, aperture: Aperture, address: int, *, write: bool = False) -> DmaWindow:
        """The longest stretch around the address that is contiguous in this process."""
        if aperture is Aperture.VRAM:
            return self._in_vram(address)
        # Real cards find their own VRAM there: tinygrad hands them their firmware that way.
        if address in (bar1 := self._bar1()):
            start, end, host_address, place = self._in_vram(address - bar1.start)
            return DmaWindow(bar1.start + start, min(bar1.start + end, bar1.stop), host_address, place)
        try:
            return self._bus.translate(address, write)
        except DmaFault as fault:
            raise Unreachable(str(fault)) from None

    def host_address(self, aperture: Aperture, address: int, size: int) -> int:
        window = self.window(aperture, address)
        if address + size > window.end:
            raise Unreachable(f"{size} bytes at {address:#x} of {aperture.value} are not all within reach")
        return window.host_address + address - window.start

    def read(self, aperture: Aperture, address: int, size: int) -> bytes:
        with self._bus.held():
            return b"".join(ctypes.string_at(*span) for span in self._spans(aperture, address, size, write=False))

    def write(self, aperture: Aperture, address: int, data: bytes) -> None:
        done = 0
        with self._bus.held():
            for host_address, length in self._spans(aperture, address, len(data), write=True):
                ctypes.memmove(host_address, bytes(data[done : done + length]), length)
                done += length

    def _spans(self, aperture: Aperture, address: int, size: int, *, write: bool) -> Iterator[tuple[int, int]]:
        end = address + size
        while address < end:
            window = self.window(aperture, address, write=write)
            yield window.host_address + address - window.start, min(end, window.end) - address
            address = window.end

    def _in_vram(self, address: int) -> DmaWindow:
        start, end, protected = 0, self._vram.size, self._protected()
        if not 0 <= address < end:
            raise Unreachable(f"{address:#x} is beyond the {end:#x} bytes of VRAM")
        if address in protected:
            raise Unreachable(f"VRAM at {address:#x} lies in WPR2, which only signed firmware may touch")
        if protected:
            start, end = (start, min(protected.start, end)) if address < protected.start else (protected.stop, end)
        return DmaWindow(start, end, self._vram.address + start, self._bus.number)
