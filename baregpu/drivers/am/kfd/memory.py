"""VRAM and pinned host memory from KFD (amdgpu_amdkfd_gpuvm.c)."""

import contextlib
import ctypes
import errno
from dataclasses import dataclass

from baregpu.autogen import kfd
from baregpu.core.errors import OutOfMemory
from baregpu.core.units import KIB, MIB, GpuAddress, align_up, format_bytes
from baregpu.drivers.am.kfd.process import KfdError, Process
from baregpu.hcq.allocator import Region
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import PAGE_BYTES, Mapping

HUGE_PAGE_BYTES = 2 * MIB
GUARD_BYTES = 64 * KIB
"""Left unmapped after each region, so that running off its end faults."""

# Command processors fetch rings and indirect buffers as code, so host memory is executable too.
ANY_MEMORY = (
    kfd.KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_NO_SUBSTITUTE
)
VRAM = ANY_MEMORY | kfd.KFD_IOC_ALLOC_MEM_FLAGS_VRAM
# GTT rather than user pointers: those stop every queue whenever Linux moves or copies a page, as in a fork.
HOST_MEMORY = (
    ANY_MEMORY
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_GTT
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_COHERENT
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED
)


@dataclass(eq=False, slots=True)
class KfdRegion(Region):
    handle: int
    reservation: Mapping
    """The same range of the CPU's address space, which is what keeps GPU addresses unique."""

    def mapping(self) -> Mapping:
        assert self.cpu_address is not None
        return Mapping(self.cpu_address, self.size)


class Memory:
    """The address space of one GPU."""

    def __init__(self, host: Host, process: Process, gpu_id: int, render: DeviceFile) -> None:
        self._host = host
        self._process = process
        self._gpu_id = gpu_id
        self._gpu_ids = (ctypes.c_uint32 * 1)(gpu_id)
        self._render = render

    def allocate(self, size: int, host: bool) -> KfdRegion:
        try:
            return self._allocate(align_up(size, PAGE_BYTES), host)
        except (KfdError, OSError) as error:
            if error.errno == errno.ENOMEM:
                raise OutOfMemory(f"no {format_bytes(size)} of {'host memory' if host else 'VRAM'} left") from None
            if isinstance(error, OSError):
                raise KfdError(f"cannot map GPU memory: {error.strerror}; `sudo dmesg` may say why") from None
            raise

    def _allocate(self, size: int, host: bool) -> KfdRegion:
        with contextlib.ExitStack() as undo:
            # The page tables can use huge entries only where the address is aligned as the memory is.
            reservation = self._host.reserve(
                size + GUARD_BYTES, HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else PAGE_BYTES
            )
            undo.callback(reservation.unmap)
            request = kfd.kfd_ioctl_alloc_memory_of_gpu_args(
                va_addr=reservation.address, size=size, gpu_id=self._gpu_id, flags=HOST_MEMORY if host else VRAM
            )
            self._process.call(kfd.AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, request)
            undo.callback(self._release, request.handle)
            cpu_address = self._render.map(request.mmap_offset, size, reservation.address).address if host else None
            self.map(request.handle)
            undo.pop_all()
        return KfdRegion(GpuAddress(reservation.address), size, cpu_address, request.handle, reservation)

    def map(self, handle: int) -> None:
        """Make an allocation, of any GPU of this process, reachable from this one."""
        request = kfd.kfd_ioctl_map_memory_to_gpu_args(
            handle=handle, device_ids_array_ptr=ctypes.addressof(self._gpu_ids), n_devices=1
        )
        self._process.call(kfd.AMDKFD_IOC_MAP_MEMORY_TO_GPU, request)

    def free(self, region: KfdRegion) -> None:
        request = kfd.kfd_ioctl_unmap_memory_from_gpu_args(
            handle=region.handle, device_ids_array_ptr=ctypes.addressof(self._gpu_ids), n_devices=1
        )
        self._process.call(kfd.AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, request)
        self._release(region.handle)
        region.reservation.unmap()

    def free_vram(self) -> int:
        request = kfd.kfd_ioctl_get_available_memory_args(gpu_id=self._gpu_id)
        self._process.call(kfd.AMDKFD_IOC_AVAILABLE_MEMORY, request)
        return request.available

    def _release(self, handle: int) -> None:
        self._process.call(kfd.AMDKFD_IOC_FREE_MEMORY_OF_GPU, kfd.kfd_ioctl_free_memory_of_gpu_args(handle=handle))
