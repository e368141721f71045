"""What compute and copy queues share: the life of the processor behind a queue's registers, and its doorbell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from baregpu.mockgpu.amd import failures
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.doorbells import DOORBELL_BYTES, Doorbells
from baregpu.mockgpu.amd.pci.hub import Hub
from baregpu.mockgpu.amd.pci.interrupts import Event, InterruptRing
from baregpu.mockgpu.amd.pci.nbio import Nbio
from baregpu.mockgpu.amd.pci.walker import ADDRESS_MASK, PAGE_SHIFT
from baregpu.mockgpu.amd.processor import Processor, Ring, Wiring
from baregpu.mockgpu.failures import page_fault
from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.pci.core import Refused

RING_SHIFT = 8
# In a fault's second word, above the top of its address (AMDGPU_GMC9_FAULT_SOURCE_DATA_*).
FAULT_EXECUTE, FAULT_WRITE, FAULT_READ = 0x10, 0x20, 0x40
FAULT_HIGH_SHIFT = 44

Kind = TypeVar("Kind", bound=Processor)


class Links(NamedTuple):
    """The blocks that every queue is connected to."""

    core: Core
    hub: Hub
    nbio: Nbio
    doorbells: Doorbells
    interrupts: InterruptRing


class Setup(NamedTuple):
    """What a queue's registers say when it starts."""

    ring: Ring
    vmid: int
    read_pointer_address: int | None
    position: int
    """In words."""
    write_pointer: int


