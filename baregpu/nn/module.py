"""`Module` and `Parameter`: trees of layers that own their tensors."""

from __future__ import annotations

import enum
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from baregpu.core.dtypes import DType
from baregpu.nn.parameter import Parameter, convert, overwrite, snapshot
from baregpu.nn.sharding import Cut, shard_tensors
from baregpu.tensor.cell import evaluate_cells
from baregpu.tensor.context import context
from baregpu.tensor.creation import DeviceLike
from baregpu.tensor.placement import Devices
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.watched import Watched, attributes

MAX_LISTED_KEYS = 8


class _Role(enum.Enum):
    PARAMETER = "a Parameter"
    BUFFER = "a Tensor"
    MODULE = "a Module"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class StateError(ValueError, RuntimeError):
    """A state dict does not fit. PyTorch raises RuntimeError, and we raise ValueError for bad shapes."""


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - MAX_LISTED_KEYS} more" if len(keys) > MAX_LISTED_KEYS else ""
    return ", ".join(map(repr, keys[:MAX_LISTED_KEYS])) + more


class Module(Watched):
    """Parameters, buffers and submodules are ordinary attributes; `_roles` tells which is which, in order."""

    def __init__(self) -> None:
        self._roles: dict[str, _Role] = {}
        self._transient: set[str] = set()
        """Buffers that stay out of the state dict."""
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.trace is None and self._roles:
            # Fresh weights are lazy, and would otherwise be drawn again inside every result.
            own = attributes(self)
            evaluate_cells([own[name]._cell for name in self._roles if isinstance(own[name], Tensor)])
        return self.forward(*args, **kwargs)

    # Members.

    def __setattr__(self, name: str, value: Any) -> None:
        role = _Role.PARAMETER if isinstance(value, Parameter) else _Role.MODULE if isinstance(value, Module) else None
        role = role or attributes(self).get("_roles", {}).get(name)
        if role is None:
            super().__setattr__(name, value)
        else:
            self._put(name, value, role)

    def __delattr__(self, name: str) -> None:
        self._roles.pop(name, None)
        self._transient.discard(name)
        super().__delattr__(name)

    def _put(self, name: str, value: Any, role: _Role) -> None:
        if "_roles" not in attributes(self):
            raise AttributeError(f"call super().__init__() before assigning {name!r}")
        kind = {_Role.PARAMETER: Parameter, _Role.BUFFER: Tensor, _Role.MODULE: Module}[role]
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be {role.value} or None, not {type(value).__name__}")
        self._roles[name] = role
        super().__setattr__(name, value)

    def _register(self, name: str, value: Any, role: _Role) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a name must not be empty or hold a dot, as {name!r} does")
        if hasattr(self, name) and self._roles.get(name) is not role:
            raise KeyError(f"the attribute {name!r} already exists")
        self._put(name, value, role)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, _Role.PARAMETER)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register(name, tensor, _Role.BUFFER)
        (self._transient.discard if persistent else self._transient.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(name, module, _Role.MODULE)

    register_module = add_module

    def _members(self, role: _Role) -> dict[str, Any]:
        members = {name: getattr(self, name) for name, own in self._roles.items() if own is role}
        return {name: member for name, member in members.items() if member is not None}

    def _submodules(self) -> dict[str, Module]:
        return self._members(_Role.MODULE)

    def get_submodule(self, target: str) -> Module:
        module = self
        for name in target.split(".") if target else ():
            if name not in module._submodules():
                raise AttributeError(f"{type(module).__name__} has no submodule {name!r}")
            module = module._submodules()[name]
        return module

    # Walks. What is shared comes once, under its first name.

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()
        stack: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while stack:
            path, module, ancestors = stack.pop()
            if id(module) in (seen if remove_duplicate else ancestors):
                continue
            seen.add(id(module))
            yield path, module
            ancestors += (id(module),)
            stack += [(_joined(path, name), child, ancestors) for name, child in reversed(module._submodules().items())]

    def _named(self, role: _Role, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        seen: set[int] = set()
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, self)]
        for path, module in modules:
            for name, member in module._members(role).items():
                if not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield _joined(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named(_Role.PARAMETER, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named(_Role.BUFFER, prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._named(_Role.MODULE, "", recurse=False, remove_duplicate=True)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # Changes to the whole tree.

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"the mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                overwrite(parameter.grad, 0)

    def to(self, device: DeviceLike | DType = None, dtype: DType | None = None) -> Self:
        """Converts in place, so optimizers keep their parameters. Only floating-point tensors change dtype."""
        if isinstance(device, DType):
            if dtype is not None:
                raise TypeError("to() got two dtypes")
            device, dtype = None, device
        if dtype is not None and not (isinstance(dtype, DType) and dtype.is_float):
            raise TypeError(f"a module's dtype must be floating-point, not {dtype}")
        for tensor in (*self.parameters(), *self.buffers()):
            convert(tensor, device, dtype if tensor.dtype.is_float else None)
        return self

    def shard(self, devices: Devices, axes: Mapping[str, Cut] | None = None) -> Self:
        """Splits in place the tensors whose names match a pattern in `axes`, and replicates the others.

        A value is an axis, or an axis and sizes, as for `Tensor.shard`. The first pattern that matches counts.
        """
        shard_tensors(self._named_tensors(), devices, {} if axes is None else axes)
        return self

    def _named_tensors(self) -> dict[str, Tensor]:
        return {
            _joined(path, name): tensor
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in (module._members(_Role.PARAMETER) | module._members(_Role.BUFFER)).items()
        }

    # State.

    def _state(self, prefix: str = "") -> dict[str, Tensor]:
        """What is shared comes under each of its names."""
        state = {}
        for path, module in self.named_modules(remove_duplicate=False):
            for name, tensor in (module._members(_Role.PARAMETER) | module._members(_Role.BUFFER)).items():
                if name not in module._transient:
                    state[prefix + _joined(path, name)] = tensor
        return state

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The values as they are now: unlike PyTorch's, they do not follow later training."""
        state = self._state(prefix)
        return state if keep_vars else {name: snapshot(tensor, like=tensor) for name, tensor in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Values are tensors or NumPy arrays, and take our dtypes and devices. A misfit changes nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a state dict maps names to tensors, and is no {type(state_dict).__name__}")
        own = self._state()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        problems = [f"it lacks {_listed(missing)}"] if strict and missing else []
        problems += [f"it has the unexpected {_listed(unexpected)}"] if strict and unexpected else []
        values = {name: snapshot(state_dict[name], like=own[name]) for name in own if name in state_dict}
        misfits = [name for name, value in values.items() if value.shape != own[name].shape]
        problems += [f"{n!r} has shape {values[n].shape}, not {own[n].shape}" for n in misfits[:MAX_LISTED_KEYS]]
        if problems:
            raise StateError(f"the state dict does not fit {type(self).__name__}: {'; '.join(problems)}")
        for name, value in values.items():
            overwrite(own[name], value)
        return IncompatibleKeys(missing, unexpected)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        extra = self.extra_repr().splitlines()
        children = [f"({name}): {child!r}" for name, child in self._submodules().items()]
        if not children and len(extra) < 2:
            return f"{type(self).__name__}({''.join(extra)})"
        body = textwrap.indent("\n".join(extra + children), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
