"""The one ringbuffer that all contexts share, and what KGSL puts around each command (adreno_ringbuffer.c)."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from baregpu.mockgpu.adreno import CommandProcessor, describe
from baregpu.mockgpu.kgsl import memstore
from baregpu.mockgpu.kgsl.contexts import Command, Context
from baregpu.mockgpu.memory import Access, FaultReason, MemoryFault
from baregpu.mockgpu.worker import EXIT_PATIENCE_SECONDS

if TYPE_CHECKING:
    from baregpu.mockgpu.kgsl.dispatcher import Dispatcher

NAME = "kgsl-3d0"


class _Clock(NamedTuple):
    command: Command | None
    seconds: float
    since: float
    speed: float


class Ring(CommandProcessor):
    """It lasts until the GPU is reset."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(NAME, self._failed, dispatcher.space, dispatcher.host.fabric)
        self._dispatcher = dispatcher
        self._context: Context | None = None
        self._clock = _Clock(None, 0.0, 0.0, 0.0)
        self._working_speed = 1 / dispatcher.board.slowdown
        self._touches_memory = threading.RLock()

    def work(self) -> None:
        in_flight = self._dispatcher.in_flight
        while True:
            self.sleep_until(lambda: in_flight, announced=True)
            with self._dispatcher.lock:
                self.check_stopped()
                command = in_flight[0]
                command.context.record.soptimestamp = command.timestamp
                self._dispatcher.memstore.record(memstore.GLOBAL_RECORD).current_context = command.context.id
            with self._touches_memory:
                self.check_stopped()
                self._run(command)
            with self._dispatcher.lock:
                self.check_stopped()
                self._dispatcher.retire()

    def halt(self) -> None:
        """On return it touches no memory. Its thread may be waiting for the dispatcher's lock, so it is not joined."""
        self.stop()
        # The garbage collector can make even a running command wait for that lock.
        if self._touches_memory.acquire(timeout=EXIT_PATIENCE_SECONDS):
            self.order.close()
            self._touches_memory.release()

    def running_seconds(self, command: Command) -> float:
        """How long it has been at the head, by the clock of the timeout."""
        running, seconds, since, speed = self._clock
        return seconds + (time.monotonic() - since) * speed if running is command else 0.0

    def watch_until(self, condition: Callable[[], bool]) -> None:
        """Waiting for the CPU takes as long as on hardware."""
        command = self._clock.command
        self._set_clock(command, 1.0)
        try:
            super().watch_until(condition)
        finally:
            self._set_clock(command, self._working_speed)

    def on_page_fault(self, error: MemoryFault) -> None:
        """kgsl_iommu_fault_handler. Unless root has asked for a halt, only the log ever tells."""
        access = "write" if error.access & Access.WRITE else "read"
        kind = "permission" if error.reason is FaultReason.PERMISSION else "translation"
        handler = "|kgsl_iommu_fault_handler|"
        lines = [
            f"{handler} GPU PAGE FAULT: addr = {error.address:X} pid= {os.getpid()}",
            f"{handler} context=gfx3d_user ({access} {kind} fault)",
        ]
        if self._dispatcher.board.halts_on_page_fault:
            self._dispatcher.log(*lines)
            raise error
        self._dispatcher.log(*lines, describe(self, error, self._dispatcher.host.buffers))

    def _run(self, command: Command) -> None:
        self._set_clock(command, self._working_speed)
        self.order.reach(command.position)
        self.begin_submission(invalidate=command.context is not self._context)
        self._context = command.context
        for address, words in command.buffers:
            self.run_indirect_buffer(address, words)
        self.end_submission(memstore.retired_address(command.context.id), command.timestamp)
        self._set_clock(None, 0.0)

    def _set_clock(self, command: Command | None, speed: float) -> None:
        self._clock = _Clock(command, self.running_seconds(command) if command else 0.0, time.monotonic(), speed)

    def _failed(self, error: Exception) -> None:
        self._dispatcher.fault(self, describe(self, error, self._dispatcher.host.buffers))
