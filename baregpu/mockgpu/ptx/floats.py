"""PTX's float formats and rounding modes. Both kinds of half are computed in a wider type."""

from collections.abc import Callable

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, F64, U16, U32, U64, Value, where

FORMATS = ("f16", "bf16", "f32", "f64")
ROUNDINGS = "rn rz rm rp"
LARGEST = {"f16": 65504.0, "bf16": float.fromhex("0x1.fep127")}
_HOST_ROUNDINGS = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # As llvm.set.rounding numbers them


def decode(bits: Value, name: str, *, flush: bool = False) -> Value:
    """The exact value, as f32 or f64."""
    if name == "bf16":
        x = (bits.unsigned.to(U32) << 16).view(F32)
    else:
        x = bits.view(F16).to(F32) if name == "f16" else bits.view(F32 if name == "f32" else F64)
    smallest = n.smallest_normal(F16 if name == "f16" else x.type)
    return where(abs(x) < smallest, n.copy_sign(0, x), x) if flush else x


def encode(x: Value, name: str, rounding: str = "rn") -> Value:
    """Round an f32 or f64 once, and give the bits. What a NaN becomes is the caller's to say."""
    if name == "f16":
        bits = n.to_half(x).unsigned
    elif name == "bf16":
        single = n.to_odd_single(x).unsigned
        bits = (single + 0x7FFF + (single >> 16 & 1) >> 16).to(U16)
    else:
        bits = x.to(F32 if name == "f32" else F64).unsigned
    if rounding == "rn" or bits.type.bits >= x.type.bits:
        return bits
    near = decode(bits, name).to(x.type)
    wrong = abs(near) > abs(x) if rounding == "rz" else near > x if rounding == "rm" else near < x
    return where(wrong, where(abs(near) > abs(x), bits - 1, bits + 1), bits)


def canonical(bits: Value, is_nan: Value) -> Value:
    """NVIDIA's arithmetic has one NaN for each type but f64: all ones, except the sign."""
    return bits if bits.type.bits == 64 else where(is_nan, (1 << bits.type.bits - 1) - 1, bits)


def flushed(bits: Value, name: str) -> Value:
    sign = 1 << bits.type.bits - 1
    return where(decode(bits, name, flush=True).eq(0), bits & sign, bits)


def rounded(rounding: str, function: Callable[..., Value], *operands: Value) -> Value:
    """One IEEE operation, in the host's own rounding mode of that name."""
    if rounding == "rn":
        return function(*operands)
    builder = operands[0].builder
    builder.emit(f"call void @llvm.set.rounding(i32 {_HOST_ROUNDINGS[rounding]})")
    result = n.pinned(function(*map(n.pinned, operands)))
    builder.emit(f"call void @llvm.set.rounding(i32 {_HOST_ROUNDINGS['rn']})")
    return result


def fma_to_odd(a: Value, b: Value, c: Value) -> Value:
    """For halves: an f64 that rounds as the exact result would. The product is exact; the sum's error is Knuth's."""
    product, addend = a.to(F64) * b.to(F64), c.to(F64)
    total = product + addend
    virtual = total - product
    error = (product - (total - virtual)) + (addend - virtual)
    overshot = (total.signed ^ error.signed) < 0
    return where(error.ne(0), (total.unsigned - overshot.to(U64) | 1).view(F64), total)
