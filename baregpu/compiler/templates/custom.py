"""The template for kernels that users write with `bg.kernel`. The work is done in compiler/custom."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from baregpu.compiler.custom.coverage import covered_outputs
from baregpu.compiler.custom.emit import Emitter
from baregpu.compiler.custom.layout import Layouts
from baregpu.compiler.custom.matrix import MatrixProducts, instruction_for, totals_layout
from baregpu.compiler.custom.products import CpuProducts
from baregpu.compiler.custom.program import Custom, Inner, Program, operands, program_id
from baregpu.compiler.custom.size import operations
from baregpu.compiler.custom.steps import plan_steps, simplified
from baregpu.compiler.custom.tiles import Tiles
from baregpu.compiler.graph.calls import results_of
from baregpu.compiler.graph.node import Kind, Node, topological
from baregpu.compiler.index import capacity, unflatten
from baregpu.compiler.templates.microkernel import vector_lanes
from baregpu.compiler.templates.schedule import GPU_BLOCK, GPU_VECTOR, Schedule, is_power_of_two, power_of_two_above
from baregpu.compiler.templates.teams import CPU_TASK_ELEMENTS
from baregpu.compiler.tile.expr import Expr, Form, below
from baregpu.compiler.tile.fused import Fused, inside
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.dtypes import float32
from baregpu.core.units import ceil_div

MAX_WIDTH = 64
MAX_OPERATIONS = 50_000
"""In one thread's code, when it is written out. So many take tens of seconds to compile."""
ELEMENTS_PER_THREAD = 16
MOST_ELEMENTS_PER_THREAD = 64
"""Of the largest tile. A workgroup grows to its usual size to keep to the first, and beyond that for the second."""


