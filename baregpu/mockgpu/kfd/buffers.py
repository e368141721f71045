"""Buffer objects, and the virtual address space that a process has on each GPU."""

from __future__ import annotations

import errno
from dataclasses import dataclass, field

from baregpu.autogen import kfd
from baregpu.core.units import MIB
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kfd.doorbells import Doorbells
from baregpu.mockgpu.kfd.gpu import PAGE, Gpu
from baregpu.mockgpu.memory import Access
from baregpu.mockgpu.pages import Pages, fresh_vram
from baregpu.mockgpu.traffic import FLUSH_REGISTERS, HOST, GpuSpace

VM_BYTES = 1 << 48
KERNEL_VM_BYTES = 4 * MIB + 0x10000  # AMDGPU_VA_RESERVED_TOP: the trap handler and more lie at the very top.


@dataclass(eq=False, slots=True, kw_only=True)
class Buffer:
    owner: Vm
    kind: int
    """One of the flags VRAM, GTT, USERPTR, DOORBELL and MMIO_REMAP."""
    flags: int
    address: int
    size: int
    user_address: int = 0
    pinned: Mapping | None = None
    user_pages_gone: bool = False
    mmap_offset: int = 0
    mapped_in: set[Vm] = field(default_factory=set)
    _pages: Pages | None = None

    @property
    def starts(self) -> range:
        """Where it appears in a VM: an AQL ring appears twice in a row."""
        copies = 2 if self.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_AQL_QUEUE_MEM else 1
        return range(self.address, self.address + copies * self.size, self.size)

    @property
    def span(self) -> int:
        return self.starts.stop - self.address

    @property
    def may_be_mapped(self) -> bool:
        return 0 < self.address <= VM_BYTES - KERNEL_VM_BYTES - self.span

    @property
    def permissions(self) -> Access:
        if self.user_pages_gone:
            return Access(0)
        write = Access.WRITE if self.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE else 0
        execute = Access.EXECUTE if self.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE else 0
        return Access.READ | write | execute

    @property
    def place(self) -> int:
        if self.kind in (kfd.KFD_IOC_ALLOC_MEM_FLAGS_GTT, kfd.KFD_IOC_ALLOC_MEM_FLAGS_USERPTR):
            return HOST
        return FLUSH_REGISTERS if self.kind == kfd.KFD_IOC_ALLOC_MEM_FLAGS_MMIO_REMAP else self.owner.gpu.place

    @property
    def host_address(self) -> int:
        return (self.pinned or self.pages(for_cpu=False)).address

    def pages(self, *, for_cpu: bool) -> Pages:
        """Made on first use, when it shows whether the CPU will map them."""
        if self.kind == kfd.KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL:
            return self.owner.doorbells.pages
        if self.kind == kfd.KFD_IOC_ALLOC_MEM_FLAGS_MMIO_REMAP:
            return self.owner.mmio_page
        if not self._pages:
            if self.kind == kfd.KFD_IOC_ALLOC_MEM_FLAGS_VRAM:
                shared = for_cpu or bool(self.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_PUBLIC)
                self._pages = fresh_vram(self.size, self.owner.vram_used, shared=shared)
            else:
                self._pages = Pages(self.size, shared=True)  # TTM zeroes GTT pages (TTM_TT_FLAG_ZERO_ALLOC).
        return self._pages

    def release(self) -> None:
        if self._pages:
            self._pages.release()
        if self.pinned:
            self.pinned.unmap()


class Vm:
    """One process's share of one GPU: the kernel's kfd_process_device."""

    def __init__(self, gpu: Gpu, render_file: object) -> None:
        self.gpu = gpu
        self.render_file = render_file
        self.space = GpuSpace(gpu.place)
        self.doorbells = Doorbells()
        self.mmio_page = Pages(PAGE, shared=True)
        self.vram_used = 0
        self.evicted = False
        self.queue_buffers: list[Buffer] = []
        """Once for each use by a queue."""
        self._buffer_at: dict[int, Buffer] = {}

    def map(self, buffer: Buffer) -> None:
        if self in buffer.mapped_in:
            return
        start, end = buffer.starts.start, buffer.starts.stop
        if not start:
            raise Refusal(errno.EINVAL, "the buffer has no virtual address (kfd_mem_attach)")
        if start % PAGE:
            raise Refusal(errno.EINVAL, f"{start:#x} is not page-aligned (amdgpu_vm_verify_parameters)")
        if end > VM_BYTES - KERNEL_VM_BYTES:
            raise Refusal(errno.EINVAL, f"{start:#x} to {end:#x} leaves the address space (amdgpu_vm_bo_map)")
        owner = buffer.owner.gpu
        over_xgmi = buffer.kind == kfd.KFD_IOC_ALLOC_MEM_FLAGS_VRAM and owner.shares_hive(self.gpu)
        if buffer.owner is not self and buffer.place != HOST and not over_xgmi and not owner.open_to_peers:
            cause = "a GPU with a small BAR has no peers" if owner.has_peers else "the chipset joins no peers"
            raise Refusal(errno.EINVAL, f"{cause} (amdgpu_device_is_peer_accessible)")
        for address in buffer.starts:
            try:
                self.space.map(address, buffer.host_address, buffer.size, buffer.permissions)
            except ValueError as overlap:
                self.space.unmap(start, address - start)
                raise Refusal(errno.EINVAL, f"{overlap} (amdgpu_vm_bo_map)") from None
        self._buffer_at[start], self.space.places[start] = buffer, buffer.place
        buffer.mapped_in.add(self)

    def unmap(self, buffer: Buffer) -> None:
        if self not in buffer.mapped_in:
            raise Refusal(errno.EINVAL, "the buffer is not mapped there (amdgpu_amdkfd_gpuvm_unmap_memory_from_gpu)")
        if buffer in self.queue_buffers:
            raise Refusal(errno.EBUSY, f"a queue uses the buffer at {buffer.address:#x} (unmap_bo_from_gpuvm)")
        self.space.unmap(buffer.address, buffer.span)
        del self._buffer_at[buffer.address], self.space.places[buffer.address]
        buffer.mapped_in.remove(self)

    def refresh(self, buffer: Buffer) -> None:
        """Apply a mapped buffer's current permissions."""
        for address in buffer.starts:
            self.space.unmap(address, buffer.size)
            self.space.map(address, buffer.host_address, buffer.size, buffer.permissions)

    def queue_buffer(self, what: str, address: int, size: int, code: int = errno.EINVAL) -> Buffer:
        """The buffer that a queue may use: a whole mapping of its own. A size below a page matches any."""
        buffer = self._buffer_at.get(address - address % PAGE)
        if not buffer:
            raise Refusal(code, f"{what} at {address:#x} is not in the first page of a mapping (kfd_queue_buffer_get)")
        if size // PAGE not in (0, buffer.size // PAGE):
            reason = f"{what} needs a mapping of exactly {size} bytes, not {buffer.size} (kfd_queue_buffer_get)"
            raise Refusal(code, reason)
        return buffer

    def release(self) -> None:
        self.space.clear()
        self.doorbells.pages.release()
        self.mmio_page.release()
