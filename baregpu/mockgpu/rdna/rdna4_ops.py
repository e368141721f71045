"""RDNA4's ALU opcodes, as changes to RDNA3's (RDNA4 ISA manual, chapter 16)."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import add, mul, sub

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import F16, F32
from baregpu.mockgpu.rdna import cross_lane, floats, rare_ops, scalar_ops, vector_ops
from baregpu.mockgpu.rdna.opcode import BY_NAME, Function, Table
from baregpu.mockgpu.rdna.small_floats import FLOAT8


def _without(table: Table, numbers: Iterable[int] = ()) -> Table:
    gone = set(numbers)
    return Table({number: opcode for number, opcode in table.items() if number not in gone})


def _reuse(table: Table, number: int, old_name: str, name: str = "") -> None:
    """An opcode of RDNA3 under another number or name."""
    opcode = replace(BY_NAME[old_name], name=name or old_name)
    table[number] = BY_NAME.setdefault(opcode.name, opcode)


def _nested(inner: floats.Choice, outer: floats.Choice) -> Function:
    return lambda a, b, c: outer(inner(a, b), c)


def _like_vector(table: Table, number: int, name: str) -> None:
    """A scalar float opcode, which computes what the vector one of that name does."""
    _reuse(table, number, f"v_{name}", f"s_{name}")


# No comparison is constant any more, and none has a 16-bit immediate.
_CONSTANT = [number for number, opcode in vector_ops.VOPC.items() if opcode.name.split("_")[2] in ("f", "t")]
SOP1, SOP2, SOPC = _without(scalar_ops.SOP1), _without(scalar_ops.SOP2), _without(scalar_ops.SOPC)
SOPK = _without(scalar_ops.SOPK, range(3, 15))
VOP1, VOP3P = _without(vector_ops.VOP1), _without(vector_ops.VOP3P)
VOP2, VOPC = _without(vector_ops.VOP2, (15, 16, 57, 58)), _without(vector_ops.VOPC, _CONSTANT)
VOP3 = _without(vector_ops.VOP3, (537, 540, 543, 585, 588, 591, *range(606, 610), *range(807, 811), 828))

_reuse(VOP2, 2, "v_add_f64")
_reuse(VOP2, 6, "v_mul_f64")
_reuse(VOP2, 31, "v_lshlrev_b64")
_reuse(VOP3, 766, "v_mad_u64_u32", "v_mad_co_u64_u32")
_reuse(VOP3, 767, "v_mad_i64_i32", "v_mad_co_i64_i32")
VOP3.add(783, "v_permlane16_var_b32", "u32 = u32 u32 u32@dst u32@imm", partial(cross_lane.pick_in_row, False))
VOP3.add(784, "v_permlanex16_var_b32", "u32 = u32 u32 u32@dst u32@imm", partial(cross_lane.pick_in_row, True))
rare_ops.add_float8_conversions(VOP1, 108, VOP3, 873)
for number, pair in enumerate((("fp8", "bf8"), ("bf8", "fp8"), ("fp8", "fp8"), ("bf8", "bf8")), 36):
    dot4 = partial(rare_ops.float8_dot4, FLOAT8[pair[0]], FLOAT8[pair[1]])
    VOP3P.add(number, f"v_dot4_f32_{'_'.join(pair)}", "f32 = u32 u32 f32", dot4)

# Each minimum and maximum comes in two kinds: with `num` a NaN loses, and otherwise it wins.
_min_num, _max_num = floats.minimum_number, floats.maximum_number
_minimum, _maximum = floats.minimum_or_nan, floats.maximum_or_nan
for t, with_num, with_nan in (("f16", 48, 871), ("f32", 21, 869), ("f64", 13, 833)):
    VOP2.add(with_num, f"v_min_num_{t}", f"{t} = {t} {t}", _min_num)
    VOP2.add(with_num + 1, f"v_max_num_{t}", f"{t} = {t} {t}", _max_num)
    VOP3.add(with_nan, f"v_minimum_{t}", f"{t} = {t} {t}", _minimum)
    VOP3.add(with_nan + 1, f"v_maximum_{t}", f"{t} = {t} {t}", _maximum)
for half, t in enumerate(("f32", "f16")):
    for number, name, inner, outer in (
        *((553, "min3_num", _min_num, _min_num), (554, "max3_num", _max_num, _max_num)),
        *((557, "minimum3", _minimum, _minimum), (558, "maximum3", _maximum, _maximum)),
        *((616, "minmax_num", _min_num, _max_num), (617, "maxmin_num", _max_num, _min_num)),
        *((620, "minimummaximum", _minimum, _maximum), (621, "maximumminimum", _maximum, _minimum)),
    ):
        VOP3.add(number + 2 * half, f"v_{name}_{t}", f"{t} = {t} {t} {t}", _nested(inner, outer))
    VOP3.add(561 + half, f"v_med3_num_{t}", f"{t} = {t} {t} {t}", floats.median_number)
    # The vector unit computes these once for the wave, from and to SGPRs, whatever EXEC holds.
    for index, name in enumerate(("exp", "log", "rcp", "rsq", "sqrt")):
        VOP3.add(640 + 2 * index + half, f"v_s_{name}_{t}", f"{t}@s = {t}@s", BY_NAME[f"v_{name}_{t}"].function)

PACKED = {number: name for number, name in vector_ops.PACKED.items() if number not in (17, 18)}
PACKED |= {27: "v_min_num_f16", 28: "v_max_num_f16", 29: "v_minimum_f16", 30: "v_maximum_f16"}
VOPD = {number: opcode for number, opcode in vector_ops.VOPD.items() if number != 12} | {10: VOP2[22], 11: VOP2[21]}

for number, name in enumerate(
    ("add_co_u32", "sub_co_u32", "add_co_i32", "sub_co_i32", "add_co_ci_u32", "sub_co_ci_u32")
):
    _reuse(SOP2, number, SOP2[number].name, f"s_{name}")
_reuse(SOPK, 15, "s_addk_i32", "s_addk_co_i32")
SOP2.add(83, "s_add_nc_u64", "u64 = u64 u64", add)
SOP2.add(84, "s_sub_nc_u64", "u64 = u64 u64", sub)
SOP2.add(85, "s_mul_u64", "u64 = u64 u64", mul)

for table, first, names in (
    (SOP2, 64, "add_f32 sub_f32 min_num_f32 max_num_f32 mul_f32 fmaak_f32 fmamk_f32 fmac_f32 cvt_pk_rtz_f16_f32"),
    (SOP2, 73, "add_f16 sub_f16 min_num_f16 max_num_f16 mul_f16 fmac_f16"),
    (SOP2, 79, "minimum_f32 maximum_f32 minimum_f16 maximum_f16"),
    (SOP1, 96, "ceil_f32 floor_f32 trunc_f32 rndne_f32 cvt_f32_i32 cvt_f32_u32 cvt_i32_f32 cvt_u32_f32"),
    (SOP1, 104, "cvt_f16_f32 cvt_f32_f16"),
    (SOP1, 107, "ceil_f16 floor_f16 trunc_f16 rndne_f16"),
):
    for number, name in enumerate(names.split(), first):
        _like_vector(table, number, name)
SOP1.add(106, "s_cvt_hi_f32_f16", "f32 = u32", lambda a: n.split(a)[1].view(F16).to(F32))
for first, t in ((64, "f32"), (80, "f16")):
    for outcomes, name in enumerate(vector_ops.FLOAT_RELATIONS[1:-1], 1):
        SOPC.add(first + outcomes, f"s_cmp_{name}_{t}", f"scc = {t} {t}", BY_NAME[f"v_cmp_{name}_{t}"].function)
