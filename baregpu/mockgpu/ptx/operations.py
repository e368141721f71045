"""Finds the meaning of any opcode that only computes."""

import functools
from collections.abc import Callable

from baregpu.mockgpu.ptx import comparisons, conversions, float_ops, matrices, video
from baregpu.mockgpu.ptx.integer_ops import OPERATIONS
from baregpu.mockgpu.ptx.opcode import UNIMPLEMENTED, Opcode, Operation, Refused, parse_opcode

# Opcodes with too many combinations of modifiers for a table.
FAMILIES: dict[str, Callable[[Opcode], Operation]] = {
    **dict.fromkeys(float_ops.ARITHMETIC, float_ops.arithmetic),
    **dict.fromkeys(video.NAMES, video.operation),
    "copysign": float_ops.copy_sign,
    "cvt": conversions.conversion,
    "mma": matrices.multiplication,
    "movmatrix": matrices.transposition,
    "+spread": matrices.spreading,
    "set": comparisons.comparison,
    "setp": comparisons.comparison,
    "slct": comparisons.select_by_sign,
    "testp": comparisons.classification,
}


@functools.lru_cache(maxsize=4096)
def operation_of(text: str) -> Operation:
    opcode = parse_opcode(text)
    if opcode in OPERATIONS:
        return OPERATIONS[opcode]
    if opcode.name not in FAMILIES:
        raise Refused(UNIMPLEMENTED)
    return FAMILIES[opcode.name](opcode)
