"""Elementwise functions. Names and arguments follow the Array API standard."""

import builtins
import math
from collections.abc import Callable

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import DType, as_dtype, bool_, integer
from baregpu.tensor import arithmetic
from baregpu.tensor.cell import Cell
from baregpu.tensor.tensor import Tensor, derived, elementwise, node_of, operands

Operand = Tensor | float


def _unary(name: str, op: Op) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor, /) -> Tensor:
        return elementwise(op, x)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, op: Op) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return elementwise(op, x1, x2)

    function.__name__ = function.__qualname__ = name
    return function


abs = _unary("abs", Op.ABS)
negative = _unary("negative", Op.NEGATE)
sqrt = _unary("sqrt", Op.SQRT)
floor = _unary("floor", Op.FLOOR)
ceil = _unary("ceil", Op.CEIL)
trunc = _unary("trunc", Op.TRUNC)
round = _unary("round", Op.ROUND)
exp = _unary("exp", Op.EXP)
expm1 = _unary("expm1", Op.EXPM1)
log = _unary("log", Op.LOG)
log1p = _unary("log1p", Op.LOG1P)
log2 = _unary("log2", Op.LOG2)
log10 = _unary("log10", Op.LOG10)
sin = _unary("sin", Op.SIN)
cos = _unary("cos", Op.COS)
tan = _unary("tan", Op.TAN)
asin = _unary("asin", Op.ASIN)
acos = _unary("acos", Op.ACOS)
atan = _unary("atan", Op.ATAN)
sinh = _unary("sinh", Op.SINH)
cosh = _unary("cosh", Op.COSH)
tanh = _unary("tanh", Op.TANH)
asinh = _unary("asinh", Op.ASINH)
acosh = _unary("acosh", Op.ACOSH)
atanh = _unary("atanh", Op.ATANH)
erf = _unary("erf", Op.ERF)

add = _binary("add", Op.ADD)
subtract = _binary("subtract", Op.SUBTRACT)
multiply = _binary("multiply", Op.MULTIPLY)
divide = _binary("divide", Op.DIVIDE)
floor_divide = _binary("floor_divide", Op.FLOOR_DIVIDE)
remainder = _binary("remainder", Op.REMAINDER)
pow = _binary("pow", Op.POW)
maximum = _binary("maximum", Op.MAXIMUM)
minimum = _binary("minimum", Op.MINIMUM)
copysign = _binary("copysign", Op.COPY_SIGN)
nextafter = _binary("nextafter", Op.NEXT_AFTER)
atan2 = _binary("atan2", Op.ATAN2)
hypot = _binary("hypot", Op.HYPOT)
logaddexp = _binary("logaddexp", Op.LOG_ADD_EXP)
equal = _binary("equal", Op.EQUAL)
not_equal = _binary("not_equal", Op.NOT_EQUAL)
less = _binary("less", Op.LESS)
less_equal = _binary("less_equal", Op.LESS_EQUAL)
bitwise_and = _binary("bitwise_and", Op.AND)
bitwise_or = _binary("bitwise_or", Op.OR)
bitwise_xor = _binary("bitwise_xor", Op.XOR)
bitwise_left_shift = _binary("bitwise_left_shift", Op.SHIFT_LEFT)
bitwise_right_shift = _binary("bitwise_right_shift", Op.SHIFT_RIGHT)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    return less(x2, x1)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    return less_equal(x2, x1)


def bitwise_invert(x: Tensor, /) -> Tensor:
    return ~positive(x)


def _logical(op: Op, x1: Operand, x2: Operand) -> Tensor:
    """A number is true unless it is zero."""
    device, values = operands(x1, x2)
    truths = [build.cast(x, bool_) if isinstance(x, Node) else bool(x) for x in values]
    return Tensor(Cell(device, arithmetic.apply(op, *truths)))


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    return _logical(Op.AND, x1, x2)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    return _logical(Op.OR, x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    return _logical(Op.XOR, x1, x2)


def logical_not(x: Tensor, /) -> Tensor:
    return _logical(Op.XOR, x, True)


def positive(x: Tensor, /) -> Tensor:
    return derived(x, node_of(x))


def real(x: Tensor, /) -> Tensor:
    return positive(x)


def conj(x: Tensor, /) -> Tensor:
    return positive(x)


def imag(x: Tensor, /) -> Tensor:
    source = node_of(x)
    return derived(x, build.constant(0, source.dtype, source.shape))


def square(x: Tensor, /) -> Tensor:
    return multiply(x, x)


def reciprocal(x: Tensor, /) -> Tensor:
    return divide(1, x)


def sign(x: Tensor, /) -> Tensor:
    """NaN for NaN."""
    if node_of(x).dtype is bool_:
        raise TypeError("sign is not defined for bool")
    if x.dtype.kind == "uint":
        return minimum(x, 1)
    # Through trunc, so that the gradient is zero everywhere.
    return where(x > 0, 1, where(x < 0, -1, abs(trunc(x))))


def signbit(x: Tensor, /) -> Tensor:
    dtype = node_of(x).dtype
    return less(bitcast(x, integer(dtype.bits, signed=True)) if dtype.is_float else x, 0)


def isnan(x: Tensor, /) -> Tensor:
    return not_equal(x, x)


def isinf(x: Tensor, /) -> Tensor:
    return equal(abs(x), math.inf) if node_of(x).dtype.is_float else isnan(x)


def isfinite(x: Tensor, /) -> Tensor:
    return less(abs(x), math.inf) if node_of(x).dtype.is_float else equal(x, x)


def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    device, (_, chosen, otherwise) = operands(condition, x1, x2)
    return Tensor(Cell(device, arithmetic.select(node_of(condition), chosen, otherwise)))


def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """The result has the dtype of `x`. NaN wins from any side, and `max` wins over a greater `min`."""
    dtype, result = node_of(x).dtype, node_of(x)
    least, greatest = dtype.limits
    for given, is_lower in ((min, True), (max, False)):
        if given is None:
            continue
        bound = operands(x, given)[1][1]
        if arithmetic.result_dtype([result, bound]).is_float and not dtype.is_float:
            raise TypeError(f"a tensor of {dtype} cannot be clipped to a float; convert it with bg.astype")
        if (
            isinstance(bound, int | float)
            and (bound <= least if is_lower else bound >= greatest)
            and not dtype.is_float
        ):
            continue
        beyond = arithmetic.apply(Op.LESS, *((result, bound) if is_lower else (bound, result)))
        if isinstance(bound, Node) or (isinstance(bound, float) and math.isnan(bound)):
            held = arithmetic.as_node(bound, dtype)
            beyond = arithmetic.apply(Op.OR, beyond, arithmetic.apply(Op.NOT_EQUAL, held, held))
        if isinstance(bound, Node) and dtype.is_integer and bound.dtype.is_integer:
            # A bound beyond the dtype would wrap.
            bound = arithmetic.apply(Op.MINIMUM, bound, builtins.min(greatest, bound.dtype.limits[1]))
            bound = arithmetic.apply(Op.MAXIMUM, bound, builtins.max(least, bound.dtype.limits[0]))
        result = arithmetic.select(beyond, arithmetic.as_node(bound, dtype), result)
    return derived(x, result)


def bitcast(x: Tensor, dtype: DType, /) -> Tensor:
    """A copy of the same bytes as another dtype. If their sizes differ, the last axis grows or shrinks."""
    return derived(x, arithmetic.bitcast(node_of(x), as_dtype(dtype)))
