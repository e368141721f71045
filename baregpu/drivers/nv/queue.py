"""Queues. A submission is two GPFIFO entries: its commands, and a short tail that signals the timeline."""

import struct

from baregpu.autogen import nv_c7c0 as compute
from baregpu.autogen import nv_c56f as host
from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.core.units import format_bytes
from baregpu.drivers.nv import methods
from baregpu.drivers.nv.encoder import ComputeEncoder, CopyEncoder
from baregpu.drivers.nv.local_memory import LocalMemory
from baregpu.drivers.nv.methods import COMPUTE, COPY, call, gpfifo_entries, halves
from baregpu.drivers.nv.qmd import qmd_format
from baregpu.drivers.nv.transport import GPFIFO_ENTRY_BYTES, LOCAL_WINDOW, SHARED_WINDOW, Card, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Stream

SPIN_SECONDS = 100e-6
"""Short work ends sooner than an interrupt could wake a thread."""
TAIL = struct.Struct(f"{methods.SEMAPHORE.format}{len(methods.WAKE_HOST)}s")


class NvQueue(Queue):
    def __init__(self, device: Device, kind: QueueKind, card: Card, channel: Channel) -> None:
        super().__init__(device, kind)
        self.card = card
        self.channel = channel
        self.ring = Ring(channel.ring)
        self._tracing = settings.debugging("packets")
        # One for each entry of the ring, which no more submissions than that can be in.
        self._tails = device.alloc(self.ring.size // GPFIFO_ENTRY_BYTES * TAIL.size, host=True, name="tails")
        self._tail_bytes = self._tails.view()
        self._local: LocalMemory | None = None
        self._state = self._write_state()
        self._state_sent = False

    def encoder(self, stream: Stream) -> Encoder:
        return (
            ComputeEncoder(stream, qmd_format(self.card.generation)) if self.kind == "compute" else CopyEncoder(stream)
        )

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, CopyEncoder)
        if encoder.local_bytes:
            self._reserve_local_memory(encoder.local_bytes)
        entries = gpfifo_entries(commands.address, commands.nbytes)
        if not self._state_sent:
            entries = gpfifo_entries(self._state.address, self._state.nbytes) + entries
            self.in_flight[-1].keep(self._state)
        tail = value * TAIL.size % self._tails.nbytes
        entries += gpfifo_entries(self._tails.address + tail, TAIL.size)
        if len(entries) > self.ring.size // 3:
            raise Error(f"{format_bytes(commands.nbytes)} of commands are too many for one submission; split them")
        self.make_room(len(entries))
        signal = (methods.SEMAPHORE_HEADER, self.timeline.address, value, methods.RELEASE)
        TAIL.pack_into(self._tail_bytes, tail, *signal, methods.WAKE_HOST)
        if self._tracing:
            self._trace(
                value, [*([] if self._state_sent else [self._state]), commands, self._tails[tail:][: TAIL.size]]
            )
        self.ring.write(entries)
        self._state_sent = True
        self.ring_doorbell()

    def ring_doorbell(self) -> None:
        self.channel.publish(self.ring.written)

    def sleep(self, value: int, seconds: float) -> None:
        timeline = self.timeline
        if not self.spin(value, min(SPIN_SECONDS, seconds)):
            self.channel.sleep(lambda: timeline.value >= value, seconds)

    def stop(self) -> None:
        self.channel.stop()

    def restart(self) -> None:
        self.channel.start()
        self.ring = Ring(self.channel.ring)
        self._state_sent = False

    def _reserve_local_memory(self, bytes_per_thread: int) -> None:
        """Recorded commands never name it, so it can be replaced while they exist."""
        if self._local is None or self._local.bytes_per_thread < bytes_per_thread:
            local = LocalMemory(self.device, self.card, bytes_per_thread)
            state = self._write_state(local)
            self._state_sent, self._state, self._local = False, state, local
        self.in_flight[-1].keep(self._local)

    def _write_state(self, local: LocalMemory | None = None) -> Buffer:
        """A pushbuffer that sets up a fresh channel."""
        generation = self.card.generation
        words = call(COPY, host.SET_OBJECT, generation.copy_class)
        if self.kind == "compute":
            words += call(COMPUTE, host.SET_OBJECT, generation.compute_class)
            words += call(COMPUTE, compute.SET_SHADER_SHARED_MEMORY_WINDOW_A, *halves(SHARED_WINDOW))
            words += call(COMPUTE, compute.SET_SHADER_LOCAL_MEMORY_WINDOW_A, *halves(LOCAL_WINDOW))
            words += local.methods if local else b""
        state = self.device.alloc(len(words), host=True, name="channel state")
        state.view()[:] = words
        return state

    def _trace(self, value: int, pushbuffers: list[Buffer]) -> None:
        from baregpu.drivers.nv.trace import method_lines

        lines = [line for buffer in pushbuffers for line in method_lines(buffer, self.card.generation)]
        settings.log("packets", "\n    ".join([f"{self.device.name} {self.kind} queue, submission {value}:", *lines]))
