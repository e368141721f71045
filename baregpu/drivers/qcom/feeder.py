"""Hands the queues' work to KGSL once it can run.

All processes share the GPU's command processor. If it waited for a signal, nothing else would run meanwhile: not the
screen, and not the queue of ours that is to raise the signal. So only the CPU waits.
"""

from __future__ import annotations

import threading
import weakref
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from baregpu.core.errors import DeviceUnavailable, Error
from baregpu.drivers.qcom.context import Command, Context, IndirectBuffer
from baregpu.host.clock import FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS
from baregpu.native.fence import memory_fence

if TYPE_CHECKING:
    from baregpu.drivers.qcom.device import QcomDevice
    from baregpu.drivers.qcom.queue import QcomQueue

HEARTBEAT_SECONDS = 0.02
"""KGSL powers the GPU down after about 80 ms without work, and its clock then starts again from zero."""


class Feeder:
    """Whoever submits or waits feeds the GPU. A thread does so only while some work is held back."""

    def __init__(self, device: QcomDevice, preamble: IndirectBuffer) -> None:
        self.context: Context | None = Context(device.file)
        """One for all the queues. None during a recovery."""
        self.queues: list[QcomQueue] = []
        self.clock_users: weakref.WeakSet[object] = weakref.WeakSet()
        self._device = device
        self._preamble = preamble
        self._lock = threading.Lock()
        self._watching = False
        # Unlike an Event, Ctrl-C cannot leave this locked. The thread holds the feeder only while it has work.
        self._calls: SimpleQueue[Feeder] = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=[self._calls], name=f"{device.name} feeder", daemon=True).start()
        except RuntimeError as error:
            raise DeviceUnavailable(f"cannot start a thread: {error}; raise `ulimit -u`") from None

    def feed(self) -> None:
        """Issue all that can run."""
        with self._lock:
            if self._issue() and not self._watching:
                self._calls.put(self)

    def keep_clock_running(self, owner: object) -> None:
        with self._lock:
            self.clock_users.add(owner)
            self._calls.put(self)

    def stop(self) -> None:
        with self._lock:
            context, self.context = self.context, None
            for queue in self.queues:
                queue.drop_held_work()
        if context is not None:
            context.destroy()

    def restart(self) -> None:
        self.context = self.context or Context(self._device.file)

    def command(self, context: Context, buffers: list[IndirectBuffer]) -> Command:
        memory_fence()
        return Command(context.issued + 1, [self._preamble, *buffers])

    def _issue(self) -> bool:
        """Whether any work is held back."""
        context = self.context
        if context is None or self._device.failure is not None:
            return False
        try:
            context.send()
            while held := [queue for queue in self.queues if queue.holds_work()]:
                # They take turns, since one alone can keep KGSL full.
                first = context.issued % len(held)
                if not (context.has_room() and any(queue.issue(context) for queue in held[first:] + held[:first])):
                    return not context.failed
        except Error as error:
            context.fail(str(error))
        return False

    def watch(self) -> None:
        pause, quiet, issued = FIRST_PAUSE_SECONDS, 0.0, None
        while True:
            with self._lock:
                self._watching = held = self._issue()
                if not held and not self.clock_users:
                    return
                context = self.context
                if context is not None and context.issued != issued:
                    pause, quiet, issued = FIRST_PAUSE_SECONDS, 0.0, context.issued
                elif context is not None and quiet >= HEARTBEAT_SECONDS:
                    quiet = 0.0
                    self._beat(context)
            seconds = pause if held else HEARTBEAT_SECONDS
            try:
                self._calls.get(timeout=seconds)
            except Empty:
                pause, quiet = min(2 * pause, LONGEST_PAUSE_SECONDS), quiet + seconds

    def _beat(self, context: Context) -> None:
        if self.clock_users or any(queue.holds_timestamps() for queue in self.queues):
            try:
                if self._device.failure is None and context.has_room():
                    context.pending = self.command(context, [])
                    context.send()
            except Error as error:
                context.fail(str(error))


def _serve(calls: SimpleQueue[Feeder]) -> None:
    while True:
        calls.get().watch()
