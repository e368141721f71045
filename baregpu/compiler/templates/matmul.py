"""The template for a matmul on a GPU: tiles of both operands go through shared memory, ahead of their use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, flatten, substitute, unflatten, upper, variables
from baregpu.compiler.templates import matmul_parts as parts
from baregpu.compiler.templates.matmul_operands import Operand, operands
from baregpu.compiler.templates.matmul_waves import QUAD, THREADS_ACROSS, MatrixWave, ScalarWave, Span
from baregpu.compiler.templates.schedule import (
    GPU_BLOCK,
    GPU_BUSY_GROUPS,
    Schedule,
    along_depth,
    has_long_code,
    is_power_of_two,
    power_of_two_above,
)
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import TRUE, Expr, all_of, below, lanes, load, where
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.matrix import SIDE
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.staging import StagedTile, pipelined
from baregpu.compiler.tile.swizzle import CHUNK_BYTES
from baregpu.core.chips import Chip
from baregpu.core.dtypes import float32
from baregpu.core.units import ceil_div

SMALL_MATRIX = 8
LARGE_TILE, SMALL_TILE = 128, 64
TURN_BYTES = 64
"""Of each row and column in one turn: with less, a load would use only part of the memory sectors that it touches."""
MAX_SIDE = 256
MAX_STAGES = 8
MAX_TOTALS = 128
"""Of one thread, which has 256 registers at most."""


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    """A workgroup computes rows x columns outputs, from `depth` steps at a time, and each of its waves a part."""

    rows: int
    columns: int
    depth: int
    wave_rows: int
    wave_columns: int
    stages: int = 2
    """Buffers in shared memory. More than two help only asynchronous copies."""
    splits: int = 1
    """Workgroups that share one tile's sum."""
    matrix_instructions: bool = False
    packs: bool = False
    """Whether a launch first copies ragged operands of matrix instructions into aligned rows, where that pays."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "MatmulSchedule | None":
        if not _serves(fused, chip) or min(map(upper, (*fused.shape[-2:], fused.depth))) <= SMALL_MATRIX:
            return None
        if has_long_code(fused.order, chip):
            return None
        many = math.prod(parts.tile_counts(fused, LARGE_TILE, LARGE_TILE)) >= GPU_BUSY_GROUPS // 2
        if many and min(map(upper, fused.shape[-2:])) >= LARGE_TILE and _itemsize(fused, chip) <= 4:
            return cls.for_tile(fused, chip, LARGE_TILE, LARGE_TILE)
        return cls.for_tile(fused, chip, min(power_of_two_above(upper(fused.shape[-2])), SMALL_TILE), SMALL_TILE)

    @classmethod
    def for_tile(cls, fused: Fused, chip: Chip, rows: int, columns: int) -> "MatmulSchedule":
        matrix, itemsize = parts.instruction_for(fused, chip) is not None, _itemsize(fused, chip)
        least_rows, least_columns = _least_wave(chip, matrix)
        rows, large = max(rows, least_rows), min(rows, columns) >= LARGE_TILE
        if matrix:
            wave = min(max(rows // 2, least_rows), SMALL_TILE), min(columns // 2, SMALL_TILE)
        else:  # 8 x 8 or 4 x 4 totals for each thread
            wave = least_rows * (1 + large), least_columns * (1 + large)
        depth, stages = TURN_BYTES // (itemsize if matrix else max(itemsize, 4)), 3 if chip.vendor == "nv" else 2
        if matrix and large and chip.wave_size == 64:
            # Waves twice as wide need a tile twice as deep to share its copy. With one buffer, two workgroups fit.
            depth, stages = 2 * depth, 1
        splits = parts.default_splits(fused, math.prod(parts.tile_counts(fused, rows, columns)))
        return cls(rows, columns, depth, *wave, stages, splits, matrix, packs=bool(_to_pack(fused, chip)))

    def alternatives(self, fused: Fused, chip: Chip) -> Iterable[Schedule]:
        tiles = [(64, 64), (128, 64), (128, 128), (256, 128), (128, 256)]
        others = [self.for_tile(fused, chip, *tile) for tile in tiles]
        others += [replace(self, depth=2 * self.depth), replace(self, stages=self.stages % 4 + 1)]
        others += [replace(self, splits=1 if self.splits > 1 else 2), replace(self, packs=False)]
        return [other for other in dict.fromkeys(others) if other != self]

    def threads(self, chip: Chip) -> int:
        return self.rows // self.wave_rows * self.columns // self.wave_columns * chip.wave_size

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if not _serves(fused, chip):
            return "it serves matmuls on a GPU"
        instruction = parts.instruction_for(fused, chip) if self.matrix_instructions else None
        if self.matrix_instructions and instruction is None:
            return f"{chip.name} has no matrix instruction for these operands"
        if self.packs and not self.matrix_instructions:
            return "only the operands of matrix instructions are packed"
        sizes = (self.rows, self.columns, self.depth, self.wave_rows, self.wave_columns)
        if not all(is_power_of_two(size) and size <= MAX_SIDE for size in sizes):
            return f"sizes are powers of two up to {MAX_SIDE}"
        if not (1 <= self.stages <= MAX_STAGES and 1 <= self.splits <= parts.MAX_SPLITS):
            return f"there are 1 to {MAX_STAGES} stages, and 1 to {parts.MAX_SPLITS} splits"
        least_rows, least_columns = _least_wave(chip, self.matrix_instructions)
        if not (least_rows <= self.wave_rows <= self.rows and least_columns <= self.wave_columns <= self.columns):
            return f"a wave's tile is at least {least_rows} x {least_columns}, and at most the workgroup's"
        itemsize = _itemsize(fused, chip, self.matrix_instructions)
        if self.depth < (least := instruction.depth if instruction else max(QUAD, CHUNK_BYTES // itemsize)):
            return f"the depth is at least {least}"
        if self.wave_rows * self.wave_columns > MAX_TOTALS * chip.wave_size:
            return f"a thread has room for {MAX_TOTALS} totals"
        if self.threads(chip) > chip.max_block_threads:
            return f"a workgroup has at most {chip.max_block_threads} threads"
        shared = self.stages * (self.rows + self.columns) * self.depth * itemsize
        if instruction:
            shared = max(shared, self.rows // self.wave_rows * SIDE * self.columns * float32.itemsize)
        if shared > chip.max_shared_bytes:
            return f"{shared} bytes of shared memory exceed {chip.max_shared_bytes}"
        return None

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        packed = _to_pack(fused, chip) if self.packs else {}
        combining = [parts.combine(fused, self.splits)] if self.splits > 1 else []
        return [*(operand.packing() for operand in packed.values()), _products(fused, chip, self, packed), *combining]


def _serves(fused: Fused, chip: Chip) -> bool:
    return chip.vendor != "cpu" and not chip.plain_kernels and fused.is_matmul and not fused.by_rows


def _least_wave(chip: Chip, matrix: bool) -> tuple[int, int]:
    return (SIDE, SIDE) if matrix else (chip.wave_size // THREADS_ACROSS * QUAD, THREADS_ACROSS * QUAD)


def _itemsize(fused: Fused, chip: Chip, matrix: bool = True) -> int:
    """Of the operands in shared memory."""
    assert fused.reduction is not None
    return ((matrix and parts.instruction_for(fused, chip)) or fused.reduction).dtype.itemsize


def _to_pack(fused: Fused, chip: Chip) -> dict[int, Operand]:
    """By side."""
    instruction = parts.instruction_for(fused, chip)
    both = operands(fused, instruction.dtype) if instruction else []
    return {side: operand for side, operand in enumerate(both) if operand.is_ragged and operand.worth_packing}


def _within_edge(position: Dim, size: Dim) -> Dim:
    """The last row or vector in place of those past the edge, unless the edge cuts a vector. It needs no mask."""
    lane = next(iter(lanes(variables(position))), None)
    first, width = (position, 1) if lane is None else (substitute(position, {lane: 0}), lane.hi + 1)
    if below(position, size) is TRUE or not isinstance(size, int) or size % width or upper(position) >> 31:
        return position
    return clamped(first // width, size // width - 1) * width + (position - first)


def _products(fused: Fused, chip: Chip, schedule: MatmulSchedule, packed: dict[int, Operand]) -> TileKernel:
    counts = [schedule.splits, *parts.tile_counts(fused, schedule.rows, schedule.columns)]
    kernel = TileKernel(fused.name, (math.prod(counts), 1, 1), (schedule.threads(chip), 1, 1))
    elements, depth = fused.bind(kernel), schedule.depth
    split, *batch, tile_row, tile_column = parts.tile_place(kernel.group(), counts)
    results = parts.Results(elements, schedule.splits, split)
    corner = tile_row * schedule.rows, tile_column * schedule.columns
    turns = (fused.depth + depth - 1) // depth
    turns = turns if schedule.splits == 1 else ceil_div(upper(turns), schedule.splits)

    sizes, wave_sizes = (schedule.rows, schedule.columns), (schedule.wave_rows, schedule.wave_columns)
    place = unflatten(kernel.thread() // chip.wave_size, [a // b for a, b in zip(sizes, wave_sizes, strict=True)])
    rows, columns = spans = [
        Span(place[side] * wave_sizes[side], wave_sizes[side], not in_order and side not in packed)
        for side, (_, in_order) in enumerate(along_depth(fused))
    ]
    copies = {side: kernel.workspace(operand.workspace) for side, operand in packed.items()}

    def staged(side: int, factor: Node) -> StagedTile:
        order = -1 if spans[side].transposed else 1

        def read(turn: Dim, row: Dim, column: Dim) -> Expr:
            position, step = (row, column)[::order]
            position, step = corner[side] + position, (split * upper(turns) + turn) * depth + step
            # Steps past the end must add zero. Rows and columns past the edge may hold anything.
            if chip.vendor == "amd":  # A mask is a branch there.
                position = _within_edge(position, fused.shape[side - 2])
            valid = below(step, packed[side].packed_shape[-1] if side in packed else fused.depth)
            mask = all_of([valid, below(position, fused.shape[side - 2])])
            if side in packed:
                value = load(copies[side], flatten((*batch, position, step), packed[side].packed_shape), mask)
            else:
                value = elements.read(factor, (*batch, *((step, position) if side else (position, step))), mask)
            return where(valid, value, value.like(0))

        shape = (depth, sizes[side]) if spans[side].transposed else (sizes[side], depth)
        layout = wave.layout(spans[side].transposed)
        return StagedTile(kernel, chip, wave.dtype, shape, read, turns, schedule.stages, layout)

    with kernel.when(inside((*batch, *corner), fused.shape)):
        wave: MatrixWave | ScalarWave
        if schedule.matrix_instructions and (instruction := parts.instruction_for(fused, chip)):
            wave = MatrixWave(kernel, instruction, rows, columns)
        else:
            wave = ScalarWave(kernel, chip, elements.reduction.dtype, rows, columns)
            # With 64 totals a thread needs about 128 registers, and one more would leave room for a single workgroup.
            roomy = math.prod(wave_sizes) * wave.dtype.itemsize <= 64 * float32.itemsize * chip.wave_size
            kernel.resident_groups = 2 if roomy and kernel.block[0] == GPU_BLOCK else 1
        tiles = [staged(side, factor) for side, factor in enumerate(parts.factors(fused))]
        with pipelined(kernel, tiles, turns) as turn:
            wave.multiply([tile.tile(turn) for tile in tiles], depth)
        wave.finish(lambda y, x, total: results.store((*batch, corner[0] + y, corner[1] + x), total), results.width)
    return kernel
