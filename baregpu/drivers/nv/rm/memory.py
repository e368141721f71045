"""VRAM and pinned host memory from RM (mem_mgr/video_mem.c, system_mem.c)."""

import contextlib
from dataclasses import dataclass

from baregpu.autogen import nv_status
from baregpu.core.errors import OutOfMemory
from baregpu.core.units import KIB, MIB, CpuAddress, align_up, format_bytes
from baregpu.drivers.nv.rm.address_space import HUGE_PAGE_BYTES, AddressSpace
from baregpu.drivers.nv.rm.client import Client
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.interface import Handle, RmError
from baregpu.hcq.allocator import Region, Window
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory
from baregpu.host.memory import PAGE_BYTES, Mapping

BIG_PAGE_BYTES = 64 * KIB
SMALLEST_ROUNDED_UP = 16 * MIB
"""From here on, whole huge pages waste little, and spare the TLB."""
VRAM_PAGES = {HUGE_PAGE_BYTES: "HUGE", BIG_PAGE_BYTES: "BIG"}
OWNER = int.from_bytes(b"bare")
"""RM wants a tag that is not zero."""


@dataclass(eq=False, slots=True)
class RmRegion(Region):
    handle: Handle
    mapping: Mapping | None


class Memory:
    def __init__(self, host: Host, client: Client, gpu: Gpu, space: AddressSpace) -> None:
        self._host = host
        self._client = client
        self._gpu = gpu
        self._space = space

    def allocate(self, size: int, host: bool, *, user_pages: bool = False) -> RmRegion:
        """Other drivers can pin user pages, but not RM's own, which it maps as VM_IO."""
        size = align_up(
            size, PAGE_BYTES if host else HUGE_PAGE_BYTES if size >= SMALLEST_ROUNDED_UP else BIG_PAGE_BYTES
        )
        # RM would take pages until the kernel starts killing processes.
        if host and size > (available_memory(self._host) or size):
            raise OutOfMemory(f"no {format_bytes(size)} of host memory left")
        with contextlib.ExitStack() as undo:
            mapping: Mapping | None
            if host and user_pages:
                mapping = self._user_pages(size, undo)
                handle = self._pin(mapping.address, size, undo)
            else:
                handle = self._create(size, host, undo)
                mapping = self._map(handle, size, host, undo) if host else None
            address = self._space.map(handle, size, cached=not host)
            undo.pop_all()
        return RmRegion(address, size, mapping.address if mapping else None, handle, mapping)

    def free(self, region: RmRegion) -> None:
        self._space.unmap(region.address, region.size)
        self._client.free(self._gpu.device, region.handle)
        if region.mapping:
            region.mapping.unmap()

    def pin(self, address: CpuAddress, size: int) -> Window:
        """Ordinary pages of this process."""
        size = align_up(size, PAGE_BYTES)
        with contextlib.ExitStack() as undo:
            mapped = self._space.map(self._pin(address, size, undo), size, cached=False)
            undo.callback(self._space.unmap, mapped, size)
            return Window(mapped, undo.pop_all().close)

    def share(self, region: RmRegion, peer: AddressSpace) -> Window:
        """A peer's VRAM. Its own L2 is coherent with what arrives from outside, while ours would go stale."""
        mapped = self._space.map(region.handle, region.size, cached=False, peer=peer)
        return Window(mapped, lambda: self._space.unmap(mapped, region.size))

    def page(self, undo: contextlib.ExitStack, *, host: bool) -> tuple[Handle, Mapping]:
        """One that the CPU sees, and that the GPU reaches by its physical address."""
        handle = self._create(PAGE_BYTES, host, undo)
        return handle, self._map(handle, PAGE_BYTES, host, undo)

    def _user_pages(self, size: int, undo: contextlib.ExitStack) -> Mapping:
        try:
            place = self._host.reserve(size, HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else PAGE_BYTES)
            undo.callback(place.unmap)
            self._host.allocate_pinnable(place.address, size)
        except OSError as error:
            raise OutOfMemory(f"no {format_bytes(size)} of host memory left: {error.strerror}") from None
        return place

    def _pin(self, address: CpuAddress, size: int, undo: contextlib.ExitStack) -> Handle:
        try:
            handle = self._client.pin(self._gpu.device, address, size)
        except RmError as error:
            # The pages exist, but this is all that os_lock_user_pages says when Linux has no memory to pin them.
            if error.status == nv_status.NV_ERR_INVALID_ADDRESS:
                raise OutOfMemory(f"Linux would not pin {format_bytes(size)} of host memory: {error}") from None
            raise
        undo.callback(self._client.free, self._gpu.device, handle)
        return handle

    def _create(self, size: int, host: bool, undo: contextlib.ExitStack) -> Handle:
        abi = self._client.abi
        page = PAGE_BYTES if host else next((page for page in VRAM_PAGES if size % page == 0), PAGE_BYTES)
        parameters = abi.NV_MEMORY_ALLOCATION_PARAMS(
            owner=OWNER,
            type=abi.NVOS32_TYPE_IMAGE,
            size=size,
            alignment=page,
            flags=abi.NVOS32_ALLOC_FLAGS_ALIGNMENT_FORCE
            | abi.NVOS32_ALLOC_FLAGS_IGNORE_BANK_PLACEMENT
            | abi.NVOS32_ALLOC_FLAGS_MAP_NOT_REQUIRED
            | abi.NVOS32_ALLOC_FLAGS_NO_SCANOUT
            | (0 if host else abi.NVOS32_ALLOC_FLAGS_PERSISTENT_VIDMEM),
            attr=abi.NVOS32_ATTR.encode(
                LOCATION="PCI" if host else "VIDMEM",
                PAGE_SIZE=VRAM_PAGES.get(page, "4KB"),
                PHYSICALITY="CONTIGUOUS" if size == PAGE_BYTES else "NONCONTIGUOUS" if host else "ALLOW_NONCONTIGUOUS",
                COHERENCY="CACHED" if host else "UNCACHED",
            ),
            attr2=abi.NVOS32_ATTR2.encode(
                ZBC="PREFER_NO_ZBC",
                GPU_CACHEABLE="NO" if host else "YES",
                PAGE_SIZE_HUGE="2MB" if page == HUGE_PAGE_BYTES else "DEFAULT",
            ),
        )
        kind = abi.NV01_MEMORY_SYSTEM if host else abi.NV01_MEMORY_LOCAL_USER
        handle = self._client.alloc(self._gpu.device, kind, parameters)
        undo.callback(self._client.free, self._gpu.device, handle)
        return handle

    def _map(self, handle: Handle, size: int, host: bool, undo: contextlib.ExitStack) -> Mapping:
        mapping = self._client.map(self._gpu.device, handle, size, host=host)
        undo.callback(mapping.unmap)
        return mapping
