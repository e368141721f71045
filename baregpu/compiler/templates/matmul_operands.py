"""How wide copies reach a GPU matmul's operands: where they lie, or in a workspace that a launch packs first."""

import math
from typing import NamedTuple

from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import (
    Shape,
    Var,
    capacity,
    flatten,
    known_factor,
    stride_of,
    substitute,
    unflatten,
    upper,
)
from baregpu.compiler.templates import matmul_parts as parts
from baregpu.compiler.templates.schedule import GPU_BLOCK, largest_load
from baregpu.compiler.tile import functions
from baregpu.compiler.tile.expr import TRUE, Expr, Form, address, all_of, below, vector_lane, where
from baregpu.compiler.tile.fused import Elements, Fused, inside
from baregpu.compiler.tile.hopper import LINE_BYTES, TENSOR_ALIGNMENT
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.core.dtypes import DType
from baregpu.core.units import align_up, ceil_div

MAX_PITCH = 1 << 40
SECTOR_BYTES = 32
"""A packing thread writes a whole one."""
WORTH_PACKING = 512
"""A packed element should be used about so many times."""


class Layout(NamedTuple):
    pitch: int
    transposed: bool


class Operand:
    """As [batch, position, step], where a position is a row of the left one or a column of the right."""

    def __init__(self, fused: Fused, node: Node, dtype: DType, is_right: bool, line: int | None = None) -> None:
        """A packed row is a multiple of `line` elements; by default, of what a tensor copy takes."""
        self.fused, self.node, self.is_right = fused, node, is_right
        self.dtype, self.size = dtype, fused.shape[-1 if is_right else -2]
        self.shape = (*fused.shape[:-2], self.size, fused.depth)
        *batch, position, step = (Var(f"axis{axis}", upper(size) - 1) for axis, size in enumerate(self.shape))
        probe = fused.bind(TileKernel("probe", (1, 1, 1), (1, 1, 1)))
        value = self.read(probe, tuple(each.index for each in (*batch, position, step)), TRUE)
        self.layout = self._layout(value, position, step)
        """None if a tensor copy cannot read it where it lies."""
        largest = largest_load(value, step)
        source_bytes = 0 if largest is None else largest[0].size * largest[0].dtype.itemsize
        uses = upper(fused.shape[-2 if is_right else -1])
        self.worth_packing = uses >= WORTH_PACKING and capacity(self.shape) * dtype.itemsize <= source_bytes
        """Not if the copy would be larger than what it is made from, as that of windows or quantised weights."""
        self._runs_across = largest is not None and stride_of(largest[1], position) == 1
        length = self.size if self._runs_across else fused.depth
        self.is_ragged = isinstance(length, int) and length * dtype.itemsize % TENSOR_ALIGNMENT != 0
        """Whether its contiguous runs end within a vector, and so would be loaded in smaller pieces."""
        self.packed_shape = (*self.shape[:-1], align_up(upper(fused.depth), line or LINE_BYTES // dtype.itemsize))
        """Zeros follow the last step."""
        self.workspace = Workspace("right" if is_right else "left", self.dtype, capacity(self.packed_shape))

    def matrix(self, elements: Elements, batch: Shape) -> tuple[Expr, Layout]:
        """The address and layout for tensor copies. Declares the workspace, if there is one."""
        corner = (*batch, 0, 0)
        if self.layout is not None:
            return address(*self.read(elements, corner, TRUE).arg), self.layout
        start = address(elements.kernel.workspace(self.workspace), flatten(corner, self.packed_shape))
        return start, Layout(upper(self.packed_shape[-1]) * self.dtype.itemsize, transposed=False)

    def packing(self) -> TileKernel:
        """Neighbouring threads read neighbouring elements, or runs of them."""
        *batch_shape, size, depth = self.packed_shape
        run, lane = SECTOR_BYTES // self.dtype.itemsize, vector_lane(TENSOR_ALIGNMENT // self.dtype.itemsize)
        order = -1 if self._runs_across else 1
        items = (*batch_shape, *(size, depth // run)[::order])
        name = f"pack_{self.workspace.name}_{self.fused.name}"
        kernel = TileKernel(name, (ceil_div(capacity(items), GPU_BLOCK), 1, 1), (GPU_BLOCK, 1, 1))
        kernel.auxiliary = True
        elements, item = self.fused.bind(kernel), kernel.group() * GPU_BLOCK + kernel.thread()
        packed = kernel.workspace(self.workspace, writable=True)
        indices = unflatten(item, items)
        position, number = indices[-2:][::order]
        with kernel.when(all_of([below(item, capacity(items)), inside((*indices[:-2], position), self.shape)])):
            for first in range(0, run, lane.hi + 1):
                place = (*indices[:-2], position, number * run + first + lane.index)
                valid = below(place[-1], self.fused.depth)
                value = self.read(elements, place, valid)
                kernel.store(packed, flatten(place, self.packed_shape), where(valid, value, value.like(0)))
        return kernel

    def read(self, elements: Elements, indices: Shape, mask: Expr) -> Expr:
        indices = (*indices[:-2], *indices[-2:][:: -1 if self.is_right else 1])
        return functions.convert(elements.read(self.node, indices, mask), self.dtype)

    def _layout(self, value: Expr, position: Var, step: Var) -> Layout | None:
        """The limits are those that the driver API gives for cuTensorMapEncodeTiled."""
        if value.op is not Form.LOAD or value.operands:
            return None
        (array, index), itemsize = value.arg, self.dtype.itemsize
        corner = known_factor(substitute(index, {position: 0, step: 0})) * itemsize
        if array.writable or math.gcd(corner, array.alignment) % TENSOR_ALIGNMENT:
            return None
        for along, across in [(step, position), (position, step)][: 1 + (itemsize == 2)]:
            pitch = (stride_of(index, across) or 0) * itemsize
            fits = (along.hi + 1) * itemsize <= pitch < MAX_PITCH and pitch % TENSOR_ALIGNMENT == 0
            if stride_of(index, along) == 1 and fits:
                return Layout(pitch, transposed=along is position)
        return None


def operands(fused: Fused, dtype: DType) -> list[Operand]:
    return [Operand(fused, factor, dtype, bool(side)) for side, factor in enumerate(parts.factors(fused))]
