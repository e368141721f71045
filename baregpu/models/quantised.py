"""ggml's block formats (ggml-common.h), and matrices that stay in them.

Each field of the blocks becomes a tensor of its own, so that a kernel's loads are aligned and contiguous.
Decoding is an elementwise expression of those, which the compiler inlines into a matrix-vector product.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from baregpu.core.dtypes import float32, int32
from baregpu.nn.functional import embedding, linear
from baregpu.tensor.creation import arange, astype
from baregpu.tensor.manipulation import broadcast_to, reshape
from baregpu.tensor.tensor import Array, Tensor

Fields = Mapping[str, Tensor]
"""Each has one row for each row of the matrix."""


def _bits(words: Tensor, width: int, run: int) -> Tensor:
    """Numbers of `width` bits. The lowest of each word in a `run` come first, then the next lowest, and so on."""
    rows = words.shape[0]
    shifts = arange(0, words.dtype.bits, width, dtype=int32, device=words.device)
    runs = astype(reshape(words, (rows, words.shape[1] // run, 1, run)), int32)
    return reshape((runs >> shifts[:, None]) & ((1 << width) - 1), (rows, -1))


def _each(scales: Tensor, count: int) -> Tensor:
    """Repeated before any arithmetic, since a result that is broadcast would be stored."""
    rows, groups = scales.shape
    return astype(reshape(broadcast_to(scales[:, :, None], (rows, groups, count)), (rows, -1)), float32)


def _float(values: Tensor) -> Tensor:
    return astype(values, float32)


def _five_bits(f: Fields) -> Tensor:
    return _bits(f["low"], 4, 16) | (_bits(f["high"], 1, 1) << 4)


def _q8_0(f: Fields) -> Tensor:
    return _each(f["scale"], 32) * _float(f["values"])


def _q4_0(f: Fields) -> Tensor:
    return _each(f["scale"], 32) * _float(_bits(f["low"], 4, 16) - 8)


def _q5_0(f: Fields) -> Tensor:
    return _each(f["scale"], 32) * _float(_five_bits(f) - 16)


def _q5_1(f: Fields) -> Tensor:
    return _each(f["scale"], 32) * _float(_five_bits(f)) + _each(f["offset"], 32)


def _q4_or_5_k(f: Fields) -> Tensor:
    values = _bits(f["low"], 4, 32)
    if "high" in f:
        values = values | (_bits(f["high"], 1, 32) << 4)
    scale, offset = (_each(f[name], 256) * _each(f[f"sub{name}"], 32) for name in ("scale", "offset"))
    return scale * _float(values) - offset


def _q6_k(f: Fields) -> Tensor:
    values = _bits(f["low"], 4, 64) | (_bits(f["high"], 2, 32) << 4)
    return _each(f["scale"], 256) * _each(f["subscale"], 16) * _float(values - 32)


class BlockFormat(NamedTuple):
    weights: int
    layout: np.dtype[Any]
    decode: Callable[[Fields], Tensor]

    def split(self, rows: Array) -> dict[str, Array]:
        """From rows of bytes to rows of each field."""
        blocks = rows.view(self.layout)
        fields = {name: blocks[name] for name in self.layout.names or ()}
        if (packed := fields.pop("six_bit", None)) is not None:
            # Eight scales and eight offsets. A byte for each costs 3% more memory, and saves the kernel this.
            scales, offsets, rest = np.split(packed, 3, axis=-1)
            fields["subscale"] = np.concatenate([scales & 63, (scales >> 6 << 4) | (rest & 15)], axis=-1)
            fields["suboffset"] = np.concatenate([offsets & 63, (offsets >> 6 << 4) | (rest >> 4)], axis=-1)
        return {name: field.reshape(len(rows), -1) for name, field in fields.items()}


def _block(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, _block(scale="<f2", values="32i1"), _q8_0),
    "Q4_0": BlockFormat(32, _block(scale="<f2", low="16u1"), _q4_0),
    "Q5_0": BlockFormat(32, _block(scale="<f2", high="<i4", low="16u1"), _q5_0),
    "Q5_1": BlockFormat(32, _block(scale="<f2", offset="<f2", high="<i4", low="16u1"), _q5_1),
    "Q4_K": BlockFormat(256, _block(scale="<f2", offset="<f2", six_bit="12u1", low="128u1"), _q4_or_5_k),
    "Q5_K": BlockFormat(256, _block(scale="<f2", offset="<f2", six_bit="12u1", high="32u1", low="128u1"), _q4_or_5_k),
    "Q6_K": BlockFormat(256, _block(low="128u1", high="64u1", subscale="16i1", scale="<f2"), _q6_k),
}


class Matrix:
    """Weights as the device keeps them, in blocks or as plain floats. What comes out is float32."""

    def __init__(self, fields: Fields, decode: Callable[[Fields], Tensor]) -> None:
        self.fields = fields
        self._decode = decode

    @classmethod
    def of_floats(cls, values: Tensor) -> "Matrix":
        return cls({"values": values}, lambda fields: _float(fields["values"]))

    def values(self) -> Tensor:
        return self._decode(self.fields)

    def rows(self, indices: Tensor) -> Tensor:
        return self._decode({name: embedding(indices, field) for name, field in self.fields.items()})

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.values(), None if bias is None else _float(bias))
