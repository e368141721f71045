"""Flash attention's backward pass on a GPU. It computes the weights again, and needs no atomics, so it repeats exactly.

One launch holds queries and walks over the keys. The next holds keys, and walks over the queries of the whole group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baregpu.compiler.graph.attention import AttentionBackward, Operands
from baregpu.compiler.index import Dim, Shape, capacity, flatten, unflatten, upper
from baregpu.compiler.templates.attention_operands import Reader, Sizes, settled_total
from baregpu.compiler.templates.flash_blocks import (
    NOT_SERVED,
    BlockSchedule,
    Walk,
    is_irregular,
    is_rdna,
    served,
    suits_matrices,
    widest,
)
from baregpu.compiler.templates.flash_products import Held, Products, Scores
from baregpu.compiler.templates.flash_softmax import Pairs, row_count, row_of, thinned, weight
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import Array, Expr, all_of, below, load
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.compiler.tile.staging import StagedTile
from baregpu.compiler.tile.swizzle import CHUNK_BYTES, LINE_CHUNKS, Swizzle
from baregpu.core.chips import Chip
from baregpu.core.units import align_up, ceil_div

QUERY, KEY, VALUE = range(3)
"""The results."""
PEAK, SHARE, DELTA = STATISTICS = range(3)
"""Of a query. Its share is the reciprocal of its total."""

Statistics = Sequence[Sequence[Sequence[Expr]]]
"""For each score, those of its query."""


@dataclass(frozen=True)
class FlashBackwardSchedule(BlockSchedule):
    apart: bool = False
    """Whether the gradients of keys and of values get a launch each, which needs fewer registers."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> Self | None:
        if (given := served(fused, chip, AttentionBackward)) is None:
            return None
        narrow = widest(given) <= 64
        if suits_matrices(given, chip):
            # RDNA3's operands take twice the registers, since both halves of a wave hold them.
            doubled = chip.name == "gfx1100"
            step = 32 if narrow and not (doubled or is_irregular(given)) else 16
            found = cls(True, 4, 1, 64 if narrow else 32, step, 2 if chip.vendor == "nv" else 1)
            wide = widest(given) > 128
            found = replace(found, apart=wide or (is_rdna(chip) and not narrow), parked=int(wide or doubled))
        else:
            found = cls.plain(chip, 1 if is_irregular(given) else 2)
        while found.shared_bytes(given, chip) > chip.max_shared_bytes // 2 and found.block > found.step:
            found = replace(found, block=found.block // 2)
        return found if found.shared_bytes(given, chip) <= chip.max_shared_bytes else replace(found, parked=0)

    def shared_bytes(self, given: Operands, chip: Chip) -> int:
        products = self.products(self.kernel("probe", chip, ()), given, chip)
        layouts = len({products.layout(mixed) for mixed in (False, True)})
        statistics = self.stages * len(STATISTICS) * self.block * given.working.itemsize
        widths = Sizes.of(given).value_width, Sizes.of(given).width
        blocks = self.tile_bytes(given, chip, layouts * self.stages * self.block, widths)
        parked = self.tile_bytes(given, chip, self.height(given, chip), widths[: self.parked])
        padding = 2 * CHUNK_BYTES * LINE_CHUNKS
        return blocks + statistics + parked + padding

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if (given := served(fused, chip, AttentionBackward)) is None:
            return NOT_SERVED
        sizes = Sizes.of(given)
        return self.block_problem(given, chip, max(upper(row_count(sizes)), upper(sizes.keys)))

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator[Self]:
        yield replace(self, apart=not self.apart)
        yield replace(self, waves=8 if self.waves == 4 else 4)
        yield replace(self, block=2 * self.block)
        yield replace(self, block=max(self.block, 2 * self.step), step=2 * self.step)
        yield replace(self, stages=self.stages % 2 + 1)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        given = served(fused, chip, AttentionBackward)
        assert given is not None
        by_key = [(KEY,), (VALUE,)] if self.apart else [(KEY, VALUE)]
        return [_Pass(self, fused, chip, given, results).build() for results in [(QUERY,), *by_key]]


class _Pass:
    """The launch that gives some of the results."""

    def __init__(
        self, schedule: FlashBackwardSchedule, fused: Fused, chip: Chip, given: Operands, results: Sequence[int]
    ) -> None:
        self.schedule, self.chip, self.given, self.results = schedule, chip, given, results
        self.sizes = sizes = Sizes.of(given)
        self.height, self.rows = schedule.height(given, chip), row_count(sizes)
        self.held = self.rows if QUERY in results else sizes.keys
        tiles = ceil_div(upper(self.held), self.height)
        name = "_".join([fused.name, *(("query", "key", "value")[result] for result in results)])
        self.kernel = kernel = schedule.kernel(name, chip, (*sizes.batch, tiles))
        kernel.auxiliary = KEY not in results
        self.reader = Reader(given, fused.bind(kernel))
        self.products: Products = schedule.products(kernel, given, chip)
        *self.batch, tile = unflatten(kernel.group(), (*sizes.batch, tiles))
        # Those with the most to do start first: the last queries, and the first keys.
        self.top = (tiles - 1 - tile if QUERY in results else tile) * self.height
        # The first launch leaves the statistics in the order in which the next one walks, so that it can copy them.
        self.chunk = CHUNK_BYTES // given.working.itemsize
        self.layout = (*sizes.batch, len(STATISTICS), align_up(upper(self.rows), max(self.height, self.chunk)))
        workspace = Workspace("statistics", given.working, capacity(self.layout))
        self.statistics = kernel.workspace(workspace, writable=QUERY in results)

    def build(self) -> TileKernel:
        with self.kernel.when(all_of([inside(self.batch, self.sizes.batch), below(self.top, self.held)])):
            if QUERY in self.results:
                self.hold_queries()
            else:
                self.hold_keys()
        return self.kernel

    def by_row(self, number: Dim) -> Shape:
        return row_of(self.sizes, self.batch, number)

    def by_key(self, number: Dim) -> Shape:
        return (*self.batch, number)

    def own(self, row: Dim) -> Shape:
        return (self.by_row if QUERY in self.results else self.by_key)(self.top + row)

    def hold(self, name: str, later: int = 0) -> Held:
        return self.schedule.hold(self.products, self.reader, self.chip, name, self.own, later)

    def hold_queries(self) -> None:
        products, reader, sizes, block = self.products, self.reader, self.sizes, self.schedule.block
        queries, gradients = self.hold("query", later=1), self.hold("gradient")
        statistics = [[self.pass_on_statistics(row)] * len(products.others) for row in products.rows]
        totals = products.totals(sizes.width)
        end = reader.keys_seen_by_any((self.top + self.height - 1) // sizes.group + 1)
        walk = Walk(self.schedule, products, reader, self.chip, (end + block - 1) // block, lambda turn: turn * block)
        keys, values = (walk.stage(name, self.by_key, mixed=False) for name in ("key", "value"))
        mixed = walk.stage("key", self.by_key, mixed=True)
        with walk.steps() as (turn, first):
            start = walk.first(turn) + first
            pairs = [[(self.own(row), start + other) for other in products.others] for row in products.rows]
            dots = products.scores(queries, keys.tile(turn), first)
            scores = walk.masked(dots, pairs, start + self.schedule.step - 1, self.top // sizes.group)
            chances = self.chances(scores, statistics)
            slopes = self.slopes(chances, products.scores(gradients, values.tile(turn), first), pairs, statistics)
            products.mix(totals, slopes, mixed.tile(turn), first)
        self.write(QUERY, totals)

    def pass_on_statistics(self, row: Dim) -> list[Expr]:
        kernel, given = self.kernel, self.given
        peak, total, delta = (self.reader.read(each, self.own(row)) for each in (given.peak, given.total, given.delta))
        found = [kernel.kept(each) for each in (peak, total.like(1) / settled_total(total), delta)]
        with kernel.when(below(self.products.member, 1)):
            for number, value in enumerate(found):
                kernel.store(self.statistics, flatten((*self.batch, number, self.top + row), self.layout), value)
        return found

    def hold_keys(self) -> None:
        products, reader, sizes, block = self.products, self.reader, self.sizes, self.schedule.block
        keys, values = self.hold("key", later=1), self.hold("value") if KEY in self.results else []
        totals = {each: products.totals(sizes.width if each == KEY else sizes.value_width) for each in self.results}
        blocks, skipped = (self.rows + block - 1) // block, reader.first_query(self.top) * sizes.group // block
        turns = clamped(blocks - skipped, blocks)
        walk = Walk(self.schedule, products, reader, self.chip, turns, lambda turn: (skipped + turn) * block)
        queries = walk.stage("query", self.by_row, mixed=False)
        gradients = walk.stage("gradient", self.by_row, mixed=False) if KEY in totals else None
        mixed = {each: walk.stage("query" if each == KEY else "gradient", self.by_row, mixed=True) for each in totals}
        staged = self.stage_statistics(walk)
        with walk.steps() as (turn, first):
            start, tile = walk.first(turn) + first, staged.tile(turn)
            pairs = [
                [(self.by_row(start + other), self.top + row) for other in products.others] for row in products.rows
            ]
            statistics = [
                [
                    [load(tile.array, tile.index(number, first + other)) for number in STATISTICS]
                    for other in products.others
                ]
            ] * len(products.rows)
            dots = products.scores(keys, queries.tile(turn), first)
            chances = self.chances(
                walk.masked(dots, pairs, self.top + self.height - 1, start // sizes.group), statistics
            )
            if VALUE in totals:
                products.mix(totals[VALUE], thinned(reader, chances, pairs), mixed[VALUE].tile(turn), first)
            if gradients is not None:
                slopes = self.slopes(chances, products.scores(values, gradients.tile(turn), first), pairs, statistics)
                products.mix(totals[KEY], slopes, mixed[KEY].tile(turn), first)
        for result, each in totals.items():
            self.write(result, each)

    def stage_statistics(self, walk: Walk) -> StagedTile:
        """A row beyond the last has a query and a gradient of zeros, and so adds nothing."""

        def read(turn: Dim, number: Dim, row: Dim) -> Expr:
            row += walk.first(turn)
            written = below(row // self.chunk * self.chunk if self.height >= self.chunk else row, self.rows)
            return load(self.statistics, flatten((*self.batch, number, row), self.layout), written)

        shape, options = (len(STATISTICS), self.schedule.block), (walk.turns, self.schedule.stages, (Swizzle.NONE, 1))
        walk.tiles.append(StagedTile(self.kernel, self.chip, self.given.working, shape, read, *options))
        return walk.tiles[-1]

    def chances(self, scores: Scores, statistics: Statistics) -> Scores:
        return [
            [self.kernel.kept(weight(score, own[PEAK]) * own[SHARE]) for score, own in zip(*row, strict=True)]
            for row in zip(scores, statistics, strict=True)
        ]

    def slopes(self, chances: Scores, pulls: Scores, pairs: Pairs, statistics: Statistics) -> Scores:
        """The gradients of the scores."""
        return [
            [chance * (self.reader.gained(pull) - own[DELTA]) for chance, pull, own in zip(*row, strict=True)]
            for row in zip(chances, thinned(self.reader, pulls, pairs), statistics, strict=True)
        ]

    def write(self, result: int, totals: Array) -> None:
        for number, row in enumerate(self.products.rows):
            with self.kernel.when(below(self.top + row, self.held)):
                for column, value in self.products.pieces(totals, number):
                    scaled = self.reader.gained(value) if result == VALUE else value * self.reader.scale
                    self.reader.write(result, (*self.own(row), column), scaled)
