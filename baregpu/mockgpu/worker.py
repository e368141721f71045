"""The thread behind a hardware queue, and how it sleeps."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from baregpu.mockgpu.engine.errors import Stopped
from baregpu.mockgpu.memory import COPY_CHUNK_BYTES, AddressSpace
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path
from baregpu.mockgpu.sanitizer.inbox import Reports
from baregpu.mockgpu.sanitizer.ordering import Ordering
from baregpu.mockgpu.spec import Options
from baregpu.mockgpu.traffic import FLUSH_REGISTERS, GpuSpace, Traffic

if TYPE_CHECKING:
    from baregpu.mockgpu.sanitizer.machine import Sanitizer
    from baregpu.mockgpu.turns import Turns

# Nothing announces a plain store by the CPU, so waits also poll. Each pause is a fraction of the time
# already waited: that bounds the added latency, and a long wait costs next to nothing.
SHORTEST_PAUSE_SECONDS = 50e-6
LONGEST_PAUSE_SECONDS = 20e-3
PAUSE_FRACTION = 1 / 8
EXIT_PATIENCE_SECONDS = 5.0

_running: set[Worker] = set()


class MemoryWatch:
    """What the queues of a machine share."""

    def __init__(self) -> None:
        self.waiting: set[Worker] = set()
        self.reports = Reports()
        self.sanitizer: Sanitizer | None = None
        self.turns: Turns | None = None
        self.options = Options()
        self.traffic = Traffic()

    def written(self) -> None:
        """Wake the queues that wait on memory."""
        for worker in self.waiting.copy():
            worker.wake()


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

    def sleep_until(self, condition: Callable[[], object], shortest_pause: float = SHORTEST_PAUSE_SECONDS) -> None:
        """Look at `condition` after each `wake`, and now and then without one."""
        began = time.monotonic()
        while not (self.stopped or condition()):
            pause = max((time.monotonic() - began) * PAUSE_FRACTION, shortest_pause)
            self.pause(min(pause, LONGEST_PAUSE_SECONDS))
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


class MemoryWorker(Worker):
    """A queue that works on memory. All of that goes through here, and so past the sanitizer and the seeded order."""

    def __init__(
        self, name: str, on_failure: Callable[[Exception], None], space: AddressSpace, watch: MemoryWatch
    ) -> None:
        super().__init__(name, on_failure)
        self.space, self.watch = space, watch
        self.sanitizer = watch.sanitizer and watch.sanitizer.follow(name, space)
        self.order = self.sanitizer.order if self.sanitizer else Ordering()
        self._turns = watch.turns
        self._number = watch.turns.join() if watch.turns else 0

    def announce(self, position: int) -> None:
        """From the client's thread: it has submitted all work before `position`."""
        self.order.rung(position)
        if self._turns:
            self._turns.rung()
        self.wake()

    def wake(self) -> None:
        if self._turns:
            self._turns.wake(self._number, super().wake)
        else:
            super().wake()

    def pause(self, seconds: float) -> None:
        if self._turns:
            self._turns.rest(self._number, self.has_wake_up)
        super().pause(seconds)

    def close(self) -> None:
        self.order.close()
        if self._turns:
            self._turns.leave(self._number)

    def watch_until(self, condition: Callable[[], bool]) -> None:
        self.watch.waiting.add(self)
        try:
            self.sleep_until(condition)
        finally:
            self.watch.waiting.discard(self)

    def store(self, address: int, size: int, value: int, *after: Path, flush: Flush = NO_FLUSH) -> None:
        """Perhaps a signal. It follows the end of the operations on the paths `after`, and then `flush`."""
        with self.order.releasing(address, *after, flush=flush):
            self.space.atomic("store", address, size, value)
        self.watch.written()

    def write(self, address: int, data: bytes) -> None:
        """Bytes that a packet carries. The queue itself stores them, so they are there before its next packet."""
        if self.sanitizer:
            if not self.sanitizer.allows_write(address, len(data), Path.PACKET):
                return
            self.order.drain(Path.PACKET)
        self.space.write(address, data)
        self.watch.written()

    def copy(self, destination: int, source: int, size: int, path: Path = Path.MEMORY) -> None:
        self._take_turn()
        if self.sanitizer and not self.sanitizer.allows_copy(destination, source, size, path):
            return
        for done in range(0, size, COPY_CHUNK_BYTES):
            self.check_stopped()
            self.space.copy(destination + done, source + done, min(size - done, COPY_CHUNK_BYTES))
        if isinstance(self.space, GpuSpace):
            self.watch.traffic.count(self.space, destination, source, size)
        self.watch.written()

    def fill(self, destination: int, pattern: bytes, size: int, path: Path = Path.MEMORY) -> None:
        self._take_turn()
        if isinstance(self.space, GpuSpace) and self.space.place_of(destination) == FLUSH_REGISTERS:
            self.watch.traffic.flushes[self.space.gpu] += 1
        elif self.sanitizer and not self.sanitizer.allows_write(destination, size, path):
            return
        step = COPY_CHUNK_BYTES - COPY_CHUNK_BYTES % len(pattern)
        for done in range(0, size, step):
            self.check_stopped()
            self.space.fill(destination + done, pattern, min(size - done, step))
        self.watch.written()

    def run_kernel(self, run: Callable[..., None], launch: object, pointers: Iterable[int] = ()) -> None:
        """`run` is an engine's. One of the `pointers` may lead to the arguments, and so to the client's notes."""
        self._take_turn()
        if self.sanitizer:
            self.sanitizer.dispatch(lambda checks: run(launch, self.space, checks), pointers)
        else:
            run(launch, self.space)
        self.watch.written()

    def _take_turn(self) -> None:
        if self._turns:
            self._turns.take(self._number, lambda: self.stopped)
            self.check_stopped()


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
