"""Where a program's kept tiles lie, the loops over their elements, and the barriers that shared memory needs.

With several threads, each tile is in registers and the loops are unrolled. With one, tiles are in shared memory.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from baregpu.compiler.custom.layout import Axis, Digit, Layout, Layouts, slot_counts, vector_width
from baregpu.compiler.custom.reader import Reader
from baregpu.compiler.graph.node import Node
from baregpu.compiler.index import Dim, Shape, capacity, flatten
from baregpu.compiler.tile.expr import TRUE, Array, Expr, all_of, below, constant, load, vector_lane
from baregpu.compiler.tile.fused import Elements, inside
from baregpu.core.dtypes import DType

BANK_BYTES = 128
"""Of all the banks of a GPU's shared memory together."""
PADDING_BYTES = 16


class Memory(NamedTuple):
    array: Array
    place: Callable[[Shape], Dim]


class Registers(NamedTuple):
    array: Array
    layout: Layout


class Tiles:
    def __init__(
        self, arguments: Elements, layouts: Layouts, exchanged: Collection[Node], shuffles: bool, pads: bool
    ) -> None:
        self.arguments = arguments
        self.kernel = arguments.kernel
        self.layouts = layouts
        self.shuffles, self.pads = shuffles, pads
        self.alone = layouts.threads == 1
        self.variables: dict[Node, Dim] = {}
        self.registers: dict[Node, Registers] = {}
        self.memory: dict[Node, Memory] = {}
        self.exchanged = exchanged
        """Tiles in registers that other threads read too, and so have a copy in shared memory."""
        self.missed: set[Node] = set()
        """Those that turned out to need one. The kernel must then be written again."""
        self._seats: dict[Dim, tuple[Axis, list[Dim]]] = {}
        """The positions that the open loops give, each with its axis and the digits of its slot."""
        self._spare: defaultdict[tuple[DType, int], list[Array]] = defaultdict(list)
        self._written: set[Array] = set()
        self._read: set[Array] = set()
        """Both since the last barrier."""

    def reader(self) -> Reader:
        return Reader(self.arguments, self.variables, self.element)

    @contextlib.contextmanager
    def sweep(self, layout: Layout) -> Iterator[tuple[Shape, Expr]]:
        """Loops over this thread's elements. Gives their indices, and whether those lie inside the tile."""
        kernel, outer, indices = self.kernel, dict(self._seats), []
        with contextlib.ExitStack() as loops:
            for axis in layout:
                slots = [loops.enter_context(kernel.loop(each.values, unrolled=not self.alone)) for each in axis.slots]
                position = sum(digit.of(kernel.thread()) * digit.stride for digit in axis.threads)
                position += sum(slot * digit.stride for slot, digit in zip(slots, axis.slots, strict=True))
                indices.append(position + vector_lane(axis.width).index)
                self._seats[indices[-1]] = axis, slots
            yield tuple(indices), inside(indices, [axis.size for axis in layout])
        self._seats = outer

    def is_first_copy(self, layout: Layout, also: Iterable[Digit] = ()) -> Expr:
        """True in just one of the threads that hold the same elements."""
        thread, conditions, done = self.kernel.thread(), [], 1
        digits = sorted([*also, *(digit for axis in layout for digit in axis.threads)], key=lambda digit: digit.below)
        for digit in [*digits, Digit(1, 0, self.layouts.threads)]:
            conditions.append(below(thread // done % (digit.below // done), 1))
            done = digit.below * digit.values
        return all_of(conditions)

    # Storage.

    def allocate(self, each: Node, layout: Layout) -> None:
        if self.alone and capacity(each.shape) > 1:
            self.memory[each] = self.rows(each.dtype, self.layouts.of_shape(each.shape))
        else:
            array = self.kernel.registers(each.dtype, math.prod(slot_counts(layout)), vector_lane(vector_width(layout)))
            self.registers[each] = Registers(array, layout)

    def rows(self, dtype: DType, layout: Layout, order: Sequence[int] = ()) -> Memory:
        """Shared memory for whole vectors, with the axes in this order."""
        order = order or range(len(layout))
        sizes = [-(-layout[axis].size // layout[axis].width) * layout[axis].width for axis in order]
        if self.pads and sizes[-1] * dtype.itemsize % BANK_BYTES == 0 and math.prod(sizes[:-1]) > 1:
            sizes[-1] += PADDING_BYTES // dtype.itemsize  # or a column would lie in one bank
        return Memory(self.shared(dtype, math.prod(sizes)), lambda at: flatten([at[axis] for axis in order], sizes))

    def shared(self, dtype: DType, size: int) -> Array:
        spare = self._spare[dtype, size]
        return spare.pop() if spare else self.kernel.shared(dtype, size)

    def release(self, array: Array) -> None:
        self._spare[array.dtype, array.size].append(array)

    def share_storage(self, each: Node, other: Node) -> None:
        if other in self.registers:
            self.registers[each] = self.registers[other]
        else:
            self.memory[each] = self.memory[other]

    # Elements.

    def slot(self, layout: Layout, indices: Shape) -> Dim | None:
        """Where this thread holds that element, if it does."""
        digits: list[Dim] = []
        for axis, index in zip(layout, indices, strict=True):
            if axis.size > 1:
                found, slots = self._seats.get(index, (None, []))
                if found != axis:
                    return None
                digits += slots
        return flatten(digits, slot_counts(layout))

    def element(self, each: Node, indices: Shape, mask: Expr) -> Expr | None:
        """None if the tile is not kept."""
        held = self.registers.get(each)
        if held is not None and (slot := self.slot(held.layout, indices)) is not None:
            return load(held.array, slot)
        if (memory := self.memory.get(each)) is not None:
            return load(memory.array, memory.place(indices), mask)
        if held is None:
            return None
        self.missed.add(each)
        return constant(0, each.dtype)

    def write(self, each: Node, indices: Shape, value: Expr, mask: Expr = TRUE) -> None:
        """Within a sweep of the tile's own layout, unless it is in memory."""
        if (held := self.registers.get(each)) is None:
            self.kernel.store(self.memory[each].array, self.memory[each].place(indices), value, mask)
        else:
            slot = self.slot(held.layout, indices)
            assert slot is not None
            self.kernel.store(held.array, slot, value)

    def fill(self, each: Node, value: Callable[[Shape, Expr], Expr]) -> None:
        """Gives every element of an allocated tile its value. In memory, rows have room for whole vectors."""
        layout = self.registers[each].layout if each in self.registers else self.layouts.of_shape(each.shape)
        with self.sweep(layout) as (indices, mask):
            self.write(each, indices, value(indices, mask))

    def publish(self, each: Node) -> None:
        """Copies a tile from registers to shared memory, if other threads will read it."""
        if each in self.exchanged:
            layout = self.registers[each].layout
            memory = self.rows(each.dtype, layout)
            self.copy_to(memory, layout, lambda indices, mask: self.reader().read(each, indices, mask))
            self.memory[each] = memory

    def copy_to(self, memory: Memory, layout: Layout, value: Callable[[Shape, Expr], Expr]) -> None:
        self.before_writing(memory.array)
        with self.kernel.when(self.is_first_copy(layout)), self.sweep(layout) as (indices, mask):
            self.kernel.store(memory.array, memory.place(indices), value(indices, mask), TRUE if self.alone else mask)

    # Barriers.

    def before_reading(self, arrays: Iterable[Array]) -> None:
        arrays = list(arrays)
        if not self._written.isdisjoint(arrays):
            self.barrier()
        self._read.update(arrays)

    def before_writing(self, array: Array) -> None:
        if array in self._read or array in self._written:
            reading = set(self._read)  # The step that writes may be the one that reads these.
            self.barrier()
            self._read = reading - {array}
        self._written.add(array)

    def barrier(self) -> None:
        """Unless nothing has happened since the last."""
        if not self.alone and (self._written or self._read):
            self.kernel.barrier()
        self._written, self._read = set(), set()
