"""How many bytes each GPU's copies move over its links. Kernels' own loads and stores are not counted."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.memory import Access, AddressSpace, Mapping, MemoryFault

HOST = -1
FLUSH_REGISTERS = -2
"""Where an address leads, if not to the VRAM of the GPU with that number."""


class GpuSpace(AddressSpace):
    """An address space that knows whose memory lies behind each mapping."""

    def __init__(self, gpu: int, walker: Callable[[int], Mapping | None] | None = None) -> None:
        """`gpu` is its number among all GPUs of the machine."""
        super().__init__(walker)
        self.gpu = gpu
        self.places: dict[int, int] = {}
        """By the start of a mapping. Any other is the GPU's own."""

    def place_of(self, address: int) -> int:
        try:
            return self.place_behind(self.find(address, Access(0)))
        except MemoryFault:
            return self.gpu  # The access itself will fault.

    def place_behind(self, mapping: Mapping) -> int:
        return self.places.get(mapping.start, self.gpu)


class Totals(NamedTuple):
    """Bytes, by where they left or arrived, whichever GPU's queue moved them."""

    to_peers: int
    from_peers: int
    to_host: int
    from_host: int


class Traffic:
    def __init__(self) -> None:
        self.flushes: Counter[int] = Counter()
        """How often each GPU's queues have flushed another's HDP."""
        self._moved: Counter[tuple[int, int]] = Counter()
        self._lock = threading.Lock()

    def count(self, space: GpuSpace, destination: int, source: int, size: int) -> None:
        origin, target = space.place_of(source), space.place_of(destination)
        with self._lock:
            # The bytes pass through the GPU that copies them.
            self._moved[origin, space.gpu] += size
            self._moved[space.gpu, target] += size

    def of(self, gpu: int) -> Totals:
        """Since the machine was made."""
        with self._lock:
            moved = self._moved.copy()
        peers = {place for pair in moved for place in pair if place >= 0} - {gpu}
        return Totals(
            to_peers=sum(moved[gpu, peer] for peer in peers),
            from_peers=sum(moved[peer, gpu] for peer in peers),
            to_host=moved[gpu, HOST],
            from_host=moved[HOST, gpu],
        )
