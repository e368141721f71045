"""`grad` and `requires_grad`. While jit records, what happens to them is noted, so that replays can repeat it."""

from __future__ import annotations

from baregpu.compiler.graph.node import Node
from baregpu.core.errors import Error
from baregpu.tensor import tensor
from baregpu.tensor.cell import Cell
from baregpu.tensor.context import context, state_changed
from baregpu.tensor.trace import alias, outside


def gradient_of(cell: Cell) -> tensor.Tensor | None:
    trace = context.trace
    if trace is None or (owner := trace.owner(cell)) is None:
        return cell.grad
    if owner in trace.gradients:
        return trace.gradients[owner]
    if owner not in trace.incoming:
        trace.incoming[owner] = None if cell.grad is None else _stand_in(cell.grad._cell)
    found = trace.incoming[owner]
    return None if found is None else found[0]


def _stand_in(cell: Cell) -> tuple[tensor.Tensor, Node]:
    """A gradient is another tensor at each step, so it reaches a recording as an argument does."""
    with outside():
        leaf = alias(cell.leaf())
    return tensor.Tensor(Cell(cell.device, leaf)), leaf


def set_gradient(cell: Cell, gradient: tensor.Tensor | None) -> None:
    trace = context.trace
    if trace is None or (owner := trace.owner(cell)) is None:
        cell.grad = gradient
    else:
        trace.gradients[owner] = gradient


def set_requires_grad(cell: Cell, wanted: bool) -> None:
    if cell.requires_grad and not cell.wanted:
        if not wanted:
            raise Error("only a leaf can stop requiring a gradient; use detach()")
        return
    trace = context.trace
    if trace is not None and (owner := trace.owner(cell)) is not None:
        trace.switched[owner] = wanted
    if cell.wanted != wanted:
        cell.wanted = wanted
        cell.anchor = None
        state_changed()
