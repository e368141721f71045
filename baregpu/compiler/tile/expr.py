"""Values of the tile IR.

An expression stands for a whole tile: it may depend on unrolled variables, and on one `Lane`, and is
written out only on the way to SSA. It is evaluated where a statement uses it.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from baregpu.compiler.index import Atom, Dim, Var, lower, upper, variables
from baregpu.compiler.ops import COMPARISONS, Op
from baregpu.core.adreno_image import TEXEL_CHANNELS, Texture
from baregpu.core.dtypes import DType, bfloat16, bool_, float32, int32, uint32, uint64


class Lane(Var):
    """A variable whose values are all taken at once, by the elements of a vector."""

    __slots__ = ()


class Space(enum.StrEnum):
    GLOBAL = enum.auto()
    SHARED = enum.auto()
    REGISTER = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class Array:
    """Global arrays start on a multiple of `alignment` bytes, and one that is written overlaps no other."""

    name: str
    space: Space
    dtype: DType
    size: int
    writable: bool = True
    alignment: int = 16
    lane: Lane | None = None
    """Makes each element of a register array a vector."""


class Image(NamedTuple):
    """A global array that is only read, as the texture unit sees it."""

    array: Array
    texture: Texture

    def __str__(self) -> str:
        return f"{self.array.name} as {self.texture.width}x{self.texture.height}"


class Form(enum.StrEnum):
    """Everything but the elementwise operations. The comment gives the operands, then `arg`."""

    CONSTANT = enum.auto()  # none; the bit pattern
    INDEX = enum.auto()  # none; an index, as a value
    NEGATIVE = enum.auto()  # none; an index, compared with zero
    LOAD = enum.auto()  # perhaps a mask, where false gives zero; (array, index)
    TEXEL = enum.auto()  # int32 x and y; an Image
    SHUFFLE = enum.auto()  # a uint32; n: its value in the thread whose place in the wave is ours xor n
    PART = enum.auto()  # a vector; (lane, index): its elements at an index that is constant or depends on a lane
    JOIN = enum.auto()  # scalars, or vectors of one width; the lane of the vector that they make, end to end
    ADDRESS = enum.auto()  # none; (array, index): in bytes, as a uint32 in shared memory and a uint64 in global memory
    QUICK = enum.auto()  # float32 values; a Quick
    REPEAT = enum.auto()  # a count, then the first state; (the STATE values, the next state in terms of them)
    STATE = enum.auto()  # none
    RESULT = enum.auto()  # a REPEAT; which part of its last state


class Quick(enum.StrEnum):
    """Functions that a GPU has an instruction for. Results may differ between chips."""

    EXP2 = enum.auto()  # to about 2 units in the last place; what would be subnormal is zero
    MAXIMUM = enum.auto()  # a number wins over NaN
    BFLOAT16 = enum.auto()  # rounds to nearest even


Number = int | float


class Expr:
    __slots__ = ("arg", "dtype", "op", "operands", "reads", "variables")

    def __init__(self, op: Op | Form, dtype: DType, operands: tuple[Expr, ...] = (), arg: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands
        self.arg = arg
        self.variables: frozenset[Var] = frozenset().union(*(operand.variables for operand in operands))
        self.reads: frozenset[Array] = frozenset().union(*(operand.reads for operand in operands))
        """The writable arrays that the value depends on."""
        if op is Form.PART:
            self.variables -= {arg[0]}
        elif op is Form.JOIN:
            self.variables = self.variables.difference(lanes(self.variables)) | {arg}
        elif op is Form.TEXEL:
            self.variables |= {vector_lane(TEXEL_CHANNELS)}
        elif op is Form.LOAD:
            self.variables |= {arg[0].lane} - {None}
            self.reads |= {arg[0]} if arg[0].writable else set()
        if op in (Form.INDEX, Form.NEGATIVE):
            self.variables |= variables(arg)
        elif op in (Form.LOAD, Form.PART, Form.ADDRESS):
            self.variables |= variables(arg[1])

    def like(self, other: Expr | Number) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def __add__(self, other: Expr | Number) -> Expr:
        return apply(Op.ADD, self, self.like(other))

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply(Op.SUBTRACT, self, self.like(other))

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply(Op.MULTIPLY, self, self.like(other))

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply(Op.DIVIDE, self, self.like(other))

    def __and__(self, other: Expr | int) -> Expr:
        return apply(Op.AND, self, self.like(other))

    def __or__(self, other: Expr | int) -> Expr:
        return apply(Op.OR, self, self.like(other))

    def __xor__(self, other: Expr | int) -> Expr:
        return apply(Op.XOR, self, self.like(other))

    def __invert__(self) -> Expr:
        """Of a condition."""
        return self ^ TRUE

    def __neg__(self) -> Expr:
        return apply(Op.NEGATE, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def __lshift__(self, other: Expr | int) -> Expr:
        return apply(Op.SHIFT_LEFT, self, self.like(other))

    def __rshift__(self, other: Expr | int) -> Expr:
        return apply(Op.SHIFT_RIGHT, self, self.like(other))

    def __lt__(self, other: Expr | Number) -> Expr:
        return apply(Op.LESS, self, self.like(other))

    def __gt__(self, other: Expr | Number) -> Expr:
        return apply(Op.LESS, self.like(other), self)

    def __le__(self, other: Expr | Number) -> Expr:
        return apply(Op.LESS_EQUAL, self, self.like(other))

    def equals(self, other: Expr | Number) -> Expr:
        return apply(Op.EQUAL, self, self.like(other))

    def differs(self, other: Expr | Number) -> Expr:
        return apply(Op.NOT_EQUAL, self, self.like(other))

    def times_plus(self, factor: Expr | Number, addend: Expr | Number) -> Expr:
        return apply(Op.MULTIPLY_ADD, self, self.like(factor), self.like(addend))

    def fma(self, factor: Expr | Number, addend: Expr | Number) -> Expr:
        """As `times_plus`, but with one rounding on every processor."""
        return apply(Op.FMA, self, self.like(factor), self.like(addend))

    def cast(self, dtype: DType) -> Expr:
        """As the hardware converts; `functions.convert` covers every pair of dtypes."""
        return self if dtype is self.dtype else Expr(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Expr(Op.BITCAST, dtype, (self,))


class Computed(Atom):
    """A value used as an index. It must lie between 0 and `hi`, and read no writable array."""

    __slots__ = ("value",)
    _numbers = itertools.count()

    def __init__(self, value: Expr, hi: int) -> None:
        self.value = value
        self.hi = hi
        self.key = f"computed{next(self._numbers):09}"
        self.variables = value.variables


def constant(value: Number, dtype: DType) -> Expr:
    return Expr(Form.CONSTANT, dtype, (), dtype.encode(value))


TRUE, FALSE = constant(True, bool_), constant(False, bool_)


def apply(op: Op, *operands: Expr) -> Expr:
    return Expr(op, bool_ if op in COMPARISONS else operands[-1].dtype, operands)


def where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or condition is FALSE:
        return chosen if condition is TRUE else otherwise
    return apply(Op.WHERE, condition, chosen, otherwise)


def repeat(count: Expr, first: Sequence[Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """The state after `count` steps, an int32 or a bool. A step may also use whatever `count` and `first` do.

    All elements of a vector take as many steps as any of them needs, so a further step must do no harm.
    """
    state = tuple(Expr(Form.STATE, value.dtype) for value in first)
    loop = Expr(Form.REPEAT, bool_, (count, *first), (state, tuple(step(*state))))
    return [Expr(Form.RESULT, value.dtype, (loop,), number) for number, value in enumerate(first)]


def rarely(condition: Expr, chosen: Sequence[Expr], otherwise: Sequence[Expr]) -> list[Expr]:
    """As `where`, but `chosen` is computed only if some element of the vector wants it."""
    return repeat(
        condition, otherwise, lambda *_: [where(condition, *pair) for pair in zip(chosen, otherwise, strict=True)]
    )


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            result = condition if result is TRUE else result & condition
    return result


def lanes(found: Iterable[Var]) -> list[Lane]:
    return [variable for variable in found if isinstance(variable, Lane)]


def below(index: Dim, limit: Dim) -> Expr:
    """`index < limit`, decided now if the bounds allow, and the same for a whole vector if the alignment does."""
    difference = index - limit
    if upper(difference) < 0 or lower(difference) >= 0:
        return TRUE if upper(difference) < 0 else FALSE
    for lane in lanes(variables(difference)):
        coarse = difference // (lane.hi + 1)
        if lane not in variables(coarse):
            difference = coarse
    return Expr(Form.NEGATIVE, bool_, (), difference)


def nth(position: Dim, values: Sequence[Expr]) -> Expr:
    """`values[position]`, for a position that is known only at run time. The last serves any beyond it."""
    result = values[-1]
    for number in reversed(range(len(values) - 1)):
        result = where(below(position, number + 1), values[number], result)
    return result


def index_value(index: Dim, dtype: DType) -> Expr:
    return Expr(Form.INDEX, dtype, (), index)


def load(array: Array, index: Dim, mask: Expr = TRUE) -> Expr:
    if mask is FALSE:
        return constant(0, array.dtype)
    return Expr(Form.LOAD, array.dtype, () if mask is TRUE else (mask,), (array, index))


def texel(image: Image, x: Dim, y: Dim) -> Expr:
    """Four float32 values in `vector_lane`, whatever the channels' size. Outside the image they are zeros."""
    return Expr(Form.TEXEL, float32, (index_value(x, int32), index_value(y, int32)), image)


def part(vector: Expr, lane: Lane, index: Dim) -> Expr:
    return Expr(Form.PART, vector.dtype, (vector,), (lane, index))


def vector_lane(width: int) -> Lane:
    """The same lane for all who ask for this width."""
    return Lane("element", width - 1)


def join(parts: Sequence[Expr], lane: Lane) -> Expr:
    """Each part fills an equal share of the lane. A lone part is in that lane already."""
    return parts[0] if len(parts) == 1 else Expr(Form.JOIN, parts[0].dtype, tuple(parts), lane)


def address(array: Array, index: Dim) -> Expr:
    return Expr(Form.ADDRESS, uint32 if array.space is Space.SHARED else uint64, (), (array, index))


def quick(function: Quick, *operands: Expr) -> Expr:
    return Expr(Form.QUICK, bfloat16 if function is Quick.BFLOAT16 else operands[0].dtype, operands, function)
