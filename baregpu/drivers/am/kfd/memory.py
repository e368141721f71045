"""VRAM and pinned host memory from KFD (amdgpu_amdkfd_gpuvm.c)."""

import contextlib
import ctypes
import errno
from collections.abc import Iterator
from dataclasses import dataclass

from baregpu.autogen import kfd
from baregpu.core.errors import OutOfMemory
from baregpu.core.units import KIB, MIB, CpuAddress, GpuAddress, align_up, format_bytes
from baregpu.drivers.am.kfd.process import KfdError, Process
from baregpu.hcq.allocator import Region, Window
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
COHERENT = kfd.KFD_IOC_ALLOC_MEM_FLAGS_COHERENT | kfd.KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED
HOST_MEMORY = ANY_MEMORY | COHERENT | kfd.KFD_IOC_ALLOC_MEM_FLAGS_GTT
# These stop every queue whenever Linux moves a page. But unlike GTT, which is VM_PFNMAP, other drivers can pin them.
USER_PAGES = ANY_MEMORY | COHERENT | kfd.KFD_IOC_ALLOC_MEM_FLAGS_USERPTR
REGISTERS = kfd.KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE | COHERENT | kfd.KFD_IOC_ALLOC_MEM_FLAGS_MMIO_REMAP


@dataclass(eq=False, slots=True)
class KfdRegion(Region):
    handle: int
    process: Process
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

    def allocate(self, size: int, host: bool, *, user_pages: bool = False) -> KfdRegion:
        with _explained(f"no {format_bytes(size)} of {'host memory' if host else 'VRAM'} left"):
            flags = VRAM if not host else USER_PAGES if user_pages else HOST_MEMORY
            return self._allocate(align_up(size, PAGE_BYTES), flags)

    def allocate_registers(self) -> KfdRegion:
        """The page in which amdgpu shows this GPU's HDP flush registers."""
        with _explained("no memory left for a page table"):
            return self._allocate(PAGE_BYTES, REGISTERS)

    def share(self, region: KfdRegion) -> Window:
        """Memory of another GPU of this process. It has the same address on all."""
        with _explained("no memory left for a page table"):
            self.map(region.handle)
        return Window(region.address, lambda: self._unmap(region.handle))

    def pin(self, address: CpuAddress, size: int) -> Window:
        """Ordinary pages of this process, at the address that the CPU has for them."""
        with _explained(f"cannot pin {format_bytes(size)} more of host memory"), contextlib.ExitStack() as undo:
            handle = self._create(address, align_up(size, PAGE_BYTES), USER_PAGES, undo).handle
            self.map(handle)
            undo.callback(self._unmap, handle)
            return Window(GpuAddress(address), undo.pop_all().close)

    def _allocate(self, size: int, flags: int) -> KfdRegion:
        with contextlib.ExitStack() as undo:
            # The page tables can use huge entries only where the address is aligned as the memory is.
            reservation = self._host.reserve(
                size + GUARD_BYTES, HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else PAGE_BYTES
            )
            undo.callback(reservation.unmap)
            cpu_address = None
            if flags == USER_PAGES:
                cpu_address = self._host.allocate_pinnable(reservation.address, size).address
            request = self._create(reservation.address, size, flags, undo)
            if flags == HOST_MEMORY:
                cpu_address = self._render.map(request.mmap_offset, size, reservation.address).address
            self.map(request.handle)
            undo.pop_all()
        return KfdRegion(GpuAddress(reservation.address), size, cpu_address, request.handle, self._process, reservation)

    def _create(
        self, address: CpuAddress, size: int, flags: int, undo: contextlib.ExitStack
    ) -> kfd.kfd_ioctl_alloc_memory_of_gpu_args:
        request = kfd.kfd_ioctl_alloc_memory_of_gpu_args(
            va_addr=address,
            size=size,
            gpu_id=self._gpu_id,
            flags=flags,
            mmap_offset=address if flags == USER_PAGES else 0,
        )
        self._process.call(kfd.AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, request)
        undo.callback(self._release, request.handle)
        return request

    def map(self, handle: int) -> None:
        """Make an allocation, of any GPU of this process, reachable from this one."""
        request = kfd.kfd_ioctl_map_memory_to_gpu_args(
            handle=handle, device_ids_array_ptr=ctypes.addressof(self._gpu_ids), n_devices=1
        )
        self._process.call(kfd.AMDKFD_IOC_MAP_MEMORY_TO_GPU, request)

    def free(self, region: KfdRegion) -> None:
        self._unmap(region.handle)
        self._release(region.handle)
        region.reservation.unmap()

    def free_vram(self) -> int:
        request = kfd.kfd_ioctl_get_available_memory_args(gpu_id=self._gpu_id)
        self._process.call(kfd.AMDKFD_IOC_AVAILABLE_MEMORY, request)
        return request.available

    def _unmap(self, handle: int) -> None:
        request = kfd.kfd_ioctl_unmap_memory_from_gpu_args(
            handle=handle, device_ids_array_ptr=ctypes.addressof(self._gpu_ids), n_devices=1
        )
        self._process.call(kfd.AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, request)

    def _release(self, handle: int) -> None:
        self._process.call(kfd.AMDKFD_IOC_FREE_MEMORY_OF_GPU, kfd.kfd_ioctl_free_memory_of_gpu_args(handle=handle))


@contextlib.contextmanager
def _explained(shortage: str) -> Iterator[None]:
    try:
        yield
    except (KfdError, OSError) as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemory(shortage) from None
        if isinstance(error, OSError):
            raise KfdError(f"cannot map GPU memory: {error.strerror}; `sudo dmesg` may say why") from None
        raise
