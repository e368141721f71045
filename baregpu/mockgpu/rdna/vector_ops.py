"""The vector ALU's opcodes (RDNA3 ISA manual, chapter 16: VOP2, VOP1, VOPC, VOP3, VOP3P and VOPD)."""

from collections.abc import Callable
from functools import partial
from operator import add, and_, invert, mul, or_, sub, xor

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import BIT, F16, F32, F64, I16, I32, U8, U16, U32, Type, Value, where
from baregpu.mockgpu.rdna import cross_lane, floats
from baregpu.mockgpu.rdna import scalar_ops as scalar
from baregpu.mockgpu.rdna.floats import maximum, median, minimum
from baregpu.mockgpu.rdna.opcode import Function, Table
from baregpu.mockgpu.rdna.scalar_ops import identity

VOP1, VOP2, VOPC, VOP3, VOP3P, DS_LANES = Table(), Table(), Table(), Table(), Table(), Table()
CMPX = 128


def _reversed(function: Function) -> Function:
    return lambda a, b, *rest: function(b, a, *rest)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda a, *rest: a.intrinsic(name, *rest)


def _convert(target: Type) -> Callable[[Value], Value]:
    def convert(a: Value) -> Value:
        if a.type == U32 and target.kind == "f":
            # Before AVX-512, x86 does this by a subtraction, whose zero is negative when rounding down.
            return abs(n.pinned(a.to(target)))
        return n.to_integer(a, target) if a.type.kind == "f" and target.kind != "f" else a.to(target)

    return convert


def _saturating(operation: str) -> floats.Choice:
    return lambda a, b: a.intrinsic(f"{'s' if a.type.kind == 'i' else 'u'}{operation}.sat", b)


def _saturating_carry(function: Callable[..., tuple[Value, Value]], limit: int) -> Function:
    return lambda *operands: (where((result := function(*operands))[1], limit, result[0]), result[1])


def _shift_left(count: Value, a: Value) -> Value:
    return a << count


def _shift_right(count: Value, a: Value) -> Value:
    return a >> count


def _select(a: Value, b: Value, chosen: Value) -> Value:
    return where(chosen, b, a)


def _multiply_24(a: Value, b: Value) -> Value:
    return n.extend(a, 24) * n.extend(b, 24)


def _wide_multiply_add(a: Value, b: Value, c: Value) -> tuple[Value, Value]:
    """The mask is bit 64 of the exact result."""
    product = n.widen(a) * n.widen(b)
    total = product + c
    carry = total.unsigned < c.unsigned
    return total, carry ^ (product < 0) ^ (c < 0)


def _permute_bytes(high: Value, low: Value, selectors: Value) -> Value:
    source, result = n.join(low, high), low.like(0)
    for shift in range(0, 32, 8):
        selector = selectors >> shift & 0xFF
        sign = -((source >> (selector & 3) * 16 + 15).to(U32) & 1)
        special = where(selector < 12, sign, -selector.ne(12).to(U32))
        result |= (where(selector < 8, (source >> selector * 8).to(U32), special) & 0xFF) << shift
    return result


def _byte_to_float(index: int, a: Value) -> Value:
    return (a >> 8 * index & 0xFF).signed.to(F32)


def dot(bits: int, a: Value, b: Value, c: Value, signs: Value | None = None) -> Value:
    def element(x: Value, shift: int, index: int) -> Value:
        plain = n.extend(x >> shift, bits)
        return plain if signs is None else where((signs >> index & 1).ne(0), n.extend(plain.signed, bits), plain)

    return sum((element(a, shift, 0) * element(b, shift, 1) for shift in range(0, 32, bits)), c)


def saturating_dot(bits: int, a: Value, b: Value, c: Value, signs: Value | None = None) -> Value:
    """No sum of 8-bit or 4-bit products overflows, so only the last addition saturates."""
    return _saturating("add")(c if signs is None else c.signed, dot(bits, a, b, c.like(0), signs))


_add, _subtract = scalar.add_with_carry, scalar.subtract_with_borrow

