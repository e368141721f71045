"""Time, and polling with a deadline."""

import time
from collections.abc import Callable

from baregpu.core.errors import DeviceTimeout

FIRST_PAUSE_SECONDS = 10e-6
LONGEST_PAUSE_SECONDS = 2e-3


class Clock:
    def now(self) -> float:
        """Monotonic seconds."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait_until(self, condition: Callable[[], object], *, seconds: float, what: str) -> None:
        """Poll, less and less often, until `condition()` is true; DeviceTimeout names `what`."""
        deadline = self.now() + seconds
        pause = FIRST_PAUSE_SECONDS
        while True:
            # Read the clock first: a process that was descheduled past the deadline still gets one more look.
            late = self.now() > deadline
            if condition():
                return
            if late:
                raise DeviceTimeout(f"{what} did not happen within {seconds:g} s")
            self.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
