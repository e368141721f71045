"""Schedules, which are plain data, and the defaults, which need no search."""

import math
from dataclasses import dataclass

from baregpu.compiler.index import Dim, Var, capacity, stride_of, upper
from baregpu.compiler.tile.expr import TRUE, Expr, Form
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div

GPU_BLOCK = 256
GPU_VECTOR = 4
"""Elements; 128 bits of float32."""
GPU_BUSY_GROUPS = 96
"""About the workgroups that it takes to give each compute unit one."""
GPU_MAX_ITEMS = 1 << 30
MIN_STEPS_PER_THREAD = 4
"""A reduction is not spread thinner than this, since combining the parts costs steps too."""
CPU_TASK_ELEMENTS = 1 << 15
"""Work that is worth handing to another core."""
SMALL_MATRIX = 8


@dataclass(frozen=True)
class LoopSchedule:
    """Each item is a small tile of outputs, which one thread or a team of threads computes."""

    tile: tuple[int, ...]
    """Outputs on each axis in one item, counted in vectors on the vector axis."""
    width: int = 1
    vector_axis: int | None = None
    """An axis of the output, or None for the axis that is reduced."""
    items_per_group: int = 1
    items_per_thread: int = 1
    team: int = 1
    """Threads that share an item's reduction. They are neighbours if the reduced axis is the contiguous one."""

    def extents(self, shape: tuple[Dim, ...]) -> list[int]:
        """Items on each axis."""
        return [ceil_div(upper(size), self.span(axis)) for axis, size in enumerate(shape)]

    def span(self, axis: int) -> int:
        return self.tile[axis] * (self.width if axis == self.vector_axis else 1)


@dataclass(frozen=True)
class MatmulSchedule:
    """A workgroup computes rows x columns outputs, from `depth` steps at a time in shared memory."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    left_along_depth: bool
    right_along_depth: bool
    """Whether the operand is contiguous along the reduced axis, so that neighbouring threads should read along it."""


Schedule = LoopSchedule | MatmulSchedule


def default_schedule(fused: Fused, chip: Chip, vector_bytes: int) -> Schedule:
    """`vector_bytes` is the host's register width, and matters on cpu only."""
    if chip.vendor == "cpu":
        return _cpu_schedule(fused, vector_bytes)
    if fused.is_matmul and not chip.plain_kernels and min(map(upper, (*fused.shape[-2:], fused.depth))) > SMALL_MATRIX:
        return _gpu_matmul(fused)
    return _gpu_loops(fused, chip)


