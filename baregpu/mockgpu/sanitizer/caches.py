"""What is certain at one point of a queue: which operations have ended, and how far their writes have come.

The model follows the rules and not the cache lines. A write is stale for a reader until every cache between them has
been flushed, whether or not that cache held the address.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

Clock = Mapping[int, int]
"""For each source, the number up to which its operations are meant. Never changed once made."""
NEVER: Clock = {}


class Path(enum.Enum):
    """How an operation reaches memory."""

    SHADER = enum.auto()
    """It reads through all caches, and writes through to L2."""
    L2 = enum.auto()
    MEMORY = enum.auto()
    PACKET = enum.auto()
    """Data in the command stream, which every later reader of L2 or of memory finds."""
    QUEUED = enum.auto()
    """Adreno's command processor. It reads memory, and its writes wait in a queue."""


class Flush(enum.Flag):
    WRITE_BACK_L2 = enum.auto()
    L2 = enum.auto()
    L1 = enum.auto()
    VECTOR = enum.auto()
    SCALAR = enum.auto()
    QUEUED_WRITES = enum.auto()
    NEAR = L1 | VECTOR | SCALAR
    ALL = WRITE_BACK_L2 | L2 | NEAR


NO_FLUSH = Flush(0)


def join(a: Clock, b: Clock) -> Clock:
    if a is b:
        return a
    later = {source: number for source, number in b.items() if number > a.get(source, 0)}
    return {**a, **later} if later else a


class View(NamedTuple):
    """All but the first are the writes that a reader finds at that level."""

    ended: Clock = NEVER
    memory: Clock = NEVER
    l2: Clock = NEVER
    l1: Clock = NEVER
    vector: Clock = NEVER
    scalar: Clock = NEVER

    def after(self, operations: Clock, path: Path) -> View:
        """Once these have ended."""
        return self._replace(
            ended=join(self.ended, operations),
            memory=join(self.memory, operations) if path in (Path.MEMORY, Path.PACKET) else self.memory,
            l2=self.l2 if path in (Path.MEMORY, Path.QUEUED) else join(self.l2, operations),
        )

    def flushed(self, flush: Flush) -> View:
        ended, memory, l2, l1, vector, scalar = self
        if Flush.WRITE_BACK_L2 in flush:
            memory = join(memory, l2)
        if Flush.L2 in flush:
            l2 = join(l2, memory)
        if Flush.L1 in flush:
            l1 = join(l1, l2)
        if Flush.VECTOR in flush:
            vector = join(vector, l1)
        if Flush.SCALAR in flush:
            scalar = join(scalar, l1)
        return View(ended, memory, l2, l1, vector, scalar)

    def hearing(self, other: View, *, same_gpu: bool) -> View:
        """Once it is known that another queue, or the CPU, has come to the point `other`."""
        if same_gpu:
            return View(*map(join, self, other))
        return self._replace(ended=join(self.ended, other.ended), memory=join(self.memory, other.memory))

    def seen_through(self, path: Path) -> Clock:
        return self.vector if path is Path.SHADER else self.l2 if path is Path.L2 else self.memory

    def missing_flush(self, source: int, number: int, writer: Path, reader: Path) -> str:
        """The first step that a write, which has ended, still has to take."""
        in_memory, in_l2, in_l1, in_vector = (
            level.get(source, 0) >= number for level in (self.memory, self.l2, self.l1, self.vector)
        )
        if not in_memory and writer is Path.QUEUED:
            return "no CP_WAIT_MEM_WRITES lies between them"
        if not in_memory and (reader in (Path.MEMORY, Path.QUEUED) or not in_l2):
            return "nothing wrote the writer's L2 cache back"
        if not in_l2:
            return "nothing invalidated the reader's L2 cache"
        if in_vector:
            return "nothing invalidated the scalar cache"
        return f"nothing invalidated the shaders' {'vector' if in_l1 else 'L1'} caches"
