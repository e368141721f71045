"""Attention's backward pass on cpu, a block of scores at a time. Vectors run along the keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from baregpu.compiler.graph.attention import AttentionBackward
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, flatten, upper
from baregpu.compiler.templates.attention_operands import Sizes, weight
from baregpu.compiler.templates.cpu_attention_blocks import (
    MAX_SPLITS,
    Block,
    BlockSchedule,
    Workgroup,
    cpu_operands,
    fitted_block,
    splits_for,
)
from baregpu.compiler.templates.microkernel import Read
from baregpu.compiler.templates.packing import pieces
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import constant, load
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.core.chips import Chip
from baregpu.core.units import align_up, ceil_div

QUERIES = 64
KEYS = 64


@dataclass(frozen=True)
class CpuAttentionBackwardSchedule(BlockSchedule):
    """A workgroup takes every `splits`-th block of one head's keys past all the queries that see them.

    It adds up its term of the queries' gradient in a workspace, and a second launch sums those terms.
    """

    splits: int = 1

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "CpuAttentionBackwardSchedule | None":
        if (given := cpu_operands(fused, chip, AttentionBackward)) is None:
            return None
        sizes = Sizes.of(given)
        queries, keys, tile = fitted_block(given, (sizes.queries, QUERIES), (sizes.keys, KEYS))
        return cls(queries, keys, tile.rows, tile.vectors, splits_for(capacity(sizes.batch), upper(sizes.keys) // keys))

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if (given := cpu_operands(fused, chip, AttentionBackward)) is None:
            return "it serves attention's backward pass on cpu"
        if not 1 <= self.splits <= MAX_SPLITS:
            return f"the keys are split in 1 to {MAX_SPLITS}"
        return self.block_problem(given, self.queries, self.keys, lines=2 * self.queries + 5 * self.keys)

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator["CpuAttentionBackwardSchedule"]:
        yield replace(self, queries=2 * self.queries)
        yield replace(self, keys=2 * self.keys)
        yield replace(self, splits=2 * self.splits)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        backward = _Backward(fused, self)
        return [backward.build(), _sum_terms(fused, backward.workspace, backward.layout, self.queries)]


class _Backward(Workgroup):
    def __init__(self, fused: Fused, schedule: CpuAttentionBackwardSchedule) -> None:
        super().__init__(fused, (*fused.root.sources[0].shape[:-3], schedule.splits))
        sizes, tile, queries, keys = self.sizes, schedule.tile(self.given), schedule.queries, schedule.keys
        self.schedule, self.tile, self.batch = schedule, tile, self.item[:-1]
        self.query_tile = tile._replace(vectors=min(tile.vectors, ceil_div(sizes.width, self.lanes)))
        """For the one product whose vectors run along the width."""
        columns = align_up(sizes.width, self.query_tile.columns)
        self.layout = (*sizes.batch, schedule.splits, sizes.group, align_up(upper(sizes.queries), tile.rows), columns)
        self.workspace = Workspace("query_gradients", self.dtype, capacity(self.layout))
        self.terms = self.kernel.workspace(self.workspace, writable=True)

        self.width, self.value_width = (align_up(each, tile.rows) for each in (sizes.width, sizes.value_width))
        self.queries, self.gradients = self.block(queries, self.width), self.block(queries, self.value_width)
        self.keys = self.block(keys, columns)
        self.chances, self.slopes = self.block(queries, keys), self.block(queries, keys)
        # These have a column for each key.
        self.turned_keys, self.key_gradients = self.block(self.width, keys), self.block(self.width, keys)
        self.turned_values, self.value_gradients = (
            self.block(self.value_width, keys),
            self.block(self.value_width, keys),
        )

    def terms_from(self, head: Dim, first: Dim) -> Block:
        return Block(self.terms, upper(self.layout[-1]), flatten((*self.item, head, first, 0), self.layout))

    def rows_of(self, source: Node | None, *corner: Dim) -> Read:
        return lambda row, column: self.reader.widened(source, (*self.batch, *corner[:-1], corner[-1] + row, column))

    def build(self) -> TileKernel:
        kernel, schedule, sizes, split = self.kernel, self.schedule, self.sizes, self.item[-1]
        with kernel.when(self.exists):
            with kernel.loop(sizes.group) as head:
                self.fill(self.terms_from(head, 0), pieces(sizes.queries, self.tile.rows) * self.tile.rows, 0)
            with kernel.loop(pieces(pieces(sizes.keys, schedule.keys) - split, schedule.splits)) as turn:
                self.take_keys((turn * schedule.splits + split) * schedule.keys)
        return kernel

    def take_keys(self, start: Dim) -> None:
        kernel, schedule, sizes = self.kernel, self.schedule, self.sizes
        self.fill(self.keys, schedule.keys, self.rows_of(self.given.key, start))
        self.transpose(schedule.keys, sizes.width, self.keys.at, self.put(self.turned_keys))
        values = self.rows_of(self.given.value, start)
        self.transpose(schedule.keys, sizes.value_width, values, self.put(self.turned_values))
        self.fill(self.key_gradients, align_up(self.width, self.lanes), 0)
        self.fill(self.value_gradients, align_up(self.value_width, self.lanes), 0)
        skipped = self.reader.first_query(start) // self.tile.rows * self.tile.rows
        with kernel.loop(sizes.group) as head, kernel.loop(pieces(sizes.queries - skipped, schedule.queries)) as turn:
            self.take_queries(head, skipped + turn * schedule.queries, start)
        self.write(1, self.key_gradients, sizes.width, start)
        self.write(2, self.value_gradients, sizes.value_width, start)

    def take_queries(self, head: Dim, first: Dim, start: Dim) -> None:
        sizes, tile, keys = self.sizes, self.tile, self.schedule.keys
        count = clamped(sizes.queries - first, self.schedule.queries)
        padded, queries = pieces(count, tile.rows) * tile.rows, self.rows_of(self.given.query, head, first)
        self.fill(self.queries, padded, lambda query, column: queries(query, column) * self.reader.scale)
        self.multiply(tile, (count, keys, sizes.width), self.queries.at, self.turned_keys.at, self.chances)
        self.fill(self.gradients, padded, self.rows_of(self.given.gradient, head, first))
        self.multiply(tile, (count, keys, sizes.value_width), self.gradients.at, self.turned_values.at, self.slopes)
        with self.kernel.loop(count) as query:
            self.weigh((*self.batch, head, first + query), query, start)
        for width, left, right, total in (
            (self.value_width, self.gradients, self.chances, self.value_gradients),
            (self.width, self.queries, self.slopes, self.key_gradients),
        ):
            self.multiply(tile, (width, keys, count), left.across, right.at, total, total.at)
        terms, depth = self.terms_from(head, first), clamped(sizes.keys - start, keys)
        self.multiply(self.query_tile, (count, sizes.width, depth), self.slopes.at, self.keys.at, terms, terms.at)

    def weigh(self, row: Shape, query: Dim, start: Dim) -> None:
        """Turns one row of the two products into chances, after dropout, and slopes."""
        reader, given, kept = self.reader, self.given, self.kernel.registers(self.dtype, 3)
        share = constant(1, self.dtype) / reader.read(given.total, row)
        for number, each in enumerate((reader.read(given.peak, row), share, reader.read(given.delta, row))):
            self.kernel.store(kept, number, each)
        peak, share, delta = (load(kept, number) for number in range(3))
        with self.each_vector(self.schedule.keys) as key:
            score = reader.score(self.chances.at(query, key), row, start + key)
            chance = weight(score, peak) * share
            factor = reader.dropped(chance.like(1), row, start + key)
            self.put(self.slopes)(query, key, chance * (self.slopes.at(query, key) * factor - delta))
            self.put(self.chances)(query, key, chance * factor)

    def write(self, number: int, block: Block, width: int, start: Dim) -> None:
        self.transpose(
            width,
            self.schedule.keys,
            block.at,
            lambda key, column, value: self.reader.write(number, (*self.batch, start + key, column), value),
        )


def _sum_terms(fused: Fused, workspace: Workspace, layout: Shape, queries: int) -> TileKernel:
    *heads, length, width = fused.root.sources[0].shape
    group = Workgroup(fused, (*heads, pieces(length, queries)), "sum_")
    kernel, (*batch, head, number) = group.kernel, group.item
    terms, total = kernel.workspace(workspace), kernel.registers(group.dtype, 1, group.lane)
    kernel.auxiliary = True
    with (
        kernel.when(group.exists),
        kernel.loop(clamped(length - number * queries, queries)) as query,
        group.each_vector(width) as column,
    ):
        element = (head, number * queries + query, column)
        kernel.store(total, 0, constant(0, group.dtype))
        with kernel.loop(layout[-4]) as split:
            kernel.store(total, 0, load(total, 0) + load(terms, flatten((*batch, split, *element), layout)))
        group.reader.write(0, (*batch, *element), load(total, 0) * group.reader.scale)
    return kernel
