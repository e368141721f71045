"""The copy queue. Its commands are copied into the ring.

KFD leaves indirect buffers disabled on a user's SDMA queue (kfd_mqd_manager_v11.c never sets IB_ENABLE).
"""

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GpuAddress
from baregpu.drivers.am import sdma, trace
from baregpu.drivers.am.packets import PacketEncoder
from baregpu.drivers.am.queue import AmdQueue
from baregpu.drivers.am.transport import Card, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.stream import Operand, Stream, displaced

PIECES_PER_RING = 4


class CopyEncoder(PacketEncoder):
    def __init__(self, stream: Stream, longest_piece: int, fences: sdma.Fences) -> None:
        super().__init__(stream, longest_piece)
        self._fences = fences

    def dispatch(self, kernel: Kernel, args: object, grid: Dim3, block: Dim3, shared: int) -> None:
        raise ValueError("a copy queue cannot run kernels")

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        # The engine moves whole words, which is faster, only if the size is a multiple of one too.
        ragged = size % WORD_BYTES
        parts = [*chunks(size - ragged, sdma.MAX_TRANSFER_BYTES), *([(size - ragged, ragged)] if ragged else [])]
        for offset, length in parts:
            self.emit_with(sdma.copy(length), displaced(source, offset), displaced(destination, offset))

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        for offset, length in chunks(size, sdma.MAX_TRANSFER_BYTES):
            self.emit_with(sdma.fill(length, pattern), displaced(destination, offset))

    def barrier(self) -> None:
        self.emit(sdma.DRAIN)

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.emit(sdma.wait(signal, value))

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.emit(self._fences.signal(signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self.emit(sdma.timestamp(address))

    def mark(self, address: GpuAddress, value: int) -> None:
        self.emit(self._fences.write_word(address, value))


class CopyQueue(AmdQueue):
    def __init__(self, device: Device, card: Card, channel: Channel) -> None:
        super().__init__(device, "copy", channel)
        self._fences = sdma.Fences(card.generation)
        self._wake_host = self._fences.wake_host(channel.interrupt)

    def encoder(self, stream: Stream) -> Encoder:
        return CopyEncoder(stream, self.ring.size // PIECES_PER_RING, self._fences)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, CopyEncoder)
        view = commands.view()
        ending = self._fences.signal(self.timeline.address, value) + self._wake_host
        if self.tracing:
            self.log(f"submission {value}", trace.sdma_lines(sdma.SEE_ALL_WRITES + view + ending))
        if len(encoder.pieces) <= 1:
            self._send(sdma.SEE_ALL_WRITES + view + ending)
        else:
            self._stream([sdma.SEE_ALL_WRITES, *(view[start:end] for start, end in encoder.pieces)], ending)

    def _stream(self, pieces: list[bytes | memoryview], ending: bytes) -> None:
        """Commands may be longer than the ring, so the engine works on some while the rest wait for room."""
        ring, start = self.ring, self.ring.written
        try:
            for piece in pieces:
                self._send(piece, spare=2 * len(ending))  # with its padding, at worst
        finally:
            # After Ctrl-C too, or the part that was sent would never retire. Not if the work was cancelled.
            if ring.written != start and self.ring is ring and self.device.failure is None:
                self._send(ending)

    def _send(self, packets: bytes | memoryview, spare: int = 0) -> None:
        ring = self.ring
        # No packet crosses the end of the ring: zeros, which are NOPs, fill the gap.
        padding = ring.bytes_before_wrap if len(packets) > ring.bytes_before_wrap else 0
        needed = padding + len(packets) + spare

        def has_room() -> bool:
            ring.consumed = max(ring.consumed, self.channel.fetched())
            return ring.room >= needed

        if ring.room < needed and not has_room():
            self.wait_until(has_room)
        ring.write(bytes(padding) + packets if padding else packets)
        self.ring_doorbell()
