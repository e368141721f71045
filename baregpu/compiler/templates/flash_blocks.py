"""What flash attention's forward and backward passes share: their tiles, and the walk over the other side."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from baregpu.compiler.graph.attention import AnyAttention, Operands
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, upper
from baregpu.compiler.templates.attention_operands import Reader, Sizes, operands_of
from baregpu.compiler.templates.flash_products import (
    Held,
    MatrixProducts,
    PlainProducts,
    Products,
    Scores,
    instructions,
    team_for,
)
from baregpu.compiler.templates.flash_softmax import Pairs
from baregpu.compiler.templates.schedule import Schedule, is_power_of_two
from baregpu.compiler.tile.clamp import clamped
from baregpu.compiler.tile.expr import TRUE, Expr, below, constant, load, where
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.matrix import SIDE
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.staging import StagedTile, fill, pipelined
from baregpu.compiler.tile.swizzle import CHUNK_BYTES, Swizzle
from baregpu.core.chips import Chip
from baregpu.core.units import ceil_div

MAX_WIDTH = 256
"""Of a head. A wider one does not fit the registers, and is left to the decomposition."""
NOT_SERVED = f"it serves attention on a GPU with shuffles, for heads up to {MAX_WIDTH} wide"
THREAD_BYTES = 64
"""A thread's share of a row, without matrix instructions."""
MAX_WAVES = 8
MIN_BLOCK, MAX_BLOCK = 4, 128
MAX_THREAD_SCORES = 128


def served(fused: Fused, chip: Chip, callee: type[AnyAttention]) -> Operands | None:
    given = operands_of(fused, callee)
    if given is None or chip.vendor not in ("amd", "nv") or chip.plain_kernels:
        return None
    return given if widest(given) <= MAX_WIDTH else None


def widest(given: Operands) -> int:
    return max(upper(given.key.shape[-1]), upper(given.value.shape[-1]))


def suits_matrices(given: Operands, chip: Chip) -> bool:
    """Rows that are not whole 16-byte chunks are loaded one element at a time, and that sets the pace."""
    whole = all(upper(side.shape[-1]) * side.dtype.itemsize % CHUNK_BYTES == 0 for side in (given.key, given.value))
    return whole and instructions(chip, given.query.dtype) is not None


def is_rdna(chip: Chip) -> bool:
    """Its threads have 256 registers, and its copies to shared memory pass through them."""
    return chip.vendor == "amd" and chip.wave_size == 32


def is_irregular(given: Operands) -> bool:
    """Whether each score needs a load or a random number of its own, which makes large steps long to compile."""
    return given.mask is not None or given.counters is not None


