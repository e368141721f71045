"""The SIMD video instructions, on whole operands: those that select bytes or halves are refused as they are read."""

import functools
import operator
from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import U32, Value, where
from baregpu.mockgpu.ptx.comparisons import ORDERED
from baregpu.mockgpu.ptx.opcode import UNIMPLEMENTED, Opcode, Operation, Refused

FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vavrg": lambda a, b: where(a + b >= 0, a + b + 1, a + b) >> 1,
    "vabsdiff": lambda a, b: abs(a - b),
    "vmin": n.minimum,
    "vmax": n.maximum,
}
NAMES = [f"{name}{count}" for name in (*FUNCTIONS, "vset") for count in (2, 4)]


def operation(opcode: Opcode) -> Operation:
    compares = opcode.name.startswith("vset")
    opcode.allow(f"add {opcode.choice(ORDERED)}" if compares else "add sat")
    if len(opcode.types) != 3 - compares or not set(opcode.types) <= {"u32", "s32"}:
        raise Refused(UNIMPLEMENTED)
    return Operation(opcode, (U32,), (U32,) * 3, functools.partial(_compute, opcode))


def _compute(opcode: Opcode, a: Value, b: Value, c: Value) -> Value:
    name, bits = opcode.name[:-1], 32 // int(opcode.name[-1])
    adds, lowest = "add" in opcode.modifiers, -(1 << bits - 1) * (opcode.types[0] == "s32")
    result = c if adds else c.like(0)
    for shift in range(0, 32, bits):
        x, y = (
            n.extend((word.signed if type_name == "s32" else word) >> shift, bits).signed
            for word, type_name in zip((a, b), opcode.types[-2:], strict=True)
        )
        part = x.compare(opcode.choice(ORDERED), y).to(U32) if name == "vset" else FUNCTIONS[name](x, y)
        if "sat" in opcode.modifiers:
            part = n.clamp(part, lowest, lowest + (1 << bits) - 1)
        result += part if adds else (part & (1 << bits) - 1) << shift
    return result
