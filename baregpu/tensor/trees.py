"""Nested tuples, lists and dicts, taken apart and put together again."""

import dataclasses
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 32

Outline = tuple[type, tuple[Any, ...] | None, tuple["Outline", ...]] | None
"""A container's type, its keys and its parts; None stands for a leaf. Hashable."""


def flatten(tree: Any, leaves: list[Any], records: bool = False, depth: int = 0) -> Outline:
    """Append the leaves to `leaves`. With `records`, dataclasses are containers too."""
    if isinstance(tree, tuple | list):
        keys, parts = None, tree
    elif isinstance(tree, dict):
        keys, parts = tuple(tree), tuple(tree.values())
    elif records and dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        parts = tuple(getattr(tree, key) for key in keys)
    else:
        leaves.append(tree)
        return None
    if depth == MAX_DEPTH:
        raise ValueError(f"the arguments and results of a jitted function may be nested {MAX_DEPTH} deep")
    return type(tree), keys, tuple([flatten(part, leaves, records, depth + 1) for part in parts])


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    parts = [unflatten(part, leaves) for part in outlines]
    if keys is None:
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    # Without its constructor, whose arguments we cannot know.
    result: Any = kind.__new__(kind)  # type: ignore[call-overload]
    for key, part in zip(keys, parts, strict=True):
        if isinstance(result, dict):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result
