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
    FLOOR = enum.auto()
    CEIL = enum.auto()
    TRUNC = enum.auto()
    ROUND = enum.auto()  # ties to even
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()  # by any count in the graph, and by less than the width below it
    SHIFT_RIGHT = enum.auto()
    MULTIPLY_ADD = enum.auto()  # fused if that is faster
    FMA = enum.auto()  # always fused
    MULTIPLY_HIGH = enum.auto()  # the upper half of the whole product
    TRUNCATED_DIVIDE = enum.auto()  # the divisor is neither 0 nor -1
    WHERE = enum.auto()
    CAST = enum.auto()
    BITCAST = enum.auto()

    # Written out in terms of the others on the way into the tile IR.
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    POW = enum.auto()
    COPY_SIGN = enum.auto()
    NEXT_AFTER = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ERF = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    LOG_ADD_EXP = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    ATAN2 = enum.auto()
    HYPOT = enum.auto()
    PHILOX_LOW = enum.auto()  # half a random block, from the counter's two halves and the key
    PHILOX_HIGH = enum.auto()


COMPARISONS = frozenset([Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL])
CONVERSIONS = frozenset([Op.CAST, Op.BITCAST])
ROUNDINGS = frozenset([Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND])
ON_BITS = frozenset([Op.COPY_SIGN, Op.NEXT_AFTER])
"""Done in a narrow float's own format: float32 has other steps, and converting may lose the sign of a NaN."""
_UNARY_FUNCTIONS = frozenset([
    Op.EXP, Op.EXPM1, Op.SINH, Op.COSH, Op.TANH, Op.ERF, Op.LOG, Op.LOG1P, Op.LOG2, Op.LOG10, Op.ASINH, Op.ACOSH,
    Op.ATANH, Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN,
])  # fmt: skip
_FUNCTIONS = _UNARY_FUNCTIONS | ON_BITS | {Op.LOG_ADD_EXP, Op.ATAN2, Op.HYPOT}
_RANDOM = frozenset([Op.PHILOX_LOW, Op.PHILOX_HIGH])
COMPOSITE = _FUNCTIONS | _RANDOM | {Op.MAXIMUM, Op.MINIMUM, Op.FLOOR_DIVIDE, Op.REMAINDER, Op.POW}
FLOAT_ONLY = _FUNCTIONS | ROUNDINGS | {Op.DIVIDE, Op.SQRT, Op.FMA}
_OPERANDS = {
    **dict.fromkeys([Op.NEGATE, Op.ABS, Op.SQRT, *ROUNDINGS, *_UNARY_FUNCTIONS, *CONVERSIONS], 1),
    **dict.fromkeys([Op.WHERE, Op.MULTIPLY_ADD, Op.FMA, *_RANDOM], 3),
}
_NUMBERS = ("int", "uint", "float")
_KINDS = {
    **dict.fromkeys(FLOAT_ONLY, ("float",)),
    **dict.fromkeys([Op.MULTIPLY_HIGH, *_RANDOM], ("uint",)),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], ("bool", "int", "uint")),
    **dict.fromkeys([Op.SHIFT_LEFT, Op.SHIFT_RIGHT, Op.TRUNCATED_DIVIDE], ("int", "uint")),
    **dict.fromkeys([*COMPARISONS, Op.MAXIMUM, Op.MINIMUM], ("bool", *_NUMBERS)),
}


def accepts(op: Op, dtype: DType) -> bool:
    return dtype.kind in _KINDS.get(op, _NUMBERS)


def type_problem(op: Op, result: DType, operands: list[DType]) -> str | None:
    """What is wrong with these types, for the verifiers. There is no arithmetic on narrow floats."""
    if len(operands) != _OPERANDS.get(op, 2):
        return f"{op} cannot take {len(operands)} operands"
    if op in CONVERSIONS:
        fine = op is Op.CAST or (result.bits == operands[0].bits and bool_ not in (result, operands[0]))
    elif op is Op.WHERE:
        fine = operands == [bool_, result, result]
    else:
        dtype = operands[0]
        fine = set(operands) == {dtype} and accepts(op, dtype) and (not dtype.is_narrow or op in ON_BITS)
        fine &= result is (bool_ if op in COMPARISONS else dtype)
    return None if fine else f"{op} cannot make {result} from {operands}"
