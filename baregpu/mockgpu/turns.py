"""MOCKGPU_OPTIONS=seed=N for queues: they run one operation at a time, and the seed says whose.

Threads alone would decide by their timing. So the choice is put off until the client has submitted all that it is going
to, and every queue has either come to an operation or can go no further.
"""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections.abc import Callable

GATHER_SECONDS = 2e-3
"""How long a client must have rung no doorbell to count as waiting."""
REPORTED_GATHER_SECONDS = 0.5
"""The same for a client that reports its waits, and so needs this only when it watches memory instead."""
PATIENCE_SECONDS = 2.0
"""An operation that takes longer may be waiting for another queue's, which then starts beside it."""


class Turns:
    """A queue is known by the number that `join` gave it. Every method may be called from any thread."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        # Clients take the lock itself: Ctrl-C within a Condition's own `with` can leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._numbers = itertools.count()
        self._queues: set[int] = set()
        self._busy: set[int] = set()
        self._ready: set[int] = set()
        self._gather_seconds = GATHER_SECONDS
        self._held_until = self._overdue_at = 0.0

    def join(self) -> int:
        with self._lock:
            self._queues.add(queue := next(self._numbers))
            return queue

    def leave(self, queue: int) -> None:
        with self._lock:
            self._queues.discard(queue)
            self._busy.discard(queue)
            self._changed.notify_all()

    def rung(self) -> None:
        self._held_until = time.monotonic() + self._gather_seconds
        self._overdue_at = self._held_until + PATIENCE_SECONDS

    def client_reports_waits(self) -> None:
        self._gather_seconds = REPORTED_GATHER_SECONDS

    def client_waits(self) -> None:
        if self._held_until:
            with self._lock:
                self._held_until = 0.0
                self._changed.notify_all()

    def wake(self, queue: int, alarm: Callable[[], None]) -> None:
        """The queue counts as busy from now, and not only once its thread runs."""
        with self._lock:
            if queue in self._queues and queue not in self._ready:
                self._busy.add(queue)
            alarm()
            self._changed.notify_all()

    def rest(self, queue: int, woken: Callable[[], bool]) -> None:
        with self._lock:
            if not woken():
                self._busy.discard(queue)
                self._changed.notify_all()

    def take(self, queue: int, stopped: Callable[[], bool]) -> None:
        """Block until it is this queue's turn, which lasts until it rests or asks again."""
        with self._lock:
            self._busy.discard(queue)
            self._ready.add(queue)
            while queue in self._ready and not stopped():
                now = time.monotonic()
                delay = (self._overdue_at if self._busy else self._held_until) - now
                if delay > 0:
                    self._changed.wait(delay)
                    continue
                chosen = self._random.choice(sorted(self._ready))
                self._ready.remove(chosen)
                self._busy.add(chosen)
                self._overdue_at = now + PATIENCE_SECONDS
                self._changed.notify_all()
            self._ready.discard(queue)
