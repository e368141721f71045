"""Which heads, hidden units and tokens each card of a tensor-parallel model gets. A share may be empty."""

import itertools
from typing import NamedTuple

from baregpu.tensor.sharding import balanced


def scaled(items: range, factor: int, offset: int = 0) -> range:
    return range(offset + items.start * factor, offset + items.stop * factor)


class Heads(NamedTuple):
    queries: range
    keys: range


class Share(NamedTuple):
    number: int
    cards: int

    def of(self, length: int, unit: int = 1) -> range:
        """Whole units. The first cards get one more."""
        return scaled(_cut(length // unit, self.cards)[self.number], unit)

    def heads(self, queries: int, keys: int) -> Heads:
        """Whole groups of the queries that share a key head, or, with cards to spare, a part of one group."""
        group = queries // keys
        if self.cards <= keys:
            return Heads(scaled(self.of(keys), group), self.of(keys))
        key, team = next((key, team) for key, team in enumerate(_cut(self.cards, keys)) if self.number in team)
        own = scaled(Share(team.index(self.number), len(team)).of(group), 1, key * group)
        return Heads(own, range(key, key + bool(own)))


def _cut(length: int, count: int) -> list[range]:
    bounds = itertools.accumulate(balanced(length, count), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(bounds)))
