"""What all schedules have in common. A schedule is plain data, and its default needs no search."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Var, stride_of, upper
from baregpu.compiler.ops import COMPOSITE, ON_BITS, Op
from baregpu.compiler.tile.expr import TRUE, Array, Expr, Form
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.chips import Chip
from baregpu.core.dtypes import float64

GPU_BLOCK = 256
GPU_VECTOR = 4
"""Elements; 128 bits of float32."""
GPU_BUSY_GROUPS = 96
"""About the workgroups that it takes to give each compute unit one."""
GPU_MAX_ITEMS = 1 << 30
LONG_FUNCTIONS = COMPOSITE - ON_BITS - {Op.MAXIMUM, Op.MINIMUM}


@dataclass(frozen=True)
class Schedule(ABC):
    """Users' tuning files hold the names of a subclass and of its fields: integers, booleans, strings, tuples, None."""

    @classmethod
    @abstractmethod
    def default(cls, fused: Fused, chip: Chip) -> Self | None:
        """None if this template should leave the kernel to others."""

    @abstractmethod
    def problem(self, fused: Fused, chip: Chip) -> str | None:
        """Why it cannot give right results for this kernel, which may be any. The fields have their declared types."""

    def alternatives(self, fused: Fused, chip: Chip) -> Iterable["Schedule"]:
        """A few others that are worth timing. Tuning passes over those that have a problem."""
        return ()

    @abstractmethod
    def build(self, fused: Fused, chip: Chip) -> list[TileKernel]:
        """The launches, in order. Each declares `fused.bind`'s arguments, and then its workspaces."""


def power_of_two_above(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def is_power_of_two(count: int) -> bool:
    return count == power_of_two_above(count)


def has_long_code(nodes: Iterable[Node], chip: Chip) -> bool:
    """Whether one element takes hundreds of instructions, which should then be written only once.

    Adreno emulates float64, and the fused multiply-add on which the maths functions are built.
    """
    return chip.vendor == "qcom" and any(each.dtype is float64 or each.op in LONG_FUNCTIONS for each in nodes)


def along_depth(fused: Fused) -> list[tuple[int, bool]]:
    """For each factor of the reduction: the size of the largest array that it reads, and if it does so in order."""
    # Only one vector's steps: a convolution's windows and quantised blocks are in order within short runs.
    step = Var("step", min(upper(fused.depth), GPU_VECTOR) - 1)
    loads = largest_loads(fused, step.index, step)
    return [(0, True) if load is None else (load[0].size, stride_of(load[1], step) == 1) for load in loads]


def largest_loads(fused: Fused, step: Dim, along: Var) -> list[tuple[Array, Dim] | None]:
    """For each factor at `step`: the largest array that it reads, and where. Of equals, one that is read `along`."""
    indices = tuple(Var(f"axis{axis}", upper(size) - 1).index for axis, size in enumerate(fused.shape))
    factors = fused.bind(TileKernel("probe", (1, 1, 1), (1, 1, 1))).factors(indices, step, TRUE)
    return [largest_load(factor, along) for factor in factors]


def largest_load(root: Expr, along: Var) -> tuple[Array, Dim] | None:
    values: dict[Expr, None] = {}
    stack = [root]
    while stack:
        if (value := stack.pop()) not in values:
            values[value] = None
            stack += value.operands
    loads = [value.arg for value in values if value.op is Form.LOAD]
    return max(loads, key=lambda load: (load[0].size, stride_of(load[1], along) == 1), default=None)
