"""The scalar ALU's opcodes (RDNA3 ISA manual, chapter 16: SOP2, SOPK, SOP1 and SOPC)."""

from collections.abc import Callable
from functools import partial
from operator import and_, mul, or_, xor

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import U32, U64, Value, where
from baregpu.mockgpu.rdna.opcode import Function, Table

SOP1, SOP2, SOPC, SOPK = Table(), Table(), Table(), Table()


def identity(a: Value) -> Value:
    return a


def add_with_carry(a: Value, b: Value, carry: Value | None = None) -> tuple[Value, Value]:
    total = a + b
    if carry is None:
        return total, total < a
    return total + carry.to(U32), (total < a) | carry & total.eq(-1)


def subtract_with_borrow(a: Value, b: Value, borrow: Value | None = None) -> tuple[Value, Value]:
    if borrow is None:
        return a - b, a < b
    return a - b - borrow.to(U32), (a < b) | borrow & a.eq(b)


def first_one_from_top(a: Value) -> Value:
    return where(a.eq(0), -1, n.leading_zeros(a))


def first_one_from_bottom(a: Value) -> Value:
    return where(a.eq(0), -1, n.trailing_zeros(a))


def first_unlike_sign(a: Value) -> Value:
    return first_one_from_top(a ^ a >> a.type.bits - 1)


def bit_field(a: Value, offset: Value, width: Value) -> Value:
    """`width` bits from `offset`, extended as the signedness of `a` says."""
    spare = a.type.bits - n.minimum(width, a.type.bits)
    return where(width.eq(0), 0, a >> offset << spare >> spare)


def _signed_add(a: Value, b: Value) -> tuple[Value, Value]:
    total = a + b
    return total, (total ^ a) & (total ^ b) < 0


def _signed_subtract(a: Value, b: Value) -> tuple[Value, Value]:
    difference = a - b
    return difference, (a ^ b) & (a ^ difference) < 0


def _shift_add(count: int, a: Value, b: Value) -> tuple[Value, Value]:
    total = (a.to(U64) << count) + b.to(U64)
    return total.to(U32), total > 0xFFFFFFFF


def nonzero(function: Callable[..., Value]) -> Function:
    """SCC says whether the result is not zero."""
    return lambda *operands: (result := function(*operands), result.ne(0))


def _save_exec(function: Callable[..., Value]) -> Function:
    return lambda a, old: (old, new := function(a, old), new.ne(0))


def _write_exec(function: Callable[..., Value]) -> Function:
    return lambda a, old: (new := function(a, old), new, new.ne(0))


def relation(name: str) -> Function:
    return lambda a, b: a.compare(name, b)


_LOGIC: dict[str, Callable[..., Value]] = {
    "and": and_,
    "or": or_,
    "xor": xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_not0": lambda a, b: ~a & b,
    "or_not0": lambda a, b: ~a | b,
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}

SOP2.add(0, "s_add_u32", "u32 scc = u32 u32", add_with_carry)
SOP2.add(1, "s_sub_u32", "u32 scc = u32 u32", subtract_with_borrow)
SOP2.add(2, "s_add_i32", "i32 scc = i32 i32", _signed_add)
SOP2.add(3, "s_sub_i32", "i32 scc = i32 i32", _signed_subtract)
SOP2.add(4, "s_addc_u32", "u32 scc = u32 u32 scc", add_with_carry)
SOP2.add(5, "s_subb_u32", "u32 scc = u32 u32 scc", subtract_with_borrow)
SOP2.add(6, "s_absdiff_i32", "i32 scc = i32 i32", nonzero(lambda a, b: abs(a - b)))
for count in range(1, 5):
    SOP2.add(13 + count, f"s_lshl{count}_add_u32", "u32 scc = u32 u32", partial(_shift_add, count))
for index, t in enumerate(("i32", "u32")):
    SOP2.add(18 + index, f"s_min_{t}", f"{t} scc = {t} {t}", lambda a, b: (n.minimum(a, b), a < b))
    SOP2.add(20 + index, f"s_max_{t}", f"{t} scc = {t} {t}", lambda a, b: (n.maximum(a, b), a >= b))
