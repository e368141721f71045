"""Commands for several queues, on any devices, that are ordered by signals and submitted together.

The commands come in one list, and each waits only for earlier ones. Every queue keeps that order, and joint
submissions never interleave, so the first unfinished command can always run: there is no deadlock.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from baregpu.core.errors import DeviceTimeout, Error
from baregpu.core.lines import Line
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.queue import Queue, Submission
from baregpu.hcq.recording import REPLAYS_IN_FLIGHT, Parameter, Recording
from baregpu.hcq.signal import Signal

TIMESTAMP_BYTES = 64
"""The longest command that stores one."""
SUBMITTING = threading.RLock()
"""Held to submit work that waits for other queues, so that all queues get such work in the same order."""


class Share:
    """One queue's commands, while they are recorded."""

    def __init__(self, queue: Queue, sizes: Mapping[int, int]) -> None:
        self.commands = CommandBuffer(queue)
        self.parameters: dict[int, Parameter] = {}
        self.lines: list[Line | None] = []
        """For each dispatch and copy."""
        self._sizes = sizes

    def parameter(self, key: int) -> Parameter:
        """Stands for what a joint submission binds to `key`."""
        if key not in self.parameters:
            self.parameters[key] = self.commands.parameter(self._sizes[key])
        return self.parameters[key]


class Command(NamedTuple):
    queue: Queue
    after: Iterable[int]
    """Earlier commands, by their place in the list. Those of its own queue are ordered as in any command buffer."""
    record: Callable[[Share], None] | None


