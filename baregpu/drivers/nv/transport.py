"""How the driver reaches a card. Everything above this interface is the same for every transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.core.units import GIB
from baregpu.drivers.nv.generation import Generation
from baregpu.hcq.transport import BaseTransport

GPFIFO_ENTRY_BYTES = 8
ADDRESS_LIMIT = 1 << 40
"""All memory lies below this: GPFIFO entries, QMD pointers and Ampere's semaphores hold 40-bit addresses."""
SHARED_WINDOW = 1 << 44
LOCAL_WINDOW = SHARED_WINDOW + 4 * GIB
"""Where generic addresses reach shared and local memory. Hopper's windows are 4 GiB wide and aligned."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """One card, as the transport found it."""

    generation: Generation
    sm_count: int
    """Those that work."""
    max_tpcs: int
    """Of the whole die, with those that are fused off."""
    sms_per_tpc: int
    warps_per_sm: int


class Channel(ABC):
    """A hardware queue with its engine's object, in a context of its own.

    Its first commands must bind the class with SET_OBJECT, and set up all state, also after each `start`.
    Positions count the bytes of its GPFIFO since it started, and never wrap.
    """

    ring: memoryview
    """The GPFIFO, as bytes, in host memory. The pushbuffers that its entries point to are the caller's."""

    @abstractmethod
    def publish(self, position: int) -> None:
        """Hand the hardware all entries before `position`. The ring must never be filled to its last entry."""

    @abstractmethod
    def sleep(self, done: Callable[[], bool], seconds: float) -> None:
        """Block until `done()`, looking after each NON_STALL_INTERRUPT, or for `seconds`."""

    @abstractmethod
    def stop(self) -> None:
        """Abandon queued and running work. Raises DeviceUnavailable if the card cannot go on."""

    @abstractmethod
    def start(self) -> None:
        """After `stop`: run again from position 0, in a fresh context. Memory keeps its contents."""


class Transport(BaseTransport[Channel]):
    """VRAM has no CPU address. A fault is gone once every channel has been stopped.

    A "compute" channel has an object of the compute class and one of the copy class; a "copy" channel has only the
    latter, on a copy engine that runs beside the compute engine.
    """

    card: Card

    @abstractmethod
    def vram_bytes(self) -> int: ...

    @abstractmethod
    def report(self) -> list[str]:
        """The state of the card and its channels, for `Device.report`."""
