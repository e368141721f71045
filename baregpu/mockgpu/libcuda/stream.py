"""A stream: work that runs in order, on a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable

from baregpu.mockgpu.fabric import Fabric, MemoryWorker
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.ptx import Executor, Launch
from baregpu.mockgpu.sanitizer.caches import Flush, Path

DEPTH = 1024
"""A call that finds this much work waiting blocks. libcuda's own limit is not documented."""


class Stream(MemoryWorker):
    def __init__(
        self, executor: Executor, on_failure: Callable[[Exception], None], space: AddressSpace, fabric: Fabric
    ) -> None:
        super().__init__("a stream of libcuda", on_failure, space, fabric)
        self._executor = executor
        self.added = 0
        self.finished = 0
        self._work: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self.start()

    def add(self, step: Callable[[], object]) -> None:
        self.wait_for(self.added - DEPTH + 1)
        with self._changed:
            self.added += 1
            self.order.rung(self.added)
            self._work.append(step)
        self.wake()

    def launch(self, launch: Launch) -> None:
        try:
            self.run_kernel(self._executor.run, launch)
        except Exception as error:
            error.add_note(f"in kernel {launch.kernel!r}")
            raise

    def wait_for(self, count: int) -> None:
        """Block, with no deadline, until that many steps have ended or the stream is dead."""
        if self.finished < count:
            with self._changed:
                self._changed.wait_for(lambda: self.finished >= count or self.stopped)

    def stop(self) -> None:
        super().stop()
        self._executor.stop()
        with self._changed:
            self._changed.notify_all()

    def work(self) -> None:
        while True:
            self.sleep_until(lambda: self._work, announced=True)
            self.order.reach(self.finished)
            self.order.drain(flush=Flush.ALL)
            self._work.popleft()()
            self.order.drain(*Path, flush=Flush.ALL)
            self.order.show_cpu()
            with self._changed:
                self.finished += 1
                self._changed.notify_all()
