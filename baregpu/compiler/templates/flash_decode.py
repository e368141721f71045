"""Attention of a few queries to many keys on a GPU. Memory sets its pace, so each key is read once, into registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baregpu.compiler.graph.attention import Attention, Operands
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, capacity, flatten, unflatten, upper
from baregpu.compiler.templates.attention_operands import Reader, Sizes, training_problem
from baregpu.compiler.templates.flash_blocks import NOT_SERVED, served, suits_matrices, widest
from baregpu.compiler.templates.flash_products import PlainProducts, team_for
from baregpu.compiler.templates.flash_softmax import OnlineSoftmax, row_count, row_of, thinned
from baregpu.compiler.templates.flash_splits import MAX_SPLITS, MAX_VECTOR, Part, Splits, Writer, merged, splits_for
from baregpu.compiler.templates.schedule import Schedule, power_of_two_above
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import Expr, all_of, below, constant, load, where
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.swizzle import CHUNK_BYTES
from baregpu.core.chips import Chip
from baregpu.core.units import align_up, ceil_div

MAX_ROWS = 8
"""Queries times the heads of a group. Every thread holds a share of them all."""
LIGHT_ROWS = 4
"""With more, registers run short, and matrix instructions do better."""
MAX_SPAN = 1 << 16
SPAN_BYTES = 512
"""Keys of a split, times the bytes of an element, for each row. The workspace is then under 3% of the traffic."""


@dataclass(frozen=True)
class DecodeSchedule(Schedule):
    """Each team of threads takes `step` keys at a time. The teams are merged in shared memory, and then the splits."""

    threads: int
    step: int
    splits: int
    span: int
    """The keys that a split takes in a row, at least."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> Self | None:
        if (given := served(fused, chip, Attention)) is None:
            return None
        sizes = Sizes.of(given)
        rows = upper(row_count(sizes))
        if rows > LIGHT_ROWS and suits_matrices(given, chip):
            return None
        span = power_of_two_above(rows * SPAN_BYTES // given.key.dtype.itemsize)
        step = 4 if rows <= LIGHT_ROWS and given.counters is None else 2
        found = cls(128, step, splits_for(sizes, capacity(sizes.batch), span), span)
        return None if found.problem(fused, chip) else found

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if (given := served(fused, chip, Attention)) is None:
            return NOT_SERVED
        sizes = Sizes.of(given)
        if (rows := upper(row_count(sizes))) > MAX_ROWS:
            return f"it serves at most {MAX_ROWS} queries for each head of keys"
        if self.threads not in (64, 128, 256, 512) or self.step not in (1, 2, 4, 8):
            return "there are 64, 128, 256 or 512 threads, and a step has 1, 2, 4 or 8 keys"
        if not (1 <= self.splits <= MAX_SPLITS and 1 <= self.span <= MAX_SPAN):
            return f"there are 1 to {MAX_SPLITS} splits, and a span has 1 to {MAX_SPAN} keys"
        if capacity(sizes.batch) * self.splits > chip.max_groups_x:
            return "it needs more workgroups than a grid has"
        team, vector = _team(given)
        needed = self.threads // team * rows * (align_up(sizes.value_width, team * vector) + 2) * given.working.itemsize
        if needed > chip.max_shared_bytes:
            return f"{needed} bytes of shared memory exceed {chip.max_shared_bytes}"
        return training_problem(fused)

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator[Self]:
        yield from (replace(self, threads=threads) for threads in (64, 256))
        yield from (replace(self, step=step) for step in (self.step // 2, 2 * self.step))
        yield replace(self, splits=2 * self.splits, span=self.span // 2)
        if self.splits > 1:
            yield replace(self, splits=self.splits // 2)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        given = served(fused, chip, Attention)
        assert given is not None
        sizes, (team, vector) = Sizes.of(given), _team(given)
        teams, groups = self.threads // team, (*sizes.batch, self.splits)
        block = teams * self.step
        splits = Splits(given, self.splits, align_up(self.span, block))
        kernel = TileKernel(fused.name, (capacity(groups), 1, 1), (self.threads, 1, 1))
        reader = Reader(given, fused.bind(kernel))
        *batch, split = unflatten(kernel.group(), groups)
        writer = Writer(splits, reader, batch, split)
        products = PlainProducts(kernel, given.working, team, vector, list(range(upper(row_count(sizes)))), self.step)

        def fetch(source: Node, keys: Sequence[Dim]) -> list[list[Expr]]:
            def read(key: Dim, column: Dim) -> Expr:
                within = below(column, source.shape[-1])
                return where(
                    within, reader.elements.read(source, (*batch, key, column), within), constant(0, source.dtype)
                )

            return products.fetch(read, keys, upper(source.shape[-1]))

        with kernel.when(all_of([inside(batch, sizes.batch), below(split, splits.busy())])):
            queries = products.hold(
                lambda row, column: reader.read(given.query, (*row_of(sizes, batch, row), column)), sizes.width
            )
            softmax = OnlineSoftmax(products, given.working, sizes.value_width)
            with kernel.loop(splits.turns(split, reader.keys_seen_by_any(sizes.queries), block)) as turn:
                first = splits.first_key(split, turn, block) + kernel.thread() // team
                own = [first + other * teams for other in range(self.step)]
                # Past the end the last key is read again, since a branch round each load would keep them apart.
                nearest = [clamped(key, sizes.keys - 1) for key in own]
                keys, values = fetch(given.key, nearest), fetch(given.value, nearest)
                pairs = [[(row_of(sizes, batch, row), key) for key in own] for row in products.rows]
                scores = [
                    [reader.score(dot * reader.scale, *pair) for dot, pair in zip(*row, strict=True)]
                    for row in zip(products.dots(queries, keys), pairs, strict=True)
                ]
                values = [
                    [where(below(key, sizes.keys), each, each.like(0)) for each in vectors]
                    for key, vectors in zip(own, values, strict=True)
                ]
                products.add(softmax.sums, thinned(reader, softmax.weigh(scores), pairs), values)
            _merge_teams(products, softmax, writer, sizes.value_width)
        return [kernel, *splits.combining(fused)]


def _team(given: Operands) -> tuple[int, int]:
    """The threads that share a key, and the elements that each loads at once."""
    vector = min(CHUNK_BYTES // given.key.dtype.itemsize, MAX_VECTOR)
    return team_for(widest(given), vector), vector


def _merge_teams(products: PlainProducts, softmax: OnlineSoftmax, writer: Writer, width: int) -> None:
    kernel, rows, threads = products.kernel, len(products.rows), products.kernel.block[0]
    shape, pitch = (rows, threads // products.team), products.padded(width)
    sums, peaks, totals = (kernel.shared(products.dtype, capacity(shape) * size) for size in (pitch, 1, 1))
    for number in range(rows):
        place = flatten((number, kernel.thread() // products.team), shape)
        for column, value in products.pieces(softmax.sums, number):
            kernel.store(sums, place * pitch + column, value)
        with kernel.when(below(products.member, 1)):
            for array, value in zip((peaks, totals), softmax.statistics(number), strict=True):
                kernel.store(array, place, value)
    kernel.barrier()
    with kernel.loop(ceil_div(rows * width, threads)) as turn:
        item = turn * threads + kernel.thread()
        row, column = item // width, item % width

        def read(team: Dim) -> Part:
            place = flatten((row, team), shape)
            return load(peaks, place), load(totals, place), load(sums, place * pitch + column)

        with kernel.when(below(item, rows * width)):
            peak, total, value = merged(kernel, products.dtype, shape[1], read)
            writer.write(row, peak, total, [(column, value)], below(column, 1))
