"""Attention's forward pass on cpu, a block of scores at a time (Dao, FlashAttention-2, 2023).

Vectors run along the queries, so the softmax needs nothing across lanes, and keys and values need no transposition.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from baregpu.compiler.graph.attention import Attention
from baregpu.compiler.index import Dim
from baregpu.compiler.templates.attention_operands import Sizes, settled_peak, settled_total, weight
from baregpu.compiler.templates.cpu_attention_blocks import BlockSchedule, Workgroup, cpu_operands, fitted_block
from baregpu.compiler.templates.packing import pieces
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import Expr, load
from baregpu.compiler.tile.functions import convert
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.maths.floats import at_least
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.units import align_up

QUERIES = 64
KEYS = 64
"""With heads of 64, what one product reads and writes then fits the first cache."""


@dataclass(frozen=True)
class CpuAttentionSchedule(BlockSchedule):
    """A workgroup takes one block of one head's queries past all the keys that they see."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "CpuAttentionSchedule | None":
        if (given := cpu_operands(fused, chip, Attention)) is None:
            return None
        sizes = Sizes.of(given)
        keys, queries, tile = fitted_block(given, (sizes.keys, KEYS), (sizes.queries, QUERIES))
        return cls(queries, keys, tile.rows, tile.vectors)

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if (given := cpu_operands(fused, chip, Attention)) is None:
            return "it serves attention's forward pass on cpu"
        return self.block_problem(given, self.keys, self.queries, lines=2 * (self.queries + self.keys))

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator["CpuAttentionSchedule"]:
        for queries, keys in ((1, 2), (2, 1), (2, 2)):
            yield replace(self, queries=self.queries * queries, keys=self.keys * keys)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        return [_Forward(fused, self).build()]


class _Forward(Workgroup):
    """Every block but those of keys and values is transposed: it has a column for each query."""

    def __init__(self, fused: Fused, schedule: CpuAttentionSchedule) -> None:
        *heads, queries, _ = fused.root.sources[0].shape
        blocks = pieces(queries, schedule.queries)
        super().__init__(fused, (*heads, blocks))
        self.schedule, self.tile = schedule, schedule.tile(self.given)
        # The longest come first, so that the cores finish together.
        self.head, self.first = self.item[:-1], clamped(blocks - 1 - self.item[-1], blocks) * schedule.queries
        self.value_rows = align_up(self.sizes.value_width, self.tile.rows)
        self.queries = self.block(self.sizes.width, schedule.queries)
        self.outputs = self.block(self.value_rows, schedule.queries)
        self.keys, self.values = (self.block(schedule.keys, width) for width in (self.sizes.width, self.value_rows))
        self.scores = self.block(schedule.keys, schedule.queries)
        self.peaks, self.totals, self.fadings = (self.block(1, schedule.queries) for _ in range(3))

    def build(self) -> TileKernel:
        kernel, reader, schedule = self.kernel, self.reader, self.schedule

        def scaled(query: Dim, column: Dim) -> Expr:
            return reader.widened(self.given.query, (*self.head, self.first + query, column)) * reader.scale

        with kernel.when(self.exists):
            self.transpose(schedule.queries, self.sizes.width, scaled, self.put(self.queries))
            self.fill(self.outputs, align_up(self.value_rows, self.lanes), 0)
            self.fill(self.peaks, 1, -math.inf)
            self.fill(self.totals, 1, 0)
            seen = reader.keys_seen_by_any(clamped(self.first + schedule.queries, self.sizes.queries))
            with kernel.loop(pieces(seen, schedule.keys)) as turn:
                self.take_keys(turn * schedule.keys, clamped(seen - turn * schedule.keys, schedule.keys))
            self.finish()
        return kernel

    def take_keys(self, start: Dim, count: Dim) -> None:
        reader, tile, queries, batch = self.reader, self.tile, self.schedule.queries, self.head[:-1]
        padded = pieces(count, tile.rows) * tile.rows
        self.fill(self.keys, padded, lambda key, at: reader.widened(self.given.key, (*batch, start + key, at)))
        self.multiply(tile, (count, queries, self.sizes.width), self.keys.at, self.queries.at, self.scores)
        self.weigh(start, count)
        self.fill(self.values, count, lambda key, at: reader.widened(self.given.value, (*batch, start + key, at)))

        def faded(row: Dim, query: Dim) -> Expr:
            return self.outputs.at(row, query) * self.fadings.at(0, query)

        self.multiply(tile, (self.value_rows, queries, count), self.values.across, self.scores.at, self.outputs, faded)

    def weigh(self, start: Dim, count: Dim) -> None:
        """Turns the scores into weights, relative to the new peaks, and notes how far the earlier ones fade."""
        kernel, reader, scores, masks = self.kernel, self.reader, self.scores, None
        if self.given.mask is not None:
            masks = self.block(self.schedule.keys, self.schedule.queries)

            def mask(query: Dim, key: Dim) -> Expr:
                return convert(reader.read(self.given.mask, (*self.head, self.first + query, start + key)), self.dtype)

            self.transpose(self.schedule.queries, count, mask, self.put(masks))
        peak, total = (kernel.registers(self.dtype, 1, self.lane) for _ in range(2))
        with self.each_vector(self.schedule.queries) as query:
            row = (*self.head, self.first + query)
            kernel.store(peak, 0, self.peaks.at(0, query))
            with kernel.loop(count) as key:
                score = reader.score(scores.at(key, query), row, start + key, mask=masks and masks.at(key, query))
                kernel.store(peak, 0, at_least(load(peak, 0), score))
                self.put(scores)(key, query, score)
            settled = settled_peak(load(peak, 0))
            self.put(self.fadings)(0, query, weight(self.peaks.at(0, query), settled))
            self.put(self.peaks)(0, query, load(peak, 0))
            kernel.store(total, 0, settled.like(0))
            with kernel.loop(count) as key:
                own = weight(scores.at(key, query), settled)
                kernel.store(total, 0, load(total, 0) + own)
                self.put(scores)(key, query, reader.dropped(own, row, start + key))
            earlier = self.totals.at(0, query)
            self.put(self.totals)(0, query, earlier.times_plus(self.fadings.at(0, query), load(total, 0)))

    def finish(self) -> None:
        reader = self.reader
        with self.each_vector(self.schedule.queries) as query:
            self.put(self.totals)(0, query, settled_total(self.totals.at(0, query)))
            reader.write(1, (*self.head, self.first + query), settled_peak(self.peaks.at(0, query)))
            reader.write(2, (*self.head, self.first + query), self.totals.at(0, query))
        self.transpose(
            self.sizes.value_width,
            self.schedule.queries,
            lambda row, query: self.outputs.at(row, query) / self.totals.at(0, query),
            lambda query, column, value: reader.write(0, (*self.head, self.first + query, column), value),
        )
