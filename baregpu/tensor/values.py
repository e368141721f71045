"""Telling whether a Python value is still the one that a recording saw."""

import contextlib
from typing import Any

import numpy as np

MAX_WATCHED_DEPTH = 4
MAX_WATCHED_ITEMS = 100_000
"""A list or a dict that is deeper or longer counts by its identity."""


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


def contents(value: Any, objects: dict[int, object], depth: int = 0) -> object:
    """Equal while `value` is the same. `objects` gets those that count by identity, so that their ids stay theirs."""
    if isinstance(value, dict | list | tuple | set) and depth < MAX_WATCHED_DEPTH and len(value) <= MAX_WATCHED_ITEMS:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value), [contents(part, objects, depth + 1) for part in parts]
    if (key := value_key(value)) is not None:
        return key
    objects[id(value)] = value
    return id(value)
