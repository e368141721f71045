"""Making tensors. Names and arguments follow the Array API standard."""

import copy as copying
import math
import operator
from typing import Any

import numpy as np

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Node, untracked
from baregpu.compiler.index import Shape, lower, upper
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import DType, as_dtype, float64, int64
from baregpu.tensor import arithmetic, sharding
from baregpu.tensor.arithmetic import DEFAULT_FLOAT, DEFAULT_INTEGER
from baregpu.tensor.cell import Cell
from baregpu.tensor.context import context
from baregpu.tensor.parts import laid_out_like
from baregpu.tensor.placement import DeviceLike as DeviceLike
from baregpu.tensor.placement import Place, resolve
from baregpu.tensor.shapes import as_shape, within_limits
from baregpu.tensor.symbol import Varying, is_size, unwrap
from baregpu.tensor.tensor import Tensor, derived, from_numpy, host_array, node_of


def chosen_device(device: DeviceLike) -> Place:
    """Inside a jitted function, the default is the device of its tensors."""
    if device is None and context.trace is not None and context.trace.device is not None:
        return context.trace.device
    return resolve(device)


def _tensor(node: Node, device: DeviceLike, requires_grad: bool) -> Tensor:
    result = Tensor(Cell(chosen_device(device), untracked(node)))
    return result.requires_grad_(requires_grad) if requires_grad else result


