"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any

from baregpu.optim.group import Group
from baregpu.optim.optimizer import Optimizer, Parameters, overwrite, times, widened
from baregpu.tensor.context import state_changed
from baregpu.tensor.creation import astype
from baregpu.tensor.tensor import Tensor


class SGD(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        rates = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, rates | {"nesterov": nesterov, "maximize": maximize})

    def _group(self, params: list[Tensor], options: Mapping[str, Any]) -> Group:
        group = Group(params, options)
        if group["nesterov"] and (group.is_zero("momentum") or not group.is_zero("dampening")):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        return group

    def _state_names(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group.is_zero("dampening") and not group.is_zero("momentum") else []

    def _updated(self, parameter: Tensor, gradient: Tensor, group: Group, rates: dict[str, Tensor]) -> Tensor:
        value = widened(parameter)
        if not group.is_zero("weight_decay"):
            gradient = gradient + times(value, rates["weight_decay"])
        if not group.is_zero("momentum"):
            velocity = self._velocity(parameter, gradient, group, rates)
            gradient = gradient + times(velocity, rates["momentum"]) if group["nesterov"] else velocity
        return value - times(gradient, rates["lr"])

    def _velocity(self, parameter: Tensor, gradient: Tensor, group: Group, rates: dict[str, Tensor]) -> Tensor:
        if not group.is_zero("dampening"):
            if "momentum_buffer" not in self.state[parameter]:
                # The first gradient is not damped. jit sees a new tensor left behind, and records the next step anew.
                self.state[parameter]["momentum_buffer"] = astype(gradient, parameter.dtype)
                state_changed()
                return gradient
            gradient = times(gradient, 1 - rates["dampening"])
        kept = self.state[parameter]["momentum_buffer"]
        overwrite(kept, times(widened(kept), rates["momentum"]) + gradient)
        return widened(kept)
