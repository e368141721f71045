"""Collectives. Each takes a list with one tensor on each device, and gives such a list."""

from collections.abc import Sequence

from baregpu.compiler.graph.node import Node
from baregpu.compiler.graph.sharding.layout import Layout, Partial, join, move, parts_of
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_
from baregpu.tensor import statistics
from baregpu.tensor.cell import Cell, evaluate_cells
from baregpu.tensor.context import context
from baregpu.tensor.placement import Devices, Place, members
from baregpu.tensor.sharding import chosen_layout, from_shards, gathered_place, listed
from baregpu.tensor.tensor import Tensor, node_of, shape_of

REDUCTIONS = {
    "sum": Partial(Op.ADD),
    "mean": Partial(Op.ADD, mean=True),
    "prod": Partial(Op.MULTIPLY),
    "max": Partial(Op.MAXIMUM),
    "min": Partial(Op.MINIMUM),
}


def all_reduce(tensors: Sequence[Tensor], op: str = "sum") -> list[Tensor]:
    """Each device gets the sum, mean, prod, max or min of the tensors, in their dtype and with the same bits."""
    place = gathered_place(tensors, None)
    return _parts(_reduced(tensors, place, op), place, None)


def reduce_scatter(
    tensors: Sequence[Tensor], op: str = "sum", axis: int = 0, *, sizes: Sequence[int] | None = None
) -> list[Tensor]:
    """Each device gets its part of what `all_reduce` gives, split as by `Tensor.shard`."""
    place = gathered_place(tensors, None)
    layout = chosen_layout(shape_of(tensors[0]), place, axis, sizes)
    return _parts(_reduced(tensors, place, op), place, layout)


def all_gather(tensors: Sequence[Tensor], axis: int = 0) -> list[Tensor]:
    """Each device gets the tensors concatenated along `axis`, on which their lengths may differ."""
    if axis is None:
        raise TypeError("all_gather needs an axis")
    whole = from_shards(tensors, axis)
    return _parts(node_of(whole), whole.device, None)


def broadcast(tensor: Tensor, devices: Devices) -> list[Tensor]:
    """Each of the devices gets the tensor. Its own need not be among them."""
    place = listed(devices)
    _computed([tensor])
    return _parts(move(node_of(tensor), members(tensor.device), members(place), None), place, None)


def _reduced(tensors: Sequence[Tensor], place: Place, op: str) -> Node:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"op is one of {', '.join(REDUCTIONS)}, not {op!r}")
    how, dtype = REDUCTIONS[op], tensors[0].dtype
    if (how.mean and not dtype.is_float) or (dtype is bool_ and how.op in (Op.ADD, Op.MULTIPLY)):
        raise TypeError(f"{op} across devices is not defined for {dtype}, since it keeps the dtype")
    _computed(tensors)
    terms = list(map(node_of, tensors))
    if how.op is not Op.ADD and any(term.tracked for term in terms):
        # Each one's gradient depends on the others' values, as the gradient of a plain reduction knows.
        return node_of(getattr(statistics, op)(from_shards([each[None] for each in tensors]), axis=0))
    return join(terms, members(place), how)


def _parts(x: Node, place: Place, layout: Layout) -> list[Tensor]:
    devices = members(place)
    return _computed([Tensor(Cell(*pair)) for pair in zip(devices, parts_of(x, devices, layout), strict=True)])


def _computed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Together, or each result would repeat the exchange."""
    for each in tensors:
        shape_of(each)
    if context.trace is None:
        evaluate_cells([each._cell for each in tensors])
    return list(tensors)
