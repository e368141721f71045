"""Packs temporaries into one arena, so that those that never live together share memory."""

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
    """An offset for each, by first fit in order of birth, and the size of the arena."""
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for slot, (size, first, last) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = sorted(entry for entry in live if entry[2] >= first)
        offset = 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        offsets[slot] = offset
        live.append((offset, align_up(offset + size, ALIGNMENT), last))
        total = max(total, offset + size)
    return offsets, total
