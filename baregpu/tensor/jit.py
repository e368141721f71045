"""`jit`: choosing the recording that fits a call."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from baregpu.tensor import trees
from baregpu.tensor.cell import Cell, context
from baregpu.tensor.guards import Guards, value_key
from baregpu.tensor.replay import Replay
from baregpu.tensor.symbol import Symbol
from baregpu.tensor.tensor import Tensor

MAX_RECORDINGS = 64
"""For each function; the one used least recently goes first."""

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """Record the function's kernels at its first call, and replay them with one submission afterwards.

    Another shape, dtype, device or Python value gives another recording; another value of a `symbol` does not.
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {type(function).__name__}")
    return cast(Function, _Jitted(function))


class _Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._recordings: dict[Hashable, tuple[Replay, Guards, list[Any]]] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.trace is not None:
            return self._function(*args, **kwargs)
        values: list[Any] = []
        outline = trees.flatten((args, kwargs), values)
        parts: list[object] = [outline]
        cells: dict[Cell, int] = {}
        symbols: list[int] = []
        objects = []
        for value in values:
            if isinstance(value, Tensor):
                cell = value._cell
                parts.append((cells.setdefault(cell, len(cells)), cell.device, cell.leaf().dtype, cell.node.shape))
            elif isinstance(value, Symbol):
                symbols.append(value)
                parts.append((Symbol, value.max))
            elif (part := value_key(value)) is not None:
                parts.append(part)
            elif isinstance(value, np.ndarray | bytearray | memoryview | set):
                raise TypeError(f"a recording would freeze the contents of a {type(value).__name__}; pass a Tensor")
            else:
                objects.append(value)
                parts.append(id(value))
        key = tuple(parts)

        with self._lock:
            entry = self._recordings.pop(key, None)
            if entry is None or not entry[1].hold(objects):
                replay = Replay(self._function, outline, values)
                entry = replay, Guards(self._function, objects), [self._watch(each, key) for each in objects]
            if entry[0].repeatable:
                self._recordings[key] = entry
                if len(self._recordings) > MAX_RECORDINGS:
                    self._recordings.pop(next(iter(self._recordings)), None)
            return entry[0].run(list(cells), symbols)

    def _watch(self, thing: object, key: Hashable) -> object:
        """An id may be used again once its object is gone, so the recording goes with the object, or keeps it."""
        recordings = self._recordings
        try:
            return weakref.ref(thing, lambda _: recordings.pop(key, None))
        except TypeError:
            return thing