class JointSubmission:
    """Like a Submission, for all the queues."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Submission]) -> None:
        self.parts = parts

    @property
    def failure(self) -> Error | None:
        for part in self.parts:
            if part.failure is not None:
                return part.failure
        return None

    def wait(self, timeout: float | None = None) -> None:
        try:
            for part in sorted(self.parts, key=lambda part: part.failure is None):
                part.wait(timeout)
        except DeviceTimeout as error:
            # The device that was waited for need not be the one that hangs.
            _cancel((part.queue for part in self.parts if part.queue.timeline.load() < part.value), error)
            raise
        except Error:
            self.cancel_if_failed()
            raise
        self.parts = ()  # Every result has this as its writer, and each may ask again.

    def done(self) -> bool:
        return all(part.done() for part in self.parts)

    def cancel_if_failed(self) -> None:
        """The other parts might wait forever for one that failed."""
        if self.failure is not None:
            for device in dict.fromkeys(part.queue.device for part in self.parts):
                device.cancel_vain_waits()


class _Part(NamedTuple):
    recording: Recording
    keys: list[int]


class _Lane:
    """Recordings with signals of their own. The values in them are constants, so a lane serves one run at a time."""

    def __init__(self, parts: list[_Part], signals: Iterable[Signal]) -> None:
        self.parts = parts
        self._signals = list(signals)
        self._queued: dict[int, int] = {}
        """The timeline value of each part of the latest run."""
        self._latest = JointSubmission([])

    def unfinished(self) -> list[Queue]:
        queues = ((self.parts[number].recording.queue, value) for number, value in self._queued.items())
        return [queue for queue, value in queues if queue.timeline.load() < value]

    def rewind(self) -> None:
        self._latest.cancel_if_failed()
        try:
            for number, value in self._queued.items():
                self.parts[number].recording.queue.wait_for(value)
        except DeviceTimeout as error:
            _cancel(self.unfinished(), error)
            raise
        self._queued, self._latest = {}, JointSubmission([])
        for signal in self._signals:
            signal.set(0)

    def submit(self, bindings: Mapping[int, Buffer | int]) -> JointSubmission:
        """What is queued would wait forever for the rest. So after Ctrl-C that is queued too, or else all cancelled."""
        try:
            self._latest = self._queue_the_rest(bindings)
        except Error as error:
            _cancel(self.unfinished(), error)
            raise
        except BaseException:
            try:
                if self._queued:
                    self._queue_the_rest(bindings)
            except BaseException as error:
                cause = error if isinstance(error, Error) else Error("work on several devices was interrupted")
                _cancel(self.unfinished(), cause)
                raise
            raise
        self._latest.cancel_if_failed()  # A device may have failed before the later parts were there to be cancelled.
        return self._latest

    def _queue_the_rest(self, bindings: Mapping[int, Buffer | int]) -> JointSubmission:
        submissions = []
        for number, (recording, keys) in enumerate(self.parts):
            if number not in self._queued:
                queue = recording.queue
                with queue.lock:  # Only so does the queue's count tell whether an interrupted call queued ours.
                    value = queue.submitted + 1
                    try:
                        submissions.append(queue.submit(recording, [bindings[key] for key in keys]))
                        self._queued[number] = value
                    except BaseException:
                        if queue.submitted >= value:
                            self._queued[number] = value
                        raise
        return JointSubmission(submissions)


class JointRecording:
    def __init__(self, commands: Sequence[Command], sizes: Mapping[int, int]) -> None:
        """`sizes` has the bytes of each parameter, by its key."""
        self._commands = commands
        self._sizes = sizes
        self._waits = _needed_waits(commands)
        self._lock = threading.RLock()
        self.rounds = 1
        """Submissions for each queue. A ring must take each one whole, since it may wait for those that follow."""
        lane = self._record()
        # A command that has a round to itself waits only for what is queued already, so it need not fit.
        while self.rounds < len(commands) and not all(_fits(recording) for recording, _ in lane.parts):
            self.rounds *= 2
            lane = self._record()
        self._lanes = [lane]
        self._devices = list(dict.fromkeys(recording.queue.device for recording, _ in lane.parts))

    def submit(self, bindings: Mapping[int, Buffer | int]) -> JointSubmission:
        """Queues all of the commands or none. The caller has checked `bindings`."""
        with self._lock:
            for device in self._devices:
                device.check_usable()
            lane = self._take_lane()
            with SUBMITTING:
                return lane.submit(bindings)

    def _take_lane(self) -> _Lane:
        """The one that was used last comes last."""
        lanes = self._lanes
        if len(lanes) < REPLAYS_IN_FLIGHT and lanes[0].unfinished():
            lanes = [self._record(), *lanes]
        lanes[0].rewind()
        self._lanes = [*lanes[1:], lanes[0]]
        return lanes[0]

    def _record(self) -> _Lane:
        commands, awaited = self._commands, {number for waits in self._waits for number in waits}
        signals = {queue: queue.device.signal() for queue in dict.fromkeys(commands[n].queue for n in sorted(awaited))}
        shares: dict[tuple[int, Queue], Share] = {}
        for number, (queue, _, record) in enumerate(commands):
            if record is None and not self._waits[number] and number not in awaited:
                continue
            key = (number * self.rounds // len(commands), queue)
            share = shares.get(key) or shares.setdefault(key, Share(queue, self._sizes))
            for earlier in self._waits[number]:
                share.commands.wait(signals[commands[earlier].queue], earlier + 1)
            if record is not None:
                record(share)
            if number in awaited:
                share.commands.signal(signals[queue], number + 1)
        parts = []
        for share in shares.values():
            parts.append(_Part(share.commands.finalise(), list(share.parameters)))
            parts[-1].recording.lines = share.lines
        return _Lane(parts, signals.values())


def _needed_waits(commands: Sequence[Command]) -> list[list[int]]:
    """For each command, those on other queues that it must wait for, less any that its queue knows to have ended."""
    known: dict[Queue, dict[Queue, int]] = {command.queue: {} for command in commands}
    known_at: list[dict[Queue, int]] = []
    waits: list[list[int]] = []
    for queue, after, _ in commands:
        waits.append([])
        for earlier in sorted(after, reverse=True):
            other, ours = commands[earlier].queue, known[queue]
            if other is not queue and ours.get(other, -1) < earlier:
                waits[-1].append(earlier)
                theirs = known_at[earlier] | {other: earlier}
                known[queue] = ours | {each: last for each, last in theirs.items() if last > ours.get(each, -1)}
        waits[-1].reverse()
        known_at.append(known[queue])
    return waits


def _fits(recording: Recording) -> bool:
    """With room to spare for the timestamps that a profiler adds."""
    limit = recording.queue.longest_whole_push
    return limit is None or 2 * recording.command_bytes + TIMESTAMP_BYTES <= limit


def _cancel(queues: Iterable[Queue], cause: Error) -> None:
    for device in dict.fromkeys(queue.device for queue in queues):
        device.cancel_work(copy.copy(cause))  # without the traceback, whose frames hold buffers
