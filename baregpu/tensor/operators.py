"""The arithmetic operators of a Tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_
from baregpu.tensor import tensor
from baregpu.tensor.cell import Cell
from baregpu.tensor.symbol import Varying

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Array, Tensor


def _binary(op: Op, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, (tensor.Tensor, int, float, Varying, np.generic, np.ndarray)):
            if isinstance(other, list | tuple):  # or == would quietly answer False
                raise TypeError(f"cannot combine a tensor with a {type(other).__name__}; convert it with bg.asarray")
            return NotImplemented  # type: ignore[no-any-return]
        return tensor.elementwise(op, other, self) if swapped else tensor.elementwise(op, self, other)

    return method


def _in_place(operation: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        result = operation(self, other)
        old, new = self._cell.value, result._cell.node
        if new.shape != old.shape:
            raise ValueError(f"a result of shape {new.shape} cannot replace a tensor of shape {old.shape}")
        if new.dtype.kind != old.dtype.kind:
            raise TypeError(f"a result of {new.dtype} cannot replace a tensor of {old.dtype}")
        value = Cell(self.device, build.cast(new, old.dtype))
        del old, new, result  # or they would count as readers of the old contents
        self._cell.assign(value)
        return self

    return method


def _neg(self: Tensor) -> Tensor:
    return tensor.elementwise(Op.NEGATE, self)


def _pos(self: Tensor) -> Tensor:
    return self.__copy__()


def _abs(self: Tensor) -> Tensor:
    return tensor.elementwise(Op.ABS, self)


def _invert(self: Tensor) -> Tensor:
    if self.dtype.is_float:
        raise TypeError(f"~ is not defined for {self.dtype}")
    return self ^ (True if self.dtype is bool_ else self.dtype.limits[1] if self.dtype.kind == "uint" else -1)


def _matmul(self: Tensor, other: Tensor | Array) -> Tensor:
    return tensor.matmul(self, other)


def _rmatmul(self: Tensor, other: Array) -> Tensor:
    return tensor.matmul(other, self)


class Operators:
    """A base of Tensor."""

    __slots__ = ()

    __neg__, __pos__, __abs__, __invert__ = _neg, _pos, _abs, _invert
    __matmul__, __rmatmul__ = _matmul, _rmatmul
    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, True)
    __sub__, __rsub__ = _binary(Op.SUBTRACT), _binary(Op.SUBTRACT, True)
    __mul__, __rmul__ = _binary(Op.MULTIPLY), _binary(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _binary(Op.DIVIDE), _binary(Op.DIVIDE, True)
    __floordiv__, __rfloordiv__ = _binary(Op.FLOOR_DIVIDE), _binary(Op.FLOOR_DIVIDE, True)
    __mod__, __rmod__ = _binary(Op.REMAINDER), _binary(Op.REMAINDER, True)
    __pow__, __rpow__ = _binary(Op.POW), _binary(Op.POW, True)
    __lshift__, __rlshift__ = _binary(Op.SHIFT_LEFT), _binary(Op.SHIFT_LEFT, True)
    __rshift__, __rrshift__ = _binary(Op.SHIFT_RIGHT), _binary(Op.SHIFT_RIGHT, True)
    __and__, __rand__ = _binary(Op.AND), _binary(Op.AND, True)
    __or__, __ror__ = _binary(Op.OR), _binary(Op.OR, True)
    __xor__, __rxor__ = _binary(Op.XOR), _binary(Op.XOR, True)
    __lt__, __gt__ = _binary(Op.LESS), _binary(Op.LESS, True)
    __le__, __ge__ = _binary(Op.LESS_EQUAL), _binary(Op.LESS_EQUAL, True)
    __eq__, __ne__ = _binary(Op.EQUAL), _binary(Op.NOT_EQUAL)  # type: ignore[assignment]
    __hash__ = object.__hash__

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)
    __ipow__ = _in_place(operator.pow)
    __imatmul__ = _in_place(operator.matmul)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
