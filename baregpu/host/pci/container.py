"""A VFIO container with one IOMMU group in it, and so one space of DMA addresses (vfio_iommu_type1.c)."""

from __future__ import annotations

import bisect
import ctypes
import errno
import mmap
import struct
import threading
from collections.abc import Iterable
from contextlib import ExitStack

from baregpu.autogen import vfio
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import CpuAddress, DmaAddress
from baregpu.host.interface import DeviceFile, Host
from baregpu.host.memory import PAGE_BYTES, Mapping
from baregpu.host.pci import groups, lock
from baregpu.host.pci.dma import HUGE_PAGE_BYTES, DmaMemory, DmaRun, DmaSource, Grant

MSI_WINDOW = range(0xFEE00000, 0xFEF00000)
"""On x86, a write here is an interrupt. Linux before 5.4 does not list it."""
OLD_KERNEL_ADDRESS_BITS = 39
"""The least that an IOMMU has, for a kernel that does not say."""


class _Descriptor(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int32),)


class Container:
    """A group can be opened only once, so the cards that are in the same one share this."""

    _open: dict[tuple[Host, str], Container] = {}  # noqa: RUF012

    @classmethod
    def join(cls, host: Host, group: groups.Group) -> Container:
        container = cls._open.get((host, group.node)) or cls(host, group)
        cls._open[host, group.node] = container
        container._users += 1
        return container

    def __init__(self, host: Host, group: groups.Group) -> None:
        self._key = host, group.node
        self._users = 0
        self._taken: list[tuple[int, int]] = []
        self._returned: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        with ExitStack() as undo:
            self._file = host.open(groups.CONTAINER)
            undo.callback(self._file.close)
            self.group = _open_group(host, group.node)
            undo.callback(self.group.close)
            self._attach(group)
            self._valid = [] if group.fake else self._valid_ranges()
            self._files = undo.pop_all()

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            del self._open[self._key]
            self._files.close()

    def map(self, mapping: Mapping, limit: int, avoid: Iterable[range]) -> Grant:
        """Pin the pages, at the highest free addresses below `limit`, with an unmapped page after them."""
        with self._lock:
            while self._returned:
                self._taken.remove(self._returned.pop())
            address = self._find_room(mapping.size + PAGE_BYTES, limit, avoid)
            place = address, address + mapping.size + PAGE_BYTES
            request = vfio.vfio_iommu_type1_dma_map(vaddr=mapping.address, iova=address, size=mapping.size)
            request.flags = vfio.VFIO_DMA_MAP_FLAG_READ | vfio.VFIO_DMA_MAP_FLAG_WRITE
            call(self._file, vfio.VFIO_IOMMU_MAP_DMA, request)
            bisect.insort(self._taken, place)
        size = mapping.size

        def revoke() -> None:
            # No lock, for the garbage collector may call this in the middle of `map`.
            call(self._file, vfio.VFIO_IOMMU_UNMAP_DMA, vfio.vfio_iommu_type1_dma_unmap(iova=address, size=size))
            self._returned.append(place)

        return Grant([DmaRun(DmaAddress(address), size)], revoke)

    def _find_room(self, size: int, limit: int, avoid: Iterable[range]) -> int:
        alignment = HUGE_PAGE_BYTES if size > HUGE_PAGE_BYTES else PAGE_BYTES
        used = sorted([*self._taken, *((span.start, span.stop) for span in avoid)], key=lambda span: -span[1])
        for valid in reversed(self._valid):
            address = (min(valid.stop, limit) - size) // alignment * alignment
            for start, end in used:
                if end <= address:
                    break
                address = min(address, (start - size) // alignment * alignment)
            if address >= max(valid.start, PAGE_BYTES):  # Address 0 stays unmapped, to catch null pointers.
                return address
        raise OSError(errno.ENOSPC, "the IOMMU has no free addresses that the card can reach")

    def _attach(self, group: groups.Group) -> None:
        kind = vfio.VFIO_NOIOMMU_IOMMU if group.fake else vfio.VFIO_TYPE1v2_IOMMU
        if self._file.ioctl_value(vfio.VFIO_GET_API_VERSION) != vfio.VFIO_API_VERSION:
            raise DeviceUnavailable("this kernel's VFIO has an unknown version; update baregpu")
        if not self._file.ioctl_value(vfio.VFIO_CHECK_EXTENSION, kind):
            raise DeviceUnavailable("VFIO has no driver for this IOMMU; run `sudo modprobe vfio_iommu_type1`")
        status = vfio.vfio_group_status()
        call(self.group, vfio.VFIO_GROUP_GET_STATUS, status)
        if not status.flags & vfio.VFIO_GROUP_FLAGS_VIABLE:
            raise DeviceUnavailable(
                f"a kernel driver holds part of IOMMU group {group.number}; bind {', '.join(group.drivers)} to vfio-pci"
            )
        self.group.ioctl(vfio.VFIO_GROUP_SET_CONTAINER, _Descriptor(self._file.fd))
        try:
            self._file.ioctl_value(vfio.VFIO_SET_IOMMU, kind)
        except PermissionError:
            raise DeviceUnavailable(
                "VFIO refuses an IOMMU that does not remap interrupts; turn that on in the firmware, or run "
                "`echo 1 | sudo tee /sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts`"
            ) from None

    def _valid_ranges(self) -> list[range]:
        info = vfio.vfio_iommu_type1_info()
        call(self._file, vfio.VFIO_IOMMU_GET_INFO, info)
        # The first call tells how much room the chain of capabilities needs.
        data = bytearray(max(info.argsz, ctypes.sizeof(info)))
        info = vfio.vfio_iommu_type1_info.from_buffer(data)
        info.argsz = len(data)
        self._file.ioctl(vfio.VFIO_IOMMU_GET_INFO, info)
        offset = info.cap_offset if info.flags & vfio.VFIO_IOMMU_INFO_CAPS else 0
        while offset:
            header = vfio.vfio_info_cap_header.from_buffer(data, offset)
            if header.id == vfio.VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE:
                ranges = vfio.vfio_iommu_type1_info_cap_iova_range.from_buffer(data, offset)
                bounds = struct.unpack_from(f"={2 * ranges.nr_iovas}Q", data, offset + ctypes.sizeof(ranges))
                return [range(first, last + 1) for first, last in zip(bounds[::2], bounds[1::2], strict=True)]
            offset = header.next
        return [range(MSI_WINDOW.start), range(MSI_WINDOW.stop, 1 << OLD_KERNEL_ADDRESS_BITS)]


class IommuMemory(DmaSource):
    """DMA memory behind an IOMMU. When the process ends, Linux shuts the card out before it frees the pages."""

    def __init__(self, host: Host, container: Container, dma_bits: int, windows: list[range]) -> None:
        self._host = host
        self._container = container
        self._limit = 1 << dma_bits
        # A switch may route an address in its windows back down, and never show it to the IOMMU.
        self._windows = windows

    def allocate(self, size: int, at: CpuAddress) -> tuple[Mapping, Grant]:
        mapping = self._host.allocate_at(at, size)
        mapping.advise(mmap.MADV_DONTFORK)  # Or a write after a fork could move us to a copy of the page.
        mapping.advise(mmap.MADV_HUGEPAGE)
        return mapping, self._container.map(mapping, self._limit, self._windows)

    def share(self, memory: DmaMemory) -> Grant:
        return self.pin(memory.mapping)

    def pin(self, mapping: Mapping) -> Grant:
        return self._container.map(mapping, self._limit, self._windows)

    def reach_bar(self, mapping: Mapping, physical: int) -> Grant:
        """VFIO follows the CPU's page tables to a BAR too (vaddr_get_pfns)."""
        return self.pin(mapping)

    def reclaim_abandoned(self) -> None:
        """There is never any."""

    def close(self) -> None:
        """The container belongs to whoever joined it."""


def call(file: DeviceFile, request: int, argument: ctypes.Structure) -> None:
    """A VFIO ioctl, whose argument begins with its own size."""
    argument.argsz = ctypes.sizeof(argument)
    file.ioctl(request, argument)


def _open_group(host: Host, node: str) -> DeviceFile:
    deadline = host.clock.now() + lock.PATIENCE_SECONDS
    while True:
        try:
            return host.open(node)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            if host.clock.now() > deadline:
                raise DeviceUnavailable(f"the card's IOMMU group cannot be used: {lock.busy_message(node)}") from None
        host.clock.sleep(lock.RETRY_SECONDS)
