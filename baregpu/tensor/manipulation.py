"""Rearranging tensors. Names and arguments follow the Array API standard."""

from collections.abc import Sequence
from typing import Any

from baregpu.compiler.graph import build
from baregpu.tensor import arithmetic, shapes
from baregpu.tensor.subscripts import taken
from baregpu.tensor.tensor import Tensor, derived, node_of, operands, permuted, shape_of, view


def reshape(x: Tensor, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """A view, unless `copy`."""
    new = shapes.reshaped(shape_of(x), shape)
    if copy:
        return derived(x, build.reshape(node_of(x), new))
    return view(x, new, lambda base: build.reshape(base, new), lambda base, value: build.reshape(value, base.shape))


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    rank = len(shape_of(x))
    if len(axes) != rank:
        raise ValueError(f"axes {tuple(axes)} are no permutation for shape {x.shape}")
    return permuted(x, shapes.as_axes(axes, rank))


def broadcast_to(x: Tensor, /, shape: Any) -> Tensor:
    """A read-only view."""
    old, new = shape_of(x), shapes.as_shape(shape)
    if shapes.broadcast_shapes(old, new) != new:
        raise ValueError(f"cannot broadcast shape {old} to {new}")
    return view(x, new, lambda base: build.broadcast(base, new), None)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ValueError("concat needs a list or a tuple of at least one tensor")
    parts = [node_of(reshape(array, -1) if axis is None else array) for array in arrays]
    operands(*arrays)
    along = shapes.as_axis(axis or 0, len(parts[0].shape))
    if len({(len(part.shape), part.shape[:along], part.shape[along + 1 :]) for part in parts}) > 1:
        raise ValueError(f"cannot concatenate shapes {list(dict.fromkeys(p.shape for p in parts))} on axis {axis}")
    dtype = arithmetic.result_dtype(parts)
    joined = build.concat([build.cast(part, dtype) for part in parts], along)
    shapes.within_limits(joined.shape)
    return derived(arrays[0], joined)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """Negative indices count from the end. One that lies outside the axis gives its nearest element."""
    rank = len(shape_of(x))
    if axis is None and rank != 1:
        raise ValueError(f"take needs an axis for shape {x.shape}")
    return taken(x, indices, shapes.as_axis(axis or 0, rank))
