"""Generates the check of one range of memory against its earlier accesses."""

import itertools

from baregpu.mockgpu.engine.ir import BIT, U32, U64, Value, Variable, where
from baregpu.mockgpu.engine.state import Fields
from baregpu.mockgpu.sanitizer.blocks import Estimates, each_block
from baregpu.mockgpu.sanitizer.cells import Cell, Routine, Side
from baregpu.mockgpu.sanitizer.state import (
    CELL_BYTES,
    CLOCK,
    KIND,
    LANE,
    ONE_LANE,
    PAGE_BYTES,
    REMEMBERED_OPERATIONS,
    SERIAL,
    SLOPE,
    SOURCE_BITS,
    WAVE,
    Distance,
    Kind,
    Problem,
    Report,
)

_KINDS = 1 << KIND.width
_ATOMICS = (Kind.ATOMIC, Kind.COMPARE_AND_SWAP, Kind.POLL)
_COMPATIBLE = [*itertools.product(_ATOMICS, (*_ATOMICS, Kind.MAYBE_UNLOCK)), (Kind.POLL, Kind.MAYBE_FLAG)]
# Compilers start a loop of compare-and-swap with a plain load, whose value is only a guess.
_COMPATIBLE_IN_DISPATCH = [*_COMPATIBLE, (Kind.LOAD, Kind.COMPARE_AND_SWAP)]


def _pair_bits(pairs: list[tuple[Kind, Kind]]) -> int:
    return sum({1 << a * _KINDS + b for pair in pairs for a, b in (pair, pair[::-1])})


def conflicts_ir() -> str:
    """`read_global`, `write_shared` and so on, each of `(address, host, size, stamp, data)`.

    They return whether they have filled in `Watcher.found`. A write stores `data`, unless that is null.
    """
    checks = (_Check(shared, writes) for shared in (False, True) for writes in (False, True))
    return "".join(check.function(check.name) for check in checks)


def lane_at(stamp: Value, address: Value) -> Value:
    slope = SLOPE.of(stamp)
    return LANE.of(stamp + where(slope.eq(ONE_LANE), 0, address >> slope))


def is_written(b: Routine, cell: Cell, shared: bool) -> Value:
    if shared:
        return cell.owner.eq(b.watcher["owner"])
    return (SERIAL.of(cell.owner) >= b.watcher["born"]) & KIND.of(cell.stamp).ne(Kind.UNWRITTEN)


def report(
    b: Routine, name: str, problem: Problem, address: Value, stamp: Value, shared: bool, writes: Value
) -> Fields:
    fields = Fields(b.watcher.at(name), Report)
    fields["problem"], fields["address"], fields["is_shared"], fields["writes"] = problem, address, shared, writes
    fields["owner"], fields["stamp"] = b.watcher["owner"], stamp
    return fields


def is_pending(b: Routine, serial: Value, table: Value) -> Value:
    """Whether another operation is not among those that the table puts first."""
    watcher, pending = b.watcher, Variable(b.constant(0, BIT))
    is_recent = (watcher["serial"] - serial).signed < REMEMBERED_OPERATIONS // 2
    with b.when((serial > watcher["forgiven"]) & is_recent):
        identity = b.load(watcher["operations"] + (serial & REMEMBERED_OPERATIONS - 1) * 8)
        source = identity & (1 << SOURCE_BITS) - 1
        known = b.load(table + where(source < watcher["sources"], source, 0) * 8)
        pending.set((identity >> SOURCE_BITS > known) & identity.ne(watcher["identity"]))
    return pending.get()


