"""How a value lies on the devices of its place."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from baregpu.compiler.graph.node import Kind, Node, node
from baregpu.compiler.index import Shape
from baregpu.compiler.ops import Op

Devices = tuple[Hashable, ...]
"""A place. The compiler only tells its devices apart."""

CROSSINGS = frozenset([Kind.MOVE, Kind.JOIN, Kind.PART])


class Split(NamedTuple):
    """Each device holds the next so many indices of an axis, whose length is never symbolic."""

    axis: int
    sizes: tuple[int, ...]

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """Each part's start and size."""
        return list(zip(itertools.accumulate(self.sizes, initial=0), self.sizes, strict=False))


class Partial(NamedTuple):
    """Each device holds a term of the whole shape. Only inside a graph: no tensor is kept like this."""

    op: Op
    mean: bool = False


Layout = Split | None
"""None: each device holds all of it."""


def balanced(length: int, count: int) -> tuple[int, ...]:
    size, longer = divmod(length, count)
    return tuple(size + (number < longer) for number in range(count))


def between(edges: Sequence[int]) -> tuple[int, ...]:
    return tuple(end - start for start, end in itertools.pairwise(edges))


def part_shapes(shape: Shape, layout: Layout | Partial, count: int) -> list[Shape]:
    if not isinstance(layout, Split):
        return [shape] * count
    return [(*shape[: layout.axis], size, *shape[layout.axis + 1 :]) for size in layout.sizes]


def move(x: Node, source: Devices, target: Devices, layout: Layout) -> Node:
    return node(Kind.MOVE, x.dtype, x.shape, (x,), (source, target, layout))


def join(parts: Sequence[Node], place: Devices, layout: Layout | Partial) -> Node:
    shape = parts[0].shape
    if isinstance(layout, Split):
        shape = (*shape[: layout.axis], sum(layout.sizes), *shape[layout.axis + 1 :])
    return node(Kind.JOIN, parts[0].dtype, shape, tuple(parts), (place, layout))


def parts_of(x: Node, place: Devices, layout: Layout) -> list[Node]:
    shapes, x = part_shapes(x.shape, layout, len(place)), move(x, place, place, layout)  # one user, not one a part
    return [node(Kind.PART, x.dtype, shape, (x,), (place, layout, number)) for number, shape in enumerate(shapes)]


def source_places(each: Node, place: Devices) -> list[Devices]:
    if each.op is Kind.JOIN:
        return [(device,) for device in place]
    return [each.arg[0] if each.op in CROSSINGS else place] * len(each.sources)