VOP2.add(1, "v_cndmask_b32", "u32 = u32 u32 mask", _select)
VOP2.add(2, "v_dot2acc_f32_f16", "f32 = u32 u32 f32@dst", floats.dot2)
VOP2.add(7, "v_mul_dx9_zero_f32", "f32 = f32 f32", floats.multiply_zero_wins)
for t, (first, multiply, fmac, lowest, highest) in {"f32": (3, 8, 43, 15, 16), "f16": (50, 53, 54, 58, 57)}.items():
    VOP2.add(first, f"v_add_{t}", f"{t} = {t} {t}", add)
    VOP2.add(first + 1, f"v_sub_{t}", f"{t} = {t} {t}", sub)
    VOP2.add(first + 2, f"v_subrev_{t}", f"{t} = {t} {t}", _reversed(sub))
    VOP2.add(multiply, f"v_mul_{t}", f"{t} = {t} {t}", mul)
    VOP2.add(fmac, f"v_fmac_{t}", f"{t} = {t} {t} {t}@dst", n.fma)
    VOP2.add(fmac + 1, f"v_fmamk_{t}", f"{t} = {t} {t}@k {t}", n.fma)
    VOP2.add(fmac + 2, f"v_fmaak_{t}", f"{t} = {t} {t} {t}@k", n.fma)
    VOP2.add(lowest, f"v_min_{t}", f"{t} = {t} {t}", minimum)
    VOP2.add(highest, f"v_max_{t}", f"{t} = {t} {t}", maximum)
for index, (t, t24) in enumerate((("i32", "i24"), ("u32", "u24"))):
    VOP2.add(9 + 2 * index, f"v_mul_{t}_{t24}", f"{t} = {t} {t}", _multiply_24)
    high_24 = f"v_mul_hi_{t}_{t24}"
    VOP2.add(10 + 2 * index, high_24, f"{t} = {t} {t}", lambda a, b: n.multiply_high(n.extend(a, 24), n.extend(b, 24)))
    VOP2.add(17 + 2 * index, f"v_min_{t}", f"{t} = {t} {t}", minimum)
    VOP2.add(18 + 2 * index, f"v_max_{t}", f"{t} = {t} {t}", maximum)
    VOP3.add(522 + index, f"v_mad_{t}_{t24}", f"{t} = {t} {t} {t}", lambda a, b, c: _multiply_24(a, b) + c)
VOP2.add(24, "v_lshlrev_b32", "u32 = u32 u32", _shift_left)
VOP2.add(25, "v_lshrrev_b32", "u32 = u32 u32", _shift_right)
VOP2.add(26, "v_ashrrev_i32", "i32 = u32 i32", _shift_right)
VOP2.add(27, "v_and_b32", "u32 = u32 u32", and_)
VOP2.add(28, "v_or_b32", "u32 = u32 u32", or_)
VOP2.add(29, "v_xor_b32", "u32 = u32 u32", xor)
VOP2.add(30, "v_xnor_b32", "u32 = u32 u32", lambda a, b: ~(a ^ b))
VOP2.add(32, "v_add_co_ci_u32", "u32 mask = u32 u32 mask", _add)
VOP2.add(33, "v_sub_co_ci_u32", "u32 mask = u32 u32 mask", _subtract)
VOP2.add(34, "v_subrev_co_ci_u32", "u32 mask = u32 u32 mask", _reversed(_subtract))
VOP2.add(37, "v_add_nc_u32", "u32 = u32 u32", add, _saturating("add"))
VOP2.add(38, "v_sub_nc_u32", "u32 = u32 u32", sub, _saturating("sub"))
VOP2.add(39, "v_subrev_nc_u32", "u32 = u32 u32", _reversed(sub), _reversed(_saturating("sub")))
VOP2.add(47, "v_cvt_pk_rtz_f16_f32", "u32 = f32 f32", lambda a, b: n.join(*map(n.to_half_toward_zero, (a, b))))
VOP2.add(59, "v_ldexp_f16", "f16 = f16 i16", n.through_single(n.ldexp))

VOP1.add(1, "v_mov_b32", "u32 = u32", identity)
VOP1.add(2, "v_readfirstlane_b32", "u32@s = u32", cross_lane.read_first_lane)
for number, target, source in [
    *((3, I32, F64), (4, F64, I32), (5, F32, I32), (6, F32, U32), (7, U32, F32), (8, I32, F32), (10, F16, F32)),
    *((11, F32, F16), (15, F32, F64), (16, F64, F32), (21, U32, F64), (22, F64, U32), (80, F16, U16), (81, F16, I16)),
    *((82, U16, F16), (83, I16, F16), (106, I32, I16), (107, U32, U16)),
]:
    to, of = f"{target.kind}{target.bits}", f"{source.kind}{source.bits}"
    VOP1.add(number, f"v_cvt_{to}_{of}", f"{to} = {of}", _convert(target))
