"""Queues. A submission is two GPFIFO entries: its commands, and a short tail that signals the timeline."""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING

from baregpu.autogen import nv_c7c0 as compute
from baregpu.autogen import nv_c56f as host
from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.core.units import format_bytes
from baregpu.drivers.nv.compute import ComputeEncoder
from baregpu.drivers.nv.encoder import CopyEncoder
from baregpu.drivers.nv.local_memory import LocalMemory
from baregpu.drivers.nv.methods import (
    COMPUTE,
    COPY,
    RELEASE,
    SEMAPHORE,
    SEMAPHORE_HEADER,
    WAKE_HOST,
    call,
    gpfifo_entries,
    halves,
)
from baregpu.drivers.nv.transport import GPFIFO_ENTRY_BYTES, LOCAL_WINDOW, SHARED_WINDOW, Channel
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Stream
from baregpu.native.spin import spinner

if TYPE_CHECKING:
    from baregpu.drivers.nv.device import NvDevice

SPIN_SECONDS = 2e-3
"""An interrupt wakes a thread up to 100 µs late, which only a longer wait than this can afford."""
TAIL = struct.Struct(f"{SEMAPHORE.format}{len(WAKE_HOST)}s")


class NvQueue(Queue):
    device: NvDevice

    def __init__(self, device: NvDevice, kind: QueueKind, channel: Channel) -> None:
        super().__init__(device, kind)
        self.channel = channel
        self.ring = Ring(channel.ring)
        self._tracing = settings.debugging("packets")
        self._spin = functools.partial(spinner(), self.timeline.buffer.cpu_address or 0)
        # One for each entry of the ring, which no more submissions than that can be in.
        self._tails = device.alloc(self.ring.size // GPFIFO_ENTRY_BYTES * TAIL.size, host=True, name="tails")
        self._tail_bytes = self._tails.view()
        self._local: LocalMemory | None = None
        self._state = self._write_state()
        self._state_sent = False

    def encoder(self, stream: Stream) -> Encoder:
        return ComputeEncoder(stream, self) if self.kind == "compute" else CopyEncoder(stream)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        assert isinstance(encoder, CopyEncoder)
        if encoder.local_bytes:
            self.in_flight[-1].keep(self.reserve_local_memory(encoder.local_bytes))
        ring, tail = self.ring, value * TAIL.size % self._tails.nbytes
        entries = gpfifo_entries(commands.address, commands.nbytes) + gpfifo_entries(
            self._tails.address + tail, TAIL.size
        )
        if not self._state_sent:
            entries = gpfifo_entries(self._state.address, self._state.nbytes) + entries
            self.in_flight[-1].keep(self._state)
        if len(entries) > ring.size // 3:
            raise Error(f"{format_bytes(commands.nbytes)} of commands are too many for one submission; split them")
        self.make_room(len(entries))
        TAIL.pack_into(self._tail_bytes, tail, SEMAPHORE_HEADER, self.timeline.address, value, RELEASE, WAKE_HOST)
        if self._tracing:
            self._trace(value, commands, encoder, self._tails[tail : tail + TAIL.size])
        ring.write(entries)
        self._state_sent = True
        self.channel.publish(ring.written)

    def ring_doorbell(self) -> None:
        self.channel.publish(self.ring.written)

    def sleep(self, value: int, seconds: float) -> None:
        if not self._spin(value, int(min(SPIN_SECONDS, seconds) * 1e9)):
            self.channel.sleep(lambda: self.timeline.value >= value, seconds - SPIN_SECONDS)

    def stop(self) -> None:
        self.channel.stop()

    def restart(self) -> None:
        self.channel.start()
        self.ring = Ring(self.channel.ring)
        self._state_sent = False

    def reserve_local_memory(self, bytes_per_thread: int) -> LocalMemory:
        """Recorded commands never name it, so it can be replaced or dropped while they exist."""
        with self.lock:
            local = self._local
            if local is None or local.bytes_per_thread < bytes_per_thread:
                local = LocalMemory(self.device, self.device.card, bytes_per_thread)
                self._state_sent, self._state, self._local = False, self._write_state(local), local
            return local

    def drop_local_memory(self) -> None:
        """Queued work keeps what it uses."""
        self._local = None

    def _write_state(self, local: LocalMemory | None = None) -> Buffer:
        """A pushbuffer that sets up a fresh channel."""
        generation = self.device.card.generation
        words = call(COPY, host.SET_OBJECT, generation.copy_class)
        if self.kind == "compute":
            words += call(COMPUTE, host.SET_OBJECT, generation.compute_class)
            words += call(COMPUTE, compute.SET_SHADER_SHARED_MEMORY_WINDOW_A, *halves(SHARED_WINDOW))
            words += call(COMPUTE, compute.SET_SHADER_LOCAL_MEMORY_WINDOW_A, *halves(LOCAL_WINDOW))
            words += local.methods if local else b""
        state = self.device.alloc(len(words), host=True, name="channel state")
        state.view()[:] = words
        return state

    def _trace(self, value: int, commands: Buffer, encoder: CopyEncoder, tail: Buffer) -> None:
        from baregpu.drivers.nv import trace

        generation = self.device.card.generation
        pushbuffers = [commands, tail] if self._state_sent else [self._state, commands, tail]
        lines = [line for pushbuffer in pushbuffers for line in trace.method_lines(pushbuffer, generation)]
        lines += trace.qmd_lines(commands, encoder.qmd_offsets, generation)
        settings.log("packets", "\n    ".join([f"{self.device.name} {self.kind} queue, submission {value}:", *lines]))
