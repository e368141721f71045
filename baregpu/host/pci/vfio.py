"""A function that is bound to vfio-pci (drivers/vfio/pci)."""

import ctypes
import errno
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

from baregpu.autogen import vfio
from baregpu.core.errors import DeviceUnavailable
from baregpu.host.interface import DeviceFile
from baregpu.host.pci import groups, link, sysfs
from baregpu.host.pci.access import Access
from baregpu.host.pci.config import ConfigSpace, SavedConfig
from baregpu.host.pci.container import Container, IommuMemory, call
from baregpu.host.pci.pinned import PinnedMemory


class _InterruptRequest(ctypes.Structure):
    _fields_ = (("header", vfio.vfio_irq_set), ("eventfd", ctypes.c_int32))


class VfioAccess(Access):
    name = "VFIO"
    _route: tuple[int, int] | None = None
    """The kind of interrupt that is on, and its eventfd."""

    def open(self, dma_bits: int) -> None:
        host, address = self.host, self.info.address
        group = groups.group_of(host, address)
        if group is None:
            raise OSError(errno.ENODEV, "it has no IOMMU group")
        container = Container.join(host, group)
        self.files.callback(container.leave)
        if group.fake:
            self.name = "VFIO without an IOMMU"
            self.dma = self.files.enter_context(closing(PinnedMemory(host, address, dma_bits)))
        else:
            self.isolated = True
            chain = (address, *sysfs.bridges_above(host, address))
            windows = [window for member in chain for window in sysfs.windows(host, member)]
            self.dma = IommuMemory(host, container, dma_bits, windows)
        self._device = container.group.ioctl_open(vfio.VFIO_GROUP_GET_DEVICE_FD, address)
        self.files.callback(self._device.close)
        unfiltered = None
        if link.may_write_config(host, address):
            file = self.files.enter_context(closing(host.open(f"{self.info.folder}/config")))
            unfiltered = ConfigSpace(address, file)
        base = self._region(vfio.VFIO_PCI_CONFIG_REGION_INDEX).offset
        self.config = _FilteredConfig(address, self._device, base, unfiltered, self._route_again)

    def bar_file(self, bar: int) -> AbstractContextManager[tuple[DeviceFile, int]]:
        region = self._region(vfio.VFIO_PCI_BAR0_REGION_INDEX + bar)
        if not region.flags & vfio.VFIO_REGION_INFO_FLAG_MMAP:
            raise OSError(errno.EINVAL, "VFIO does not let it be mapped")
        return nullcontext((self._device, region.offset))

    def reset(self) -> None:
        self._device.ioctl_value(vfio.VFIO_DEVICE_RESET)

    def route_interrupts(self, eventfd: int) -> bool:
        # MSI first: it lives in config space, while the table of MSI-X lies in a BAR, which the driver may reset.
        for kind in (vfio.VFIO_PCI_MSI_IRQ_INDEX, vfio.VFIO_PCI_MSIX_IRQ_INDEX):
            info = vfio.vfio_irq_info(index=kind)
            call(self._device, vfio.VFIO_DEVICE_GET_IRQ_INFO, info)
            if info.count:
                try:
                    self._set_trigger(kind, eventfd)
                except OSError:
                    continue  # The machine has no vector to spare, or was booted with pci=nomsi.
                self._route = kind, eventfd
                return True
        return False

    def _route_again(self) -> None:
        if self._route:
            self._set_trigger(self._route[0], None)
            self._set_trigger(*self._route)

    def _set_trigger(self, kind: int, eventfd: int | None) -> None:
        data, count = (vfio.VFIO_IRQ_SET_DATA_NONE, 0) if eventfd is None else (vfio.VFIO_IRQ_SET_DATA_EVENTFD, 1)
        header = vfio.vfio_irq_set(flags=vfio.VFIO_IRQ_SET_ACTION_TRIGGER | data, index=kind, count=count)
        header.argsz = ctypes.sizeof(_InterruptRequest)
        self._device.ioctl(vfio.VFIO_DEVICE_SET_IRQS, _InterruptRequest(header, eventfd or 0))

    def _region(self, index: int) -> vfio.vfio_region_info:
        region = vfio.vfio_region_info(index=index)
        call(self._device, vfio.VFIO_DEVICE_GET_REGION_INFO, region)
        return region


class _FilteredConfig(ConfigSpace):
    """VFIO shows made-up BARs and MSI, and drops writes to Link Control and BAR sizes (vfio_pci_config.c).

    After a reset it puts back the BARs' addresses, but no more. So root saves and restores through sysfs.
    """

    def __init__(
        self, address: str, file: DeviceFile, base: int, unfiltered: ConfigSpace | None, restored: Callable[[], None]
    ) -> None:
        super().__init__(address, file, base)
        self._unfiltered = unfiltered
        self._restored = restored

    def save(self) -> SavedConfig:
        return self._unfiltered.save() if self._unfiltered else super().save()

    def restore(self, saved: SavedConfig) -> None:
        if self._unfiltered:
            self._unfiltered.restore(saved)
        else:
            super().restore(saved)
            sizes = self.bar_size_controls()
            if any(self.read(offset, 4) != value for offset, _, value in saved.registers if offset in sizes):
                raise DeviceUnavailable(
                    f"a reset shrank a BAR of PCI {self._address}, and VFIO does not let this process restore it; "
                    "run the program again, which VFIO starts afresh, or run it with `sudo -E`"
                )
        try:
            self._restored()
        except OSError as error:
            raise DeviceUnavailable(f"PCI {self._address} lost its interrupt in a reset: {error.strerror}") from None