VOP1.add(12, "v_cvt_nearest_i32_f32", "i32 = f32", lambda a: n.to_integer((a + 0.5).intrinsic("floor"), I32))
VOP1.add(13, "v_cvt_floor_i32_f32", "i32 = f32", lambda a: n.to_integer(a.intrinsic("floor"), I32))
VOP1.add(14, "v_cvt_off_f32_i4", "f32 = i32", lambda a: n.extend(a, 4).to(F32) * (1 / 16))
for index in range(4):
    VOP1.add(17 + index, f"v_cvt_f32_ubyte{index}", "f32 = u32", partial(_byte_to_float, index))
VOP1.add(28, "v_mov_b16", "u16 = u16", identity)
_UNARY: dict[str, tuple[Callable[[Value], Value], int, int, int | None]] = {  # Numbers for f16, f32 and f64
    "trunc": (_intrinsic("trunc"), 93, 33, 23),
    "ceil": (_intrinsic("ceil"), 92, 34, 24),
    "rndne": (_intrinsic("rint"), 94, 35, 25),
    "floor": (_intrinsic("floor"), 91, 36, 26),
    "frexp_mant": (lambda a: n.frexp(a)[0], 89, 64, 61),
    "exp": (floats.without_denormals(n.exp2), 88, 37, None),
    "log": (floats.without_denormals(n.log2), 87, 39, None),
    "rcp": (lambda a: 1 / a if a.type == F64 else n.flush_denormal(1 / n.flush_denormal(a)), 84, 42, 47),
    "rsq": (lambda a: 1 / (a if a.type == F64 else n.flush_denormal(a)).intrinsic("sqrt"), 86, 46, 49),
    "sqrt": (lambda a: (a if a.type == F64 else n.flush_denormal(a)).intrinsic("sqrt"), 85, 51, 52),
    "sin": (n.sin_turns, 96, 53, None),
    "cos": (n.cos_turns, 97, 54, None),
}
for name, (unary, for_half, for_single, for_double) in _UNARY.items():
    VOP1.add(for_half, f"v_{name}_f16", "f16 = f16", n.through_single(unary))
    VOP1.add(for_single, f"v_{name}_f32", "f32 = f32", unary)
    if for_double:
        VOP1.add(for_double, f"v_{name}_f64", "f64 = f64", unary)
for number, t in ((95, "f16"), (32, "f32"), (62, "f64")):
    VOP1.add(number, f"v_fract_{t}", f"{t} = {t}", floats.fraction)
VOP1.add(43, "v_rcp_iflag_f32", "f32 = f32", _UNARY["rcp"][0])
VOP1.add(55, "v_not_b32", "u32 = u32", invert)
VOP1.add(56, "v_bfrev_b32", "u32 = u32", _intrinsic("bitreverse"))
VOP1.add(57, "v_clz_i32_u32", "u32 = u32", scalar.first_one_from_top)
VOP1.add(58, "v_ctz_i32_b32", "u32 = u32", scalar.first_one_from_bottom)
VOP1.add(59, "v_cls_i32", "u32 = i32", scalar.first_unlike_sign)
VOP1.add(60, "v_frexp_exp_i32_f64", "i32 = f64", lambda a: n.frexp(a)[1])
VOP1.add(63, "v_frexp_exp_i32_f32", "i32 = f32", lambda a: n.frexp(a)[1])
VOP1.add(66, "v_movreld_b32", "u32 = u32", identity)  # The lowering adds M0 to a register number of these three.
VOP1.add(67, "v_movrels_b32", "u32 = u32", identity)
VOP1.add(68, "v_movrelsd_b32", "u32 = u32", identity)
VOP1.add(90, "v_frexp_exp_i16_f16", "i16 = f16", lambda a: n.frexp(a.to(F32))[1].to(I16))
VOP1.add(98, "v_sat_pk_u8_i16", "u16 = u32", lambda a: n.join(*(n.clamp(x.signed, 0, 255).to(U8) for x in n.split(a))))
VOP1.add(101, "v_swap_b32", "u32 u32@src = u32 u32@dst", lambda a, old: (a, old))
VOP1.add(102, "v_swap_b16", "u16 u16@src = u16 u16@dst", lambda a, old: (a, old))
VOP1.add(103, "v_permlane64_b32", "u32 = u32", cross_lane.swap_halves)
VOP1.add(105, "v_not_b16", "u16 = u16", invert)

