"""The buffers that a client has told us of, as tables for the generated code and as words for reports."""

from __future__ import annotations

import bisect
import ctypes
import itertools
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from baregpu.core.units import KIB
from baregpu.host.interface import Temporary
from baregpu.mockgpu.memory import ADDRESS_LIMIT
from baregpu.mockgpu.pages import ALL_GARBAGE_BYTES, GARBAGE_WORD
from baregpu.mockgpu.sanitizer.state import Contents, Row

NEARBY_BYTES = 64 * KIB  # An unmapped address this close to a buffer is taken for an overrun.
REMEMBERED_RETURNS = 256
FOLLOWED_PLANS = 8  # The oldest. Any other arena is checked as one buffer.
WIDTH = len(Row._fields_)
WAS_WRITTEN = Row.was_written.offset // 8


@dataclass(slots=True)
class Buffer:
    block_start: int
    block_end: int
    start: int
    end: int
    name: str
    contents: Contents
    born: int = 1
    is_freed: bool = False
    noun: str = "buffer"

    def row(self) -> array[int]:
        end = self.start if self.is_freed else self.end
        return array("Q", (self.block_start, self.block_end, self.start, end, self.born, self.contents, 0))

    def moved(self, distance: int) -> Buffer:
        block_start, block_end, start, end = (
            edge + distance for edge in (self.block_start, self.block_end, self.start, self.end)
        )
        return replace(self, block_start=block_start, block_end=block_end, start=start, end=end)

    def distance(self, address: int) -> int:
        return max(self.start - address, address - self.end + 1, 0)

    def describe(self, address: int) -> str:
        size = self.end - self.start
        name = f"{'the freed ' * self.is_freed}{self.noun} {self.name!r} ({size} bytes at {self.start:#x})"
        if address < self.start:
            return f"{self.start - address} bytes before {name}"
        if address >= self.end:
            return f"{address - self.end} bytes past the end of {name}"
        return f"at offset {address - self.start} of {name}"


@dataclass(slots=True)
class _Plan:
    arena: Buffer
    temporaries: Sequence[Temporary]
    births: dict[int, int] = field(default_factory=dict)  # The serial number of each command that wrote there

    def parts(self, command: int, serial: int) -> list[Buffer]:
        """What a command may use. Their blocks cover the arena's."""
        arena, parts = self.arena, []
        for name, offset, size, first, last in self.temporaries:
            if first <= command <= last:
                start, born = arena.start + offset, serial if first == command else self.births.get(first, arena.born)
                parts.append(Buffer(0, 0, start, start + size, name, arena.contents, born, noun="the temporary of"))
        parts.sort(key=lambda part: part.start)
        edges = [arena.block_start, *(part.start for part in parts[1:]), arena.block_end]
        parts = parts or [replace(arena, is_freed=True)]
        return [replace(part, block_start=edges[n], block_end=edges[n + 1]) for n, part in enumerate(parts)]


class View:
    """The buffers as one operation finds them."""

    def __init__(self, buffers: list[Buffer], rows: array[int], returned: Sequence[Buffer]) -> None:
        self.buffers, self.rows, self._returned = buffers, rows, returned
        self.plans: list[_Plan] = []

    def index(self, address: int) -> int:
        return bisect.bisect_right(self.buffers, address, key=lambda buffer: buffer.block_start) - 1

    def nearest(self, address: int, *, unmapped: bool = False) -> Buffer | None:
        """The buffer whose block holds the address, or one that an unmapped address was probably meant for."""
        index = min(self.index(address), len(self.buffers) - 2)
        if address < self.buffers[index].block_end and not self.buffers[index].distance(address):
            return self.buffers[index]
        if not unmapped and address >= self.buffers[index].block_end:
            return None
        near = [*self.buffers[max(1, index) : min(index + 2, len(self.buffers) - 1)]]
        near += [buffer for buffer in reversed(self._returned) if unmapped and not buffer.distance(address)]
        best = min(near, key=lambda buffer: buffer.distance(address), default=None)
        return best if best and (not unmapped or best.distance(address) <= NEARBY_BYTES) else None

    def was_written(self, buffer: Buffer) -> bool:
        first, last = self.index(buffer.block_start), self.index(buffer.block_end - 1)
        return any(self.rows[first * WIDTH + WAS_WRITTEN : (last + 1) * WIDTH : WIDTH])


