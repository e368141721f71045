"""ALU opcodes that compilers emit only for builtins: media, cube maps, dot products, 8-bit floats, trigonometry.

Importing this adds them to the tables of scalar_ops.py and vector_ops.py.
"""

import functools
import math
from functools import partial

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32, F64, I16, I32, U8, U16, U32, U64, Type, Value, where
from baregpu.mockgpu.rdna import floats
from baregpu.mockgpu.rdna.opcode import Table
from baregpu.mockgpu.rdna.scalar_ops import SOP1, nonzero
from baregpu.mockgpu.rdna.small_floats import FLOAT8, Float8, from_brain, to_brain
from baregpu.mockgpu.rdna.vector_ops import VOP1, VOP2, VOP3, VOP3P

# v_trig_preop_f64
TWO_OVER_PI_BITS = 1201
SEGMENT_BITS = 53
FIRST_SHIFTED_EXPONENT = 1077
FIRST_SCALED_EXPONENT, LARGE_SCALE = 1968, 128
TABLE_WORDS = 64  # Of 64 bits; no shift reaches further

DESTINATION_BYTE, DESTINATION_HALF = 2, 3  # Their places in OPSEL


def _parts(x: Value, bits: int) -> list[Value]:
    return [x >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]


def _replace_part(old: Value, part: Value, bits: int, index: Value) -> Value:
    return old & ~(old.like((1 << bits) - 1) << index * bits) | part.to(U32) << index * bits


def _differences(bits: int, a: Value, b: Value, c: Value, masked: bool = False) -> Value:
    """The sum of absolute differences. Masked, it leaves out the parts that are zero in `b`."""
    for x, y in zip(_parts(a, bits), _parts(b, bits), strict=True):
        distance = n.maximum(x, y) - n.minimum(x, y)
        c += where(y.eq(0), 0, distance) if masked else distance
    return c


def _sliding_differences(masked: bool, a: Value, b: Value, c: Value) -> Value:
    sums = [_differences(8, (a >> 8 * i).to(U32), b, (c >> 16 * i).to(U32), masked).to(U16) for i in range(4)]
    return n.join(n.join(*sums[:2]), n.join(*sums[2:]))


def _average_bytes(a: Value, b: Value, round_up: Value) -> Value:
    averages = [
        (x + y + (z & 1) >> 1).to(U8) for x, y, z in zip(*(_parts(v, 8) for v in (a, b, round_up)), strict=True)
    ]
    return n.join(n.join(*averages[:2]), n.join(*averages[2:]))


def _normalized(target: Type, x: Value) -> Value:
    limit = 0x7FFF if target.kind == "i" else 0xFFFF
    scaled = n.clamp(where(n.is_nan(x), 0, x.to(F32)), -1 if target.kind == "i" else 0, 1).to(F64) * limit
    return scaled.intrinsic("rint").to(I32).to(target)


def _normalized_pair(target: Type, a: Value, b: Value) -> Value:
    return n.join(_normalized(target, a), _normalized(target, b))


def _fma_zero_wins(a: Value, b: Value, c: Value) -> Value:
    return where(a.eq(0) | b.eq(0), c, n.fma(a, b, c))


def _packed_fma(a: Value, b: Value, c: Value) -> Value:
    halves = zip(*(n.split(x) for x in (a, b, c)), strict=True)
    return n.join(*(n.fma(*(x.view(F16) for x in half)) for half in halves))


def _cube(index: int, x: Value, y: Value, z: Value) -> Value:
    """Of the face that the direction meets: its number, the coordinates S and T, and twice the major axis."""
    on_x = ((x < 0).to(F32), where(x < 0, z, -z), -y, x * 2)
    on_y = ((y < 0).to(F32) + 2, x, where(y < 0, -z, z), y * 2)
    on_z = ((z < 0).to(F32) + 4, where(z < 0, -x, x), -y, z * 2)
    return where(
        (abs(z) >= abs(x)) & (abs(z) >= abs(y)), on_z[index], where(abs(y) >= abs(x), on_y[index], on_x[index])
    )