VOP3.add(528, "v_bfe_u32", "u32 = u32 u32 u32", lambda a, offset, width: a >> offset & n.low_bits(width))
VOP3.add(529, "v_bfe_i32", "i32 = i32 u32 u32", lambda a, offset, width: scalar.bit_field(a, offset, width & 31))
VOP3.add(530, "v_bfi_b32", "u32 = u32 u32 u32", lambda chosen, a, b: chosen & a | ~chosen & b)
for number, t in ((584, "f16"), (531, "f32"), (532, "f64")):
    VOP3.add(number, f"v_fma_{t}", f"{t} = {t} {t} {t}", n.fma)
VOP3.add(534, "v_alignbit_b32", "u32 = u32 u32 u32", _intrinsic("fshr"))
VOP3.add(535, "v_alignbyte_b32", "u32 = u32 u32 u32", lambda a, b, count: a.intrinsic("fshr", b, count * 8))
for first, types in ((537, ("f32", "i32", "u32")), (585, ("f16", "i16", "u16"))):
    for index, t in enumerate(types):
        VOP3.add(first + index, f"v_min3_{t}", f"{t} = {t} {t} {t}", lambda a, b, c: minimum(minimum(a, b), c))
        VOP3.add(first + 3 + index, f"v_max3_{t}", f"{t} = {t} {t} {t}", lambda a, b, c: maximum(maximum(a, b), c))
        VOP3.add(first + 6 + index, f"v_med3_{t}", f"{t} = {t} {t} {t}", median)
for index, t in enumerate(("f32", "f16", "u32", "i32")):
    VOP3.add(606 + 2 * index, f"v_maxmin_{t}", f"{t} = {t} {t} {t}", lambda a, b, c: minimum(maximum(a, b), c))
    VOP3.add(607 + 2 * index, f"v_minmax_{t}", f"{t} = {t} {t} {t}", lambda a, b, c: maximum(minimum(a, b), c))
VOP3.add(549, "v_sad_u32", "u32 = u32 u32 u32", lambda a, b, c: maximum(a, b) - minimum(a, b) + c)
for wide, t in enumerate(("f32", "f64")):
    VOP3.add(551 + wide, f"v_div_fixup_{t}", f"{t} = {t} {t} {t}", floats.division_fixup)
    VOP3.add(567 + wide, f"v_div_fmas_{t}", f"{t} = {t}@raw {t}@raw {t}@raw bit@vcc", floats.division_fma)
    VOP3.add(764 + wide, f"v_div_scale_{t}", f"{t} mask = {t} {t} {t}", floats.division_scale)
VOP3.add(576, "v_xor3_b32", "u32 = u32 u32 u32", lambda a, b, c: a ^ b ^ c)
VOP3.add(577, "v_mad_u16", "u16 = u16 u16 u16", lambda a, b, c: a * b + c)
VOP3.add(580, "v_perm_b32", "u32 = u32 u32 u32", _permute_bytes)
VOP3.add(581, "v_xad_u32", "u32 = u32 u32 u32", lambda a, b, c: (a ^ b) + c)
VOP3.add(582, "v_lshl_add_u32", "u32 = u32 u32 u32", lambda a, count, c: (a << count) + c)
VOP3.add(583, "v_add_lshl_u32", "u32 = u32 u32 u32", lambda a, b, count: a + b << count)
VOP3.add(595, "v_mad_i16", "i16 = i16 i16 i16", lambda a, b, c: a * b + c)
VOP3.add(596, "v_div_fixup_f16", "f16 = f16 f16 f16", floats.division_fixup)
VOP3.add(597, "v_add3_u32", "u32 = u32 u32 u32", lambda a, b, c: a + b + c)
VOP3.add(598, "v_lshl_or_b32", "u32 = u32 u32 u32", lambda a, count, c: a << count | c)
VOP3.add(599, "v_and_or_b32", "u32 = u32 u32 u32", lambda a, b, c: a & b | c)
VOP3.add(600, "v_or3_b32", "u32 = u32 u32 u32", lambda a, b, c: a | b | c)
VOP3.add(601, "v_mad_u32_u16", "u32 = u16 u16 u32", lambda a, b, c: n.widen(a) * n.widen(b) + c)
VOP3.add(602, "v_mad_i32_i16", "i32 = i16 i16 i32", lambda a, b, c: n.widen(a) * n.widen(b) + c)
VOP3.add(603, "v_permlane16_b32", "u32 = u32 u32@s u32@s u32@dst u32@imm", partial(cross_lane.permute_rows, False))
VOP3.add(604, "v_permlanex16_b32", "u32 = u32 u32@s u32@s u32@dst u32@imm", partial(cross_lane.permute_rows, True))
VOP3.add(605, "v_cndmask_b16", "u16 = u16 u16 mask", _select)
VOP3.add(766, "v_mad_u64_u32", "u64 mask = u32 u32 u64", _wide_multiply_add)
VOP3.add(767, "v_mad_i64_i32", "i64 mask = i32 i32 i64", _wide_multiply_add)
VOP3.add(768, "v_add_co_u32", "u32 mask = u32 u32", _add, _saturating_carry(_add, -1))
VOP3.add(769, "v_sub_co_u32", "u32 mask = u32 u32", _subtract, _saturating_carry(_subtract, 0))
VOP3.add(770, "v_subrev_co_u32", "u32 mask = u32 u32", _reversed(_subtract), _reversed(_saturating_carry(_subtract, 0)))
for t, plus, minus in (("u16", 771, 772), ("i16", 781, 782), ("i32", 806, 805)):
    VOP3.add(plus, f"v_add_nc_{t}", f"{t} = {t} {t}", add, _saturating("add"))
    VOP3.add(minus, f"v_sub_nc_{t}", f"{t} = {t} {t}", sub, _saturating("sub"))
