"""The compute queue of a card with several XCCs. AQL has no indirect calls, so commands are copied into the ring."""

import bisect
from collections.abc import Callable, Sequence

from baregpu.autogen import hsa
from baregpu.core.image import Dim3
from baregpu.core.units import GpuAddress
from baregpu.drivers.am import aql, pm4, trace
from baregpu.drivers.am.kernel import KERNARG_ADDRESS, AmdKernel
from baregpu.drivers.am.queue import PIECES_PER_RING, AmdQueue
from baregpu.drivers.am.scratch import Scratch
from baregpu.drivers.am.transport import Card, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.signal import Word
from baregpu.hcq.stream import Operand, Stream, displaced

ENDING_BYTES = 2 * aql.PACKET_BYTES
"""In the ring: the packet that publishes a submission's writes, and the one that calls its signal."""
SIGNAL_SLOT_BYTES = 256
SPARE_BYTES = 2 * aql.PACKET_BYTES
"""A packet's PM4 is surely over only once the queue has passed the next packet too, which waits for it."""
AFTER_OTHERS = aql.BARRIER | aql.ACQUIRE_SYSTEM
"""The header's bits at the start of a submission, and after a wait."""


class AqlEncoder(Encoder):
    """Each command that writes ends with a release, since a later one's fence would not wait for it."""

    def __init__(self, stream: Stream, queue: "AqlQueue") -> None:
        super().__init__(stream)
        self.scratch_bytes_per_wave = 0
        self.phase_starts: list[int] = []
        self._queue = queue
        self._order = AFTER_OTHERS
        """What the next packet's header needs."""

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, AmdKernel)
        self.scratch_bytes_per_wave = max(self.scratch_bytes_per_wave, kernel.scratch_bytes_per_wave)
        arguments = kernel.place_arguments(self.stream, args, grid, block, shared)
        packet = kernel.dispatch_packet(grid, block, shared)
        packet.header = hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH | self._take_order() | aql.RELEASE_AGENT
        self._emit(bytes(packet), KERNARG_ADDRESS, arguments)

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        self._dma(destination, lambda offset: displaced(source, offset), size, fill=False)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self._dma(destination, lambda _: pattern, size, fill=True)

    def _dma(self, destination: Operand, source_at: Callable[[int], Operand], size: int, fill: bool) -> None:
        parts = list(chunks(size, self._queue.card.generation.max_cp_dma_bytes))
        templates = [pm4.dma(length, fill=fill, last=offset + length == size) for offset, length in parts]
        packets = [aql.once(template(0, 0)) for template in templates]
        end = self._call(self._take_order() | aql.RELEASE_AGENT, b"".join(packets))
        for (offset, _), template, packet in zip(parts, templates, packets, strict=True):
            end += len(packet)
            operands = source_at(offset), displaced(destination, offset)
            for place, operand in zip(template.offsets, operands, strict=True):
                self.stream.data.place(end - template.nbytes + place, operand, 8)

    def barrier(self) -> None:
        self._order |= aql.BARRIER

    def wait(self, signal: GpuAddress, value: int) -> None:
        self._call(self._take_order(), pm4.poll(signal, value) + aql.SEE_ALL_WRITES)
        self._order = AFTER_OTHERS

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.stream.commands.content += aql.PUBLISH_WRITES
        self._call(aql.BARRIER, aql.signal(signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self._call(aql.BARRIER, aql.timestamp(address))

    def mark(self, address: GpuAddress, value: int) -> None:
        """It would cost a packet, and the read index tells as much."""
        self.phase_starts.append(len(self.stream.commands.content))

    def finish(self) -> None:
        self._queue.reserve_scratch(self.scratch_bytes_per_wave)

    def _take_order(self) -> int:
        order, self._order = self._order, aql.ACQUIRE_AGENT
        return order

    def _call(self, header: int, packets: bytes) -> int:
        """Returns where in the data section the PM4 lies."""
        packets += pm4.nop(-len(packets) % pm4.IB_ALIGNMENT_BYTES)
        start = self.stream.data.reserve(0, pm4.IB_ALIGNMENT_BYTES)
        self.stream.data.content += packets
        self._emit(aql.call(header, 0, len(packets)), aql.JUMP_ADDRESS, self.stream.data_address(start))
        return start

    def _emit(self, packet: bytes, offset: int, pointer: Operand) -> None:
        commands = self.stream.commands
        commands.content += packet
        commands.place(len(commands.content) - len(packet) + offset, pointer, 8)


class _Phase(Word):
    """How many barriers the oldest unfinished submission has passed, by the queue's read index."""

    def __init__(self, queue: "AqlQueue") -> None:
        super().__init__(queue.device, "compute progress")
        self._queue = queue

    def load(self) -> int:
        for submission in self._queue.unfinished()[:1]:
            if (recording := submission.recording) and isinstance(recording.encoder, AqlEncoder):
                offset = self._queue.channel.fetched() - submission.ring_start - aql.PACKET_BYTES
                return max(bisect.bisect_right(recording.encoder.phase_starts, offset) - 1, 0)
        return 0


class _Prologue:
    """The packet that starts a submission, and the memory that it needs."""

    def __init__(self, device: Device, channel: Channel, scratch: Scratch | None) -> None:
        self.scratch = scratch
        packets = (aql.use_scratch(channel.descriptor, scratch) if scratch else b"") + aql.SEE_ALL_WRITES
        packets += pm4.nop(-len(packets) % pm4.IB_ALIGNMENT_BYTES)
        self.buffer = device.alloc(len(packets), host=True, name="compute prologue")
        self.buffer.view()[:] = packets
        self.packet = aql.call(AFTER_OTHERS, self.buffer.address, len(packets))


class AqlQueue(AmdQueue):
    def __init__(self, device: Device, card: Card, channel: Channel) -> None:
        super().__init__(device, "compute", channel)
        self.card = card
        self.phase = _Phase(self)
        self.longest_whole_push = self.ring.size - 2 * aql.PACKET_BYTES - ENDING_BYTES - SPARE_BYTES
        self._prologue = self._scratch_prologue = _Prologue(device, channel, None)
        # PM4 cannot lie in the ring, so each place where a submission can end has a slot here for its signal.
        self._signals = device.alloc(self.ring.size // ENDING_BYTES * SIGNAL_SLOT_BYTES, host=True, name="signals")
        self._signal_bytes = self._signals.view()

    def encoder(self, stream: Stream) -> Encoder:
        return AqlEncoder(stream, self)

    def reserve_scratch(self, bytes_per_wave: int) -> None:
        """Recorded commands never name the scratch memory, so it can be replaced while they exist."""
        if bytes_per_wave:
            with self.lock:
                scratch = self._scratch_prologue.scratch
                if scratch is None or scratch.bytes_per_wave < bytes_per_wave:
                    scratch = Scratch(self.device, self.card, bytes_per_wave)
                    self._scratch_prologue = _Prologue(self.device, self.channel, scratch)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, AqlEncoder)
        prologue = self._prologue
        if encoder.scratch_bytes_per_wave:
            prologue = self._scratch_prologue
            self.in_flight[-1].keep(prologue)
        packets = prologue.packet + commands.view()
        if self.tracing:
            block = commands.allocation.live_block()  # It holds the data section too.
            sources = [prologue.buffer, Buffer(commands.allocation, block.address, block.size)]
            self.log(f"submission {value}", trace.aql_lines(packets, sources, self.card.generation))
        if len(packets) + ENDING_BYTES + SPARE_BYTES < self.ring.size:
            self._send(packets, value)
        else:
            view = memoryview(packets)
            pieces = [
                view[start : start + size] for start, size in chunks(len(view), self.ring.size // PIECES_PER_RING)
            ]
            self.stream(pieces, self._send, lambda: self._send(b"", value))

    def _send(self, packets: bytes | memoryview, value: int | None = None) -> None:
        """With a value, the submission ends. There is always room left for that."""
        ring = self.ring
        self.await_room(len(packets) + ENDING_BYTES + SPARE_BYTES)
        if value is not None:
            slot = (ring.written + len(packets)) % ring.size // ENDING_BYTES * SIGNAL_SLOT_BYTES
            signal = aql.signal(self.timeline.address, value, self.channel.interrupt)
            signal += pm4.nop(-len(signal) % pm4.IB_ALIGNMENT_BYTES)
            self._signal_bytes[slot : slot + len(signal)] = signal
            packets = b"".join(
                [packets, aql.PUBLISH_WRITES, aql.call(aql.BARRIER, self._signals.address + slot, len(signal))]
            )
        ring.write(packets)
        self.ring_doorbell()
