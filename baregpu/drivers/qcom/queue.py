"""A queue. Its ring holds each submission's last packets, which raise the timeline; KGSL has the real ringbuffer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.drivers.qcom import pm4, sysfs, trace
from baregpu.drivers.qcom.context import MAX_OUTSTANDING, Context, IndirectBuffer
from baregpu.drivers.qcom.encoder import QcomEncoder
from baregpu.hcq import epochs, silent_faults
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.dependencies import Wait
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.queue import Queue, QueueKind, Submission
from baregpu.hcq.ring import Ring
from baregpu.hcq.stream import Stream
from baregpu.host.clock import FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS

if TYPE_CHECKING:
    from baregpu.drivers.qcom.device import QcomDevice

ENTRY_BYTES = 128
"""A power of two, so that no entry wraps around."""
MAX_BUFFERS = 64
"""Of one command, beyond the pieces of its last stretch. Each takes 4 of the 8,192 words of KGSL's ringbuffer, where 15
commands may lie. One that needed half of it could wait for room for ever (adreno_ringbuffer_allocspace)."""
REMEMBERED = 2 * MAX_OUTSTANDING
MAX_SUSPECTS = 4
"""The most kernels that an error names."""


class _Job(NamedTuple):
    value: int
    waits: list[Wait]
    stretches: list[list[IndirectBuffer]]
    """What runs at once, and what runs after each wait."""
    has_timestamps: bool


class QcomQueue(Queue):
    device: QcomDevice

    def __init__(self, device: QcomDevice, kind: QueueKind, ring_bytes: int) -> None:
        super().__init__(device, kind)
        self.timeline = epochs.EpochSignal(device, f"{kind} timeline")
        self._memory = device.alloc(ring_bytes, host=True, name=f"{kind} ring")
        self.ring = Ring(self._memory.view())
        self._tracing = settings.debugging("packets")
        self._jobs: dict[int, _Job] = {}
        """By their place in the ring. One counts only once the ring has been written beyond it."""
        self._next = (0, 0)
        """The place and the stretch that KGSL gets next."""
        self._commands = [(0, 0)] * REMEMBERED
        """Recent timeline values, each with the number of the context's command that stores it."""

    def encoder(self, stream: Stream) -> Encoder:
        return QcomEncoder(stream, self.device)

    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        recording = self.in_flight[-1].recording
        assert isinstance(encoder, QcomEncoder) and recording is not None
        timeline, entry = self.timeline.address, pm4.DRAIN
        if value <= epochs.LOW_WORD:
            entry += pm4.flush_then_write(timeline, value)
        else:
            entry += b"".join(pm4.release(timeline + offset, stored) for offset, stored in epochs.stores(value))
        self.make_room(ENTRY_BYTES)
        stretches = [[(commands.address + start, size) for start, size in pieces] for pieces in encoder.stretches]
        stretches[-1].append((self._memory.address + self.ring.written % self.ring.size, len(entry)))
        self._jobs[self.ring.written] = _Job(value, recording.awaited, stretches, encoder.has_timestamps)
        if self._tracing:
            lines = trace.submission(commands.view(), encoder.stretches, recording.awaited, entry)
            settings.log(
                "packets", "\n    ".join([f"{self.device.name} {self.kind} queue, submission {value}:", *lines])
            )
        self.ring.write(entry.ljust(ENTRY_BYTES, b"\0"))
        self.ring_doorbell()

    def ring_doorbell(self) -> None:
        self.device.feeder.feed()

    # The feeder calls these with its lock held.

    def holds_work(self) -> bool:
        return self._next[0] < self.ring.written

    def holds_timestamps(self) -> bool:
        return self.holds_work() and self._jobs[self._next[0]].has_timestamps

    def issue(self, context: Context) -> bool:
        """Give KGSL as much of the oldest held submission as can run. False if that is nothing."""
        place, first = self._next
        job, stretch = self._jobs[place], first
        buffers: list[IndirectBuffer] = []
        while stretch < len(job.stretches) and len(buffers) < MAX_BUFFERS:
            if stretch and job.waits[stretch - 1][0].value < job.waits[stretch - 1][1]:
                break
            buffers += job.stretches[stretch]
            stretch += 1
        ends = stretch == len(job.stretches)
        command = self.device.feeder.command(context, buffers) if buffers else None
        # One statement without a call, so that Ctrl-C can neither lose the command nor repeat it.
        context.pending, self._next = command, ((place + ENTRY_BYTES, 0) if ends else (place, stretch))
        context.send()
        if ends:
            self._commands[job.value % REMEMBERED] = job.value, context.issued
            del self._jobs[place]
        return stretch > first

    def drop_held_work(self) -> None:
        self.ring = Ring(self._memory.view())
        self._jobs, self._next = {}, (0, 0)

    # Waiting and failure.

    def sleep(self, value: int, seconds: float) -> None:
        feeder, pause = self.device.feeder, FIRST_PAUSE_SECONDS
        while (context := feeder.context) is not None and self.timeline.load() < value:
            issued, command = self._commands[value % REMEMBERED]
            if issued == value:
                context.wait(command, seconds)
                return
            if seconds <= 0:
                return
            self.device.host.clock.sleep(pause)
            feeder.feed()
            seconds, pause = seconds - pause, min(2 * pause, LONGEST_PAUSE_SECONDS)

    def wait_for(self, value: int, timeout: float | None = None) -> None:
        super().wait_for(value, timeout)
        if self.device.page_faults.address is not None:
            self.device.check_fault()

    def retirable(self) -> int:
        """Work that has met a page fault still ends. It stays in flight, to be failed."""
        reached = self.timeline.load()
        due = self.in_flight and self.in_flight[0].value <= reached
        return 0 if due and self.device.page_faults.poll() else reached

    def unfinished(self) -> list[Submission]:
        return super().unfinished() if self.device.page_faults.address is None else list(self.in_flight.copy())

    def fail_unfinished(self, cause: Error) -> bool:
        """A recovery forgets page faults, so it must not pass over one that nobody has seen yet."""
        with self.lock:
            if self.device.page_faults.poll():
                for submission in self.unfinished():
                    silent_faults.spoil(submission, cause)
            return super().fail_unfinished(cause)

    def running_kernels(self) -> list[str]:
        """After a page fault, the GPU has usually gone on to others than the one that is to blame."""
        device = self.device
        if device.page_faults.address is not None and not sysfs.halts_on_page_fault(device.host):
            return self.issued_kernels() if device.count_suspects() <= MAX_SUSPECTS else []
        return self.kernels_reached_by(super().unfinished())

    def issued_kernels(self) -> list[str]:
        """Those of the work in flight that KGSL has been given, wholly or in part."""
        place, stretch = self._next
        started = (each.recording for each in self.in_flight.copy() if each.ring_start < place + bool(stretch))
        names = (kernel.name for each in started if each for phase in each.phases for kernel in phase)
        return list(dict.fromkeys(names))

    def stop(self) -> None:
        self.device.feeder.stop()
        self.device.page_faults.forget()

    def restart(self) -> None:
        self.device.feeder.restart()
