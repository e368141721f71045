"""A context's allocations, in an address space that it shares with the CPU."""

import contextlib
import threading
from typing import NamedTuple

from baregpu.core.units import MIB, align_up
from baregpu.host.memory import PAGE_BYTES, PROT_NONE, Mapping, map_anonymous
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.libcuda.constants import Failure, Result, require
from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault
from baregpu.mockgpu.pages import Pages

GRANULE_BYTES = 2 * MIB
GARBAGE_BYTES = 2 * MIB
"""At the start of fresh memory. More would make large buffers resident."""


class Allocation(NamedTuple):
    size: int
    pages: Pages
    reservation: Mapping | None
    """For device memory: its addresses, at which the CPU finds nothing."""


class Memory:
    def __init__(self, vram_bytes: int) -> None:
        self.space = AddressSpace()
        self.free_bytes = vram_bytes
        self._allocations: dict[int, Allocation] = {}
        self._lock = threading.Lock()

    def allocate(self, size: int, *, host: bool) -> int:
        require(size, "the size is 0")
        cost = 0 if host else align_up(size, GRANULE_BYTES)
        with self._lock:
            require(cost <= self.free_bytes, "", Result.OUT_OF_MEMORY)
            try:
                pages = Pages(align_up(size, PAGE_BYTES), shared=False)
                # One page more, so that no allocation starts where another ends.
                reservation = None if host else map_anonymous(size + PAGE_BYTES, GRANULE_BYTES, PROT_NONE)
            except (Refusal, OSError) as error:
                raise Failure(Result.OUT_OF_MEMORY, str(error)) from None
            pages.fill_with_garbage(0, min(pages.size, GARBAGE_BYTES))
            address = reservation.address if reservation else pages.address
            self.space.map(address, pages.address, pages.size)
            self._allocations[address] = Allocation(size, pages, reservation)
            self.free_bytes -= cost
            return address

    def free(self, address: int, *, host: bool) -> None:
        with self._lock:
            found = self._allocations.get(address)
            if found is None or host != (found.reservation is None):
                kind = "pinned host" if host else "device"
                raise Failure(Result.INVALID_VALUE, f"no allocation of {kind} memory starts at {address:#x}")
            del self._allocations[address]
            self.space.unmap(address, found.pages.size)
            found.pages.release()
            if found.reservation:
                found.reservation.unmap()
                self.free_bytes += align_up(found.size, GRANULE_BYTES)

    def is_host(self, address: int, size: int, alignment: int = 1) -> bool:
        """Which kind of memory a range is. It must lie in one allocation."""
        require(address % alignment == 0, f"{address:#x} is not aligned to {alignment} bytes")
        with contextlib.suppress(MemoryFault):
            start = self.space.find(address, Access.READ).start
            if (found := self._allocations.get(start)) and address + size <= start + found.size:
                return found.reservation is None
        raise Failure(Result.INVALID_VALUE, f"{size} bytes at {address:#x} are not within one allocation")
