"""What all blocks of a chip share, whoever made it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar, TypeVarTuple

from baregpu.core.errors import Error
from baregpu.mockgpu.pci.device import Slot
from baregpu.mockgpu.pci.journal import CardCounters, Entry, Kind
from baregpu.mockgpu.pci.state import State
from baregpu.mockgpu.pci.vram import Vram

ALL_ONES = 0xFFFFFFFF

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Counts = TypeVar("Counts", bound=CardCounters)


class UnknownRegister(Error):
    """An access to an address at which the mock has no register."""


class Refused(Exception):
    """A wrong order or a missing step. The reason ends with the source that shows the right way."""


class CardCore(Generic[Counts]):
    """A thread may change the state only within `transact`."""

    def __init__(self, slot: Slot, vram: Vram, counters: Counts, journal: deque[Entry]) -> None:
        self.slot, self.vram = slot, vram
        self.counters, self.journal = counters, journal
        self.state = State(slot.storage.folder)
        self._lock = threading.RLock()
        self._afterwards: list[Callable[[], None]] = []
        self._last_line = ""

    def transact(self, action: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Run an action alone, and keep what it changed. It is no context manager, which Ctrl-C could leave locked."""
        with self._lock:
            try:
                result = action(*arguments)
            finally:
                self.state.commit()
            if not self._afterwards:
                return result
            later, self._afterwards = self._afterwards, []
        for step in later:
            step()
        return result

    def afterwards(self, action: Callable[[], None]) -> None:
        """Run when the transaction has ended: for waiting on a thread that may need a transaction of its own."""
        self._afterwards.append(action)

    def record(self, kind: Kind, name: str, value: int = 0) -> None:
        entry = Entry(kind, name, value)
        # A driver that writes a register in a polling loop would push all else out.
        if kind != "write" or not self.journal or self.journal[-1] != entry:
            self.journal.append(entry)

    def log(self, block: str, text: str) -> None:
        """A line in the kernel log. A driver that polls gets it once."""
        line = f"card {self.slot.address}: {block}: {text}"
        if line != self._last_line:
            self._last_line = line
            self.slot.host.log.add(line)

    def refuse(self, block: str, reason: object) -> None:
        self.counters.refusals += 1
        self.record("refusal", f"{block}: {reason}")
        self.log(block, str(reason))

    def reset_engine(self, name: str) -> None:
        self.counters.engine_resets += 1
        self.record("reset", name)

    def injected(self, name: str, count: int = 1) -> bool:
        """Whether `fault=NAME@N` strikes now, when the thing that it counts has happened `count` times."""
        fault = self.slot.options.fault
        return fault is not None and fault.name == name and count >= (fault.at or 0)
