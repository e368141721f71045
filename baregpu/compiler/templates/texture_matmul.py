"""The template for a matmul or a convolution on Adreno, whose only first-level cache is the texture unit's.

Each thread sums a tile of outputs from texels of both operands. Nothing goes through shared memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baregpu.compiler.index import Shape, capacity, unflatten, upper
from baregpu.compiler.templates import matmul_parts as parts
from baregpu.compiler.templates.matmul import SMALL_MATRIX
from baregpu.compiler.templates.schedule import Schedule, has_long_code, is_power_of_two, power_of_two_above
from baregpu.compiler.templates.texels import TexelReader, texel_operands
from baregpu.compiler.tile.expr import Expr, join, load, nth, vector_lane
from baregpu.compiler.tile.fused import Elements, Fused, inside
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.adreno_image import TEXEL_CHANNELS
from baregpu.core.chips import Chip
from baregpu.core.dtypes import float32

GROUP_THREADS = 128
MAX_SIDE = 16
MAX_TOTALS = 64
"""With their operands, so many fill most of a thread's 192 registers."""
MAX_PACKED_ELEMENTS = 1 << 24
LONG_SUM, FEW_OUTPUTS = 2048, 1 << 13
"""Such a product would leave most of the chip idle, unless its sum is split."""


@dataclass(frozen=True)
class TextureMatmulSchedule(Schedule):
    """A thread computes rows x columns outputs, and a workgroup is `down` x `across` threads."""

    rows: int
    columns: int
    down: int
    across: int

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> Self | None:
        if not _serves(fused, chip) or min(map(upper, (*fused.shape[-2:], fused.depth))) <= SMALL_MATRIX:
            return None
        if upper(fused.depth) >= LONG_SUM and capacity(fused.shape) < FEW_OUTPUTS:
            return None
        for source in texel_operands(fused):
            if source.view is None or (source.packs and source.operand.workspace.size > MAX_PACKED_ELEMENTS):
                return None
        return cls.for_tile(fused, 8, 4)

    @classmethod
    def for_tile(cls, fused: Fused, rows: int, columns: int) -> Self:
        down, across = map(power_of_two_above, parts.tile_counts(fused, rows, columns)[-2:])
        across = min(across, max(MAX_SIDE, GROUP_THREADS // down))
        return cls(rows, columns, min(down, GROUP_THREADS // across), across)

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator[Schedule]:
        yield from (self.for_tile(fused, *tile) for tile in [(4, 4), (4, 8), (8, 8)])
        yield replace(self, down=self.down * 2)
        yield replace(self, down=max(self.down // 2, 1))
        yield replace(self, down=self.down * 4, across=max(self.across // 4, 1))

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if not _serves(fused, chip):
            return "it serves matmuls that sum in float32, on Adreno"
        if not all(map(is_power_of_two, (self.rows, self.columns, self.down, self.across))):
            return "sizes are powers of two"
        if min(self.rows, self.columns) < TEXEL_CHANNELS or self.rows * self.columns > MAX_TOTALS:
            return f"a thread's tile is at least {TEXEL_CHANNELS} each way, and has at most {MAX_TOTALS} totals"
        if self.down * self.across > chip.max_block_threads:
            return f"a workgroup has at most {chip.max_block_threads} threads"
        return "an operand fits no image" if any(each.view is None for each in texel_operands(fused)) else None

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        sources = texel_operands(fused)
        counts = parts.tile_counts(fused, self.rows * self.down, self.columns * self.across)
        kernel = TileKernel(fused.name, (math.prod(counts), 1, 1), (self.down * self.across, 1, 1))
        elements = fused.bind(kernel)
        left, right = (TexelReader(source, elements) for source in sources)
        *outer, tile_row, tile_column = parts.tile_place(kernel.group(), counts)
        down, across = unflatten(kernel.thread(), (self.down, self.across))
        batch = tuple(outer)
        row, column = (tile_row * self.down + down) * self.rows, (tile_column * self.across + across) * self.columns
        places = [(y, x) for y in range(self.rows) for x in range(self.columns)]
        turns = (fused.depth + TEXEL_CHANNELS - 1) // TEXEL_CHANNELS
        run = math.gcd(turns, *left.view.runs, *right.view.runs) if isinstance(turns, int) else 1

        with kernel.when(inside((*batch, row, column), fused.shape)):
            totals = kernel.zeros(float32, len(places))
            with kernel.loop(turns // run) as lap, kernel.loop(run) as turn:
                step = (lap * run + turn) * TEXEL_CHANNELS
                for offset in range(TEXEL_CHANNELS):
                    lefts = [left.element(batch, row, y, step, offset) for y in range(self.rows)]
                    rights = [right.element(batch, column, x, step, offset) for x in range(self.columns)]
                    for slot, (y, x) in enumerate(places):
                        kernel.store(totals, slot, lefts[y].times_plus(rights[x], load(totals, slot)))
            finish = self._finish_in_turn if has_long_code(fused.order, chip) else self._finish_at_once
            finish(elements, (*batch, row, column), [load(totals, slot) for slot in range(len(places))])
        return [*(source.operand.packing() for source in sources if source.packs), kernel]

    def _finish_at_once(self, elements: Elements, corner: Shape, totals: Sequence[Expr]) -> None:
        *batch, row, column = corner
        width = min(parts.Results(elements, 1, 0).width, self.columns)
        lane = vector_lane(width)
        for slot in range(0, len(totals), width):
            y, x = divmod(slot, self.columns)
            elements.finish((*batch, row + y, column + x + lane.index), join(totals[slot : slot + width], lane))

    def _finish_in_turn(self, elements: Elements, corner: Shape, totals: Sequence[Expr]) -> None:
        *batch, row, column = corner
        kernel = elements.kernel
        with kernel.loop(self.rows) as y:
            line = [kernel.kept(nth(y, totals[x :: self.columns])) for x in range(self.columns)]
            with kernel.loop(self.columns) as x:
                elements.finish((*batch, row + y, column + x), nth(x, line))


def _serves(fused: Fused, chip: Chip) -> bool:
    sums_floats = fused.reduction is not None and fused.reduction.dtype is float32
    return chip.vendor == "qcom" and fused.is_matmul and not fused.by_rows and sums_floats
