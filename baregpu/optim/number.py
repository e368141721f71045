"""Numbers that change during training. They live on the device, so that no kernel or recording holds their value."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from baregpu.core.dtypes import float64
from baregpu.tensor.context import context
from baregpu.tensor.creation import astype, full
from baregpu.tensor.elementwise import where
from baregpu.tensor.manipulation import reshape
from baregpu.tensor.parts import parts_in
from baregpu.tensor.placement import Place
from baregpu.tensor.tensor import Tensor, derived, from_numpy
from baregpu.tensor.trace import outside

Value = Any
"""A Python number or, while jit records, a float64 tensor with no axes. One formula serves both."""

WORD_BYTES = 4


class Number:
    def __init__(self, value: float, device: Place) -> None:
        self._host = value
        self._device = device
        self._tensor: Tensor | None = None
        self._recorded = False
        """A recording uses the tensor, so it must stay where it is."""
        self._replayed = False
        """A recording changes the tensor, so the host's value says nothing."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Number":
        return Number(self.get(), self._device)

    def tensor(self) -> Tensor:
        """The present value."""
        if self._tensor is None:
            with outside():
                self._tensor = from_numpy(np.asarray(self._host, np.float64), self._device)
        self._recorded |= context.trace is not None
        return derived(self._tensor, self._tensor._cell.value)

    def get(self) -> Value:
        if context.trace is not None:
            return self.tensor()
        return self.tensor().item() if self._replayed else self._host

    def set(self, value: Value) -> None:
        if context.trace is not None:
            self.tensor()
            assert self._tensor is not None
            self._tensor._cell.write(as_tensor(value, self._device)._cell)
            self._replayed = True
        elif (value := float(value)) != self._host or self._replayed:
            self._host = value
            if self._tensor is not None and self._recorded:
                _overwrite(self._tensor, value)
            else:
                self._tensor = None


def _overwrite(tensor: Tensor, value: float) -> None:
    """In the queue's order, where a write from the host would wait for the step before."""
    for storage in parts_in(tensor._cell.own().arg):
        device = storage.buffer.device
        commands = device.commands()
        for number, word in enumerate(np.array([value]).view(np.uint32)):
            commands.fill(storage.buffer[number * WORD_BYTES : (number + 1) * WORD_BYTES], word)
        storage.writer = device.submit(commands)


def checked(name: str, value: Any, below: float | None = None) -> Value:
    """A number that is not negative. While jit records, a tensor passes unseen."""
    if isinstance(value, Tensor) and context.trace is not None:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Tensor):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    value = float(value)
    if not value >= 0 or (below is not None and value >= below):
        raise ValueError(f"{name} must be at least 0{'' if below is None else f' and below {below:g}'}, not {value}")
    return value


def as_tensor(value: Value, device: Place) -> Tensor:
    if isinstance(value, Tensor):
        return reshape(astype(value, float64), ())
    return full((), float(value), dtype=float64, device=device)


def choose(condition: Value, chosen: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """`if` for values. On the host only one side is computed."""
    if not isinstance(condition, Tensor):
        return chosen() if condition else otherwise()
    return where(condition, as_tensor(chosen(), condition.device), as_tensor(otherwise(), condition.device))
