"""What all learning-rate schedules share. Their formulas run on the host, or on the device while jit records."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from baregpu.optim.group import Group
from baregpu.optim.number import Number, Value
from baregpu.optim.optimizer import Optimizer
from baregpu.tensor.context import refuse_while_recording
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.watched import Watched

Rates = dict[tuple[int, str], Value]
"""By a group's number, and "lr" or "momentum". The momentum of Adam is its first beta."""


class LRScheduler(Watched):
    """A subclass gives `get_lr`, which may use `last_epoch`, `base_lrs` and the groups' present rates."""

    _unsaved: tuple[str, ...] = ("optimizer", "_epoch", "_resuming")

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        refuse_while_recording("make a schedule")
        for number, group in enumerate(groups_of(optimizer)):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(f"group {number} has no 'initial_lr', which a schedule with a last_epoch resumes from")
        self.optimizer = optimizer
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._epoch = Number(last_epoch, optimizer.param_groups[0]["params"][0].device)
        self._resuming = last_epoch != -1
        self.step()
        self._resuming = False

    @property
    def last_epoch(self) -> Value:
        epoch = self._epoch.get()
        return epoch if isinstance(epoch, Tensor) else int(epoch)

    @last_epoch.setter
    def last_epoch(self, epoch: Value) -> None:
        self._epoch.set(epoch)

    def get_lr(self) -> Sequence[Value]:
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def get_last_lr(self) -> list[Value]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        self._epoch.set(self._epoch.get() + 1)
        for (number, key), value in self._rates().items():
            group = self.optimizer.param_groups[number]
            if key == "momentum" and "betas" in group:
                group["betas"] = value, group["betas"][1]
            else:
                group[key] = value

    def _rates(self) -> Rates:
        return learning_rates(self.get_lr())

    def _first_rates(self) -> Rates:
        """Those of epoch 0, whatever an earlier schedule left behind."""
        return self._rates()

    def _present(self, number: int, key: str) -> Value:
        group = self.optimizer.param_groups[number]
        return group["betas"][0] if key == "momentum" and "betas" in group else group[key]

    def state_dict(self) -> dict[str, Any]:
        """The rates themselves are in the optimizer's."""
        refuse_while_recording("read a schedule's state")
        state = {name: copy.deepcopy(value) for name, value in vars(self).items() if name not in self._unsaved}
        return state | {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        refuse_while_recording("load a schedule's state")
        names = LRScheduler.state_dict(self)
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"the state dict lacks {missing}, so it is not from {type(self).__name__}")
        for name in names:
            setattr(self, name, copy.deepcopy(state_dict[name]))


def groups_of(optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a schedule needs an optimizer, not {type(optimizer).__name__}")
    return optimizer.param_groups


def learning_rates(values: Sequence[Value]) -> Rates:
    return {(number, "lr"): value for number, value in enumerate(values)}


def per_group(optimizer: Optimizer, name: str, given: Any) -> list[Any]:
    count = len(groups_of(optimizer))
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} values, but the optimizer has {count} groups")
    return list(given)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value
