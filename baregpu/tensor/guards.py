"""What a recording assumed about the Python values around its function."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from baregpu.tensor.tensor import Tensor
from baregpu.tensor.values import contents
from baregpu.tensor.watched import Watched

_MISSING = object()


class Guards:
    """The closure and globals of the function, of what it wraps, and of the functions of its file that it names.

    Also the numbers, strings, tensors and modules that its object arguments hold. Only one level is watched: looking
    deeper would cost every replay time in proportion to the model.
    """

    def __init__(self, function: Callable[..., Any], objects: Sequence[Any]) -> None:
        """Keeps none of `objects`, so that they can be freed."""
        layers = _layers(function)
        self._owners = [getattr(each, "__self__", each) for each in layers if not isinstance(each, types.FunctionType)]
        self._attributes = [
            (number, name, value)
            for number, owner in enumerate([*objects, *self._owners])
            for name in _attribute_names(owner)
            if _watched(value := getattr(owner, name, _MISSING))
        ]
        self._names: list[tuple[dict[str, Any], str, Any]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        functions = _functions(layers)
        for each in functions:  # it grows by the helpers that they name
            names = [(each.__globals__, n, each.__globals__.get(n, _MISSING)) for n in _global_names(each.__code__)]
            cells = [(cell, _held(cell)) for cell in each.__closure__ or ()]
            self._names += [entry for entry in names if _variable(entry[-1])]
            self._cells += cells
            for *_, value in (*names, *cells):
                for helper in _functions(_layers(value)):
                    if helper.__globals__ is each.__globals__ and helper not in functions:
                        functions.append(helper)

    def hold(self, objects: Sequence[Any]) -> bool:
        owners = [*objects, *self._owners]
        return (
            all(_same(getattr(owners[number], name, _MISSING), value) for number, name, value in self._attributes)
            and all(_same(names.get(name, _MISSING), value) for names, name, value in self._names)
            and all(_same(_held(cell), value) for cell, value in self._cells)
        )


def _layers(outer: Any) -> list[Any]:
    """A callable, and what it stands for if it is a partial or has decorators."""
    found: dict[int, Any] = {}
    while callable(outer) and id(outer) not in found:
        found[id(outer)] = outer
        outer = _unbound(outer)
        is_partial = isinstance(outer, functools.partial)
        outer = outer.func if is_partial else inspect.getattr_static(outer, "__wrapped__", None)
    return list(found.values())


def _functions(layers: list[Any]) -> list[types.FunctionType]:
    return [each for each in map(_unbound, layers) if isinstance(each, types.FunctionType)]


def _unbound(function: Any) -> Any:
    return function.__func__ if isinstance(function, types.MethodType) else function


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


def _variable(value: Any) -> bool:
    """Built-ins and imported modules are not worth a look at every replay."""
    return value is not _MISSING and not isinstance(value, types.ModuleType)


def _watched(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | np.generic | Tensor | Watched)


def _same(new: Any, old: Any) -> bool:
    return new is old or contents(new, {}) == contents(old, {})


def _held(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
