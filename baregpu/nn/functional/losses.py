"""Losses."""

import math

from baregpu.core.dtypes import int64
from baregpu.nn.arguments import check_choice, check_probability, check_shape, finished, widened
from baregpu.nn.functional.activations import log_softmax, logsigmoid
from baregpu.tensor import statistics
from baregpu.tensor.creation import arange, astype
from baregpu.tensor.elementwise import exp, log, log1p, maximum, where
from baregpu.tensor.manipulation import broadcast_to, reshape
from baregpu.tensor.tensor import Tensor, shape_of

REDUCTIONS = ("none", "mean", "sum")
LEAST_LOG = -100.0
LEAST_VARIANCE = 1e-12
"""Where PyTorch's binary cross entropy clamps its logarithms, and the denominator of its gradient."""


def _reduced(input: Tensor, losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "mean":
        losses = statistics.mean(losses) if count is None else statistics.sum(losses) / count
    return finished(input, statistics.sum(losses) if reduction == "sum" else losses)


def _pair(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch broadcasts some losses' shapes with a warning, but [n, 1] against [n] is never what was meant."""
    x = widened(input)
    if shape_of(target) != shape_of(x):
        raise ValueError(f"the target has shape {target.shape}, but the input has shape {x.shape}")
    return x, astype(target, x.dtype, copy=False)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * broadcast_to(weight, losses.shape)


def _regression(input: Tensor, losses: Tensor, reduction: str, weight: Tensor | None) -> Tensor:
    check_shape("weight", weight, losses.shape, input)
    return _reduced(input, _weighted(losses, weight), reduction, None if weight is None else statistics.sum(weight))


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    x, y = _pair(input, target)
    return _regression(input, (x - y) ** 2, reduction, weight)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    x, y = _pair(input, target)
    return _regression(input, abs(x - y), reduction, weight)


def _smooth_distance(input: Tensor, target: Tensor, beta: float) -> Tensor:
    x, y = _pair(input, target)
    distance = abs(x - y)
    return where(distance < beta, distance * distance * (0.5 / beta), distance - 0.5 * beta) if beta else distance


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if not beta >= 0:
        raise ValueError(f"beta must not be negative, as {beta} is")
    return _reduced(input, _smooth_distance(input, target, beta), reduction)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return _reduced(input, _weighted(delta * _smooth_distance(input, target, delta), weight), reduction)


def _class_axis(input: Tensor) -> int:
    if not shape_of(input):
        raise ValueError("the input needs an axis of classes, but has shape ()")
    return min(input.ndim - 1, 1)


def _along_classes(values: Tensor, input: Tensor) -> Tensor:
    axis = _class_axis(input)
    check_shape("weight", values, (input.shape[axis],), input)
    return reshape(values, (*values.shape, *[1] * (input.ndim - axis - 1)))


def _likelihood(
    input: Tensor,
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    axis = _class_axis(logs)
    classes = logs.shape[axis]
    check_shape("the target", target, (*logs.shape[:axis], *logs.shape[axis + 1 :]), logs)
    if not target.dtype.is_integer:
        raise TypeError(f"a target of class numbers must hold integers, not {target.dtype}")
    target = astype(target, int64, copy=False)
    counted = target != ignore_index
    # A comparison, since its gradient is as cheap as itself; a gather's would be a scatter.
    chosen = _along_classes(arange(classes, device=logs.device), logs) == target[*[slice(None)] * axis, None]
    share = astype(counted, logs.dtype)
    if weight is not None:
        weight = astype(_along_classes(weight, logs), logs.dtype)
        logs = logs * weight
        share = where(counted, statistics.sum(where(chosen, weight, 0.0), axis=axis), 0.0)
    losses = -statistics.sum(where(chosen, logs, 0.0), axis=axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * statistics.mean(logs, axis=axis)
    losses = where(counted, where((target >= 0) & (target < classes), losses, math.nan), 0.0)
    return _reduced(input, losses, reduction, statistics.sum(share))


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """A target that is neither a class nor `ignore_index` gives NaN, since a kernel cannot raise."""
    return _likelihood(input, widened(input), target, weight, ignore_index, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The target holds class numbers, as for `nll_loss`, or has the input's shape and holds probabilities."""
    check_probability("label_smoothing", label_smoothing)
    axis = _class_axis(input)
    logs = log_softmax(widened(input), axis)
    if shape_of(target) != shape_of(input):
        return _likelihood(input, logs, target, weight, ignore_index, reduction, label_smoothing)
    if ignore_index >= 0:
        raise ValueError("ignore_index has no meaning for a target of probabilities")
    if not target.dtype.is_float:
        raise TypeError(
            f"a target of the input's shape {input.shape} holds probabilities, and cannot be {target.dtype}"
        )
    shares = widened(target)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / logs.shape[axis]
    if weight is not None:
        shares = shares * _along_classes(weight, logs)
    return _reduced(input, -statistics.sum(shares * logs, axis=axis), reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """An input outside 0 to 1 gives NaN."""
    x, y = _pair(input, target)
    p, q = x.detach(), y.detach()
    losses = (y - 1) * maximum(log1p(-p), LEAST_LOG) - y * maximum(log(p), LEAST_LOG)
    if x.requires_grad:
        # A term that is zero and has the slope, which stays finite at 0 and 1 as the logarithms' would not.
        losses = losses + (x - p) * ((p - q) / maximum(p * (1 - p), LEAST_VARIANCE))
    return _reduced(input, _weighted(losses, weight), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, y = _pair(input, target)
    log_chance = logsigmoid(x)
    losses = (y - 1) * (log_chance - x) - _weighted(y * log_chance, pos_weight)
    return _reduced(input, _weighted(losses, weight), reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    check_choice("reduction", reduction, (*REDUCTIONS, "batchmean"))
    x, y = _pair(input, target)
    losses = exp(y) * (y - x) if log_target else y * (log(where(y == 0, 1.0, y)) - x)
    if reduction == "batchmean":
        return finished(input, statistics.sum(losses) / (x.shape[0] if x.ndim else 1))
    return _reduced(input, losses, reduction)