@functools.cache
def _two_over_pi() -> list[int]:
    """The hardware's bits of its fraction, highest word first, by Machin's formula."""
    one = 1 << TWO_OVER_PI_BITS + 64

    def arctan_of_inverse(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(int(math.log(one, x)) // 2 + 1))

    fraction = (2 * one << TWO_OVER_PI_BITS) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))
    fraction <<= 64 * TABLE_WORDS - TWO_OVER_PI_BITS
    return [fraction >> 64 * word & (1 << 64) - 1 for word in reversed(range(TABLE_WORDS))]


def _segment_of_two_over_pi(x: Value, segment: Value) -> Value:
    s, exponent = x.builder, n.biased_exponent(x)
    shift = (segment & 31).signed * SEGMENT_BITS + n.maximum(exponent - FIRST_SHIFTED_EXPONENT, 0)
    table = s.vector(_two_over_pi(), U64)
    windows = []
    for offset in (0, 1):
        window = x.unsigned
        for lane in range(x.lanes):
            word = table.lane((shift.lane(lane) >> 6) + offset)
            window = s.value(f"insertelement {window}, {word}, i32 {lane}", U64, x.lanes)
        windows.append(window)
    bits = windows[0].intrinsic("fshl", windows[1], shift.to(U64)) >> 64 - SEGMENT_BITS
    scale = (exponent >= FIRST_SCALED_EXPONENT).to(I32) * LARGE_SCALE - SEGMENT_BITS - shift
    return n.ldexp(bits.signed.to(F64), scale)


def _brain_dot2(a: Value, b: Value, c: Value) -> Value:
    return n.fma(from_brain(a >> 16), from_brain(b >> 16), n.fma(from_brain(a), from_brain(b), c))


def _any_in_quad(a: Value) -> Value:
    """In the lowest bit of each four."""
    return (a | a >> 1 | a >> 2 | a >> 3) & (1 << a.type.bits) // 15


