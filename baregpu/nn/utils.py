"""Clipping gradients, with PyTorch's names and arguments."""

import functools
import math
import operator
from collections.abc import Iterable

from baregpu.core.errors import Error
from baregpu.nn.arguments import widened
from baregpu.tensor import statistics
from baregpu.tensor.cell import evaluate_cells
from baregpu.tensor.context import context
from baregpu.tensor.creation import astype, zeros
from baregpu.tensor.elementwise import clip, maximum, minimum, sqrt
from baregpu.tensor.gradients.mode import no_grad
from baregpu.tensor.tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]

NORM_FLOOR = 1e-6
"""Added to the norm before dividing by it."""


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    return [each.grad for each in given if each.grad is not None]


def _total_norm(gradients: list[Tensor], order: float) -> Tensor:
    device = gradients[0].device
    sizes = [abs(widened(each)) for each in gradients if each.size]
    if not sizes:
        return zeros((), device=device)
    if order == math.inf:
        return functools.reduce(maximum, [statistics.max(each).to_device(device) for each in sizes])
    total = functools.reduce(operator.add, [statistics.sum(each**order).to_device(device) for each in sizes])
    return sqrt(total) if order == 2 else total ** (1 / order)


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns that norm as it was before."""
    order, gradients = float(norm_type), _gradients(parameters)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    if not gradients:
        return zeros(())
    norm = _total_norm(gradients, order)
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise Error(f"the norm of the gradients is {norm.item()}, so they cannot be clipped")
    scale = minimum(max_norm / (norm + NORM_FLOOR), 1.0)
    for each in gradients:
        each._cell.write(astype(widened(each) * scale.to_device(each.device), each.dtype)._cell)
    if context.trace is None:  # or a norm that is kept for a log would keep all the gradients
        evaluate_cells([each._cell for each in (norm, *gradients)])
    return norm


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of the gradients to ±`clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must be at least 0, not {clip_value}")
    for each in _gradients(parameters):
        each._cell.write(clip(each, -clip_value, clip_value)._cell)
