"""The template for softmax, norms, and all else that makes several passes over each row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from baregpu.compiler.index import capacity, upper
from baregpu.compiler.ssa.targets import host_vector_bytes
from baregpu.compiler.templates.passes import NOWHERE, REGISTERS, SHARED, Passes
from baregpu.compiler.templates.row_kernel import RowKernel
from baregpu.compiler.templates.schedule import (
    GPU_BLOCK,
    GPU_BUSY_GROUPS,
    GPU_MAX_ITEMS,
    Schedule,
    has_long_code,
    is_power_of_two,
    power_of_two_above,
)
from baregpu.compiler.templates.teams import (
    CPU_TASK_ELEMENTS,
    GPU_LINE_BYTES,
    GPU_SHARED_BYTES,
    NVIDIA_SECTOR_BYTES,
    bulk_itemsize,
    gpu_width,
    team_without_shuffles,
)
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.units import KIB, ceil_div

ELEMENTS_PER_THREAD = 16
HELD_WORDS = 32
"""Half the registers that a thread of NVIDIA's largest workgroup has."""
CROWDED_WORDS = 100
"""Of the 128 that it has in a workgroup of half that size. So a row of GPT-2's logits just fits."""
MAX_HELD_WORDS = 128
CPU_SCRATCH_BYTES = 256 * KIB
"""Stays in the second-level cache."""
MAX_UNROLLED_OPERATIONS = 2048
"""Bounds the time to compile: a row in registers has code of its own for each element."""
UNROLL = 4
MAX_TURN_ELEMENTS = 256
CPU_LINES_ACROSS = 8
"""Of spaced rows. Shorter runs of memory would leave the prefetchers idle."""
GPU_TOTALS_BYTES = 16 * KIB
"""What the rows leave of the shared memory that every chip has."""
GPU_MAX_ACROSS = 8
"""Rows in one vector, each of which has totals of its own."""


