"""Learning-rate schedules, with PyTorch's names, arguments and values."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from baregpu.core.errors import Error
from baregpu.optim.number import Value, choose
from baregpu.optim.optimizer import Optimizer
from baregpu.optim.schedule import LRScheduler, Rates, groups_of, learning_rates, per_group, positive
from baregpu.tensor import elementwise
from baregpu.tensor.tensor import Tensor

__all__ = [
    "ConstantLR", "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR",
    "OneCycleLR", "SequentialLR", "StepLR",
]  # fmt: skip


def _cos(x: Value) -> Value:
    return elementwise.cos(x) if isinstance(x, Tensor) else math.cos(x)


def _either(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return choose(condition, lambda: chosen, lambda: otherwise)


class _Scaling(LRScheduler):
    """Multiplies the present rates, so that such schedules combine with each other and with changes by hand."""

    def _factor(self, epoch: Value) -> Value:
        raise NotImplementedError

    def get_lr(self) -> list[Value]:
        factor = self._factor(self.last_epoch)
        return [lr * factor for lr in self.get_last_lr()]

    def _first_rates(self) -> Rates:
        return learning_rates([lr * self._factor(0) for lr in self.base_lrs])


class StepLR(_Scaling):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Value) -> Value:
        return _either((epoch > 0) & (epoch % self.step_size == 0), self.gamma, 1.0)


class MultiStepLR(_Scaling):
    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Value) -> Value:
        return math.prod(_either(epoch == milestone, self.gamma, 1.0) for milestone in self.milestones)


class ExponentialLR(_Scaling):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Value) -> Value:
        return 1.0 if self._resuming else _either(epoch > 0, self.gamma, 1.0)


class ConstantLR(_Scaling):
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, not {factor}")
        self.factor, self.total_iters = factor, positive("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Value) -> Value:
        return _either(epoch == 0, self.factor, _either(epoch == self.total_iters, 1 / self.factor, 1.0))


class LinearLR(_Scaling):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"{start_factor=} must lie in (0, 1], and {end_factor=} in [0, 1]")
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = positive("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Value) -> Value:
        rise = self.end_factor - self.start_factor
        ratio = choose(
            (epoch > 0) & (epoch <= self.total_iters) & (not self._resuming),
            lambda: 1 + rise / (self.total_iters * self.start_factor + (epoch - 1) * rise),
            lambda: 1.0,
        )
        return _either(epoch == 0, self.start_factor, ratio)


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Value]:
        if self._resuming:
            return self.get_last_lr()
        epoch, least = self.last_epoch, self.eta_min

        def height(at: Value) -> Value:
            return 1 + _cos(math.pi * at / self.T_max)

        def following(lr: Value, base: float) -> Value:
            return choose(
                (epoch - 1 - self.T_max) % (2 * self.T_max) == 0,  # no ratio leads up from the bottom
                lambda: lr + (base - least) * (2 - height(1)) / 2,
                lambda: height(epoch) / height(epoch - 1) * (lr - least) + least,
            )

        def rate(lr: Value, base: float) -> Value:
            return choose(epoch > 0, lambda: following(lr, base), lambda: lr)

        return [rate(*pair) for pair in zip(self.get_last_lr(), self.base_lrs, strict=True)]

    def _first_rates(self) -> Rates:
        return learning_rates(self.base_lrs)


class LambdaLR(LRScheduler):
    """While jit records, the functions get the epoch as a tensor."""

    _unsaved = (*LRScheduler._unsaved, "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[Value], Value] | Sequence[Callable[[Value], Value]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Value]:
        epoch = self.last_epoch
        try:
            return [base * function(epoch) for function, base in zip(self.lr_lambdas, self.base_lrs, strict=True)]
        except (Error, TypeError) as error:
            if not isinstance(epoch, Tensor):
                raise
            raise Error(
                "inside a jitted function lr_lambda gets the epoch as a tensor, and cannot branch on it or read it; "
                "use bg.where and bg.minimum, or call the schedule's step outside, which needs no new recording"
            ) from error


class OneCycleLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
            total_steps = positive("epochs", epochs) * positive("steps_per_epoch", steps_per_epoch)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        groups = groups_of(optimizer)
        if cycle_momentum and not all("momentum" in group or "betas" in group for group in groups):
            raise ValueError("cycle_momentum needs an optimizer with momentum or betas")
        self.total_steps, self.anneal_strategy = positive("total_steps", total_steps), anneal_strategy
        self.cycle_momentum = cycle_momentum
        peak = pct_start * total_steps - 1
        self.phase_ends = [peak, 2 * peak, total_steps - 1] if three_phase else [peak, total_steps - 1]
        tops = per_group(optimizer, "max_lr", max_lr)
        lows = per_group(optimizer, "base_momentum", base_momentum)
        highs = per_group(optimizer, "max_momentum", max_momentum)
        if last_epoch == -1:
            for group, top, low, high in zip(groups, tops, lows, highs, strict=True):
                group.update(initial_lr=top / div_factor, max_lr=top, min_lr=top / div_factor / final_div_factor)
                group.update({"base_momentum": low, "max_momentum": high} if cycle_momentum else {})
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Value]:
        epoch = self.last_epoch
        if not isinstance(epoch, Tensor) and epoch > self.total_steps:
            raise ValueError(f"this is step {epoch} of a OneCycleLR with total_steps={self.total_steps}")
        return self._curves("initial_lr", "max_lr", "min_lr")

    def _rates(self) -> Rates:
        momenta = self._curves("max_momentum", "base_momentum", "max_momentum") if self.cycle_momentum else []
        return super()._rates() | {(number, "momentum"): value for number, value in enumerate(momenta)}

    def _curves(self, first: str, peak: str, last: str) -> list[Value]:
        # A replay cannot raise, so there the schedule stays at its end.
        epoch = _either(self.last_epoch > self.total_steps, self.total_steps, self.last_epoch)
        corners = [first, peak, first, last] if len(self.phase_ends) == 3 else [first, peak, last]
        return [self._curve(epoch, [group[key] for key in corners], 0) for group in self.optimizer.param_groups]

    def _curve(self, epoch: Value, corners: list[float], phase: int) -> Value:
        begin, end = [0, *self.phase_ends][phase : phase + 2]
        start, stop = corners[phase : phase + 2]
        part = (epoch - begin) / (end - begin) if end != begin else 1.0
        if self.anneal_strategy == "cos":
            value = stop + (start - stop) / 2 * (_cos(math.pi * part) + 1)
        else:
            value = (stop - start) * part + start
        if phase == len(self.phase_ends) - 1:
            return value
        return choose(epoch <= end, lambda: value, lambda: self._curve(epoch, corners, phase + 1))


class SequentialLR(LRScheduler):
    _unsaved = (*LRScheduler._unsaved, "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        if last_epoch != -1:
            raise ValueError("SequentialLR does not support last_epoch; resume it with load_state_dict")
        if len(milestones) != len(schedulers) - 1 or [0, *milestones] != sorted([0, *milestones]):
            raise ValueError(f"{len(schedulers)} schedules need one milestone less, in order, not {list(milestones)}")
        if any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("all the schedules of a SequentialLR must belong to its optimizer")
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        for each in schedulers:
            each.last_epoch = -1
        super().__init__(optimizer)

    def _rates(self) -> Rates:
        epoch, edges = self.last_epoch, [0, *self._milestones, math.inf]
        rates: Rates = {}
        for each, (begin, end) in zip(self._schedulers, itertools.pairwise(edges), strict=True):
            active = (epoch >= begin) & (epoch < end)
            if isinstance(active, Tensor) or active:
                each._epoch.set(_either(active, epoch - begin, each.last_epoch))
                first = each._first_rates()
                for key, later in each._rates().items():
                    value = _either(epoch == begin, first[key], later)
                    rates[key] = _either(active, value, rates[key] if key in rates else self._present(*key))
        return rates

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(state_dict.get("_schedulers", ())) != len(self._schedulers):
            raise ValueError(f"the state dict is not from a SequentialLR of {len(self._schedulers)} schedules")
        super().load_state_dict(state_dict)
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)
