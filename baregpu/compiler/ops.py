"""Elementwise operations: one vocabulary for all three levels."""

import enum

from baregpu.core.dtypes import DType, bool_


class Op(enum.StrEnum):
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    NEGATE = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    MULTIPLY_ADD = enum.auto()
    WHERE = enum.auto()
    CAST = enum.auto()
    BITCAST = enum.auto()

    # Written out in terms of the others on the way into the tile IR.
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    TANH = enum.auto()


COMPARISONS = frozenset([Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL])
CONVERSIONS = frozenset([Op.CAST, Op.BITCAST])
COMPOSITE = frozenset([Op.MAXIMUM, Op.MINIMUM, Op.EXP, Op.LOG, Op.TANH])
_UNARY = frozenset([Op.NEGATE, Op.ABS, Op.SQRT, Op.EXP, Op.LOG, Op.TANH]) | CONVERSIONS
_NUMBERS = ("int", "uint", "float")
_KINDS = {
    **dict.fromkeys([Op.DIVIDE, Op.SQRT, Op.EXP, Op.LOG, Op.TANH], ("float",)),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], ("bool", "int", "uint")),
    **dict.fromkeys([Op.SHIFT_LEFT, Op.SHIFT_RIGHT], ("int", "uint")),
    **dict.fromkeys([*COMPARISONS, Op.MAXIMUM, Op.MINIMUM], ("bool", *_NUMBERS)),
}


def accepts(op: Op, dtype: DType) -> bool:
    return dtype.kind in _KINDS.get(op, _NUMBERS)


def type_problem(op: Op, result: DType, operands: list[DType]) -> str | None:
    """What is wrong with these types, for the verifiers. Half-precision values are only moved and converted."""
    if len(operands) != (1 if op in _UNARY else 3 if op in (Op.WHERE, Op.MULTIPLY_ADD) else 2):
        return f"{op} cannot take {len(operands)} operands"
    if op in CONVERSIONS:
        fine = op is Op.CAST or (result.bits == operands[0].bits and bool_ not in (result, operands[0]))
    elif op is Op.WHERE:
        fine = operands == [bool_, result, result]
    else:
        dtype = operands[0]
        fine = set(operands) == {dtype} and accepts(op, dtype) and not dtype.is_half
        fine &= result is (bool_ if op in COMPARISONS else dtype)
    return None if fine else f"{op} cannot make {result} from {operands}"