def _power_of_two_above(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def _innermost_axis(fused: Fused) -> int | None:
    return next((axis for axis in reversed(range(len(fused.shape))) if upper(fused.shape[axis]) > 1), None)


def _along_depth(fused: Fused) -> list[tuple[int, bool]]:
    """For each factor of the reduction: the size of the largest array that it reads, and if it does so in order."""
    # Only one vector's steps: a convolution's windows and quantised blocks are in order within short runs.
    step = Var("step", min(upper(fused.depth), GPU_VECTOR) - 1)
    indices = tuple(Var(f"axis{axis}", upper(size) - 1).index for axis, size in enumerate(fused.shape))
    found = []
    for factor in fused.bind(TileKernel("probe", (1, 1, 1), (1, 1, 1))).factors(indices, step.index, TRUE):
        values: dict[Expr, None] = {}
        stack = [factor]
        while stack:
            if (value := stack.pop()) not in values:
                values[value] = None
                stack += value.operands
        loads = [value.arg for value in values if value.op is Form.LOAD]
        found.append(max(((array.size, stride_of(index, step) == 1) for array, index in loads), default=(0, True)))
    return found


def _reduces_rows(fused: Fused) -> bool:
    """Whether vectors and neighbouring threads should run along the reduced axis."""
    if fused.reduction is None:
        return False
    if _innermost_axis(fused) is None:
        return True
    factors = _along_depth(fused)
    if fused.is_matmul:
        return factors[0 if upper(fused.shape[-1]) == 1 else 1][1]
    return factors[0][1]


def _matmul_tile(fused: Fused, rows: int, columns: int) -> tuple[int, ...]:
    """Outputs that share their operands' loads. Other kernels gain nothing from a tile."""
    tile = [1] * len(fused.shape)
    if fused.is_matmul:
        tile[-2:] = min(rows, upper(fused.shape[-2])), min(columns, upper(fused.shape[-1]))
    return tuple(tile)


def _cpu_schedule(fused: Fused, vector_bytes: int) -> LoopSchedule:
    lanes = vector_bytes // max(4, (fused.reduction or fused.value).dtype.itemsize)
    # AVX-512 has 32 registers, and the others have 16 that are worth using.
    registers = 16 if vector_bytes == 64 else 8
    axis = None if _reduces_rows(fused) else _innermost_axis(fused)
    if axis is None:
        width = min(lanes, _power_of_two_above(upper(fused.depth)))
        tile = _matmul_tile(fused, registers // 4, 4)
    else:
        width = min(lanes, _power_of_two_above(upper(fused.shape[axis])))
        tile = _matmul_tile(fused, 4, 1)
        if fused.is_matmul and axis == len(tile) - 1:
            tile = (*tile[:-1], min(registers // max(tile[-2], 2), ceil_div(upper(fused.shape[-1]), width)))
        elif axis == len(tile) - 2:
            tile = (1,) * len(tile)
    items = math.prod(LoopSchedule(tile, width, axis).extents(fused.shape))
    tasks = ceil_div(capacity([*fused.shape, fused.depth]), CPU_TASK_ELEMENTS)
    return LoopSchedule(tile, width, axis, items_per_thread=ceil_div(items, tasks))


def _gpu_width(size: Dim) -> int:
    """Ragged vectors would become one branch for each element."""
    return GPU_VECTOR if isinstance(size, int) and size % GPU_VECTOR == 0 else 1


def _gpu_loops(fused: Fused, chip: Chip) -> LoopSchedule:
    depth = upper(fused.depth)
    if _reduces_rows(fused):
        axis, width = None, _gpu_width(fused.depth)
        columns = min(max(upper(fused.shape[-1]) // GPU_BLOCK, 1), 4) if fused.is_matmul else 1
        tile = _matmul_tile(fused, 4, 1 << columns.bit_length() - 1)
        items = math.prod(LoopSchedule(tile).extents(fused.shape))
        # A team within one wave needs no shared memory; a larger one is for when there are few items.
        largest_team = chip.wave_size if items >= GPU_BUSY_GROUPS else GPU_BLOCK
    else:
        axis = _innermost_axis(fused)
        width = 1 if axis is None else _gpu_width(fused.shape[axis])
        tile = _matmul_tile(fused, 1 if axis == len(fused.shape) - 2 else 4, 1)
        items = math.prod(LoopSchedule(tile, width, axis).extents(fused.shape))
        # Teams make more workgroups; 8 neighbours still read a whole cache line.
        largest_team = min(_power_of_two_above(GPU_BUSY_GROUPS * GPU_BLOCK // items), GPU_BLOCK // min(items, 8))
        largest_team = 1 << largest_team.bit_length() - 1
    steps = depth // width if axis is None else depth
    team = min(_power_of_two_above(steps // MIN_STEPS_PER_THREAD), largest_team)
    items_per_group = min(GPU_BLOCK // team, _power_of_two_above(items))
    return LoopSchedule(tile, width, axis, items_per_group, ceil_div(items * team, GPU_MAX_ITEMS), team)


def _gpu_matmul(fused: Fused) -> MatmulSchedule:
    (_, left), (_, right) = _along_depth(fused)
    rows, columns = map(upper, fused.shape[-2:])
    large = min(rows, columns) >= 128 and capacity(fused.shape) >= 128 * 128 * GPU_BUSY_GROUPS // 2
    if large and (fused.reduction or fused.value).dtype.itemsize <= 4:
        return MatmulSchedule(128, 128, 16, 8, 8, left, right)
    return MatmulSchedule(min(max(_power_of_two_above(rows), 16), 64), 64, 16, 4, 4, left, right)
