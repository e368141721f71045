"""Checks that layers share, and the precision that they compute in."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from baregpu.tensor.arithmetic import working_dtype
from baregpu.tensor.creation import astype
from baregpu.tensor.tensor import Tensor, shape_of

Sizes = int | Sequence[int]
"""One number for every spatial axis, or one for each."""
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def widened(input: Tensor) -> Tensor:
    """A floating-point tensor in the dtype to compute with: half precision becomes float32."""
    shape_of(input)
    if not input.dtype.is_float:
        raise TypeError(f"expected a floating-point tensor, not {input.dtype}")
    return astype(input, working_dtype(input.dtype), copy=False)


def per_axis(name: str, value: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, not {value!r}") from None
    if len(sizes) not in (1, count) or any(size < least for size in sizes):
        raise ValueError(f"{name} must be 1 or {count} integers of at least {least}, not {value!r}")
    return sizes if len(sizes) == count else sizes * count


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {value}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], input: Tensor) -> None:
    if tensor is not None and (len(shape_of(tensor)) != len(shape) or tensor.shape != shape):
        raise ValueError(f"{name} has shape {tensor.shape}, but an input of shape {input.shape} needs {shape}")


def check_spatial(input: Tensor, count: int) -> None:
    """Channels and `count` spatial axes, with or without a batch axis."""
    if len(shape_of(input)) not in (count + 1, count + 2):
        raise ValueError(f"expected an input with {count + 1} axes, or {count + 2} with a batch, not {input.shape}")
    if not all(isinstance(size, int) and size > 0 for size in input.shape[-count - 1 :]):
        raise ValueError(f"the channels and spatial axes of shape {input.shape} must not be empty or symbolic")


def finished(input: Tensor, result: Tensor, inplace: bool = False) -> Tensor:
    """`result` in the input's dtype, and in the input itself if `inplace`."""
    result = astype(result, input.dtype)
    if inplace:
        input._cell.assign(result._cell)
    return input if inplace else result


def for_each_rank(
    name: str, function: Callable[Concatenate[int, Arguments], Result]
) -> list[Callable[Arguments, Result]]:
    """The functions for 1, 2 and 3 spatial axes, from one that takes their number first."""
    family: list[Callable[Arguments, Result]] = []
    for count in (1, 2, 3):
        member = functools.partial(function, count)
        vars(member).update(__name__=name.format(count), __doc__=function.__doc__)
        family.append(member)
    return family
