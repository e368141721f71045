"""RDNA3, the instruction set of gfx11 (its ISA manual, chapters 15 and 16)."""

from baregpu.mockgpu.rdna import memory_ops, scalar_ops, vector_ops
from baregpu.mockgpu.rdna.architecture import Architecture, FlatFields
from baregpu.mockgpu.rdna.control_ops import CONTROL, UNIMPLEMENTED
from baregpu.mockgpu.rdna.opcode import BY_NAME

ALU_PREFIXES = {
    **{"0111111": "VOP1", "0111110": "VOPC", "0": "VOP2"},
    **{"101111101": "SOP1", "101111110": "SOPC", "101111111": "SOPP", "1011": "SOPK", "10": "SOP2"},
    **{"11001100": "VOP3P", "11001101": "VINTERP", "11001110": "LDSDIR", "110010": "VOPD", "110101": "VOP3"},
}
ALU_OPCODE_FIELDS = {
    **{"SOP2": (29, 23), "SOPK": (27, 23), "SOP1": (15, 8), "SOPC": (22, 16), "SOPP": (22, 16)},
    **{"VOP2": (30, 25), "VOP1": (16, 9), "VOPC": (24, 17), "VOP3": (25, 16), "VOP3P": (22, 16), "VOPD": (25, 22)},
}

RDNA3 = Architecture(
    name="RDNA3",
    prefixes={
        **ALU_PREFIXES,
        **{"110110": "DS", "110111": "FLAT", "111000": "MUBUF", "111010": "MTBUF", "111100": "MIMG"},
        **{"111101": "SMEM", "111110": "EXP"},
    },
    opcode_fields=ALU_OPCODE_FIELDS | {"SMEM": (25, 18), "DS": (25, 18), "FLAT": (24, 18), "MUBUF": (25, 18)},
    long_formats=dict.fromkeys(("VOP3", "VOP3P", "VOPD", "DS", "FLAT", "MUBUF", "SMEM"), 2),
    flat_fields=FlatFields(
        segment=(17, 16),
        base=(54, 48),
        address=(39, 32),
        data=(47, 40),
        destination=(63, 56),
        returns=(14, 14),
        scratch_has_address=(55, 55),
        offset=(12, 0),
        flat_offset_is_signed=False,
    ),
    scalar_offset_bits=21,
    alu={
        **{"SOP1": scalar_ops.SOP1, "SOP2": scalar_ops.SOP2, "SOPC": scalar_ops.SOPC, "SOPK": scalar_ops.SOPK},
        **{"VOP1": vector_ops.VOP1, "VOP2": vector_ops.VOP2, "VOPC": vector_ops.VOPC},
        **{"VOP3": vector_ops.VOP3, "VOP3P": vector_ops.VOP3P},
        "VOPD": vector_ops.VOPD,
    },
    packed={number: BY_NAME[name] for number, name in vector_ops.PACKED.items()},
    scalar_loads={number: f"b{32 << number}" for number in range(5)},
    ds=memory_ops.DS,
    flat=memory_ops.FLAT,
    control=CONTROL,
    unimplemented=UNIMPLEMENTED,
    ids_in_trap_registers=False,
    max_scratch_wave_bytes=0x7FFF * 256,
)
