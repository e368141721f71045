"""Page tables for any vendor: a driver describes the format, and says where tables live.

The tree is mirrored in Python, since reading it back through a BAR is slow. The caller does the locking.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from baregpu.hcq.ranges import Run

Attributes = TypeVar("Attributes")
"""Whatever a vendor's entries say besides the address: permissions, caching, VRAM or system memory."""


class Level(NamedTuple):
    shift: int
    """An entry covers 2^shift bytes."""
    index_bits: int
    holds_pages: bool
    entry_bytes: int = 8
    beside_next: bool = False
    """Its tables hold only pages, and hang from the same entries as the next level's: NVIDIA's dual entries."""


class Format(ABC, Generic[Attributes]):
    levels: Sequence[Level]
    """From the root down. `depth` is a position in it."""

    @abstractmethod
    def table_entry(self, depth: int, table: int) -> int:
        """An entry that leads to the table of level `depth + 1` at this physical address.

        An entry that leads to two tables is the OR of what this gives for each.
        """

    @abstractmethod
    def page_entry(self, depth: int, physical: int, fragment_shift: int, attributes: Attributes) -> int:
        """An entry at `depth` for a page.

        The page lies in a block of 2^fragment_shift bytes that is contiguous, and aligned to its size both
        virtually and physically. Any smaller promise is true as well.
        """

    def empty_entry(self, depth: int) -> int:
        return 0


class TableMemory(ABC):
    @abstractmethod
    def allocate(self, size: int) -> int:
        """The physical address of room for a table, with any contents. Raises OutOfMemory."""

    @abstractmethod
    def free(self, address: int, size: int) -> None: ...

    @abstractmethod
    def write(self, address: int, entries: bytes) -> None:
        """Store whole entries. The device may be walking other entries of the same table."""

    @abstractmethod
    def flush(self) -> None:
        """Make the writes reach the device, drop its cached translations, and wait for that."""


@dataclass(slots=True)
class _Table:
    address: int
    depth: int
    children: dict[int, dict[int, _Table]] = field(default_factory=dict)
    """By index, then by depth."""
    pages: int = 0


class _Span(NamedTuple):
    """Neighbouring pages in one table, and in one fragment."""

    depth: int
    virtual: int
    physical: int
    pages: int
    fragment_shift: int