def _quad_mask(a: Value) -> Value:
    quads = _any_in_quad(a)
    return sum((quads >> 3 * quad & 1 << quad for quad in range(a.type.bits // 4)), a.like(0))


SOP1.add(20, "s_bitreplicate_b64_b32", "u64 = u32", lambda a: a.to_lanes().shuffle(sorted(2 * [*range(32)])).to_mask())
for wide, t in enumerate(("32", "64")):
    SOP1.add(26 + wide, f"s_quadmask_b{t}", f"u{t} scc = u{t}", nonzero(_quad_mask))
    SOP1.add(28 + wide, f"s_wqm_b{t}", f"u{t} scc = u{t}", nonzero(lambda a: _any_in_quad(a) * 15))

VOP2.add(6, "v_fmac_dx9_zero_f32", "f32 = f32 f32 f32@dst", _fma_zero_wins)
VOP2.add(60, "v_pk_fmac_f16", "u32 = u32 u32 u32@dst", _packed_fma)
VOP3.add(521, "v_fma_dx9_zero_f32", "f32 = f32 f32 f32", _fma_zero_wins)
for index, name in enumerate(("id", "sc", "tc", "ma")):
    VOP3.add(524 + index, f"v_cube{name}_f32", "f32 = f32 f32 f32", partial(_cube, index))
VOP3.add(533, "v_lerp_u8", "u32 = u32 u32 u32", _average_bytes)
VOP3.add(546, "v_sad_u8", "u32 = u32 u32 u32", partial(_differences, 8))
VOP3.add(547, "v_sad_hi_u8", "u32 = u32 u32 u32", lambda a, b, c: (_differences(8, a, b, c.like(0)) << 16) + c)
VOP3.add(548, "v_sad_u16", "u32 = u32 u32 u32", partial(_differences, 16))
VOP3.add(
    550,
    "v_cvt_pk_u8_f32",
    "u32 = f32 u32 u32",
    lambda a, index, old: _replace_part(old, n.to_integer(a.intrinsic("rint"), U8), 8, index & 3),
)
VOP3.add(569, "v_msad_u8", "u32 = u32 u32 u32", partial(_differences, 8, masked=True))
VOP3.add(570, "v_qsad_pk_u16_u8", "u64 = u64 u32 u64", partial(_sliding_differences, False))
VOP3.add(571, "v_mqsad_pk_u16_u8", "u64 = u64 u32 u64", partial(_sliding_differences, True))
for index, (t, target) in enumerate((("i16", I16), ("u16", U16))):
    VOP1.add(99 + index, f"v_cvt_norm_{t}_f16", f"{t} = f16", partial(_normalized, target))
    VOP3.add(786 + index, f"v_cvt_pk_norm_{t}_f16", "u32 = f16 f16", partial(_normalized_pair, target))
    VOP3.add(801 + index, f"v_cvt_pk_norm_{t}_f32", "u32 = f32 f32", partial(_normalized_pair, target))
VOP3.add(815, "v_trig_preop_f64", "f64 = f64 u32", _segment_of_two_over_pi)

VOP3.add(614, "v_dot2_f16_f16", "f16 = u32 u32 f16", lambda a, b, c: floats.dot2(a, b, c.to(F32)).to(F16))
VOP3.add(
    615,
    "v_dot2_bf16_bf16",
    "u16 = u32 u32 u16",
    lambda a, b, c: to_brain(_brain_dot2(a, b, from_brain(c.to(U32)))).to(U16),
)
VOP3P.add(26, "v_dot2_f32_bf16", "f32 = u32 u32 f32 u32@imm", floats.with_signs(_brain_dot2))


def _from_float8(kind: Float8, a: Value, select: Value) -> Value:
    return kind.decode(a >> (select & 1) * 16 + (select & 2) * 4)  # The two bits are reversed.


def _from_float8_pair(kind: Float8, a: Value) -> Value:
    return n.join(kind.decode(a.to(U32)), kind.decode(a.to(U32) >> 8))


def _to_float8_pair(kind: Float8, a: Value, b: Value, old: Value, select: Value) -> Value:
    return _replace_part(old, kind.encode(a) | kind.encode(b) << 8, 16, select >> DESTINATION_HALF & 1)


def _to_float8_at_random(kind: Float8, a: Value, noise: Value, old: Value, select: Value) -> Value:
    return _replace_part(old, kind.encode(a, noise), 8, select >> DESTINATION_BYTE & 3)


def float8_dot4(first: Float8, second: Float8, a: Value, b: Value, c: Value) -> Value:
    for shift in range(0, 32, 8):
        c = n.fma(first.decode(a >> shift), second.decode(b >> shift), c)
    return c


def add_float8_conversions(vop1: Table, first_vop1: int, vop3: Table, first_vop3: int, suffix: str = "") -> None:
    for index, t in enumerate(("fp8", "bf8")):
        kind, widening, narrowing = FLOAT8[t + suffix], first_vop1 + index, first_vop3 + index
        vop1.add(widening, f"v_cvt_f32_{t}{suffix}", "f32 = u32 u32@imm", partial(_from_float8, kind))
        vop1.add(widening + 2, f"v_cvt_pk_f32_{t}{suffix}", "u64 = u16", partial(_from_float8_pair, kind))
        kept = "u32@dst u32@imm"
        vop3.add(narrowing, f"v_cvt_pk_{t}_f32{suffix}", f"u32 = f32 f32 {kept}", partial(_to_float8_pair, kind))
        vop3.add(
            narrowing + 2, f"v_cvt_sr_{t}_f32{suffix}", f"u32 = f32 u32 {kept}", partial(_to_float8_at_random, kind)
        )


add_float8_conversions(Table(), 0, Table(), 0, "_fnuz")  # CDNA3 looks these up by name.
