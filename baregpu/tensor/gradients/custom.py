"""Gradients that a function states for itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from baregpu.compiler.graph import build
from baregpu.compiler.graph.history import Gradients, with_gradient, zeros_like
from baregpu.compiler.graph.node import Node, untracked
from baregpu.core.dtypes import float32
from baregpu.core.errors import Error
from baregpu.tensor import tensor
from baregpu.tensor.cell import Cell
from baregpu.tensor.context import context
from baregpu.tensor.gradients.mode import Mode
from baregpu.tensor.gradients.sweep import total
from baregpu.tensor.placement import Place

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Tensor


def custom_gradient(result: Tensor, inputs: Sequence[Tensor], rule: Callable[..., Sequence[Tensor | None]]) -> Tensor:
    """`result`, whose gradient goes to `inputs` by `rule(gradient, result, *inputs)`, however it was computed.

    The rule gets the tensors as they are now, and must use no other that may require a gradient.
    """
    if not (context.grad and any(each.requires_grad for each in inputs)):
        return result
    device, devices = result.device, [each.device for each in inputs]

    def on_nodes(gradient: Node, value: Node, *sources: Node) -> Gradients:
        parts = rule(_tensor(device, gradient), _tensor(device, value), *map(_tensor, devices, sources))
        return [_fitted(*each, "a custom gradient") for each in zip(parts, sources, devices, strict=True)]

    return _tensor(device, with_gradient(result._cell.value, list(map(tensor.node_of, inputs)), on_nodes))


def _tensor(device: Place, node: Node) -> Tensor:
    return tensor.Tensor(Cell(device, node))


def _fitted(gradient: Any, source: Node, device: Place, what: str) -> Node | None:
    if gradient is None:
        return None
    if not isinstance(gradient, tensor.Tensor):
        raise TypeError(f"{what} must be a Tensor or None, not {type(gradient).__name__}")
    found = tensor.node_of(gradient)
    if found.shape != source.shape or gradient.device is not device:
        raise ValueError(
            f"{what} has shape {found.shape} on {gradient.device}, but its input has shape {source.shape} on {device}"
        )
    return build.cast(found, source.dtype)


class FunctionContext:
    """What `forward` leaves for `backward`. It takes any other attribute too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._constant: list[Tensor] = []

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for each in tensors:
            if each is not None and not isinstance(each, tensor.Tensor):
                raise TypeError(f"save_for_backward takes tensors, not {type(each).__name__}; set an attribute of ctx")
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant += outputs


class Function:
    """Subclass it with static `forward(ctx, *inputs)` and `backward(ctx, *gradients)`, and call `apply`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        raise NotImplementedError("a Function needs a static method forward(ctx, *inputs)")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("a Function needs a static method backward(ctx, *gradients)")

    @classmethod
    def apply(cls, *inputs: Any) -> Any:
        if hasattr(cls, "setup_context"):
            raise Error(f"{cls.__name__}.setup_context is not supported; let forward take ctx")
        needs = tuple(context.grad and isinstance(each, tensor.Tensor) and each.requires_grad for each in inputs)
        ctx = FunctionContext(needs)
        sources = {number: tensor.node_of(each) for number, each in enumerate(inputs) if needs[number]}
        with Mode(False):
            returned = cls.forward(ctx, *inputs)
        if not sources:
            return returned
        outputs = returned if isinstance(returned, tuple) else (returned,)
        call = _Call(cls, ctx, inputs, list(sources), outputs)
        # All outputs lead to this one node, so that `backward` runs once, when it has all their gradients.
        hub = with_gradient(build.constant(0, float32), list(sources.values()), call.backward)
        results = [
            call.output(number, hub) if number in call.differentiable else each for number, each in enumerate(outputs)
        ]
        return tuple(results) if isinstance(returned, tuple) else results[0]


class _Call:
    """One call of a Function. It holds values and no tensors, so later assignments cannot change its gradient."""

    def __init__(
        self,
        kind: type[Function],
        ctx: FunctionContext,
        inputs: Sequence[Any],
        needed: list[int],
        outputs: Sequence[Any],
    ) -> None:
        def snapshot(each: Any) -> tuple[Place, Node] | None:
            return (each.device, each._cell.value) if isinstance(each, tensor.Tensor) else None

        self._kind, self._ctx, self._count = kind, ctx, len(inputs)
        self._devices = {number: inputs[number].device for number in needed}
        self._outputs = list(map(snapshot, outputs))
        self.differentiable = [
            number
            for number, each in enumerate(outputs)
            if isinstance(each, tensor.Tensor) and each.dtype.is_float and id(each) not in map(id, ctx._constant)
        ]
        as_input = {id(inputs[number]): place for place, number in enumerate(needed)}
        as_output = {id(outputs[number]): number for number in self.differentiable}
        self._saved = [(snapshot(each), as_input.get(id(each)), as_output.get(id(each))) for each in ctx.saved_tensors]
        ctx.saved_tensors, ctx._constant = (), []
        self._arrived: dict[int, list[Node]] = {}

    def output(self, number: int, hub: Node) -> Tensor:
        def collect(gradient: Node, _value: Node, hub: Node) -> Gradients:
            self._arrived.setdefault(number, []).append(gradient)
            return [untracked(hub)]

        found = self._outputs[number]
        assert found is not None
        return _tensor(found[0], with_gradient(found[1], [hub], collect))

    def backward(self, _nothing: Node, hub: Node, *sources: Node) -> Gradients:
        arrived, self._arrived = self._arrived, {}
        gradients = [
            each and _tensor(each[0], total(arrived.get(number) or [zeros_like(each[1])]))
            for number, each in enumerate(self._outputs)
        ]
        # Inputs and outputs get their histories back, for gradients of a higher order.
        self._ctx.saved_tensors = tuple(
            self.output(output, hub)
            if output is not None and place is None
            else value and _tensor(value[0], value[1] if place is None else sources[place])
            for value, place, output in self._saved
        )
        try:
            returned = self._kind.backward(self._ctx, *gradients)
        finally:
            self._ctx.saved_tensors = ()
        parts = returned if isinstance(returned, tuple) else (returned,)
        name = f"{self._kind.__name__}.backward"
        if len(parts) < self._count or any(part is not None for part in parts[self._count :]):
            raise ValueError(f"{name} gave {len(parts)} gradients for {self._count} inputs")
        return [
            _fitted(parts[number], source, device, f"gradient {number} of {name}")
            for source, (number, device) in zip(sources, self._devices.items(), strict=True)
        ]
