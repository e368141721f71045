"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from baregpu.core.units import ceil_div
from baregpu.tensor.padding import pad, sliding_window_view
from baregpu.tensor.tensor import Tensor

Ints = tuple[int, ...]


def padded(
    x: Tensor, first_axis: int, widths: Sequence[tuple[int, int]], value: float, mode: str = "constant"
) -> Tensor:
    """Widths before and after each axis from `first_axis` on. A negative width cuts."""
    growth = [(0, 0)] * x.ndim
    growth[first_axis : first_axis + len(widths)] = [(max(before, 0), max(after, 0)) for before, after in widths]
    if any(map(any, growth)):
        x = pad(x, growth, mode, constant_values=value)
    if all(min(pair) >= 0 for pair in widths):
        return x
    sizes = x.shape[first_axis:]
    kept = (slice(max(-before, 0), size + min(after, 0)) for (before, after), size in zip(widths, sizes, strict=False))
    return x[*[slice(None)] * first_axis, *kept]


@dataclass(frozen=True)
class Windows:
    sizes: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    """How far the first window starts before the input."""
    counts: Ints

    @classmethod
    def fitted(
        cls, shape: Ints, sizes: Ints, strides: Ints, dilations: Ints, before: Ints, after: Ints, ceil: bool = False
    ) -> Windows:
        """As many as fit on the last axes of `shape`. With `ceil`, one that starts on the input may hang over."""
        counts = []
        for length, size, stride, dilation, front, back in zip(
            shape[-len(sizes) :], sizes, strides, dilations, before, after, strict=True
        ):
            room = front + length + back - (size - 1) * dilation - 1
            count = (ceil_div(room, stride) if ceil else room // stride) + 1
            counts.append(count - (ceil and (count - 1) * stride >= front + length))
        if min(counts) < 1:
            raise ValueError(f"a kernel of {sizes} with dilation {dilations} is larger than {shape} padded by {before}")
        return cls(sizes, strides, dilations, before, tuple(counts))

    def cover(self, x: Tensor, first_axis: int, value: float) -> Tensor:
        """`x`, padded with `value` or cut, to just what the windows span."""
        widths = [
            (front, (count - 1) * stride + (size - 1) * dilation + 1 - front - length)
            for length, size, stride, dilation, front, count in zip(
                x.shape[first_axis:], self.sizes, self.strides, self.dilations, self.before, self.counts, strict=False
            )
        ]
        return padded(x, first_axis, widths, value)

    def slide(self, covered: Tensor, first_axis: int) -> Tensor:
        """A view in which the spatial axes count windows, and new last axes run within a window."""
        axes = range(first_axis, first_axis + len(self.sizes))
        return sliding_window_view(covered, self.sizes, tuple(axes), stride=self.strides, dilation=self.dilations)
