"""Memory objects, and the pages behind them (video_mem.c, system_mem.c, os_desc_mem.c)."""

from __future__ import annotations

import ctypes
import errno
from abc import ABC, abstractmethod
from collections.abc import Callable

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import GIB, MIB, CpuAddress, align_up, format_bytes
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.nvrm.gpu import BIG_PAGE, HUGE_PAGE, PAGE
from baregpu.mockgpu.nvrm.objects import Device, Resource, Site, Subdevice
from baregpu.mockgpu.nvrm.process import Adapter, Process
from baregpu.mockgpu.nvrm.status import Failed, not_modelled
from baregpu.mockgpu.pages import Pages, fresh_vram

SYSTEM_MEMORY_BYTES = 128 * GIB
GIANT_PAGE = 512 * MIB
INVALID_OWNERS = (0, 0xFFFFFFFF)


class Backing(ABC):
    """RM's memory descriptor. Mappings and channels keep it after its handle has been freed."""

    in_vram = False

    def __init__(self, process: Process, adapter: Adapter, size: int, *, read_only: bool) -> None:
        self.process, self.adapter, self.size, self.read_only = process, adapter, size, read_only
        self.users: dict[object, Callable[[], None] | None] = {}
        """Each with the way to make it let go of the pages."""

    @property
    @abstractmethod
    def address(self) -> int: ...

    @abstractmethod
    def release(self) -> None: ...

    def put(self, user: object) -> None:
        del self.users[user]
        if not self.users:
            self.release()

    def write(self, offset: int, data: bytes) -> None:
        ctypes.memmove(self.address + offset, data, len(data))


class DriverPages(Backing):
    """Made on first use, when it shows whether the CPU will map them."""

    def __init__(self, process: Process, adapter: Adapter, size: int, *, read_only: bool, in_vram: bool) -> None:
        super().__init__(process, adapter, size, read_only=read_only)
        self.in_vram = in_vram
        self._pages: Pages | None = None
        free = adapter.gpu.heap_bytes - adapter.vram_used
        if not in_vram:
            free = SYSTEM_MEMORY_BYTES - process.system_memory_used
        if size > free:
            kind, source = ("VRAM", "pmaAllocatePages") if in_vram else ("system memory", "nv_alloc_system_pages")
            reason = f"{format_bytes(size)} of {kind} asked, {format_bytes(free)} free ({source})"
            raise Failed(nv.NV_ERR_NO_MEMORY, reason)
        self._account(size)

    @property
    def address(self) -> int:
        return self._made(for_cpu=False).address

    def map_for_cpu(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        return self._made(for_cpu=True).map_for_cpu(size, at, offset)

    def release(self) -> None:
        self._account(-self.size)
        if self._pages:
            self._pages.release()

    def _made(self, *, for_cpu: bool) -> Pages:
        # RM scrubs all memory (mem_scrub.c), and tinygrad's pushbuffers count on that. Nothing promises it of a
        # buffer, though, so VRAM that the CPU does not map gets garbage.
        if not self._pages and self.in_vram and not for_cpu:
            self._pages = fresh_vram(self.size, self.adapter.vram_used, shared=False)
        self._pages = self._pages or Pages(self.size, shared=True)
        return self._pages

    def _account(self, change: int) -> None:
        if self.in_vram:
            self.adapter.vram_used += change
        else:
            self.process.system_memory_used += change


class UserPages(Backing):
    """The process's own memory. The mock cannot pin it, so the GPU loses it if the process unmaps it."""

    def __init__(self, process: Process, adapter: Adapter, pinned: Mapping, *, read_only: bool) -> None:
        super().__init__(process, adapter, pinned.size, read_only=read_only)
        self._pinned = pinned
        self._revoked = False
        process.user_pages.add(self)

    @property
    def address(self) -> int:
        if self._revoked:
            raise not_modelled("new uses of pinned pages that the process has unmapped")
        return self._pinned.address

    def revoke(self) -> None:
        for let_go in list(self.users.values()):
            if let_go:
                let_go()
        self._revoked = True
        self.release()

    def release(self) -> None:
        self.process.user_pages.discard(self)
        self._pinned.unmap()


class Memory(Resource):
    backing: Backing

    def insert(self) -> None:
        super().insert()
        self.backing.users[self] = None
        self.windows: dict[int, int] = {}
        """The size of each mapping for the CPU, by the address that names it."""
        self.dma_unmappers: list[Callable[[], None]] = []

    def unmap_window(self, address: int) -> None:
        size = self.windows.pop(address)
        if self.backing.in_vram:
            self.adapter.bar1_used -= size

    def destroy(self) -> None:
        for address in list(self.windows):
            self.unmap_window(address)
        for unmap in self.dma_unmappers.copy():
            unmap()
        self.backing.put(self)


class StandardMemory(Memory):
    parameters = "NV_MEMORY_ALLOCATION_PARAMS"

    def __init__(self, site: Site, params: rm.NV_MEMORY_ALLOCATION_PARAMS) -> None:
        super().__init__(site)
        in_vram = isinstance(self, VideoMemory)
        _check_request(params, in_vram)
        attr, attr2 = rm.NVOS32_ATTR.named(params.attr), self.process.abi.NVOS32_ATTR2.named(params.attr2)
        page = _page_size(str(attr["PAGE_SIZE"]), attr2["PAGE_SIZE_HUGE"] == "512MB", params.size, in_vram)
        size = align_up(params.size, page)
        read_only = attr2["PROTECTION_DEVICE"] == "READ_ONLY"
        self.backing = DriverPages(self.process, self.adapter, size, read_only=read_only, in_vram=in_vram)
        params.size, params.limit, params.address = size, size - 1, 0
        params.attr = rm.NVOS32_ATTR.update(params.attr, PAGE_SIZE={PAGE: "4KB", BIG_PAGE: "BIG"}.get(page, "HUGE"))


class VideoMemory(StandardMemory):
    parents = (Device, Subdevice)


class SystemMemory(StandardMemory):
    parents = (Device,)


class DescribedMemory(Memory):
    """NV01_MEMORY_SYSTEM_OS_DESCRIPTOR, which only the escapes that pin the pages can make."""

    parents = (Device,)

    def __init__(self, site: Site, address: int, limit: int, *, read_only: bool) -> None:
        super().__init__(site)
        if address % PAGE:
            raise Failed(nv.NV_ERR_NOT_SUPPORTED, f"{address:#x} is not page-aligned (RmCreateOsDescriptor)")
        if limit + 1 == 1 << 64:
            raise Failed(nv.NV_ERR_INVALID_LIMIT, "the size is zero (RmCreateOsDescriptor)")
        size = align_up(limit + 1, PAGE)
        try:
            pinned = self.process.user.pin(address, size)
        except Refusal as refusal:
            reason = f"the process has no {size} writable bytes at {address:#x} (os_lock_user_pages)"
            if refusal.code not in (errno.EFAULT, errno.EPERM):
                reason = str(refusal)
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, reason) from None
        self.backing = UserPages(self.process, self.adapter, pinned, read_only=read_only)