@dataclass(frozen=True)
class RowSchedule(Schedule):
    """A team of neighbouring threads takes a row, and goes over it once for each level of reductions.

    Where the rows are spaced, a vector has one element of each of `width` rows, which count as one row below.
    """

    width: int = 1
    team: int = 1
    keep: str = NOWHERE
    """Where values wait for a later pass: in registers, in shared memory, or nowhere, to be computed again."""
    unroll: int = 1
    """Vectors that a thread takes in one turn of a pass. With the row in registers, it takes them all."""
    rows_per_group: int = 1
    rows_per_team: int = 1
    abreast: int = 1
    """Teams whose threads alternate, so that neighbouring threads take neighbouring rows."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> "RowSchedule | None":
        if not fused.by_rows:
            return None
        return _cpu_schedule(fused, chip) if chip.vendor == "cpu" else _gpu_schedule(fused, chip)

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if not fused.by_rows:
            return "the kernel does not make several passes over its rows"
        if self.keep not in (REGISTERS, SHARED, NOWHERE):
            return f"keep is one of {REGISTERS}, {SHARED} and {NOWHERE}"
        if not all(map(is_power_of_two, (self.width, self.team, self.abreast))):
            return "width, team and abreast must be powers of two"
        if min(self.unroll, self.rows_per_group, self.rows_per_team) < 1:
            return "a count is below 1"
        if self.rows_per_team > max(rows := Passes(fused).rows, 1):
            return f"a team takes at most the {rows} rows that there are"
        if self.rows_per_group * self.team > chip.max_block_threads:
            return f"a workgroup has at most {chip.max_block_threads} threads"
        if self.width * self.unroll > MAX_TURN_ELEMENTS:
            return f"a thread takes at most {MAX_TURN_ELEMENTS} elements in one turn"
        if self.team > 1 and (chip.vendor == "cpu" or chip.plain_kernels):
            return "this chip's threads cannot share a row"
        if self.abreast > chip.wave_size or self.rows_per_group % self.abreast:
            return "the teams abreast must fit a wave, and divide those of a workgroup"
        if chip.shuffles and self.team > self.in_wave(chip) and self.rows_per_group > self.abreast:
            return "a team of several waves is a whole workgroup"
        if self.keep == REGISTERS and self.held_words(Passes(fused)) > MAX_HELD_WORDS:
            return f"a thread holds at most {MAX_HELD_WORDS} words of its row"
        return None

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator["RowSchedule"]:
        yield from (replace(self, keep=keep) for keep in (REGISTERS, SHARED, NOWHERE) if keep != self.keep)
        if chip.vendor == "cpu":
            yield from (replace(self, unroll=unroll) for unroll in (1, 2, 4) if unroll != self.unroll)
            return
        for team in (self.team // 4, self.team // 2, self.team * 2):
            if 1 <= team <= chip.max_block_threads:
                together = GPU_BLOCK // team if team * self.abreast <= chip.wave_size else self.abreast
                yield replace(self, team=team, rows_per_group=together)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        return [RowKernel(fused, self, chip).build()]

    def vector_shape(self, passes: Passes) -> tuple[int, int]:
        """Its elements along a row, and its rows."""
        return (self.width, 1) if passes.spacing == 1 else (1, self.width)

    def items(self, passes: Passes) -> int:
        """What the teams share out: rows, or vectors of rows."""
        return passes.rows // passes.spacing * ceil_div(passes.spacing, self.width)

    def in_wave(self, chip: Chip) -> int:
        """Members of one team that can shuffle among themselves."""
        return min(self.team, chip.wave_size // self.abreast) if chip.shuffles else 1

    def vectors(self, passes: Passes) -> int:
        """Of one thread."""
        return ceil_div(upper(passes.length), self.team * self.vector_shape(passes)[0])

    def held_words(self, passes: Passes) -> int:
        return self.vectors(passes) * self.width * max(passes.words_held(), 1)

    def kept_bytes(self, passes: Passes, chip: Chip) -> int:
        """Of a workgroup that keeps its rows in shared memory."""
        elements = self.rows_per_group * self.vector_shape(passes)[1] * upper(passes.length)
        return elements * sum(each.dtype.itemsize for each in passes.kept(SHARED, chip))

    def totals_bytes(self, passes: Passes, chip: Chip) -> int:
        """Of the shared memory in which a team's waves meet."""
        waves = self.team // self.in_wave(chip)
        totals = waves * self.rows_per_group * self.vector_shape(passes)[1] if waves > 1 else 0
        return totals * sum(each.dtype.itemsize for alike in passes.reductions for each in alike)


