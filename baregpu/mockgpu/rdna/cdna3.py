"""CDNA3, the instruction set of gfx942 (its ISA manual, chapters 12 and 13)."""

from baregpu.mockgpu.rdna import cdna3_ops, memory_ops, vector_ops
from baregpu.mockgpu.rdna.architecture import Architecture, FlatFields
from baregpu.mockgpu.rdna.cdna3_decoder import CDNA3_DECODERS
from baregpu.mockgpu.rdna.encoding import DPP16, SDWA
from baregpu.mockgpu.rdna.matrix_ops import CDNA3_MATRIX
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode
from baregpu.mockgpu.rdna.rdna3 import ALU_OPCODE_FIELDS, RDNA3, SCALAR_AND_SHORT_PREFIXES

_TYPE_NAMES = {"u8": "ubyte", "i8": "sbyte", "u16": "ushort", "i16": "sshort", "b8": "byte", "b16": "short"}
_TYPE_NAMES |= {"b32": "dword", **{f"b{32 * count}": f"dwordx{count}" for count in (2, 3, 4, 8, 16)}}
_HALF_NAMES = {"": "", "low": "_d16", "high": "_d16_hi"}


def _access(action: str, t: str, half: str = "", stem: str = "") -> MemoryOpcode:
    return MemoryOpcode(f"{stem or action}_{_TYPE_NAMES[t]}{_HALF_NAMES[half]}", action, t, half)


_ACCESSES = [
    *(_access("load", t) for t in ("u8", "i8", "u16", "i16", "b32", "b64", "b96", "b128")),
    *(_access("store", t, half) for t in ("b8", "b16") for half in ("", "high")),
    *(_access("store", t) for t in ("b32", "b64", "b96", "b128")),
    *(_access("load", t, half) for t in ("u8", "i8", "b16") for half in ("low", "high")),
]
_BUFFER = dict(enumerate(_ACCESSES, 16))
_ATOMICS = "swap cmpswap add sub smin umin smax umax and or xor inc dec"
for index, name in enumerate(_ATOMICS.split()):
    is_ordered = name[1:] in ("min", "max")
    action, kind = name[is_ordered:], "i" if is_ordered and name[0] == "s" else "u"
    _BUFFER[64 + index] = MemoryOpcode(f"atomic_{name}", action, f"{kind}32")
    _BUFFER[96 + index] = MemoryOpcode(f"atomic_{name}_x2", action, f"{kind}64")
_BUFFER[77] = MemoryOpcode("atomic_add_f32", "add", "f32")
_BUFFER[78] = memory_ops.packed_atomic("atomic_pk_add_f16")
for number, action in enumerate(("add", "min", "max"), 79):
    _BUFFER[number] = MemoryOpcode(f"atomic_{action}_f64", action, "f64")

_FLAT = _BUFFER | {82: memory_ops.packed_atomic("atomic_pk_add_bf16")}
_FLAT |= {38 + index: _access("load", t, stem="load_lds") for index, t in enumerate(("u8", "i8", "u16", "i16", "b32"))}

_DS_SPELLINGS = {"storexchg": "wrxchg", "cmpstore": "cmpst", "store": "write", "load": "read"}
_DS_SPELLINGS |= {"_2addr_stride64": "2st64", "_2addr": "2"}
_DS_MOVED = {61: 189, 62: 190, 121: 53, 176: 29, 177: 182, **{160 + index: 84 + index for index in range(8)}}


def _ds_opcode(opcode: MemoryOpcode) -> MemoryOpcode:
    """GFX9 takes the value to compare with first."""
    name = opcode.name
    for old, new in _DS_SPELLINGS.items():
        name = name.replace(old, new)
    return opcode._replace(name=name, action=opcode.action.replace("cmpswap", "cmpst"))


_DS = {_DS_MOVED.get(number, number): _ds_opcode(opcode) for number, opcode in RDNA3.ds.items()}
_DS |= {92: MemoryOpcode("add_f64", "add", "f64"), 124: MemoryOpcode("add_rtn_f64", "add", "f64")}
for index, t in enumerate(("f16", "bf16")):
    _DS[23 + index], _DS[183 + index] = (memory_ops.packed_atomic(f"pk_add{stem}_{t}") for stem in ("", "_rtn"))