@dataclass(frozen=True)
class CustomSchedule(Schedule):
    threads: int
    """That share one program. One alone keeps its tiles in shared memory, and several keep them in registers."""
    width: int
    """Elements in a vector, at most."""
    matrix_instructions: bool = False
    prefetch: bool = False
    """Whether a loop loads the operands of its next products while it multiplies."""

    @classmethod
    def default(cls, fused: Fused, chip: Chip) -> Self | None:
        if isinstance(fused.callee, Inner) or (isinstance(fused.callee, Custom) and chip.plain_kernels):
            return cls(1, 1)
        if not isinstance(fused.callee, Custom):
            return None
        if chip.vendor == "cpu":
            return cls(1, vector_lanes(float32))
        order = topological(operands(fused.callee.program.body))
        largest = max((capacity(each.shape) for each in order), default=1)
        multiplies = any(each.op is Kind.MATMUL for each in order)
        share = ELEMENTS_PER_THREAD * (2 if multiplies else 1)  # A wave's operands serve more totals then.
        threads = max(min(largest // share, GPU_BLOCK), largest // MOST_ELEMENTS_PER_THREAD)
        threads = min(max(power_of_two_above(threads), chip.wave_size), chip.max_block_threads)
        return cls(threads, GPU_VECTOR, multiplies, multiplies)

    def problem(self, fused: Fused, chip: Chip) -> str | None:
        if isinstance(fused.callee, Inner):
            return "a tile exists only inside its kernel; store it in an output"
        if not isinstance(fused.callee, Custom):
            return "it serves only kernels made with bg.kernel"
        if not (is_power_of_two(self.width) and self.width <= MAX_WIDTH):
            return f"a vector's width is a power of two up to {MAX_WIDTH}"
        if self.threads == 1:
            if self.matrix_instructions or self.prefetch:
                return "matrix instructions and prefetching need a whole wave"
        elif chip.vendor == "cpu" or chip.plain_kernels:
            return "this chip runs a program on one thread"
        elif not (is_power_of_two(self.threads) and chip.wave_size <= self.threads <= chip.max_block_threads):
            return f"a program has one thread, or a power of two from {chip.wave_size} to {chip.max_block_threads}"
        kernel = _main_kernel(self, fused.root, chip)
        if (needed := kernel.shared_bytes) > (room := _shared_room(chip)):
            return f"its tiles need {needed} bytes of shared memory, and there are {room}; use smaller tiles"
        if (count := operations(kernel.body)) > MAX_OPERATIONS:
            return (
                f"a thread would have {count} operations, and may have {MAX_OPERATIONS}; "
                "use smaller tiles, and bg.kernel.loop for Python's loops"
            )
        return None

    def alternatives(self, fused: Fused, chip: Chip) -> Iterator[Schedule]:
        for width in (self.width * 2, self.width // 2, self.width * 4):
            yield replace(self, width=width)
        if self.threads > 1:
            for threads in (self.threads * 2, self.threads // 2, self.threads * 4, self.threads // 4):
                yield replace(self, threads=threads)
        if self.prefetch:
            yield replace(self, prefetch=False)

    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        program = _program(fused)
        covered = covered_outputs(fused, program)
        fills = [_fill(fused, chip, number, bits) for number, bits in enumerate(program.fills) if number not in covered]
        return [*fills, _main_kernel(self, fused.root, chip)]


def _program(fused: Fused) -> Program:
    assert isinstance(fused.callee, Custom)
    return fused.callee.program


@functools.lru_cache(1)
def _main_kernel(schedule: CustomSchedule, root: Node, chip: Chip) -> TileKernel:
    """Remembered, since only writing it shows if it has a problem."""
    fused = Fused(root)
    instruction = functools.partial(instruction_for, chip) if schedule.matrix_instructions else lambda *_: None
    grid, body = _program(fused).grid, simplified(_program(fused).body, instruction)
    order, steps = topological(operands(body)), plan_steps(body, unrolled=schedule.threads > 1)
    reduces = any(each.op is Kind.REDUCE for each in order)
    products = {
        each: totals_layout(found, each, schedule.threads, whole_rows=reduces)
        for each in order
        if each.op is Kind.MATMUL and (found := instruction(each, each.sources[0].dtype))
    }
    layouts = Layouts(order, products, schedule.threads, schedule.width, chip.wave_size)
    exchanged: set[Node] = set()
    pads = schedule.threads > 1
    while True:
        kernel = TileKernel(fused.name, (capacity(grid), 1, 1), (schedule.threads, 1, 1))
        tiles = Tiles(fused.bind(kernel), layouts, exchanged, chip.shuffles, pads)
        ids = unflatten(kernel.group(), grid)
        tiles.variables |= {program_id(axis): at for axis, at in enumerate(ids)}
        with kernel.when(inside(ids, grid)):
            multiplier = CpuProducts(tiles) if chip.vendor == "cpu" else MatrixProducts(tiles, chip)
            Emitter(tiles, multiplier, schedule.prefetch).run(steps)
        if tiles.missed:
            exchanged |= tiles.missed
        elif pads and kernel.shared_bytes > _shared_room(chip):
            pads = False  # Bank conflicts are better than a refusal.
        else:
            return kernel


def _shared_room(chip: Chip) -> int:
    return max(chip.max_static_shared_bytes or 0, chip.max_shared_bytes)


def _fill(fused: Fused, chip: Chip, output: int, bits: int) -> TileKernel:
    dtype, shape = results_of(fused.root)[output]
    threads, width = (1, vector_lanes(dtype)) if chip.vendor == "cpu" else (GPU_BLOCK, GPU_VECTOR)
    turns = CPU_TASK_ELEMENTS // width if chip.vendor == "cpu" else 1
    turns = min(turns, ceil_div(capacity(shape), width))
    kernel = TileKernel(
        f"fill_{fused.name}", (ceil_div(capacity(shape), threads * width * turns), 1, 1), (threads, 1, 1)
    )
    kernel.auxiliary = True
    array = fused.bind(kernel).outputs[output]
    with kernel.loop(turns) as turn:
        at = ((kernel.group() * turns + turn) * threads + kernel.thread()) * width + kernel.lane(width).index
        kernel.store(array, at, Expr(Form.CONSTANT, dtype, (), bits), below(at, array.size))
    return kernel
