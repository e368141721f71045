"""`backward` and `grad`: backward passes from tensors to tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from baregpu.compiler.graph import build
from baregpu.compiler.graph.collector import collector_paused
from baregpu.compiler.graph.node import Kind, Node, Tracked
from baregpu.core.errors import Error
from baregpu.tensor import tensor
from baregpu.tensor.cell import Cell, evaluate_cells
from baregpu.tensor.context import context
from baregpu.tensor.gradients import leaves
from baregpu.tensor.gradients.mode import Mode
from baregpu.tensor.gradients.sweep import Sweep, total
from baregpu.tensor.parts import laid_out_like
from baregpu.tensor.placement import DeviceGroup

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


@collector_paused()
def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Add the gradients of `tensors` to the `grad` of each leaf that they depend on."""
    seeds = _seeds(tensors, grad_tensors)
    sweep = Sweep(root for root, _ in seeds)
    updated = []
    with Mode(create_graph):
        found = _by_cell(sweep, seeds, lambda each, cell: cell.wanted and not each.sources)
        for cell, gradient in found.items():
            old = leaves.gradient_of(cell)
            new = _gradient_cell(cell, gradient if old is None else total([old._cell.node, gradient]))
            if old is None or create_graph:
                leaves.set_gradient(cell, tensor.Tensor(new))
            else:
                old._cell.assign(new)
            updated.append(new if old is None or create_graph else old._cell)
    _finish(sweep, updated, create_graph if retain_graph is None else retain_graph)


@collector_paused()
def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `outputs` with respect to `inputs`. No tensor's `grad` changes."""
    seeds = _seeds(outputs, grad_outputs)
    cells = [each._cell for each in _tensors(inputs, "input")]
    anchors = [cell.anchor or cell for cell in cells]
    oldest = min(0 if anchor.history is None else anchor.history.serial for anchor in anchors)
    sweep, asked = Sweep((root for root, _ in seeds), oldest), set(cells)
    with Mode(create_graph):
        # A tensor that was changed in place has several nodes, and only the last one is meant.
        found = _by_cell(sweep, seeds, lambda each, cell: cell in asked and cell.history in (None, each))
        if not allow_unused and (unused := [number for number, cell in enumerate(cells) if cell not in found]):
            raise Error(f"the outputs do not depend on input {unused[0]}; pass allow_unused=True to get None for it")
        results = [_gradient_cell(cell, found[cell]) if cell in found else None for cell in cells]
    _finish(sweep, list(filter(None, results)), create_graph if retain_graph is None else retain_graph)
    return tuple(None if cell is None else tensor.Tensor(cell) for cell in results)


def _gradient_cell(cell: Cell, gradient: Node) -> Cell:
    """A gradient is sharded like its tensor."""
    place = cell.device
    return Cell(place, laid_out_like(place, gradient, cell.value) if isinstance(place, DeviceGroup) else gradient)


def _tensors(given: Tensor | Sequence[Tensor], what: str) -> list[Tensor]:
    found = [given] if isinstance(given, tensor.Tensor) else list(given)
    if not found:
        raise ValueError(f"a backward pass needs at least one {what}")
    for number, each in enumerate(found):
        tensor.shape_of(each)
        if not each.requires_grad:
            raise Error(
                f"{what} {number} of this backward pass does not require a gradient: "
                "it depends on no tensor with requires_grad=True, or was computed under no_grad"
            )
    return found


def _seeds(
    outputs: Tensor | Sequence[Tensor], gradients: Tensor | Sequence[Tensor | None] | None
) -> list[tuple[Tracked, Node]]:
    results = _tensors(outputs, "output")
    given: Sequence[Tensor | None] = [None] * len(results)
    if gradients is not None:
        given = gradients if isinstance(gradients, list | tuple) else [gradients]  # type: ignore[list-item]
    if len(given) != len(results):
        raise ValueError(f"{len(given)} gradients were given for {len(results)} outputs")
    seeds = []
    with Mode(True):
        for result, gradient in zip(results, given, strict=True):
            root = tensor.node_of(result)
            assert isinstance(root, Tracked)
            if gradient is None:
                if any(size != 1 for size in root.shape):
                    raise ValueError(f"an output of shape {root.shape} needs a gradient of that shape, or to be summed")
                seed = build.constant(1, root.dtype, root.shape)
            else:
                seed = tensor.node_of(gradient)
                tensor.operands(result, gradient)
                if seed.shape != root.shape:
                    raise ValueError(f"a gradient of shape {seed.shape} does not fit an output of shape {root.shape}")
            seeds.append((root, build.cast(seed, root.dtype)))
    return seeds


def _cell_of(each: Tracked) -> Cell | None:
    cell: Cell | None = each.arg() if each.op is Kind.TENSOR and each.arg is not None else None
    return cell


def _by_cell(
    sweep: Sweep, seeds: list[tuple[Tracked, Node]], asks: Callable[[Tracked, Cell], bool]
) -> dict[Cell, Node]:
    """A leaf or a view has a node for each use."""
    targets = {each: cell for each in sweep.order if (cell := _cell_of(each)) is not None and asks(each, cell)}
    parts: dict[Cell, list[Node]] = {}
    for each, gradient in sweep.gradients(seeds, targets.__contains__, context.grad).items():
        parts.setdefault(targets[each], []).append(gradient)
    return {cell: total(gradients) for cell, gradients in parts.items()}


def _finish(sweep: Sweep, gradients: list[Cell], retain: bool) -> None:
    """Queue the gradients, and with them all that would otherwise need the forward pass again."""
    if context.trace is None:
        held = [cell for each in sweep.order if (cell := _cell_of(each)) is not None and cell.history is each]
        others = [cell for cell in (*held, *context.take_assigned()) if cell.view is None]
        for cell in others:
            if cell.value.op is not Kind.BUFFER:
                cell.rephrase(sweep.recalled(cell.value))
        evaluate_cells([*gradients, *others])
    if not retain:
        sweep.release()
