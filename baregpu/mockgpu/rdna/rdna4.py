"""RDNA4, the instruction set of gfx12, as changes to RDNA3 (RDNA4 ISA manual, chapters 15 and 16)."""

from collections.abc import Mapping

from baregpu.mockgpu.rdna import rdna4_ops as ops
from baregpu.mockgpu.rdna.architecture import Architecture, BufferFields, FlatFields
from baregpu.mockgpu.rdna.matrix_ops import RDNA4_MATRIX
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode, packed_atomic
from baregpu.mockgpu.rdna.opcode import BY_NAME
from baregpu.mockgpu.rdna.rdna3 import ALU_OPCODE_FIELDS, ALU_PREFIXES, RDNA3, SCALAR_TYPES, scalar_loads


def _memory(table: Mapping[int, MemoryOpcode]) -> dict[int, MemoryOpcode]:
    """Floats are no longer compared and swapped, and their minimum and maximum ignore every NaN."""
    changed = {}
    for number, opcode in table.items():
        if opcode.type[0] == "f" and opcode.action in ("min", "max"):
            action = f"{opcode.action}_num"
            changed[number] = opcode._replace(name=opcode.name.replace(opcode.action, action), action=action)
        elif opcode.type[0] != "f" or opcode.action != "cmpswap":
            changed[number] = opcode
    return changed


_FLAT, _DS = _memory(RDNA3.flat), _memory(RDNA3.ds)
for name, action, in_flat, in_ds, returning in (
    ("cond_sub", "cond_sub", 80, 152, 168),
    ("sub_clamp", "csub", 55, 153, 169),
):
    _FLAT[in_flat] = MemoryOpcode(f"atomic_{name}_u32", action, "u32")
    _DS[in_ds] = MemoryOpcode(f"{name}_u32", action, "u32")
    _DS[returning] = MemoryOpcode(f"{name}_rtn_u32", action, "u32")

for index, t in enumerate(("f16", "bf16")):
    _FLAT[89 + index] = packed_atomic(f"atomic_pk_add_{t}")
    _DS[154 + index], _DS[170 + index] = (packed_atomic(f"pk_add{stem}_{t}") for stem in ("", "_rtn"))

_SCOPE = (3 << 50, 3 << 50)
_SCALAR_TYPES = {**SCALAR_TYPES, 5: "b96", 8: "i8", 9: "u8", 10: "i16", 11: "u16"}
_COUNTERS = {64: "loadcnt", 65: "storecnt", 66: "samplecnt", 67: "bvhcnt", 68: "expcnt", 70: "dscnt", 71: "kmcnt"}
_COUNTERS |= {72: "loadcnt_dscnt", 73: "storecnt_dscnt"}
_CONTROL = {
    "SOPP": {
        **{number: name for number, name in RDNA3.control["SOPP"].items() if number not in (4, 61)},
        **{8: "s_wait_alu", 20: "s_barrier_wait"},
        **{number: f"s_wait_{counter}" for number, counter in _COUNTERS.items()},
    },
    "SOP1": {**RDNA3.control["SOP1"], 78: "s_barrier_signal", 79: "s_barrier_signal_isfirst", 88: "s_sleep_var"},
    "SOPK": {number: name for number, name in RDNA3.control["SOPK"].items() if "waitcnt" not in name},
    "SMEM": {
        **{33: "s_dcache_inv", 36: "s_prefetch_inst", 37: "s_prefetch_inst_pc_rel"},
        **{38: "s_prefetch_data", 39: "s_buffer_prefetch_data", 40: "s_prefetch_data_pc_rel"},
    },
    "FLAT": {43: "global_inv", 44: "global_wb", 79: "global_wbinv"},
    "VOP1": RDNA3.control["VOP1"],
    "DS": RDNA3.control["DS"],
}
_UNIMPLEMENTED = {
    **RDNA3.unimplemented,
    "SOP1": {**RDNA3.unimplemented["SOP1"], 80: "s_get_barrier_state"},
    "FLAT": {87: "global_load_tr_b128", 88: "global_load_tr_b64"},
}

RDNA4 = Architecture(
    name="RDNA4",
    lanes=32,
    wave_sizes=(32, 64),
    # The manual calls these VDS, VBUFFER, and VFLAT, VSCRATCH and VGLOBAL.
    prefixes={
        **ALU_PREFIXES,
        **{"110110": "DS", "110001": "MUBUF", "111011": "FLAT", "110100": "VIMAGE", "111001": "VSAMPLE"},
        **{"111101": "SMEM", "111110": "EXP"},
    },
    opcode_fields=ALU_OPCODE_FIELDS | {"SMEM": (18, 13), "DS": (25, 18), "FLAT": (21, 14), "MUBUF": (21, 14)},
    decoders=RDNA3.decoders,
    long_formats={**RDNA3.long_formats, "FLAT": 3, "MUBUF": 3},
    extension_codes=RDNA3.extension_codes,
    short_formats_in_vop3=RDNA3.short_formats_in_vop3,
    flat_fields=FlatFields(
        segment=(25, 24),
        base=(6, 0),
        address=(71, 64),
        data=(62, 55),
        destination=(39, 32),
        returns=(52, 52),  # The lowest bit of the temporal hint
        scratch_has_address=(49, 49),
        offset=(95, 72),
        flat_offset_is_signed=True,
        coherent=_SCOPE,
    ),
    buffer_fields=BufferFields(
        resource=(47, 43),
        scalar_offset=(6, 0),
        address=(71, 64),
        data=(39, 32),
        returns=(52, 52),
        has_offset=(62, 62),
        has_index=(63, 63),
        offset=(95, 72),
        coherent=_SCOPE,
        reports_faults=(22, 22),
    ),
    scalar_offset_bits=24,
    alu={
        **RDNA3.alu,
        **{"SOP1": ops.SOP1, "SOP2": ops.SOP2, "SOPC": ops.SOPC, "SOPK": ops.SOPK},
        **{"VOP1": ops.VOP1, "VOP2": ops.VOP2, "VOPC": ops.VOPC, "VOP3": ops.VOP3, "VOP3P": ops.VOP3P},
        "VOPD": ops.VOPD,
    },
    packed={number: BY_NAME[name] for number, name in ops.PACKED.items()},
    matrix=RDNA4_MATRIX,
    scalar_loads=scalar_loads(_SCALAR_TYPES, 16),
    ds=_DS,
    ds_lanes=RDNA3.ds_lanes,
    flat=_FLAT,
    buffer={number: opcode for number, opcode in _FLAT.items() if "addtid" not in opcode.name},
    control=_CONTROL,
    unimplemented=_UNIMPLEMENTED,
    hardware_registers={1: "mode", 23: "zero", 24: "zero", 29: "cycles", 30: "cycles_high"},
    ids_in_trap_registers=True,
    mode_bits=0xFF,
    max_scratch_wave_bytes=0x3FFFF * 256,
)
