"""Memory and queues of the cpu device."""

import mmap
import os
from dataclasses import dataclass

from baregpu.core.chips import CPU
from baregpu.core.errors import OutOfMemory
from baregpu.core.units import MIB, GpuAddress
from baregpu.drivers.cpu.kernel import load_kernel
from baregpu.drivers.cpu.queue import CpuQueue
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory, memory_groups
from baregpu.host.linux import LinuxHost
from baregpu.host.memory import PAGE_BYTES, Mapping

HUGE_PAGE_BYTES = 2 * MIB


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES


@dataclass(eq=False, slots=True)
class CpuRegion(Region):
    mapping: Mapping


class CpuDevice(Device):
    ticks_per_second = 1e9

    def __init__(self, host: Host) -> None:
        super().__init__(host, "cpu", CPU)
        self.host_memory = self.device_memory
        self._machine = LinuxHost()  # its memory is the real machine's, whichever GPUs `host` has
        self._groups = memory_groups(self._machine)
        self._limit = min([memory_bytes(), *(group.limit for group in self._groups)])

    def allocate_region(self, size: int, host: bool) -> Region:
        # Linux would promise the memory, and kill us when we touch it.
        if size > self.free_bytes(host):
            raise OutOfMemory("the machine has no more memory")
        huge = size > HUGE_PAGE_BYTES
        try:
            mapping = self.host.allocate(size, HUGE_PAGE_BYTES if huge else PAGE_BYTES)
        except OSError as error:
            raise OutOfMemory(f"mmap failed: {error.strerror}") from None
        if huge:
            mapping.advise(mmap.MADV_HUGEPAGE)
        return CpuRegion(GpuAddress(mapping.address), size, mapping.address, mapping)

    def free_region(self, region: Region) -> None:
        assert isinstance(region, CpuRegion)
        region.mapping.unmap()

    def open_window(self, owner: Device, region: Region) -> Window:
        assert region.cpu_address is not None
        return Window(GpuAddress(region.cpu_address), close=lambda: None)

    def free_bytes(self, host: bool) -> int:
        # Linux counts only the pages that were touched, so all that we hold is set against the limit as well.
        unclaimed = self._limit - self.device_memory.held_bytes()
        available = available_memory(self._machine, self._groups)
        return max(unclaimed if available is None else min(unclaimed, available), 0)

    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        return CpuQueue(self, kind, ring_bytes)

    def load_kernel(self, image: bytes, name: str) -> Kernel:
        return load_kernel(self, image, name)

    def poll_fault(self) -> None:
        """Kernels run in our own address space, where nothing catches a stray access."""
