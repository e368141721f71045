"""Statements and kernels of the tile IR, and the builder that writes them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from baregpu.compiler.graph.memory import ALIGNMENT
from baregpu.compiler.index import Dim, Var, upper
from baregpu.compiler.tile.expr import FALSE, TRUE, Array, Expr, Lane, Space, constant, lanes, load, vector_lane
from baregpu.compiler.tile.intrinsics import Intrinsic
from baregpu.core.chips import Chip
from baregpu.core.dtypes import DType
from baregpu.core.image import Dim3
from baregpu.core.units import align_up, ceil_div


@dataclass(slots=True)
class Store:
    array: Array
    index: Dim
    value: Expr
    mask: Expr


@dataclass(slots=True)
class Loop:
    variable: Var
    count: Dim
    unrolled: bool
    body: list[Statement] = field(default_factory=list)


@dataclass(slots=True)
class If:
    condition: Expr
    body: list[Statement] = field(default_factory=list)


@dataclass(slots=True)
class Barrier:
    """Every thread of the workgroup arrives, and then sees what the others stored in shared memory."""


@dataclass(slots=True)
class Native:
    intrinsic: Intrinsic
    operands: tuple[Expr, ...]
    result: Array | None
    """A register array of one element."""


Statement = Store | Loop | If | Barrier | Native


class Workspace(NamedTuple):
    """Global memory that the launches of one schedule share. It starts out unwritten."""

    name: str
    dtype: DType
    size: int


class TileKernel:
    """One thread's program. It is built by calling the methods in program order."""

    def __init__(self, name: str, grid: Dim3, block: Dim3) -> None:
        self.name = name
        self.grid = grid
        """Also the greatest grid that the kernel may be launched with."""
        self.block = block
        self.group_ids = [Var(f"group.{axis}", size - 1) for axis, size in zip("xyz", grid, strict=True)]
        self.thread_ids = [Var(f"thread.{axis}", size - 1) for axis, size in zip("xyz", block, strict=True)]
        self.parameters: list[Array | Var] = []
        """A variable is passed as an int64."""
        self.workspaces: list[Workspace] = []
        """Those of the last parameters."""
        self.auxiliary = False
        """Whether it only prepares or combines for another launch, to which a profile credits the work."""
        self.resident_groups = 1
        """Workgroups that should fit one of NVIDIA's multiprocessors, which limits a thread's registers."""
        self.shared_arrays: list[Array] = []
        self.shared_offsets: dict[Array, int] = {}
        """Where each would lie in one block of `shared_bytes`."""
        self.shared_bytes = self._shared_end = 0
        self.body: list[Statement] = []
        self._open = self.body
        self._numbers = itertools.count()

    def group(self, axis: int = 0) -> Dim:
        return self.group_ids[axis].index

    def thread(self, axis: int = 0) -> Dim:
        return self.thread_ids[axis].index

    def pointer(self, dtype: DType, size: int, *, writable: bool = False, alignment: int | None = None) -> Array:
        array = Array(self._name("array"), Space.GLOBAL, dtype, size, writable, alignment or dtype.itemsize)
        self.parameters.append(array)
        return array

    def workspace(self, workspace: Workspace, *, writable: bool = False) -> Array:
        self.workspaces.append(workspace)
        return self.pointer(workspace.dtype, workspace.size, writable=writable, alignment=ALIGNMENT)

    def scalar(self, variable: Var) -> Dim:
        self.parameters.append(variable)
        return variable.index

    def shared(self, dtype: DType, size: int, *, alignment: int = 16) -> Array:
        array = Array(self._name("shared"), Space.SHARED, dtype, size, alignment=alignment)
        self.shared_arrays.append(array)
        self.shared_offsets[array] = align_up(self._shared_end, alignment)
        self._shared_end = self.shared_offsets[array] + size * dtype.itemsize
        self.shared_bytes = max(self.shared_bytes, self._shared_end)
        return array

    def release_shared(self) -> None:
        """A barrier, after which the shared arrays so far are dead. On a GPU, later ones take their place."""
        self.barrier()
        self._shared_end = 0

    def registers(self, dtype: DType, size: int = 1, lane: Lane | None = None) -> Array:
        """Indexed by constants and unrolled variables only."""
        return Array(self._name("registers"), Space.REGISTER, dtype, size, lane=lane if lane and lane.hi else None)

    def zeros(self, dtype: DType, size: int = 1, lane: Lane | None = None) -> Array:
        array = self.registers(dtype, size, lane)
        with self.loop(size, unrolled=True) as slot:
            self.store(array, slot, constant(0, dtype))
        return array

    def kept(self, value: Expr) -> Expr:
        """The value as it is at this point of the kernel, and not where it is used."""
        array = self.registers(value.dtype, 1, next(iter(lanes(value.variables)), None))
        self.store(array, 0, value)
        return load(array, 0)

    def lane(self, width: int) -> Lane:
        return Lane(self._name("lane"), width - 1)

    def store(self, array: Array, index: Dim, value: Expr, mask: Expr = TRUE) -> None:
        if mask is not FALSE:
            self._open.append(Store(array, index, value, mask))

    def barrier(self) -> None:
        self._open.append(Barrier())

    def run(self, intrinsic: Intrinsic, *operands: Expr) -> None:
        self._open.append(Native(intrinsic, operands, None))

    def call(self, intrinsic: Intrinsic, *operands: Expr) -> Expr:
        """Run it here. A vector that it gives is in `vector_lane`, and lasts until the enclosing block ends."""
        assert intrinsic.result is not None
        result = self.registers(intrinsic.result.dtype, 1, vector_lane(intrinsic.result.width))
        self._open.append(Native(intrinsic, operands, result))
        return load(result, 0)

    @contextlib.contextmanager
    def loop(self, count: Dim, *, unrolled: bool = False) -> Iterator[Dim]:
        if count == 1:
            yield 0
            return
        loop = Loop(Var(self._name("i"), max(upper(count) - 1, 0)), count, unrolled)
        with self._inside(loop, keep=upper(count) > 0):
            yield loop.variable.index

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """The condition depends on no lane."""
        with contextlib.nullcontext() if condition is TRUE else self._inside(If(condition), condition is not FALSE):
            yield

    @contextlib.contextmanager
    def _inside(self, statement: Loop | If, keep: bool) -> Iterator[None]:
        outer, self._open = self._open, statement.body
        yield
        self._open = outer
        if keep:
            outer.append(statement)

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


def launch_grid(kernel: TileKernel, chip: Chip) -> Dim3:
    """Its own grid, unless that is longer than the chip allows: then it is folded into layers along z."""
    x, y, z = kernel.grid
    if x <= chip.max_groups_x or z > 1 or x >> 30:
        return kernel.grid
    layers = ceil_div(x, chip.max_groups_x)
    return ceil_div(x, layers), y, layers


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)
