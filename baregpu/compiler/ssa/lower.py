"""Tile IR to SSA: unrolls loops, turns lanes into vectors and registers into values, and computes addresses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from baregpu.compiler.index import (
    Atom,
    Dim,
    Index,
    Quotient,
    Remainder,
    Var,
    Xor,
    known_factor,
    lower,
    stride_of,
    substitute,
    variables,
)
from baregpu.compiler.ops import Op
from baregpu.compiler.ssa.builder import Builder
from baregpu.compiler.ssa.ir import Access, Code, Function, Value
from baregpu.compiler.tile.expr import TRUE, Array, Computed, Expr, Form, Lane, Space, lanes, vector_lane
from baregpu.compiler.tile.program import Barrier, If, Loop, Native, Statement, Store, TileKernel, launch_grid, walk
from baregpu.core.adreno_image import TEXEL_CHANNELS
from baregpu.core.chips import Chip
from baregpu.core.dtypes import DType, bool_, int32, int64, uint8
from baregpu.core.errors import CompileError

MAX_ALIGNMENT = 64


def lower_tile(kernel: TileKernel, chip: Chip) -> Function:
    arrays = [parameter for parameter in kernel.parameters if isinstance(parameter, Array) and parameter.writable]
    lowering = _Lowering([*arrays, *kernel.shared_arrays], chip.vendor)
    for number, parameter in enumerate(kernel.parameters):
        if isinstance(parameter, Var):
            lowering.values[parameter] = lowering.emit(Code.ARGUMENT, int64, 1, (), number)
    body = kernel.body
    for axis, (group, thread) in enumerate(zip(kernel.group_ids, kernel.thread_ids, strict=True)):
        if group.hi:
            lowering.values[group] = lowering.emit(Code.GROUP_ID, int32, 1, (), axis)
        if thread.hi and chip.vendor == "cpu":
            body = [Loop(thread, thread.hi + 1, False, body)]
        elif thread.hi:
            lowering.values[thread] = lowering.emit(Code.THREAD_ID, int32, 1, (), axis)
    if (grid := launch_grid(kernel, chip)) != kernel.grid:
        group, layer = kernel.group_ids[0], Var("layer", grid[2] - 1)
        lowering.values[layer] = lowering.emit(Code.GROUP_ID, int32, 1, (), 2)
        lowering.values[group] = lowering.index(layer.index * grid[0] + group.index, int32)
        body = [If(Expr(Form.NEGATIVE, bool_, (), group.index - kernel.grid[0]), body)]
    lowering.statements(body)
    parameters = [parameter if isinstance(parameter, Array) else None for parameter in kernel.parameters]
    function = Function(kernel.name, parameters, kernel.shared_arrays, kernel.block, lowering.body)
    function.resident_groups, function.grid = kernel.resident_groups, grid
    function.limits = {number: each.hi for number, each in enumerate(kernel.parameters) if isinstance(each, Var)}
    if chip.vendor != "cpu":
        if kernel.shared_bytes > (chip.max_static_shared_bytes or chip.max_shared_bytes):
            function.dynamic_shared_bytes = kernel.shared_bytes
        if function.dynamic_shared_bytes or list(kernel.shared_offsets.values()).count(0) > 1:
            function.shared_offsets = kernel.shared_offsets
    return function


def _index_dtype(index: Dim) -> DType:
    """32 bits if every partial sum fits."""
    reach = abs(index) if isinstance(index, int) else abs(index.constant) + index.hi - index.lo
    return int32 if reach < 1 << 31 else int64


class _Lowering(Builder):
    def __init__(self, memory: list[Array], vendor: str) -> None:
        super().__init__()
        self.on_cpu = vendor == "cpu"
        self.has_masked_loads = vendor != "nv"
        """NVIDIA has none, and LLVM aborts on one whose mask turns out to be constant."""
        self.memory = memory
        """The arrays that other threads, or an intrinsic, may write."""
        self.values: dict[Var, Value] = {}
        self.fixed: dict[Var, int] = {}
        """Unrolled variables, and a lane while its elements are handled one by one."""
        self.registers: dict[tuple[Array, Dim], Value] = {}
        self.versions: dict[Array, int] = {}
        """Grows when an array may have changed, which outdates what `known` holds about it."""

    # Indices.

    def index(self, index: Dim, dtype: DType) -> Value:
        """With the fixed variables already put in."""
        if isinstance(index, int):
            return self.integers(dtype, [index])
        # Slowly changing terms first, so that their partial sums are shared and leave the loops.
        depth = {variable: number for number, variable in enumerate(self.values)}
        terms = sorted(
            index.terms, key=lambda atom: (max((depth.get(v, len(depth)) for v in atom.variables), default=0), atom.key)
        )
        total = None
        for atom in terms:
            term = self.cast(self.atom(atom), dtype)
            if index.terms[atom] != 1:
                term = self.operation(Op.MULTIPLY, dtype, term, self.integers(dtype, [index.terms[atom]]))
            total = term if total is None else self.operation(Op.ADD, dtype, total, term)
        assert total is not None
        return self.operation(Op.ADD, dtype, total, self.integers(dtype, [index.constant])) if index.constant else total

    def atom(self, atom: Atom) -> Value:
        if isinstance(atom, Lane):
            return self.integers(int32, range(atom.hi + 1))
        if isinstance(atom, Var):
            return self.values[atom]
        if isinstance(atom, Computed):
            return self.value(atom.value)
        if isinstance(atom, Xor):
            return self.operation(Op.XOR, int32, *(self.index(side, int32) for side in atom.sides))
        assert isinstance(atom, Quotient | Remainder)
        dtype = _index_dtype(atom.dividend)
        code = Code.QUOTIENT if isinstance(atom, Quotient) else Code.REMAINDER
        return self.operation(code, dtype, self.index(atom.dividend, dtype), self.integers(dtype, [atom.divisor]))

    def natural_index(self, index: Dim) -> Value:
        index = substitute(index, self.fixed)
        return self.index(index, _index_dtype(index))

    def address(self, array: Array, index: Dim) -> tuple[Value, Access]:
        offset = substitute(index, self.fixed) * array.dtype.itemsize
        constant = offset.constant if isinstance(offset, Index) else offset
        alignment = math.gcd(known_factor(offset), array.alignment, MAX_ALIGNMENT)
        # With 32 bits that might wrap, LLVM would not step a pointer through a loop, and the cpu gains nothing by them.
        moved = self.index(offset - constant, int64 if self.on_cpu else _index_dtype(offset - constant))
        return moved, Access(array, constant, alignment, lower(offset - constant) < 0)

    def free_lane(self, used: frozenset[Var]) -> Lane | None:
        return next((lane for lane in lanes(used) if lane not in self.fixed), None)

    def for_each(self, variable: Var, count: int, action: Callable[[], Any]) -> list[Any]:
        results = []
        for self.fixed[variable] in range(count):
            results.append(action())
        self.fixed.pop(variable, None)
        return results

    # Values.

    def value(self, root: Expr) -> Value:
        """Operands first, with a stack of our own: a long chain of functions is deeper than Python's."""
        stack = [(root, self.key(root))]
        result = stack[0][1]
        while stack:
            value, key = stack[-1]
            if key not in self.known:
                operands = [(operand, self.key(operand)) for operand in value.operands if value.op is not Form.LOAD]
                if missing := [pair for pair in operands if pair[1] not in self.known]:
                    stack += reversed(missing)
                    continue
                self.known[key] = self.evaluate(value, [self.known[operand_key] for _, operand_key in operands])
            stack.pop()
        return self.known[result]

    def key(self, value: Expr) -> tuple[Any, ...]:
        return value, *map(self.fixed.get, value.variables), *map(self.versions.get, value.reads)

    def evaluate(self, value: Expr, operands: list[Value]) -> Value:
        match value.op:
            case Form.CONSTANT:
                return self.emit(Code.CONSTANT, value.dtype, 1, (), (value.arg,))
            case Form.INDEX:
                return self.cast(self.natural_index(value.arg), value.dtype)
            case Form.NEGATIVE:
                index = self.natural_index(value.arg)
                return self.operation(Op.LESS, bool_, index, self.integers(index.dtype, [0]))
            case Form.LOAD:
                return self.load(value.arg[0], value.arg[1], value.operands[0] if value.operands else TRUE)
            case Form.TEXEL:
                found = self.emit(Code.TEXEL, value.dtype, TEXEL_CHANNELS, tuple(operands), value.arg)
                channel = self.fixed.get(vector_lane(TEXEL_CHANNELS))
                return found if channel is None else self.elements(found, [channel])
            case Form.SHUFFLE:
                return self.append(Value(Code.SHUFFLE, value.dtype, 1, tuple(operands), value.arg))
            case Form.PART:
                positions = substitute(value.arg[1], self.fixed)
                lane = self.free_lane(variables(positions))
                each = [substitute(positions, {lane: at}) for at in range(lane.hi + 1)] if lane else [positions]
                return self.elements(operands[0], [lower(position) for position in each])
            case Form.JOIN:
                joined = self.vector([self.widened(each, (value.arg.hi + 1) // len(operands)) for each in operands])
                return self.elements(joined, [self.fixed[value.arg]]) if value.arg in self.fixed else joined
            case Form.ADDRESS:
                offset, access = self.address(*value.arg)
                return self.emit(Code.ADDRESS, value.dtype, 1, (offset,), access)
            case Form.QUICK:
                return self.operation(Code.QUICK, value.dtype, *operands, arg=value.arg)
            case Form.REPEAT:
                return self.repeat(operands[0], operands[1:], *value.arg)
            case Form.RESULT:
                result: Value = operands[0].results[value.arg]
                return result
            case Form.STATE:
                raise CompileError("the state of a repeat is used outside its step")
        return self.operation(value.op, value.dtype, *operands)

    def repeat(self, count: Value, first: list[Value], state: Sequence[Expr], following: Sequence[Expr]) -> Value:
        width = max(value.width for value in (count, *first))
        first = [self.widened(value, width) for value in first]

        def fill(inputs: tuple[Value, ...]) -> list[Value]:
            self.known.update(zip(map(self.key, state), inputs[1:] or first, strict=True))
            return [self.widened(self.value(each), width) for each in following]

        head = count if count.width == 1 else self.emit(Code.GREATEST, count.dtype, 1, (count,))
        self.nested(Code.IF if count.dtype is bool_ else Code.LOOP, head, first, fill)
        return self.body.instructions[-1]

    def load(self, array: Array, index: Dim, mask: Expr) -> Value:
        if array.space is Space.REGISTER:
            value = self.registers.get((array, substitute(index, self.fixed)))
            if value is None:
                raise CompileError(f"{array.name} is read before it is written")
            return self.elements(value, [self.fixed[array.lane]]) if array.lane in self.fixed else value
        lane = self.free_lane(variables(index) | mask.variables)
        width = 1 if lane is None else lane.hi + 1
        if mask is not TRUE and self.free_lane(mask.variables) is None:
            zero = self.integers(array.dtype, [0] * width)
            return self.nested(Code.IF, self.value(mask), [zero], lambda _: [self.load(array, index, TRUE)])[0]
        if lane is not None and self.on_cpu and stride_of(index, lane) == 2 and array.dtype is not bool_:
            return self.load_every_other(array, substitute(index, {lane: 0}), width, mask)
        if lane is not None and (stride_of(index, lane) != 1 or not (mask is TRUE or self.has_masked_loads)):
            return self.vector(self.for_each(lane, width, lambda: self.load(array, index, mask)))
        offset, access = self.address(array, index if lane is None else substitute(index, {lane: 0}))
        operands = (offset,) if mask is TRUE else (offset, self.widened(self.value(mask), width))
        value = self.append(Value(Code.LOAD, uint8 if array.dtype is bool_ else array.dtype, width, operands, access))
        return self.operation(Op.NOT_EQUAL, bool_, value, self.integers(uint8, [0])) if array.dtype is bool_ else value

    def load_every_other(self, array: Array, first: Dim, width: int, mask: Expr) -> Value:
        """Two vectors that overlap by one element, so as to end with the last one wanted."""
        halves = []
        for start in (0, width - 1):
            offset, access = self.address(array, first + start)
            operands = [offset]
            if mask is not TRUE:
                places = range(start, start + width)
                spread = self.elements(self.widened(self.value(mask), width), [place // 2 for place in places])
                wanted = self.integers(bool_, [place % 2 == 0 for place in places])
                operands.append(self.operation(Op.AND, bool_, spread, wanted))
            halves.append(self.append(Value(Code.LOAD, array.dtype, width, tuple(operands), access)))
        return self.elements(self.vector(halves), [2 * at + (2 * at >= width) for at in range(width)])

    # Statements.

    def statements(self, body: list[Statement]) -> None:
        for statement in body:
            match statement:
                case Store(array, index, value, mask):
                    self.store(array, index, self.value(value), mask)
                    self.touch([array])
                case Loop(variable, int(count), True, inner):
                    self.for_each(variable, count, lambda: self.statements(inner))
                case Loop(variable, count, _, inner):
                    self.region(Code.LOOP, self.natural_index(count), inner, variable)
                case If(condition, inner):
                    self.region(Code.IF, self.value(condition), inner, None)
                case Barrier():
                    self.append(Value(Code.BARRIER, bool_, 1))
                    self.touch(self.memory)
                case Native(intrinsic, operands, result):
                    given = [
                        self.widened(self.value(a), b.width) for a, b in zip(operands, intrinsic.operands, strict=True)
                    ]
                    dtype, width = intrinsic.result[:2] if intrinsic.result else (bool_, 1)
                    call = self.append(Value(Code.NATIVE, dtype, width, tuple(given), intrinsic))
                    self.touch(self.memory if intrinsic.changes_memory else [])
                    if result:
                        self.store(result, 0, call, TRUE)
                        self.touch([result])

    def touch(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self.versions[array] = self.versions.get(array, 0) + 1

    def store(self, array: Array, index: Dim, value: Value, mask: Expr) -> None:
        if array.space is Space.REGISTER:
            width = array.lane.hi + 1 if array.lane else 1
            self.registers[array, substitute(index, self.fixed)] = self.widened(value, width)
            return
        lane = self.free_lane(variables(index) | mask.variables)
        width = 1 if lane is None else lane.hi + 1
        if mask is not TRUE and self.free_lane(mask.variables) is None:
            self.nested(Code.IF, self.value(mask), [], lambda _: self.store(array, index, value, TRUE) or [])  # type: ignore[func-returns-value]
        elif lane is not None and stride_of(index, lane) != 1:
            self.for_each(lane, width, lambda: self.store(array, index, self.elements(value, [self.fixed[lane]]), mask))
        else:
            offset, access = self.address(array, index if lane is None else substitute(index, {lane: 0}))
            value = self.widened(self.cast(value, uint8) if array.dtype is bool_ else value, width)
            masks = () if mask is TRUE else (self.widened(self.value(mask), width),)
            self.append(Value(Code.STORE, value.dtype, width, (offset, value, *masks), access))

    def region(self, op: Code, head: Value, body: list[Statement], counter: Var | None) -> None:
        written = list(dict.fromkeys(each.array for each in walk(body) if isinstance(each, Store)))
        if any(isinstance(each, Barrier | Native) for each in walk(body)):
            written += self.memory
        carried = [slot for slot in self.registers if slot[0] in written]
        before = dict(self.registers)

        def fill(inputs: tuple[Value, ...]) -> list[Value]:
            if counter is not None:
                self.values[counter] = inputs[0]
                self.registers.update(zip(carried, inputs[1:], strict=True))
                self.touch(written)
            self.statements(body)
            return [self.registers[slot] for slot in carried]

        results = self.nested(op, head, [before[slot] for slot in carried], fill)
        self.registers = before | dict(zip(carried, results, strict=True))
        self.touch(written)
