"""Memory through KGSL. All of it is the machine's RAM; the kinds differ in who keeps the CPU's caches right."""

import contextlib
import errno
import functools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass

from baregpu.autogen import kgsl
from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import GIB, MIB, GpuAddress
from baregpu.drivers.qcom.file import KgslError, KgslFile
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.buffer import Buffer
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.native.loader import view_of

ADDRESS_SPACE_BYTES = 4 * GIB
"""KGSL_IOMMU_VA_BASE64 to KGSL_IOMMU_VA_END64, for all that a process allocates or imports."""
MAX_BUFFER_BYTES = 4 * GIB - 128 * MIB
"""The largest of the allocator's sizes that KGSL can count in 32 bits."""
CACHE_LINE_BYTES = 64
MAP_OFFSET_SHIFT = 12
CACHED = kgsl.KGSL_CACHEMODE_WRITEBACK << kgsl.KGSL_CACHEMODE_SHIFT
WRITE_COMBINED = kgsl.KGSL_CACHEMODE_WRITECOMBINE << kgsl.KGSL_CACHEMODE_SHIFT
SNOOPED = kgsl.KGSL_MEMFLAGS_IOCOHERENT


@dataclass(eq=False, slots=True)
class KgslRegion(Region):
    id: int
    mapping: Mapping


class Memory:
    def __init__(self, host: Host, file: KgslFile) -> None:
        self._host, self._file = host, file
        self._mapped: dict[int, int] = {}
        """Sizes by GPU address."""
        # KGSL drops the flags that it cannot honour.
        trial = self._allocate(PAGE_BYTES, CACHED | SNOOPED)
        self._free(trial.id)
        self.snoops = bool(trial.flags & SNOOPED)

    def allocate(self, size: int, host: bool) -> Region:
        """The GPU snoops the CPU's caches for host memory only, since that slows it down."""
        # KGSL takes the pages at once, and would have Linux kill a process for them.
        if size > self.free_bytes():
            raise OutOfMemory("the machine has no more memory")
        host_flags = CACHED | SNOOPED if self.snoops else WRITE_COMBINED
        made = self._allocate(size, host_flags if host else CACHED)
        try:
            mapping = self._file.map(made.id << MAP_OFFSET_SHIFT, made.mmapsize)
        except OSError as error:
            self._free(made.id)
            raise OutOfMemory(f"mmap failed: {error.strerror}") from None
        self._mapped[made.gpuaddr] = size
        return KgslRegion(GpuAddress(made.gpuaddr), size, mapping.address if host else None, made.id, mapping)

    def free(self, region: Region) -> None:
        assert isinstance(region, KgslRegion)
        del self._mapped[region.address]
        region.mapping.unmap()
        self._free(region.id)

    def free_bytes(self) -> int:
        addresses = ADDRESS_SPACE_BYTES - sum(self._mapped.copy().values())
        available = available_memory(self._host)
        return addresses if available is None else min(addresses, available)

    def import_pages(self, pages: Mapping) -> Window:
        """KGSL cannot maintain the caches for these, so the GPU has to snoop."""
        if not self.snoops:
            raise DeviceUnavailable(
                "this KGSL has no I/O coherence, so the GPU cannot share another device's memory or signals; "
                "take them from qcom:0, or move data with read and write"
            )
        # After a fork, Linux 4.9 gives us a copy of any page that we write, and leaves the GPU with the child's.
        pages.advise(mmap.MADV_DONTFORK)
        request = kgsl.kgsl_map_user_mem(
            hostptr=pages.address, len=pages.size, memtype=kgsl.KGSL_USER_MEM_TYPE_ADDR, flags=SNOOPED
        )
        with _out_of_memory():
            self._file.call(kgsl.IOCTL_KGSL_MAP_USER_MEM, request)
        self._mapped[request.gpuaddr] = pages.size
        return Window(GpuAddress(request.gpuaddr), functools.partial(self._drop_pages, request.gpuaddr))

    @contextlib.contextmanager
    def cpu_access(self, buffer: Buffer, write: bool) -> Iterator[memoryview]:
        """Device memory, which the GPU is done with. Outside this, the CPU's caches hold no dirty line of it."""
        region = buffer.allocation.live_block().region
        assert isinstance(region, KgslRegion)
        start, size = buffer.address - region.address, buffer.nbytes
        # The CPU may have fetched any line before the GPU wrote it, and writes a line back whole.
        if not write:
            self._sync(region, kgsl.KGSL_GPUMEM_CACHE_FLUSH, start, size)
        else:
            ragged = {edge - edge % CACHE_LINE_BYTES for edge in (start, start + size) if edge % CACHE_LINE_BYTES}
            for line in ragged:
                self._sync(region, kgsl.KGSL_GPUMEM_CACHE_FLUSH, line, CACHE_LINE_BYTES)
        try:
            yield view_of(region.mapping.address + start, size)
        finally:
            if write:
                self._sync(region, kgsl.KGSL_GPUMEM_CACHE_CLEAN, start, size)

    def _sync(self, region: KgslRegion, operation: int, start: int, size: int) -> None:
        if size:
            operation |= kgsl.KGSL_GPUMEM_CACHE_RANGE
            request = kgsl.kgsl_gpumem_sync_cache(id=region.id, op=operation, offset=start, length=size)
            self._file.call(kgsl.IOCTL_KGSL_GPUMEM_SYNC_CACHE, request)

    def _allocate(self, size: int, flags: int) -> kgsl.kgsl_gpumem_alloc_id:
        request = kgsl.kgsl_gpumem_alloc_id(size=size, flags=flags)
        with _out_of_memory():
            self._file.call(kgsl.IOCTL_KGSL_GPUMEM_ALLOC_ID, request)
        return request

    def _free(self, number: int) -> None:
        self._file.call(kgsl.IOCTL_KGSL_GPUMEM_FREE_ID, kgsl.kgsl_gpumem_free_id(id=number))

    def _drop_pages(self, address: int) -> None:
        del self._mapped[address]
        self._file.call(kgsl.IOCTL_KGSL_SHAREDMEM_FREE, kgsl.kgsl_sharedmem_free(gpuaddr=address))


@contextlib.contextmanager
def _out_of_memory() -> Iterator[None]:
    try:
        yield
    except KgslError as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemory("KGSL has no more memory or GPU addresses for this process") from None
        raise
