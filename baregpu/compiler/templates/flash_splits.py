"""Splitting attention's keys among a GPU's workgroups, and merging what those find."""

import math
from collections.abc import Callable, Iterable, Sequence

from baregpu.compiler.graph.attention import Operands
from baregpu.compiler.index import Dim, Shape, capacity, flatten, unflatten, upper
from baregpu.compiler.templates.attention_operands import Reader, Sizes, settled_peak, settled_total
from baregpu.compiler.templates.flash_softmax import greater, row_count, row_of, weight
from baregpu.compiler.templates.schedule import GPU_BLOCK, GPU_BUSY_GROUPS
from baregpu.compiler.tile import functions
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import Expr, all_of, below, constant, load
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel, Workspace
from baregpu.core.dtypes import DType
from baregpu.core.units import align_up, ceil_div

MERGING_TEAM = 8
"""Threads that share the splits of one element, if there are more splits than this."""
MAX_VECTOR = 8
MAX_SPLITS = 256
SPLIT_GROUPS = 4 * GPU_BUSY_GROUPS
"""Workgroups that keep enough loads in flight to use all of the memory's bandwidth."""

Part = tuple[Expr, Expr, Expr]
"""What some of a row's keys give: their peak, the total of their weights, and a weighted sum of their values."""


def splits_for(sizes: Sizes, groups: int, span: int) -> int:
    """`groups` is the workgroups that there are without splitting. There are few in all, which bounds the workspace."""
    return min(ceil_div(upper(sizes.keys), span), ceil_div(SPLIT_GROUPS, groups), MAX_SPLITS)


def merged(kernel: TileKernel, dtype: DType, count: Dim, read: Callable[[Dim], Part], team: int = 1) -> Part:
    """One part from `count` of them. Every thread of a team of neighbours gets it."""
    state, member = kernel.zeros(dtype, 3), kernel.thread() % team
    kernel.store(state, 0, constant(-math.inf, dtype))
    peak, total, value = (load(state, slot) for slot in range(3))

    def take(other: Part) -> None:
        highest = greater(peak, other[0])
        own, theirs = (weight(each, settled_peak(highest)) for each in (peak, other[0]))
        found = [
            kernel.kept(each) for each in (highest, total * own + other[1] * theirs, value * own + other[2] * theirs)
        ]
        for slot, each in enumerate(found):
            kernel.store(state, slot, each)

    with kernel.loop((count - member + team - 1) // team) as turn:
        take(read(turn * team + member))
    for level in range(team.bit_length() - 1):
        a, b, c = (functions.shuffle(each, 1 << level) for each in (peak, total, value))
        take((a, b, c))
    return peak, total, value


class Splits:
    """The keys are dealt to `count` workgroups in turn, `span` at a time. A short cache leaves the later ones idle."""

    def __init__(self, given: Operands, count: int, span: int) -> None:
        self.given, self.sizes, self.count, self.span = given, Sizes.of(given), count, span
        self.shape = (*self.sizes.batch, row_count(self.sizes), count)
        self.pitch = align_up(self.sizes.value_width, MAX_VECTOR)
        self.workspaces = [
            Workspace(name, given.working, capacity(self.shape) * size)
            for name, size in (("statistics", 2), ("sums", self.pitch))
        ]

    def busy(self) -> Dim:
        return 1 if self.count == 1 else clamped((self.sizes.keys + self.span - 1) // self.span, self.count)

    def turns(self, split: Dim, end: Dim, block: int) -> Dim:
        """How many blocks of the keys before `end` this split takes."""
        blocks, run = (end + block - 1) // block, self.span // block
        if self.count == 1:
            return blocks
        if upper(blocks) <= run * self.count:
            return clamped(blocks - split * run, run)
        return blocks // (run * self.count) * run + clamped(blocks % (run * self.count) - split * run, run)

    def first_key(self, split: Dim, turn: Dim, block: int) -> Dim:
        run = self.span // block
        return (turn // run * self.count + split) * self.span + turn % run * block

    def combining(self, fused: Fused) -> list[TileKernel]:
        """The launch that merges the splits, if there are several."""
        if self.count == 1:
            return []
        team = MERGING_TEAM if self.count > MERGING_TEAM else 1
        shape = (*self.shape[:-1], self.sizes.value_width)
        groups = ceil_div(capacity(shape) * team, GPU_BLOCK)
        kernel = TileKernel(f"combine_{fused.name}", (groups, 1, 1), (GPU_BLOCK, 1, 1))
        kernel.auxiliary = True
        reader = Reader(self.given, fused.bind(kernel))
        statistics, sums = (kernel.workspace(each) for each in self.workspaces)
        item = (kernel.group() * GPU_BLOCK + kernel.thread()) // team
        *batch, row, column = indices = unflatten(item, shape)
        wanted = all_of([below(item, capacity(shape)), inside(indices, shape)])

        def read(split: Dim) -> Part:
            place = flatten((*batch, row, split), self.shape)
            peak, total = (load(statistics, 2 * place + number, wanted) for number in range(2))
            return peak, total, load(sums, place * self.pitch + column, wanted)

        peak, total, value = merged(kernel, self.given.working, self.busy(), read, team)
        with kernel.when(all_of([wanted, below(kernel.thread() % team, 1)])):
            _finish(reader, row_of(self.sizes, batch, row), peak, total, [(column, value)], below(column, 1))
        return [kernel]


class Writer:
    """Stores what a split found: in the workspaces, or as the results if it is the only one."""

    def __init__(self, splits: Splits, reader: Reader, batch: Sequence[Dim], split: Dim) -> None:
        self.splits, self.reader, self.batch, self.split = splits, reader, batch, split
        self.kernel = reader.elements.kernel
        self.arrays = [self.kernel.workspace(each, writable=True) for each in splits.workspaces if splits.count > 1]

    def write(self, row: Dim, peak: Expr, total: Expr, pieces: Iterable[tuple[Dim, Expr]], leads: Expr) -> None:
        """`leads` holds in one of the threads that have pieces of the row."""
        kernel, splits = self.kernel, self.splits
        with kernel.when(below(row, row_count(splits.sizes))):
            if not self.arrays:
                _finish(self.reader, row_of(splits.sizes, self.batch, row), peak, total, pieces, leads)
                return
            (statistics, sums), place = self.arrays, flatten((*self.batch, row, self.split), splits.shape)
            for column, value in pieces:
                kernel.store(sums, place * splits.pitch + column, value, below(column, splits.pitch))
            with kernel.when(leads):
                kernel.store(statistics, 2 * place, peak)
                kernel.store(statistics, 2 * place + 1, total)


def _finish(
    reader: Reader, row: Shape, peak: Expr, total: Expr, pieces: Iterable[tuple[Dim, Expr]], leads: Expr
) -> None:
    kernel, total = reader.elements.kernel, settled_total(total)
    share = kernel.kept(reader.gained(total.like(1)) / total)
    for column, value in pieces:
        reader.write(0, (*row, column), value * share)
    with kernel.when(leads):
        reader.write(1, row, settled_peak(peak))
        reader.write(2, row, total)
