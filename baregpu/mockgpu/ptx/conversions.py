"""cvt."""

import functools
import operator

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F32, F64, I32, U32, Type, Value, where
from baregpu.mockgpu.ptx import floats, small_floats
from baregpu.mockgpu.ptx.opcode import TYPES, UNIMPLEMENTED, Opcode, Operation, Refused

INTEGERS = ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64")
PACKED = ("u2", "u4", "u8", "u16", "s2", "s4", "s8", "s16")
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
EXCESS_BITS = 0x7FF  # Of a 64-bit integer, those that an f64 may have no room for


def conversion(opcode: Opcode) -> Operation:
    if "pack" in opcode.modifiers:
        return _packing(opcode)
    if len(opcode.types) != 2:
        raise Refused(UNIMPLEMENTED)
    if not small_floats.NAMES.isdisjoint(opcode.types):
        return small_floats.conversion(opcode)
    target, source = opcode.types
    outputs, inputs = (TYPES[target],), (TYPES[source],)
    if target in INTEGERS and source in INTEGERS:
        opcode.allow("sat")
        return Operation(opcode, outputs, inputs, functools.partial(_resize, TYPES[target], bool(opcode.modifiers)))
    if target in INTEGERS and source in floats.FORMATS:
        opcode.allow(f"{' '.join(TO_WHOLE)} ftz sat")
        whole = TO_WHOLE[opcode.choice(" ".join(TO_WHOLE))]
        return Operation(opcode, outputs, inputs, functools.partial(_to_integer, opcode, whole))
    opcode.allow(f"{floats.ROUNDINGS} {' '.join(TO_WHOLE)} ftz sat relu" + " satfinite" * ("f16" in target))
    rounding = opcode.choice(f"{floats.ROUNDINGS} {' '.join(TO_WHOLE)}", "rn")
    convert = functools.partial(_to_float, opcode, target.removesuffix("x2"), rounding)
    if target in ("f16x2", "bf16x2") and source == "f32":
        return Operation(opcode, outputs, inputs * 2, lambda high, low: n.join(convert(low), convert(high)))
    if target in floats.FORMATS and source in (*INTEGERS, *floats.FORMATS):
        return Operation(opcode, outputs, inputs, convert)
    raise Refused(UNIMPLEMENTED)


def _packing(opcode: Opcode) -> Operation:
    """Two saturated integers, below what a third operand holds if they leave room."""
    opcode.allow("pack sat")
    target = opcode.types[0] if opcode.types else ""
    if opcode.types[1:] != (("s32",) if target in ("u16", "s16") else ("s32", "b32")) or target not in PACKED:
        raise Refused(UNIMPLEMENTED)
    bits = int(target[1:])

    def pack(a: Value, b: Value, rest: Value | None = None) -> Value:
        high, low = (n.clamp(x, *_limits(Type(target[0].replace("s", "i"), bits))) & (1 << bits) - 1 for x in (a, b))
        return high << bits | low if rest is None else (rest << bits | high) << bits | low

    return Operation(opcode, (U32,), (I32, I32, U32)[: len(opcode.types)], pack)


def _limits(element: Type) -> tuple[int, int]:
    lowest = -(1 << element.bits - 1) if element.kind == "i" else 0
    return lowest, lowest + (1 << element.bits) - 1


def _resize(target: Type, saturate: bool, x: Value) -> Value:
    if saturate:
        (lowest, highest), (own_lowest, own_highest) = _limits(target), _limits(x.type)
        x = n.clamp(x, max(lowest, own_lowest), min(highest, own_highest))
    return x.to(target)


def _decode(opcode: Opcode, bits: Value) -> Value:
    source = opcode.types[1]
    return floats.decode(bits, source, flush=source == "f32" and "ftz" in opcode.modifiers)


def _to_integer(opcode: Opcode, whole: str, bits: Value) -> Value:
    x, target = _decode(opcode, bits), TYPES[opcode.types[0]]
    of_nan = 1 << target.bits - 1 if x.type == F64 or target.bits == 64 else 0
    return where(n.is_nan(x), of_nan, n.to_integer(x.intrinsic(whole), target))


def _from_integer(x: Value, target: str, rounding: str) -> Value:
    """A float that is the result, or that rounds to it."""
    if rounding == "rn" and target in ("f32", "f64"):
        return x.to(TYPES[target])
    if x.type.bits < 64:
        return x.to(F64 if x.type.bits == 32 else F32)
    if target == "f64":
        return floats.rounded(rounding, operator.add, (x >> 32).to(F64) * 2.0**32, n.split(x)[0].to(F64))
    odd = (x | (x & EXCESS_BITS) + EXCESS_BITS) & ~EXCESS_BITS
    return where(abs(x).unsigned < 1 << 53, x, odd).to(F64)


def _to_float(opcode: Opcode, target: str, rounding: str, bits: Value) -> Value:
    source, modifiers = opcode.types[1], opcode.modifiers
    direction = "rn" if rounding in TO_WHOLE else rounding
    x = _from_integer(bits, target, direction) if source in INTEGERS else _decode(opcode, bits)
    if rounding in TO_WHOLE:
        x = x.intrinsic(TO_WHOLE[rounding])
    if "sat" in modifiers:
        x = n.clamp(x, 0, 1)
    if "relu" in modifiers:
        x = where(x <= 0, 0, x)
    if "satfinite" in modifiers:
        x = where(abs(x) > floats.LARGEST[target], n.copy_sign(floats.LARGEST[target], x), x)
    result = floats.encode(x, target, direction)
    if target == "f32" and "ftz" in modifiers:
        result = floats.flushed(result, target)
    keeps_payload = target == "f32" and source in ("bf16", "f64")
    return result if keeps_payload else floats.canonical(result, n.is_nan(x))
