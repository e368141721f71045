"""Listens while a profile is open. It only takes notes; all arithmetic waits until the profile ends."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.lines import Line, user_line
from baregpu.hcq import watch
from baregpu.hcq.allocator import Block
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.queue import Queue, Submission
from baregpu.hcq.recording import REPLAYS_IN_FLIGHT, Recording
from baregpu.native.fence import memory_fence
from baregpu.profiler.clocks import DeviceClock, now
from baregpu.profiler.timed import Command, Stamps, Ticks, TimedRecording, Value

MAX_EVENTS = 1_000_000
"""Commands, submissions, allocations and frees together."""


class Thread(NamedTuple):
    id: int
    name: str


@dataclass(eq=False, slots=True)
class Run:
    """One submission."""

    queue: Queue
    commands: Sequence[Command]
    values: dict[int, Value]
    lines: Sequence[Line | None]
    caller: Line | None
    thread: Thread
    called: int
    returned: int
    number: int
    """Its value on the queue's timeline."""
    ticks: Ticks | None = None
    collected: int = 0


class MemoryChange(NamedTuple):
    time: int
    device: Device
    pinned: bool
    change: int


class _Copy:
    """A timed recording, and its latest run. It is free again once that has been collected."""

    def __init__(self, timed: TimedRecording) -> None:
        self.timed = timed
        self.run: Run | None = None
        """None while a thread is submitting it."""


class _Caller(threading.local):
    lines: tuple[weakref.ref[Recording], Sequence[Line | None]] | None = None
    """With their recording, since an error may come between them and its submission."""

    def __init__(self) -> None:
        self.thread = Thread(threading.get_native_id(), threading.current_thread().name)


class Collector:
    def __init__(self) -> None:
        self.started = now()
        self.runs: list[Run] = []
        self.clocks: dict[Device, DeviceClock] = {}
        self.memory: list[MemoryChange] = []
        self.memory_at_start: dict[Device, dict[bool, int]] = {}
        """Bytes in use, by whether they are pinned host memory."""
        self.full_at: int | None = None
        self._room = MAX_EVENTS
        self._caller = _Caller()
        self._lock = threading.RLock()
        """Never held while submitting or waiting."""
        self._copies: weakref.WeakKeyDictionary[Recording, list[_Copy]] = weakref.WeakKeyDictionary()
        self._pending: defaultdict[Queue, deque[tuple[Run, Stamps]]] = defaultdict(deque)
        self._closed = False

    def next_lines(self, recording: Recording, lines: Sequence[Line | None]) -> None:
        self._caller.lines = weakref.ref(recording), lines

    def memory_changed(self, device: Device, block: Block, change: int) -> None:
        if self._take_room(1):
            pinned = block.cpu_address is not None and device.host_memory is not device.device_memory
            if device not in self.memory_at_start:
                used = {False: device.device_memory.used_bytes()}
                if device.host_memory is not device.device_memory:
                    used[True] = device.host_memory.used_bytes()
                used[pinned] -= change
                self.memory_at_start.setdefault(device, used)
            self.memory.append(MemoryChange(now(), device, pinned, change))

    def submit(self, queue: Queue, recording: Recording, bindings: Sequence[Buffer | int]) -> Submission:
        caller = self._caller
        given, caller.lines = caller.lines, None
        lines = given[1] if given and given[0]() is recording else recording.lines
        if not self._take_room(1 + len(recording.steps)):
            return queue.submit(recording, bindings)
        self._keep_time(queue.device)
        copy = self._free_copy(queue, recording)
        timed, called = copy.timed, now()
        try:
            submission = queue.submit(timed.recording, bindings)
            values = timed.values(bindings)
            run = Run(queue, timed.commands, values, lines, user_line(), caller.thread, called, now(), submission.value)
        except BaseException:
            with self._lock:  # It may be running, and no run would tell when it ends.
                self._copies[recording].remove(copy)
            raise
        with self._lock:
            copy.run = run
            if not self._closed:
                self._pending[queue].append((run, timed.stamps))
        return submission

    def stop_watching(self) -> None:
        if watch.current is self:
            watch.current = None

    def unfinished(self) -> dict[Queue, int]:
        """The timeline value that each queue has yet to reach."""
        with self._lock:
            return {queue: max(run.number for run, _ in runs) for queue, runs in self._pending.items() if runs}

    def close(self) -> None:
        """Take what the queues have written so far. Queued work keeps its own memory alive."""
        with self._lock:
            self._closed = True
            for pending in self._pending.values():
                while pending:
                    self._collect(*pending.popleft())
        for clock in list(self.clocks.values()):
            clock.close()

    def _take_room(self, events: int) -> bool:
        self._room -= events
        if self._room < 0:
            self.full_at = self.full_at or now()
            self.stop_watching()
        return watch.current is self

    def _keep_time(self, device: Device) -> None:
        clock = self.clocks.get(device) or self.clocks.setdefault(device, DeviceClock(device))
        if now() >= clock.due:
            clock.read(patiently=not clock.due)

    def _free_copy(self, queue: Queue, recording: Recording) -> _Copy:
        """Blocks only where the recording itself would: if it has parameters, and two replays are in flight."""
        while True:
            with self._lock:
                pending, completed = self._pending[queue], queue.timeline.load()
                while pending and pending[0][0].number <= completed:
                    self._collect(*pending.popleft())
                copies = self._copies.setdefault(recording, [])
                for copy in copies:
                    if copy.run is not None and copy.run.ticks is not None:
                        copy.run = None
                        return copy
                running = [copy.run.number for copy in copies if copy.run and copy.run.number > completed]
            if not recording.parameters or len(running) < REPLAYS_IN_FLIGHT:
                copy = _Copy(TimedRecording(recording, copies[0].timed if copies else None))
                with self._lock:
                    copies.append(copy)
                return copy
            queue.wait_for(min(running))

    def _collect(self, run: Run, stamps: Stamps) -> None:
        memory_fence()
        run.ticks, run.collected = stamps.take()[: len(run.commands) + 1], now()
        self.runs.append(run)
