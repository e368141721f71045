"""One recording of a jitted function: tracing it, and running it again."""

import gc
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from baregpu.compiler.graph import build
from baregpu.compiler.graph.node import Kind, Node, buffer, symbols, topological
from baregpu.compiler.index import Dim, Shape, Var, substitute, upper
from baregpu.core.dtypes import DType
from baregpu.core.errors import Error
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device
from baregpu.hcq.registry import REGISTRY
from baregpu.tensor import trees
from baregpu.tensor.cell import Cell, context
from baregpu.tensor.program import Program, Storage
from baregpu.tensor.symbol import Symbol, Varying, wrap
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.trace import Trace, alias


class _Output(NamedTuple):
    number: int
    dtype: DType
    shape: Shape


def _stays_a_view(cell: Cell) -> bool:
    """After the call. A view that a symbol places would have no meaning then, and becomes a copy."""
    if cell.view is None:
        return False
    root = cell.root.node
    moves = [each for each in topological([cell.node], [root]) if each is not root]
    return not symbols(moves) and all(isinstance(size, int) for size in root.shape)


class Replay:
    """The program's inputs are the tensor arguments, then the captured tensors that it changes, then all else."""

    def __init__(self, function: Callable[..., Any], outline: trees.Outline, values: Sequence[Any]) -> None:
        """Trace `function`. `values` are the leaves of its arguments, and the tensors among them are evaluated."""
        arguments = list(dict.fromkeys(value._cell for value in values if isinstance(value, Tensor)))
        self._symbols = [Var(f"symbol{n}", value.max) for n, value in enumerate(values) if isinstance(value, Symbol)]
        self._outputs: dict[Node, int] = {}
        leaves = [alias(cell.leaf()) for cell in arguments]
        trace = Trace(arguments[0].device if arguments else None)
        context.trace = trace
        try:
            finals, devices = self._trace(function, outline, values, arguments, leaves)
            if trace.born:
                gc.collect()
            self._escaped = [(cell, self._output(cell.node)) for cell in trace.born if not _stays_a_view(cell)]
        finally:
            context.trace = None
        self.repeatable = not trace.born
        """False if the function left new tensors somewhere, which only running its Python can do again."""

        devices |= {cell.device for cell in (*arguments, *trace.captured, *trace.born)}
        if len(devices) > 1:
            raise ValueError(f"a jitted function must stay on one device, but uses {sorted(map(str, devices))}")
        self._device = devices.pop() if devices else REGISTRY.device()

        self._state = list(trace.changed)
        leaves += [trace.captured[cell] for cell in self._state]
        finals += [trace.changed[cell] for cell in self._state]
        self._changes = {n: self._output(new) for n, new in enumerate(finals) if new is not leaves[n]}
        self._captured = set(trace.captured)
        self._program = self._compile(leaves, {leaf: cell for cell, leaf in trace.captured.items()})
        self._in_place = {step.writes for step in self._program.plan.steps} & set(self._changes)
        self._outputs = {}
        self._buffers: list[Buffer] | None = None
        self._moves_seen = -1

    def _trace(
        self,
        function: Callable[..., Any],
        outline: trees.Outline,
        values: Sequence[Any],
        arguments: list[Cell],
        leaves: list[Node],
    ) -> tuple[list[Node], set[Device]]:
        """Returns the arguments' final nodes. No tensor of ours outlives this call, so any that does has escaped."""
        proxies = {cell: Tensor(Cell(cell.device, leaf)) for cell, leaf in zip(arguments, leaves, strict=True)}
        variables = iter(self._symbols)

        def stand_in(value: Any) -> Any:
            if isinstance(value, Symbol):
                return wrap(next(variables).index)
            return proxies[value._cell] if isinstance(value, Tensor) else value

        given = list(map(stand_in, values))
        args, kwargs = trees.unflatten(outline, iter(given))
        results: list[Any] = []
        self._outline = trees.flatten(function(*args, **kwargs), results, records=True)
        after: list[Any] = []
        if trees.flatten((args, kwargs), after) != outline or any(map(operator.is_not, after, given)):
            raise Error(
                "a jitted function cannot change a list or a dict that it is given, since replays would not repeat it; "
                "assign to the tensor (x[...] = new) or return the new one"
            )
        self._results = [self._output(each._cell.node) if isinstance(each, Tensor) else each for each in results]
        return [proxy._cell.node for proxy in proxies.values()], {r.device for r in results if isinstance(r, Tensor)}

    def _output(self, node: Node) -> _Output:
        return _Output(self._outputs.setdefault(node, len(self._outputs)), node.dtype, node.shape)

    def _compile(self, leaves: list[Node], captured: dict[Node, Cell]) -> Program:
        order = topological(self._outputs)
        fixed = [each for each in order if each.op is Kind.BUFFER and each not in leaves]
        # A leaf that belongs to no captured tensor is data that the function uploaded: a constant.
        self._fixed = [captured.get(leaf) or Cell(self._device, leaf) for leaf in fixed]
        if not set(symbols(order)) <= set(self._symbols):
            raise Error("a symbol was kept from another jitted call; pass it as an argument")
        donated = set(order).intersection(leaves[number] for number in self._changes)
        return Program(self._device, leaves + fixed, list(self._outputs), self._symbols, donated)

    def run(self, arguments: list[Cell], values: list[int]) -> Any:
        cells = arguments + self._state
        if self._changes:
            self._refuse_aliases(arguments)
            # A view is written through afterwards; meanwhile a copy stands in for it.
            cells = [cell if cell.view is None else Cell(cell.device, cell.leaf()) for cell in cells]
            for number in self._in_place:
                cells[number].own()
        if self._moves_seen != Cell.moves:
            self._follow_fixed()
        inputs = [cell.leaf().arg for cell in cells]
        results, submission = self._program.run(inputs, values)
        slots = self._program.plan.outputs

        def leaf(output: _Output) -> Node:
            slot = slots[output.number]
            storage: Storage = results.get(slot) or (
                inputs[slot] if slot < len(inputs) else self._fixed[slot - len(inputs)].leaf().arg
            )
            if not values or all(isinstance(size, int) for size in output.shape):
                return buffer(storage, output.dtype, output.shape)
            whole = buffer(storage, output.dtype, tuple(map(upper, output.shape)))
            return build.slice_of(whole, ((0, 1),) * len(whole.shape), tuple(map(bound, output.shape)))

        def bound(size: Dim) -> Dim:
            return substitute(size, dict(zip(self._symbols, values, strict=True)))

        def result(each: Any) -> Any:
            if isinstance(each, _Output):
                return Tensor(Cell(self._device, leaf(each)))
            return bound(each.index) if isinstance(each, Varying) else each

        returned = trees.unflatten(self._outline, map(result, self._results))
        for number in self._in_place:
            inputs[number].writer = submission
        for number, output in self._changes.items():
            target = arguments[number] if number < len(arguments) else cells[number]
            if target.view is not None or slots[output.number] != number:
                target.assign(Cell(self._device, leaf(output)))
        for cell, output in self._escaped:
            cell.view = None
            cell.replace(leaf(output))
        return returned

    def _follow_fixed(self) -> None:
        """Record the commands again if a tensor whose address they hold has moved."""
        moves = Cell.moves
        buffers = [cell.leaf().arg.buffer for cell in self._fixed]
        if buffers != self._buffers:
            self._program.record(dict(enumerate(buffers, self._program.input_count - len(buffers))))
            self._buffers = buffers
            for cell in self._fixed:
                cell.recorded = True
        self._moves_seen = moves

    def _refuse_aliases(self, arguments: list[Cell]) -> None:
        roots = [cell.root for cell in arguments]
        for number, root in enumerate(roots):
            if root in self._state or (number in self._changes and (root in self._captured or roots.count(root) > 1)):
                raise ValueError(
                    "a tensor that a jitted function changes must reach it in one way only: "
                    "as one argument, or from outside"
                )
