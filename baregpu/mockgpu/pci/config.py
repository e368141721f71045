"""A mock function's configuration space."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from baregpu.autogen import pci_regs as pci
from baregpu.core.units import MIB
from baregpu.mockgpu.pci.storage import Memory

# Where Navi's capabilities lie.
POWER, EXPRESS, MSI, RESIZABLE_BARS = 0x50, 0x64, 0xA0, 0x200
VENDOR_SPECIFIC = pci.PCI_CFG_SPACE_SIZE
LINK_CONTROL = EXPRESS + pci.PCI_EXP_LNKCTL
BRIDGE_CLASS, AUDIO_CLASS = 0x060400, 0x040300
LINK_WIDTH, LINK_GENERATION = 16, 4
COMMAND_BITS = 0x0547


class Identity(NamedTuple):
    vendor: int
    device: int
    class_code: int = 0x030000
    revision: int = 0
    subsystem_vendor: int = 0
    subsystem_device: int = 0
    port_type: int = pci.PCI_EXP_TYPE_LEG_END
    function_reset: bool = False


class Bar(NamedTuple):
    index: int  # type: ignore[assignment]  # It hides tuple.index.
    size: int
    """A power of two: what the machine's firmware left it at."""
    prefetchable: bool = False
    """Such a BAR has 64 bits, and so takes the next index too."""
    memory: Memory | None = None
    """What the CPU sees through it, from offset 0. Without this, each access is a call to the device."""
    sizes: Sequence[int] = ()
    """What the Resizable BAR capability offers. Under `bar=small` the bridges have no room for more than `size`;
    under `bar=resizable` the machine starts such a BAR at the smallest of these."""
    doorbells: bool = False
    """Although it has `memory` for plain stores, an access through `Registers` is a call to the device."""


