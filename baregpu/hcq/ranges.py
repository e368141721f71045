"""Handing out ranges of addresses: VRAM, or a virtual address space. The caller does the locking."""

import bisect
from typing import NamedTuple

from baregpu.core.errors import OutOfMemory
from baregpu.core.units import align_up, format_bytes


class Run(NamedTuple):
    """Contiguous addresses."""

    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


class RangeAllocator:
    """First fit. The same calls give the same addresses, so a warm start finds what the cold boot placed."""

    def __init__(self, start: int, size: int) -> None:
        self._holes = [Run(start, size)] if size else []
        self._taken: set[Run] = set()

    @property
    def free_bytes(self) -> int:
        return sum(hole.size for hole in self._holes)

    def allocate(self, size: int, alignment: int = 1, *, below: int | None = None, high: bool = False) -> Run:
        """The lowest place that fits, or with `high` the highest. `below` keeps it inside a window, such as a BAR."""
        if size <= 0:
            raise ValueError(f"cannot allocate {size} bytes")
        for hole in reversed(self._holes) if high else self._holes:
            last = (hole.end if below is None else min(hole.end, below)) - size
            address = last - last % alignment if high else align_up(hole.address, alignment)
            if hole.address <= address <= last:
                return self.reserve(address, size)
        raise OutOfMemory(f"no room for {format_bytes(size)} in one piece; {format_bytes(self.free_bytes)} are free")

    def allocate_pieces(self, size: int, alignment: int, granule: int, *, high: bool = False) -> list[Run]:
        """One aligned run if there is one; otherwise the largest holes, in multiples of `granule`, as `size` is."""
        try:
            return [self.allocate(size, alignment, high=high)]
        except OutOfMemory:
            pieces, missing = [], size
            for hole in sorted(self._holes, key=lambda hole: -hole.size):
                start = align_up(hole.address, granule)
                if (taken := min(missing, (hole.end - start) // granule * granule)) > 0:
                    pieces.append(Run(start, taken))
                    missing -= taken
            if missing:
                raise
        return [self.reserve(*piece) for piece in pieces]

    def reserve(self, address: int, size: int) -> Run:
        """Take exactly this range, which must be free."""
        run = Run(address, size)
        number = bisect.bisect_right(self._holes, address, key=lambda hole: hole.address) - 1
        if size <= 0 or number < 0 or run.end > self._holes[number].end:
            raise ValueError(f"{size:#x} bytes at {address:#x} are not free")
        hole = self._holes[number]
        rest = (Run(hole.address, address - hole.address), Run(run.end, hole.end - run.end))
        self._holes[number : number + 1] = [part for part in rest if part.size]
        self._taken.add(run)
        return run

    def free(self, run: Run) -> None:
        if run not in self._taken:
            raise ValueError(f"{run.size:#x} bytes at {run.address:#x} were not allocated")
        self._taken.remove(run)
        first = last = bisect.bisect(self._holes, run)
        start, end = run.address, run.end
        if first and self._holes[first - 1].end == start:
            first -= 1
            start = self._holes[first].address
        if last < len(self._holes) and self._holes[last].address == end:
            end = self._holes[last].end
            last += 1
        self._holes[first:last] = [Run(start, end - start)]
