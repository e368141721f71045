"""What the queues of a machine share, and the way in which each of them works on memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from baregpu.mockgpu.memory import COPY_CHUNK_BYTES, AddressSpace
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path
from baregpu.mockgpu.sanitizer.inbox import Reports
from baregpu.mockgpu.sanitizer.ordering import Ordering
from baregpu.mockgpu.spec import Options
from baregpu.mockgpu.traffic import FLUSH_REGISTERS, GpuSpace, Traffic
from baregpu.mockgpu.worker import Worker

if TYPE_CHECKING:
    from baregpu.mockgpu.counts.results import Log
    from baregpu.mockgpu.sanitizer.machine import Sanitizer
    from baregpu.mockgpu.turns import Turns


class Fabric:
    """What the queues of a machine share."""

    def __init__(self) -> None:
        self.waiting: set[Worker] = set()
        self.reports = Reports()
        self.sanitizer: Sanitizer | None = None
        self.turns: Turns | None = None
        self.options = Options()
        self.traffic = Traffic()
        self.log: Log | None = None
        """While there is one, the engines count what kernels do."""

    def written(self) -> None:
        """Wake the queues that wait on memory."""
        for worker in self.waiting.copy():
            worker.wake()


class MemoryWorker(Worker):
    """A queue that works on memory. All of that goes through here, and so past the sanitizer and the seeded order."""

    def __init__(self, name: str, on_failure: Callable[[Exception], None], space: AddressSpace, fabric: Fabric) -> None:
        super().__init__(name, on_failure)
        self.space, self.fabric = space, fabric
        self.sanitizer = fabric.sanitizer.follow(name, space) if fabric.sanitizer else None
        self.order = self.sanitizer.order if self.sanitizer else Ordering()
        self._turns = fabric.turns
        self._number = fabric.turns.join() if fabric.turns else 0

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
        self.fabric.waiting.add(self)
        try:
            self.sleep_until(condition)
        finally:
            self.fabric.waiting.discard(self)

    def store(self, address: int, size: int, value: int, *after: Path, flush: Flush = NO_FLUSH) -> None:
        """Perhaps a signal. It follows the end of the operations on the paths `after`, and then `flush`."""
        with self.order.releasing(address, *after, flush=flush):
            self.space.atomic("store", address, size, value)
        self.fabric.written()

    def write(self, address: int, data: bytes) -> None:
        """Bytes that a packet carries. The queue itself stores them, so they are there before its next packet."""
        if self.sanitizer:
            if not self.sanitizer.allows_write(address, len(data), Path.PACKET):
                return
            self.order.drain(Path.PACKET)
        self.space.write(address, data)
        self.fabric.written()

    def copy(self, destination: int, source: int, size: int, path: Path = Path.MEMORY) -> None:
        self._take_turn()
        if self.sanitizer and not self.sanitizer.allows_copy(destination, source, size, path):
            return
        for done in range(0, size, COPY_CHUNK_BYTES):
            self.check_stopped()
            self.space.copy(destination + done, source + done, min(size - done, COPY_CHUNK_BYTES))
        if isinstance(self.space, GpuSpace):
            self.fabric.traffic.count(self.space, destination, source, size)
        self.fabric.written()

    def fill(self, destination: int, pattern: bytes, size: int, path: Path = Path.MEMORY) -> None:
        self._take_turn()
        if isinstance(self.space, GpuSpace) and self.space.place_of(destination) == FLUSH_REGISTERS:
            self.fabric.traffic.flushes[self.space.gpu] += 1
        elif self.sanitizer and not self.sanitizer.allows_write(destination, size, path):
            return
        step = COPY_CHUNK_BYTES - COPY_CHUNK_BYTES % len(pattern)
        for done in range(0, size, step):
            self.check_stopped()
            self.space.fill(destination + done, pattern, min(size - done, step))
        self.fabric.written()

    def run_kernel(self, run: Callable[..., None], launch: object, pointers: Iterable[int] = ()) -> None:
        """`run` is an engine's. One of the `pointers` may lead to the arguments, and so to the client's notes."""
        self._take_turn()
        if log := self.fabric.log:
            run = functools.partial(run, log=log)
        if self.sanitizer:
            self.sanitizer.dispatch(lambda checks: run(launch, self.space, checks), pointers)
        else:
            run(launch, self.space)
        self.fabric.written()

    def _take_turn(self) -> None:
        if self._turns:
            self._turns.take(self._number, lambda: self.stopped)
            self.check_stopped()
