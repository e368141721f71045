"""Reading the key of `x[key]`."""

import operator
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, lower, upper
from baregpu.core.dtypes import DType
from baregpu.tensor.shapes import within_limits
from baregpu.tensor.symbol import is_size, unwrap


class Pick(NamedTuple):
    """An array in a key: a tensor, or a NumPy array."""

    array: Any
    axis: int
    """The first axis of the selection that it picks from. A mask covers as many as it has, and at least one."""

    @property
    def is_mask(self) -> bool:
        return _is_mask(self.array)

    @property
    def axes(self) -> range:
        return range(self.axis, self.axis + (max(self.array.ndim, 1) if self.is_mask else 1))


@dataclass(frozen=True, slots=True)
class Selection:
    region: build.Region
    sizes: Shape
    """Of the region: one for each axis of the tensor."""
    shape: Shape
    """Of the result, in which the arrays have so far taken their whole axes."""
    picks: tuple[Pick, ...]
    picks_lead: bool
    """NumPy puts the arrays' axes first when anything but an integer stands between two arrays or integers."""

    def read(self, x: Node) -> Node:
        return build.reshape(build.slice_of(x, self.region, self.sizes), self.shape)

    def write(self, x: Node, value: Node) -> Node:
        return build.update(x, self.region, build.reshape(value, self.sizes))


def select(shape: Shape, key: Any) -> Selection:
    parts = [_part(part) for part in (key if isinstance(key, tuple) else [key])]
    places = [at for at, part in enumerate(parts) if not isinstance(part, slice | NoneType | EllipsisType)]
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    unnamed = len(shape) - sum(part.ndim if _is_mask(part) else part is not None and part is not ... for part in parts)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for shape {shape}")
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * unnamed

    region: list[tuple[Dim, int]] = []
    sizes: list[Dim] = []
    result: list[Dim] = []
    picks = []
    for part in parts:
        if part is None:
            result.append(1)
        elif is_size(part):
            region.append((_position(unwrap(part), shape[len(region)]), 1))
            sizes.append(1)
        elif isinstance(part, slice):
            start, step, size = _slice(part, shape[len(region)])
            region.append((start, step))
            sizes.append(size)
            result.append(size)
        else:
            covered = shape[len(region) : len(region) + (part.ndim if _is_mask(part) else 1)]
            if _is_mask(part) and any(
                unwrap(own) not in (0, size) for own, size in zip(part.shape, covered, strict=True)
            ):
                raise IndexError(f"a mask of shape {part.shape} does not fit the axes {covered} of shape {shape}")
            picks.append(Pick(part, len(result)))
            region += [(0, 1)] * len(covered)
            sizes += covered
            result += covered or (1,)
    apart = bool(places) and places[-1] - places[0] >= len(places)
    return Selection(tuple(region), tuple(sizes), within_limits(tuple(result)), tuple(picks), apart)


def _part(part: Any) -> Any:
    """Lists and Python's booleans become NumPy arrays."""
    if isinstance(part, slice | NoneType | EllipsisType) or (is_size(part) and not isinstance(part, bool)):
        return part
    if isinstance(getattr(part, "dtype", None), DType):
        return part
    if hasattr(part, "__index__") and not hasattr(part, "dtype") and not isinstance(part, bool):
        return operator.index(part)
    array = np.asarray(part)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError("an index is an integer, a slice, None, ..., or an array of integers or booleans")
    return array


def _is_mask(part: Any) -> bool:
    return hasattr(part, "dtype") and part.dtype.name == "bool"


def _from_start(index: Dim, length: Dim) -> Dim:
    return index + length if upper(index) < 0 else index


def _position(index: Dim, length: Dim) -> Dim:
    position = _from_start(index, length)
    if lower(position) < 0 or lower(length - position) < 1:
        verb = "is" if isinstance(index, int) and isinstance(length, int) else "can be"
        raise IndexError(f"index {index} {verb} out of range for an axis of size {length}")
    return position


def _slice(part: slice, length: Dim) -> tuple[Dim, int, Dim]:
    start, stop, step = (None if bound is None else unwrap(bound) for bound in (part.start, part.stop, part.step))
    if all(isinstance(value, int | None) for value in (start, stop, step)) and isinstance(length, int):
        picked = range(length)[start:stop:step]  # type: ignore[index]
        return picked.start if picked else 0, picked.step if len(picked) > 1 else 1, len(picked)
    # Clamping would make the size a function that is not affine, so the bounds must hold for every value.
    start = _from_start(0 if start is None else start, length)
    stop = _from_start(length if stop is None else stop, length)
    step = 1 if step is None else step
    if not isinstance(step, int) or step < 1:
        raise IndexError("a slice with a symbol needs a constant, positive step")
    if min(lower(start), lower(stop - start), lower(length - stop)) < 0:
        raise IndexError(f"the slice {start}:{stop} can leave an axis of size {length}; lower the symbol's max")
    step = min(step, upper(length))  # a longer one picks the same element, and might not fit 64 bits
    return start, step, (stop - start + step - 1) // step
