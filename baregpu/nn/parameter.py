"""`Parameter`, and changes to a module's tensors that leave no history."""

from typing import Any

from baregpu.core.dtypes import DType
from baregpu.tensor.cell import Cell
from baregpu.tensor.creation import DeviceLike, asarray, asarray_like, astype, full, zeros
from baregpu.tensor.gradients.mode import no_grad
from baregpu.tensor.placement import Place
from baregpu.tensor.sharding import Layout, placed
from baregpu.tensor.tensor import Tensor, shape_of


class Parameter(Tensor):
    """A leaf that a module lists among its parameters. It starts with the value of `data`."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        shape_of(data)
        super().__init__(Cell(data.device, data._cell.value))
        self.requires_grad = requires_grad


def blank(shape: Any, device: DeviceLike, dtype: DType | None) -> Parameter:
    return Parameter(zeros(shape, dtype=dtype, device=device))


def snapshot(value: Any, like: Tensor) -> Tensor:
    """A new tensor with no history, in the dtype and with the placement of `like`."""
    with no_grad():
        return asarray_like(value, like, like.dtype)


def overwrite(tensor: Tensor, value: Tensor | float) -> Tensor:
    """Computes nothing yet, so a value that is overwritten in turn costs no kernel."""
    with no_grad():
        if not isinstance(value, Tensor):
            value = full(tensor.shape, value, dtype=tensor.dtype, device=tensor.device)
        tensor._cell.assign(astype(value, tensor.dtype)._cell)
    return tensor


def convert(tensor: Tensor, device: DeviceLike, dtype: DType | None) -> None:
    """In place, along with its gradient."""
    gradient = tensor.grad
    with no_grad():
        tensor.data = asarray(tensor, dtype=dtype, device=device)
        if gradient is not None:
            tensor.grad = asarray(gradient, dtype=dtype, device=device)


def lay_out(tensor: Tensor, place: Place, layout: Layout) -> None:
    """In place, along with its gradient."""
    gradient = tensor.grad
    with no_grad():
        tensor.data = placed(tensor, place, layout)
        if gradient is not None:
            tensor.grad = placed(gradient, place, layout)
