"""Results whose length depends on data. That length is all that goes to the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

from baregpu.compiler.graph import build, scans, sorting
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import capacity
from baregpu.compiler.ops import Op
from baregpu.core.dtypes import bool_, int64
from baregpu.tensor import shapes, tensor
from baregpu.tensor.context import refuse_while_recording

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


def computed(like: Tensor, node: Node) -> Node:
    """Integers in memory, so that finding a length and using it do not each repeat the work before."""
    refuse_while_recording("make a tensor whose shape depends on data")
    return tensor.derived(like, node)._cell.leaf()


def expanded(like: Tensor, counts: Node) -> Node:
    """Each position of the vector `counts`, as many times as it says."""
    length, is_mask = counts.shape[0], counts.dtype is bool_
    if length == 0:
        return build.constant(0, int64, (0,))
    counts = build.cast(counts, build.position_dtype(length) if is_mask else int64)
    ends = computed(like, scans.scan(Op.ADD, counts, 0))
    total = build.narrow(ends, 0, length - 1, 1)
    if not is_mask:
        # A sum that overflows is negative where it first does.
        least = build.reduce(Op.MINIMUM, build.combine(Op.MINIMUM, counts, ends), [0])
        total = build.choose(build.combine(Op.LESS_EQUAL, build.constant(0, int64), least), total, -1)
    count = int(tensor.derived(like, total))
    if count < 0:
        raise ValueError("a count of repeats is negative, or their sum is beyond int64")
    return sorting.search(ends, build.arange(0, 1, shapes.within_limits((count,)), ends.dtype), 0, right=True)


def true_positions(like: Tensor, mask: Node) -> list[Node]:
    """For each axis, where the true elements lie on it, in row-major order."""
    flat = (capacity(mask.shape),)
    found = expanded(like, build.reshape(mask, flat))
    if len(mask.shape) == 1:
        return [build.cast(found, int64)]
    grids = (build.positions(mask.shape, axis, int64) for axis in range(len(mask.shape)))
    return [build.take(build.reshape(grid, flat), found, 0) for grid in grids]
