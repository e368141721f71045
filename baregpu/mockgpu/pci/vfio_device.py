"""A device file of vfio-pci (drivers/vfio/pci: vfio_pci_core.c, vfio_pci_config.c, vfio_pci_intrs.c)."""

import ctypes
import errno
import os
from collections.abc import Callable
from typing import TypeVar

from baregpu.autogen import pci_regs as pci
from baregpu.autogen import vfio
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.ioctl import Argument
from baregpu.mockgpu.pci.config import EXPRESS, MSI, POWER
from baregpu.mockgpu.pci.function import CardFunction
from baregpu.mockgpu.pci.sysfs import BarFile, cycles

Layout = TypeVar("Layout", bound=ctypes.Structure)

REGION_SHIFT = 40
MSI_ADDRESS = 0xFEE00000
BARS = range(pci.PCI_BASE_ADDRESS_0, pci.PCI_BASE_ADDRESS_5 + 4)
IDS = range(pci.PCI_COMMAND)
VIRTUAL = frozenset((*IDS, *BARS, pci.PCI_INTERRUPT_LINE, *range(MSI + pci.PCI_MSI_FLAGS, MSI + 14)))
"""Bytes of config space that VFIO keeps a copy of."""
PASSED_ON = frozenset(
    (
        pci.PCI_COMMAND,
        pci.PCI_CACHE_LINE_SIZE,
        pci.PCI_LATENCY_TIMER,
        POWER + pci.PCI_PM_CTRL,
        EXPRESS + pci.PCI_EXP_DEVCTL,
        EXPRESS + pci.PCI_EXP_DEVCTL2,
    )
)
"""Registers that take a write. All others drop it: Link Control and the sizes of BARs among them."""


def sized(argument: Argument, layout: type[Layout]) -> Layout:
    """The caller's argument, which begins with its own size."""
    if ctypes.sizeof(argument) < ctypes.sizeof(layout):
        raise Refusal(errno.EFAULT, f"the argument is smaller than a {layout.__name__}")
    view = layout.from_address(ctypes.addressof(argument))
    if view.argsz < ctypes.sizeof(layout):
        raise Refusal(errno.EINVAL, f"argsz is less than the size of a {layout.__name__}")
    return view