VOP3.add(773, "v_mul_lo_u16", "u16 = u16 u16", mul)
for index, t in enumerate(("u16", "i16")):
    VOP3.add(777 + index, f"v_max_{t}", f"{t} = {t} {t}", maximum)
    VOP3.add(779 + index, f"v_min_{t}", f"{t} = {t} {t}", minimum)
VOP3.add(785, "v_pack_b32_f16", "u32 = f16 f16", n.join)
VOP3.add(796, "v_ldexp_f32", "f32 = f32 i32", n.ldexp)
VOP3.add(797, "v_bfm_b32", "u32 = u32 u32", lambda width, offset: n.low_bits(width) << offset)
VOP3.add(798, "v_bcnt_u32_b32", "u32 = u32 u32", lambda a, b: n.population(a) + b)
VOP3.add(799, "v_mbcnt_lo_u32_b32", "u32 = u32 u32", cross_lane.count_lower_lanes)
VOP3.add(800, "v_mbcnt_hi_u32_b32", "u32 = u32 u32", cross_lane.count_lower_lanes_high)
VOP3.add(803, "v_cvt_pk_u16_u32", "u32 = u32 u32", lambda *x: n.join(*(n.minimum(a, 0xFFFF).to(U16) for a in x)))
VOP3.add(804, "v_cvt_pk_i16_i32", "u32 = i32 i32", lambda *x: n.join(*(n.clamp(a, -0x8000, 0x7FFF).to(I16) for a in x)))
VOP3.add(807, "v_add_f64", "f64 = f64 f64", add)
VOP3.add(808, "v_mul_f64", "f64 = f64 f64", mul)
VOP3.add(809, "v_min_f64", "f64 = f64 f64", minimum)
VOP3.add(810, "v_max_f64", "f64 = f64 f64", maximum)
VOP3.add(811, "v_ldexp_f64", "f64 = f64 i32", n.ldexp)
VOP3.add(812, "v_mul_lo_u32", "u32 = u32 u32", mul)
VOP3.add(813, "v_mul_hi_u32", "u32 = u32 u32", n.multiply_high)
VOP3.add(814, "v_mul_hi_i32", "i32 = i32 i32", n.multiply_high)
for first, bits, count in ((824, 16, "u16"), (828, 64, "u32")):
    VOP3.add(first, f"v_lshlrev_b{bits}", f"u{bits} = {count} u{bits}", _shift_left)
    VOP3.add(first + 1, f"v_lshrrev_b{bits}", f"u{bits} = {count} u{bits}", _shift_right)
    VOP3.add(first + 2, f"v_ashrrev_i{bits}", f"i{bits} = {count} i{bits}", _shift_right)
VOP3.add(864, "v_readlane_b32", "u32@s = u32 u32@s", lambda a, lane: a.lane(lane))
VOP3.add(865, "v_writelane_b32", "u32@all = u32@s u32@s u32@dst", cross_lane.write_lane)
VOP3.add(866, "v_and_b16", "u16 = u16 u16", and_)
VOP3.add(867, "v_or_b16", "u16 = u16 u16", or_)
VOP3.add(868, "v_xor_b16", "u16 = u16 u16", xor)


