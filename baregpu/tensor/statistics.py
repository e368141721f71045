"""Reductions. Names and arguments follow the Array API standard."""

import builtins
import math
import operator
from collections.abc import Sequence

from baregpu.compiler.graph import build, scans, windows
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import capacity, lower, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import DType, as_dtype, bool_, int32, int64, uint8, uint64
from baregpu.tensor.arithmetic import DEFAULT_FLOAT, DEFAULT_INTEGER, apply, as_node, select, working_dtype
from baregpu.tensor.manipulation import concat
from baregpu.tensor.shapes import as_axes, as_axis, reshaped
from baregpu.tensor.symbol import wrap
from baregpu.tensor.tensor import Tensor, derived, node_of

Axes = int | tuple[int, ...] | None


def _reduce(op: Op, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    if op in (Op.MAXIMUM, Op.MINIMUM) and builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"shape {x.shape} has no {op} over an empty axis")
    return _total(op, x, axes, keepdims)


def _total(op: Op, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    total = build.reduce(op, build.cast(x, uint8 if x.dtype is bool_ else working_dtype(x.dtype)), axes)
    if keepdims:
        total = build.reshape(total, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    return build.cast(total, x.dtype)


def _average(x: Node, axes: Sequence[int], keepdims: bool, correction: float = 0) -> Node:
    sizes = [x.shape[axis] for axis in axes]
    count = build.constant(capacity(size for size in sizes if isinstance(size, int)), x.dtype)
    for size in sizes:
        if not isinstance(size, int):
            count = apply(Op.MULTIPLY, count, as_node(wrap(size), x.dtype))
    if correction:
        count = apply(Op.SUBTRACT, count, correction)
        count = select(apply(Op.LESS, 0, count), count, math.nan)
    return apply(Op.DIVIDE, _reduce(Op.ADD, x, axes, keepdims), count)


def _floating(x: Tensor) -> tuple[Node, DType]:
    """`x` in the dtype to compute with, and the result's dtype."""
    source = node_of(x)
    dtype = source.dtype if source.dtype.is_float else DEFAULT_FLOAT
    return build.cast(source, working_dtype(dtype)), dtype


def _accumulated(x: Tensor, dtype: DType | None) -> Node:
    """`x` in the dtype of its sums and products."""
    source = node_of(x)
    if dtype is None:
        dtype = source.dtype if source.dtype.is_float else uint64 if source.dtype.kind == "uint" else DEFAULT_INTEGER
    if as_dtype(dtype) is bool_:
        raise TypeError("sums and products cannot accumulate in bool")
    return build.cast(source, as_dtype(dtype))


def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """Integers are summed in 64 bits, and half-precision numbers in float32."""
    return derived(x, _reduce(Op.ADD, _accumulated(x, dtype), as_axes(axis, x.ndim), keepdims))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    return derived(x, _reduce(Op.MULTIPLY, _accumulated(x, dtype), as_axes(axis, x.ndim), keepdims))


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    return derived(x, _cumulative(Op.ADD, _accumulated(x, dtype), axis, include_initial))


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    return derived(x, _cumulative(Op.MULTIPLY, _accumulated(x, dtype), axis, include_initial))


def _cumulative(op: Op, x: Node, axis: int | None, include_initial: bool) -> Node:
    x = build.reshape(x, x.shape or (1,))
    if axis is None and len(x.shape) > 1:
        raise ValueError(f"a cumulative sum or product needs an axis for shape {x.shape}")
    along = as_axis(axis or 0, len(x.shape))
    return windows.pad_axis(scans.scan(op, x, along), along, int(include_initial), 0, build.identity(op, x.dtype))


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return derived(x, _total(Op.MINIMUM, build.cast(node_of(x), bool_), as_axes(axis, x.ndim), keepdims))


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return derived(x, _total(Op.MAXIMUM, build.cast(node_of(x), bool_), as_axes(axis, x.ndim), keepdims))


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(derived(x, build.cast(node_of(x), bool_)), axis=axis, keepdims=keepdims)


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    along = as_axis(axis, len(node_of(x).shape))
    if operator.index(n) < 0:
        raise ValueError(f"diff needs n >= 0, not {n}")
    result = node_of(concat([part for part in (prepend, x, append) if part is not None], axis=along))
    for _ in range(builtins.min(n, upper(result.shape[along]))):
        if lower(length := result.shape[along] - 1) < 0:
            raise ValueError(f"axis {axis} of shape {x.shape} can be shorter than n={n}")
        later, earlier = (build.narrow(result, along, start, length) for start in (1, 0))
        result = apply(Op.NOT_EQUAL if result.dtype is bool_ else Op.SUBTRACT, later, earlier)
    return derived(x, result)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    source = node_of(x)
    return derived(x, _reduce(Op.MAXIMUM, source, as_axes(axis, x.ndim), keepdims))


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    source = node_of(x)
    return derived(x, _reduce(Op.MINIMUM, source, as_axes(axis, x.ndim), keepdims))


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    source, dtype = _floating(x)
    return derived(x, build.cast(_average(source, as_axes(axis, x.ndim), keepdims), dtype))


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    source, dtype = _floating(x)
    return derived(x, build.cast(_variance(source, as_axes(axis, x.ndim), keepdims, correction), dtype))


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    source, dtype = _floating(x)
    variance = _variance(source, as_axes(axis, x.ndim), keepdims, correction)
    # The root is kept away from zero, where its slope would turn the gradient into NaN.
    spread = apply(Op.NOT_EQUAL, variance, 0)
    return derived(x, build.cast(select(spread, apply(Op.SQRT, select(spread, variance, 1)), 0), dtype))


def _variance(x: Node, axes: Sequence[int], keepdims: bool, correction: float) -> Node:
    deviation = apply(Op.SUBTRACT, x, _average(x, axes, keepdims=True))
    return _average(apply(Op.MULTIPLY, deviation, deviation), axes, keepdims, correction)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first greatest element, or the first NaN."""
    return _position_of(Op.MAXIMUM, x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first least element, or the first NaN."""
    return _position_of(Op.MINIMUM, x, axis, keepdims)


def _position_of(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    source = node_of(x)
    if axis is None:
        source = build.reshape(source, reshaped(source.shape, -1))
    along = as_axis(axis or 0, len(source.shape))
    length = source.shape[along]
    is_best = apply(Op.EQUAL, source, _reduce(op, source, [along], keepdims=True))
    if source.dtype.is_float:
        is_best = apply(Op.OR, is_best, apply(Op.NOT_EQUAL, source, source))
    positions = build.arange(0, 1, (length,), int32 if upper(length) < 1 << 31 else int64)
    positions = build.reshape(positions, (length, *[1] * (len(source.shape) - along - 1)))
    first = _reduce(Op.MINIMUM, select(is_best, positions, upper(length)), [along], keepdims)
    if axis is None and keepdims:
        first = build.reshape(first, (1,) * x.ndim)
    return derived(x, build.cast(first, DEFAULT_INTEGER))
