"""Float arithmetic."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F32, F64, Value, where
from baregpu.mockgpu.ptx import floats
from baregpu.mockgpu.ptx.opcode import TYPES, UNIMPLEMENTED, Opcode, Operation, Refused, on_halves

HALVES = "f16 bf16 f16x2 bf16x2"
ALL = f"{HALVES} f32 f64 f32x2"
UPPER_WORD = 0xFFFFFFFF << 32


class Arithmetic(NamedTuple):
    arity: int
    types: str
    modifiers: str
    function: Callable[..., Value]


def _root(x: Value) -> Value:
    return x.intrinsic("sqrt")


def _tanh(x: Value) -> Value:
    decay = n.exp2(abs(x) * (-2 / math.log(2)))
    series = x * n.polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315])
    return where(abs(x) < 0.125, series, n.copy_sign((1 - decay) / (decay + 1), x))


def _extreme(opcode: Opcode, a: Value, b: Value) -> Value:
    """A NaN loses unless .NaN says otherwise, and -0 is less than +0."""
    sign = (a.unsigned ^ b.unsigned).view(a.type)
    if "abs" in opcode.modifiers:
        a, b = abs(a), abs(b)
    if opcode.name == "min":
        result = where(a.eq(b), (a.unsigned | b.unsigned).view(a.type), n.minimum(a, b))
    else:
        result = where(a.eq(b), (a.unsigned & b.unsigned).view(a.type), n.maximum(a, b))
    result = where(n.is_nan(a if "NaN" in opcode.modifiers else b), a, result)
    return n.copy_sign(result, sign) if "xorsign" in opcode.modifiers else result


_ROUNDED = f"{floats.ROUNDINGS} ftz"
ARITHMETIC = {
    "add": Arithmetic(2, ALL, f"{_ROUNDED} sat", operator.add),
    "sub": Arithmetic(2, ALL, f"{_ROUNDED} sat", operator.sub),
    "mul": Arithmetic(2, ALL, f"{_ROUNDED} sat", operator.mul),
    "fma": Arithmetic(3, ALL, f"{_ROUNDED} sat relu", n.fma),
    "mad": Arithmetic(3, "f32 f64", f"{_ROUNDED} sat", n.fma),
    "div": Arithmetic(2, "f32 f64", f"{_ROUNDED} approx full", operator.truediv),
    "rcp": Arithmetic(1, "f32 f64", f"{_ROUNDED} approx", lambda x: 1 / x),
    "sqrt": Arithmetic(1, "f32 f64", f"{_ROUNDED} approx", _root),
    "rsqrt": Arithmetic(1, "f32 f64", "approx ftz", lambda x: 1 / _root(x.to(F64))),
    "ex2": Arithmetic(1, f"{HALVES} f32", "approx ftz", n.exp2),
    "lg2": Arithmetic(1, "f32", "approx ftz", n.log2),
    "sin": Arithmetic(1, "f32", "approx ftz", lambda x: n.sin_turns(x * (1 / math.tau))),
    "cos": Arithmetic(1, "f32", "approx ftz", lambda x: n.cos_turns(x * (1 / math.tau))),
    "tanh": Arithmetic(1, f"{HALVES} f32", "approx", _tanh),
    "abs": Arithmetic(1, ALL, "ftz", abs),
    "neg": Arithmetic(1, ALL, "ftz", operator.neg),
    "min": Arithmetic(2, ALL, "ftz NaN xorsign abs +three", _extreme),
    "max": Arithmetic(2, ALL, "ftz NaN xorsign abs +three", _extreme),
}


def arithmetic(opcode: Opcode) -> Operation:
    if opcode.name in ("add", "sub", "fma") and opcode.types in (("f32", "f16"), ("f32", "bf16")):
        return _mixed(opcode)
    arity, types, modifiers, _ = ARITHMETIC[opcode.name]
    opcode.allow(modifiers)
    type_name, rounding = opcode.only_type(types), opcode.choice(floats.ROUNDINGS, "rn")
    is_flushed_double = type_name == "f64" and "ftz" in opcode.modifiers and opcode.name not in ("rcp", "rsqrt")
    if is_flushed_double or (type_name in HALVES.split() and rounding != "rn"):
        raise Refused(UNIMPLEMENTED)
    function: Callable[..., Value] = functools.partial(_compute, opcode, type_name.removesuffix("x2"), rounding)
    element = TYPES[type_name]
    return Operation(
        opcode._replace(modifiers=opcode.modifiers - {"rn"}),
        (element,),
        (element,) * (arity + ("+three" in opcode.modifiers)),
        on_halves(function) if type_name.endswith("x2") else function,
    )


def _mixed(opcode: Opcode) -> Operation:
    """From sm_100 on: all operands but the last are halves, and are widened first."""
    opcode.allow(f"{floats.ROUNDINGS} sat")
    half, wide = opcode.types[1], arithmetic(opcode._replace(types=("f32",)))

    def function(*operands: Value) -> Value:
        result: Value = wide.function(*(floats.decode(bits, half) for bits in operands[:-1]), operands[-1])
        return result

    return Operation(opcode, wide.outputs, (TYPES[half],) * (len(wide.inputs) - 1) + (F32,), function)


def copy_sign(opcode: Opcode) -> Operation:
    opcode.allow("")
    element = TYPES[opcode.only_type("f32 f64")]
    return Operation(opcode, (element,), (element, element), lambda sign, magnitude: n.copy_sign(magnitude, sign))


def _compute(opcode: Opcode, name: str, rounding: str, *operands: Value) -> Value:
    function, flush = ARITHMETIC[opcode.name].function, "ftz" in opcode.modifiers
    is_coarse = name == "f64" and flush  # rcp and rsqrt then see and give only the upper word.
    if is_coarse:
        operands = (operands[0].unsigned & UPPER_WORD,)
    values = [floats.decode(operand, name, flush=flush) for operand in operands]
    if function is _extreme:
        result = functools.reduce(functools.partial(_extreme, opcode), values)
    elif function is n.fma and name in ("f16", "bf16"):
        result = floats.fma_to_odd(*values)
    elif opcode.name == "div" and "approx" in opcode.modifiers:
        # It multiplies by a reciprocal that cannot be denormal.
        result = where(abs(values[1]) > 1 / n.smallest_normal(F32), values[0] * (0 / values[1]), function(*values))
    else:
        result = floats.rounded(rounding, function, *values)
        if flush and name == "f32" and opcode.name in ("mul", "fma", "mad"):
            # Silicon rounds to 24 bits before it flushes, so nothing rounds up from the denormals to the least normal.
            doubled = floats.rounded(rounding, function, values[0] * 2, values[1], *(c * 2 for c in values[2:]))
            result = where(abs(doubled) < 2 * n.smallest_normal(F32), n.copy_sign(0, result), result)
    if "sat" in opcode.modifiers:
        result = n.clamp(result, 0, 1)
    if "relu" in opcode.modifiers:
        result = where(result <= 0, 0, result)
    bits = floats.encode(result, name)
    if is_coarse:
        bits = where(n.is_nan(result), 0x7FFFFFFF << 32, bits & UPPER_WORD)
    return floats.canonical(floats.flushed(bits, name) if flush else bits, n.is_nan(result))
