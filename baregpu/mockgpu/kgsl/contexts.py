"""Contexts, their 32-bit timestamps, and what waits in their queues (adreno_drawctxt.c, kgsl_drawobj.c)."""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from baregpu.autogen import kgsl
from baregpu.mockgpu.diagnostics import Refusal

TIMESTAMP_MASK = (1 << 32) - 1
TIMESTAMP_WINDOW = 1 << 31


def is_later(a: int, b: int) -> bool:
    """Across a wrap too (timestamp_cmp)."""
    return 0 < (a - b) & TIMESTAMP_MASK < TIMESTAMP_WINDOW


class IndirectBuffer(NamedTuple):
    address: int
    words: int


@dataclass(eq=False, slots=True)
class Command:
    """Without buffers it is a marker, which only advances the timestamp."""

    context: Context
    buffers: list[IndirectBuffer]
    timestamp: int = 0
    position: int = 0
    """How many submissions the process made before the CPU let this one run."""
    may_skip: bool = False
    """Whether the context survives a fault in it."""
    follows_skip: bool = False


class SyncPoint(NamedTuple):
    context: Context
    timestamp: int


@dataclass(eq=False, slots=True)
class Context:
    id: int
    flags: int
    file: object
    record: kgsl.kgsl_devmemstore
    queued: int = 0
    queue: deque[Command | list[SyncPoint]] = field(default_factory=deque)
    """What is not in the ring yet."""
    events: list[tuple[int, Callable[[], None]]] = field(default_factory=list)
    reset_status: int = kgsl.KGSL_CTX_STAT_NO_ERROR
    invalid: bool = False
    detached: bool = False
    gone: bool = False
    """It is detached, and its last command has ended."""
    skipped: bool = False
    """A command was skipped, and the next one shows whether that has helped."""
    recovered: bool = False
    """It has, and the next submission or wait reports it."""

    @property
    def priority(self) -> int:
        """The lowest comes first."""
        return (self.flags & kgsl.KGSL_CONTEXT_PRIORITY_MASK) >> kgsl.KGSL_CONTEXT_PRIORITY_SHIFT

    def has_retired(self, timestamp: int) -> bool:
        """The events of a context that has failed or gone are cancelled, which ends their waits too."""
        return self.invalid or self.gone or not is_later(timestamp, self.record.eoptimestamp)

    def retire(self, timestamp: int) -> None:
        self.record.soptimestamp = self.record.eoptimestamp = timestamp

    def run_events(self) -> None:
        for timestamp, action in self.events.copy():
            if self.has_retired(timestamp):
                self.events.remove((timestamp, action))
                action()

    def check_usable(self) -> None:
        if self.invalid:  # No Refusal, so that the log still ends with the fault's cause.
            raise OSError(errno.EDEADLK, f"context {self.id} was invalidated by a fault (_check_context_state)")
        if self.detached:
            raise Refusal(errno.ENOENT, f"context {self.id} was destroyed (_check_context_state)")

    def report_recovery(self, source: str) -> None:
        """Once, at the end of a call that has otherwise succeeded."""
        if self.recovered:
            self.recovered = False
            raise Refusal(errno.EPROTO, f"it is done, but an earlier command faulted and was skipped ({source})")

    def check_awaitable(self, timestamp: int) -> None:
        if not self.flags & kgsl.KGSL_CONTEXT_USER_GENERATED_TS and is_later(timestamp, self.queued):
            raise Refusal(errno.EINVAL, f"timestamp {timestamp} is ahead of {self.queued}, the last (kgsl_add_event)")

    def next_timestamp(self, wanted: int) -> int:
        if not self.flags & kgsl.KGSL_CONTEXT_USER_GENERATED_TS:
            wanted = (self.queued + 1) & TIMESTAMP_MASK
        elif not is_later(wanted, self.queued):
            raise Refusal(errno.ERANGE, f"timestamp {wanted} is not ahead of {self.queued}, the last (get_timestamp)")
        return wanted
