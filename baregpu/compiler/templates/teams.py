"""What the templates that are bound by memory share: the width of an access, and combining the parts of a total."""

import math

from baregpu.compiler.graph.node import Kind
from baregpu.compiler.index import Dim, capacity
from baregpu.compiler.ops import Op
from baregpu.compiler.templates.schedule import GPU_VECTOR, power_of_two_above
from baregpu.compiler.tile.expr import Expr, Lane, part
from baregpu.compiler.tile.functions import compute, shuffle
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.units import KIB

GPU_ACCESS_BYTES = 16
NVIDIA_SECTOR_BYTES = 32
"""The least that it fetches. AMD's caches fetch whole lines."""
GPU_LINE_BYTES = 128
GPU_SHARED_BYTES = 32 * KIB
CPU_TASK_ELEMENTS = 1 << 15
"""Work that is worth handing to another core."""


def bulk_itemsize(fused: Fused) -> int:
    """Of the widest dtype among the arrays that make up most of the kernel's traffic."""
    arrays = [fused.value, *(each for each in fused.order if each.op is Kind.PARAMETER and each.arg != "output")]
    largest = max(capacity(each.shape) for each in arrays)
    return max(each.dtype.itemsize for each in arrays if 2 * capacity(each.shape) >= largest)


def gpu_width(size: Dim, itemsize: int) -> int:
    """Elements in an access along an axis. Ragged vectors would become one branch for each element."""
    if not isinstance(size, int) or size % GPU_VECTOR:
        return 1
    return min(max(GPU_ACCESS_BYTES // itemsize, GPU_VECTOR), size & -size)


def team_without_shuffles(steps: int, most: int) -> int:
    """Its parts are added one after another, so there should be about as many as each of them has steps."""
    return min(power_of_two_above(math.isqrt(steps)), most)


def combine_lanes(kernel: TileKernel, op: Op, vector: Expr, lane: Lane) -> Expr:
    while lane.hi:
        half = kernel.lane((lane.hi + 1) // 2)
        low, high = part(vector, lane, half.index), part(vector, lane, half.index + half.hi + 1)
        vector, lane = compute(op, low, high), half
    return vector


def combine_neighbours(op: Op, value: Expr, threads: int, apart: int = 1) -> Expr:
    """Gives each of so many neighbours in a wave the total of them all. The whole wave must get here together."""
    for level in range(threads.bit_length() - 1):
        value = compute(op, value, shuffle(value, apart << level))
    return value
