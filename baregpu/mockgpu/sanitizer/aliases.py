"""The addresses under which devices see memory that is not their own."""

import bisect
from typing import NamedTuple


class Alias(NamedTuple):
    start: int
    end: int
    home: int | None
    """Where the owner has it. None if that is the cpu device, of whose memory we are told nothing else."""


class Aliases:
    """The caller holds a lock."""

    def __init__(self) -> None:
        self._aliases: list[Alias] = []
        self._users: dict[int, set[str]] = {}

    def add(self, device: str, alias: Alias) -> bool:
        """Whether it is new: several devices may have the same."""
        new = alias.start not in self._users
        if new:
            bisect.insort(self._aliases, alias, key=lambda each: each.start)
        self._users.setdefault(alias.start, set()).add(device)
        return new

    def remove(self, device: str, start: int) -> Alias | None:
        """Returns it if no device has it any more."""
        users = self._users.get(start, set())
        if device not in users:
            return None
        users.remove(device)
        if users:
            return None
        del self._users[start]
        return self._aliases.pop(bisect.bisect_left(self._aliases, start, key=lambda each: each.start))

    def home(self, address: int) -> int | None:
        """The owner's address for any address."""
        index = bisect.bisect_right(self._aliases, address, key=lambda each: each.start) - 1
        if index < 0 or address >= (alias := self._aliases[index]).end:
            return address
        return None if alias.home is None else alias.home + address - alias.start
