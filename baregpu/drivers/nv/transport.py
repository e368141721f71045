"""How the driver reaches a card. Everything above this interface is the same for every transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.core.chips import Chip
from baregpu.core.errors import DeviceFault
from baregpu.core.units import GIB, GpuAddress
from baregpu.hcq.allocator import Region
from baregpu.hcq.queue import QueueKind

GPFIFO_ENTRY_BYTES = 8
LOW_ADDRESS_LIMIT = 1 << 40
"""GPFIFO entries, SEND_PCAS_A and the host's semaphores hold 40-bit addresses."""
LARGEST_LOW_VRAM_BYTES = 1 * GIB
WINDOW_BYTES = 4 * GIB


@dataclass(frozen=True)
class Classes:
    """The numbers of the card's classes, such as 0xCBC0 for Hopper's compute engine."""

    channel: int
    compute: int
    copy: int
    usermode: int


@dataclass(frozen=True)
class Card:
    """One card, as the transport found it and set it up."""

    chip: Chip
    classes: Classes
    sm_version: int
    """As RM states it: 0x806, 0x809, 0x900, or 0xA04 for sm_120."""
    sm_count: int
    """Those that work."""
    max_gpcs: int
    max_tpcs_per_gpc: int
    """These two count the whole die, with the units that are fused off."""
    sms_per_tpc: int
    max_warps_per_sm: int
    shared_window: GpuAddress
    local_window: GpuAddress
    """Where generic addresses reach shared and local memory. Each is WINDOW_BYTES wide and aligned, and free."""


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
    def sleep(self, done: Callable[[], bool], seconds: float) -> bool:
        """Block until `done()`, or for `seconds`. True if a fault cut it short.

        It looks after each NON_STALL_INTERRUPT, a method of the channel's class, on either kind of channel.
        """

    @abstractmethod
    def faulted(self) -> bool:
        """A quick look, without a system call. `Transport.poll_fault` then tells more."""

    @abstractmethod
    def stop(self) -> None:
        """Abandon queued and running work. Raises DeviceUnavailable if the card cannot go on."""

    @abstractmethod
    def start(self) -> None:
        """After `stop`: run again from position 0, in a fresh context. Memory keeps its contents."""


class Transport(ABC):
    card: Card

    @abstractmethod
    def allocate(self, size: int, host: bool) -> Region:
        """VRAM, which has no CPU address, or host memory that the GPU does not cache. Raises OutOfMemory.

        Host memory, and VRAM of at most LARGEST_LOW_VRAM_BYTES, lies below LOW_ADDRESS_LIMIT.
        """

    @abstractmethod
    def free(self, region: Region) -> None: ...

    @abstractmethod
    def free_bytes(self, host: bool) -> int: ...

    @abstractmethod
    def open_channel(self, kind: QueueKind, ring_bytes: int) -> Channel:
        """A running channel, whose GPFIFO has `ring_bytes`, a power of two. Raises OutOfMemory.

        A "compute" channel has an object of the compute class and one of the copy class; a "copy" channel has
        only the latter, on a copy engine that runs beside the compute engine.
        """

    @abstractmethod
    def poll_fault(self) -> DeviceFault | None:
        """Never blocks. The fault is gone once every channel has been stopped."""

    def report(self) -> list[str]:
        """The state of the card and its channels, for `Device.report`."""
        return []
