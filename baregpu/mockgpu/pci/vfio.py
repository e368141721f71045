"""VFIO's containers and groups, and the type-1 IOMMU (drivers/vfio: container.c, group.c, vfio_iommu_type1.c)."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Sequence
from contextlib import closing

from baregpu.autogen import vfio
from baregpu.host.interface import DeviceFile
from baregpu.host.memory import PAGE_BYTES
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.ioctl import Argument
from baregpu.mockgpu.pci.bus import ALL_ADDRESSES, DmaWindow, Domain
from baregpu.mockgpu.pci.files import FileLock, PlainFile
from baregpu.mockgpu.pci.function import CardFunction, Function
from baregpu.mockgpu.pci.process import CAP_SYS_RAWIO, Process
from baregpu.mockgpu.pci.vfio_device import VfioDeviceFile, sized
from baregpu.mockgpu.traffic import HOST
from baregpu.mockgpu.user_memory import UserMemory, check_pinnable

# A 48-bit IOMMU, less the windows for interrupts and for HyperTransport (amd_iommu_get_resv_regions).
VALID_RANGES = (range(0xFEE00000), range(0xFEF00000, 0xFD00000000), range(0x10000000000, 1 << 48))
PAGE_SIZES = 0x40201000
MAX_MAPPINGS = 65535
READ_WRITE = vfio.VFIO_DMA_MAP_FLAG_READ | vfio.VFIO_DMA_MAP_FLAG_WRITE
UNMAPPED = "IO_PAGE_FAULT: the IOMMU maps nothing there"


class Group:
    def __init__(self, number: int, card: CardFunction, members: Sequence[Function], *, fake: bool) -> None:
        self.number = number
        self.card = card
        self.members = members
        self.fake = fake
        self.open_mark = card.device.slot.storage.memory("vfio-group", 1)

    @property
    def viable(self) -> bool:
        return all(member.driver in (None, "vfio-pci", "pci-stub", "pcieport") for member in self.members)


class ContainerFile(PlainFile):
    def __init__(self, host: MockHost, process: Process, cards: Sequence[CardFunction]) -> None:
        super().__init__(host, "vfio")
        self._cards = cards
        self.groups: list[Group] = []
        self.kind: int | None = None
        self.domain = Domain(UNMAPPED)
        self._process = process
        self._count = 0

    def ioctl_value(self, request: int, value: int = 0) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            fake = any(group.fake for group in self.groups)
            kinds = (vfio.VFIO_NOIOMMU_IOMMU,) if fake else (vfio.VFIO_TYPE1_IOMMU, vfio.VFIO_TYPE1v2_IOMMU)
            if request == vfio.VFIO_GET_API_VERSION:
                return vfio.VFIO_API_VERSION
            if request == vfio.VFIO_CHECK_EXTENSION:
                return int(value in kinds or (value == vfio.VFIO_NOIOMMU_IOMMU and not self.groups))
            if request != vfio.VFIO_SET_IOMMU:
                raise Refusal(errno.EINVAL, "no such ioctl, or it takes a pointer (vfio_fops_unl_ioctl)")
            if not self.groups or self.kind:
                raise Refusal(errno.EINVAL, "it takes a group, and no IOMMU yet (vfio_ioctl_set_iommu)")
            if value not in kinds:
                raise Refusal(errno.ENODEV, f"no IOMMU driver of type {value} suits (vfio_ioctl_set_iommu)")
            self.kind = value
            if not fake:
                self.host.unmaps.listeners.append(self._before_unmap)
            for group in self.groups:
                self._attach(group)
            return 0

    def ioctl(self, request: int, argument: Argument) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            if self.kind in (None, vfio.VFIO_NOIOMMU_IOMMU):
                raise Refusal(errno.ENOTTY if self.kind else errno.EINVAL, "there is no IOMMU (vfio_fops_unl_ioctl)")
            if request == vfio.VFIO_IOMMU_GET_INFO:
                self._describe(argument)
            elif request == vfio.VFIO_IOMMU_MAP_DMA:
                self._map(sized(argument, vfio.vfio_iommu_type1_dma_map))
            elif request == vfio.VFIO_IOMMU_UNMAP_DMA:
                self._unmap(sized(argument, vfio.vfio_iommu_type1_dma_unmap))
            else:
                raise Refusal(errno.ENOTTY, "no such ioctl (vfio_iommu_type1_ioctl)")
        return 0

    def add(self, group: Group) -> None:
        if any(other.fake != group.fake for other in self.groups):
            raise Refusal(errno.EPERM, "real and made-up groups do not mix (vfio_container_attach_group)")
        self.groups.append(group)
        if self.kind:
            self._attach(group)

    def discard(self, group: Group) -> None:
        self.groups.remove(group)
        if not group.fake:
            group.card.device.bus.enter(Domain(UNMAPPED))
        if not self.groups:
            self._remove(0, ALL_ADDRESSES)
            self.kind = None
            if self._before_unmap in self.host.unmaps.listeners:
                self.host.unmaps.listeners.remove(self._before_unmap)

    def _attach(self, group: Group) -> None:
        if not group.fake:
            group.card.device.bus.enter(self.domain)

    def _describe(self, argument: Argument) -> None:
        info = sized(argument, vfio.vfio_iommu_type1_info)
        ranges = struct.pack("II", len(VALID_RANGES), 0)
        ranges += b"".join(struct.pack("QQ", valid.start, valid.stop - 1) for valid in VALID_RANGES)
        first = ctypes.sizeof(info)
        chain = struct.pack("HHIII", vfio.VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL, 1, first + 16, MAX_MAPPINGS - self._count, 0)
        chain += struct.pack("HHI", vfio.VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, 1, 0) + ranges
        info.flags, info.iova_pgsizes = vfio.VFIO_IOMMU_INFO_PGSIZES | vfio.VFIO_IOMMU_INFO_CAPS, PAGE_SIZES
        if info.argsz < first + len(chain):
            info.argsz, info.cap_offset = first + len(chain), 0
        else:
            info.cap_offset = first
            with closing(UserMemory()) as user:
                user.write(ctypes.addressof(info) + first, chain)

    def _map(self, request: vfio.vfio_iommu_type1_dma_map) -> None:
        start, end = request.iova, request.iova + request.size
        if request.flags != READ_WRITE:
            raise Refusal(errno.EINVAL, "the mock maps for reading and writing, and knows no other flag")
        if not request.size or (start | end | request.vaddr) % PAGE_BYTES:
            raise Refusal(errno.EINVAL, "the size is zero, or something is not page-aligned (vfio_dma_do_map)")
        if self.domain.overlapping(start, end):
            raise Refusal(errno.EEXIST, f"{start:#x} is mapped already (vfio_dma_do_map)")
        if self._count == MAX_MAPPINGS:
            raise Refusal(errno.ENOSPC, "dma_entry_limit is reached (vfio_dma_do_map)")
        if not any(start in valid and end - 1 in valid for valid in VALID_RANGES):
            raise Refusal(errno.EINVAL, f"{start:#x} is not in a valid range (vfio_iommu_iova_dma_valid)")
        window = self._in_a_bar(request.vaddr, start, end)
        if window is None:
            check_pinnable(request.vaddr, request.size)
            self._process.charge(request.size, "vfio_pin_pages_remote")
        self._count += 1
        self.domain.add([window or DmaWindow(start, end, request.vaddr)])

    def _in_a_bar(self, address: int, start: int, end: int) -> DmaWindow | None:
        """Such pages are neither pinned nor charged for (vaddr_get_pfns, is_invalid_reserved_pfn)."""
        for card in self._cards:
            if (physical := card.physical_address(address, end - start)) is not None:
                bar = card.window_at(physical)
                if bar is None or physical + end - start > bar.end:
                    raise Refusal(errno.EFAULT, "the mock lets other cards reach only VRAM and the HDP flush")
                return DmaWindow(start, end, bar.host_address + physical - bar.start, bar.place)
        return None

    def _unmap(self, request: vfio.vfio_iommu_type1_dma_unmap) -> None:
        start, end = request.iova, request.iova + request.size
        if request.flags or not request.size or (start | end) % PAGE_BYTES:
            raise Refusal(errno.EINVAL, "a flag, a size of zero, or something not page-aligned (vfio_dma_do_unmap)")
        if any(window.start < start or window.end > end for window in self.domain.overlapping(start, end)):
            raise Refusal(errno.EINVAL, "a mapping cannot be split (vfio_dma_do_unmap)")
        request.size = self._remove(start, end)

    def _remove(self, start: int, end: int) -> int:
        windows = self.domain.overlapping(start, end)
        self.domain.remove(start, end)
        size = sum(window.end - window.start for window in windows)
        self._count -= len(windows)
        self._process.pinned -= sum(window.end - window.start for window in windows if window.place == HOST)
        return size

    def _before_unmap(self, address: int, size: int) -> None:
        """Linux would keep the pages for the card alone. The mock cannot, so the card loses them."""
        if self.opened_here:
            for window in self.domain.overlapping(0, ALL_ADDRESSES):
                if address - (window.end - window.start) < window.host_address < address + size:
                    self.host.log.add(f"vfio: memory was unmapped while the card had it at {window.start:#x}")
                    self._remove(window.start, window.end)


class GroupFile(PlainFile):
    def __init__(self, host: MockHost, process: Process, group: Group) -> None:
        if group.fake and not process.can(CAP_SYS_RAWIO):
            raise Refusal(errno.EPERM, "no-IOMMU mode needs CAP_SYS_RAWIO (vfio_group_fops_open)")
        self._lock = FileLock(group.open_mark)
        if not self._lock.take():
            self._lock.close()
            raise Refusal(errno.EBUSY, "a group can be open only once (vfio_group_fops_open)")
        super().__init__(host, f"vfio/{group.number}")
        self._group = group
        self._container: ContainerFile | None = None
        self._device: VfioDeviceFile | None = None

    def ioctl(self, request: int, argument: Argument) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            if request == vfio.VFIO_GROUP_GET_STATUS:
                flags = vfio.VFIO_GROUP_FLAGS_CONTAINER_SET if self._container else 0
                flags |= vfio.VFIO_GROUP_FLAGS_VIABLE if self._group.viable else 0
                sized(argument, vfio.vfio_group_status).flags = flags
            elif request == vfio.VFIO_GROUP_SET_CONTAINER:
                self._join(self.host.open_files.get(int.from_bytes(bytes(argument)[:4], "little")))
            else:
                raise Refusal(errno.ENOTTY, "no such ioctl (vfio_group_fops_unl_ioctl)")
        return 0

    def ioctl_open(self, request: int, name: str) -> DeviceFile:
        with self.system_call(f"ioctl {request:#x}"):
            if request != vfio.VFIO_GROUP_GET_DEVICE_FD:
                raise Refusal(errno.ENOTTY, "no such ioctl (vfio_group_fops_unl_ioctl)")
            if name != self._group.card.address:
                raise Refusal(errno.ENODEV, f"the mock opens only {self._group.card.address} in this group")
            if not (self._container and self._container.kind):
                raise Refusal(errno.EINVAL, "the group has no container with an IOMMU (vfio_df_group_open)")
            if self._device and self._device.fd >= 0:
                raise Refusal(errno.EBUSY, "the mock opens a device once at a time")
            self._device = VfioDeviceFile(self.host, self._group.card, self._leave_if_unused)
            return self._device

    def close(self) -> None:
        super().close()
        if self.opened_here:
            self._leave_if_unused()
        else:
            self._lock.close()

    def _join(self, container: object) -> None:
        if self._container:
            raise Refusal(errno.EINVAL, "the group has a container (vfio_group_ioctl_set_container)")
        if not isinstance(container, ContainerFile):
            raise Refusal(errno.EBADF, "that is not a container (vfio_group_ioctl_set_container)")
        if not self._group.viable:
            raise Refusal(errno.EPERM, "a kernel driver holds a member (iommu_group_claim_dma_owner)")
        container.add(self._group)
        self._container = container

    def _leave_if_unused(self) -> None:
        """An open device keeps its group open."""
        if self.fd < 0 and not (self._device and self._device.fd >= 0):
            if self._container:
                self._container.discard(self._group)
                self._container = None
            self._lock.close()
