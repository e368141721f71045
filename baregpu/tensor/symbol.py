"""Integers that may vary between the calls of a jitted function without a new recording."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np

from baregpu.compiler.index import Dim, Index, lower, upper
from baregpu.core.errors import Error

MAX_SYMBOL = (1 << 31) - 1
MAX_REACH = 1 << 56
"""Of arithmetic on symbols, which kernels do in 64 bits."""


class Symbol(int):
    """An ordinary int everywhere, except as an argument of a jitted function."""

    max: int


def symbol(value: int, max: int) -> int:
    """`value`, marked so that one recording of a jitted function serves every value from 0 to `max`."""
    if isinstance(value, Varying):
        return value
    value, max = operator.index(value), operator.index(max)
    if not 0 <= value <= max <= MAX_SYMBOL:
        raise ValueError(f"a symbol needs 0 <= value <= max < 2^31, not value {value} and max {max}")
    marked = Symbol(value)
    marked.max = max
    return marked


class Varying:
    """What a jitted function sees in a symbol's place. It answers only what holds for all its values."""

    __slots__ = ("index",)

    def __init__(self, index: Index) -> None:
        if max(-index.lo, index.hi) > MAX_REACH:
            raise ValueError("arithmetic on a symbol must stay within 2^56")
        self.index = index

    def __add__(self, other: Any) -> Any:
        return wrap(self.index + unwrap(other)) if is_size(other) else self._leave(other)

    def __sub__(self, other: Any) -> Any:
        return wrap(self.index - unwrap(other)) if is_size(other) else self._leave(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Any:
        return wrap(-self.index)

    def __mul__(self, other: Any) -> Any:
        return wrap(self.index * other) if isinstance(other, int) else self._leave(other)

    def __floordiv__(self, other: Any) -> Any:
        return wrap(self.index // other) if _is_divisor(other) else self._leave(other)

    def __mod__(self, other: Any) -> Any:
        return wrap(self.index % other) if _is_divisor(other) else self._leave(other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Any) -> Any:
        return self._is_negative(self.index - unwrap(other)) if is_size(other) else self._leave(other)

    def __gt__(self, other: Any) -> Any:
        return self._is_negative(unwrap(other) - self.index) if is_size(other) else self._leave(other)

    def __le__(self, other: Any) -> Any:
        return not self > other if is_size(other) else self._leave(other)

    def __ge__(self, other: Any) -> Any:
        return not self < other if is_size(other) else self._leave(other)

    def __eq__(self, other: Any) -> Any:
        return not (self < other or self > other) if is_size(other) else self._leave(other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        raise Error(
            "a symbol's value is not known while recording, so Python cannot branch on it or convert it; "
            "use it in slices, sizes and tensor arithmetic, or pass a plain int"
        )

    def __repr__(self) -> str:
        return repr(self.index)

    def _is_negative(self, difference: Dim) -> bool:
        if lower(difference) < 0 <= upper(difference):
            self.__index__()
        return upper(difference) < 0

    def _leave(self, other: Any) -> Any:
        """A tensor on the other side takes over."""
        if isinstance(other, int | float | Varying):
            raise TypeError("a symbol can only be added to, and multiplied or divided by an int; use bg.asarray on it")
        return NotImplemented


def _is_divisor(value: Any) -> bool:
    return isinstance(value, int) and 0 < value <= MAX_REACH


def is_size(value: Any) -> bool:
    return isinstance(value, int | Varying | np.integer)


def wrap(size: Dim) -> Any:
    return size if isinstance(size, int) else Varying(size)


def unwrap(size: Any) -> Dim:
    return size.index if isinstance(size, Varying) else int(operator.index(size))
