"""A function's configuration space (PCI Express Base Specification, chapter 7)."""

from collections.abc import Iterator
from typing import NamedTuple

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable
from baregpu.host.interface import DeviceFile

ALL_ONES = 0xFFFFFFFF
NOT_READY_VENDOR = 0x0001
"""What a root port makes of a device's request to try again later."""
MAX_CAPABILITIES = 480
"""As many as fit. A longer list is a loop."""
REBAR_ENTRY_BYTES = 8


class SavedConfig(NamedTuple):
    registers: tuple[tuple[int, int, int], ...]
    """Offset, width and value, in the order in which they go back."""


class ConfigSpace:
    """Each access is one aligned configuration cycle. A function that is off the bus reads as all ones."""

    def __init__(self, address: str, file: DeviceFile, base: int = 0) -> None:
        self._address = address
        self._file = file
        self._base = base

    def read(self, offset: int, width: int) -> int:
        """`width` is 1, 2 or 4 bytes."""
        _check(offset, width)
        try:
            data = self._file.read(self._base + offset, width)
        except OSError as error:
            raise self._failure("read", offset, error.strerror) from None
        if len(data) != width:
            raise self._failure("read", offset, "Linux does not show that much of it")
        return int.from_bytes(data, "little")

    def write(self, offset: int, width: int, value: int) -> None:
        _check(offset, width)
        try:
            written = self._file.write(self._base + offset, value.to_bytes(width, "little"))
        except OSError as error:
            raise self._failure("write", offset, error.strerror) from None
        if written != width:
            raise self._failure("write", offset, "Linux does not show that much of it")

    def update(self, offset: int, width: int, *, clear: int = 0, set: int = 0) -> int:
        """Change some bits, and return the old value."""
        old = self.read(offset, width)
        if old == (1 << 8 * width) - 1:
            self.check_responds()  # Or a card that comes back would get all those ones.
        if (new := old & ~clear | set) != old:
            self.write(offset, width, new)
        return old

    def capability(self, identifier: int) -> int | None:
        """The offset of a capability, if the function has it."""
        if not self.read(pci.PCI_STATUS, 2) & pci.PCI_STATUS_CAP_LIST:
            return None
        offset = self.read(pci.PCI_CAPABILITY_LIST, 1) & ~3
        for _ in range(MAX_CAPABILITIES):
            if offset < pci.PCI_STD_HEADER_SIZEOF or (header := self.read(offset, 2)) == 0xFFFF:
                break
            if header & 0xFF == identifier:
                return offset
            offset = header >> 8 & ~3
        return None

    def extended_capability(self, identifier: int) -> int | None:
        offset = pci.PCI_CFG_SPACE_SIZE
        for _ in range(MAX_CAPABILITIES):
            try:
                header = self.read(offset, 4)
            except DeviceUnavailable:
                break  # Plain PCI, or a machine without memory-mapped configuration.
            if header & 0xFFFF == identifier:
                return offset
            offset = header >> 20 & ~3
            if header == ALL_ONES or offset < pci.PCI_CFG_SPACE_SIZE:
                break
        return None

    def responds(self) -> bool:
        """False while the function is off the bus or in reset."""
        # VFIO answers for the ids from its own copy, but passes the class on to the card.
        vendor, class_code = self.read(pci.PCI_VENDOR_ID, 2), self.read(pci.PCI_CLASS_REVISION, 4)
        return vendor not in (0xFFFF, NOT_READY_VENDOR) and class_code != ALL_ONES

    def check_responds(self) -> None:
        if not self.responds():
            raise DeviceUnavailable(
                f"PCI {self._address} is off the bus: it reads as all ones; "
                "check its power and seating, and turn the machine off and on"
            )

    def save(self) -> SavedConfig:
        """What a reset wipes: the command register, the BARs and their sizes, PCIe controls and MSI."""
        saved = SavedConfig(tuple((offset, width, self.read(offset, width)) for offset, width in self._volatile()))
        self.check_responds()
        return saved

    def restore(self, saved: SavedConfig) -> None:
        """Put it back after a reset, bus mastering as it was at `save` included. Wait until it `responds` first."""
        self.check_responds()
        for offset, width, value in saved.registers:
            # VFIO learns of a reset only from a write to the command register (vfio_basic_config_write).
            if offset == pci.PCI_COMMAND or self.read(offset, width) != value:
                self.write(offset, width, value)

    def bar_size_controls(self) -> list[int]:
        """The offset of each resizable BAR's control register."""
        start = self.extended_capability(pci.PCI_EXT_CAP_ID_REBAR)
        if start is None:
            return []
        first = start + pci.PCI_REBAR_CTRL
        count = (self.read(first, 4) & pci.PCI_REBAR_CTRL_NBAR_MASK) >> pci.PCI_REBAR_CTRL_NBAR_SHIFT
        return [first + REBAR_ENTRY_BYTES * index for index in range(count)]

    def _volatile(self) -> Iterator[tuple[int, int]]:
        """In the order of pci_restore_state: a BAR's size before its address, and both before decoding."""
        if latency := self.extended_capability(pci.PCI_EXT_CAP_ID_LTR):
            yield latency + pci.PCI_LTR_MAX_SNOOP_LAT, 4
        if express := self.capability(pci.PCI_CAP_ID_EXP):
            yield from ((express + pci.PCI_EXP_DEVCTL, 2), (express + pci.PCI_EXP_LNKCTL, 2))
            if self.read(express + pci.PCI_EXP_FLAGS, 2) & pci.PCI_EXP_FLAGS_VERS > 1:
                yield from ((express + pci.PCI_EXP_DEVCTL2, 2), (express + pci.PCI_EXP_LNKCTL2, 2))
        if translation := self.extended_capability(pci.PCI_EXT_CAP_ID_ATS):
            yield translation + pci.PCI_ATS_CTRL, 2
        yield from ((offset, 4) for offset in self.bar_size_controls())
        if errors := self.extended_capability(pci.PCI_EXT_CAP_ID_ERR):
            masks = (pci.PCI_ERR_UNCOR_MASK, pci.PCI_ERR_UNCOR_SEVER, pci.PCI_ERR_COR_MASK)
            yield from ((errors + offset, 4) for offset in masks)
        yield from ((pci.PCI_INTERRUPT_LINE, 1), (pci.PCI_ROM_ADDRESS, 4))
        yield from ((offset, 4) for offset in range(pci.PCI_BASE_ADDRESS_5, pci.PCI_BASE_ADDRESS_0 - 1, -4))
        yield from ((pci.PCI_CACHE_LINE_SIZE, 1), (pci.PCI_LATENCY_TIMER, 1), (pci.PCI_COMMAND, 2))
        if msi := self.capability(pci.PCI_CAP_ID_MSI):
            yield msi + pci.PCI_MSI_ADDRESS_LO, 4
            if self.read(msi + pci.PCI_MSI_FLAGS, 2) & pci.PCI_MSI_FLAGS_64BIT:
                yield from ((msi + pci.PCI_MSI_ADDRESS_HI, 4), (msi + pci.PCI_MSI_DATA_64, 2))
            else:
                yield msi + pci.PCI_MSI_DATA_32, 2
            yield msi + pci.PCI_MSI_FLAGS, 2

    def _failure(self, verb: str, offset: int, reason: str | None) -> DeviceUnavailable:
        return DeviceUnavailable(f"cannot {verb} the config space of PCI {self._address} at {offset:#x}: {reason}")


def _check(offset: int, width: int) -> None:
    if width not in (1, 2, 4) or offset % width or not 0 <= offset < pci.PCI_CFG_SPACE_EXP_SIZE:
        raise ValueError(f"config space has no {width}-byte register at {offset:#x}")
