"""Collectives on tensors. A rank gives one tensor, or a list with one for each of its cards, and gets the same kind."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import overload

from baregpu.core.dtypes import DType
from baregpu.distributed import exchange
from baregpu.distributed.ranks import current_job, world_size
from baregpu.hcq.buffer import Buffer
from baregpu.tensor import collectives as in_box
from baregpu.tensor.context import refuse_while_recording
from baregpu.tensor.gradients.mode import no_grad
from baregpu.tensor.manipulation import concat, moveaxis, reshape
from baregpu.tensor.placement import members
from baregpu.tensor.shapes import as_axis
from baregpu.tensor.sharding import balanced
from baregpu.tensor.tensor import Tensor, derived, eval, node_of
from baregpu.tensor.upload import tensor_in

Tensors = Tensor | Sequence[Tensor]


@overload
def all_reduce(tensors: Tensor, op: str = ...) -> Tensor: ...
@overload
def all_reduce(tensors: Sequence[Tensor], op: str = ...) -> list[Tensor]: ...
def all_reduce(tensors: Tensors, op: str = "sum") -> Tensors:
    """The sum, mean, prod, max or min of the tensors of all ranks. A sharded tensor keeps its layout."""
    parts = _parts(tensors)
    x = _reduced(parts, op)
    if job := current_job():
        own = _memory(x)
        result = own.device.alloc(own.nbytes, name="tensor")
        with job.collective(f"all_reduce({_described(x)}, op={op!r})", len(parts)) as cards:
            exchange.all_reduce(job, result, own, exchange.Reduction(op, x.dtype, len(parts) / sum(cards)))
        x = tensor_in(result, x.dtype, x.shape)
    return _laid_out(x, tensors) if isinstance(tensors, Tensor) else _copies(x, parts)


@overload
def all_gather(tensors: Tensor, axis: int = ...) -> Tensor: ...
@overload
def all_gather(tensors: Sequence[Tensor], axis: int = ...) -> list[Tensor]: ...
def all_gather(tensors: Tensors, axis: int = 0) -> Tensors:
    """The tensors of all ranks, joined along `axis`, on which their lengths may differ."""
    parts = _parts(tensors)
    x = _whole(parts[0]) if len(parts) == 1 else in_box.all_gather(parts, axis)[0]
    axis = as_axis(axis, x.ndim)
    if job := current_job():
        turned = moveaxis(x, axis, 0)
        own, (length, *rest) = _memory(turned), turned.shape
        with job.collective(f"all_gather({_described(x, axis)})", length) as lengths:
            sizes = [each * math.prod(rest) * x.dtype.itemsize for each in lengths]
            result = own.device.alloc(sum(sizes), name="tensor")
            exchange.all_gather(job, result, own, sizes)
        x = moveaxis(tensor_in(result, x.dtype, (sum(lengths), *rest)), 0, axis)
    return x.to_device(tensors.device) if isinstance(tensors, Tensor) else _copies(x, parts)


@overload
def reduce_scatter(tensors: Tensor, op: str = ..., axis: int = ...) -> Tensor: ...
@overload
def reduce_scatter(tensors: Sequence[Tensor], op: str = ..., axis: int = ...) -> list[Tensor]: ...
def reduce_scatter(tensors: Tensors, op: str = "sum", axis: int = 0) -> Tensors:
    """As `all_reduce`, but each tensor that was given gets only its own part of `axis`. The first get one more."""
    parts = _parts(tensors)
    x = _reduced(parts, op)
    axis = as_axis(axis, x.ndim)
    if job := current_job():
        turned = moveaxis(x, axis, 0)
        own, (length, *rest) = _memory(turned), turned.shape
        with job.collective(f"reduce_scatter({_described(x)}, op={op!r}, axis={axis})", len(parts)) as cards:
            lengths = [sum(each) for each in exchange.split(balanced(length, sum(cards)), cards)]
            sizes = [each * math.prod(rest) * x.dtype.itemsize for each in lengths]
            result = own.device.alloc(sizes[job.rank], name="tensor")
            exchange.reduce_scatter(job, result, own, sizes, exchange.Reduction(op, x.dtype, len(parts) / sum(cards)))
        x = moveaxis(tensor_in(result, x.dtype, (lengths[job.rank], *rest)), 0, axis)
    if isinstance(tensors, Tensor):
        return x.to_device(tensors.device)
    return x.shard([part.sharding.devices[0] for part in parts], axis).shards()


def broadcast(tensor: Tensor, root: int = 0) -> Tensor:
    """The tensor of rank `root`. The others give one of the same shape and dtype, and the result has its layout."""
    node_of(tensor)
    x = _whole(*_parts(tensor))
    if not 0 <= (root := operator.index(root)) < world_size():
        raise ValueError(f"root must be a rank from 0 to {world_size() - 1}, not {root}")
    if job := current_job():
        data = _memory(x) if job.rank == root else members(x.device)[0].alloc(_nbytes(x), name="tensor")
        with job.collective(f"broadcast({_described(x)}, root={root})"):
            exchange.broadcast(job, data, root)
        if job.rank != root:
            x = tensor_in(data, x.dtype, x.shape)
    return _laid_out(x, tensor)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each `grad` by its mean over the ranks, with one exchange for each dtype. A grad of None stays."""
    refuse_while_recording("exchange tensors with other ranks")
    leaves = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for leaf in leaves:
        node_of(leaf)
    if (job := current_job()) is None:
        return
    gradients = [leaf.grad for leaf in leaves]
    listed = ", ".join("None" if each is None else _described(each) for each in gradients)
    with job.collective(f"average_gradients({listed})"):
        pass
    buckets: dict[DType, list[tuple[Tensor, Tensor]]] = {}
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None:
            buckets.setdefault(gradient.dtype, []).append((leaf, gradient))
    with no_grad():
        for bucket in buckets.values():
            home = members(bucket[0][0].device)[0]
            mean = all_reduce(concat([reshape(_whole(each).to_device(home), (-1,)) for _, each in bucket]), "mean")
            for (leaf, _), part in zip(bucket, exchange.split(mean, [leaf.size for leaf, _ in bucket]), strict=True):
                leaf.grad = _laid_out(_detached(reshape(part, leaf.shape)), leaf)
        eval(*(leaf.grad for leaf in leaves if leaf.grad is not None))