class ConfigSpace:
    """The header, and the capabilities for power management, PCI Express, MSI and resizable BARs."""

    STORED_BYTES = 8192

    def __init__(self, identity: Identity, bars: Sequence[Bar], memory: Memory) -> None:
        self.identity = identity
        self.bars = {bar.index: bar for bar in bars}
        self.on_bus = True
        """The card clears this to fall off the bus, or while it resets: everything then reads as all ones."""
        self.write_listeners: list[Callable[[int, int, int], None]] = []
        """Each is told the offset, width and value of a write, after it took effect."""
        self.change_listeners: list[Callable[[], None]] = []
        """The machine's own, called after a write or a reset."""
        self._bytes = memory.view()
        self._size_controls = {
            bar.index: RESIZABLE_BARS + pci.PCI_REBAR_CTRL + 8 * number
            for number, bar in enumerate(bar for bar in bars if bar.sizes)
        }
        if memory.fresh:
            self.reset()

    @property
    def bus_master(self) -> bool:
        return self.on_bus and bool(self._bytes[pci.PCI_COMMAND] & pci.PCI_COMMAND_MASTER)

    @property
    def msi_enabled(self) -> bool:
        enabled = self.stored(MSI + pci.PCI_MSI_FLAGS, 2) & pci.PCI_MSI_FLAGS_ENABLE
        return bool(enabled and self.stored(MSI + pci.PCI_MSI_ADDRESS_LO, 4))

    def bar_size(self, index: int) -> int:
        """As it is now."""
        if index not in self._size_controls:
            return self.bars[index].size
        control = self.stored(self._size_controls[index], 4)
        return MIB << ((control & pci.PCI_REBAR_CTRL_BAR_SIZE) >> pci.PCI_REBAR_CTRL_BAR_SHIFT)

    def bar_address(self, index: int) -> int:
        return self.stored(_bar_offset(index), 8 if self.bars[index].prefetchable else 4) & ~0xF

    def place_bar(self, index: int, address: int, size: int) -> None:
        """As the firmware or Linux does."""
        if index in self._size_controls:
            self.write(self._size_controls[index], 4, _size_order(size) << pci.PCI_REBAR_CTRL_BAR_SHIFT)
        self.write(_bar_offset(index), 4, address & 0xFFFFFFFF)
        if self.bars[index].prefetchable:
            self.write(_bar_offset(index + 1), 4, address >> 32)

    def stored(self, offset: int, width: int) -> int:
        """What the function holds, whether or not it is on the bus."""
        return int.from_bytes(self._bytes[offset : offset + width], "little")

    def read(self, offset: int, width: int) -> int:
        return self.stored(offset, width) if self.on_bus else (1 << 8 * width) - 1

    def write(self, offset: int, width: int, value: int) -> None:
        if not self.on_bus:
            return
        mask = self._writable(offset & ~3) >> 8 * (offset & 3) & (1 << 8 * width) - 1
        self._store(offset, width, self.stored(offset, width) & ~mask | value & mask)
        for index, control in self._size_controls.items():
            if offset & ~3 == control:  # The address bits below the new size read as zeros from now on.
                self._store(_bar_offset(index), 8, self.stored(_bar_offset(index), 8) & (-self.bar_size(index) | 0xF))
        self._changed()
        for listener in self.write_listeners:
            listener(offset, width, value)

    def update(self, offset: int, *, clear: int = 0, set: int = 0) -> None:
        self.write(offset, 2, self.stored(offset, 2) & ~clear | set)

    def on_trigger(self, offset: int, bit: int, react: Callable[[], None]) -> None:
        """React to each write that sets this bit of a 16-bit register."""

        def listen(start: int, width: int, value: int) -> None:
            if value << 8 * start >> 8 * offset & bit:
                react()

        self.write_listeners.append(listen)

    def reset(self) -> None:
        """For a reset that the card does by itself: the command register, BARs and MSI are lost until restored."""
        image = bytearray(pci.PCI_CFG_SPACE_EXP_SIZE)
        for offset, width, value in self._defaults():
            image[offset : offset + width] = value.to_bytes(width, "little")
        self._bytes[: len(image)] = image
        self._changed()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around a reset by Linux (pci_dev_save_and_disable, pci_dev_restore)."""
        saved = bytes(self._bytes[: pci.PCI_CFG_SPACE_EXP_SIZE])
        yield
        self._bytes[: len(saved)] = saved
        self._changed()

    def _store(self, offset: int, width: int, value: int) -> None:
        self._bytes[offset : offset + width] = value.to_bytes(width, "little")

    def _changed(self) -> None:
        for listener in self.change_listeners:
            listener()

    def _writable(self, offset: int) -> int:
        """The bits of an aligned word that take a write."""
        for index, bar in self.bars.items():
            address_bits = -self.bar_size(index) & ~0xF
            if offset == _bar_offset(index):
                return address_bits & 0xFFFFFFFF
            if offset == _bar_offset(index + 1) and bar.prefetchable:
                return address_bits >> 32 & 0xFFFFFFFF
        return pci.PCI_REBAR_CTRL_BAR_SIZE if offset in self._size_controls.values() else _WRITABLE.get(offset, 0)

    def _defaults(self) -> Iterator[tuple[int, int, int]]:
        who = self.identity
        bridge = who.class_code == BRIDGE_CLASS
        link = LINK_WIDTH << pci.PCI_EXP_LNKSTA_NLW_SHIFT | LINK_GENERATION
        yield pci.PCI_VENDOR_ID, 4, who.device << 16 | who.vendor
        yield pci.PCI_STATUS, 2, pci.PCI_STATUS_CAP_LIST
        yield pci.PCI_CLASS_REVISION, 4, who.class_code << 8 | who.revision
        yield pci.PCI_HEADER_TYPE, 1, pci.PCI_HEADER_TYPE_BRIDGE if bridge else pci.PCI_HEADER_TYPE_MFD
        yield pci.PCI_SUBSYSTEM_VENDOR_ID, 4, who.subsystem_device << 16 | who.subsystem_vendor
        yield pci.PCI_CAPABILITY_LIST, 1, POWER
        yield POWER, 4, 3 << 16 | EXPRESS << 8 | pci.PCI_CAP_ID_PM
        yield POWER + pci.PCI_PM_CTRL, 2, pci.PCI_PM_CTRL_NO_SOFT_RESET
        yield EXPRESS, 4, (who.port_type << 4 | 2) << 16 | MSI << 8 | pci.PCI_CAP_ID_EXP
        yield EXPRESS + pci.PCI_EXP_DEVCAP, 4, pci.PCI_EXP_DEVCAP_FLR if who.function_reset else 0
        yield EXPRESS + pci.PCI_EXP_DEVCTL, 2, pci.PCI_EXP_DEVCTL_READRQ_512B | pci.PCI_EXP_DEVCTL_RELAX_EN
        yield EXPRESS + pci.PCI_EXP_LNKCAP, 4, pci.PCI_EXP_LNKCAP_ASPMS | link
        yield EXPRESS + pci.PCI_EXP_LNKSTA, 2, link
        yield MSI, 4, pci.PCI_MSI_FLAGS_64BIT << 16 | pci.PCI_CAP_ID_MSI
        following = RESIZABLE_BARS if self._size_controls else 0
        yield VENDOR_SPECIFIC, 4, following << 20 | 1 << 16 | pci.PCI_EXT_CAP_ID_VNDR
        if self._size_controls:
            yield RESIZABLE_BARS, 4, 1 << 16 | pci.PCI_EXT_CAP_ID_REBAR
        for index, bar in self.bars.items():
            if bar.prefetchable:
                yield _bar_offset(index), 4, pci.PCI_BASE_ADDRESS_MEM_TYPE_64 | pci.PCI_BASE_ADDRESS_MEM_PREFETCH
            if control := self._size_controls.get(index):
                count = len(self._size_controls) << pci.PCI_REBAR_CTRL_NBAR_SHIFT
                yield control - 4, 4, sum(size // MIB for size in set(bar.sizes)) << 4
                yield control, 4, _size_order(min(bar.sizes)) << pci.PCI_REBAR_CTRL_BAR_SHIFT | count | index


_WRITABLE = {
    pci.PCI_COMMAND: COMMAND_BITS,
    pci.PCI_CACHE_LINE_SIZE: 0xFF,
    pci.PCI_INTERRUPT_LINE: 0xFF,
    POWER + pci.PCI_PM_CTRL: pci.PCI_PM_CTRL_STATE_MASK,
    EXPRESS + pci.PCI_EXP_DEVCTL: 0x7FFF,
    LINK_CONTROL: 0x03CB,
    EXPRESS + pci.PCI_EXP_DEVCTL2: 0x7FFF,
    EXPRESS + pci.PCI_EXP_LNKCTL2: 0xFFFF,
    MSI: (pci.PCI_MSI_FLAGS_ENABLE | pci.PCI_MSI_FLAGS_QSIZE) << 16,
    MSI + pci.PCI_MSI_ADDRESS_LO: 0xFFFFFFFC,
    MSI + pci.PCI_MSI_ADDRESS_HI: 0xFFFFFFFF,
    MSI + pci.PCI_MSI_DATA_64: 0xFFFF,
}


def _bar_offset(index: int) -> int:
    return pci.PCI_BASE_ADDRESS_0 + 4 * index


def _size_order(size: int) -> int:
    return (size // MIB).bit_length() - 1
