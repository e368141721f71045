"""Copies blocks of a matmul's operands into a cpu workgroup's scratch memory, in the order that they lie in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from baregpu.compiler.graph.node import Kind, Node, topological
from baregpu.compiler.index import (
    Dim,
    Var,
    divisors_of,
    lower,
    stride_of,
    substitute,
    upper,
    variables,
)
from baregpu.compiler.templates.microkernel import Write, vector_lanes
from baregpu.compiler.tile import functions
from baregpu.compiler.tile.expr import TRUE, Array, Computed, Expr, Form, address, below, constant, index_value, where
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.intrinsics import Intrinsic, Passed
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.dtypes import DType, float32, float64, int64, uint64

MaskedRead = Callable[[Dim, Dim, Expr], Expr]
LOADS_BY_STRIDE: dict[int | None, int] = {0: 1, 1: 1, 2: 2}
"""For one vector. Any other stride takes a load for each element."""
PREFETCH = Intrinsic(
    "@llvm.prefetch", ("cpu",), (Passed(uint64, 1, "ptr"), "i32 0", "i32 2", "i32 1"), changes_memory=False
)
"""For reading, into the second-level cache, of data."""


class Axis(NamedTuple):
    run: int | None
    """The length of its innermost part, if it was merged from several: an image's width, say."""
    stride: int | None
    """Within a run."""
    cost: float
    """Loads for each element, with vectors along this axis."""

    @property
    def even_stride(self) -> int | None:
        """The stride, if it holds along the whole axis."""
        return None if self.run else self.stride


class Layout(NamedTuple):
    """How an operand lies in the largest array that it reads. Its breadth is the axis that is not summed."""

    breadth: Axis
    depth: Axis
    plain: bool
    """Whether its elements are just those of the array."""

    @property
    def along_depth(self) -> bool:
        return self.depth.cost < self.breadth.cost

    @property
    def in_place(self) -> bool:
        """Whether a microkernel can take it as its left operand without a copy."""
        return self.plain and self.depth.even_stride == 1


class Span(NamedTuple):
    """One block of an axis."""

    start: Dim
    length: Dim
    run: int | None = None
    """Divides both."""


def least(a: Dim, b: Dim) -> Dim:
    """The lesser, or 0 if that is negative."""
    if min(lower(a), lower(b)) >= 0 and (upper(a - b) <= 0 or lower(a - b) >= 0):
        return a if upper(a - b) <= 0 else b
    value = functions.minimum(index_value(a, int64), index_value(b, int64))
    return Computed(functions.maximum(value, constant(0, int64)), max(min(upper(a), upper(b)), 0)).index


def pieces(count: Dim, size: int) -> Dim:
    return (count + size - 1) // size


def keeps_to_runs(block: int, run: int) -> bool:
    """Whether a block is made of whole runs, or each run of whole blocks."""
    return max(run, block) % min(run, block) == 0


def block_of(number: Dim, block: int, size: Dim, axis: Axis) -> Span:
    run = min(axis.run, block) if axis.run and keeps_to_runs(block, axis.run) else None
    return Span(number * block, least(block, size - number * block), run)


def is_float_matmul(fused: Fused, chip: Chip) -> bool:
    floats = fused.reduction is not None and fused.reduction.dtype in (float32, float64)
    return chip.vendor == "cpu" and fused.is_matmul and not (fused.callee or fused.by_rows) and floats


def reads_windows(fused: Fused) -> bool:
    """Whether the right operand is that of a convolution."""
    return any(each.op is Kind.WINDOW for each in topological(fused.reductions[0].sources[1:]))


