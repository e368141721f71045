"""What a driver turns into packets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from baregpu.core.image import Dim3, Signature, Work
from baregpu.core.units import GpuAddress
from baregpu.hcq.stream import Operand, Stream

if TYPE_CHECKING:
    from baregpu.hcq.device import Device


class TextureNeed(NamedTuple):
    """What a texture asks of the memory that it shows."""

    argument: int
    nbytes: int
    alignment: int


class Kernel:
    """A loaded kernel. A driver's subclass holds its code, which lives as long as the kernel does."""

    count_work: Callable[[Sequence[int]], Work] | None = None
    """From the arguments that are no pointers. Only our own compiler can tell."""
    texture_needs: Sequence[TextureNeed] = ()

    def __init__(self, device: Device, signature: Signature) -> None:
        self.device = device
        self.signature = signature

    @property
    def name(self) -> str:
        return self.signature.name

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r} on {self.device.name}>"


class Encoder(ABC):
    """Writes one command buffer. hcq has checked every argument, and asks for each barrier that is needed.

    Sizes and grids are never zero. The bytes may run many times, and twice at once, so they keep no state.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    @abstractmethod
    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        """Only on compute queues. `grid` counts workgroups, and `shared` is dynamic shared memory in bytes."""

    @abstractmethod
    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        """Any size and alignment. The ranges do not overlap."""

    @abstractmethod
    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        """Repeat a 32-bit pattern. Address and size are multiples of 4."""

    @abstractmethod
    def barrier(self) -> None:
        """Later commands start after earlier ones have ended, and see all that they wrote."""

    @abstractmethod
    def wait(self, signal: GpuAddress, value: int) -> None:
        """Later commands start once the 64-bit signal is at least `value`, and see what was written before it was."""

    @abstractmethod
    def signal(self, signal: GpuAddress, value: int) -> None:
        """Store 64 bits once earlier commands have ended, and the host and other queues can see their writes."""

    @abstractmethod
    def timestamp(self, address: GpuAddress) -> None:
        """Store the device's 64-bit clock once earlier commands have ended."""

    @abstractmethod
    def mark(self, address: GpuAddress, value: int) -> None:
        """Store 32 bits as cheaply as possible when the queue gets here, so that a fault can name its kernel."""

    def finish(self) -> None:  # noqa: B027
        """Called last: the place for padding."""


def chunks(size: int, limit: int) -> Iterator[tuple[int, int]]:
    """Offset and length of each part of a transfer."""
    for offset in range(0, size, limit):
        yield offset, min(limit, size - offset)
