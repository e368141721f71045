"""How the driver reaches a card. Everything above this interface is the same for every transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.core.units import GpuAddress
from baregpu.drivers.am.generation import Generation
from baregpu.hcq.transport import BaseTransport

# Where KFD puts them for every process from gfx9 on (kfd_flat_memory.c).
SHARED_APERTURE = 1 << 48
PRIVATE_APERTURE = 2 << 48


@dataclass(frozen=True)
class Card:
    """One card, as the transport found it and set it up."""

    generation: Generation
    compute_units: int
    shader_engines: int
    scratch_waves_per_cu: int
    shared_aperture: int
    private_aperture: int
    """Where flat addresses reach LDS and scratch memory."""
    has_trap_handler: bool
    xccs: int = 1
    """The dies among which compute units and shader engines are divided."""


@dataclass(frozen=True)
class Interrupt:
    """To wake the host, a queue stores `context` at `mailbox` and raises an interrupt that carries it."""

    context: int
    mailbox: GpuAddress


class Channel(ABC):
    """A hardware queue. Positions count the bytes of its ring since it started, and never wrap."""

    ring: memoryview
    interrupt: Interrupt
    descriptor: GpuAddress
    """Of an AQL queue: its amd_queue_t."""

    @abstractmethod
    def publish(self, position: int) -> None:
        """Hand the hardware all that the ring holds before `position`."""

    @abstractmethod
    def fetched(self) -> int:
        """Of a copy queue or an AQL queue: the hardware has read the ring up to here."""

    @abstractmethod
    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        """Block until `done()`, looking after each interrupt, or for `seconds`. True if a fault cut it short."""

    def faulted(self) -> bool:
        """A quick look for a fault that let its work run to the end. `Transport.poll_fault` then tells more."""
        return False

    @abstractmethod
    def stop(self) -> None:
        """Abandon queued and running work. Raises DeviceUnavailable if the card cannot go on."""

    @abstractmethod
    def start(self) -> None:
        """After `stop`: run again from position 0."""


class Transport(BaseTransport[Channel]):
    """A "compute" channel takes PM4, or AQL on CDNA, and a "copy" channel SDMA."""

    card: Card
    flushes_peers = False
    """Whether it may come to write another card's VRAM through that card's BAR."""