def _comparison(outcomes: int) -> Function:
    """The low bits of a comparison's opcode say which outcomes pass: less, equal, greater, unordered."""

    def compare(a: Value, b: Value) -> Value:
        ordered = outcomes ^ 15 if outcomes & 8 else outcomes
        if ordered == 0 or (ordered == 7 and a.type.kind != "f"):
            result = a.builder.constant(bool(ordered), BIT, a.lanes)
        else:
            result = a.eq(a) & b.eq(b) if ordered == 7 else a.compare(_INTEGER_RELATIONS[ordered], b)
        return ~result if outcomes & 8 else result

    return compare


def _add_comparison(number: int, name: str, inputs: str, function: Function) -> None:
    VOPC.add(number, f"v_cmp_{name}", f"mask = {inputs}", function)
    VOPC.add(number + CMPX, f"v_cmpx_{name}", f"bit@exec = {inputs}", function)


_INTEGER_RELATIONS = ("f", "lt", "eq", "le", "gt", "ne", "ge", "t")
FLOAT_RELATIONS = ("f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "t")
for index, (t, classes) in enumerate((("f16", "u16"), ("f32", "u32"), ("f64", "u32"))):
    for outcomes, name in enumerate(FLOAT_RELATIONS):
        _add_comparison(16 * index + outcomes, f"{name}_{t}", f"{t} {t}", _comparison(outcomes))
    _add_comparison(125 + index, f"class_{t}", f"{t}@raw {classes}", floats.is_in_class)
for index, t in enumerate(("i16", "u16", "i32", "u32", "i64", "u64")):
    for outcomes, name in enumerate(_INTEGER_RELATIONS):
        if not (t.endswith("16") and name in ("f", "t")):
            _add_comparison(48 + 8 * index + outcomes, f"{name}_{t}", f"{t} {t}", _comparison(outcomes))

# A packed opcode is a 16-bit one, done for each half.
PACKED = dict(
    enumerate(
        (
            *("v_mad_i16", "v_mul_lo_u16", "v_add_nc_i16", "v_sub_nc_i16", "v_lshlrev_b16", "v_lshrrev_b16"),
            *("v_ashrrev_i16", "v_max_i16", "v_min_i16", "v_mad_u16", "v_add_nc_u16", "v_sub_nc_u16", "v_max_u16"),
            *("v_min_u16", "v_fma_f16", "v_add_f16", "v_mul_f16", "v_min_f16", "v_max_f16"),
        )
    )
)
VOP3P.add(19, "v_dot2_f32_f16", "f32 = u32 u32 f32 u32@imm", floats.with_signs(floats.dot2))
for first, bits in ((22, 8), (24, 4)):
    functions = partial(dot, bits), partial(saturating_dot, bits)
    VOP3P.add(first, f"v_dot{32 // bits}_i32_iu{bits}", "u32 = u32 u32 u32 u32@imm", *functions)
    VOP3P.add(first + 1, f"v_dot{32 // bits}_u32_u{bits}", "u32 = u32 u32 u32", *functions)
VOP3P.add(32, "v_fma_mix_f32", "f32 = f32 f32 f32", n.fma)
VOP3P.add(33, "v_fma_mixlo_f16", "f16 = f32 f32 f32", lambda a, b, c: n.fma(a, b, c).to(F16))
VOP3P.add(34, "v_fma_mixhi_f16", "f16 = f32 f32 f32", lambda a, b, c: n.fma(a, b, c).to(F16))

VOPD = {
    **{0: VOP2[43], 1: VOP2[45], 2: VOP2[44], 3: VOP2[8], 4: VOP2[3], 5: VOP2[4], 6: VOP2[5], 7: VOP2[7], 8: VOP1[1]},
    **{9: VOP2[1], 10: VOP2[16], 11: VOP2[15], 12: VOP2[2], 16: VOP2[37], 17: VOP2[24], 18: VOP2[27]},
}

# These have the DS encoding, but touch no memory.
DS_LANES.add(53, "ds_swizzle_b32", "u32 = u32 u32@fixed", cross_lane.swizzle)
DS_LANES.add(178, "ds_permute_b32", "u32 = u32 u32 u32@imm", lambda to, a, k: cross_lane.send_to(a, to + k >> 2))
DS_LANES.add(179, "ds_bpermute_b32", "u32 = u32 u32 u32@imm", lambda at, a, k: cross_lane.read_from(a, at + k >> 2))