class PageTables(Generic[Attributes]):
    """One address space. It uses the largest pages that the addresses allow."""

    def __init__(self, format: Format[Attributes], memory: TableMemory) -> None:
        self._format = format
        self._levels = format.levels
        self._memory = memory
        self._paths = [
            [depth for depth in range(1, last + 1) if depth == last or not self._levels[depth].beside_next]
            for last in range(len(self._levels))
        ]
        """For each depth, the depths of the tables on the way there, after the root."""
        self._ranges: list[Run] = []
        self._spans: dict[int, list[_Span]] = {}
        self.entries_written = 0
        """Without those that clear a new table."""
        self._root = self._new_table(0)

    @property
    def root(self) -> int:
        return self._root.address

    def map(self, virtual: int, runs: Iterable[tuple[int, int]], attributes: Attributes) -> None:
        """Map physical runs (address, size) one after another from `virtual`, and flush. All of them, or none."""
        merged = _merged(runs)
        whole = Run(virtual, sum(run.size for run in merged))
        page, limit = 1 << self._levels[-1].shift, 1 << self._levels[0].shift + self._levels[0].index_bits
        if not merged or virtual % page or any((run.address | run.size) % page or min(run) < 0 for run in merged):
            raise ValueError(f"a mapping at {virtual:#x} must consist of whole pages of {page} bytes")
        place = bisect.bisect(self._ranges, whole)
        floor = self._ranges[place - 1].end if place else 0
        ceiling = self._ranges[place].address if place < len(self._ranges) else limit
        if not floor <= virtual <= ceiling - whole.size:
            raise ValueError(f"{whole.size:#x} bytes at {virtual:#x} overlap a mapping, or leave the address space")
        self._ranges.insert(place, whole)
        written = self._spans[virtual] = []
        try:
            for span in self._split(virtual, merged):
                table = self._walk(span.depth, span.virtual)[-1]
                # Noted first, so that a write which is interrupted is undone too.
                table.pages += span.pages
                written.append(span)
                self._write(table, span.virtual, self._page_entries(span, attributes))
            self._memory.flush()
        except BaseException:
            self.unmap(virtual)
            raise

    def unmap(self, virtual: int) -> None:
        """Remove the whole mapping that starts here. On return, the device can no longer reach its memory.

        Parts cannot be removed, so no fragment ever outlives its promise.
        """
        if virtual not in self._spans:
            raise ValueError(f"no mapping starts at {virtual:#x}")
        whole = self._ranges.pop(bisect.bisect_left(self._ranges, virtual, key=lambda run: run.address))
        for span in self._spans.pop(virtual):
            table = self._walk(span.depth, span.virtual)[-1]
            self._write(table, span.virtual, [self._format.empty_entry(span.depth)] * span.pages)
            table.pages -= span.pages
        unused = list(self._detach_empty(self._root, 0, whole))
        self._memory.flush()
        # Only now: until the flush, the device may still have been walking them.
        for table in unused:
            self._memory.free(table.address, self._table_bytes(table.depth))

    def lend(self, depth: int, virtual: int) -> list[int]:
        """The tables from the root down to `depth`, for firmware that writes entries of its own. They stay for good."""
        path = self._walk(depth, virtual)
        path[-1].pages += 1
        self._memory.flush()
        return [table.address for table in path]

    def _split(self, virtual: int, runs: Sequence[Run]) -> Iterator[_Span]:
        for physical, size in runs:
            while size:
                # The lowest bit that is set in either address bounds the fragment, and so does what is left.
                bits = virtual | physical | 1 << size.bit_length() - 1
                fragment_shift = (bits & -bits).bit_length() - 1
                depth, level = next(
                    (depth, level)
                    for depth, level in enumerate(self._levels)
                    if level.holds_pages and level.shift <= fragment_shift
                )
                step = 1 << min(fragment_shift, level.shift + level.index_bits)
                for offset in range(0, 1 << fragment_shift, step):
                    yield _Span(depth, virtual + offset, physical + offset, step >> level.shift, fragment_shift)
                taken = 1 << fragment_shift
                virtual, physical, size = virtual + taken, physical + taken, size - taken

    def _page_entries(self, span: _Span, attributes: Attributes) -> list[int]:
        shift = self._levels[span.depth].shift
        return [
            self._format.page_entry(span.depth, span.physical + (number << shift), span.fragment_shift, attributes)
            for number in range(span.pages)
        ]

    def _walk(self, depth: int, virtual: int) -> list[_Table]:
        """The tables from the root down to `depth`. Those that are missing are made."""
        path = [self._root]
        for below in self._paths[depth]:
            table = path[-1]
            index = self._index(table.depth, virtual)
            if below not in table.children.get(index, ()):
                child = self._new_table(below)
                table.children.setdefault(index, {})[below] = child
                self._link(table, virtual)
            path.append(table.children[index][below])
        return path

    def _link(self, table: _Table, virtual: int) -> None:
        """Write the entry that leads to the tables below, or to none."""
        children = table.children.get(self._index(table.depth, virtual), {})
        entry = 0 if children else self._format.empty_entry(table.depth)
        for child in children.values():
            entry |= self._format.table_entry(child.depth - 1, child.address)
        self._write(table, virtual, [entry])

    def _detach_empty(self, table: _Table, base: int, within: Run) -> Iterator[_Table]:
        level = self._levels[table.depth]
        first = max(within.address - base, 0) >> level.shift
        last = min(within.end - 1 - base >> level.shift, (1 << level.index_bits) - 1)
        for index in table.children.keys() & range(first, last + 1) if table.children else ():
            start, children = base + (index << level.shift), table.children[index]
            for child in list(children.values()):
                yield from self._detach_empty(child, start, within)
                if not child.pages and not child.children:
                    del children[child.depth]
                    if not children:
                        del table.children[index]
                    self._link(table, start)
                    yield child

    def _new_table(self, depth: int) -> _Table:
        level = self._levels[depth]
        table = _Table(self._memory.allocate(self._table_bytes(depth)), depth)
        empty = self._format.empty_entry(depth).to_bytes(level.entry_bytes, "little")
        self._memory.write(table.address, empty * (1 << level.index_bits))
        return table

    def _write(self, table: _Table, virtual: int, entries: Sequence[int]) -> None:
        width = self._levels[table.depth].entry_bytes
        content = b"".join(entry.to_bytes(width, "little") for entry in entries)
        self._memory.write(table.address + self._index(table.depth, virtual) * width, content)
        self.entries_written += len(entries)

    def _index(self, depth: int, virtual: int) -> int:
        level = self._levels[depth]
        return (virtual >> level.shift) % (1 << level.index_bits)

    def _table_bytes(self, depth: int) -> int:
        return self._levels[depth].entry_bytes << self._levels[depth].index_bits


def _merged(runs: Iterable[tuple[int, int]]) -> list[Run]:
    merged: list[Run] = []
    for address, size in runs:
        if merged and merged[-1].end == address:
            merged[-1] = Run(merged[-1].address, merged[-1].size + size)
        elif size:
            merged.append(Run(address, size))
    return merged
