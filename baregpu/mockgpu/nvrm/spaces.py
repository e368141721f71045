"""GPU address spaces, and the mappings that RM itself makes in them (vaspace_api.c, virtual_mem.c)."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import GIB, MIB, align_up
from baregpu.mockgpu.memory import Access
from baregpu.mockgpu.nvrm.gpu import HUGE_PAGE, PAGE
from baregpu.mockgpu.nvrm.memory import Backing, Memory
from baregpu.mockgpu.nvrm.objects import Client, Device, Resource, Site, Subdevice
from baregpu.mockgpu.nvrm.process import Adapter
from baregpu.mockgpu.nvrm.status import Failed, not_modelled
from baregpu.mockgpu.traffic import HOST, GpuSpace

DEFAULT_BASE = 1 * MIB
FIRST_CHOSEN_ADDRESS = 8 * GIB  # Above the part that RM keeps for the GSP.
READABLE = Access.READ | Access.EXECUTE  # These page tables have no bit that forbids execution.


@dataclass(eq=False, slots=True)
class Extent:
    start: int
    end: int
    backing: Backing
    offset: int


class PageTables:
    """An address space whose mappings keep their memory alive."""

    def __init__(self, adapter: Adapter) -> None:
        self.space = GpuSpace(adapter.gpu.place)
        self._extents: list[Extent] = []

    def overlapping(self, start: int, end: int) -> list[Extent]:
        first = bisect.bisect_right(self._extents, start, key=lambda extent: extent.end)
        return self._extents[first : bisect.bisect_left(self._extents, end, key=lambda extent: extent.start)]

    def map(self, start: int, size: int, backing: Backing, offset: int, *, read_only: bool) -> None:
        permissions = READABLE if read_only or backing.read_only else READABLE | Access.WRITE
        self.space.map(start, backing.address + offset, size, permissions)
        self._add(Extent(start, start + size, backing, offset))

    def unmap(self, start: int, end: int) -> None:
        if extents := self.overlapping(start, end):
            self.space.unmap(start, end - start)
        for extent in extents:
            del self._extents[bisect.bisect_left(self._extents, extent.start, key=lambda each: each.start)]
            del self.space.places[extent.start]
            if extent.start < start:
                self._add(Extent(extent.start, start, extent.backing, extent.offset))
            if end < extent.end:
                self._add(Extent(end, extent.end, extent.backing, extent.offset + end - extent.start))
            extent.backing.put(extent)

    def unmap_if(self, unwanted: Callable[[Backing], bool]) -> None:
        for extent in [extent for extent in self._extents if unwanted(extent.backing)]:
            self.unmap(extent.start, extent.end)

    def unmap_vram_of(self, adapter: Adapter) -> None:
        self.unmap_if(lambda backing: backing.in_vram and backing.adapter is adapter)

    def _add(self, extent: Extent) -> None:
        self.space.places[extent.start] = extent.backing.adapter.gpu.place if extent.backing.in_vram else HOST
        bisect.insort(self._extents, extent, key=lambda each: each.start)
        extent.backing.users[extent] = partial(self.unmap, extent.start, extent.end)


class VaSpace(Resource):
    parents = (Device, Subdevice)
    parameters = "NV_VASPACE_ALLOCATION_PARAMETERS"
    directory_source = "UVM_REGISTER_GPU_VASPACE"
    """The call that gives it a page directory."""

    def __init__(self, site: Site, params: Any) -> None:
        super().__init__(site)
        self.tables = PageTables(self.adapter)
        self.external = bool(params.flags & rm.NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED)
        self.has_page_directory = not self.external
        self.limit = 1 << self.adapter.gpu.address_bits
        if params.index != rm.NV_VASPACE_ALLOCATION_INDEX_GPU_NEW:
            raise not_modelled("handles for the address spaces that RM already has")
        if params.flags & rm.NV_VASPACE_ALLOCATION_FLAGS_ENABLE_PAGE_FAULTING and not self.external:
            reason = "only an externally owned space can have page faults (translateAllocFlagsToVASpaceFlags)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        if site.handle and self.device.va_mode == rm.NV_DEVICE_ALLOCATION_VAMODE_SINGLE_VASPACE:
            raise Failed(nv.NV_ERR_INVALID_STATE, "the device has a single address space (vaspaceapiConstruct)")
        if params.vaBase + params.vaSize > self.limit:
            reason = f"the GPU has {self.adapter.gpu.address_bits} address bits (gvaspaceConstruct_)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        if params.vaSize:
            self.limit = params.vaBase + params.vaSize
        params.vaBase = params.vaBase or DEFAULT_BASE
        params.vaSize = self.limit - params.vaBase

    def miss_kind(self, address: int) -> str:
        """Where the walk for an unmapped address ended, as NV_PFAULT_FAULT_TYPE_* names it."""
        table = address - address % HUGE_PAGE
        return "PTE" if self.tables.overlapping(table, table + HUGE_PAGE) else "PDE"


def space_or_default(user: Resource, handle: int) -> VaSpace:
    """vaspaceGetByHandleOrDeviceDefault. The user is freed with the space. A default one has no handle."""
    device = user.device
    if handle:
        space = user.client.find(handle, VaSpace)
        if space.adapter is not user.adapter:
            raise not_modelled("the use of another GPU's address space")
        user.needs.append(space)
        return space
    if device.va_mode == rm.NV_DEVICE_ALLOCATION_VAMODE_MULTIPLE_VASPACES:
        reason = "a device with multiple address spaces has no default one (vaspaceGetByHandleOrDeviceDefault)"
        raise Failed(nv.NV_ERR_INVALID_STATE, reason)
    if not device.default_space:
        params = user.process.abi.NV_VASPACE_ALLOCATION_PARAMETERS()
        device.default_space = VaSpace(Site(device, 0, rm.FERMI_VASPACE_A), params)
    return device.default_space


class VirtualRange(Resource):
    """NV01_MEMORY_VIRTUAL: a range in which NV_ESC_RM_MAP_MEMORY_DMA may map (virt_mem_range.c)."""

    parents = (Device,)
    parameters = "NV_MEMORY_VIRTUAL_ALLOCATION_PARAMS"

    def __init__(self, site: Site, params: rm.NV_MEMORY_VIRTUAL_ALLOCATION_PARAMS) -> None:
        super().__init__(site)
        self.space = space_or_default(self, params.hVASpace)
        if params.limit >= self.space.limit:
            raise Failed(nv.NV_ERR_INVALID_LIMIT, "the limit lies beyond the address space (vmrangeConstruct)")
        params.limit = params.limit or self.space.limit - 1
        if params.offset > params.limit:
            raise Failed(nv.NV_ERR_INVALID_OFFSET, "the offset lies beyond the limit (vmrangeConstruct)")
        self._addresses = range(params.offset, params.limit + 1)
        self._mappings: dict[int, tuple[int, Memory, partial[None]]] = {}

    def map(self, memory: Memory, args: Any) -> None:
        tables, size = self.space.tables, align_up(args.length, PAGE)
        flags = rm.NVOS46_FLAGS.named(args.flags)
        if self.space.external:
            raise Failed(nv.NV_ERR_NOT_SUPPORTED, "RM maps nothing in an externally owned space (gvaspaceAlloc)")
        if memory.backing.in_vram and memory.adapter is not self.adapter:
            raise not_modelled("peer mappings without UVM")
        if not size or args.offset % PAGE or args.offset + size > memory.backing.size:
            raise Failed(nv.NV_ERR_INVALID_LIMIT, f"the range is not inside {memory} (serverInterMap_Prologue)")
        start = args.dmaOffset if flags["DMA_OFFSET_FIXED"] == "TRUE" else self._choose(size)
        if start % PAGE or start not in self._addresses or start + size > self._addresses.stop:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"{start:#x} is misaligned, or outside {self} (dmaAllocMapping)")
        if tables.overlapping(start, start + size):
            raise Failed(nv.NV_ERR_NO_MEMORY, f"something is already mapped near {start:#x} (gvaspaceAlloc)")
        tables.map(start, size, memory.backing, args.offset, read_only=flags["ACCESS"] == "READ_ONLY")
        unmapper = partial(self.unmap, start)
        self._mappings[start] = size, memory, unmapper
        memory.dma_unmappers.append(unmapper)
        args.dmaOffset = start

    def unmap(self, start: int) -> None:
        if start not in self._mappings:
            raise Failed(nv.NV_ERR_OBJECT_NOT_FOUND, f"no mapping starts at {start:#x} (serverInterUnmap)")
        size, memory, unmapper = self._mappings.pop(start)
        memory.dma_unmappers.remove(unmapper)
        self.space.tables.unmap(start, start + size)

    def destroy(self) -> None:
        for start in list(self._mappings):
            self.unmap(start)

    def _choose(self, size: int) -> int:
        start = align_up(max(self._addresses.start, FIRST_CHOSEN_ADDRESS), HUGE_PAGE)
        while taken := self.space.tables.overlapping(start, start + size):
            start = align_up(taken[-1].end, HUGE_PAGE)
        return start


def map_dma(client: Client, args: Any) -> None:
    client.find(args.hDma, VirtualRange).map(client.find(args.hMemory, Memory), args)


def unmap_dma(client: Client, args: rm.NVOS47_PARAMETERS) -> None:
    client.find(args.hDma, VirtualRange).unmap(args.dmaOffset)
