"""The copy queue. Its commands are copied into the ring.

KFD leaves indirect buffers disabled on a user's SDMA queue (kfd_mqd_manager_v11.c never sets IB_ENABLE).
"""

from baregpu.core.image import Dim3
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GpuAddress
from baregpu.drivers.am import sdma, trace
from baregpu.drivers.am.packets import PacketEncoder
from baregpu.drivers.am.queue import PIECES_PER_RING, AmdQueue
from baregpu.drivers.am.transport import Card, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.stream import Operand, Stream, displaced


class CopyEncoder(PacketEncoder):
    def __init__(self, stream: Stream, longest_piece: int, fences: sdma.Fences, longest_transfer: int) -> None:
        super().__init__(stream, longest_piece)
        self._fences = fences
        self._longest_transfer = longest_transfer

    def dispatch(self, kernel: Kernel, args: object, grid: Dim3, block: Dim3, shared: int) -> None:
        raise ValueError("a copy queue cannot run kernels")

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        # The engine moves whole words, which is faster, only if the size is a multiple of one too.
        ragged = size % WORD_BYTES
        parts = [*chunks(size - ragged, self._longest_transfer), *([(size - ragged, ragged)] if ragged else [])]
        for offset, length in parts:
            self.emit_with(sdma.copy(length), displaced(source, offset), displaced(destination, offset))

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        for offset, length in chunks(size, self._longest_transfer):
            self.emit_with(sdma.fill(length, pattern), displaced(destination, offset))

    def barrier(self) -> None:
        self.emit(sdma.DRAIN)

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.emit(self._fences.wait(signal, value))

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
        self._longest_transfer = card.generation.max_sdma_bytes
        self.longest_whole_push = self.ring.size // PIECES_PER_RING
        self._wake_host = self._fences.wake_host(channel.interrupt)

    def encoder(self, stream: Stream) -> Encoder:
        return CopyEncoder(stream, self.ring.size // PIECES_PER_RING, self._fences, self._longest_transfer)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, CopyEncoder)
        view, prologue = commands.view(), self._fences.see_all_writes
        ending = self._fences.signal(self.timeline.address, value) + self._wake_host
        if self.tracing:
            self.log(f"submission {value}", trace.sdma_lines(prologue + view + ending))
        if len(encoder.pieces) <= 1:
            self._send(prologue + view + ending)
        else:
            pieces: list[bytes | memoryview] = [prologue, *(view[start:end] for start, end in encoder.pieces)]
            spare = 2 * len(ending)  # with its padding, at worst
            self.stream(pieces, lambda piece: self._send(piece, spare), lambda: self._send(ending))

    def _send(self, packets: bytes | memoryview, spare: int = 0) -> None:
        ring = self.ring
        # No packet crosses the end of the ring: zeros, which are NOPs, fill the gap.
        padding = ring.bytes_before_wrap if len(packets) > ring.bytes_before_wrap else 0
        self.await_room(padding + len(packets) + spare)
        ring.write(bytes(padding) + packets if padding else packets)
        self.ring_doorbell()