SOP2.add(44, "s_mul_i32", "i32 = i32 i32", mul)
SOP2.add(45, "s_mul_hi_u32", "u32 = u32 u32", n.multiply_high)
SOP2.add(46, "s_mul_hi_i32", "i32 = i32 i32", n.multiply_high)
SOP2.add(50, "s_pack_ll_b32_b16", "u32 = u32 u32", lambda a, b: a & 0xFFFF | b << 16)
SOP2.add(51, "s_pack_lh_b32_b16", "u32 = u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
SOP2.add(52, "s_pack_hh_b32_b16", "u32 = u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000)
SOP2.add(53, "s_pack_hl_b32_b16", "u32 = u32 u32", lambda a, b: a >> 16 | b << 16)

SOP1.add(12, "s_cls_i32", "u32 = i32", first_unlike_sign)
SOP1.add(13, "s_cls_i32_i64", "u32 = i64", first_unlike_sign)
SOP1.add(14, "s_sext_i32_i8", "i32 = i32", lambda a: n.extend(a, 8))
SOP1.add(15, "s_sext_i32_i16", "i32 = i32", lambda a: n.extend(a, 16))
SOP1.add(21, "s_abs_i32", "i32 scc = i32", nonzero(abs))
SOP1.add(71, "s_getpc_b64", "u64 = u64@imm", identity)

# Each of these has a 32-bit opcode, and a 64-bit one right after it.
for wide, bits in enumerate((32, 64)):
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    SOP2.add(8 + wide, f"s_lshl_{b}", f"{u} scc = {u} u32", nonzero(lambda a, count: a << count))
    SOP2.add(10 + wide, f"s_lshr_{b}", f"{u} scc = {u} u32", nonzero(lambda a, count: a >> count))
    SOP2.add(12 + wide, f"s_ashr_{i}", f"{i} scc = {i} u32", nonzero(lambda a, count: a >> count))
    for index, name in enumerate(name for name in _LOGIC if not name.endswith("0")):
        SOP2.add(22 + 2 * index + wide, f"s_{name}_{b}", f"{u} scc = {u} {u}", nonzero(_LOGIC[name]))
    for index, t in enumerate((u, i)):
        extract = nonzero(lambda a, field: bit_field(a, field, field >> 16 & 0x7F))
        SOP2.add(38 + 2 * wide + index, f"s_bfe_{t}", f"{t} scc = {t} u32", extract)
    SOP2.add(48 + wide, f"s_cselect_{b}", f"{u} = {u} {u} scc", lambda a, b, scc: where(scc, a, b))
    SOP1.add(0 + wide, f"s_mov_{b}", f"{u} = {u}", identity)
    SOP1.add(2 + wide, f"s_cmov_{b}", f"{u} = {u} {u}@dst scc", lambda a, old, scc: where(scc, a, old))
    SOP1.add(4 + wide, f"s_brev_{b}", f"{u} = {u}", lambda a: a.intrinsic("bitreverse"))
    SOP1.add(8 + wide, f"s_ctz_i32_{b}", f"u32 = {u}", first_one_from_bottom)
    SOP1.add(10 + wide, f"s_clz_i32_{u}", f"u32 = {u}", first_one_from_top)
    SOP1.add(16 + wide, f"s_bitset0_{b}", f"{u} = u32 {u}@dst", lambda bit, old: old & ~(old.like(1) << bit))
    SOP1.add(18 + wide, f"s_bitset1_{b}", f"{u} = u32 {u}@dst", lambda bit, old: old | old.like(1) << bit)
    SOP1.add(22 + wide, f"s_bcnt0_i32_{b}", f"u32 scc = {u}", nonzero(lambda a: n.population(~a)))
    SOP1.add(24 + wide, f"s_bcnt1_i32_{b}", f"u32 scc = {u}", nonzero(n.population))
    SOP1.add(30 + wide, f"s_not_{b}", f"{u} scc = {u}", nonzero(lambda a: ~a))
    with_exec = f"{u} {u}@exec scc = {u} {u}@exec"
    for index, (name, function) in enumerate(_LOGIC.items()):
        SOP1.add(32 + 2 * index + wide, f"s_{name}_saveexec_{b}", with_exec, _save_exec(function))
    for index, name in enumerate(("and_not0", "and_not1")):
        SOP1.add(52 + 2 * index + wide, f"s_{name}_wrexec_{b}", with_exec, _write_exec(_LOGIC[name]))
    # The lowering adds M0 to a register number of these.
    SOP1.add(64 + wide, f"s_movrels_{b}", f"{u} = {u}", identity)
    SOP1.add(66 + wide, f"s_movreld_{b}", f"{u} = {u}", identity)
    SOPC.add(12 + 2 * wide, f"s_bitcmp0_{b}", f"scc = {u} u32", lambda a, bit: (a >> bit & 1).eq(0))
    SOPC.add(13 + 2 * wide, f"s_bitcmp1_{b}", f"scc = {u} u32", lambda a, bit: (a >> bit & 1).ne(0))
SOP2.add(42, "s_bfm_b32", "u32 = u32 u32", lambda width, offset: n.low_bits(width) << offset)
SOP2.add(43, "s_bfm_b64", "u64 = u32 u32", lambda width, offset: n.low_bits(width, U64) << offset)

for signedness, t in enumerate(("i32", "u32")):
    for index, name in enumerate(("eq", "lg", "gt", "ge", "lt", "le")):
        compare = relation(name.replace("lg", "ne"))
        SOPC.add(6 * signedness + index, f"s_cmp_{name}_{t}", f"scc = {t} {t}", compare)
        SOPK.add(3 + 6 * signedness + index, f"s_cmpk_{name}_{t}", f"scc = {t}@dst {t}@imm", compare)
SOPC.add(16, "s_cmp_eq_u64", "scc = u64 u64", relation("eq"))
SOPC.add(17, "s_cmp_lg_u64", "scc = u64 u64", relation("ne"))

SOPK.add(0, "s_movk_i32", "i32 = i32@imm", identity)
SOPK.add(2, "s_cmovk_i32", "i32 = i32@imm i32@dst scc", lambda k, old, scc: where(scc, k, old))
SOPK.add(15, "s_addk_i32", "i32 scc = i32@dst i32@imm", _signed_add)
SOPK.add(16, "s_mulk_i32", "i32 = i32@dst i32@imm", mul)