class VfioDeviceFile(BarFile):
    def __init__(self, host: MockHost, card: CardFunction, on_close: Callable[[], None]) -> None:
        super().__init__(host, f"vfio-pci {card.address}")
        self.card = card
        self._on_close = on_close
        card.touch()
        if card.kept.needs_reset:  # Its last user was killed, and Linux would have done this then.
            self._disable()
        card.kept.needs_reset = True
        card.config.update(pci.PCI_COMMAND, clear=pci.PCI_COMMAND_MASTER)
        card.enable()
        self._copy = bytearray(card.config.stored(offset, 1) for offset in range(pci.PCI_CFG_SPACE_SIZE))
        self._real_bars = [card.config.stored(offset, 4) for offset in BARS[::4]]

    def ioctl(self, request: int, argument: Argument) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            if request == vfio.VFIO_DEVICE_GET_REGION_INFO:
                self._describe_region(sized(argument, vfio.vfio_region_info))
            elif request == vfio.VFIO_DEVICE_GET_IRQ_INFO:
                info = sized(argument, vfio.vfio_irq_info)
                if info.index >= vfio.VFIO_PCI_NUM_IRQS:
                    raise Refusal(errno.EINVAL, "no such kind of interrupt (vfio_pci_ioctl_get_irq_info)")
                info.flags, info.count = vfio.VFIO_IRQ_INFO_EVENTFD, int(info.index == vfio.VFIO_PCI_MSI_IRQ_INDEX)
            elif request == vfio.VFIO_DEVICE_SET_IRQS:
                self._set_interrupts(sized(argument, vfio.vfio_irq_set), bytes(argument))
            else:
                raise Refusal(errno.ENOTTY, "the mock has no such ioctl (vfio_pci_core_ioctl)")
        return 0

    def ioctl_value(self, request: int, value: int = 0) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            if request != vfio.VFIO_DEVICE_RESET:
                raise Refusal(errno.ENOTTY, "the mock has no such ioctl (vfio_pci_core_ioctl)")
            if not self.card.device.resets_alone():
                raise Refusal(errno.EINVAL, "the card has no reset of its own (vfio_pci_ioctl_reset)")
            self.card.reset_alone()
        return 0

    def locate(self, offset: int) -> tuple[int, int]:
        return divmod(offset, 1 << REGION_SHIFT)

    def read(self, offset: int, size: int) -> bytes:
        with self.system_call("read"):
            start = self._config_offset(offset, size)
            places = range(start, start + size)
            return bytes(self._copy[at] if at in VIRTUAL else self.card.config.read(at, 1) for at in places)

    def write(self, offset: int, data: bytes) -> int:
        with self.system_call("write"):
            start, config = self._config_offset(offset, len(data)), self.card.config
            for place, width in cycles(start, len(data)):
                part = data[place - start :][:width]
                if place == pci.PCI_COMMAND:
                    self._restore_bars()
                if place in PASSED_ON:
                    config.write(place, width, int.from_bytes(part, "little"))
                elif place in VIRTUAL and place not in IDS:
                    self._copy[place : place + width] = part
            return len(data)

    def close(self) -> None:
        super().close()
        if self.opened_here:
            self._on_close()

    def release(self) -> None:
        self._disable()

    def _disable(self) -> None:
        """vfio_pci_core_disable. The card, or else its bus, is reset once nobody uses it."""
        card = self.card
        card.config.update(pci.PCI_COMMAND, clear=pci.PCI_COMMAND_MASTER)
        self._route(None)
        if not card.exited:
            card.device.reset()
            card.place_bars()
            card.kept.enable_count, card.kept.needs_reset = 0, False

    def _restore_bars(self) -> None:
        """vfio_bar_restore, after a reset that VFIO did not see."""
        for offset, value in zip(BARS[::4], self._real_bars, strict=True):
            if self.card.config.read(offset, 4) != value:
                self.card.config.write(offset, 4, value)

    def _config_offset(self, offset: int, size: int) -> int:
        region, start = self.locate(offset)
        if region != vfio.VFIO_PCI_CONFIG_REGION_INDEX:
            raise Refusal(errno.EINVAL, "the mock reads and writes only config space; map a BAR")
        if start + size > pci.PCI_CFG_SPACE_EXP_SIZE:
            raise Refusal(errno.EFAULT, "past the end of config space (vfio_config_do_rw)")
        return start

    def _describe_region(self, region: vfio.vfio_region_info) -> None:
        if region.index >= vfio.VFIO_PCI_NUM_REGIONS:
            raise Refusal(errno.EINVAL, "no such region (vfio_pci_ioctl_get_region_info)")
        access = vfio.VFIO_REGION_INFO_FLAG_READ | vfio.VFIO_REGION_INFO_FLAG_WRITE
        region.offset = region.index << REGION_SHIFT
        if region.index == vfio.VFIO_PCI_CONFIG_REGION_INDEX:
            region.size, region.flags = pci.PCI_CFG_SPACE_EXP_SIZE, access
        else:
            region.size = len(self.card.resources().get(region.index, ()))
            region.flags = access | vfio.VFIO_REGION_INFO_FLAG_MMAP if region.size else 0

    def _set_interrupts(self, request: vfio.vfio_irq_set, raw: bytes) -> None:
        if request.index != vfio.VFIO_PCI_MSI_IRQ_INDEX or request.start or request.count > 1:
            raise Refusal(errno.EINVAL, "the card has one MSI vector (vfio_set_irqs_validate_and_prepare)")
        data = raw[ctypes.sizeof(request) : request.argsz]
        trigger = vfio.VFIO_IRQ_SET_ACTION_TRIGGER
        if request.flags == trigger | vfio.VFIO_IRQ_SET_DATA_EVENTFD and request.count and len(data) >= 4:
            eventfd = int.from_bytes(data[:4], "little")
            if not _is_eventfd(eventfd):
                raise Refusal(errno.EINVAL, f"{eventfd} is not an eventfd (eventfd_ctx_fdget)")
            self._route(eventfd)
        elif request.flags == trigger | vfio.VFIO_IRQ_SET_DATA_NONE and not request.count and self._routed:
            self._route(None)
        else:
            raise Refusal(errno.EINVAL, "neither an eventfd nor the end of one (vfio_pci_set_msi_trigger)")

    @property
    def _routed(self) -> bool:
        return self.card.device.bus.eventfd is not None

    def _route(self, eventfd: int | None) -> None:
        config, on = self.card.config, eventfd is not None
        if not (on and self._routed):  # Linux programs MSI only when it turns it on.
            config.write(MSI + pci.PCI_MSI_ADDRESS_LO, 4, MSI_ADDRESS if on else 0)
            config.write(MSI + pci.PCI_MSI_FLAGS, 2, pci.PCI_MSI_FLAGS_ENABLE if on else 0)
        self.card.device.bus.route_interrupts(eventfd)


def _is_eventfd(fd: int) -> bool:
    try:
        return os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventfd]"
    except OSError:
        return False