class Buffers:
    """Notes take no lock, because they also come from the garbage collector. The shadow's lock covers the rest."""

    def __init__(self) -> None:
        self._notes: deque[Callable[[int], None]] = deque()
        self._buffers = [Buffer(edge, edge, edge, edge, "", Contents.GUESSED) for edge in (0, ADDRESS_LIMIT - 1)]
        self._rows = self._buffers[0].row() + self._buffers[1].row()
        self._returned: deque[Buffer] = deque(maxlen=REMEMBERED_RETURNS)
        self._plans: dict[int, _Plan] = {}
        self._aliases: dict[int, range] = {}
        """Second addresses of regions, each with the owner's. Every buffer there has a twin at the second."""

    def created(
        self,
        address: int,
        size: int,
        name: str,
        block: tuple[int, int] | None = None,
        cpu_address: int | None = None,
    ) -> None:
        """The rest of `block` is a red zone. Unless the CPU sees it, the shadow must be told of every write to it."""
        contents = Contents.UNWRITTEN
        if cpu_address is not None:
            contents = Contents.GUESSED
            if size <= ALL_GARBAGE_BYTES:
                ctypes.memmove(cpu_address, GARBAGE_WORD.to_bytes(4, "little") * (size // 4 + 1), size)
        start, end = block or (address, address + size)
        buffer = Buffer(start, end, address, address + size, name, contents)
        self._notes.append(lambda serial: self._add(buffer, serial))

    def allocated(self, address: int, size: int, name: str) -> None:
        """A kernel driver's word, for a client that says nothing itself. Its CPU may write there unseen."""
        buffer = Buffer(address, address + size, address, address + size, name, Contents.GUESSED, noun="allocation")
        self._notes.append(lambda serial: self._add(buffer, serial))

    def planned(self, address: int, temporaries: Sequence[Temporary]) -> None:
        self._notes.append(lambda _: self._plan(address, temporaries))

    def released(self, address: int) -> None:
        self._notes.append(lambda _: self._release(address))

    def returned(self, address: int, size: int) -> None:
        """The driver has this range back, and may use it for anything."""
        self._notes.append(lambda _: self._return(address, address + size))

    def aliased(self, alias: int, address: int, size: int) -> None:
        self._notes.append(lambda _: self._alias(alias, range(address, address + size)))

    def unaliased(self, alias: int) -> None:
        self._notes.append(lambda _: self._replace(*self._overlapping(alias, alias + len(self._aliases.pop(alias)))))

    def adopted(self, address: int, size: int, name: str) -> None:
        """Memory whose buffers we are not told of, and whose contents count as written."""
        buffer = Buffer(address, address + size, address, address + size, name, Contents.WRITTEN)
        self._notes.append(lambda serial: self._add(buffer, serial))

    def view(self, serial: int, command: int | None) -> View:
        """For an operation that is about to begin. One whose place in its command buffer is known sees temporaries."""
        while self._notes:
            self._notes.popleft()(serial)
        view = View(self._buffers[:], self._rows[:], tuple(self._returned))
        if command is not None:
            view.plans = list(itertools.islice(self._plans.values(), FOLLOWED_PLANS))
            for plan in view.plans:
                index, parts = view.index(plan.arena.block_start), plan.parts(command, serial)
                view.buffers[index : index + 1] = parts
                view.rows[index * WIDTH : (index + 1) * WIDTH] = sum((part.row() for part in parts), array("Q"))
        return view

    def note_births(self, view: View, serial: int, command: int) -> None:
        """A command that wrote in an arena also shows that the plans before that one have probably been carried out."""
        for index, plan in enumerate(view.plans):
            if view.was_written(plan.arena):
                plan.births[command] = serial
                for older in view.plans[: max(0, index - FOLLOWED_PLANS // 2)]:
                    self._plans.pop(older.arena.start, None)

    def forgive(self, view: View) -> None:
        """An operation was abandoned, so what it left unwritten is no news."""
        for buffer in self._buffers[1:-1]:
            if view.was_written(buffer):
                self._put(replace(buffer, contents=Contents.WRITTEN))

    def written_by_cpu(self, address: int, size: int) -> None:
        """No GPU may have reached the buffer yet, and so it may have no cells."""
        index, end = self._overlapping(address, address + 1)
        if index < end:
            buffer = self._buffers[index]
            if address <= buffer.start and buffer.end <= address + size:
                self._put(replace(buffer, contents=Contents.WRITTEN))

    def _add(self, buffer: Buffer, serial: int) -> None:
        if buffer.block_start < buffer.block_end:
            self._put(replace(buffer, born=serial))

    def _put(self, buffer: Buffer) -> None:
        """In place of whatever its block overlaps, at all its addresses."""
        twins = (buffer.moved(alias - own.start) for alias, own in self._aliases.items() if buffer.block_start in own)
        for each in (buffer, *twins):
            self._replace(*self._overlapping(each.block_start, each.block_end), each)

    def _alias(self, alias: int, own: range) -> None:
        self._aliases[alias] = own
        for buffer in self._buffers[slice(*self._overlapping(own.start, own.stop))]:
            twin = buffer.moved(alias - own.start)
            self._replace(*self._overlapping(twin.block_start, twin.block_end), twin)

    def _plan(self, address: int, temporaries: Sequence[Temporary]) -> None:
        index, end = self._overlapping(address, address + 1)
        # A command that has nothing to do is left out of its command buffer, and the later ones move up.
        if index < end and all(temporary.size for temporary in temporaries):
            self._plans[address] = _Plan(self._buffers[index], temporaries)

    def _release(self, address: int) -> None:
        index, end = self._overlapping(address, address + 1)
        if index < end:
            self._put(replace(self._buffers[index], is_freed=True))

    def _return(self, start: int, end: int) -> None:
        first, last = self._overlapping(start, end)
        self._returned += (replace(buffer, is_freed=True) for buffer in self._buffers[first:last])
        self._replace(first, last)

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        count = len(self._buffers) - 1
        first = bisect.bisect_right(self._buffers, start, 1, count, key=lambda buffer: buffer.block_end)
        return first, bisect.bisect_left(self._buffers, end, first, count, key=lambda buffer: buffer.block_start)

    def _replace(self, first: int, last: int, buffer: Buffer | None = None) -> None:
        for old in self._buffers[first:last]:
            self._plans.pop(old.start, None)
        self._buffers[first:last] = [buffer] if buffer else []
        self._rows[first * WIDTH : last * WIDTH] = buffer.row() if buffer else array("Q")
