"""CDNA3's ALU opcodes (its ISA manual, chapter 12). Most mean what one of RDNA3's does, under another number."""

import re
from dataclasses import replace
from functools import partial

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import I64, U32, Value, where
from baregpu.mockgpu.rdna import rare_ops, scalar_ops, vector_ops  # noqa: F401  (rare_ops fills BY_NAME)
from baregpu.mockgpu.rdna.opcode import BY_NAME, Function, Opcode, Table
from baregpu.mockgpu.rdna.scalar_ops import identity

UNIMPLEMENTED: dict[str, dict[int, str]] = {}
_OWN = Table()


def _add(name: str, signature: str, function: Function, clamp: Function | None = None) -> None:
    _OWN.add(len(_OWN), name, signature, function, clamp)


def _unfused(a: Value, b: Value, c: Value) -> Value:
    """It flushes denormals in every mode."""
    return n.flush_denormal(n.flush_denormal(n.flush_denormal(a) * n.flush_denormal(b)) + n.flush_denormal(c))


def _dot(bits: int, saturates: bool, a: Value, b: Value, c: Value) -> Value:
    terms = (n.extend(a >> shift, bits).to(I64) * n.extend(b >> shift, bits).to(I64) for shift in range(0, 32, bits))
    total, low = sum(terms, c.to(I64)), -(1 << 31) * (c.type.kind == "i")
    return (n.clamp(total, low, low + (1 << 32) - 1) if saturates else total).to(U32)


def _first_zero(a: Value) -> Value:
    return scalar_ops.first_one_from_bottom(~a)


def _saturating_subtract(a: Value, b: Value) -> Value:
    return where(a < b, 0, a - b)