class _Check(Routine):
    def __init__(self, shared: bool, writes: bool) -> None:
        super().__init__(5)
        self.shared, self.writes = shared, writes
        self.name = f"{'write' if writes else 'read'}_{'shared' if shared else 'global'}"
        address, host, size, self.stamp, data = self.given
        self.owner, self.passed, self.synced = (self.watcher[name] for name in ("owner", "passed", "synced"))
        self.failed, self.saw_unwritten = Variable(self.constant(0, BIT)), Variable(self.constant(0, BIT))
        key = address if shared else host
        with self.each_page(key, size) as (start, self.size):
            self.address, self.host, self.offset = address + start, host + start, key + start & PAGE_BYTES - 1
            self.data = where(data.eq(0), 0, data + start)
            page, self.stop = self.page(key + start, shared), self.new_name()
            with self.locked(page, shared):
                self._check_page(page)
                self.place(self.stop)
            with self.when(self.failed.get(), rarely=True):
                self.leave(1)
        with self.when(self.saw_unwritten.get()):
            self.invoke(f"suspect_{'shared' if shared else 'global'}", address, host, size, self.stamp)
        self.leave(0)

    def _check_page(self, page: Fields) -> None:
        writers, readers = Side(self, page, "writers"), Side(self, page, "readers")
        self._compare(writers, writers.name)
        self._compare(writers, writers.others)
        if self.writes:
            self._compare(readers, readers.name)
            self._compare(readers, readers.others)
            self._store()
        else:
            self.saw_unwritten.set(self.saw_unwritten.get() | page["writers"].eq(0))
            # An atomic is recorded as a write. Among the readers it would only displace those that it races with.
            kind = KIND.of(self.stamp)
            self.jump_if(kind.eq(Kind.ATOMIC) | kind.eq(Kind.COMPARE_AND_SWAP), self.stop)
        self._record(writers if self.writes else readers)

    def _compare(self, side: Side, field: str) -> None:
        cells, after_write = side.page[field], side.name == "writers"
        table = self.watcher["finished" if self.writes else "sees"]
        wants_writer, doubtful, done = not self.writes and field == "writers", self.new_name(), self.new_name()
        self.jump_if(cells.eq(0), done)
        first, last = side.ends(self.offset, self.size)
        with self.when(first.ne(last)):
            estimates = self._estimates(cells + first * CELL_BYTES, table)
            with each_block(self, first, last) as block:
                some = block.load(cells)
                doubts = estimates.distances(some).ne(Distance.ORDERED)
                doubts = doubts | ~is_written(self, some, self.shared) if wants_writer else doubts
                self.jump_if(block.any(doubts), doubtful, rarely=True)
            self.jump(done)
        self.place(doubtful)
        with side.each_cell(self.offset, self.size) as (place, start, end):
            cell, fine = Cell.load(cells + place), self.new_name()
            if wants_writer:
                with self.when(~is_written(self, cell, self.shared)):
                    self.saw_unwritten.set(1)
                    self.jump(fine)
            with self.when(self._distance(cell, start, end, table, after_write).ne(Distance.ORDERED), rarely=True):
                pair = KIND.of(cell.stamp) * _KINDS + KIND.of(self.stamp)
                is_own = SERIAL.of(cell.owner).eq(SERIAL.of(self.owner))
                compatible = where(is_own, _pair_bits(_COMPATIBLE_IN_DISPATCH), self.constant(_pair_bits(_COMPATIBLE)))
                self.jump_if((compatible >> pair & 1).ne(0), fine)
                if self.writes and after_write:
                    # Threads that store what is there already agree, whichever comes first.
                    with self.when(self.data.ne(0) & is_own):
                        difference = self.libc("memcmp", self.host + start, self.data + start, end - start)
                        self.jump_if(difference.to(U32).eq(0), fine)
                self._fail(Problem.AFTER_WRITE if after_write else Problem.AFTER_READ, cell, start, end)
            self.place(fine)
        self.place(done)

    def _estimates(self, first_cell: Value, table: Value) -> Estimates:
        settled = None
        if not self.shared:
            serial = SERIAL.of(self.load(first_cell))
            settled = where(is_pending(self, serial, table), 0, serial)
        return Estimates(Cell(self.owner, self.stamp), self.passed, self.synced, settled)

    def _fail(self, problem: Problem, cell: Cell, start: Value, end: Value) -> None:
        first = self.address + start
        address = where(self._is_same_thread(cell, first), self.address + end - 1, first)
        found = report(self, "found", problem, address, self.stamp, self.shared, self.constant(self.writes))
        found["other_owner"], found["other_stamp"] = cell
        self.failed.set(1)
        self.jump(self.stop)

    def _record(self, side: Side) -> None:
        side.fit(self.offset, self.size, self.shared)
        cells, table, wrote = side.page[side.name], self.watcher["finished"], side.name == "writers"
        (first, final), unsettled, done = side.ends(self.offset, self.size), self.new_name(), self.new_name()
        is_atomic = (KIND.of(self.stamp) >= Kind.ATOMIC) & wrote
        with self.when(first.ne(final) & ~is_atomic):
            estimates = self._estimates(cells + first * CELL_BYTES, table)
            with each_block(self, first, final) as block:
                estimates.record(side, block, self.shared, unsettled)
            self.jump(done)
        self.place(unsettled)
        with side.each_cell(self.offset, self.size) as (place, start, end):
            last = Cell.load(cells + place)
            distance = self._distance(last, start, end, table, wrote)
            keeps_last = is_atomic & self._is_own_plain_write(last)
            with self.when(distance.ne(Distance.ORDERED) | keeps_last):
                other = side.other_cells(self.shared) + place
                rival = Cell.load(other)
                with self.when(~(is_atomic & self._is_own_plain_write(rival)) | keeps_last):
                    rank = where(keeps_last, Distance.GROUPS, distance)
                    with self.when(rank > self._distance(rival, start, end, table, wrote)):
                        last.store(other)
            Cell(self.owner, self.stamp).store(cells + place)
        self.place(done)

    def _is_own_plain_write(self, cell: Cell) -> Value:
        """An atomic must not hide such a write: the atomics of other threads race with the write alone."""
        is_plain = cell.owner.eq(self.owner) & (KIND.of(cell.stamp) < Kind.MAYBE_UNLOCK)
        return is_plain & (CLOCK.of(cell.stamp) >= self.passed) if self.shared else is_plain

    def _store(self) -> None:
        """A flag is stored in one piece and only once, which memcpy does not promise."""
        with self.when(self.data.ne(0)):
            stored = self.new_name()
            for element, lanes in ((U32, 0), (U64, 0), (U64, 2)):
                with self.when(self.size.eq(element.bits // 8 * max(1, lanes))):
                    self.store(self.host, self.load(self.data, element, lanes), volatile=True)
                    self.jump(stored)
            self.copy(self.host, self.data, self.size)
            self.place(stored)

    def _is_same_thread(self, cell: Cell, address: Value) -> Value:
        same_wave = cell.owner.eq(self.owner) & WAVE.of(cell.stamp ^ self.stamp).eq(0)
        return same_wave & lane_at(cell.stamp, address).eq(lane_at(self.stamp, address))

    def _distance(self, cell: Cell, start: Value, end: Value, table: Value, wrote: bool) -> Value:
        distance, unordered, known = Variable(self.constant(Distance.ORDERED)), self.new_name(), self.new_name()
        with self.when(cell.owner.eq(self.owner)):
            time = CLOCK.of(cell.stamp)
            self.jump_if(time < self.passed, known)
            with self.when(WAVE.of(cell.stamp ^ self.stamp).eq(0)):
                self.jump_if(time < self.synced, known)
                first, last = self.address + start, self.address + end - 1
                self.jump_if(self._is_same_thread(cell, first) & self._is_same_thread(cell, last), known)
                distance.set(Distance.LANES)
                self.jump(unordered)
            distance.set(Distance.WAVES)
            self.jump(unordered)
        if not self.shared:  # There any other owner is a workgroup that has ended.
            serial = SERIAL.of(cell.owner)
            with self.when(serial.eq(SERIAL.of(self.owner))):
                distance.set(Distance.GROUPS)
                self.jump(unordered)
            distance.set(is_pending(self, serial, table).to(U64) * Distance.OPERATIONS)
        self.jump(known)
        self.place(unordered)
        with self.when(self.watcher["acquired"].ne(0), rarely=True):
            handed_over = self.invoke("was_handed_over", *cell, self._needs_fence(cell).to(U64) if wrote else 0)
            distance.set(where(handed_over.ne(0), Distance.ORDERED, distance.get()))
        self.place(known)
        return distance.get()

    def _needs_fence(self, write: Cell) -> Value:
        """Inside a workgroup a fence may compile to nothing. A flag itself may be reset, but not read, without one."""
        kind, is_distant = KIND.of(write.stamp), write.owner.ne(self.owner)
        if self.writes:
            return is_distant & (kind < Kind.MAYBE_UNLOCK)
        return is_distant | kind.eq(Kind.ATOMIC) & (not self.shared)
