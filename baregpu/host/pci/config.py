"""A function's configuration space (PCI Express Base Specification, chapter 7)."""

from typing import NamedTuple


class SavedConfig(NamedTuple):
    registers: tuple[tuple[int, int, int], ...]
    """Offset, width and value, in the order in which they go back."""


class ConfigSpace:
    """Each access is one aligned configuration cycle. A function that is off the bus reads as all ones."""

    def read(self, offset: int, width: int) -> int:
        """`width` is 1, 2 or 4 bytes."""
        raise NotImplementedError

    def write(self, offset: int, width: int, value: int) -> None:
        raise NotImplementedError

    def update(self, offset: int, width: int, *, clear: int = 0, set: int = 0) -> int:
        """Change some bits, and return the old value."""
        raise NotImplementedError

    def capability(self, identifier: int) -> int | None:
        """The offset of a capability, if the function has it."""
        raise NotImplementedError

    def extended_capability(self, identifier: int) -> int | None:
        raise NotImplementedError

    def responds(self) -> bool:
        """False while the function is off the bus or in reset."""
        raise NotImplementedError

    def save(self) -> SavedConfig:
        """What a reset wipes: the command register, the BARs and their sizes, PCIe controls and MSI."""
        raise NotImplementedError

    def restore(self, saved: SavedConfig) -> None:
        """Put it back after a reset, bus mastering as it was at `save` included."""
        raise NotImplementedError
