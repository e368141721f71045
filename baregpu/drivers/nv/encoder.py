"""Command buffers as pushbuffers: all but kernels, so the host's semaphores and the copy engine."""

from collections.abc import Sequence

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GIB, GpuAddress
from baregpu.drivers.nv import methods
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.stream import Operand, Stream, displaced

MAX_TRANSFER_BYTES = 2 * GIB


class CopyEncoder(Encoder):
    local_bytes = 0
    """The most local memory that a thread of its kernels needs."""
    qmd_offsets: Sequence[int] = ()
    """In the data section."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._copying = False
        """Whether there has been a transfer since the last barrier."""

    def emit(self, words: bytes) -> int:
        """Append methods, and return their offset."""
        content = self.stream.commands.content
        content += words
        return len(content) - len(words)

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        raise ValueError("a copy queue cannot run kernels")

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        for offset, length in chunks(size, MAX_TRANSFER_BYTES):
            self.transfer(methods.COPY_ADDRESSES, (source, destination), offset, length, fill=False)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self.emit(methods.fill_pattern(pattern))
        for offset, length in chunks(size, MAX_TRANSFER_BYTES):
            self.transfer(methods.FILL_ADDRESS, (destination,), offset, length, fill=True)

    def transfer(self, setup: bytes, addresses: Sequence[Operand], offset: int, size: int, fill: bool) -> None:
        place = self.emit(setup + methods.transfer(size, fill=fill, ordered=not self._copying))
        self._copying = True
        for address in addresses:
            for shift in (32, 0):
                place += WORD_BYTES
                self.stream.commands.place(place, displaced(address, offset), WORD_BYTES, shift)

    def barrier(self) -> None:
        self._copying = False

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.ACQUIRE, signal, value))

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.RELEASE, signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self.emit(methods.semaphore(methods.RELEASE_WITH_TIMESTAMP, address, 0))

    def mark(self, address: GpuAddress, value: int) -> None:
        self.emit(methods.semaphore(methods.STORE_WORD, address, value))
