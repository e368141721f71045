"""One recording of a jitted function: tracing it, and running it again."""

from __future__ import annotations

import gc
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import barrier
from baregpu.compiler.graph.node import Kind, Node, buffer, symbols, topological
from baregpu.compiler.index import Dim, Shape, Var, substitute, upper
from baregpu.core.dtypes import DType
from baregpu.core.errors import Error
from baregpu.core.lines import noting_lines
from baregpu.tensor import trees
from baregpu.tensor.cell import Cell, evaluate_cells
from baregpu.tensor.context import context, state_changed, turn_on, turns_on
from baregpu.tensor.effects import Effects, resolved
from baregpu.tensor.gradients.sweep import FROM_OUTSIDE
from baregpu.tensor.parts import home
from baregpu.tensor.placement import Place
from baregpu.tensor.program import Storage
from baregpu.tensor.spanning import compiled
from baregpu.tensor.symbol import Symbol, Varying, wrap
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.trace import Trace, alias, outside

if TYPE_CHECKING:
    from baregpu.tensor.trace import Owner

THROUGH_JIT = (
    "a backward pass cannot go through the call of a jitted function; "
    "call backward inside that function, call the function without jit, or detach() its result"
)


class _Output(NamedTuple):
    number: int
    dtype: DType
    shape: Shape
    device: Place
    has_history: bool


def _stays_a_view(cell: Cell) -> bool:
    """After the call. A view that a symbol places would have no meaning then, and becomes a copy."""
    if cell.view is None:
        return False
    root = cell.root.value
    moves = [each for each in topological([cell.value], [root]) if each is not root]
    return not symbols(moves) and all(isinstance(size, int) for size in root.shape)


def _stand_in(cell: Cell, leaf: Node) -> Tensor:
    proxy = Cell(cell.device, leaf)
    proxy.wanted, proxy.grad = cell.wanted, cell.grad
    if cell.requires_grad and not cell.wanted:
        proxy.continue_from(barrier(leaf, FROM_OUTSIDE))
    return Tensor(proxy)


