"""Reading and writing through indices. `take` follows the Array API standard; `gather` and `scatter` follow PyTorch.

Negative indices count from the end. One in a tensor that lies outside its axis stands for the nearest element.
"""

from baregpu.compiler.graph import build
from baregpu.compiler.graph import scatter as scattering
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Shape, lower
from baregpu.tensor import arithmetic, shapes
from baregpu.tensor.subscripts import as_indices, taken
from baregpu.tensor.tensor import Tensor, derived, node_of, operands, shape_of


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    rank = len(shape_of(x))
    if axis is None and rank != 1:
        raise ValueError(f"take needs an axis for shape {x.shape}")
    return taken(x, indices, shapes.as_axis(axis or 0, rank))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """The other axes broadcast."""
    source, positions, along = _arguments(x, indices, axis)
    try:
        others = shapes.broadcast_shapes(*(build.resized(each.shape, along, 1) for each in (source, positions)))
    except ValueError:
        raise ValueError(
            f"indices of shape {positions.shape} do not fit shape {source.shape} off axis {axis}"
        ) from None
    shapes.within_limits(build.resized(others, along, positions.shape[along]))
    source = build.broadcast(source, build.resized(others, along, source.shape[along]))
    return derived(x, build.gather(source, positions, along))


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For `dim` 0, `result[i, j]` is `input[index[i, j], j]`. Nothing broadcasts, but `index` may be smaller."""
    source, positions, axis = _arguments(input, index, dim)
    source = _corner(source, build.resized(positions.shape, axis, source.shape[axis]), positions)
    return derived(input, build.gather(source, positions, axis))


def scatter(input: Tensor, dim: int, index: Tensor, src: Tensor | float, *, reduce: str | None = None) -> Tensor:
    """A copy in which, for `dim` 0, `[index[i, j], j]` is `src[i, j]`. Of repeated indices, the last wins.

    With `reduce="add"`, all the values are added.
    """
    if reduce not in (None, "add"):
        raise ValueError(f"scatter takes reduce=None or 'add', not {reduce!r}")
    base, positions, axis = _arguments(input, index, dim)
    if reduce and base.dtype.kind == "bool":
        raise TypeError("scatter cannot add bool")
    operand = operands(input, src)[1][1]
    if isinstance(operand, Node) and operand.dtype is not base.dtype:
        raise TypeError(f"cannot scatter {operand.dtype} into {base.dtype}; convert it with bg.astype")
    values = arithmetic.as_node(operand, base.dtype)
    values = _corner(values, positions.shape, positions) if values.shape else build.broadcast(values, positions.shape)
    part = _corner(base, build.resized(positions.shape, axis, base.shape[axis]), positions)
    result = scattering.scatter(part, positions, values, axis, add=reduce == "add")
    return derived(input, build.update(base, ((0, 1),) * len(base.shape), result))


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor | float) -> Tensor:
    return scatter(input, dim, index, src, reduce="add")


def _arguments(x: Tensor, indices: Tensor, axis: int) -> tuple[Node, Node, int]:
    source = node_of(x)
    along = shapes.as_axis(axis, len(source.shape))
    positions = as_indices(x, indices, source.shape[along])
    if len(positions.shape) != len(source.shape):
        raise ValueError(f"indices of shape {positions.shape} need as many axes as shape {source.shape}")
    return source, positions, along


def _corner(x: Node, shape: Shape, indices: Node) -> Node:
    if len(shape) != len(x.shape) or any(lower(whole - size) < 0 for whole, size in zip(x.shape, shape, strict=True)):
        raise ValueError(f"indices of shape {indices.shape} do not fit within shape {x.shape}")
    return build.slice_of(x, ((0, 1),) * len(shape), shape)
