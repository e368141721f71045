"""Layers whose weights come from a file, and may be quantised. Each holds only one card's share of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from baregpu.core.dtypes import DType, float32
from baregpu.core.units import align_up
from baregpu.models.quantised import Matrix
from baregpu.models.shares import Share
from baregpu.models.weights import Part, Weights
from baregpu.tensor.creation import asarray, zeros
from baregpu.tensor.elementwise import where
from baregpu.tensor.padding import pad
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.upload import Card

HIDDEN_UNIT = 32
"""Keeps rows of floats aligned for wide loads."""


class Loader(NamedTuple):
    weights: Weights
    dtype: DType
    device: Card
    share: Share

    def vector(self, name: str, size: int, rows: Sequence[range] | None = None) -> Tensor:
        return self.weights.load(name, (size,), self.dtype, self.device, Part(rows))

    def matrix(self, name: str, rows: int, columns: int, part: Part, transposed: bool = False) -> Matrix:
        """A `transposed` one is turned as it is loaded, so that a matrix-vector product reads whole rows."""
        if not transposed:
            return self.weights.matrix(name, (rows, columns), self.dtype, self.device, part)
        wanted = None if part.columns is None else [part.columns]
        runs = [range(rows)] if part.rows is None else part.rows
        pieces = [self.weights.read(name, (columns, rows), Part(wanted, run)).T for run in runs]
        turned = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return Matrix.of_floats(asarray(turned, dtype=self.dtype, device=self.device))

    def hidden_units(self, layer: str, hidden: int) -> range:
        """This card's inputs of `layer`, in whole blocks."""
        return self.share.of(hidden, math.gcd(hidden, max(self.weights.block_size(f"{layer}.weight"), HIDDEN_UNIT)))


class Linear:
    """Gives the outputs in `rows`."""

    def __init__(
        self, load: Loader, name: str, shape: tuple[int, int], rows: list[range], bias: bool, transposed: bool = False
    ) -> None:
        self.weight = load.matrix(f"{name}.weight", *shape, Part(rows), transposed)
        self.bias = load.vector(f"{name}.bias", shape[0], rows) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(x, self.bias)


class PartialLinear:
    """Takes the inputs in `columns`, and gives this card's term of all outputs. The first card's has the bias."""

    def __init__(
        self, load: Loader, name: str, shape: tuple[int, int], columns: range, bias: bool, transposed: bool = False
    ) -> None:
        # Heads need not end where blocks do. Both neighbours then hold the block, and give it zeros for the rest.
        block = load.weights.block_size(f"{name}.weight")
        held = range(columns.start // block * block, align_up(columns.stop, block)) if columns else range(0)
        self.margins = columns.start - held.start, held.stop - columns.stop
        self.weight = load.matrix(f"{name}.weight", *shape, Part(columns=held), transposed)
        self.bias = load.vector(f"{name}.bias", shape[0]) if bias and load.share.number == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(pad(x, ((0, 0), self.margins)) if any(self.margins) else x, self.bias)


class Table:
    """A row for each token or position, of which this card has a range."""

    def __init__(self, load: Loader, name: str, length: int, width: int) -> None:
        self.own, self.length, self.width = load.share.of(length), length, width
        self.matrix = load.matrix(name, length, width, Part([self.own]))

    def rows(self, indices: Tensor) -> Tensor:
        """Zeros for those of other cards."""
        if len(self.own) == self.length:
            return self.matrix.rows(indices)
        if not self.own:
            return zeros((indices.shape[0], self.width), dtype=float32, device=indices.device)
        inside = (indices >= self.own.start) & (indices < self.own.stop)
        return where(inside[:, None], self.matrix.rows(where(inside, indices - self.own.start, 0)), 0.0)

    def scores(self, x: Tensor) -> Tensor:
        return self.matrix(x) if self.own else zeros(0, dtype=float32, device=x.device)
