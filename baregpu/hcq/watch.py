"""Where the profiler listens to every device. While none does, each hook costs one comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from baregpu.core.lines import Line
    from baregpu.hcq.allocator import Block
    from baregpu.hcq.buffer import Buffer
    from baregpu.hcq.device import Device
    from baregpu.hcq.queue import Queue, Submission
    from baregpu.hcq.recording import Recording


class Watcher(Protocol):
    def submit(self, queue: Queue, recording: Recording, bindings: Sequence[Buffer | int]) -> Submission:
        """Stands in for `Queue.submit`, which it calls with a recording that is not `watched`."""

    def next_lines(self, recording: Recording, lines: Sequence[Line | None]) -> None:
        """Replaces `recording.lines` for this thread's next submission."""

    def memory_changed(self, device: Device, block: Block, change: int) -> None:
        """So many more bytes are in use. The garbage collector may call this anywhere."""


current: Watcher | None = None
