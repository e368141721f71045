"""Initialisers. Each fills a tensor in place, leaves no history, and returns the tensor."""

import math

from baregpu import random
from baregpu.core.dtypes import float64
from baregpu.nn.arguments import check_choice
from baregpu.nn.parameter import overwrite
from baregpu.tensor.creation import arange, full
from baregpu.tensor.elementwise import clip, erf, where
from baregpu.tensor.random import Generator
from baregpu.tensor.tensor import Tensor, eval, shape_of

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "trunc_normal_",
    "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{count}d" for kind in ("", "_transpose") for count in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
DEFAULT_SLOPE = 0.01
BISECTIONS = 32
ERF_REACH = 6.0
"""Beyond this, erf is 1 in float64."""


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    check_choice("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (DEFAULT_SLOPE if param is None else param) ** 2))


def constant_(tensor: Tensor, val: float) -> Tensor:
    shape_of(tensor)
    return overwrite(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    if len(shape_of(tensor)) != 2:
        raise ValueError(f"eye_ needs two axes, not shape {tensor.shape}")
    rows, columns = (arange(size, device=tensor.device) for size in tensor.shape)
    return overwrite(tensor, rows[:, None] == columns)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    shape_of(tensor)
    draw = (generator or random).uniform
    return overwrite(tensor, draw(tensor.shape, low=a, high=b, dtype=tensor.dtype, device=tensor.device))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    shape_of(tensor)
    draw = (generator or random).normal
    return overwrite(tensor, draw(tensor.shape, mean=mean, std=std, dtype=tensor.dtype, device=tensor.device))


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, but only between `a` and `b`: a uniform share of that interval's area, inverted by bisection."""
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a < b, not std {std}, a {a} and b {b}")
    shape_of(tensor)
    low, high = (max(min((end - mean) / (std * math.sqrt(2)), ERF_REACH), -ERF_REACH) for end in (a, b))
    draw = (generator or random).uniform
    area = draw(tensor.shape, low=math.erf(low), high=math.erf(high), dtype=float64, device=tensor.device)
    found = full(tensor.shape, (low + high) / 2, dtype=float64, device=tensor.device)
    step = full((), (high - low) / 2, dtype=float64, device=tensor.device)
    for _ in range(BISECTIONS):
        step = step / 2
        found = found + where(erf(found) < area, step, -step)
        eval(found, step)  # so that every round is the same kernel
    return overwrite(tensor, clip(found * (std * math.sqrt(2)) + mean, a, b))


def _fans(tensor: Tensor) -> dict[str, int]:
    if len(shape_of(tensor)) < 2:
        raise ValueError(f"fan in and fan out need at least two axes, not shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    check_choice("mode", mode, ("fan_in", "fan_out"))
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)
