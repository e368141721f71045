"""Generates the ways around a full check, for the accesses that make up most of a kernel."""

import ctypes

from baregpu.mockgpu.engine.ir import U32, Value, where
from baregpu.mockgpu.engine.state import Fields, Use
from baregpu.mockgpu.sanitizer.cells import Cell, Routine, Side
from baregpu.mockgpu.sanitizer.state import (
    CELL_BYTES,
    CLOCK,
    GROUP,
    PAGE_SHIFT,
    RECENT_READS_BITS,
    WAVE,
    RecentRead,
)

MANY = -1
WORD_DEPTH = PAGE_SHIFT - 2
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio


class Repetition:
    """Once two workgroups have read a range, any write to it will race with one of them: more readers add nothing.

    In shared memory the same holds for two waves, until the next barrier.
    """

    def __init__(self, b: Routine, address: Value, size: Value, stamp: Value, use: Value, shared: bool) -> None:
        watcher, self._b = b.watcher, b
        mixed = address * HASH_MULTIPLIER
        slot = mixed >> 64 - RECENT_READS_BITS & ~1 | shared
        self._entry = Fields(watcher.at("recent_reads") + slot * ctypes.sizeof(RecentRead), RecentRead)
        period = GROUP.of(watcher["owner"]) << 32 | watcher["passed"] if shared else b.constant(MANY)
        self._key = {"address": address, "shape": size << 8 | use, "period": period}
        self._reader = WAVE.of(stamp) if shared else watcher["owner"]
        self._applies = (use <= Use.UNIFORM_LOAD) & watcher["acquired"].eq(0)
        # What is read once, as weights are, rarely displaces what every workgroup reads.
        self._is_free = self._entry["reader"].ne(MANY) | (mixed >> 32 & 0xF).eq(0) | shared
        self._is_known = self._applies
        for name, value in self._key.items():
            self._is_known &= self._entry[name].eq(value)
        self._is_repeated = self._entry["reader"].eq(self._reader)
        is_own = self._is_repeated & watcher["lockstep"].ne(0) & shared
        self.is_needless = self._is_known & (self._entry["reader"].eq(MANY) | is_own)

    def note(self) -> None:
        """The read has been checked and recorded."""
        with self._b.when(self._applies & self._is_free):
            for name, value in self._key.items():
                self._entry[name] = value
            self._entry["reader"] = where(self._is_known & ~self._is_repeated, MANY, self._reader)


def store_shared_word(b: Routine, offset: Value, host: Value, stamp: Value, data: Value, done: str) -> None:
    """Jumps to `done` if the word has a cell to itself, and nothing has touched it since the barrier."""
    page, owner, passed = b.page(offset, shared=True), b.watcher["owner"], b.watcher["passed"]
    writers, readers, unusual = Side(b, page, "writers"), Side(b, page, "readers"), b.new_name()
    b.jump_if(page[writers.depth].ne(WORD_DEPTH) | (page[readers.depth] > WORD_DEPTH), unusual)
    places = []
    for side in (writers, readers):
        index = (offset & (1 << PAGE_SHIFT) - 1) >> PAGE_SHIFT - page[side.depth]
        places.append(index * CELL_BYTES)
        # An earlier access that is still of concern is never in the second array alone.
        with b.when(page[side.name].ne(0)):
            cell = Cell.load(page[side.name] + places[-1])
            b.jump_if(cell.owner.eq(owner) & (CLOCK.of(cell.stamp) >= passed), unusual)
    Cell(owner, stamp).store(page[writers.name] + places[0])
    b.store(host, b.load(data, U32))
    b.jump(done)
    b.place(unusual)