_SOPP = "nop endpgm branch wakeup cbranch_scc0 cbranch_scc1 cbranch_vccz cbranch_vccnz cbranch_execz cbranch_execnz"
_CONTROL = {
    "SOPP": {
        **{number: f"s_{name}" for number, name in enumerate(_SOPP.split())},
        **{10: "s_barrier", 12: "s_waitcnt", 14: "s_sleep", 15: "s_setprio", 16: "s_sendmsg", 18: "s_trap"},
        **{19: "s_icache_inv", 20: "s_incperflevel", 21: "s_decperflevel", 22: "s_ttracedata", 28: "s_set_gpr_idx_off"},
    },
    "SOP1": {29: "s_setpc_b64", 30: "s_swappc_b64", 50: "s_set_gpr_idx_idx"},
    "SOPC": {17: "s_set_gpr_idx_on"},
    "SOPK": {17: "s_getreg_b32", 18: "s_setreg_b32", 20: "s_setreg_imm32_b32", 21: "s_call_b64"},
    "SMEM": {
        **{32: "s_dcache_inv", 33: "s_dcache_wb", 34: "s_dcache_inv_vol", 35: "s_dcache_wb_vol"},
        **{36: "s_memtime", 37: "s_memrealtime"},
    },
    "MUBUF": {40: "buffer_wbl2", 41: "buffer_inv", 62: "buffer_wbinvl1", 63: "buffer_wbinvl1_vol"},
    "VOP1": RDNA3.control["VOP1"],
    "DS": RDNA3.control["DS"],
}
_UNIMPLEMENTED = {
    **cdna3_ops.UNIMPLEMENTED,
    "SOPP": {13: "s_sethalt", 17: "s_sendmsghalt", 29: "s_set_gpr_idx_mode"},
    "SMEM": {16: "s_store_dword", 17: "s_store_dwordx2", 18: "s_store_dwordx4", 130: "s_atomic_add"},
    "MUBUF": RDNA3.unimplemented["MUBUF"],
}

CDNA3 = Architecture(
    name="CDNA3",
    lanes=64,
    wave_sizes=(64,),
    is_gfx9=True,
    prefixes={
        **SCALAR_AND_SHORT_PREFIXES,
        **{"110100111": "VOP3P", "110100": "VOP3", "110000": "SMEM", "110110": "DS", "110111": "FLAT"},
        **{"111000": "MUBUF", "111010": "MTBUF"},
    },
    opcode_fields=ALU_OPCODE_FIELDS | {"SMEM": (25, 18), "DS": (24, 17), "FLAT": (24, 18), "MUBUF": (24, 18)},
    decoders={**RDNA3.decoders, **CDNA3_DECODERS},
    long_formats=RDNA3.long_formats,
    extension_codes=(SDWA, DPP16),
    short_formats_in_vop3={"VOPC": 0, "VOP2": 256, "VOP1": 320},
    flat_fields=FlatFields(
        segment=(15, 14),
        base=(54, 48),
        address=(39, 32),
        data=(47, 40),
        destination=(63, 56),
        returns=(16, 16),
        scratch_has_address=(13, 13),
        offset=(12, 0),
        flat_offset_is_signed=False,
        coherent=(1 << 16 | 1 << 25,) * 2,  # SC0 or SC1
        no_base=0x7F,
        accumulates=(55, 55),
    ),
    buffer_fields=RDNA3.buffer_fields._replace(
        has_offset=(12, 12),
        has_index=(13, 13),
        coherent=(1 << 14 | 1 << 15,) * 2,
        reports_faults=None,
        to_lds=(16, 16),
        accumulates=(55, 55),
    ),
    scalar_offset_bits=21,
    alu=cdna3_ops.ALU,
    packed=RDNA3.packed,
    matrix=CDNA3_MATRIX,
    scalar_loads={
        number: _access("load", opcode.type, stem=opcode.name.rpartition("_")[0])
        for number, opcode in RDNA3.scalar_loads.items()
    },
    ds=_DS,
    ds_lanes=dict(enumerate(vector_ops.DS_LANES.values(), 61)),
    flat=_FLAT,
    buffer=_BUFFER,
    control=_CONTROL,
    unimplemented=_UNIMPLEMENTED,
    hardware_registers={1: "mode", 4: "zero", 15: "apertures", 20: "zero"},  # 4 is HW_ID, and 20 XCC_ID.
    ids_in_trap_registers=False,
    mode_bits=0x3FF,
    max_vgprs=512,
    max_scratch_wave_bytes=0x1FFF * 1024,
)
