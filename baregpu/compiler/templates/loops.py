"""The template for elementwise kernels, reductions and matrix-vector products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from baregpu.compiler.graph.fusion import FEW_VECTORS
from baregpu.compiler.graph.node import ROUTINES, Kind
from baregpu.compiler.index import Dim, Var, capacity, upper
from baregpu.compiler.ssa.targets import host_vector_bytes
from baregpu.compiler.templates.loop_kernel import LoopKernel, combine_splits
from baregpu.compiler.templates.schedule import (
    GPU_BLOCK,
    GPU_MAX_ITEMS,
    GPU_VECTOR,
    Schedule,
    along_depth,
    has_long_code,
    is_power_of_two,
    largest_loads,
    power_of_two_above,
)
from baregpu.compiler.templates.teams import (
    CPU_TASK_ELEMENTS,
    GPU_SHARED_BYTES,
    bulk_itemsize,
    gpu_width,
    team_without_shuffles,
)
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div

MIN_STEPS_PER_THREAD = 4
"""A reduction is not spread thinner than this, since combining the parts costs steps too."""
MAX_TILE_ELEMENTS = 1024
MAX_WIDTH = 256
MAX_SPLITS = 32
LARGE = 1 << 16
"""Elements. A smaller kernel would take longer to compile with long vectors and unrolling than they could save."""
GPU_FULL_THREADS = 1 << 16
GPU_FULL_GROUPS = 256
"""The largest cards have over a hundred compute units, each of which needs 16 waves or so to hide memory's latency."""
GPU_LOADS_IN_FLIGHT = 4
"""For each thread. With `GPU_FULL_THREADS`, 4 MiB: more than any card's bandwidth times its latency."""
GPU_STREAMING_WAVES = 768
"""Enough for rows that need no decoding, if each thread has twice those loads in flight. Teams can then be smaller."""
MAX_LINES = 8
"""Of a matrix, that share one reading of a vector."""
GPU_TILE_OUTPUTS = 16
GPU_TURN_PRODUCTS = 128
SPLIT_ELEMENTS = 1 << 21
"""From here on, a second launch costs less than an idle half of the card."""
STEPS_PER_PARTIAL_TOTAL = 256
"""Keeps the traffic of a split's totals within a few percent of the whole."""
PACKED_RUN = 32
"""Weights that usually share a scale."""
GAPS = (16, 32, 64)
"""Between the weights that share a byte in ggml's formats."""
CPU_STREAM_STEPS = 256