def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A NumPy array keeps its dtype. Python floats become float32, and Python ints int64.

    With `requires_grad`, the result is a new leaf.
    """
    if requires_grad:
        result = asarray(obj, dtype=dtype, device=device, copy=copy)
        return _tensor(node_of(result), result.device, requires_grad)
    if isinstance(obj, Tensor):
        result = astype(obj, obj.dtype if dtype is None else dtype, copy=False, device=device)
        if copy is False and result is not obj:
            raise ValueError("copy=False, but a tensor needs a copy to change its dtype or device")
        return copying.copy(obj) if copy and result is obj else result
    if copy is False:
        raise ValueError("copy=False, but data from the host is always copied")
    if isinstance(obj, Varying):
        return full((), obj, dtype=dtype, device=device)
    array = np.asarray(obj) if dtype is None else host_array(obj, as_dtype(dtype))
    if dtype is None and array.dtype == np.float64 and _holds_python_numbers(obj):
        array = array.astype(DEFAULT_FLOAT.numpy)
    return from_numpy(array, chosen_device(device))


def asarray_like(obj: Any, model: Tensor, dtype: DType) -> Tensor:
    """On the devices of `model`, and sharded like it if it has its shape. Each device is sent only its part."""
    wanted = sharding.layout(model) if np.shape(obj) == model.shape else None
    if isinstance(obj, Tensor):
        return sharding.placed(astype(obj, dtype), model.device, wanted)
    return from_numpy(host_array(obj, dtype), model.device, wanted)


def _holds_python_numbers(obj: Any) -> bool:
    """A list of arrays or tensors does not: they keep their dtype. The first element stands for all."""
    if isinstance(obj, np.generic):
        return False
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return isinstance(obj, int | float | list | tuple | np.generic)


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """From float to integer it truncates, saturates, and makes NaN zero."""
    source, dtype = node_of(x), as_dtype(dtype)
    result = derived(x, build.cast(source, dtype)) if copy or source.dtype is not dtype else x
    return result if device is None else result.to_device(device)


def full(
    shape: Any, fill_value: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    return _tensor(_filled(shape, fill_value, dtype), device, requires_grad)


def _filled(shape: Any, fill_value: Any, dtype: DType | None) -> Node:
    value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    if not isinstance(value, int | float | Varying):
        raise TypeError(f"fill_value must be a number, not {type(value).__name__}")
    scalar = arithmetic.as_node(value, arithmetic.scalar_dtype(value) if dtype is None else as_dtype(dtype))
    return build.broadcast(scalar, as_shape(shape))


def zeros(shape: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(shape: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def empty(shape: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """Holds zeros, which cost nothing until they are needed."""
    return zeros(shape, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    x: Tensor, /, fill_value: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """On the devices of `x`, it is sharded like `x`."""
    model, place = node_of(x), x.device if device in (None, "") else resolve(device)
    filled = _filled(x.shape, fill_value, model.dtype if dtype is None else dtype)
    return _tensor(laid_out_like(place, filled, model) if place is x.device else filled, place, requires_grad)


def zeros_like(
    x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones_like(
    x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device, requires_grad=requires_grad)


def empty_like(
    x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if stop is None:
        start, stop = 0, start
    start, stop, step = (each.item() if isinstance(each, Tensor | np.ndarray) else each for each in (start, stop, step))
    if step == 0:
        raise ValueError("arange needs a step other than 0")
    if all(map(is_size, (start, stop, step))):
        first, step = unwrap(start), int(step)
        count = ((unwrap(stop) - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
        if not isinstance(count, int) and lower(count) < 0:
            raise ValueError(f"arange({start}, {stop}) can have a negative length")
        shape = within_limits((max(count, 0) if isinstance(count, int) else count,))
        least, greatest = DEFAULT_INTEGER.limits
        ends = (first, first + (shape[0] - 1) * step, step)
        if shape != (0,) and not all(least <= lower(end) and upper(end) <= greatest for end in ends):
            raise ValueError(f"arange({start}, {stop}, {step}) is out of range for {DEFAULT_INTEGER}")
        values, default = build.arange(first, step, shape, DEFAULT_INTEGER), DEFAULT_INTEGER
    else:
        if not math.isfinite((stop - start) / step):
            raise ValueError(f"arange({start}, {stop}, {step}) has no finite length")
        shape = within_limits((max(math.ceil((stop - start) / step), 0),))
        steps = arithmetic.apply(Op.MULTIPLY, build.arange(0, 1, shape, float64), float(step))
        values, default = arithmetic.apply(Op.ADD, steps, float(start)), DEFAULT_FLOAT
    return _tensor(build.cast(values, default if dtype is None else as_dtype(dtype)), device, requires_grad)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
    requires_grad: bool = False,
) -> Tensor:
    """Computed in float64. Integer dtypes round down, as in NumPy."""
    shape, start, stop = as_shape(operator.index(num)), float(start), float(stop)
    intervals, dtype = max(num - bool(endpoint), 1), DEFAULT_FLOAT if dtype is None else as_dtype(dtype)
    places = build.arange(0, 1, shape, float64)
    values = build.combine(Op.ADD, build.combine(Op.MULTIPLY, places, (stop - start) / intervals), start)
    values = build.choose(build.combine(Op.NOT_EQUAL, places, intervals), values, stop)
    if dtype.is_integer:
        values = build.elementwise(Op.FLOOR, values)
    return _tensor(build.cast(values, dtype), device, requires_grad)


def _against_diagonal(op: Op, shape: Shape, k: int) -> Node:
    """Compares each element's diagonal, counted upward from the main one, with `k`."""
    if len(shape) < 2:
        raise ValueError(f"a triangle needs at least two axes, not shape {shape}")
    rows, columns = (build.positions(shape[-2:], axis, int64) for axis in (0, 1))
    offset = unwrap(k)
    if isinstance(offset, int):
        offset = min(max(offset, -upper(shape[-2])), upper(shape[-1]))
    return build.combine(op, build.combine(Op.SUBTRACT, columns, rows), build.size_value(offset, int64))


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    diagonal = _against_diagonal(Op.EQUAL, as_shape((n_rows, n_rows if n_cols is None else n_cols)), k)
    return _tensor(build.cast(diagonal, DEFAULT_FLOAT if dtype is None else as_dtype(dtype)), device, requires_grad)


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    source = node_of(x)
    return derived(x, build.choose(_against_diagonal(Op.LESS_EQUAL, source.shape, k), source, 0))


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    source = node_of(x)
    below = _against_diagonal(Op.LESS, source.shape, k)
    return derived(x, build.choose(below, build.constant(0, source.dtype, source.shape), source))


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> list[Tensor]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    vectors = [node_of(array) for array in arrays]
    if any(len(vector.shape) != 1 for vector in vectors):
        raise ValueError(f"meshgrid takes vectors, not shapes {[vector.shape for vector in vectors]}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = within_limits(tuple(vectors[axis].shape[0] for axis in axes))
    return [
        derived(
            array, build.broadcast(build.reshape(vector, build.resized((1,) * len(shape), axis, shape[axis])), shape)
        )
        for array, vector, axis in zip(arrays, vectors, axes, strict=True)
    ]
