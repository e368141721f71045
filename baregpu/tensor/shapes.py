"""Checking the shapes and axes that users give."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from baregpu.compiler.index import Dim, Shape, capacity, lower
from baregpu.tensor.symbol import is_size, unwrap, wrap

MAX_RANK = 32
MAX_ELEMENTS = 1 << 56


def as_shape(shape: Any) -> Shape:
    sizes = tuple(map(unwrap, [shape] if is_size(shape) else shape))
    if any(lower(size) < 0 for size in sizes):
        raise ValueError(f"shape {sizes} has a negative size")
    return within_limits(sizes)


def within_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK or capacity(size for size in shape if size != 0) > MAX_ELEMENTS:
        raise ValueError(f"shape {shape[:MAX_RANK]} is beyond the limits of {MAX_RANK} axes and 2^56 elements")
    return shape


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise IndexError(f"axis {axis} is out of range for {rank} axes")
    return operator.index(axis) % rank


def as_axes(axes: int | Iterable[int] | None, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    found = [as_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    if len(set(found)) != len(found):
        raise ValueError(f"axes {axes} name an axis twice")
    return found


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = set(sizes) - {1}
        if len(longer) > 1:
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(longer.pop() if longer else 1)
    return within_limits(tuple(reversed(result)))


def reshaped(old: Shape, request: Any) -> Shape:
    """`request` with its -1 filled in."""
    new = [unwrap(size) for size in ([request] if is_size(request) else request)]
    problem = f"cannot reshape {old} to {tuple(new)}"
    if new.count(-1) == 1:
        known = [size for size in new if size != -1]
        symbolic = [size for size in old if not isinstance(size, int) and size not in known]
        if capacity(known) == 0:
            raise ValueError(problem)
        new[new.index(-1)] = symbolic[0] if symbolic else capacity(old) // capacity(known)
    shape = as_shape(map(wrap, new))
    if _outline(old) != _outline(shape) or (_outline(old) and capacity(shape) != capacity(old)):
        raise ValueError(f"{problem}: an axis whose size is a symbol cannot be split or merged")
    if capacity(shape) != capacity(old):
        raise ValueError(problem)
    return shape


def merged(sizes: Sequence[Dim]) -> Dim:
    """The size of one axis that stands for several."""
    return reshaped(tuple(sizes), -1)[0]


def _outline(shape: Sequence[Dim]) -> list[tuple[int, Dim]]:
    """Each symbolic size, with the number of elements outside it."""
    return [(capacity(shape[:axis]), size) for axis, size in enumerate(shape) if not isinstance(size, int)]
