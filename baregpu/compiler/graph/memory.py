"""Packs temporaries into one arena, so that those that never live together share memory."""

import bisect
import heapq
from collections.abc import Mapping
from typing import NamedTuple

from baregpu.core.units import align_up

ALIGNMENT = 256
"""Kernels count on it for every buffer."""


class Lifetime(NamedTuple):
    size: int
    first: int
    last: int
    """The first and the last step that use it."""


def pack(lifetimes: Mapping[int, Lifetime]) -> tuple[dict[int, int], int]:
    """An offset for each, by best fit in order of birth, and the size of the arena."""
    offsets: dict[int, int] = {}
    deaths: list[tuple[int, int, int]] = []
    space, total = _FreeSpace(), 0
    for slot, (size, first, last) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        while deaths and deaths[0][0] < first:
            space.release(*heapq.heappop(deaths)[1:])
        room = align_up(max(size, 1), ALIGNMENT)
        offset = offsets[slot] = space.claim(room)
        heapq.heappush(deaths, (last, offset, offset + room))
        total = max(total, offset + size)
    return offsets, total


class _FreeSpace:
    """The gaps below `top`, with neighbours joined, and everything from there on."""

    def __init__(self) -> None:
        self.top = 0
        self.by_size: list[tuple[int, int]] = []
        self.ends: dict[int, int] = {}
        self.starts: dict[int, int] = {}

    def claim(self, size: int) -> int:
        best = bisect.bisect_left(self.by_size, (size, 0))
        if best == len(self.by_size):
            self.top += size
            return self.top - size
        start = self.by_size[best][1]
        end = self._remove(start)
        if start + size < end:
            self.release(start + size, end)
        return start

    def release(self, start: int, end: int) -> None:
        if start in self.starts:
            start = self.starts[start]
            self._remove(start)
        if end in self.ends:
            end = self._remove(end)
        if end == self.top:
            self.top = start
        else:
            self.ends[start], self.starts[end] = end, start
            bisect.insort(self.by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self.ends.pop(start)
        del self.starts[end], self.by_size[bisect.bisect_left(self.by_size, (end - start, start))]
        return end