@dataclass(frozen=True)
class BlockSchedule(Schedule):
    """A workgroup holds rows of one side in registers, while blocks of the other pass through shared memory."""

    matrix: bool
    """Whether to use matrix instructions."""
    waves: int
    bands: int
    """Of 16 rows for each wave with matrix instructions, and else of one row for each team of threads."""
    block: int
    step: int
    """Rows of a block whose scores are in registers at once."""
    stages: int
    """Blocks in shared memory."""
    parked: int = 0
    """So many of the operands that it holds lie in shared memory, from the last on. That needs fewer registers."""

    @classmethod
    def plain(cls, chip: Chip, bands: int) -> Self:
        # In a nested loop, these two chips' assembler guards the shuffles with calls, and spills round them.
        block, stages = (MIN_BLOCK, 4) if chip.name in ("sm_86", "sm_89") else (32, 2)
        return cls(matrix=False, waves=4, bands=bands, block=block, step=MIN_BLOCK, stages=stages)

    def team(self, given: Operands) -> int:
        return team_for(widest(given), THREAD_BYTES // given.working.itemsize)

    def height(self, given: Operands, chip: Chip) -> int:
        """The rows that a workgroup holds."""
        return self.waves * self.bands * (SIDE if self.matrix else chip.wave_size // self.team(given))

    def products(self, kernel: TileKernel, given: Operands, chip: Chip) -> Products:
        if self.matrix:
            return MatrixProducts(kernel, chip, given.query.dtype, self.bands, self.step)
        team = self.team(given)
        rows = [kernel.thread() // team * self.bands + band for band in range(self.bands)]
        return PlainProducts(kernel, given.working, team, CHUNK_BYTES // given.working.itemsize, rows, self.step)

    def kernel(self, name: str, chip: Chip, groups: Shape) -> TileKernel:
        return TileKernel(name, (capacity(groups), 1, 1), (self.waves * chip.wave_size, 1, 1))

    def hold(
        self, products: Products, reader: Reader, chip: Chip, name: str, place: Callable[[Dim], Shape], later: int = 0
    ) -> Held:
        """The workgroup's own rows of that operand, after which it holds so many `later` ones."""
        source: Node = getattr(reader.given, name)

        def read(row: Dim, column: Dim) -> Expr:
            return reader.read(source, (*place(row), column))

        if later >= self.parked:
            return products.hold(read, upper(source.shape[-1]))
        shape = (self.height(reader.given, chip), products.padded(upper(source.shape[-1])))
        staged = StagedTile(products.kernel, chip, products.dtype, shape, lambda _, row, column: read(row, column))
        fill(products.kernel, [staged])
        return staged.tile()

    def tile_bytes(self, given: Operands, chip: Chip, rows: int, widths: Iterable[int]) -> int:
        products = self.products(self.kernel("probe", chip, ()), given, chip)
        return rows * sum(map(products.padded, widths)) * products.dtype.itemsize

    @abstractmethod
    def shared_bytes(self, given: Operands, chip: Chip) -> int: ...

    def block_problem(self, given: Operands, chip: Chip, rows: Dim) -> str | None:
        """`rows` is the most that are dealt to workgroups, for each of the batch."""
        if not all(size > 0 and is_power_of_two(size) for size in (self.waves, self.bands, self.block, self.step)):
            return "waves, bands, block and step are powers of two"
        if self.waves > MAX_WAVES or self.bands > 4 or not 1 <= self.stages <= 4:
            return f"there are at most {MAX_WAVES} waves, 4 bands, and 1 to 4 stages"
        if self.matrix and instructions(chip, given.query.dtype) is None:
            return f"attention has no matrix instruction for {given.query.dtype} on {chip.name}"
        if not 0 <= self.parked <= 2 * self.matrix:
            return "at most two operands are parked, and only matrix instructions read those"
        least = SIDE if self.matrix else 1
        if not (least <= self.step <= self.block and MIN_BLOCK <= self.block <= MAX_BLOCK):
            return f"a step has from {least} rows to a whole block, and a block {MIN_BLOCK} to {MAX_BLOCK}"
        if self.bands * self.step > MAX_THREAD_SCORES * (2 if self.matrix else 1):
            return f"a thread holds at most {MAX_THREAD_SCORES} scores"
        if (needed := self.shared_bytes(given, chip)) > chip.max_shared_bytes:
            return f"{needed} bytes of shared memory exceed {chip.max_shared_bytes}"
        if capacity(Sizes.of(given).batch) * ceil_div(upper(rows), self.height(given, chip)) > chip.max_groups_x:
            return "it needs more workgroups than a grid has"
        return None


class Walk:
    """A workgroup's way through `turns` blocks. `first` gives the number of a turn's first row."""

    def __init__(
        self,
        schedule: BlockSchedule,
        products: Products,
        reader: Reader,
        chip: Chip,
        turns: Dim,
        first: Callable[[Dim], Dim],
    ) -> None:
        self.schedule, self.products, self.reader, self.chip = schedule, products, reader, chip
        self.kernel, self.turns, self.first = products.kernel, turns, first
        self.tiles: list[StagedTile] = []
        self._known: dict[tuple[str, tuple[Swizzle, int]], StagedTile] = {}

    def stage(self, name: str, place: Callable[[Dim], Shape], *, mixed: bool) -> StagedTile:
        """The blocks of that operand. A chip that wants two layouts of it gets two tiles."""
        source: Node = getattr(self.reader.given, name)
        products, layout = self.products, self.products.layout(mixed)

        def read(turn: Dim, row: Dim, column: Dim) -> Expr:
            return self.reader.read(source, (*place(self.first(turn) + row), column))

        if (name, layout) not in self._known:
            shape = (self.schedule.block, products.padded(upper(source.shape[-1])))
            options = (self.turns, self.schedule.stages, layout)
            self._known[name, layout] = StagedTile(self.kernel, self.chip, products.dtype, shape, read, *options)
            self.tiles.append(self._known[name, layout])
        return self._known[name, layout]

    @contextlib.contextmanager
    def steps(self) -> Iterator[tuple[Dim, Dim]]:
        """The turn, and the step's first row within its block."""
        steps = self.schedule.block // self.schedule.step
        with pipelined(self.kernel, self.tiles, self.turns) as turn, self.kernel.loop(steps) as step:
            yield turn, step * self.schedule.step

    def masked(self, dots: Scores, pairs: Pairs, last_key: Dim, first_query: Dim) -> Scores:
        """Scaled and masked. Edges cost nothing in a step that lies on none."""
        kernel, reader = self.kernel, self.reader
        edge = below(reader.keys_seen_by_all(first_query), last_key + 1)
        flat = [
            (dot * reader.scale, *pair)
            for each in zip(dots, pairs, strict=True)
            for dot, pair in zip(*each, strict=True)
        ]
        scores = kernel.registers(reader.given.working, len(flat))
        always = edge is TRUE or reader.given.mask is not None
        for slot, (scaled, row, key) in enumerate(flat):
            kernel.store(scores, slot, reader.score(scaled, row, key, self._mask(row, key)) if always else scaled)
        if not always:
            with kernel.when(edge):
                for slot, (_, row, key) in enumerate(flat):
                    kernel.store(scores, slot, reader.score(load(scores, slot), row, key))
        count = len(dots[0])
        return [[load(scores, first + other) for other in range(count)] for first in range(0, len(flat), count)]

    def _mask(self, row: Shape, key: Dim) -> Expr | None:
        """Past an edge it loads the nearest element, since a branch round each load costs time and registers."""
        mask, sizes = self.reader.given.mask, self.reader.sizes
        if mask is None:
            return None
        nearest = (*row[:-1], clamped(row[-1], sizes.queries - 1), clamped(key, sizes.keys - 1))
        found = self.reader.elements.read(mask, nearest, TRUE)
        return where(below(row[-1], sizes.queries), found, constant(0, mask.dtype))
