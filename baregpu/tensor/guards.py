"""What a recording assumed about the Python values around its function."""

import contextlib
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from baregpu.tensor.tensor import Tensor

_MISSING = object()


def value_key(value: Any) -> object:
    """What tells this value from others; None for an object that only has its identity."""
    if isinstance(value, float | np.generic):
        return type(value), repr(value)  # 0.0 equals -0.0, and NaN not even itself
    if value is None or isinstance(value, slice):
        return repr(value)
    if getattr(type(value), "__hash__", None) is object.__hash__:
        return None
    with contextlib.suppress(TypeError):
        hash(value)
        return type(value), value
    return None


class Guards:
    """The numbers, strings and tensors that the function's closure, its globals and its object arguments hold.

    Only one level is watched: looking deeper would cost every replay time in proportion to the model.
    """

    def __init__(self, function: Callable[..., Any], objects: Iterable[Any]) -> None:
        owners = [
            *objects,
            getattr(function, "__self__", None if isinstance(function, types.FunctionType) else function),
        ]
        spaces: list[tuple[Mapping[str, Any], Iterable[str]]] = [
            (vars(owner), vars(owner)) for owner in owners if hasattr(owner, "__dict__")
        ]
        if code := getattr(function, "__code__", None):
            spaces.append((function.__globals__, code.co_names))
        self._names = [
            (space, name, space[name])
            for space, names in spaces
            for name in names
            if _watched(space.get(name, _MISSING))
        ]
        closure = getattr(function, "__closure__", None) or ()
        self._cells = [(cell, _contents(cell)) for cell in closure if _watched(_contents(cell))]

    def hold(self) -> bool:
        for space, name, value in self._names:
            if space.get(name, _MISSING) is not value and not _same(space.get(name, _MISSING), value):
                return False
        return all(_contents(cell) is value or _same(_contents(cell), value) for cell, value in self._cells)


def _watched(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | np.generic | Tensor)


def _same(new: Any, old: Any) -> bool:
    return value_key(old) is not None and value_key(old) == value_key(new)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
