"""The CPU's cache over a write-back object that the GPU does not snoop, at its worst: it never evicts a line."""

import numpy as np
from numpy.typing import NDArray

from baregpu.mockgpu.pages import Pages
from baregpu.native.loader import view_of

LINE_BYTES = 64
STEP_LINES = 1 << 16


class CpuCache:
    """The CPU maps `pages`, and the GPU the memory behind them. A line is dirty if it differs from its clean copy."""

    def __init__(self, memory: Pages) -> None:
        self.pages = Pages(memory.size, shared=True)
        self._memory, self._clean = memory, Pages(memory.size, shared=False)

    def maintain(self, offset: int, size: int, *, invalidate: bool, written: bool) -> None:
        """On AArch64 KGSL cleans even when it is only asked to invalidate (_fixup_cache_range_op).

        A store of the value that a line already held leaves no trace, so `written` takes every line to be dirty.
        """
        end = -(-(offset + size) // LINE_BYTES)
        for first in range(offset // LINE_BYTES, end, STEP_LINES):
            part = slice(first, min(first + STEP_LINES, end))
            memory, cached, clean = (_lines(pages)[part] for pages in (self._memory, self.pages, self._clean))
            dirty = slice(None) if written else (cached != clean).any(1)
            memory[dirty] = clean[dirty] = cached[dirty]
            if invalidate:
                stale = (memory != clean).any(1)
                cached[stale] = clean[stale] = memory[stale]

    def release(self) -> None:
        self.pages.release()
        self._clean.release()


def _lines(pages: Pages) -> NDArray[np.uint64]:
    return np.frombuffer(view_of(pages.address, pages.size), np.uint64).reshape(pages.size // LINE_BYTES, -1)
