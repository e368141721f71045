"""What all optimizers share: groups, state, and applying an update."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from baregpu.core.dtypes import DType, float32
from baregpu.optim.group import Group
from baregpu.tensor.arithmetic import working_dtype
from baregpu.tensor.cell import evaluate_cells
from baregpu.tensor.context import context, refuse_while_recording, state_changed
from baregpu.tensor.creation import asarray_like, astype, zeros
from baregpu.tensor.gradients.mode import enable_grad, no_grad
from baregpu.tensor.tensor import Tensor, derived
from baregpu.tensor.trace import outside
from baregpu.tensor.watched import Watched

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class Optimizer(Watched):
    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        refuse_while_recording("make an optimizer")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        given: list[Any] = _listed(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("a parameter group is a dict with the key 'params'")
        options = dict(param_group)
        given = options.pop("params")
        params = [given] if isinstance(given, Tensor) else _listed(given)
        if not params:
            raise ValueError("an optimizer got an empty list of parameters")
        seen = set(self._parameters())
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer changes tensors, not {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("an optimizer can change only leaves, not a tensor computed from them")
            if parameter in seen:
                raise ValueError(f"a parameter of shape {parameter.shape} was given twice")
            seen.add(parameter)
        self.param_groups = [*self.param_groups, self._group(params, self.defaults | options)]

    def _group(self, params: list[Tensor], options: Mapping[str, Any]) -> Group:
        return Group(params, options)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                with no_grad():
                    parameter.grad[...] = 0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` returns."""
        with enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            names = self._state_names(group)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._start_state(parameter, names)
        changed = []
        with no_grad():
            for group in self.param_groups:
                rates = group.tensors()
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        here = {key: rate.to_device(parameter.device) for key, rate in rates.items()}
                        gradient = -widened(gradient) if group.get("maximize") else widened(gradient)
                        overwrite(parameter, self._updated(parameter, gradient, group, here))
                        changed += [parameter, *self.state.get(parameter, {}).values()]
        if context.trace is None:
            evaluate_cells([each._cell for each in changed if isinstance(each, Tensor)])
        return loss

    def _updated(self, parameter: Tensor, gradient: Tensor, group: Group, rates: dict[str, Tensor]) -> Tensor:
        """The parameter's new value. It also advances the parameter's state."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def _state_names(self, group: Group) -> list[str]:
        """The parts of a parameter's state that start as zeros."""
        return []

    def _start_state(self, parameter: Tensor, names: list[str]) -> None:
        """Outside any recording, so that the first step's serves the later ones too."""
        with outside():
            for name in names:
                if name not in self.state[parameter]:
                    shape, dtype = _layout(parameter, name)
                    self.state[parameter][name] = asarray_like(
                        zeros(shape, dtype=dtype, device=parameter.device), parameter, dtype
                    )
                    state_changed()

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, but the tensors keep their present values."""
        refuse_while_recording("read an optimizer's state")
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        state = {
            number: {name: _snapshot(value) for name, value in self.state[parameter].items()}
            for parameter, number in numbers.items()
            if self.state.get(parameter)
        }
        groups = [{**group, "params": [numbers[each] for each in group["params"]]} for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Tensors or NumPy arrays take the parameters' dtypes and devices. A misfit changes nothing."""
        refuse_while_recording("load an optimizer's state")
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("an optimizer's state dict has the keys 'state' and 'param_groups'")
        saved = state_dict["param_groups"]
        sizes, own = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != own:
            raise ValueError(f"the state dict has groups of {sizes} parameters, but this optimizer has {own}")
        if missing := [key for key in self.defaults if any(key not in group for group in saved)]:
            raise ValueError(f"the state dict lacks {missing}, so it is not from {type(self).__name__}")
        groups = [
            self._group(group["params"], {key: value for key, value in options.items() if key != "params"})
            for group, options in zip(self.param_groups, saved, strict=True)
        ]
        state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        numbers = [number for group in saved for number in group["params"]]
        for number, parameter in zip(numbers, self._parameters(), strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                if value is not None:
                    state[parameter][name] = _restored(value, parameter, name)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state

    def __repr__(self) -> str:
        groups = [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(repr, groups))})"


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor | set | Mapping):
        raise TypeError(f"parameters must come in a list or another ordered iterable, not a {type(params).__name__}")
    return list(params)


def _layout(parameter: Tensor, name: str) -> tuple[tuple[int, ...], DType]:
    return ((), float32) if name == "step" else (parameter.shape, parameter.dtype)


def _snapshot(value: Any) -> Any:
    return derived(value, value._cell.value) if isinstance(value, Tensor) else value


def _restored(value: Any, parameter: Tensor, name: str) -> Any:
    if not isinstance(value, Tensor | np.ndarray) and name != "step":
        return value
    shape, dtype = _layout(parameter, name)
    tensor = asarray_like(_snapshot(value), parameter, dtype)
    if tensor.shape != shape:
        raise ValueError(f"the state dict's {name!r} has shape {tensor.shape}, but must have shape {shape}")
    return tensor


def widened(x: Tensor) -> Tensor:
    return astype(x, working_dtype(x.dtype))


def times(x: Tensor, rate: Tensor) -> Tensor:
    """The rate is rounded as a Python number would be."""
    return x * astype(rate, x.dtype)


def overwrite(target: Tensor, value: Tensor) -> None:
    target._cell.write(astype(value, target.dtype)._cell)
