"""Work that faults and still raises its signals, as on Adreno, and the work on any device that has waited for it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from baregpu.core.errors import Error

if TYPE_CHECKING:
    from baregpu.hcq.dependencies import Wait
    from baregpu.hcq.device import Device
    from baregpu.hcq.queue import Submission
    from baregpu.hcq.signal import Signal

devices: list[weakref.ref[Device]] = []
"""Those whose work can do so. Without one, none of this costs anything."""
_has_happened = False


def live_devices() -> list[Device]:
    return [device for reference in devices if (device := reference()) is not None]


def spoil(submission: Submission, cause: Error) -> None:
    """Fail work whose signals rise all the same."""
    global _has_happened
    _has_happened = True
    for signal in submission.recording.signalled if submission.recording else ():
        signal.spoiled = cause
    submission.failure = cause


def behind(waits: Iterable[Wait]) -> Error | None:
    """The fault, however many queues away, of work that has ended one of these waits. It starts no recovery."""
    if not any(device.silent_fault() for device in live_devices()) and not _has_happened:
        return None
    pending = list(waits)
    seen: set[Submission] = set()
    for signal, value in pending:
        for queue in signal.buffer.allocation.queues():
            for submission in queue.in_flight.copy():
                recording = submission.recording
                if recording and _raised_to(submission, signal) >= value:
                    if submission not in seen:
                        seen.add(submission)
                        pending += recording.awaited
                        if fault := queue.device.silent_fault():
                            return fault
                    break
        # Last, since a recovery spoils the signals before it forgets the fault.
        if signal.spoiled is not None:
            return signal.spoiled
    return None


def _raised_to(submission: Submission, signal: Signal) -> int:
    if signal is submission.queue.timeline:
        return submission.value
    return recording.signalled.get(signal, -1) if (recording := submission.recording) else -1


def recover_from(cause: Error) -> None:
    """The caller is about to raise it, so its device need not."""
    for device in live_devices():
        if device.silent_fault() is cause:
            device.look_for_fault()
