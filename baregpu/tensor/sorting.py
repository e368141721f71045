"""Sorting, searching and sets. Names and arguments follow the Array API standard, and PyTorch for `topk`.

Every sort is stable. NaN counts as greater than any number, and the two zeros as equal.
"""

import operator
from typing import NamedTuple

from baregpu.compiler.graph import build, scans, sorting, windows
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import lower
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_
from baregpu.tensor import arithmetic, masks, shapes
from baregpu.tensor.arithmetic import DEFAULT_INTEGER
from baregpu.tensor.subscripts import as_indices
from baregpu.tensor.tensor import Tensor, derived, node_of, operands


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _positions(like: Tensor, node: Node) -> Tensor:
    return derived(like, build.cast(node, DEFAULT_INTEGER))


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    source = node_of(x)
    return _positions(x, sorting.argsort(source, shapes.as_axis(axis, x.ndim), descending))


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    source = node_of(x)
    along = shapes.as_axis(axis, x.ndim)
    return derived(x, build.gather(source, sorting.argsort(source, along, descending), along))


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """Always in order. Of equal elements, the earlier comes first."""
    source = node_of(input)
    axis = shapes.as_axis(dim, input.ndim)
    if not 0 <= operator.index(k) <= lower(source.shape[axis]):
        raise ValueError(f"cannot take k={k} elements from axis {dim} of shape {source.shape}")
    order = build.narrow(sorting.argsort(source, axis, descending=largest), axis, 0, operator.index(k))
    return TopK(derived(input, build.gather(source, order, axis)), _positions(input, order))


def searchsorted(x1: Tensor, x2: Tensor | float, /, *, side: str = "left", sorter: Tensor | None = None) -> Tensor:
    ordered, wanted = node_of(x1), operands(x1, x2)[1][1]
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    if len(ordered.shape) != 1:
        raise ValueError(f"searchsorted searches one axis, not shape {ordered.shape}")
    if sorter is not None:
        order = as_indices(x1, sorter, ordered.shape[0])
        if order.shape != ordered.shape:
            raise ValueError(f"a sorter of shape {order.shape} does not fit shape {ordered.shape}")
        ordered = build.take(ordered, order, 0)
    dtype = arithmetic.result_dtype([ordered, wanted])
    values = arithmetic.as_node(wanted, dtype)
    flat = build.reshape(values, (shapes.merged(values.shape),))
    return _positions(
        x1, build.reshape(sorting.search(build.cast(ordered, dtype), flat, 0, side == "right"), values.shape)
    )


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    source = node_of(x)
    if not source.shape:
        raise ValueError("nonzero needs at least one axis, not shape ()")
    return tuple(derived(x, each) for each in masks.true_positions(x, build.cast(source, bool_)))


def unique_all(x: Tensor, /) -> UniqueAll:
    """The values in ascending order. Each NaN is a value of its own."""
    source = node_of(x)
    length = shapes.merged(source.shape)
    flat = build.reshape(source, (length,))
    order = masks.computed(x, sorting.argsort(flat, 0))
    ordered, pairs = build.take(flat, order, 0), max(lower(length) - 1, 0)
    changes = arithmetic.apply(Op.NOT_EQUAL, *(build.narrow(ordered, 0, start, pairs) for start in (0, 1)))
    is_first = masks.computed(x, windows.pad_axis(changes, 0, length - pairs, 0, True))
    starts = masks.expanded(x, is_first)
    ends = build.narrow(windows.pad_axis(starts, 0, 0, 1, lower(length)), 0, 1, starts.shape[0])
    groups = build.combine(Op.SUBTRACT, scans.scan(Op.ADD, build.cast(is_first, order.dtype), 0), 1)
    indices = build.take(order, starts, 0)
    return UniqueAll(
        derived(x, build.take(flat, indices, 0)),
        _positions(x, indices),
        _positions(x, build.reshape(build.take(groups, sorting.argsort(order, 0), 0), source.shape)),
        _positions(x, build.combine(Op.SUBTRACT, ends, starts)),
    )


def unique_counts(x: Tensor, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Tensor, /) -> Tensor:
    return unique_all(x).values
