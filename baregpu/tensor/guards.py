"""What a recording assumed about the Python values around its function."""

import dis
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from baregpu.tensor.tensor import Tensor
from baregpu.tensor.values import value_key
from baregpu.tensor.watched import Watched

_MISSING = object()


class Guards:
    """The numbers, strings, tensors and modules that the function's closure, its globals and its object arguments hold.

    Only one level is watched: looking deeper would cost every replay time in proportion to the model.
    """

    def __init__(self, function: Callable[..., Any], objects: Sequence[Any]) -> None:
        """Keeps none of `objects`, so that they can be freed."""
        self._owner = getattr(function, "__self__", None if isinstance(function, types.FunctionType) else function)
        self._attributes = [
            (number, name, value)
            for number, owner in enumerate([*objects, self._owner])
            for name in _attribute_names(owner)
            if _watched(value := getattr(owner, name, _MISSING))
        ]
        self._globals: dict[str, Any] = getattr(function, "__globals__", {})
        names = _global_names(function.__code__) if hasattr(function, "__code__") else ()
        self._names = [(name, value) for name in names if _watched(value := self._globals.get(name, _MISSING))]
        closure = getattr(function, "__closure__", None) or ()
        self._cells = [(cell, _contents(cell)) for cell in closure if _watched(_contents(cell))]

    def hold(self, objects: Sequence[Any]) -> bool:
        owners = [*objects, self._owner]
        return (
            all(_same(getattr(owners[number], name, _MISSING), value) for number, name, value in self._attributes)
            and all(_same(self._globals.get(name, _MISSING), value) for name, value in self._names)
            and all(_same(_contents(cell), value) for cell, value in self._cells)
        )


def _attribute_names(owner: Any) -> list[str]:
    """Its own, in a dict or in slots, and its classes' plain values. Never a property, which would run code."""
    if isinstance(owner, Watched):  # the recording itself notes what it reads of these
        return []
    inherited = [
        name
        for kind in type(owner).__mro__
        for name, value in vars(kind).items()
        if not name.startswith("__") and (_watched(value) or isinstance(value, types.MemberDescriptorType))
    ]
    return [*getattr(owner, "__dict__", ()), *inherited]


def _global_names(code: types.CodeType) -> set[str]:
    """Also those that its comprehensions and inner functions use. Not attributes: `optimizer.step` is no `step`."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _watched(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | np.generic | Tensor | Watched)


def _same(new: Any, old: Any) -> bool:
    return new is old or (value_key(old) is not None and value_key(old) == value_key(new))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
