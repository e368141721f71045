"""A wait queue for the callers of ioctls."""

import contextlib
import errno
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.user_memory import Caller

SIGNAL_POLL_SECONDS = 0.02


class Sleepers:
    """It takes no lock, so Ctrl-C cannot leave one held."""

    def __init__(self) -> None:
        self._alarms: set[SimpleQueue[None]] = set()

    def wake_all(self) -> None:
        for alarm in self._alarms.copy():
            alarm.put(None)

    def wait(self, condition: Callable[[], bool], seconds: float, interruptible: Caller | None = None) -> bool:
        """False if the time runs out. A signal to the `interruptible` caller is a Refusal."""
        alarm: SimpleQueue[None] = SimpleQueue()
        deadline = time.monotonic() + seconds
        try:
            self._alarms.add(alarm)
            while not condition():
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                if interruptible and interruptible.signal_pending():
                    raise Refusal(errno.EINTR, "a signal ended the wait")
                with contextlib.suppress(Empty):
                    alarm.get(timeout=min(left, SIGNAL_POLL_SECONDS))
        finally:
            self._alarms.discard(alarm)
        return True