def _check_request(params: rm.NV_MEMORY_ALLOCATION_PARAMS, in_vram: bool) -> None:
    if params.internalflags or not params.size:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "the size is zero, or internalflags is not (stdmemValidateParams)")
    if params.owner in INVALID_OWNERS:
        raise Failed(nv.NV_ERR_INVALID_OWNER, f"the owner may not be {params.owner:#x} (stdmemValidateParams)")
    if (params.rangeLo or params.rangeHi) and not params.flags & rm.NVOS32_ALLOC_FLAGS_USE_BEGIN_END:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "a range needs the flag USE_BEGIN_END (stdmemValidateParams)")
    wants_vram = rm.NVOS32_ATTR.named(params.attr)["LOCATION"] == "VIDMEM"
    if wants_vram != in_vram or params.flags & rm.NVOS32_ALLOC_FLAGS_VIRTUAL:
        reason = "the attribute LOCATION or the flag VIRTUAL does not fit the class (vidmemConstruct, sysmemConstruct)"
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
    if params.flags & rm.NVOS32_ALLOC_FLAGS_FIXED_ADDRESS_ALLOCATE:
        raise not_modelled("fixed physical addresses")


def _page_size(attribute: str, giant: bool, size: int, in_vram: bool) -> int:
    """memmgrDeterminePageSize. A client's VRAM has big pages at least, unless it asks for small ones."""
    if attribute == "DEFAULT":
        return PAGE if not in_vram else HUGE_PAGE if size >= HUGE_PAGE else BIG_PAGE
    return {"4KB": PAGE, "BIG": BIG_PAGE}.get(attribute, GIANT_PAGE if giant else HUGE_PAGE)