class Replay:
    """The program's inputs: tensor arguments, earlier gradients, captured tensors that it changes, then all else."""

    def __init__(self, function: Callable[..., Any], outline: trees.Outline, values: Sequence[Any]) -> None:
        """Trace `function`. `values` are the leaves of its arguments, and the tensors among them are evaluated."""
        arguments = list(dict.fromkeys(value._cell for value in values if isinstance(value, Tensor)))
        self._symbols = [Var(f"symbol{n}", value.max) for n, value in enumerate(values) if isinstance(value, Symbol)]
        self._outputs: list[tuple[Place, Node]] = []
        self._rewired: list[Owner] = []
        """Tensors that got a new history."""
        leaves = [alias(cell.leaf()) for cell in arguments]
        trace = Trace(arguments[0].device if arguments else None)
        context.trace = trace
        try:
            with noting_lines():
                finals = self._trace(trace, function, outline, values, arguments, leaves)
            with outside():
                self.effects = Effects(trace)
            if not self.effects.repeatable:
                state_changed()
            self._note_gradients(trace, leaves, finals)
            self._rewired += trace.restore_histories()
            trace.forget_tensors()
            if trace.born:
                gc.collect()
            self._escaped = [(cell, self._output_of(cell)) for cell in trace.born if not _stays_a_view(cell)]
        finally:
            context.trace = None
            trace.restore_histories()
        self.repeatable = self.effects.repeatable and not trace.born
        """False if the function left new tensors somewhere, which only running its Python can do again."""

        self._state = list(trace.changed)
        first_state = len(leaves)
        leaves += [trace.captured[cell] for cell in self._state]
        finals += [trace.changed[cell] for cell in self._state]
        self._changes = {n: self._output(home(leaves[n]), new) for n, new in enumerate(finals) if new is not leaves[n]}
        self._changed = set(self._state)
        self._captured = set(trace.captured)
        targets = {n: output.number for n, output in self._changes.items() if n >= first_state}
        self._compile(leaves, {leaf: cell for cell, leaf in trace.captured.items()}, targets)
        self._outputs = []
        self._buffers: list[Any] | None = None
        self._moves_seen = -1

    def _trace(
        self,
        trace: Trace,
        function: Callable[..., Any],
        outline: trees.Outline,
        values: Sequence[Any],
        arguments: list[Cell],
        leaves: list[Node],
    ) -> list[Node]:
        """Returns the arguments' final nodes. No tensor of ours outlives this call, so any that does has escaped."""
        with outside():  # the arguments themselves are no part of the recording
            proxies = {cell: _stand_in(cell, leaf) for cell, leaf in zip(arguments, leaves, strict=True)}
        cells = [proxy._cell for proxy in proxies.values()]
        histories = [cell.history for cell in cells]
        trace.born |= cells
        trace.arguments.update({cell: number for number, cell in enumerate(cells)})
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
        self._results = [self._output_of(each._cell) if isinstance(each, Tensor) else each for each in results]
        self._rewired += [number for number, cell in enumerate(cells) if cell.history is not histories[number]]
        return [cell.value for cell in cells]

    def _note_gradients(self, trace: Trace, leaves: list[Node], finals: list[Node]) -> None:
        """Earlier gradients that the function used become further arguments, and new ones further results."""
        incoming = {owner: found for owner, found in trace.incoming.items() if found is not None}
        self._incoming = list(incoming)
        self._used_gradients = {*trace.incoming, *trace.gradients}
        leaves += [leaf for _, leaf in incoming.values()]
        finals += [stand_in._cell.value for stand_in, _ in incoming.values()]
        self._gradients = {
            owner: None if new is None else self._output_of(new._cell)
            for owner, new in trace.gradients.items()
            if owner not in incoming or new is not incoming[owner][0]
        }

    def _output(self, device: Place, node: Node, has_history: bool = False) -> _Output:
        self._outputs.append((device, node))
        return _Output(len(self._outputs) - 1, node.dtype, node.shape, device, has_history)

    def _output_of(self, cell: Cell) -> _Output:
        return self._output(cell.device, cell.value, cell.requires_grad)

    def _compile(self, leaves: list[Node], captured: dict[Node, Cell], targets: dict[int, int]) -> None:
        order, varying = topological(each for _, each in self._outputs), set(leaves)
        fixed = [each for each in order if each.op is Kind.BUFFER and each not in varying]
        # A leaf that belongs to no captured tensor is data that the function uploaded: a constant.
        self._fixed = [captured.get(leaf) or Cell(home(leaf), leaf) for leaf in fixed]
        if not set(symbols(order)) <= set(self._symbols):
            raise Error("a symbol was kept from another jitted call; pass it as an argument")
        donated = set(order).intersection(leaves[number] for number in self._changes)
        self._program, self._devices, written = compiled(
            order, leaves, fixed, self._outputs, self._symbols, donated, targets
        )
        self._in_place = written & set(self._changes)

    def run(self, arguments: list[Cell], values: list[int]) -> Any:
        if not self._state:
            return self._run(arguments, values)
        if context.assigned:  # a lazy average of the weights would otherwise keep those of every step
            evaluate_cells(context.take_assigned())
        with turn_on(self._devices[0]) if len(self._devices) == 1 else turns_on(self._devices):
            return self._run(arguments, values)

    def _run(self, arguments: list[Cell], values: list[int]) -> Any:
        if self._incoming:
            earlier = [resolved(owner, arguments).grad for owner in self._incoming]
            arguments = arguments + [gradient._cell for gradient in earlier if gradient is not None]
        cells = arguments + self._state
        if self._changes or self._gradients:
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
                return Tensor(Cell(each.device, barrier(leaf(each), THROUGH_JIT) if each.has_history else leaf(each)))
            return bound(each.index) if isinstance(each, Varying) else each

        returned = trees.unflatten(self._outline, map(result, self._results))
        for owner, gradient in self._gradients.items():
            resolved(owner, arguments).grad = result(gradient)
        for number in self._in_place:
            inputs[number].writer = submission
        for number, output in self._changes.items():
            target = arguments[number] if number < len(arguments) else cells[number]
            if target.view is not None or slots[output.number] != number:
                target.write(Cell(output.device, leaf(output)))
        for cell, output in self._escaped:
            cell.view = cell.anchor = None
            cell.replace(leaf(output))
            cell.history = barrier(cell.value, THROUGH_JIT) if output.has_history and not cell.wanted else None
        for owner in self._rewired:
            anchor = resolved(owner, arguments).writable_anchor()
            anchor.continue_from(barrier(anchor.value, THROUGH_JIT))
        self.effects.repeat(arguments)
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
        counts = Counter(roots)
        for number, root in enumerate(roots):
            ways = {number, arguments[number]}
            if (
                root in self._changed
                or (number in self._changes and (root in self._captured or counts[root] > 1))
                or (ways <= self._used_gradients and not ways.isdisjoint(self._gradients))
            ):
                raise ValueError(
                    "a tensor that a jitted function changes, or gives a gradient, must reach it in one way only: "
                    "as one argument, or from outside (as through an optimizer)"
                )
