"""The contexts' allocations, in an address space that they share with the CPU."""

from __future__ import annotations

import contextlib
import threading
from typing import NamedTuple

from baregpu.core.units import MIB, align_up
from baregpu.host.memory import PAGE_BYTES, PROT_NONE, Mapping, map_anonymous
from baregpu.mockgpu import memory
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.libcuda.constants import Failure, Result, require
from baregpu.mockgpu.memory import READ_WRITE, Access, MemoryFault
from baregpu.mockgpu.pages import Pages
from baregpu.mockgpu.traffic import HOST, GpuSpace
from baregpu.mockgpu.user_memory import check_pinnable

GRANULE_BYTES = 2 * MIB
GARBAGE_BYTES = 2 * MIB
"""At the start of fresh memory. More would make large buffers resident."""


class Allocation(NamedTuple):
    owner: Memory
    size: int
    pages: Pages | None
    """None for the process's own, which it has registered."""
    reservation: Mapping | None
    """For device memory: its addresses, at which the CPU finds nothing."""


class Memories:
    """What all contexts share. With unified addressing, each sees all pinned host memory (cuda.h)."""

    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self.spaces: list[GpuSpace] = []
        self.lock = threading.RLock()

    def overlapping(self, address: int, size: int) -> dict[int, Allocation]:
        found = self.allocations.copy().items()
        return {
            at: each for at, each in found if at < address + size and address < align_up(at + each.size, PAGE_BYTES)
        }

    def remove(self, address: int) -> None:
        size = align_up(self.allocations.pop(address).size, PAGE_BYTES)
        for space in self.spaces:
            space.unmap(address, size)
            space.places.pop(address, None)

    def forget(self, address: int, size: int) -> None:
        """The process is about to unmap a range. The mock cannot keep registered pages, so the GPUs lose them."""
        with self.lock:
            for start, found in self.overlapping(address, size).items():
                if not found.pages:
                    self.remove(start)


class Memory:
    def __init__(self, everyone: Memories, gpu: int, vram_bytes: int) -> None:
        self.space = GpuSpace(gpu, self._find)
        self.free_bytes = vram_bytes
        self.peers: set[Memory] = set()
        self._everyone = everyone
        self._allocations, self._lock = everyone.allocations, everyone.lock
        everyone.spaces.append(self.space)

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
            self.space.places[address] = HOST if host else self.space.gpu
            self._allocations[address] = Allocation(self, size, pages, reservation)
            self.free_bytes -= cost
            return address

    def free(self, address: int, *, host: bool) -> None:
        with self._lock:
            found = self._allocations.get(address)
            if found is None or found.pages is None or host != (found.reservation is None):
                kind = "pinned host" if host else "device"
                raise Failure(Result.INVALID_VALUE, f"no allocation of {kind} memory starts at {address:#x}")
            self._everyone.remove(address)
            found.pages.release()
            if found.reservation:
                found.reservation.unmap()
                found.owner.free_bytes += align_up(found.size, GRANULE_BYTES)

    def register(self, address: int, size: int) -> None:
        require(size and not address % PAGE_BYTES, "the mock registers only ranges that start a page")
        with self._lock:
            require(not self._everyone.overlapping(address, size), "", Result.HOST_MEMORY_ALREADY_REGISTERED)
            try:
                check_pinnable(address, size)
            except Refusal as refusal:
                raise Failure(Result.INVALID_VALUE, str(refusal)) from None
            self._allocations[address] = Allocation(self, size, None, None)

    def unregister(self, address: int) -> None:
        with self._lock:
            found = self._allocations.get(address)
            require(found and not found.pages, f"{address:#x} is not registered", Result.HOST_MEMORY_NOT_REGISTERED)
            self._everyone.remove(address)

    def is_host(self, address: int, size: int, alignment: int = 1) -> bool:
        """Which kind of memory a range is. It must lie in one allocation that this context reaches."""
        require(address % alignment == 0, f"{address:#x} is not aligned to {alignment} bytes")
        with contextlib.suppress(MemoryFault):
            start = self.space.find(address, Access.READ).start
            if (found := self._allocations.get(start)) and address + size <= start + found.size:
                return found.reservation is None
        raise Failure(Result.INVALID_VALUE, f"{size} bytes at {address:#x} are not within one allocation")

    def _find(self, address: int) -> memory.Mapping | None:
        """What this context reaches, but did not allocate."""
        for start, found in self._everyone.overlapping(address, 1).items():
            if not found.reservation or found.owner in self.peers:
                self.space.places[start] = found.owner.space.gpu if found.reservation else HOST
                end = start + align_up(found.size, PAGE_BYTES)
                return memory.Mapping(start, end, found.pages.address if found.pages else start, READ_WRITE)
        return None
