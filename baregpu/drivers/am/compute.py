"""The compute queue: commands stay in an indirect buffer, which a short ring entry calls."""

from collections.abc import Callable, Sequence

from baregpu.core.errors import Error
from baregpu.core.image import Dim3
from baregpu.core.units import GpuAddress, format_bytes
from baregpu.drivers.am import pm4, trace
from baregpu.drivers.am.packets import PacketEncoder
from baregpu.drivers.am.pm4_kernel import Launch, Pm4Kernel
from baregpu.drivers.am.queue import AmdQueue
from baregpu.drivers.am.scratch import Scratch
from baregpu.drivers.am.transport import Card, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder, Kernel, chunks
from baregpu.hcq.stream import Operand, Stream, displaced

USER_DATA_REGISTERS = 16


class ComputeEncoder(PacketEncoder):
    def __init__(self, stream: Stream, queue: "ComputeQueue") -> None:
        super().__init__(stream, pm4.MAX_IB_BYTES)
        self.scratch_bytes_per_wave = 0
        self._queue = queue
        self._launch: Launch | None = None

    def dispatch(self, kernel: Kernel, args: Sequence[Operand | bytes], grid: Dim3, block: Dim3, shared: int) -> None:
        assert isinstance(kernel, Pm4Kernel)
        launch = kernel.launch(block, shared)
        if self._launch is None:
            self.emit(self._queue.dispatch_defaults)
        if launch is not self._launch:
            self.emit(launch.registers)
            self._launch = launch
            self.scratch_bytes_per_wave = max(self.scratch_bytes_per_wave, kernel.scratch_bytes_per_wave)
        pointers = kernel.place_inputs(self.stream, args, grid, block, shared)
        start = self.emit(kernel.user_data + pm4.DISPATCH(*grid, kernel.initiator))
        for offset, pointer in pointers:
            self.stream.commands.place(start + offset, pointer, 8)

    def copy(self, destination: Operand, source: Operand, size: int) -> None:
        self._dma(destination, lambda offset: displaced(source, offset), size, fill=False)

    def fill(self, destination: Operand, pattern: int, size: int) -> None:
        self._dma(destination, lambda _: pattern, size, fill=True)

    def _dma(self, destination: Operand, source_at: Callable[[int], Operand], size: int, fill: bool) -> None:
        self.emit(self._queue.coherence.before_dma)
        for offset, length in chunks(size, self._queue.card.generation.max_cp_dma_bytes):
            packet = pm4.dma(length, fill=fill, last=offset + length == size)
            self.emit_with(packet, source_at(offset), displaced(destination, offset))
        self.emit(self._queue.coherence.after_dma)

    def barrier(self) -> None:
        self.emit(self._queue.coherence.barrier)

    def wait(self, signal: GpuAddress, value: int) -> None:
        self.emit(self._queue.coherence.wait(signal, value))

    def signal(self, signal: GpuAddress, value: int) -> None:
        self.emit(self._queue.coherence.signal(signal, value))

    def timestamp(self, address: GpuAddress) -> None:
        self.emit(pm4.timestamp(address))

    def mark(self, address: GpuAddress, value: int) -> None:
        self.emit(pm4.write_word(address, value))

    def end_piece(self) -> None:
        content = self.stream.commands.content
        content += pm4.nop(-len(content) % pm4.IB_ALIGNMENT_BYTES)

    def finish(self) -> None:
        super().finish()
        self.calls = [(start, pm4.call(end - start)) for start, end in self.pieces]
        self._queue.reserve_scratch(self.scratch_bytes_per_wave)


class ComputeQueue(AmdQueue):
    def __init__(self, device: Device, card: Card, channel: Channel) -> None:
        super().__init__(device, "compute", channel)
        self.card = card
        generation = card.generation
        self.coherence = pm4.Coherence(generation)
        # The previous submission's signal does not hold the queue up, so its kernels may still be running.
        self._prologue = pm4.WAIT_FOR_KERNELS + self.coherence.see_all_writes
        self.dispatch_defaults = (
            pm4.set_registers(generation, "COMPUTE_START_X", 0, 0, 0)
            + pm4.set_registers(generation, "COMPUTE_RESTART_X", 0, 0, 0)
            + pm4.set_registers(generation, "COMPUTE_RESOURCE_LIMITS", 0)
            # Compilers for gfx11 ask for more of these than they use.
            + pm4.set_registers(generation, "COMPUTE_USER_DATA_0", *[0] * USER_DATA_REGISTERS)
        )
        self._wake_host = pm4.wake_host(channel.interrupt)
        self._scratch: Scratch | None = None

    def encoder(self, stream: Stream) -> Encoder:
        return ComputeEncoder(stream, self)

    def reserve_scratch(self, bytes_per_wave: int) -> None:
        """Recorded commands never name the scratch memory, so it can be replaced while they exist."""
        if bytes_per_wave:
            with self.lock:
                if self._scratch is None or self._scratch.bytes_per_wave < bytes_per_wave:
                    self._scratch = Scratch(self.device, self.card, bytes_per_wave)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, ComputeEncoder)
        entry = self._prologue
        if encoder.scratch_bytes_per_wave:
            assert self._scratch is not None
            entry += self._scratch.registers
            self.in_flight[-1].keep(self._scratch)
        for offset, call in encoder.calls:
            entry += call(commands.address + offset)
        entry += self.coherence.signal(self.timeline.address, value) + self._wake_host
        if len(entry) > self.ring.size // 3:
            raise Error(f"{format_bytes(commands.nbytes)} of commands are too many for one submission; split them")
        if self.tracing:
            self.log(f"submission {value}, ring", trace.pm4_lines(entry, self.card.generation))
            self.log(f"commands at {commands.address:#x}", trace.pm4_lines(commands.view(), self.card.generation))
        self.make_room(len(entry))
        self.ring.write(entry)
        self.ring_doorbell()
