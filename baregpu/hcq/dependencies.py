"""Which queues wait for which, on any device, and whether they wait in vain.

All of this only reads. A device cancels nothing but its own work, so no thread needs the locks of two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from baregpu.core.errors import Error

if TYPE_CHECKING:
    from baregpu.hcq.queue import Queue, Submission
    from baregpu.hcq.signal import Signal

Wait = tuple["Signal", int]


def open_waits(submissions: Iterable[Submission]) -> list[Wait]:
    recordings = (submission.recording for submission in submissions)
    return [wait for recording in recordings if recording for wait in recording.awaited if wait[0].load() < wait[1]]


def signallers(signal: Signal, value: int) -> Iterator[Queue]:
    """The queues with work that will raise the signal to `value`."""
    for queue in signal.buffer.allocation.queues():
        for submission in queue.unfinished():
            recording = submission.recording
            if recording and submission.failure is None and recording.signalled.get(signal, -1) >= value:
                yield queue
                break


def upstream(waits: Iterable[Wait]) -> list[Queue]:
    """The queues that will move these signals, those that they wait for, and so on."""
    pending, queues = list(waits), []
    for signal, _ in pending:
        for queue in signallers(signal, 0):
            if queue not in queues:
                queues.append(queue)
                pending += open_waits(queue.unfinished()[:1])
    return queues


def failure_behind(waits: Iterable[Wait]) -> Error | None:
    """The failure, however many queues away, because of which one of these waits will never end."""
    pending = list(waits)
    queues: set[Queue] = set()
    for signal, value in pending:
        for queue in set(signallers(signal, value)) - queues:
            queues.add(queue)
            if (fault := queue.device.look_for_fault()) and signal.load() < value:
                return fault
            pending += open_waits(queue.unfinished()[:1])
        if (lost := signal.lost) and not any(signallers(signal, value)) and signal.load() < value <= lost.value:
            return lost.cause
    return None
