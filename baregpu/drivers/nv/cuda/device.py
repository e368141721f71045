"""A GPU behind libcuda as an HCQ device."""

import atexit
import functools

from baregpu.core.chips import Chip
from baregpu.core.errors import DeviceFault, DeviceUnavailable, OutOfMemory
from baregpu.core.units import CpuAddress, GpuAddress
from baregpu.drivers.nv.cuda import peers
from baregpu.drivers.nv.cuda.api import CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, Api, Attribute
from baregpu.drivers.nv.cuda.context import Context
from baregpu.drivers.nv.cuda.kernel import CudaKernel, Loader, clock_image
from baregpu.drivers.nv.cuda.queue import CudaQueue
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.device import MAX_ALLOCATION_BYTES, Device
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory, memory_groups


class CudaDevice(Device):
    ticks_per_second = 1e9

    def __init__(self, host: Host, name: str, chip: Chip, api: Api, handle: int) -> None:
        super().__init__(host, name, chip)
        self.context = Context(api, handle)
        self._loader = Loader(self, self.context, api.attribute(handle, Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))
        self._groups = memory_groups(host)
        self._peers: dict[Device, bool] = {}
        atexit.register(self._leave)

    def allocate_region(self, size: int, host: bool) -> Region:
        if not host:
            return Region(GpuAddress(self.context.get("cuMemAlloc_v2", size)), size, None)
        # Pinning more than there is would have Linux kill us.
        if size > self.free_bytes(host):
            raise OutOfMemory("the machine has no more memory")
        # With unified addressing, the GPU sees it at the same address.
        address = self.context.get("cuMemHostAlloc", size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
        return Region(GpuAddress(address), size, CpuAddress(address))

    def free_region(self, region: Region) -> None:
        self.context.call("cuMemFree_v2" if region.cpu_address is None else "cuMemFreeHost", region.address)

    def reaches_peer(self, other: Device) -> bool:
        if other not in self._peers:
            self._peers[other] = isinstance(other, CudaDevice) and peers.enable_access(self.context, other.context)
        return self._peers[other]

    def open_window(self, owner: Device, region: Region) -> Window:
        if region.cpu_address is None or (isinstance(owner, CudaDevice) and owner.host is self.host):
            return Window(region.address, close=lambda: None)
        return peers.register(self.host, self.context, region.cpu_address, region.size)

    def free_bytes(self, host: bool) -> int:
        if not host:
            return self.context.free_bytes()
        available = available_memory(self.host, self._groups)
        return MAX_ALLOCATION_BYTES if available is None else available

    def drop_caches(self) -> None:
        super().drop_caches()
        self._loader.trim()

    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        return CudaQueue(self, kind, ring_bytes, self.context, lambda: self.clock_kernel)

    def load_kernel(self, image: bytes, name: str) -> CudaKernel:
        return self._loader.load(image, name)

    @functools.cached_property
    def clock_kernel(self) -> CudaKernel:
        """Stores the GPU's nanoseconds at its one argument."""
        return self.load_kernel(clock_image(self.chip.name), "timestamp")

    def poll_fault(self) -> DeviceFault | None:
        """libcuda tells nobody the address."""
        failures = (queue.feeder.failure() for queue in self._cuda_queues())
        return next((DeviceFault(failure) for failure in failures if failure), None)

    def report(self) -> list[str]:
        return [
            f"{queue.kind} stream: {queue.submitted} submitted, {queue.timeline.value} finished; "
            f"{queue.feeder.failure() or 'no call has failed'}"
            for queue in self._cuda_queues()
        ]

    def _cuda_queues(self) -> list[CudaQueue]:
        return [queue for queue in self.queues if isinstance(queue, CudaQueue)]

    def _leave(self) -> None:
        """No thread of ours may be inside libcuda while it shuts down."""
        if not self._forked:
            self.failure = self.failure or DeviceUnavailable(f"{self.name} is closed, since the process is ending")
            for queue in self._cuda_queues():
                queue.abandon()
