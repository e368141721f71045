"""The pass: one sweep over a logical graph, from the sources up. Each node is taken once for each of its places."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from baregpu.compiler.graph.node import Kind, Node, topological
from baregpu.compiler.graph.sharding import collectives
from baregpu.compiler.graph.sharding.collectives import Spread
from baregpu.compiler.graph.sharding.layout import Devices, Layout, source_places
from baregpu.compiler.graph.sharding.rules import partitioned
from baregpu.compiler.graph.sharding.values import Parts, Value

Located = tuple[Devices, Node]


class Partition:
    def __init__(self, reaches: Callable[[Any, Any], bool]) -> None:
        self.devices: list[Hashable] = []
        """By their numbers."""
        self._reaches = reaches
        self._places: dict[Devices, tuple[tuple[int, ...], bool]] = {}

    def numbers(self, place: Devices) -> tuple[int, ...]:
        return self._place(place)[0]

    def _place(self, place: Devices) -> tuple[tuple[int, ...], bool]:
        if place not in self._places:
            self.devices += [device for device in place if device not in self.devices]
            peers = all(itertools.starmap(self._reaches, itertools.permutations(place, 2)))
            self._places[place] = tuple(map(self.devices.index, place)), peers
        return self._places[place]

    def run(self, outputs: Sequence[Located], leaf: Callable[[Devices, Node], Parts | None]) -> list[Spread]:
        """`leaf` gives the parts of each BUFFER, and of any other node below which the pass should not look."""
        values, pending = self._values(outputs, leaf)
        named: set[Node] = set()
        for value in pending:
            value.layout, value.parts = self._parts(value)
            if value.node.line is not None:
                _name_lines(value, named)
        return [values[output].spread for output in outputs]

    def _values(
        self, outputs: Sequence[Located], leaf: Callable[[Devices, Node], Parts | None]
    ) -> tuple[dict[Located, Value], list[Value]]:
        """All the values with their users counted, and in order those whose parts are still to be found."""
        values: dict[Located, Value] = {}
        pending = []
        stack = list(outputs)[::-1]
        while stack:
            place, each = current = stack[-1]
            if current in values:
                stack.pop()
                continue
            given = leaf(place, each)
            sources = [] if given else list(zip(source_places(each, place), each.sources, strict=True))
            if missing := [source for source in sources if source not in values]:
                stack += missing[::-1]
                continue
            values[current] = value = Value(each, *self._place(place), [values[source] for source in sources])
            for source in value.sources:
                source.users += 1
            if given:
                value.layout, value.parts = given
            else:
                pending.append(value)
        for output in set(outputs):
            values[output].users += 1
        return values, pending

    def _parts(self, value: Value) -> Parts:
        each = value.node
        if not each.sources:
            return None, [each] * len(value.devices)
        x = value.sources[0]
        match each.op:
            case Kind.MOVE:
                return each.arg[2], self._moved(x, value, each.arg[2]).parts
            case Kind.JOIN:
                return each.arg[1], [source.spread.parts[0] for source in value.sources]
            case Kind.PART:
                return None, [x.parts[each.arg[2]]]
        return partitioned(value)

    def _moved(self, x: Value, target: Value, layout: Layout) -> Spread:
        if x.devices == target.devices:
            return x.laid_out(layout)
        if layout is None:
            return collectives.broadcast(x.spread, target.devices, target.peers)
        return collectives.redistributed(x.spread, target.devices, layout)


def _name_lines(value: Value, named: set[Node]) -> None:
    """The nodes that were made for a logical one get its line of the user's program."""
    for made in topological(value.parts, named):
        if made not in named:
            made.line = value.node.line
            named.add(made)
