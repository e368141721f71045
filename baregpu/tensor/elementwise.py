"""Elementwise functions that have no operator. Names and arguments follow the Array API standard."""

from baregpu.compiler.ops import Op
from baregpu.tensor import arithmetic
from baregpu.tensor.cell import Cell
from baregpu.tensor.tensor import Tensor, elementwise, node_of, operands


def abs(x: Tensor, /) -> Tensor:
    return elementwise(Op.ABS, x)


def sqrt(x: Tensor, /) -> Tensor:
    return elementwise(Op.SQRT, x)


def exp(x: Tensor, /) -> Tensor:
    return elementwise(Op.EXP, x)


def log(x: Tensor, /) -> Tensor:
    return elementwise(Op.LOG, x)


def tanh(x: Tensor, /) -> Tensor:
    return elementwise(Op.TANH, x)


def maximum(x1: Tensor | float, x2: Tensor | float, /) -> Tensor:
    return elementwise(Op.MAXIMUM, x1, x2)


def minimum(x1: Tensor | float, x2: Tensor | float, /) -> Tensor:
    return elementwise(Op.MINIMUM, x1, x2)


def where(condition: Tensor, x1: Tensor | float, x2: Tensor | float, /) -> Tensor:
    device, (_, chosen, otherwise) = operands(condition, x1, x2)
    return Tensor(Cell(device, arithmetic.select(node_of(condition), chosen, otherwise)))
