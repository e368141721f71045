"""The memory ioctls (kfd_chardev.c, amdgpu_amdkfd_gpuvm.c)."""

from __future__ import annotations

import errno
import itertools
import struct
from collections.abc import Callable, Sequence

from baregpu.autogen import kfd
from baregpu.core.units import MIB, CpuAddress, align_up, format_bytes
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kfd import mmap_offsets
from baregpu.mockgpu.kfd.buffers import Buffer, Vm
from baregpu.mockgpu.kfd.doorbells import SLICE_BYTES
from baregpu.mockgpu.kfd.gpu import PAGE, SYSTEM_MEMORY_BYTES, Gpu
from baregpu.mockgpu.user_memory import Caller

VRAM = kfd.KFD_IOC_ALLOC_MEM_FLAGS_VRAM
GTT = kfd.KFD_IOC_ALLOC_MEM_FLAGS_GTT
USERPTR = kfd.KFD_IOC_ALLOC_MEM_FLAGS_USERPTR
DOORBELL = kfd.KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL
MMIO = kfd.KFD_IOC_ALLOC_MEM_FLAGS_MMIO_REMAP
KIND_NAMES = {VRAM: "VRAM", GTT: "host memory", USERPTR: "pinned memory"}

PAGE_TABLE_RESERVE_BYTES = 8 * MIB  # AMDGPU_VM_RESERVED_VRAM
AVAILABILITY_GRANULE_BYTES = 2 * MIB
GTT_BYTES = SYSTEM_MEMORY_BYTES // 2  # ttm_tt_pages_limit
FIRST_MMAP_OFFSET = 1 << 32  # DRM_FILE_PAGE_OFFSET_START
MAX_DEVICE_IDS = 1024

MapArguments = kfd.kfd_ioctl_map_memory_to_gpu_args | kfd.kfd_ioctl_unmap_memory_from_gpu_args


