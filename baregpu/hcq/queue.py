"""Queues: submissions run in order, and each ends by raising the queue's timeline to its own value."""

from __future__ import annotations

import copy
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from baregpu.core.errors import DeviceTimeout, Error
from baregpu.hcq import silent_faults, watch
from baregpu.hcq.buffer import Allocation, Buffer
from baregpu.hcq.dependencies import failure_behind, open_waits, upstream
from baregpu.hcq.encoder import Encoder
from baregpu.hcq.recording import Recording
from baregpu.hcq.ring import Ring
from baregpu.hcq.signal import Lost, Signal, Word
from baregpu.hcq.stream import Stream
from baregpu.native.fence import memory_fence

if TYPE_CHECKING:
    from baregpu.hcq.device import Device

QueueKind = Literal["compute", "copy"]


class Submission:
    """Queued work. It holds all that the work uses until the work is over."""

    __slots__ = ("bindings", "failure", "kept", "queue", "recording", "ring_start", "value")

    def __init__(self, queue: Queue, value: int, recording: Recording, bindings: Sequence[Buffer | int]) -> None:
        self.queue = queue
        self.value = value
        self.recording: Recording | None = recording
        self.bindings = bindings
        self.kept: tuple[object, ...] = ()
        self.ring_start = queue.ring.written
        self.failure: Error | None = None

    def wait(self, timeout: float | None = None) -> None:
        """Block until the work is done.

        After `timeout` seconds without progress, all work queued on the device is cancelled and
        DeviceTimeout is raised.
        """
        if timeout is not None:
            self.queue.device.timeout(timeout)
        if self.failure is None:
            self.queue.wait_for(self.value, timeout)
        if self.failure is not None:
            silent_faults.recover_from(self.failure)
            self.queue.device.await_recovery()
            raise copy.copy(self.failure)
        memory_fence()  # The caller may go on to read pinned memory.
        self.queue.device.host.buffers.check()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        done = self.failure is not None or self.queue.timeline.value >= self.value or not self.queue.device.healthy()
        memory_fence()
        return done

    def uses(self, allocation: Allocation) -> bool:
        recording = self.recording
        return (recording is not None and allocation in recording.allocations) or any(
            not isinstance(value, int) and value.allocation is allocation for value in self.bindings
        )

    def inherit_fault(self) -> None:
        """Once it has ended: fail if work that it waited for has faulted."""
        waits = self.recording.awaited if self.recording and self.failure is None else ()
        if waits and (cause := silent_faults.behind(waits)):
            silent_faults.spoil(self, cause)

    def keep(self, thing: object) -> None:
        self.kept += (thing,)

    def release(self) -> None:
        self.recording, self.bindings, self.kept = None, (), ()


