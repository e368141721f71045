"""Reading the key of `x[key]`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, lower, upper
from baregpu.tensor.shapes import within_limits
from baregpu.tensor.symbol import is_size, unwrap


@dataclass(frozen=True, slots=True)
class Selection:
    region: build.Region
    sizes: Shape
    """Of the region: one for each axis of the tensor."""
    shape: Shape
    """Of the result, in which an array of indices has so far taken its whole axis."""
    array: Any
    array_axis: int
    array_leads: bool
    """NumPy puts the array's axes first when a slice stands between it and an integer."""

    def read(self, x: Node) -> Node:
        return build.reshape(build.slice_of(x, self.region, self.sizes), self.shape)

    def write(self, x: Node, value: Node) -> Node:
        return build.update(x, self.region, build.reshape(value, self.sizes))


def select(shape: Shape, key: Any) -> Selection:
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(part, bool | np.bool_ | float | str) for part in parts):
        raise IndexError("an index is an integer, a slice, None, ... or an array of integers")
    picks = [
        place
        for place, part in enumerate(parts)
        if not isinstance(part, slice) and part is not None and part is not ...
    ]
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    unnamed = len(shape) - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for shape {shape}")
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * unnamed

    region: list[tuple[Dim, int]] = []
    sizes: list[Dim] = []
    result: list[Dim] = []
    array, array_axis = None, 0
    for part in parts:
        if part is None:
            result.append(1)
            continue
        length = shape[len(region)]
        if is_size(part):
            region.append((_position(unwrap(part), length), 1))
            sizes.append(1)
            continue
        if not isinstance(part, slice):
            if array is not None:
                raise IndexError("only one array of indices is supported in a key")
            array, array_axis, part = part, len(result), slice(None)
        start, step, size = _slice(part, length)
        region.append((start, step))
        sizes.append(size)
        result.append(size)
    apart = bool(picks) and picks[-1] - picks[0] >= len(picks)
    return Selection(tuple(region), tuple(sizes), within_limits(tuple(result)), array, array_axis, apart)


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
