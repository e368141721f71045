"""A tensor as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from baregpu.compiler.graph.node import Kind
from baregpu.core.errors import Error
from baregpu.tensor.context import context

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Array, Tensor

MAX_SHOWN_ELEMENTS = 1000


def _described(x: Tensor, values: Array | None = None) -> str:
    shown = "" if values is None else np.array2string(values, separator=", ", prefix="Tensor(") + ", "
    _, axis, sizes = x.sharding
    split = "" if axis is None else f", axis={axis}, sizes={sizes}"
    gradient = ", requires_grad=True" if x.requires_grad else ""
    return f"Tensor({shown}shape={x.shape}, dtype={x.dtype}, device={x.device.name!r}{split}{gradient})"


def _repr(x: Tensor) -> str:
    """Never computes or waits, since debuggers call it: it shows a small tensor's values if they are ready."""
    if context.trace is not None or (leaf := x._cell.value).op is not Kind.BUFFER or x.size > MAX_SHOWN_ELEMENTS:
        return _described(x)
    try:
        return _described(x, x.numpy() if leaf.arg.writer is None or leaf.arg.writer.done() else None)
    except Error:
        return _described(x)


def _str(x: Tensor) -> str:
    """Computes the values, except inside a jitted function."""
    return _described(x, x.numpy() if context.trace is None else None)


def _format(x: Tensor, spec: str) -> str:
    return format(x.item(), spec) if spec else str(x)


class Printing:
    """A base of Tensor."""

    __slots__ = ()

    __repr__, __str__, __format__ = _repr, _str, _format
