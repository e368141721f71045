"""What the host and the engines share: a table of methods, and work that is under way."""

from __future__ import annotations

import functools
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from baregpu.core.nvidia_bits import Method, NamedBits
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.nv.failures import Refused
from baregpu.mockgpu.sanitizer.caches import Flush, Path

Words: TypeAlias = "array[int]"
Action = Callable[[int], None]
Job = Callable[[], None]
Fields = Mapping[str, Any]


@functools.lru_cache(maxsize=4096)
def fields(layout: NamedBits, word: int) -> Fields:
    """Each field's value, by NVIDIA's name if it has one. FALSE and TRUE are 0 and 1."""
    return {key: {"FALSE": 0, "TRUE": 1}.get(str(value), value) for key, value in layout.named(word).items()}


class Backlog:
    """What the engines have accepted and not yet finished.

    Real engines run beside the host, which goes on to later methods. The mock takes the least favourable of the
    orders that this allows: a job runs only once something waits for it, or the host has nothing left to do.
    The sanitizer needs no bad luck to see a race, but it needs the jobs in the order in which they came.
    """

    def __init__(self, worker: MemoryWorker) -> None:
        self._worker = worker
        self._jobs: deque[Job] = deque()
        self._can_be_overtaken = False

    def add(self, job: Job) -> None:
        """It runs after all earlier jobs, and before all later ones."""
        self._jobs.append(job)
        self._can_be_overtaken = False

    def add_overlapping(self, job: Job, *, overtakes: bool) -> None:
        """A copy or a grid. With `overtakes` it does not wait for the one just before it, and so runs first."""
        overtakes = overtakes and self._can_be_overtaken and not self._worker.sanitizer
        self._jobs.insert(len(self._jobs) - overtakes, job)
        self._can_be_overtaken = True

    def wait_for_idle(self, _word: int = 0) -> None:
        """L2 serves every engine, and keeps itself coherent with the host."""
        self.finish()
        self._worker.order.drain(*Path, flush=Flush.WRITE_BACK_L2)

    def before_learning(self) -> None:
        """What the host is about to learn of other queues orders none of the jobs that it has handed out."""
        if self._worker.sanitizer:
            self.finish()

    def finish(self) -> None:
        self._can_be_overtaken = False
        while self._jobs:
            self._jobs.popleft()()


class Unit:
    """Takes the methods of one class. It keeps the last value of each, and some also start an action."""

    refusal: type[Refused]

    def __init__(self, number: int, methods: Mapping[int, Method], actions: Mapping[str, Action | None]) -> None:
        """`actions` names every method that the mock models."""
        self.header = f"cl{number:x}.h"
        self.values: dict[int, int] = {}
        self._methods = methods
        self._table = {
            offset: (~method.mask, actions[method.name]) for offset, method in methods.items() if method.name in actions
        }

    def write(self, offset: int, word: int) -> None:
        if offset not in self._table:
            raise self.refusal(f"the method is not in {self.header}, or the mock does not model it")
        reserved, action = self._table[offset]
        if word & reserved:
            raise self.refusal(f"{word:#x} has the bits {word & reserved:#x}, which no field holds ({self.header})")
        self.values[offset] = word
        if action:
            action(word)

    def write_all(self, offset: int, words: Words) -> None:
        for word in words:
            self.write(offset, word)

    def method_name(self, offset: int) -> str:
        return self._methods[offset].name if offset in self._methods else f"method {offset:#x}"

    def value(self, method: Method) -> int:
        return self.values.get(method.offset, 0)

    def pair(self, upper: Method, lower: Method) -> int:
        return self.values.get(upper.offset, 0) << 32 | self.values.get(lower.offset, 0)

    def unmodelled(self, word: Fields, field: str) -> Refused:
        return self.refusal(f"{field}={word[field]} is reserved, or the mock does not model it ({self.header})")

    def require(self, word: Fields, **allowed: tuple[int | str, ...]) -> None:
        for field, values in allowed.items():
            if field in word and word[field] not in values:
                raise self.unmodelled(word, field)
