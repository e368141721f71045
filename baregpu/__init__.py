"""GPU compute from Python with no vendor runtime. `__all__` is the public surface; the subpackages are internal."""

from baregpu import models, nn
from baregpu._names_arrays import *  # noqa: F403
from baregpu._names_autograd import *  # noqa: F403
from baregpu._names_numerics import *  # noqa: F403
from baregpu.core.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from baregpu.core.dtypes import bool_ as bool
from baregpu.core.errors import (
    CompileError,
    DeviceFault,
    DeviceTimeout,
    DeviceUnavailable,
    Error,
    OutOfMemory,
    SanitizerError,
)
from baregpu.machine import device
from baregpu.tensor.creation import arange, asarray, astype, full, ones, zeros
from baregpu.tensor.elementwise import abs, exp, log, maximum, minimum, sqrt, tanh, where
from baregpu.tensor.jit import jit
from baregpu.tensor.manipulation import broadcast_to, concat, permute_dims, reshape, take
from baregpu.tensor.statistics import argmax, argmin, max, mean, min, sum, var
from baregpu.tensor.symbol import symbol
from baregpu.tensor.tensor import Tensor, eval, matmul

__all__ = [
    "CompileError", "DeviceFault", "DeviceTimeout", "DeviceUnavailable", "Error", "OutOfMemory", "SanitizerError",
    "Tensor", "abs", "arange", "argmax", "argmin", "asarray", "astype", "bfloat16", "bool", "broadcast_to", "concat",
    "device", "eval", "exp", "float16", "float32", "float64", "full", "int8", "int16", "int32", "int64", "jit", "log",
    "matmul", "max", "maximum", "mean", "min", "minimum", "nn", "ones", "permute_dims", "reshape", "sqrt", "sum",
    "symbol", "take", "tanh", "uint8", "uint16", "uint32", "uint64", "var", "where", "zeros",
]  # fmt: skip