_add("s_ff0_i32_b32", "u32 = u32", _first_zero)
_add("s_ff0_i32_b64", "u32 = u64", _first_zero)
_add("v_mov_b64", "u64 = u64", identity)
_add("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, count, c: (a << (count & 7)) + c)
_add("v_fmac_f64", "f64 = f64 f64 f64@dst", n.fma)
_add("v_subrev_u16", "u16 = u16 u16", lambda a, b: b - a, lambda a, b: _saturating_subtract(b, a))
_add("v_mad_f16", "f16 = f16 f16 f16", _unfused)
_add("v_mac_f16", "f16 = f16 f16 f16@dst", _unfused)
_add("v_madmk_f16", "f16 = f16 f16@k f16", _unfused)
_add("v_madak_f16", "f16 = f16 f16 f16@k", _unfused)
for bits, t in ((16, "i32"), (16, "u32"), (8, "i32"), (4, "i32")):
    stem, types, functions = f"v_dot{32 // bits}", f"{t}_{t[0]}{bits}", [partial(_dot, bits, x) for x in (False, True)]
    _add(f"{stem}_{types}", f"{t} = {t} {t} {t}", *functions)
    _add(f"{stem}c_{types}", f"{t} = {t} {t} {t}@dst", *functions)

ACCUMULATOR_MOVES = {"v_accvgpr_read_b32": (0, 1), "v_accvgpr_write_b32": (1, 0), "v_accvgpr_mov_b32": (1, 1)}
"""Whether the destination is an AGPR, and whether the source is."""

# From CDNA3's spelling to RDNA3's.
_SPELLINGS = {
    **{"n2_": "_not1_", "n1_": "_not0_", "s_ff1": "s_ctz", "s_flbit_i32_b": "s_clz_i32_u", "s_flbit": "s_cls"},
    **{"v_ffbh_u32": "v_clz_i32_u32", "v_ffbl": "v_ctz_i32", "v_ffbh_i32": "v_cls_i32", "_rpi": "_nearest"},
    **{"_flr": "_floor", "pknorm": "pk_norm", "pkrtz": "pk_rtz", "dot2c_f32": "dot2acc_f32", "_tru_": "_t_"},
    **{"mul_legacy": "mul_dx9_zero", "_legacy": "", r"accvgpr_\w+_": "mov_", r"(add|sub|subrev)(?=_[iu])": r"\1_nc"},
    **{"addc_co": "add_co_ci", r"subb(rev|)_co": r"sub\1_co_ci"},
}
_KEEPS_UPPER_HALF = re.compile(r"v_(mad|fma|div_fixup|min3|max3|med3)_[fiu]16|v_(add|sub)_i16")


def keeps_upper_half(name: str) -> bool:
    """Only the opcodes that take OPSEL do (LLVM's zeroesHigh16BitsOfDest)."""
    return bool(_KEEPS_UPPER_HALF.fullmatch(name))


def _meaning(name: str) -> Opcode | None:
    if re.search("[fb][pf]8", name):  # Unlike RDNA4's, these formats have no -0 and one NaN.
        return BY_NAME[f"{name}_fnuz"]
    if name not in BY_NAME:
        spellings = (re.sub(old, new, name) for old, new in _SPELLINGS.items())
        if same := next((BY_NAME[spelling] for spelling in spellings if spelling in BY_NAME), None):
            BY_NAME[name] = replace(same, name=name)
    return BY_NAME.get(name)


def _table(encoding: str, prefix: str, runs: dict[int, str]) -> dict[int, Opcode]:
    """Each run has the names of consecutive opcodes. `a{x,y}` stands for `ax ay`."""
    table = {}
    for first, text in runs.items():
        text = re.sub(r"(\w*)\{(.*?)\}(\w*)", lambda m: " ".join(m[1] + x + m[3] for x in m[2].split(",")), text)
        for number, name in enumerate(text.split(), first):
            if opcode := _meaning(prefix + name):
                table[number] = opcode
            else:
                UNIMPLEMENTED.setdefault(encoding, {})[number] = prefix + name
    return table


def _both(names: str) -> str:
    return " ".join(f"{name}_b32 {name}_b64" for name in names.split())


_SOP2 = {
    0: "{add,sub}_u32 {add,sub}_i32 {addc,subb}_u32 min_{i32,u32} max_{i32,u32}",
    10: _both("cselect and or xor andn2 orn2 nand nor xnor lshl lshr") + " ashr_{i32,i64} bfm_{b32,b64} mul_i32",
    37: "bfe_{u32,i32,u64,i64} cbranch_g_fork absdiff_i32 rfe_restore_b64 mul_hi_{u32,i32} lshl{1,2,3,4}_add_u32",
    50: "pack_{ll,lh,hh}_b32_b16",
}
_SOPK = {0: "{movk,cmovk}_i32 cmpk_{eq,lg,gt,ge,lt,le}_i32 cmpk_{eq,lg,gt,ge,lt,le}_u32 {addk,mulk}_i32 cbranch_i_fork"}
_SOP1 = {
    0: _both("mov cmov not wqm brev bcnt0_i32 bcnt1_i32 ff0_i32 ff1_i32 flbit_i32") + " flbit_i32 flbit_i32_i64",
    22: "sext_i32_{i8,i16} " + _both("bitset0 bitset1") + " getpc_b64",
    31: "rfe_b64 {and,or,xor,andn2,orn2,nand,nor,xnor}_saveexec_b64 " + _both("quadmask movrels movreld"),
    48: "abs_i32",
    51: "{andn1,orn1}_saveexec_b64 {andn1,andn2}_wrexec_b64 bitreplicate_b64_b32",
}
_SOPC = {
    0: "cmp_{eq,lg,gt,ge,lt,le}_i32 cmp_{eq,lg,gt,ge,lt,le}_u32 bitcmp{0,1}_b32 bitcmp{0,1}_b64 setvskip",
    18: "cmp_{eq,lg}_u64",
}
_VOP2 = {
    0: "cndmask_b32 {add,sub,subrev}_f32 fmac_f64 mul_f32 {mul,mul_hi}_i32_i24 {mul,mul_hi}_u32_u24 {min,max}_f32",
    12: "{min,max}_i32 {min,max}_u32 lshrrev_b32 ashrrev_i32 {lshlrev,and,or,xor}_b32",
    23: "{fmamk,fmaak}_f32 {add,sub,subrev,addc,subb,subbrev}_co_u32 {add,sub,subrev,mul,mac,madmk,madak}_f16",
    38: "{add,sub,subrev,mul_lo}_u16 {lshlrev,lshrrev}_b16 ashrrev_i16 {max,min}_f16 max_{u16,i16} min_{u16,i16}",
    51: "ldexp_f16 {add,sub,subrev}_u32 dot2c_{f32_f16,i32_i16} dot4c_i32_i8 dot8c_i32_i4",
    59: "fmac_f32 pk_fmac_f16 xnor_b32",
}
_VOP1 = {
    1: "mov_b32 readfirstlane_b32 cvt_{i32_f64,f64_i32,f32_i32,f32_u32,u32_f32,i32_f32}",
    10: "cvt_{f16_f32,f32_f16,rpi_i32_f32,flr_i32_f32,off_f32_i4,f32_f64,f64_f32} cvt_f32_ubyte{0,1,2,3}",
    21: "cvt_{u32_f64,f64_u32} {trunc,ceil,rndne,floor}_f64",
    27: "{fract,trunc,ceil,rndne,floor,exp,log,rcp,rcp_iflag,rsq}_f32",
    37: "{rcp,rsq}_f64 sqrt_{f32,f64} {sin,cos}_f32 {not,bfrev}_b32 ffbh_u32 ffbl_b32 ffbh_i32",
    48: "{frexp_exp_i32,frexp_mant,fract}_f64 {frexp_exp_i32,frexp_mant}_f32 clrexcp",
    56: "mov_b64 cvt_{f16_u16,f16_i16,u16_f16,i16_f16} {rcp,sqrt,rsq,log,exp,frexp_mant,frexp_exp_i16}_f16",
    68: "{floor,ceil,trunc,rndne,fract,sin,cos}_f16 {exp,log}_legacy_f32 cvt_norm_{i16,u16}_f16 sat_pk_u8_i16",
    81: "swap_b32 accvgpr_mov_b32",
    84: "cvt_f32_{fp8,bf8} cvt_pk_f32_{fp8,bf8}",
}
_VOP3 = {
    450: "mad_{i32_i24,u32_u24} cube{id,sc,tc,ma}_f32 bfe_{u32,i32} bfi_b32 fma_{f32,f64} lerp_u8 align{bit,byte}_b32",
    464: "min3_{f32,i32,u32} max3_{f32,i32,u32} med3_{f32,i32,u32} sad_{u8,hi_u8,u16,u32} cvt_pk_u8_f32",
    478: "div_fixup_{f32,f64} div_scale_{f32,f64} div_fmas_{f32,f64} msad_u8 {qsad,mqsad}_pk_u16_u8 mqsad_u32_u8",
    488: "mad_{u64_u32,i64_i32} mad_legacy_{f16,u16,i16} perm_b32 {fma,div_fixup}_legacy_f16 cvt_pkaccum_u8_f32",
    497: "mad_{u32_u16,i32_i16} xad_u32 min3_{f16,i16,u16} max3_{f16,i16,u16} med3_{f16,i16,u16}",
    509: "{lshl_add,add_lshl,add3}_u32 {lshl_or,and_or,or3}_b32 mad_{f16,u16,i16} {fma,div_fixup}_f16 lshl_add_u64",
    640: "{add,mul,min,max,ldexp}_f64 mul_{lo_u32,hi_u32,hi_i32} ldexp_f32 {readlane,writelane}_b32",
    651: "{bcnt,mbcnt_lo,mbcnt_hi}_u32_b32",
    655: "{lshlrev,lshrrev}_b64 ashrrev_i64 trig_preop_f64 bfm_b32 cvt_pknorm_{i16,u16}_f32 cvt_pkrtz_f16_f32",
    663: "cvt_pk_{u16_u32,i16_i32} cvt_pknorm_{i16,u16}_f16",
    668: "{add,sub}_i32 {add,sub}_i16 pack_b32_f16 mul_legacy_f32 cvt_pk_{fp8,bf8}_f32 cvt_sr_{fp8,bf8}_f32",
}
_VOP3P = {
    32: "fma_mix_f32 fma_{mixlo,mixhi}_f16 dot2_f32_f16",
    38: "dot2_{i32_i16,u32_u16} dot4_{i32_i8,u32_u8} dot8_{i32_i4,u32_u4}",
    88: "accvgpr_{read,write}_b32",
}
_FLOAT_RELATIONS = ",".join((*vector_ops.FLOAT_RELATIONS[:-1], "tru"))
_VOPC = {16: " ".join(f"{{cmp,cmpx}}_class_{t}" for t in ("f32", "f64", "f16"))}
for index, bits in enumerate((16, 32, 64)):
    for offset, stem in ((0, "cmp"), (16, "cmpx")):
        _VOPC[32 + 32 * index + offset] = f"{stem}_{{{_FLOAT_RELATIONS}}}_f{bits}"
        _VOPC[160 + 32 * index + offset] = " ".join(f"{stem}_{{f,lt,eq,le,gt,ne,ge,t}}_{kind}{bits}" for kind in "iu")
        for name in (f"v_{stem}_{relation}_{kind}16" for relation in "ft" for kind in "iu"):  # RDNA3 dropped these.
            wider = BY_NAME[name.replace("16", "32")]
            narrow = BY_NAME[re.sub("_[ft]_", "_eq_", name)]
            BY_NAME[name] = replace(narrow, name=name, function=wider.function)

ALU = {
    encoding: _table(encoding, f"{encoding[0].lower()}_", runs)
    for encoding, runs in {
        **{"SOP1": _SOP1, "SOP2": _SOP2, "SOPC": _SOPC, "SOPK": _SOPK},
        **{"VOP1": _VOP1, "VOP2": _VOP2, "VOPC": _VOPC, "VOP3": _VOP3, "VOP3P": _VOP3P},
    }.items()
}
PACKED_SINGLES = {
    number: (f"v_pk_{name}", BY_NAME[f"v_{name}"])
    for number, name in enumerate(("fma_f32", "mul_f32", "add_f32", "mov_b32"), 48)
}
"""Each one's name, and the opcode that it does for both registers of a pair."""
