"""Questions about dtypes. Names and arguments follow the Array API standard."""

from dataclasses import dataclass

import numpy as np

from baregpu.compiler.graph import build
from baregpu.core.dtypes import DType, as_dtype
from baregpu.tensor import arithmetic
from baregpu.tensor.tensor import Tensor

KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": (),
    "numeric": ("int", "uint", "float"),
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: DType | Tensor) -> DType:
    return x.dtype if isinstance(x, Tensor) else as_dtype(x)


def finfo(type: DType | Tensor, /) -> FloatInfo:
    dtype = _dtype_of(type)
    if not dtype.is_float:
        raise TypeError(f"finfo takes a float dtype, not {dtype}")
    greatest = dtype.decode(dtype.encode(np.inf) - 1)
    return FloatInfo(dtype.bits, 2.0**-dtype.fraction_bits, greatest, -greatest, 2.0 ** (1 - dtype.bias), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise TypeError(f"iinfo takes an integer dtype, not {dtype}")
    least, greatest = dtype.limits
    return IntegerInfo(dtype.bits, int(greatest), int(least), dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    if not isinstance(dtype, DType):
        raise TypeError(f"expected a dtype, not {type(dtype).__name__}")
    kinds = kind if isinstance(kind, tuple) else (kind,)
    for each in kinds:
        if not isinstance(each, DType) and each not in KINDS:
            raise ValueError(f"unknown kind {each!r}; give a dtype or one of {', '.join(map(repr, KINDS))}")
    return any(each is dtype if isinstance(each, DType) else dtype.kind in KINDS[each] for each in kinds)


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion within one kind (bool, integer, float) leads there, so that no value is lost."""
    old, new = _dtype_of(from_), as_dtype(to)
    if old.is_integer and new.is_integer:
        return new.limits[0] <= old.limits[0] and old.limits[1] <= new.limits[1]
    return old.kind == new.kind and arithmetic.promote(old, new) is new


def result_type(*arrays_and_dtypes: Tensor | DType | float) -> DType:
    values = [each.item() if isinstance(each, np.generic) else each for each in arrays_and_dtypes]
    if all(isinstance(each, int | float) for each in values):
        raise ValueError("result_type needs at least one tensor or dtype")
    return arithmetic.result_dtype(
        [each if isinstance(each, int | float) else build.constant(0, _dtype_of(each)) for each in values]
    )
