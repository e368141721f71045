"""Structured SSA: scalars and short vectors, byte addresses, loops and branches that carry values."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from baregpu.compiler.ops import Op, type_problem
from baregpu.compiler.tile.expr import Array
from baregpu.core.dtypes import DType, bool_
from baregpu.core.errors import CompileError
from baregpu.core.image import ArgKind, Dim3


class Code(enum.StrEnum):
    """Everything but the elementwise operations. The comment gives the operands, then `arg`."""

    CONSTANT = enum.auto()  # none; a bit pattern for each element
    ARGUMENT = enum.auto()  # none; the parameter's number
    GROUP_ID = enum.auto()  # none; the axis
    THREAD_ID = enum.auto()  # none; the axis
    QUOTIENT = enum.auto()  # two integers that are not negative
    REMAINDER = enum.auto()  # likewise
    VECTOR = enum.auto()  # its elements, or vectors that it holds end to end
    ELEMENTS = enum.auto()  # a vector; which of its elements
    GREATEST = enum.auto()  # a vector of bools, or of integers that are not negative
    LOAD = enum.auto()  # a byte offset, perhaps a vector mask; an Access
    STORE = enum.auto()  # a byte offset, the value, perhaps a vector mask; an Access
    TEXEL = enum.auto()  # int32 x and y; an Image. It gives four float32, or zeros outside the image.
    SHUFFLE = enum.auto()  # a uint32; the distance
    BARRIER = enum.auto()
    ADDRESS = enum.auto()  # a byte offset; an Access
    QUICK = enum.auto()  # float32 values; a Quick
    NATIVE = enum.auto()  # any; an Intrinsic
    LOOP = enum.auto()  # the count, then the initial values. The body's inputs are the counter and the values.
    IF = enum.auto()  # the condition, then the values if it is false
    CARRIED = enum.auto()  # an input of a body, or a result of a loop or a branch


@dataclass(frozen=True, slots=True)
class Access:
    array: Array
    offset: int
    """Constant bytes on top of the operand, kept apart because instructions have a field for them."""
    alignment: int
    signed: bool
    """Whether the operand may be negative."""


@dataclass(eq=False, slots=True)
class Value:
    """An instruction, and its result."""

    op: Op | Code
    dtype: DType
    width: int
    operands: tuple[Value, ...] = ()
    arg: Any = None
    body: Body | None = None
    results: tuple[Value, ...] = ()


@dataclass(slots=True)
class Body:
    inputs: tuple[Value, ...] = ()
    instructions: list[Value] = field(default_factory=list)
    outputs: tuple[Value, ...] = ()


@dataclass(slots=True)
class Function:
    name: str
    parameters: list[Array | None]
    """None is an int64."""
    shared: list[Array]
    block: Dim3
    body: Body
    shared_offsets: dict[Array, int] = field(default_factory=dict)
    """Given if the shared arrays lie in one block, since some overlap or the launch has to provide it."""
    dynamic_shared_bytes: int = 0
    resident_groups: int = 1
    grid: Dim3 = (1, 1, 1)
    """The greatest that it is launched with."""
    limits: dict[int, int] = field(default_factory=dict)
    """The greatest value of each int64 parameter, by its number. None is negative."""

    @property
    def argument_kinds(self) -> list[ArgKind]:
        return [
            ArgKind.VALUE if each is None else ArgKind.WRITE if each.writable else ArgKind.READ
            for each in self.parameters
        ]


def format_ssa(function: Function) -> str:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return names.setdefault(value, f"%{len(names)}")

    def declare(values: tuple[Value, ...]) -> str:
        return ", ".join(f"{name(v)}: {v.dtype}{f'x{v.width}' * (v.width > 1)}" for v in values)

    def lines(body: Body, indent: str) -> list[str]:
        text = []
        for each in body.instructions:
            parts = [name(operand) for operand in each.operands]
            if each.arg is not None:
                parts.append(
                    f"{each.arg.array.name}+{each.arg.offset}" if isinstance(each.arg, Access) else str(each.arg)
                )
            defined = each.results if each.body or each.op in (Code.STORE, Code.BARRIER) else (each,)
            text.append(f"{indent}{declare(defined)}{' = ' * bool(defined)}{each.op} {', '.join(parts)}".rstrip())
            if each.body:
                text[-1] += f" with ({declare(each.body.inputs)}):"
                text += lines(each.body, indent + "  ")
                text.append(f"{indent}  yield {', '.join(map(name, each.body.outputs))}".rstrip())
        return text

    return "\n".join([f"function {function.name}:", *lines(function.body, "  ")])


def verify_ssa(function: Function) -> None:
    def check(body: Body, defined: set[Value]) -> None:
        defined = defined | set(body.inputs)
        for each in body.instructions:
            problem = "an operand is not defined here" if not defined.issuperset(each.operands) else _problem(each)
            if problem:
                raise CompileError(f"malformed SSA in {function.name!r} at {each.op}: {problem}")
            if each.body:
                check(each.body, defined)
            defined.update(each.results if each.body else [each])
        if not defined.issuperset(body.outputs):
            raise CompileError(f"malformed SSA in {function.name!r}: a body yields a value that is not defined there")

    check(function.body, set())


def _problem(each: Value) -> str | None:
    def types(values: tuple[Value, ...]) -> list[tuple[DType, int]]:
        return [(value.dtype, value.width) for value in values]

    if isinstance(each.op, Op):
        if any(operand.width != each.width for operand in each.operands):
            return "the widths differ"
        return type_problem(each.op, each.dtype, [operand.dtype for operand in each.operands])
    if each.body:
        if not types(each.operands[1:]) == types(each.body.outputs) == types(each.results):
            return "the carried values change their types"
        if each.operands[0].width != 1 or (each.operands[0].dtype is bool_) != (each.op is Code.IF):
            return "the count or the condition has the wrong type"
    if each.op in (Code.LOAD, Code.STORE) and (each.operands[0].width != 1 or not each.operands[0].dtype.is_integer):
        return "an offset is a scalar integer"
    return None