@functools.lru_cache(maxsize=8)
def layouts(fused: Fused) -> tuple[Layout, Layout]:
    """Of the left operand and the right."""
    elements = fused.bind(TileKernel("probe", (1, 1, 1), (1, 1, 1)))
    *batch, row, column = (Var(f"axis{axis}", upper(size) - 1) for axis, size in enumerate(fused.shape))
    step, lanes = Var("step", upper(fused.depth) - 1), vector_lanes(elements.reduction.dtype)

    def layout(operand: Node, breadth: Var, indices: Sequence[Var]) -> Layout:
        value = elements.read(operand, tuple(variable.index for variable in (*batch, *indices)), TRUE)
        index = (main_load(value) or (None, 0))[1]
        tested = [each.arg for each in _parts(value) if each.op is Form.NEGATIVE]
        sizes = dict(zip(indices, operand.shape[-2:], strict=True))
        across, along = (_axis(index, tested, variable, sizes[variable], lanes) for variable in (breadth, step))
        return Layout(across, along, value.op is Form.LOAD and not value.operands)

    left, right = elements.reduction.sources
    return layout(left, row, (row, step)), layout(right, column, (step, column))


def main_load(value: Expr) -> tuple[Array, Dim] | None:
    """The largest array that it reads, and where."""
    return max(
        (each.arg for each in _parts(value) if each.op is Form.LOAD), key=lambda found: found[0].size, default=None
    )


def prefetch(kernel: TileKernel, array: Array, index: Dim) -> None:
    """The index may lie outside the array."""
    kernel.run(PREFETCH, address(array, index))


def _parts(root: Expr) -> Iterator[Expr]:
    stack, seen = [root], set()
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            stack += value.operands
            yield value


def _axis(index: Dim, tested: Sequence[Dim], variable: Var, size: Dim, lanes: int) -> Axis:
    """An image's rows may follow one another in memory, and show only in what the padding tests."""
    divisors = (divisor for each in (index, *tested) for divisor in divisors_of(each, variable))
    run = min((divisor for divisor in divisors if size % divisor == 0), default=None)
    within = Var("within", (run or upper(size)) - 1)
    index = substitute(index, {variable: within.index})
    stride = None if variable in variables(index) else stride_of(index, within)  # it stays in a position from data
    length = min(within.hi + 1, lanes)
    return Axis(run, stride, min(LOADS_BY_STRIDE.get(stride, length) / length, 1))


def copy_lines(
    kernel: TileKernel, dtype: DType, lines: Dim, span: Span, padded: Dim, read: MaskedRead, write: Write
) -> None:
    """`write(line, at, read(line, span.start + at))`, and zeros from there to `padded`, rounded up to a vector.

    What is left over from other kernels could be subnormal, which many processors multiply slowly.
    """
    lanes = vector_lanes(dtype)
    lane, whole = kernel.lane(lanes), span.length // lanes
    with kernel.loop(lines) as line:
        with kernel.when(below(span.length, padded)), kernel.loop(least(pieces(padded, lanes) - whole, padded)) as turn:
            write(line, (whole + turn) * lanes + lane.index, constant(0, dtype))
        if span.run:
            _copy_runs(kernel, lanes, line, span, read, write)
            return
        with kernel.loop(whole) as vector:
            at = vector * lanes + lane.index
            write(line, at, read(line, span.start + at, TRUE))
        with kernel.when(below(0, span.length % lanes)):
            at, wanted = whole * lanes + lane.index, below(lane.index, span.length % lanes)
            write(line, at, where(wanted, read(line, span.start + at, wanted), constant(0, dtype)))


def _copy_runs(kernel: TileKernel, lanes: int, line: Dim, span: Span, read: MaskedRead, write: Write) -> None:
    """No vector leaves its run, so that its elements' places stay affine. The last one overlaps its neighbour."""
    assert span.run is not None
    width = vector_within(span.run, lanes)
    lane = kernel.lane(width)
    with kernel.loop(span.length // span.run) as run:
        with kernel.loop(span.run // width) as vector:
            at = run * span.run + vector * width + lane.index
            write(line, at, read(line, span.start + at, TRUE))
        if span.run % width:
            at = (run + 1) * span.run - width + lane.index
            write(line, at, read(line, span.start + at, TRUE))


def vector_within(length: int, lanes: int) -> int:
    return min(1 << length.bit_length() - 1, lanes)
