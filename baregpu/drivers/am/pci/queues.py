"""What the compute and the copy engines have in common: numbered slots, each of which can run one ring."""

from abc import ABC, abstractmethod
from typing import NamedTuple

BASE_SHIFT = 8


class RingPlace(NamedTuple):
    """GPU addresses, and a size in bytes."""

    base: int
    size: int
    read_pointer: int
    write_pointer: int


class QueueSlots(ABC):
    count: int
    units: int
    """The pipes or engines, which work at the same time. Neighbouring slots lie on different ones."""
    bytes_per_unit: int
    """Of the write pointer."""

    @abstractmethod
    def doorbell(self, slot: int) -> int: ...

    @abstractmethod
    def load(self, slot: int, ring: RingPlace) -> None:
        """Run an empty ring from its start."""

    @abstractmethod
    def unload(self, slot: int) -> None:
        """Of a ring that has no work left."""

    @abstractmethod
    def report(self, slot: int) -> list[str]: ...
