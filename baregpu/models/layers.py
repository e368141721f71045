"""Layers whose weights come from a file, and may be quantised."""

from typing import NamedTuple

from baregpu.core.dtypes import DType
from baregpu.models.quantised import Matrix
from baregpu.models.weights import Weights
from baregpu.tensor.creation import DeviceLike, asarray
from baregpu.tensor.tensor import Tensor


class Loader(NamedTuple):
    weights: Weights
    dtype: DType
    device: DeviceLike

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.load(name, (size,), self.dtype, self.device)

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> Matrix:
        """A `transposed` one is turned as it is loaded, so that a matrix-vector product reads whole rows."""
        if transposed:
            turned = self.weights.read(name, (columns, rows)).T
            return Matrix.of_floats(asarray(turned, dtype=self.dtype, device=self.device))
        return self.weights.matrix(name, (rows, columns), self.dtype, self.device)


class Linear:
    def __init__(self, load: Loader, name: str, inputs: int, outputs: int, bias: bool, transposed: bool = False):
        self.weight = load.matrix(f"{name}.weight", outputs, inputs, transposed)
        self.bias = load.vector(f"{name}.bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(x, self.bias)
