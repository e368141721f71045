"""Whether the calling thread keeps histories."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from baregpu.tensor.context import context

Function = TypeVar("Function", bound=Callable[..., Any])


class Mode:
    """A context manager and a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(context.grad)
        context.grad = self._enabled

    def __exit__(self, *_: object) -> None:
        context.grad = self._outer.pop()

    def __call__(self, function: Function) -> Function:
        enabled = self._enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            with Mode(enabled):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not between its items."""
            generator = function(*args, **kwargs)
            resume, given = generator.send, None
            while True:
                try:
                    with Mode(enabled):
                        item = resume(given)
                except StopIteration as end:
                    return end.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:  # GeneratorExit too, which closes it
                    resume, given = generator.throw, error

        return cast(Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


@overload
def no_grad() -> Mode: ...
@overload
def no_grad(function: Function, /) -> Function: ...
def no_grad(function: Function | None = None, /) -> Mode | Function:
    """Results have no history in this thread, inside the `with` block or the decorated function."""
    return Mode(False) if function is None else Mode(False)(function)


@overload
def enable_grad() -> Mode: ...
@overload
def enable_grad(function: Function, /) -> Function: ...
def enable_grad(function: Function | None = None, /) -> Mode | Function:
    """Undoes `no_grad`."""
    return Mode(True) if function is None else Mode(True)(function)


def is_grad_enabled() -> bool:
    return context.grad
