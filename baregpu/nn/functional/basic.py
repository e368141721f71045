"""Linear maps, lookups, padding and dropout."""

import operator
from collections.abc import Sequence

from baregpu import random
from baregpu.core.dtypes import int64
from baregpu.nn.arguments import check_choice, check_probability, check_spatial, finished, for_each_rank, widened
from baregpu.nn.windows import padded
from baregpu.tensor import statistics
from baregpu.tensor.creation import arange, astype
from baregpu.tensor.elementwise import where
from baregpu.tensor.gathering import take
from baregpu.tensor.tensor import Tensor, shape_of

PADDING_MODES = ("constant", "reflect", "replicate", "circular")
_NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(f"an input of shape {input.shape} does not fit a weight of shape {weight.shape}")
    product = input @ (weight.T if weight.ndim == 2 else weight)
    return product if bias is None else product + bias


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return padding_idx % rows


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The row `padding_idx` is read like any other, but gets no gradient."""
    if len(shape_of(weight)) != 2:
        raise ValueError(f"an embedding's weight has two axes, not shape {weight.shape}")
    rows = take(weight, input, axis=0)
    if padding_idx is None:
        return rows
    is_padding = astype(input, int64) % weight.shape[0] == padding_row(padding_idx, weight.shape[0])
    return where(is_padding[..., None], rows.detach(), rows)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` it reads the greatest value. A value that is no class gives a row of zeros."""
    shape_of(tensor)
    if not tensor.dtype.is_integer:
        raise TypeError(f"one_hot takes integers, not {tensor.dtype}")
    if num_classes == -1:
        num_classes = int(statistics.max(tensor)) + 1
    if num_classes < 1:
        raise ValueError(f"one_hot needs at least one class, not {num_classes}")
    return astype(astype(tensor, int64)[..., None] == arange(num_classes, device=tensor.device), int64)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds the widths before and after the last axis, then the one before it, and so on. Negative ones cut."""
    check_choice("mode", mode, PADDING_MODES)
    numbers = list(map(operator.index, pad))
    if len(numbers) % 2 or len(numbers) > 2 * len(shape_of(input)):
        raise ValueError(f"pad {tuple(numbers)} must hold a pair for each of some last axes of shape {input.shape}")
    if value and mode != "constant":
        raise ValueError(f"value has no meaning for mode {mode!r}")
    widths = list(zip(numbers[::2], numbers[1::2], strict=True))[::-1]
    first = input.ndim - len(widths)
    if mode == "circular":  # it wraps what is left after the cuts
        input = padded(input, first, [(min(before, 0), min(after, 0)) for before, after in widths], 0)
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    for size, pair in zip(input.shape[first:], widths, strict=True):
        most = {"reflect": size - 1, "circular": size}.get(mode)
        if size + sum(pair) < 0 or (most is not None and max(pair) > most):
            raise ValueError(f"pad {tuple(numbers)} is too wide for shape {input.shape} in mode {mode!r}")
    return finished(input, padded(input, first, widths, value or 0, _NUMPY_MODES.get(mode, mode)))


def _dropped(input: Tensor, shared_axes: int, p: float, training: bool, inplace: bool) -> Tensor:
    """The last `shared_axes` axes are kept or dropped as a whole."""
    check_probability("p", p)
    x = widened(input)
    if not training or p == 0:
        return input
    shape = (*x.shape[: x.ndim - shared_axes], *[1] * shared_axes)
    kept = random.bernoulli(1 - p, shape, device=x.device)
    return finished(input, where(kept, x * (1 / (1 - p) if p < 1 else 0), 0.0), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropped(input, 0, p, training, inplace)


def _drop_channels(count: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if count == 2 and len(shape_of(input)) == 3:
        count = 1  # PyTorch takes three axes for a batch of sequences here, and not for one image
    check_spatial(input, count)
    return _dropped(input, count, p, training, inplace)


dropout1d, dropout2d, dropout3d = for_each_rank("dropout{}d", _drop_channels)