def _parts(tensors: Tensors) -> list[Tensor]:
    refuse_while_recording("exchange tensors with other ranks")
    if isinstance(tensors, Tensor):
        return [_detached(tensors)]
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"expected a Tensor, or a list with one for each card, not {type(tensors).__name__}")
    parts = list(map(_detached, tensors))
    if not parts or any(len(members(part.device)) > 1 for part in parts):
        raise ValueError("a list needs one tensor for each card, and at least one; give a sharded tensor by itself")
    return parts


def _detached(x: Tensor) -> Tensor:
    """Unlike `detach`, no view: assigning to a result leaves the argument alone."""
    with no_grad():
        return derived(x, node_of(x))


def _reduced(parts: list[Tensor], op: str) -> Tensor:
    return in_box.all_reduce([_whole(part) for part in parts], op)[0]


def _whole(x: Tensor) -> Tensor:
    return x.to_device(members(x.device)[0])


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    devices, axis, sizes = like.sharding
    return x.shard(devices, axis, sizes=sizes)


def _copies(x: Tensor, parts: list[Tensor]) -> list[Tensor]:
    return in_box.broadcast(x, [part.sharding.devices[0] for part in parts])


def _memory(x: Tensor) -> Buffer:
    """Waits, so that a device's fault shows before the other ranks count on this one."""
    eval(x)
    memory: Buffer = x._cell.leaf().arg.buffer
    return memory[: _nbytes(x)]


def _nbytes(x: Tensor) -> int:
    return x.size * x.dtype.itemsize


def _described(x: Tensor, free_axis: int | None = None) -> str:
    return f"{x.dtype}[{', '.join(':' if axis == free_axis else str(size) for axis, size in enumerate(x.shape))}]"
