"""`bg.profile`: opening a profile, and leaving a whole trace however it ends."""

from __future__ import annotations

import contextlib
import copy
import os
import stat
import sys
import threading
from types import TracebackType
from typing import TextIO

from baregpu.core.errors import Error
from baregpu.core.lines import noting_lines
from baregpu.hcq import watch
from baregpu.hcq.dependencies import failure_behind, open_waits, signallers
from baregpu.hcq.queue import Queue
from baregpu.profiler.collector import Collector
from baregpu.profiler.summary import Summary
from baregpu.profiler.timeline import Timeline
from baregpu.profiler.trace import write_trace

BRIEF_SECONDS = 2.0
"""Without progress, for work that may never end: after an exception, or while it waits for the host."""

_open = threading.Lock()


def profile(path: str | os.PathLike[str], *, summary: bool = True) -> Profile:
    """Within `with`, record what all threads have every device do, and write it to `path` for Perfetto.

    With `summary`, a table of the costliest kernels goes to stderr at the end.
    """
    return Profile(os.fspath(path), summary)


class Profile:
    def __init__(self, path: str, summary: bool) -> None:
        self._path = path
        self._prints = summary
        self._table: str | None = None

    def table(self) -> str:
        """The summary, as it is printed."""
        if self._table is None:
            raise Error("a profile has its table only after its `with` block")
        return self._table

    def __enter__(self) -> Profile:
        if not _open.acquire(blocking=False):
            raise Error("a profile is already open; it covers all threads and devices, so profiles cannot nest")
        with contextlib.ExitStack() as stack:
            stack.callback(_open.release)
            # Appending proves that we can write, and spares an earlier trace until there is a new one.
            self._file: TextIO = stack.enter_context(open(self._path, "a", encoding="ascii"))
            stack.enter_context(noting_lines())
            self._process = os.getpid()
            watch.current = self._collector = Collector()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, _error: object, _traceback: TracebackType | None) -> None:
        with self._closing:
            collector = self._collector
            collector.stop_watching()
            del self._collector
            if os.getpid() != self._process:  # The trace is the parent's to write.
                return
            try:
                faults = [_finish(queue, value, kind is None) for queue, value in collector.unfinished().items()]
            finally:
                collector.close()
                self._write(collector)
        if kind is None and (fault := next(filter(None, faults), None)):
            raise fault

    def _write(self, collector: Collector) -> None:
        if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            self._file.truncate(0)
        timeline = Timeline(collector)
        summary = Summary(timeline)
        write_trace(self._file, timeline, summary)
        self._file.flush()
        self._table = summary.table()
        if self._prints:
            print(self._table, file=sys.stderr)


def _finish(queue: Queue, value: int, patiently: bool) -> Error | None:
    """Wait for queued work, but never cancel it. Returns the fault that it ended in."""

    def check() -> None:
        if cause := failure_behind(open_waits(queue.unfinished()[:1])):
            raise copy.copy(cause)

    seconds = None if patiently and not _waits_for_the_host(queue) else BRIEF_SECONDS
    try:
        if queue.timeline.load() < value:
            queue.device.wait_until(lambda: queue.timeline.value >= value, queue.progress, seconds, check=check)
    except Error as error:
        return error
    return None


def _waits_for_the_host(queue: Queue) -> bool:
    """Whether its work, or what that waits for, needs a signal that no queued work will raise."""
    queues = [queue]
    for each in queues:
        for signal, value in open_waits(each.unfinished()):
            others = set(signallers(signal, value))
            if not others and signal.load() < value:
                return True
            queues += others.difference(queues)
    return False


def _forget_profile() -> None:
    global _open
    _open, watch.current = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_profile)
