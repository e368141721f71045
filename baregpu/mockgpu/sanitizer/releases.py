"""What a wait learns from the word that it waited for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baregpu.mockgpu.sanitizer.caches import View

WORD_BYTES = 8
BLOCK_BYTES = 256
"""A client's notes name a signal by the aligned block that holds its words."""
REMEMBERED_VALUES = 16
REMEMBERED_WORDS = 1 << 14


class Release(NamedTuple):
    value: int
    """All of the aligned word, after the store."""
    view: View
    gpu: object
    """Whose caches `view` is about."""


class Releases:
    """The latest stores by queues, for each word of host memory. Forgetting one can only hide a race."""

    def __init__(self) -> None:
        self._words: dict[int, deque[Release]] = {}
        self._blocks: dict[int, set[int]] = {}

    def add(self, word: int, gpu_address: int, before: int, release: Release) -> None:
        """A later value implies the earlier ones, unless somebody else has changed the word in between."""
        history = self._words.pop(word, None) or deque(maxlen=REMEMBERED_VALUES)
        if history and history[-1].value == before:
            last = history[-1]
            release = release._replace(view=release.view.hearing(last.view, same_gpu=last.gpu is release.gpu))
        else:
            history.clear()
        history.append(release)
        self._words[word] = history
        block = gpu_address // BLOCK_BYTES
        self._blocks[block] = self._blocks.pop(block, set()) | {word}
        for table in (self._words, self._blocks):
            if len(table) > REMEMBERED_WORDS:
                del table[next(iter(table))]

    def awaited(self, word: int, value: int, holds: Callable[[int], bool]) -> Release | None:
        """The store since which the condition has held. None if no packet stored what the word now has."""
        history = self._words.get(word)
        if not history or history[-1].value != value:
            return None
        first = history[-1]
        for release in reversed(history):
            if not holds(release.value):
                break
            first = release
        return first

    def latest(self, gpu_address: int) -> Iterator[Release]:
        for word in self._blocks.get(gpu_address // BLOCK_BYTES, ()):
            if history := self._words.get(word):
                yield history[-1]

    def forget(self, gpu_address: int) -> None:
        for word in self._blocks.get(gpu_address // BLOCK_BYTES, ()):
            self._words.pop(word, None)
