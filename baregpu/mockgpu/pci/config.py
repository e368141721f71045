"""A mock function's configuration space."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from baregpu.mockgpu.pci.storage import Memory


class Identity(NamedTuple):
    vendor: int
    device: int
    class_code: int = 0x030000
    revision: int = 0
    subsystem_vendor: int = 0
    subsystem_device: int = 0


class Bar(NamedTuple):
    index: int
    size: int
    """A power of two: what the machine's firmware left it at."""
    prefetchable: bool = False
    """Such a BAR has 64 bits, and so takes the next index too."""
    memory: Memory | None = None
    """What the CPU sees through it, from offset 0. Without this, each access is a call to the device."""
    sizes: Sequence[int] = ()
    """What the Resizable BAR capability offers. Under `bar=small` the bridges have no room for more than `size`;
    under `bar=resizable` the machine starts such a BAR at the smallest of these."""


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

    @property
    def bus_master(self) -> bool:
        raise NotImplementedError

    def bar_size(self, index: int) -> int:
        """As it is now."""
        raise NotImplementedError

    def bar_address(self, index: int) -> int:
        raise NotImplementedError

    def read(self, offset: int, width: int) -> int:
        raise NotImplementedError

    def write(self, offset: int, width: int, value: int) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """For a reset that the card does by itself: the command register, BARs and MSI are lost until restored."""
        raise NotImplementedError
