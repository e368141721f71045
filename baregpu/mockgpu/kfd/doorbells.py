"""A process's doorbells on one GPU (kfd_doorbell.c)."""

from __future__ import annotations

import ctypes

from baregpu.host.memory import Mapping, Registers
from baregpu.mockgpu.amd.packets import IllegalPacket
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.pages import Pages

DOORBELL_BYTES = 8
DOORBELL_COUNT = 1024
NEVER_RUNG = (1 << 64) - 1
SLICE_BYTES = DOORBELL_BYTES * DOORBELL_COUNT


class Doorbells:
    """Plain memory, which the queues poll, because any store by a client rings a real doorbell."""

    def __init__(self) -> None:
        self.pages = Pages(SLICE_BYTES, shared=True)
        self.values = (ctypes.c_uint64 * DOORBELL_COUNT).from_address(self.pages.address)
        self.listeners: dict[int, MemoryWorker] = {}
        self.announced = False


class DoorbellRegisters(Registers):
    """Wakes a queue at once, so that it need not wait for its next poll."""

    def __init__(self, mapping: Mapping, doorbells: Doorbells) -> None:
        super().__init__(mapping)
        self._doorbells = doorbells

    def write32(self, offset: int, value: int) -> None:
        super().write32(offset, value)
        self._announce(offset)

    def write64(self, offset: int, value: int) -> None:
        super().write64(offset, value)
        self._announce(offset)

    def _announce(self, offset: int) -> None:
        self._doorbells.announced = True
        if listener := self._doorbells.listeners.get(offset // DOORBELL_BYTES):
            listener.announce(self._doorbells.values[offset // DOORBELL_BYTES])


class QueueDoorbell:
    """One queue's doorbell, checked against the write pointer in memory."""

    def __init__(self, doorbells: Doorbells, slot: int, space: AddressSpace, write_pointer_address: int) -> None:
        self._doorbells = doorbells
        self._slot = slot
        self._space = space
        self._write_pointer_address = write_pointer_address
        self._last = doorbells.values[slot] = 0

    @property
    def announced(self) -> bool:
        return self._doorbells.announced

    def read(self) -> int:
        value: int = self._doorbells.values[self._slot]
        if value != self._last:
            self._last = value
            # The scheduler may take the queue off the hardware at any time, and then goes by memory alone.
            if (stored := self._space.load64(self._write_pointer_address)) < value:
                raise IllegalPacket(
                    f"the doorbell says {value}, but the write pointer in memory is {stored}; "
                    "it must be stored first (init_user_queue in kfd_process_queue_manager.c)"
                )
        return value


class AqlDoorbell:
    """It is rung with the index of the last packet, and reads as the number of packets."""

    def __init__(self, doorbells: Doorbells, slot: int) -> None:
        self._doorbells = doorbells
        self._slot = slot
        doorbells.values[slot] = NEVER_RUNG

    @property
    def announced(self) -> bool:
        return self._doorbells.announced

    def read(self) -> int:
        last: int = self._doorbells.values[self._slot]
        return 0 if last == NEVER_RUNG else last + 1
