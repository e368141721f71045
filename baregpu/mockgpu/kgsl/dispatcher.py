"""Moves commands from their contexts into the ring, retires them, and recovers from faults (adreno_dispatch.c)."""

from __future__ import annotations

import errno
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from baregpu.autogen import kgsl
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kgsl.board import Board
from baregpu.mockgpu.kgsl.contexts import Command, Context, SyncPoint
from baregpu.mockgpu.kgsl.memstore import Memstore
from baregpu.mockgpu.kgsl.sleepers import Sleepers
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.user_memory import Caller
from baregpu.mockgpu.worker import Worker

if TYPE_CHECKING:
    from baregpu.mockgpu.kgsl.ring import Ring

MAX_IN_FLIGHT = 15
MAX_QUEUED = 50
QUEUE_WAIT_SECONDS = 10.0
TIMER_SECONDS = 0.02
WITHOUT_SKIPPING = kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE | kgsl.KGSL_CONTEXT_INVALIDATE_ON_FAULT


class Dispatcher:
    """`lock` guards all of a process. No method that sleeps may be called with it."""

    def __init__(self, host: MockHost, board: Board, space: AddressSpace, user: Caller) -> None:
        self.host, self.board, self.space = host, board, space
        self.lock = threading.RLock()
        self.memstore = Memstore(space)
        self.contexts: dict[int, Context] = {}
        self.in_flight: deque[Command] = deque()
        self.sleepers = Sleepers()
        self._user = user
        self._submitted = 0
        self._ring: Ring | None = None
        self._timer: _Timer | None = None

    def add(self, context: Context) -> None:
        self._start_ring()
        if not self._timer and not context.flags & kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE:
            self._timer = _Timer(self.check_timeout, lambda error: self.log(f"the mock itself failed: {error!r}"))
            self._timer.start()
        self.contexts[context.id] = context

    def submit(self, context: Context, points: list[SyncPoint], command: Command | None) -> None:
        """A command comes with the timestamp that the caller asks for, and leaves with its own."""
        while True:
            with self.lock:
                context.check_usable()
                if len(context.queue) < MAX_QUEUED:
                    return self._queue(context, points, command)

            def has_room() -> bool:
                return len(context.queue) < MAX_QUEUED

            if not self.sleepers.wait(has_room, QUEUE_WAIT_SECONDS, self._user):
                reason = f"context {context.id} has had {MAX_QUEUED} commands queued for {QUEUE_WAIT_SECONDS:g} s"
                raise Refusal(errno.ETIMEDOUT, f"{reason} (_wait_for_room_in_context_queue)")

    def retire(self) -> None:
        """From the ring, which has stored the timestamp."""
        command = self.in_flight.popleft()
        command.context.recovered |= command.follows_skip
        self._schedule()

    def detach(self, context: Context) -> None:
        """Drop what is queued, and wait for what is in the ring; no signal ends that (adreno_drawctxt_detach)."""
        with self.lock:
            context.detached = True
            context.queue.clear()
        deadline = self.board.detach_seconds
        while not self.sleepers.wait(lambda: not self._is_running(context), deadline):
            with self.lock:
                if self._is_running(context):
                    self.log(f"Wait for global ctx={context.id} ts={context.queued} error={-errno.ETIMEDOUT}")
                    self._recover(timed_out=True)
        with self.lock:
            context.gone = True
            self._schedule()
            context.retire(0)
            self.contexts.pop(context.id, None)

    def fault(self, ring: Ring, explanation: str) -> None:
        with self.lock:
            if ring is self._ring:
                command = self.in_flight[0]
                self.log(f"gpu fault ctx {command.context.id} ts {command.timestamp}")
                self._recover(timed_out=False, explanation=explanation)

    def check_timeout(self) -> None:
        with self.lock:
            if not self._ring or not self.in_flight:
                return
            command = self.in_flight[0]
            exempt = command.context.flags & kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE
            if not exempt and self._ring.running_seconds(command) > self.board.command_seconds:
                self.log(f"gpu timeout ctx {command.context.id} ts {command.timestamp}")
                self._recover(timed_out=True)

    def log(self, *lines: str) -> None:
        """With the time, as dmesg has it."""
        for line in lines:
            self.host.log.add(f"[{time.monotonic():12.6f}] kgsl kgsl-3d0: {line}")

    def stop(self) -> None:
        """For good, without waiting for any command."""
        with self.lock:
            self._stop_ring()
            if self._timer:
                self._timer.stop()
            self.in_flight.clear()
            for context in self.contexts.values():
                context.detached = context.gone = True
                context.queue.clear()
        self.sleepers.wake_all()

    def _queue(self, context: Context, points: list[SyncPoint], command: Command | None) -> None:
        """Ctrl-C cannot tear a real ioctl. Python raises it only at calls and loops, so the commit has neither."""
        items: list[Command | list[SyncPoint]] = [points] if points else []
        if command:
            command.timestamp = context.next_timestamp(command.timestamp)
            command.position, command.may_skip = self._submitted, not context.flags & WITHOUT_SKIPPING
            items.append(command)
        try:
            context.queued = command.timestamp if command else context.queued
            self._submitted += 1
            context.queue += items
            self._announce()
        except BaseException:
            self._announce()
            raise

    def _announce(self) -> None:
        self._schedule()
        if self._ring:
            self._ring.announce(self._submitted)

    def _schedule(self) -> None:
        """A marker that retires in one context may end a wait in another."""
        contexts = sorted(self.contexts.values(), key=lambda context: context.priority)
        while sum(map(self._issue, contexts)):
            pass
        for context in contexts:
            if context.events:
                context.run_events()
        if self.in_flight and self._ring:
            self._ring.wake()
        self.sleepers.wake_all()

    def _issue(self, context: Context) -> bool:
        """Take one step in a context's queue, if it can."""
        queue = context.queue
        if not queue:
            return False
        head = queue[0]
        if isinstance(head, list):
            if not all(other.has_retired(timestamp) for other, timestamp in head):
                return False
            for later in queue:  # The CPU may have ended this wait, and then all that it did before precedes them.
                if isinstance(later, Command):
                    later.position = self._submitted - 1
        elif not head.buffers and not self._is_running(context):
            context.retire(head.timestamp)
        elif len(self.in_flight) < MAX_IN_FLIGHT and any(isinstance(each, Command) and each.buffers for each in queue):
            if head.buffers and context.skipped:
                head.follows_skip, head.may_skip, context.skipped = True, False, False
            self.in_flight += [head]  # No call may come before it has left the queue.
        else:
            return False
        del queue[0]
        return True

    def _is_running(self, context: Context) -> bool:
        return any(command.context is context for command in self.in_flight.copy())

    def _recover(self, *, timed_out: bool, explanation: str = "") -> None:
        """Reset the GPU, blame the command at the head, and run the others again (process_cmdobj_fault)."""
        self._stop_ring()
        command = self.in_flight[0]
        context = command.context
        if command.may_skip and not timed_out and not context.detached:
            self._skip(command)
            self.log(*filter(None, [explanation]))
        else:
            self.log(f"gpu failed ctx {context.id} ts {command.timestamp}", *filter(None, [explanation]))
            self._invalidate(context)
        self._start_ring()
        self._schedule()

    def _skip(self, command: Command) -> None:
        command.buffers, command.follows_skip = [], False
        context = command.context
        if following := next((each for each in self.in_flight if each.context is context and each.buffers), None):
            following.follows_skip, following.may_skip = True, False
        else:
            context.skipped = True

    def _invalidate(self, context: Context) -> None:
        """Its timestamp jumps to the last one queued, although that work never ran."""
        for each in self.contexts.values():
            if each is context:
                each.reset_status = kgsl.KGSL_CTX_STAT_GUILTY_CONTEXT_RESET_EXT
            elif each.reset_status == kgsl.KGSL_CTX_STAT_NO_ERROR:
                each.reset_status = kgsl.KGSL_CTX_STAT_INNOCENT_CONTEXT_RESET_EXT
        context.invalid = True
        context.queue.clear()
        context.retire(context.queued)
        for command in [each for each in self.in_flight if each.context is context]:
            self.in_flight.remove(command)

    def _start_ring(self) -> None:
        from baregpu.mockgpu.kgsl.ring import Ring  # Listing the devices need not load the engine.

        if not self._ring:
            self._ring = Ring(self)
            self._ring.start()

    def _stop_ring(self) -> None:
        if ring := self._ring:
            self._ring = None
            ring.halt()


class _Timer(Worker):
    def __init__(self, tick: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        super().__init__("kgsl timer", on_failure)
        self._tick = tick

    def work(self) -> None:
        while not self.stopped:
            self.pause(TIMER_SECONDS)
            self._tick()
