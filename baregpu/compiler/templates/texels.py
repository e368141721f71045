"""Reads a matmul's operand as an RGBA image: where it lies, or from a workspace that a launch packs first."""

import functools
import math
from typing import NamedTuple

from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import (
    Dim,
    Shape,
    Var,
    capacity,
    divisors_of,
    flatten,
    known_factor,
    lower,
    stride_of,
    substitute,
    upper,
)
from baregpu.compiler.templates import matmul_parts as parts
from baregpu.compiler.templates.matmul_operands import Operand
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import TRUE, Expr, Form, Image, part, texel, vector_lane
from baregpu.compiler.tile.fused import Elements, Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.adreno_image import MAX_TEXTURE_SIDE, TEXEL_CHANNELS, Texture
from baregpu.core.dtypes import float16, float32

LINE_ELEMENTS = 16 * TEXEL_CHANNELS
"""An image's width is a multiple of this. Mesa makes no linear image with a finer pitch (fd6_layout.c)."""
MAX_LINE_ELEMENTS = MAX_TEXTURE_SIDE * TEXEL_CHANNELS


class View(NamedTuple):
    """An array as lines of texels."""

    line: int
    """Elements in each."""
    lines: int
    across: bool
    """Whether a texel holds one step of four positions, and not four steps of one."""
    runs: tuple[int, ...] = ()
    """Of turns of four steps, within which a texel's place moves evenly, such as over a convolution's channels."""


class TexelOperand:
    """As [batch, position, step], where a position is a row of the left operand or a column of the right."""

    def __init__(self, fused: Fused, node: Node, is_right: bool) -> None:
        self.operand = Operand(fused, node, float16 if node.dtype is float16 else float32, is_right, LINE_ELEMENTS)
        in_place = self._view_in_place(across=False) or self._view_in_place(across=True)
        self.packs = in_place is None
        self.view = in_place or _packed_view(self.operand.packed_shape)
        """None if no image can show it."""

    def _view_in_place(self, across: bool) -> View | None:
        operand, channel = self.operand, vector_lane(TEXEL_CHANNELS)
        *batch, size, depth = operand.shape
        together = TEXEL_CHANNELS if across else 1
        if not isinstance(depth, int) or depth % TEXEL_CHANNELS or known_factor(size) % together:
            return None
        turn, offset = Var("turn", depth // TEXEL_CHANNELS - 1), Var("offset", TEXEL_CHANNELS - 1)
        position = Var("position", upper(size) // together - 1).index * together + (channel.index if across else 0)
        step = turn.index * TEXEL_CHANNELS + (offset if across else channel).index
        outer = (Var(f"axis{axis}", upper(length) - 1).index for axis, length in enumerate(batch))
        probe = operand.fused.bind(TileKernel("probe", (1, 1, 1), (1, 1, 1)))
        value = operand.read(probe, (*outer, position, step), TRUE)
        if value.op is not Form.LOAD or value.operands or value.arg[0].writable:
            return None
        array, index = value.arg
        first = substitute(index, {channel: 0})
        if stride_of(index, channel) != 1 or known_factor(first) % TEXEL_CHANNELS or lower(first) < 0:
            return None
        for line in _whole_lines(first):
            if (lines := upper(index) // line + 1) <= MAX_TEXTURE_SIDE and lines * line <= array.size:
                return View(line, lines, across, tuple(divisors_of(first, turn)))
        return None


class TexelReader:
    def __init__(self, source: TexelOperand, elements: Elements) -> None:
        assert source.view is not None
        self.operand, self.view, self.elements = source.operand, source.view, elements
        self.packed = elements.kernel.workspace(self.operand.workspace) if source.packs else None
        self._clamped, self._texel = functools.cache(clamped), functools.cache(self._fetch)

    def element(self, batch: Shape, first: Dim, position: int, step: Dim, offset: int) -> Expr:
        """That of `first + position` at `step + offset`. Four divides `first` and `step`.

        The last position stands in for those past the edge, which are never stored.
        """
        if self.view.across:
            number, channel = divmod(position, TEXEL_CHANNELS)
            last = self.operand.size // TEXEL_CHANNELS - 1
            place = self._clamped(first // TEXEL_CHANNELS + number, last) * TEXEL_CHANNELS, step + offset
        else:
            channel, place = offset, (self._clamped(first + position, self.operand.size - 1), step)
        return part(self._texel((*batch, *place)), vector_lane(TEXEL_CHANNELS), channel)

    def _fetch(self, indices: Shape) -> Expr:
        if self.packed is None:
            array, index = self.operand.read(self.elements, indices, TRUE).arg
        else:
            array, index = self.packed, flatten(indices, self.operand.packed_shape)
        line, size = self.view.line, array.dtype.itemsize
        image = Image(array, Texture(size, line // TEXEL_CHANNELS, self.view.lines, line * size))
        return texel(image, index % line // TEXEL_CHANNELS, index // line)


def texel_operands(fused: Fused) -> list[TexelOperand]:
    return [TexelOperand(fused, factor, bool(side)) for side, factor in enumerate(parts.factors(fused))]


def _whole_lines(index: Dim) -> list[int]:
    """The lengths of line that it steps over whole, shortest first. With those, a texel's place needs no division."""
    strides = [] if isinstance(index, int) else sorted({abs(factor) for factor in index.terms.values()})
    fitting = [line for line in strides if line % LINE_ELEMENTS == 0 and line <= MAX_LINE_ELEMENTS]
    return [line for line in fitting if _stays_in_line(index, line)]


def _stays_in_line(index: Dim, line: int) -> bool:
    assert not isinstance(index, int)
    within = sum((atom.index * factor for atom, factor in index.terms.items() if factor % line), index.constant % line)
    return lower(within) >= 0 and upper(within) < line


def _packed_view(shape: Shape) -> View | None:
    """Several positions share a line if there are too many."""
    positions, depth = capacity(shape[:-1]), upper(shape[-1])
    for together in range(math.ceil(positions / MAX_TEXTURE_SIDE), MAX_LINE_ELEMENTS // depth + 1):
        if positions % together == 0:
            return View(together * depth, positions // together, across=False)
    return None