class Memory:
    """One process's VMs and buffers. The caller holds the process's lock."""

    def __init__(self, gpus: Sequence[Gpu], user: Caller) -> None:
        self.gpus = {gpu.gpu_id: gpu for gpu in gpus}
        self.vms: dict[int, Vm] = {}
        self.event_page: Buffer | None = None
        self.user_buffers: list[Buffer] = []
        self.gtt_used = 0
        self._user = user
        self._buffers: dict[int, Buffer] = {}
        self._by_mmap_offset: dict[int, Buffer] = {}
        self._serial_numbers = itertools.count(1)
        self._next_mmap_offset = FIRST_MMAP_OFFSET

    def gpu(self, gpu_id: int) -> Gpu:
        if gpu_id not in self.gpus:
            raise Refusal(errno.EINVAL, f"no GPU has the id {gpu_id} (kfd_process_device_data_by_id)")
        return self.gpus[gpu_id]

    def vm(self, gpu_id: int, code: int = errno.ENODEV) -> Vm:
        if self.gpu(gpu_id).gpu_id not in self.vms:
            raise Refusal(code, "ACQUIRE_VM must come first (kfd_bind_process_to_device)")
        return self.vms[gpu_id]

    def buffer(self, handle: int, code: int) -> Buffer:
        self.gpu(handle >> 32)
        if handle not in self._buffers:
            raise Refusal(code, f"no buffer has the handle {handle:#x} (kfd_process_device_translate_handle)")
        return self._buffers[handle]

    def vram_used(self, gpu: Gpu) -> int:
        return self.vms[gpu.gpu_id].vram_used if gpu.gpu_id in self.vms else 0

    def available_memory(self, args: kfd.kfd_ioctl_get_available_memory_args) -> None:
        gpu = self.gpu(args.gpu_id)
        sizes = (buffer.size for buffer in self._buffers.values() if buffer.kind == VRAM and buffer.owner.gpu is gpu)
        used = sum(align_up(size, AVAILABILITY_GRANULE_BYTES) for size in sizes)
        available = max(gpu.card.vram_bytes - PAGE_TABLE_RESERVE_BYTES - used, 0)
        args.available = available - available % AVAILABILITY_GRANULE_BYTES

    def allocate(self, args: kfd.kfd_ioctl_alloc_memory_of_gpu_args) -> None:
        kind = next((kind for kind in (VRAM, GTT, USERPTR, DOORBELL, MMIO) if args.flags & kind), 0)
        size = align_up(args.size >> bool(args.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_AQL_QUEUE_MEM), PAGE)
        if not size:
            raise Refusal(errno.EINVAL, "the size is zero (kfd_ioctl_alloc_memory_of_gpu)")
        if (
            kind == VRAM
            and args.flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_PUBLIC
            and not self.gpu(args.gpu_id).card.large_bar
        ):
            raise Refusal(errno.EINVAL, "CPU-visible VRAM needs a large BAR (kfd_ioctl_alloc_memory_of_gpu)")
        vm = self.vm(args.gpu_id)
        if not kind:
            raise Refusal(errno.EINVAL, "the flags name no kind of memory (amdgpu_amdkfd_gpuvm_alloc_memory_of_gpu)")
        for flag, exact in ((DOORBELL, SLICE_BYTES), (MMIO, PAGE)):
            if args.flags & flag and args.size != exact:
                raise Refusal(errno.EINVAL, f"this kind has exactly {exact} bytes (kfd_ioctl_alloc_memory_of_gpu)")

        buffer = Buffer(owner=vm, kind=kind, flags=args.flags, address=args.va_addr, size=size)
        if kind == USERPTR:
            if not args.mmap_offset:
                raise Refusal(errno.EINVAL, "the user pointer is null (amdgpu_amdkfd_gpuvm_alloc_memory_of_gpu)")
            buffer.user_address = args.mmap_offset - args.mmap_offset % PAGE
            buffer.pinned = self._user.pin(buffer.user_address, size)
            self.user_buffers.append(buffer)
        self._account(buffer, size)
        buffer.mmap_offset = self._next_mmap_offset
        self._next_mmap_offset += size
        args.handle = args.gpu_id << 32 | next(self._serial_numbers)
        args.mmap_offset = mmap_offsets.encode(mmap_offsets.MMIO, args.gpu_id) if kind == MMIO else buffer.mmap_offset
        self._buffers[args.handle] = self._by_mmap_offset[buffer.mmap_offset] = buffer
        if kind in KIND_NAMES and buffer.may_be_mapped:
            self._user.allocated(buffer.address, buffer.span, KIND_NAMES[kind])

    def free(self, args: kfd.kfd_ioctl_free_memory_of_gpu_args) -> None:
        buffer = self.buffer(args.handle, errno.EINVAL)
        if buffer is self.event_page:
            raise Refusal(errno.EPERM, "the event page lives as long as the process (kfd_ioctl_free_memory_of_gpu)")
        if buffer.mapped_in:
            raise Refusal(errno.EBUSY, "the buffer is still mapped (amdgpu_amdkfd_gpuvm_free_memory_of_gpu)")
        del self._buffers[args.handle], self._by_mmap_offset[buffer.mmap_offset]
        if buffer.kind == USERPTR:
            self.user_buffers.remove(buffer)
        if buffer.kind in KIND_NAMES and buffer.may_be_mapped:
            self._user.freed(buffer.address, buffer.span)
        self._account(buffer, -buffer.size)
        buffer.release()

    def map(self, args: kfd.kfd_ioctl_map_memory_to_gpu_args) -> None:
        self._on_each_gpu(args, Vm.map)

    def unmap(self, args: kfd.kfd_ioctl_unmap_memory_from_gpu_args) -> None:
        self._on_each_gpu(args, Vm.unmap)

    def map_for_cpu(self, render_file: object, gpu: Gpu, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        """mmap on a render node."""
        buffer = self._by_mmap_offset.get(offset)
        if not buffer or buffer.owner.gpu is not gpu or size > buffer.size:
            raise Refusal(errno.EINVAL, f"no buffer of {size} bytes or more starts at {offset:#x} (drm_gem_mmap)")
        if buffer.owner.render_file is not render_file:
            raise Refusal(errno.EACCES, "only the file given to ACQUIRE_VM may map the buffer (drm_gem_mmap)")
        if buffer.kind == USERPTR:
            raise Refusal(errno.EPERM, "a user pointer cannot be mapped again (amdgpu_gem_object_mmap)")
        return buffer.pages(for_cpu=True).map_for_cpu(size, at)

    def forget_user_pages(self, address: int, size: int) -> None:
        """The process is about to unmap a range. The GPU faults on it from now on."""
        for buffer in self.user_buffers:
            if buffer.user_address < address + size and address < buffer.user_address + buffer.size:
                buffer.user_pages_gone = True
                for vm in buffer.mapped_in:
                    vm.refresh(buffer)

    def release(self) -> None:
        for vm in self.vms.values():
            vm.release()
        for buffer in self._buffers.values():
            buffer.release()
        self.user_buffers.clear()

    def _account(self, buffer: Buffer, change: int) -> None:
        vm = buffer.owner
        if buffer.kind == VRAM:
            _check_room("VRAM", change, vm.gpu.card.vram_bytes - PAGE_TABLE_RESERVE_BYTES - vm.vram_used)
            vm.vram_used += change
        elif buffer.kind == GTT:
            _check_room("GTT", change, GTT_BYTES - self.gtt_used)
            self.gtt_used += change

    def _on_each_gpu(self, args: MapArguments, action: Callable[[Vm, Buffer], None]) -> None:
        """A caller that was interrupted resumes at `n_success`."""
        if not args.n_devices or args.n_success > args.n_devices:
            reason = f"n_devices is {args.n_devices} and n_success {args.n_success} (kfd_ioctl_map_memory_to_gpu)"
            raise Refusal(errno.EINVAL, reason)
        if args.n_devices > MAX_DEVICE_IDS:
            raise Refusal(errno.ENOMEM, f"{args.n_devices} devices exceed the mock's limit of {MAX_DEVICE_IDS}")
        layout = struct.Struct(f"<{args.n_devices}I")
        gpu_ids = layout.unpack(self._user.read(args.device_ids_array_ptr, layout.size))
        buffer = self.buffer(args.handle, errno.ENOMEM)
        for gpu_id in gpu_ids[args.n_success :]:
            action(self.vm(gpu_id), buffer)
            args.n_success += 1


def _check_room(domain: str, size: int, free: int) -> None:
    if size > free:
        reason = f"{format_bytes(size)} of {domain} asked, {format_bytes(free)} free (amdgpu_amdkfd_reserve_mem_limit)"
        raise Refusal(errno.ENOMEM, reason)
