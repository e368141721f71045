"""A function as Linux knows it, and the CPU's way into a card's BARs."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterator

from baregpu.autogen import pci_regs as pci
from baregpu.core.units import GIB, MIB, CpuAddress, align_up
from baregpu.host.memory import Mapping, Registers
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.pci.bus import DmaWindow
from baregpu.mockgpu.pci.config import EXPRESS, LINK_CONTROL, POWER, ConfigSpace
from baregpu.mockgpu.pci.device import PciDevice
from baregpu.mockgpu.pci.storage import Storage

ALL_ONES = 0xFFFFFFFF
# Each card's share of the physical address space, above and below 4 GiB.
HIGH_WINDOW_BYTES = 2048 * GIB
LOW_WINDOWS, LOW_WINDOW_BYTES = 0xC0000000, 32 * MIB
WIDE_LOW_WINDOWS = 0x80000000
"""For cards that need twice as much below 4 GiB."""


class _Kept(ctypes.Structure):
    """The part of struct pci_dev that one process leaves to the next."""

    _fields_ = (
        ("enable_count", ctypes.c_uint32),
        ("may_suspend", ctypes.c_bool),
        ("needs_reset", ctypes.c_bool),
        ("bar_sizes", ctypes.c_uint64 * pci.PCI_STD_NUM_BARS),
    )


class Function:
    def __init__(self, address: str, config: ConfigSpace, storage: Storage, parent: Function | None) -> None:
        if config.stored(pci.PCI_VENDOR_ID, 4) != config.identity.device << 16 | config.identity.vendor:
            raise storage.unfit("config")
        self.address = address
        self.config = config
        self.parent = parent
        self.driver: str | None = None
        self.memory = storage.memory("linux", ctypes.sizeof(_Kept))
        if not self.memory.fresh:
            storage.check_none_lost()
        self.kept = _Kept.from_address(self.memory.address)
        self.folder: str = f"{parent.folder if parent else '/sys/devices/pci0000:00'}/{address}"

    def resources(self) -> dict[int, range]:
        """Where Linux has put each BAR."""
        return {}

    def upwards(self) -> Iterator[Function]:
        yield self
        if self.parent:
            yield from self.parent.upwards()

    @property
    def link(self) -> tuple[Function, Function] | None:
        """Both ends of the link above this function, if it is at the lower end of one."""
        ports = (pci.PCI_EXP_TYPE_ROOT_PORT, pci.PCI_EXP_TYPE_DOWNSTREAM)
        if self.parent and self.parent.config.identity.port_type in ports and self.address.endswith(".0"):
            return self, self.parent
        return None

    def link_enters(self, state: int) -> bool:
        return self.link is not None and all(end.config.stored(LINK_CONTROL, 2) & state for end in self.link)

    def touch(self) -> None:
        """The process is about to reach the hardware."""

    def enable(self) -> None:
        """pci_enable_device: only the first call does anything."""
        self.kept.enable_count += 1
        if self.kept.enable_count == 1:
            self.config.update(POWER + pci.PCI_PM_CTRL, clear=pci.PCI_PM_CTRL_STATE_MASK)
            self.config.update(pci.PCI_COMMAND, set=pci.PCI_COMMAND_MEMORY)

    def disable(self) -> None:
        self.kept.enable_count -= 1
        if not self.kept.enable_count:
            self.config.update(pci.PCI_COMMAND, clear=pci.PCI_COMMAND_MASTER)


class CardFunction(Function):
    def __init__(self, device: PciDevice, number: int, parent: Function) -> None:
        slot = device.slot
        super().__init__(slot.address, device.config, slot.storage, parent)
        self.device = device
        self.silence: str | None = None
        """Why the card does not answer in its BARs."""
        self.sleeps = False
        self.exited = False
        self._host = slot.host
        self._number = number
        self._attached_in: int | None = None
        self._resources: dict[int, range] = {}
        self._views: list[tuple[Mapping, int, int]] = []
        self._complaint: str | None = None
        if self.memory.fresh:
            for index, bar in self.config.bars.items():
                shrunk = bar.sizes and slot.options.bar == "resizable"
                self.kept.bar_sizes[index] = min(bar.sizes) if shrunk else bar.size
            self.place_bars()
        for index, bar in self.config.bars.items():
            possible = bar.sizes if bar.sizes and slot.options.bar != "small" else [bar.size]
            if self.kept.bar_sizes[index] not in possible:
                raise slot.storage.unfit("linux")
        self._assign()
        device.bus.connect(self.config)
        device.bus.number, device.bus.routes_to_peers = number, slot.options.p2p != "off"
        device.bus.own_windows = lambda: self._resources.values()
        for function in self.upwards():
            function.config.change_listeners.append(self.refresh)
        parent.config.on_trigger(pci.PCI_BRIDGE_CONTROL, pci.PCI_BRIDGE_CTL_BUS_RESET, self._reset_unsaved)
        if device.resets_alone():
            self.config.on_trigger(EXPRESS + pci.PCI_EXP_DEVCTL, pci.PCI_EXP_DEVCTL_BCR_FLR, self._reset_unsaved)

    def resources(self) -> dict[int, range]:
        self._assign()  # Another process may have resized a BAR.
        return self._resources

    def place_bars(self) -> None:
        for index, window in self.resources().items():
            self.config.place_bar(index, window.start, len(window))

    def touch(self) -> None:
        if self._attached_in is None:
            self._attached_in = os.getpid()
            self.device.attach()
        self.refresh()

    def reset_alone(self) -> None:
        """pci_reset_function, which puts config space back as it was."""
        if not self.config.on_bus:
            raise Refusal(errno.ENOTTY, "the card does not return from the reset (pci_dev_wait)")
        with self.config.preserved():
            self.device.reset()

    def exit_process(self) -> None:
        if self._attached_in == os.getpid() and not self.exited:
            self.device.detach()
        self.exited = True

    def refresh(self) -> None:
        config = self.config
        if config.stored(POWER + pci.PCI_PM_CTRL, 2) & pci.PCI_PM_CTRL_STATE_MASK:
            self.silence = "it is not in power state D0 (PCI Power Management Specification, 5.4.1)"
        elif self.kept.may_suspend and not self.driver:
            self.silence = "runtime power management has suspended the bridge above it (pci_pm_runtime_suspend)"
        elif not config.stored(pci.PCI_COMMAND, 2) & pci.PCI_COMMAND_MEMORY:
            self.silence = "memory decoding is off in its command register"
        elif any(
            (config.bar_address(index), config.bar_size(index)) != (window.start, len(window))
            for index, window in self.resources().items()
        ):
            self.silence = "its BARs are not where Linux put them; a reset wipes config space (pci_restore_state)"
        else:
            self.silence = None
        self.sleeps = any(function.link_enters(pci.PCI_EXP_LNKCTL_ASPM_L1) for function in self.upwards())

    def complain(self, reason: str) -> None:
        if reason != self._complaint:
            self._complaint = reason
            self._host.log.add(f"pci {self.address}: the card does not answer: {reason}")

    def map_bar(self, index: int, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        self.check_window(index, offset, size)
        memory = self.config.bars[index].memory
        if memory is None:
            raise Refusal(errno.EOPNOTSUPP, f"BAR {index} holds registers, which the mock serves through map_registers")
        if offset >= memory.size:
            raise Refusal(errno.EOPNOTSUPP, f"the card has no memory at {offset:#x} in BAR {index}")
        # A BAR is a power of two, and may be larger than the memory. A touch beyond that gets SIGBUS.
        return memory.map_for_cpu(offset, size, at)

    def window_at(self, physical: int) -> DmaWindow | None:
        """What another card finds there, if it lies in one of these BARs."""
        for index, bar in self._resources.items():
            if physical in bar and not self.silence and self.config.on_bus:
                memory = self.config.bars[index].memory
                part = self.device.peer_registers(index)
                if memory and not self.config.bars[index].doorbells:
                    part = DmaWindow(0, min(len(bar), memory.size), memory.address, self._number)
                if part and part.start <= physical - bar.start < part.end:
                    return part._replace(start=bar.start + part.start, end=bar.start + part.end)
        return None

    def note_view(self, mapping: Mapping, index: int, offset: int) -> None:
        self._views = [*(view for view in self._views if view[0].size), (mapping, index, offset)]

    def physical_address(self, address: int, size: int) -> int | None:
        """If the CPU sees a BAR in this range."""
        for mapping, index, offset in self._views:
            if mapping.address <= address and address + size <= mapping.address + mapping.size:
                return self._resources[index].start + offset + address - mapping.address
        return None

    def check_window(self, index: int, offset: int, size: int) -> None:
        if offset + size > len(self.resources().get(index, ())):
            raise Refusal(errno.EINVAL, f"{size:#x} bytes at {offset:#x} do not fit BAR {index} (pci_mmap_fits)")
        self.touch()

    def _reset_unsaved(self) -> None:
        """By a write to config space, and so behind Linux's back."""
        self.touch()
        self.device.reset()
        self.config.reset()

    def _assign(self) -> None:
        free = {True: (self._number + 1) * HIGH_WINDOW_BYTES, False: LOW_WINDOWS + self._number * LOW_WINDOW_BYTES}
        if any(bar.size > LOW_WINDOW_BYTES and not bar.prefetchable for bar in self.config.bars.values()):
            free[False] = WIDE_LOW_WINDOWS + self._number * 2 * LOW_WINDOW_BYTES
        resources = {}
        for index, bar in self.config.bars.items():
            size = self.kept.bar_sizes[index]
            start = align_up(free[bar.prefetchable], size)
            resources[index], free[bar.prefetchable] = range(start, start + size), start + size
        self._resources = resources


class CardRegisters(Registers):
    """Each access is a call to the card. The mapping behind it only keeps the addresses."""

    def __init__(self, mapping: Mapping, card: CardFunction, bar: int, offset: int) -> None:
        super().__init__(mapping)
        self._card = card
        self._bar = bar
        self._offset = offset

    def read32(self, offset: int) -> int:
        self._index(offset, 4)
        card = self._card
        if card.silence or card.sleeps:
            card.complain(card.silence or "a link above it sleeps in ASPM L1, and does not wake in time for a read")
        elif card.config.on_bus:
            return card.device.read_register(self._bar, self._offset + offset)
        return ALL_ONES

    def write32(self, offset: int, value: int) -> None:
        self._write(offset, value, 4)

    def write64(self, offset: int, value: int) -> None:
        self._write(offset, value, 8)

    def _write(self, offset: int, value: int, width: int) -> None:
        self._index(offset, width)
        if value >> 8 * width:
            raise OverflowError(f"{value:#x} does not fit a register of {width} bytes")
        card = self._card
        if card.silence:
            card.complain(card.silence)
        elif card.config.on_bus:
            card.device.write_register(self._bar, self._offset + offset, int(value), width)
