"""The doorbell BAR. It is plain memory that the queues poll, because any store rings a real doorbell."""

from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.pci.storage import Memory

DOORBELL_BYTES = 8


class Doorbells:
    def __init__(self, memory: Memory) -> None:
        self.size = memory.size
        self.words = memory.view().cast("I")
        self.values = memory.view().cast("Q")
        self.listeners: dict[int, MemoryWorker] = {}
        """By the offset of their doorbell, in bytes."""
        self.announced = False
        """Whether the client rings through `Registers`, which wakes the listener."""
