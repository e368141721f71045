"""Finds the line of the user's program that is running."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType

Line = tuple[str, int, str]
"""File, line number and function."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PROGRAMS = tuple(f"{_PACKAGE}{name}{os.sep}" for name in ("models", "cli"))
"""These use baregpu as anybody would, so their lines are worth showing."""
_LAYERS = tuple(os.path.join(_PACKAGE, "models", name) for name in ("layers.py", "quantised.py"))
"""As with `nn`, the line that calls one of these tells more."""

wanted: list[None] = []
"""While it is not empty, each new node of a graph notes its line."""


@contextlib.contextmanager
def noting_lines() -> Iterator[None]:
    wanted.append(None)
    try:
        yield
    finally:
        wanted.pop()


def user_line() -> Line | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not _is_internal(code.co_filename):
            return code.co_filename, frame.f_lineno, code.co_name
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _is_internal(file: str) -> bool:
    return file in (contextlib.__file__, *_LAYERS) or (file.startswith(_PACKAGE) and not file.startswith(_PROGRAMS))