class Queue(ABC, Generic[Kind]):
    """It is its processor's Doorbell. All else happens within a transaction."""

    def __init__(self, links: Links, name: str, ring_id: int) -> None:
        self.name = name
        self.processor: Kind | None = None
        """None if the queue is not active, or was left active by a process that has gone."""
        self._links, self._core, self._registers = links, links.core, links.core.registers
        self._ring_id = ring_id
        self._setup = Setup(Ring(0, 0), 0, None, 0, 0)
        self._offset: int | None = None
        self._write_pointer = 0
        self._checked_at = -1

    @abstractmethod
    def doorbell_offset(self) -> int:
        """In bytes."""

    @abstractmethod
    def deaf(self) -> str:
        """Why its doorbell would not reach it, or nothing."""

    @abstractmethod
    def stalled(self) -> str:
        """Why its engine does not run, or nothing."""

    @abstractmethod
    def save_pointers(self, position: int, write_pointer: int) -> None:
        """Show its progress in its registers."""

    @abstractmethod
    def completion(self) -> str | None:
        """The interrupt source that announces finished work, or None if that is not enabled."""

    @abstractmethod
    def client(self, fault: MemoryFault) -> int:
        """Who made an access, by the numbers of gfxhub_client_ids."""

    @abstractmethod
    def complaint(self, error: Exception) -> tuple[str, tuple[int, int]] | None:
        """The interrupt, if there is one, for a failure other than a page fault."""

    @abstractmethod
    def check_doorbell(self, value: int) -> None:
        """On the processor's thread: raise IllegalPacket if ringing this was wrong."""

    @property
    def hung(self) -> bool:
        return bool(self._core.state[f"{self.name} hung"])

    @hung.setter
    def hung(self, value: bool) -> None:
        self._core.state[f"{self.name} hung"] = value

    @property
    def busy(self) -> bool:
        processor = self.processor
        return self.hung or (
            processor is not None and processor.position * processor.pointer_scale != self._write_pointer
        )

    @property
    def announced(self) -> bool:
        return self._links.doorbells.announced

    def read(self) -> int:
        if (offset := self._offset) is None:
            return self._write_pointer
        values = self._links.doorbells.values
        if (value := values[offset // DOORBELL_BYTES]) != self._write_pointer:
            version = self._core.state.version
            if version != self._checked_at and (reason := self.deaf()):
                values[offset // DOORBELL_BYTES] = self._write_pointer
                self._core.refuse(self.name, f"its doorbell is lost: {reason}")
            else:
                self._checked_at = version
                self.check_doorbell(value)
                self._write_pointer = value
        return self._write_pointer

    def launch(self, setup: Setup, build: Callable[[Wiring], Kind]) -> None:
        core, links = self._core, self._links
        if core.state["amdgpu's queues"]:
            raise Refused("amdgpu's scheduler owns the queues until a mode-1 reset (soc21_need_reset_on_init)")
        self._setup, self._write_pointer = setup, setup.write_pointer
        processor: Kind = build(
            Wiring(
                name=self.name,
                card=core.card,
                space=links.hub.translator(setup.vmid),
                fabric=core.slot.host.fabric,
                doorbell=self,
                read_pointer_address=setup.read_pointer_address or 0,
                interrupt=lambda context: core.transact(self._completed, processor, context),
                on_failure=lambda error: core.transact(self._failed, processor, error),
            )
        )
        processor.position = setup.position
        processor.reports_read_pointer = setup.read_pointer_address is not None
        self.processor = processor
        self.listen()
        if reason := self.stalled():
            core.refuse(self.name, f"it does not start: {reason}")
        self.refresh()
        processor.start()

    def listen(self) -> None:
        """Take up the doorbell that the registers name. What was stored there before is long gone."""
        doorbells, offset = self._links.doorbells, self.doorbell_offset()
        if not self.processor or offset == self._offset:
            return
        self._stop_listening()
        if offset % DOORBELL_BYTES or offset >= doorbells.size or offset in doorbells.listeners:
            reason = "misaligned, outside the BAR or another queue's (AMDGPU_NAVI10_DOORBELL_ASSIGNMENT)"
            self._core.refuse(self.name, f"its doorbell, at byte {offset:#x}, is {reason}")
        else:
            doorbells.values[offset // DOORBELL_BYTES] = self._write_pointer
            doorbells.listeners[offset], self._offset, self._checked_at = self.processor, offset, -1

    def refresh(self) -> None:
        """Pause or go on, as its engine does."""
        if self.processor:
            self.processor.set_ring(None if self.stalled() else self._setup.ring)

    def show_progress(self) -> None:
        if self.processor:
            self.save_pointers(self.processor.position, self._write_pointer)

    def halt(self) -> None:
        """Abandon whatever it does. By the time that the access returns, it touches no memory any more."""
        self.show_progress()
        self._stop_listening()
        processor, self.processor = self.processor, None
        if processor:
            processor.stop()
            self._core.afterwards(processor.join)

    def _stop_listening(self) -> None:
        if self._offset is not None:
            del self._links.doorbells.listeners[self._offset]
            self._offset = None

    def _completed(self, processor: Kind, context: int) -> None:
        if processor is self.processor and (source := self.completion()):
            self._post(source, (context, 0))

    def _failed(self, processor: Kind, error: Exception) -> None:
        core, hub, vmid = self._core, self._links.hub, self._setup.vmid
        if processor is not self.processor:
            return
        self.hung = True
        core.counters.faults += 1
        fault = page_fault(error)
        cause = hub.cause(vmid, fault) if fault else None
        if cause and str(cause):
            error.add_note(f"because {cause}")
        report = core.log if cause and not cause.mistake else core.refuse
        report(self.name, failures.describe(processor, error, core.slot.host.buffers))
        if not fault:
            if complaint := self.complaint(error):
                self._post(*complaint)
        elif hub.latch_fault(vmid, self.client(fault), fault):
            self._post("UTCL2_FAULT", _fault_data(fault))

    def _post(self, source: str, data: tuple[int, int]) -> None:
        self._links.interrupts.post(Event(source, self._ring_id, self._setup.vmid, data))


def _fault_data(fault: MemoryFault) -> tuple[int, int]:
    """As gmc_v11_0_process_interrupt reads it."""
    high, low = divmod(fault.address & ADDRESS_MASK, 1 << FAULT_HIGH_SHIFT)
    kind = (
        FAULT_EXECUTE if fault.access & Access.EXECUTE else FAULT_WRITE if fault.access & Access.WRITE else FAULT_READ
    )
    return low >> PAGE_SHIFT, high | kind
