"""A process's memory objects and its page table (kgsl_mem_entry in kgsl.c)."""

from __future__ import annotations

import errno
import heapq
import itertools
from dataclasses import dataclass

from baregpu.autogen import kgsl
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kgsl import addresses
from baregpu.mockgpu.kgsl.cpu_cache import CpuCache
from baregpu.mockgpu.memory import Access, AddressSpace
from baregpu.mockgpu.pages import Pages
from baregpu.mockgpu.user_memory import Caller


@dataclass(eq=False, slots=True)
class MemoryObject:
    size: int
    flags: int
    backing: Pages | Mapping
    """Pages of KGSL's own, or pinned ones of the caller."""
    cache: CpuCache | None = None
    id: int = 0
    address: int = 0
    """Zero until the GPU has it."""
    references: int = 1
    """One until it is freed, and one for each mapping on the CPU."""
    freed: bool = False

    @property
    def alignment(self) -> int:
        return 1 << ((self.flags & kgsl.KGSL_MEMALIGN_MASK) >> kgsl.KGSL_MEMALIGN_SHIFT)

    def release(self) -> None:
        if self.cache:
            self.cache.release()
        if isinstance(self.backing, Pages):
            self.backing.release()
        else:
            self.backing.unmap()


class Objects:
    def __init__(self, space: AddressSpace, user: Caller) -> None:
        self.addresses = addresses.Addresses()
        self.allocated_bytes = 0
        self._space, self._user = space, user
        self._by_id: dict[int, MemoryObject] = {}
        self._by_address: dict[int, MemoryObject] = {}
        self._unused_ids: list[int] = []
        self._new_ids = itertools.count(1)

    def add(self, new: MemoryObject) -> MemoryObject:
        """Give it the lowest id and, unless mmap is to do that, the lowest address. A refusal releases it."""
        try:
            if not new.flags & kgsl.KGSL_MEMFLAGS_USE_CPU_MAP:
                window = addresses.LOW if new.flags & kgsl.KGSL_MEMFLAGS_FORCE_32BIT else addresses.OWN
                address = self.addresses.lowest_gap(window, new.size, new.alignment)
                if address is None:
                    reason = f"no {new.size} bytes are free from {window.start:#x} to {window.stop:#x}"
                    raise Refusal(errno.ENOMEM, f"{reason} (kgsl_iommu_get_gpuaddr)")
                self._place(new, address)
            elif new.address:
                self.place_shared(new, new.address)
        except Refusal:
            new.release()
            raise
        new.id = heapq.heappop(self._unused_ids) if self._unused_ids else next(self._new_ids)
        self._by_id[new.id] = new
        self.allocated_bytes += new.size * isinstance(new.backing, Pages)
        return new

    def place_shared(self, each: MemoryObject, address: int) -> None:
        if not addresses.fits_svm(address, each.size):
            raise Refusal(errno.ENOMEM, f"{address:#x} is outside the SVM ranges (kgsl_iommu_set_svm_region)")
        self._place(each, address)

    def find(self, object_id: int = 0, address: int = 0) -> MemoryObject | None:
        """By its id or, without one, by any address in it."""
        start = None if object_id else self.addresses.start_of(address)
        found = self._by_id.get(object_id) if start is None else self._by_address.get(start)
        return found if found and not found.freed else None

    def get(self, object_id: int = 0, address: int = 0) -> MemoryObject:
        if found := self.find(object_id, address):
            return found
        what = f"the address {address:#x}" if address and not object_id else f"the id {object_id}"
        raise Refusal(errno.EINVAL, f"no object has {what} (kgsl_sharedmem_find)")

    def free(self, each: MemoryObject) -> None:
        each.freed = True
        self.put(each)

    def put(self, each: MemoryObject) -> None:
        """Drop a reference. Nothing waits for the GPU."""
        each.references -= 1
        if each.references:
            return
        if each.address:
            self._space.unmap(each.address, each.size)
            self._user.freed(each.address, each.size)
            self.addresses.give_back(each.address)
            del self._by_address[each.address]
        del self._by_id[each.id]
        heapq.heappush(self._unused_ids, each.id)
        self.allocated_bytes -= each.size * isinstance(each.backing, Pages)
        each.release()

    def release(self) -> None:
        for each in list(self._by_id.values()):
            each.references = 1
            self.put(each)

    def _place(self, each: MemoryObject, address: int) -> None:
        if not self.addresses.take(address, each.size):
            raise Refusal(errno.ENOMEM, f"another object lies at {address:#x} (kgsl_iommu_set_svm_region)")
        each.address = address
        self._by_address[address] = each
        # The GPU fetches instructions as it reads data.
        permissions = Access.READ | Access.EXECUTE
        if not each.flags & kgsl.KGSL_MEMFLAGS_GPUREADONLY:
            permissions |= Access.WRITE
        self._space.map(address, each.backing.address, each.size, permissions)
        self._user.allocated(address, each.size, "gpumem" if isinstance(each.backing, Pages) else "usermem")