class Queue(ABC):
    ring: Ring
    """Set by the driver, at creation and again at each `restart`."""
    longest_whole_push: int | None = None
    """If the ring holds the commands themselves: beyond this many bytes, `push` may wait for their first part."""

    def __init__(self, device: Device, kind: QueueKind) -> None:
        self.device = device
        self.kind = kind
        self.name: str = kind
        self.timeline = Signal(device, f"{kind} timeline")
        self.phase = Word(device, f"{kind} progress")
        self.submitted = 0
        self.in_flight: deque[Submission] = deque()
        self.lock = threading.RLock()
        """Held while submitting, also through back-pressure. Waiting never takes it."""
        self._retiring = threading.Lock()

    @abstractmethod
    def encoder(self, stream: Stream) -> Encoder: ...

    @abstractmethod
    def push(self, commands: Buffer, encoder: Encoder, value: int) -> None:
        """Call `make_room`, write the ring, and ring the doorbell. Called with `lock` held.

        The ring calls `commands` (host memory; perhaps empty), which must see all that earlier submissions, the host
        and finished work on other queues wrote, code included. It then signals the timeline with `value`, as
        `Encoder.signal` would, and wakes `sleep`. `encoder` is the one that wrote the commands.
        """

    @abstractmethod
    def ring_doorbell(self) -> None:
        """Tell the device of all that the ring holds. Doing so twice is harmless."""

    @abstractmethod
    def sleep(self, value: int, seconds: float) -> None:
        """Block, without the GIL, until the timeline reaches `value` or `seconds` pass. May return early.

        Several threads may sleep at once, and none may miss its wake-up.
        """

    @abstractmethod
    def stop(self) -> None:
        """Abandon all queued work, so that it touches no memory after this returns. If that fails, raise Error."""

    @abstractmethod
    def restart(self) -> None:
        """After `stop`: start again with an empty ring. The timeline already holds `submitted`."""

    def submit(self, recording: Recording, bindings: Sequence[Buffer | int] = ()) -> Submission:
        """The caller has checked `bindings`, and does not change them afterwards."""
        if (watcher := watch.current) is not None and recording.watched:
            return watcher.submit(self, recording, bindings)
        device = self.device
        if device.may_wait_in_vain:
            device.cancel_vain_waits()
        while True:
            if device.failure is not None:
                device.check_usable()
            with self.lock:
                if device.failure is not None:
                    continue
                self.retire()
                instance = recording.instantiate(bindings)
                if silent_faults.devices:
                    for signal in recording.signalled:
                        signal.spoiled = None
                submission = Submission(self, self.submitted + 1, recording, bindings)
                ring, last_used = self.ring, instance.last_used
                try:
                    # Noted first, so that neither Ctrl-C nor another thread's `free` can leave the device with
                    # work whose memory we think is free.
                    self.in_flight.append(submission)
                    self.submitted = instance.last_used = submission.value
                    if recording.frees_seen != device.frees:
                        recording.check_buffers()
                    self.push(instance.commands, recording.encoder, submission.value)
                except BaseException:
                    if ring is self.ring and self._withdraw(submission):
                        instance.last_used = last_used
                    raise
                return submission

    def _withdraw(self, submission: Submission) -> bool:
        """After an interrupted `push`: forget the submission, or, if it has reached the ring, see that it runs."""
        if self.ring.written != submission.ring_start:
            if self.device.failure is None:
                self.ring_doorbell()
            return False
        if submission.failure is not None:
            return False
        with self._retiring:
            if self.in_flight and self.in_flight[-1] is submission:
                self.in_flight.pop()
        self.submitted = submission.value - 1
        return True

    def make_room(self, size: int) -> None:
        """Back-pressure: block until `size` bytes fit the ring. `size` is at most a third of the ring."""
        while self.ring.room < size:
            oldest = self.in_flight[0]
            # Other threads retire too, and may have left only the submission that is being pushed.
            if self.ring.room < size:
                self.wait_for(oldest.value)

    def wait_for(self, value: int, timeout: float | None = None) -> None:
        timeline = self.timeline
        if timeline.value < value:
            # `submitted` falls below `value` if the thread that was submitting it gives up.
            self.wait_until(
                lambda: timeline.value >= value or self.submitted < value,
                timeout,
                lambda seconds: self.sleep(value, seconds),
            )
        self.retire()

    def wait_until(
        self,
        condition: Callable[[], bool],
        timeout: float | None = None,
        sleep: Callable[[float], None] | None = None,
    ) -> None:
        """Wait for something that this queue's work brings about; if the device hangs, recover and raise."""
        device = self.device
        # Under a seed, the mock's queues hold back until they hear that we wait, and `condition` may not say so.
        device.host.buffers.awaited(device.name, self.timeline.address)
        if not device.wait_until(condition, self.progress, timeout, sleep, self._give_up_if_in_vain):
            error = DeviceTimeout(
                f"{device.name}: no progress for {device.timeout(timeout):g} s in {self.describe_work()}; "
                "all queued work was cancelled"
            )
            device.cancel_work(error)
            device.check_usable()
            raise copy.copy(error)

    def _give_up_if_in_vain(self) -> None:
        if cause := failure_behind(open_waits(self.unfinished()[:1])):
            self.device.cancel_work(cause)
            self.device.check_usable()
            raise copy.copy(cause)

    def progress(self) -> object:
        """Work on other queues counts only where ours waits for it; otherwise it would hide a hang."""
        return [
            (queue.timeline.load(), queue.phase.load(), [signal.load() for signal in queue.awaited_signals()])
            for queue in (self, *self._upstream())
        ]

    def _upstream(self) -> list[Queue]:
        return upstream(open_waits(self.unfinished()[:1]))

    def locked_by_caller(self) -> bool:
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def fail_unfinished(self, cause: Error) -> bool:
        """Whether there were any."""
        with self.lock:
            unfinished = self.unfinished()
            for submission in unfinished:
                # The signals first: whoever sees that the work has failed must find out why they stay behind.
                for signal, value in submission.recording.signalled.items() if submission.recording else ():
                    signal.lost = Lost(max(value, signal.lost.value if signal.lost else 0), cause)
                submission.failure = cause
            return bool(unfinished)

    def retire(self) -> None:
        """Let go of all that finished submissions hold."""
        in_flight = self.in_flight
        if in_flight:
            with self._retiring:
                completed = self.retirable()
                while in_flight and in_flight[0].value <= completed:
                    # Its own packets may go on past the signal, so only earlier ones are surely consumed.
                    self.ring.consumed = max(self.ring.consumed, in_flight[0].ring_start)
                    if silent_faults.devices:
                        in_flight[0].inherit_fault()
                    in_flight.popleft().release()

    def retirable(self) -> int:
        """The value up to which work has surely succeeded."""
        return self.timeline.load()

    def unfinished(self) -> list[Submission]:
        completed = self.timeline.load()
        return [submission for submission in self.in_flight.copy() if submission.value > completed]

    def running_kernels(self) -> list[str]:
        """The kernels that the oldest unfinished submission had reached."""
        return self.kernels_reached_by(self.unfinished())

    def kernels_reached_by(self, unfinished: Sequence[Submission]) -> list[str]:
        for submission in unfinished[:1]:
            if recording := submission.recording:
                phase = self.phase.value if self.phase.value < len(recording.phases) else 0
                return list(dict.fromkeys(kernel.name for kernel in recording.phases[phase]))
        return []

    def awaited_signals(self) -> list[Signal]:
        recordings = [submission.recording for submission in self.unfinished()[:1]]
        return [signal for recording in recordings if recording for signal, _ in recording.awaited]

    def describe_work(self) -> str:
        suspects = [f"kernel {name!r}" for name in self.running_kernels()]
        suspects += [
            f"a wait on a signal that is at {signal.value}" for signal, _ in open_waits(self.unfinished()[:1])[:1]
        ]
        for queue in self._upstream():
            if queue.device is not self.device:
                work = [f"kernel {name!r}" for name in queue.running_kernels()] or [f"the {queue.kind} queue"]
                suspects.append(f"{work[0]} on {queue.device.name}")
        return " or ".join(suspects) or f"the {self.kind} queue"

    def skip_to(self, value: int) -> None:
        """Move an idle queue's timeline forward."""
        with self.lock:
            self.wait_for(self.submitted)
            self.submitted = max(value, self.submitted)
            self.timeline.set(self.submitted)
