"""The thread behind a hardware queue, and how it sleeps."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from baregpu.mockgpu.engine.errors import Stopped

# Nothing announces a plain store by the CPU, so waits also poll. Each pause is a fraction of the time
# already waited: that bounds the added latency, and a long wait costs next to nothing.
POLLING_PAUSE_SECONDS = (50e-6, 20e-3)
RESTING_PAUSE_SECONDS = (20e-3, 1.0)
"""For a queue that expects a `wake`. A test suite leaves hundreds idle, and each look takes the interpreter's lock."""
PAUSE_FRACTION = 1 / 8
EXIT_PATIENCE_SECONDS = 5.0

_running: set[Worker] = set()


class Worker(ABC):
    """A daemon thread that runs `work` until it is stopped or fails. Neither can be undone."""

    def __init__(self, name: str, on_failure: Callable[[Exception], None]) -> None:
        self.name = name
        self.stopped = False
        self._on_failure = on_failure
        # A bare lock as a semaphore: ringing a doorbell should cost the client as little as on a real card.
        self._alarm = threading.Lock()
        self._thread = threading.Thread(target=self._main, name=f"mockgpu {name}", daemon=True)

    @abstractmethod
    def work(self) -> None: ...

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def wake(self) -> None:
        if self._alarm.locked():
            with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                self._alarm.release()

    def stop(self) -> None:
        """From any thread: abandon the current work. It does not wait."""
        self.stopped = True
        self.wake()

    def join(self, seconds: float | None = None) -> None:
        # The garbage collector can run a client's clean-up on this very thread.
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def check_stopped(self) -> None:
        if self.stopped:
            raise Stopped

    def sleep_until(self, condition: Callable[[], object], *, announced: bool = False) -> None:
        """Look at `condition` after each `wake`, and now and then without one: seldom, if its change is announced."""
        began = time.monotonic()
        shortest, longest = RESTING_PAUSE_SECONDS if announced else POLLING_PAUSE_SECONDS
        while not (self.stopped or condition()):
            self.pause(min(max((time.monotonic() - began) * PAUSE_FRACTION, shortest), longest))
        self.check_stopped()

    def pause(self, seconds: float) -> None:
        self._alarm.acquire(timeout=seconds)

    def has_wake_up(self) -> bool:
        return not self._alarm.locked()

    def close(self) -> None:  # noqa: B027
        """The thread's last act."""

    def _main(self) -> None:
        try:
            self.work()
        except Exception as error:
            if not self.stopped:
                self.stopped = True
                self._on_failure(error)
        finally:
            self.close()
            _running.discard(self)


@atexit.register
def _stop_all() -> None:
    """Leave native code before the interpreter frees it."""
    workers = _running.copy()
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + EXIT_PATIENCE_SECONDS
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))


os.register_at_fork(after_in_child=_running.clear)