def _cpu_schedule(fused: Fused, chip: Chip) -> RowSchedule:
    passes, length = Passes(fused), upper(fused.depth)
    lanes = host_vector_bytes() // max(4, *(each.dtype.itemsize for each in fused.reductions))
    tasks = ceil_div(passes.rows * length, CPU_TASK_ELEMENTS)
    width = min(lanes, power_of_two_above(length if passes.spacing == 1 else passes.spacing))
    # A small kernel would take longer to compile unrolled than it could ever save.
    unroll = UNROLL if tasks > 2 and length >= 2 * UNROLL * width and passes.spacing == 1 else 1
    if tasks > 2:
        width *= min(power_of_two_above(passes.spacing // (4 * width)), CPU_LINES_ACROSS)
    schedule = RowSchedule(width, 1, SHARED, unroll)
    keep = SHARED if schedule.kept_bytes(passes, chip) <= CPU_SCRATCH_BYTES else NOWHERE
    return replace(schedule, keep=keep, rows_per_team=ceil_div(schedule.items(passes), tasks))


def _gpu_vectors(fused: Fused, passes: Passes, chip: Chip) -> tuple[int, list[int]]:
    """The width, and the choices of teams abreast: from those that fill a cache line to those that fill a sector."""
    itemsize = bulk_itemsize(fused)
    if passes.spacing == 1:
        return gpu_width(fused.depth, itemsize), [1]
    symbolic = [axis for axis, size in enumerate(fused.shape) if not isinstance(size, int)]
    fixed = capacity(fused.shape[max(symbolic, default=-1) + 1 :])
    width = min(gpu_width(math.gcd(passes.spacing, fixed), itemsize), GPU_MAX_ACROSS)
    choices = [min(GPU_LINE_BYTES // (width * itemsize), power_of_two_above(passes.spacing // width), chip.wave_size)]
    while chip.vendor == "nv" and choices[-1] > 1 and choices[-1] * width * itemsize > NVIDIA_SECTOR_BYTES:
        choices.append(choices[-1] // 2)
    return width, choices


def _gpu_schedule(fused: Fused, chip: Chip) -> RowSchedule:
    passes, length = Passes(fused), upper(fused.depth)
    width, choices = _gpu_vectors(fused, passes, chip)
    width = 1 if (long_code := has_long_code(fused.order, chip)) else width
    items, along = RowSchedule(width).items(passes), RowSchedule(width).vector_shape(passes)[0]

    def with_team(team: int, abreast: int, keep: str) -> RowSchedule:
        together = min(GPU_BLOCK // team, power_of_two_above(items)) if team * abreast <= chip.wave_size else 1
        unroll = 1 if keep == REGISTERS or long_code or length < UNROLL * team * along else UNROLL
        turns = ceil_div(items * team, GPU_MAX_ITEMS)
        schedule = RowSchedule(width, team, keep, unroll, max(together, abreast), turns, abreast)
        fits = schedule.totals_bytes(passes, chip) <= GPU_TOTALS_BYTES
        return schedule if fits else with_team(team // 2, abreast, keep)

    def holds(schedule: RowSchedule, words: int) -> bool:
        short = schedule.vectors(passes) * width * passes.operations <= MAX_UNROLLED_OPERATIONS
        return short and schedule.held_words(passes) <= words

    def few(abreast: int) -> bool:
        return items < GPU_BUSY_GROUPS * abreast

    def least_team(abreast: int) -> int:
        """Few rows are spread thin. Many get a team that is just large enough to read whole cache lines."""
        # Spaced rows have a total to combine for each element of a vector, so their teams are smaller.
        share = min(ELEMENTS_PER_THREAD, UNROLL * width) if passes.spacing == 1 else HELD_WORDS // width
        line = min(GPU_LINE_BYTES // (bulk_itemsize(fused) * width * abreast), length // along)
        team = power_of_two_above(max(ceil_div(length, along if few(abreast) else share), line))
        return min(team, GPU_BLOCK // abreast)

    if chip.plain_kernels:
        return with_team(1, 1, NOWHERE)
    if not chip.shuffles:
        team = team_without_shuffles(length // along, chip.wave_size // choices[0])
        held, shared, nowhere = (with_team(team, choices[0], keep) for keep in (REGISTERS, SHARED, NOWHERE))
        if isinstance(fused.depth, int) and not long_code and holds(held, HELD_WORDS):
            return held
        used = shared.kept_bytes(passes, chip) + shared.totals_bytes(passes, chip)
        return shared if long_code and used <= chip.max_shared_bytes // 2 else nowhere
    if isinstance(fused.depth, int):
        budgets = [
            (min(least_team(abreast) * times, chip.max_block_threads // abreast), abreast, HELD_WORDS)
            for abreast in choices
            for times in (1, 2, 4, chip.max_block_threads)
        ]
        if not few(choices[-1]):  # Fewer stay in cache.
            budgets.append((chip.max_block_threads // (2 * choices[-1]), choices[-1], CROWDED_WORDS))
        for team, abreast, words in budgets:
            if holds(schedule := with_team(team, abreast, REGISTERS), words):
                return schedule
    for abreast in choices:
        if (schedule := with_team(least_team(abreast), abreast, SHARED)).kept_bytes(passes, chip) <= GPU_SHARED_BYTES:
            return schedule
    abreast = choices[-1] if few(choices[0]) else choices[0]
    return with_team(chip.max_block_threads // abreast if few(abreast) else least_team(abreast), abreast, NOWHERE)