@dataclass(frozen=True)
class LoopSchedule(Schedule):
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
    unroll: int = 1
    gap: int = 0
    """If not 0, a thread takes vectors in pairs, so many steps apart: the two halves of the same packed bytes."""
    splits: int = 1
    """Workgroups that share an item's reduction. A second launch combines their totals."""

    def extents(self, shape: tuple[Dim, ...]) -> list[int]:
        """Items on each axis."""
        return [ceil_div(upper(size), self.span(axis)) for axis, size in enumerate(shape)]

    def span(self, axis: int) -> int:
        return self.tile[axis] * (self.width if axis == self.vector_axis else 1)

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "LoopSchedule":
        if chip.vendor == "cpu":
            return _cpu_schedule(fused, host_vector_bytes())
        choose = _gpu_along_depth if _reduces_rows(fused, _matrix_side(fused)) else _gpu_across
        schedule = choose(fused, chip)
        if has_long_code(fused.order, chip):
            return replace(schedule, tile=(1,) * len(schedule.tile), width=1, unroll=1, gap=0)
        return schedule

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if fused.root.op in ROUTINES or fused.by_rows:
            return "the kernel has a template of its own"
        if len(self.tile) != len(fused.shape) or self.vector_axis not in (None, *range(len(fused.shape))):
            return f"the output has {len(fused.shape)} axes"
        if min(self.items_per_group, self.items_per_thread, self.unroll, self.splits, *self.tile) < 1:
            return "a count is below 1"
        if self.items_per_thread > max(items := capacity(fused.shape), 1):
            return f"a thread takes at most the {items} items that there are"
        if self.items_per_group * self.team > chip.max_block_threads:
            return f"a workgroup has at most {chip.max_block_threads} threads"
        if self.team > 1 and chip.vendor == "cpu":
            return "this chip's threads cannot share an item"
        if self.width > MAX_WIDTH:
            return f"a vector has at most {MAX_WIDTH} elements"
        if not is_power_of_two(self.width) or not is_power_of_two(self.team):
            return "width and team must be powers of two"
        if math.prod(self.tile) * self.width * self.unroll > MAX_TILE_ELEMENTS:
            return f"a thread takes at most {MAX_TILE_ELEMENTS} elements at once"
        if fused.reduction is None and math.prod(self.tile) * self.team * self.splits > 1:
            return "only a reduction has tiles, teams and splits"
        if self.splits > MAX_SPLITS:
            return f"there are at most {MAX_SPLITS} splits"
        if self.gap:
            run = self.team * self.splits * self.width * self.unroll
            if self.gap < 0 or self.vector_axis is not None or self.gap % self.width or fused.depth % (2 * self.gap):
                return "pairs of whole vectors must tile the reduced axis"
            if run % self.gap:
                return "a turn must take whole runs of pairs"
        return None

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator["LoopSchedule"]:
        if self.width > 1:
            yield replace(self, width=self.width // 2)
        if fused.reduction is not None:
            yield replace(self, unroll=self.unroll * 2)
            yield replace(self, unroll=max(self.unroll // 2, 1), tile=(*self.tile[:-1], 1)[: len(self.tile)])
        if chip.vendor == "cpu":
            yield replace(self, width=self.width * 2)
            yield replace(self, items_per_thread=self.items_per_thread * 4)
            return
        yield replace(self, items_per_group=self.items_per_group * 2)
        yield replace(self, items_per_group=max(self.items_per_group // 2, 1))
        if fused.reduction is not None:
            yield replace(self, team=self.team * 2)
            yield replace(self, team=max(self.team // 2, 1))
            yield replace(self, splits=1 if self.splits > 1 else 4)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        kernel = LoopKernel(fused, self, chip).build()
        return [kernel] if self.splits == 1 else [kernel, combine_splits(fused, self.splits)]


def _innermost_axis(fused: Fused) -> int | None:
    return next((axis for axis in reversed(range(len(fused.shape))) if upper(fused.shape[axis]) > 1), None)


def _matrix_side(fused: Fused, few: int = FEW_VECTORS) -> int:
    """The factor whose reads matter most: the right one, unless that is only a `few` vectors."""
    if not fused.is_matmul:
        return 0
    rows, columns = map(upper, fused.shape[-2:])
    return int(columns > 1 and not columns <= few < rows)


def _reduces_rows(fused: Fused, side: int) -> bool:
    """Whether vectors and neighbouring threads should run along the reduced axis."""
    return fused.reduction is not None and (_innermost_axis(fused) is None or along_depth(fused)[side][1])


def _matmul_tile(fused: Fused, rows: int, columns: int) -> tuple[int, ...]:
    """Outputs that share their operands' loads. Other kernels gain nothing from a tile."""
    tile = [1] * len(fused.shape)
    if fused.is_matmul:
        tile[-2:] = min(rows, upper(fused.shape[-2])), min(columns, upper(fused.shape[-1]))
    return tuple(tile)


def _is_large(fused: Fused) -> bool:
    return capacity([*fused.shape, fused.depth]) >= LARGE


def _packing(fused: Fused, side: int) -> tuple[int, int]:
    """The size of the elements that a factor mostly reads, and after how many steps it reads the same ones, or 0."""
    none = Var("none", 0)
    first = largest_loads(fused, 0, none)[side]
    if first is None:
        return fused.value.dtype.itemsize, 0
    if first[0].dtype.itemsize == 1 and (second := largest_loads(fused, 1, none)[side]) and second[1] != first[1]:
        for gap in GAPS:
            later = None if fused.depth % (2 * gap) else largest_loads(fused, gap, none)[side]
            if later is not None and later[1] == first[1]:
                return 1, gap
    return first[0].dtype.itemsize, 0


def _cpu_schedule(fused: Fused, vector_bytes: int) -> LoopSchedule:
    lanes = vector_bytes // max(4, (fused.reduction or fused.value).dtype.itemsize)
    # AVX-512 has 32 registers, and the others have 16 that are worth using.
    registers = 16 if vector_bytes == 64 else 8
    side, gap, unroll = _matrix_side(fused, few=1), 0, 1
    axis = None if _reduces_rows(fused, side) else _innermost_axis(fused)
    if axis is None:
        width = min(lanes, power_of_two_above(upper(fused.depth)))
        tile = _matmul_tile(fused, registers // 4, 4)
        if fused.is_matmul and _is_large(fused):
            itemsize, gap = _packing(fused, side)
            if itemsize == 1:
                unroll = max((gap or PACKED_RUN) // width, 1)
            elif math.prod(tile) == 4 == tile[side - 2] and upper(fused.depth) >= CPU_STREAM_STEPS:
                # The hardware prefetches one long stream better than four short ones, by a fifth.
                tile = (1,) * len(tile)
                width *= 4 if fused.depth % (4 * width) == 0 else 2
    else:
        width = min(lanes, power_of_two_above(upper(fused.shape[axis])))
        tile = _matmul_tile(fused, 4, 1)
        if fused.is_matmul and axis == len(tile) - 1:
            tile = (*tile[:-1], min(registers // max(tile[-2], 2), ceil_div(upper(fused.shape[-1]), width)))
        else:
            # Down a long column, one cache line at a time would leave the prefetchers idle.
            long = _is_large(fused) and upper(fused.depth) >= CPU_STREAM_STEPS
            lines = max(min(registers // 2, upper(fused.shape[axis]) // (2 * width)), 1) if long else 1
            tile = tuple(lines if each == axis else 1 for each in range(len(tile)))
    items = math.prod(LoopSchedule(tile, width, axis).extents(fused.shape))
    tasks = ceil_div(capacity([*fused.shape, fused.depth]), CPU_TASK_ELEMENTS)
    return LoopSchedule(tile, width, axis, items_per_thread=ceil_div(items, tasks), unroll=unroll, gap=gap)


def _gpu_tile(fused: Fused, side: int, lines: int) -> tuple[int, ...]:
    """All of a few vectors, so that the matrix is read once, by as many of its `lines` as there are registers for."""
    if not fused.is_matmul:
        return _matmul_tile(fused, 1, 1)
    vectors = upper(fused.shape[-1 - side])
    vectors = vectors if vectors <= FEW_VECTORS else GPU_VECTOR
    lines = max(min(lines, GPU_TILE_OUTPUTS // vectors), 1)
    lines = 1 << lines.bit_length() - 1
    return _matmul_tile(fused, *((vectors, lines) if side else (lines, vectors)))


def _gpu_along_depth(fused: Fused, chip: Chip) -> LoopSchedule:
    side, large = _matrix_side(fused), _is_large(fused) and not chip.plain_kernels
    itemsize, gap = _packing(fused, side) if large else (GPU_VECTOR, 0)
    width = gpu_width(fused.depth, itemsize)
    steps = upper(fused.depth) // (width * (2 if gap else 1))
    # Decoding a packed vector is several steps' work.
    useful = min(power_of_two_above(steps // (MIN_STEPS_PER_THREAD if itemsize > 1 else 1)), GPU_BLOCK)
    lines = upper(fused.shape[side - 2]) if fused.is_matmul else 1
    plenty = lines * useful >= GPU_FULL_THREADS * MAX_LINES
    tile = _gpu_tile(fused, side, MAX_LINES if plenty else min(lines // GPU_BLOCK, GPU_LOADS_IN_FLIGHT))
    items = math.prod(LoopSchedule(tile).extents(fused.shape))
    if itemsize > 1 and items >= GPU_FULL_GROUPS:
        # A team within one wave needs no barrier, which short rows would not repay.
        useful = min(useful, max(useful // 2, chip.wave_size))
    threads = GPU_STREAMING_WAVES * chip.wave_size if itemsize > 1 else GPU_FULL_THREADS
    team = max(min(useful, max(power_of_two_above(threads // items), chip.wave_size)), gap // width)
    if not chip.shuffles:
        team = max(min(team, team_without_shuffles(steps, GPU_BLOCK)), gap // width)
    unroll = max(min(2 * GPU_LOADS_IN_FLIGHT // math.prod(tile), steps // team), 1) if large and itemsize > 1 else 1
    unroll = min(unroll, GPU_LOADS_IN_FLIGHT)
    together = min(GPU_BLOCK // team, max(power_of_two_above(items // GPU_FULL_GROUPS), chip.wave_size // team))
    together = min(together, power_of_two_above(items))
    return LoopSchedule(tile, width, None, together, ceil_div(items * team, GPU_MAX_ITEMS), team, unroll, gap)


def _gpu_across(fused: Fused, chip: Chip) -> LoopSchedule:
    """Neighbouring threads take neighbouring outputs."""
    side, depth, large = _matrix_side(fused), upper(fused.depth), _is_large(fused) and not chip.plain_kernels
    matrix_on_left = fused.is_matmul and not side and upper(fused.shape[-2]) > 1
    axis = len(fused.shape) - 2 if matrix_on_left else _innermost_axis(fused)
    gathers = fused.reduction is None and any(each.op in (Kind.PERMUTE, Kind.GATHER) for each in fused.order)
    itemsize = bulk_itemsize(fused) if large and not gathers else GPU_VECTOR
    width = 1 if axis is None else gpu_width(fused.shape[axis], itemsize)
    tile = _gpu_tile(fused, side, 1)
    while math.prod(tile) * width > GPU_TURN_PRODUCTS // 2:
        width //= 2
    items = math.prod(LoopSchedule(tile, width, axis).extents(fused.shape))
    # Teams make more workgroups; 8 neighbours still read a whole cache line. Their totals meet in shared memory.
    wanted = power_of_two_above(GPU_FULL_THREADS // items)
    threads = GPU_BLOCK if fused.reduction is None else _sharing_threads(fused, math.prod(tile) * width)
    team = min(power_of_two_above(depth // MIN_STEPS_PER_THREAD), wanted, threads // power_of_two_above(min(items, 8)))
    splits = 1
    if capacity([*fused.shape, fused.depth]) >= SPLIT_ELEMENTS:
        splits = max(min(wanted // team, depth // (STEPS_PER_PARTIAL_TOTAL * math.prod(tile)), MAX_SPLITS), 1)
    unroll = max(min(GPU_LOADS_IN_FLIGHT, depth // (team * splits)), 1) if large else 1
    unroll = min(unroll, max(GPU_TURN_PRODUCTS // (math.prod(tile) * width), 1))
    together, turns = min(threads // team, power_of_two_above(items)), ceil_div(items * team, GPU_MAX_ITEMS)
    return LoopSchedule(tile, width, axis, together, turns, team, unroll, splits=splits)


def _sharing_threads(fused: Fused, totals: int) -> int:
    """As many as can leave so many totals each in shared memory."""
    assert fused.reduction is not None
    return min(GPU_SHARED_BYTES // power_of_two_above(totals * fused.reduction.dtype.itemsize), GPU_BLOCK)
