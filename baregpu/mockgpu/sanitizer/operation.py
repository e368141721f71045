"""What the queues tell the checks of memory: who is accessing it, and what that access may rely on."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Protocol

MAX_SOURCES = 1 << 10
"""A source is one way in which one queue, or the CPU, reaches memory. Source 0 stands for no access at all."""


class History(Protocol):
    def name(self, source: int, number: int) -> str:
        """An earlier operation, in words: "a copy on SDMA queue 0 of GPU 1", or a kernel's name and queue."""

    def missing(self, source: int, number: int, later: Operation) -> str:
        """The wait or the cache operation that would have put that one before `later`, in words."""


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """One dispatch, copy, fill or store. Each table has a 64-bit row for every source that has been used.

    A row holds the number up to which that source's operations are known to come first. Numbers start at 1.
    """

    source: int
    number: int
    finished: array[int]
    """They had ended when this one began, so it may overwrite what they read or wrote."""
    visible: array[int]
    """It sees what they wrote: the caches between them were written back and invalidated."""
    visible_uniformly: array[int]
    """The same, for loads through the scalar or constant cache."""
    history: History
