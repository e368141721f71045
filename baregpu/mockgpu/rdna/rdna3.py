"""RDNA3, the instruction set of gfx11 (its ISA manual, chapters 15 and 16)."""

from collections.abc import Mapping

from baregpu.mockgpu.rdna import memory_ops, rare_ops, scalar_ops, vector_ops  # noqa: F401  (rare_ops adds to the tables)
from baregpu.mockgpu.rdna.architecture import Architecture, BufferFields, FlatFields
from baregpu.mockgpu.rdna.control_ops import CONTROL, UNIMPLEMENTED
from baregpu.mockgpu.rdna.decoder import ALU_DECODERS
from baregpu.mockgpu.rdna.encoding import DPP_CODES
from baregpu.mockgpu.rdna.matrix_ops import RDNA3_MATRIX
from baregpu.mockgpu.rdna.memory_decoder import MEMORY_DECODERS
from baregpu.mockgpu.rdna.memory_ops import MemoryOpcode
from baregpu.mockgpu.rdna.opcode import BY_NAME

SCALAR_AND_SHORT_PREFIXES = {
    **{"0111111": "VOP1", "0111110": "VOPC", "0": "VOP2"},
    **{"101111101": "SOP1", "101111110": "SOPC", "101111111": "SOPP", "1011": "SOPK", "10": "SOP2"},
}
ALU_PREFIXES = {
    **SCALAR_AND_SHORT_PREFIXES,
    **{"11001100": "VOP3P", "11001101": "VINTERP", "11001110": "LDSDIR", "110010": "VOPD", "110101": "VOP3"},
}
ALU_OPCODE_FIELDS = {
    **{"SOP2": (29, 23), "SOPK": (27, 23), "SOP1": (15, 8), "SOPC": (22, 16), "SOPP": (22, 16)},
    **{"VOP2": (30, 25), "VOP1": (16, 9), "VOPC": (24, 17), "VOP3": (25, 16), "VOP3P": (22, 16), "VOPD": (25, 22)},
}

_GLC_AND_DLC = (1 << 14, 1 << 13)


def scalar_loads(types: Mapping[int, str], first_of_buffers: int) -> dict[int, MemoryOpcode]:
    return {
        first + number: MemoryOpcode(f"{stem}_{t}", "load", t)
        for first, stem in ((0, "load"), (first_of_buffers, "buffer_load"))
        for number, t in types.items()
    }


SCALAR_TYPES = {number: f"b{32 << number}" for number in range(5)}

RDNA3 = Architecture(
    name="RDNA3",
    lanes=32,
    wave_sizes=(32, 64),
    prefixes={
        **ALU_PREFIXES,
        **{"110110": "DS", "110111": "FLAT", "111000": "MUBUF", "111010": "MTBUF", "111100": "MIMG"},
        **{"111101": "SMEM", "111110": "EXP"},
    },
    opcode_fields=ALU_OPCODE_FIELDS | {"SMEM": (25, 18), "DS": (25, 18), "FLAT": (24, 18), "MUBUF": (25, 18)},
    decoders=ALU_DECODERS | MEMORY_DECODERS,
    long_formats=dict.fromkeys(("VOP3", "VOP3P", "VOPD", "DS", "FLAT", "MUBUF", "SMEM"), 2),
    extension_codes=DPP_CODES,
    short_formats_in_vop3={"VOPC": 0, "VOP2": 256, "VOP1": 384},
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
        coherent=_GLC_AND_DLC,
    ),
    buffer_fields=BufferFields(
        resource=(52, 48),
        scalar_offset=(63, 56),
        address=(39, 32),
        data=(47, 40),
        returns=(14, 14),
        has_offset=(54, 54),
        has_index=(55, 55),
        offset=(11, 0),
        coherent=_GLC_AND_DLC,
        reports_faults=(53, 53),
    ),
    scalar_offset_bits=21,
    alu={
        **{"SOP1": scalar_ops.SOP1, "SOP2": scalar_ops.SOP2, "SOPC": scalar_ops.SOPC, "SOPK": scalar_ops.SOPK},
        **{"VOP1": vector_ops.VOP1, "VOP2": vector_ops.VOP2, "VOPC": vector_ops.VOPC},
        **{"VOP3": vector_ops.VOP3, "VOP3P": vector_ops.VOP3P},
        "VOPD": vector_ops.VOPD,
    },
    packed={number: BY_NAME[name] for number, name in vector_ops.PACKED.items()},
    matrix=RDNA3_MATRIX,
    scalar_loads=scalar_loads(SCALAR_TYPES, 8),
    ds=memory_ops.DS,
    ds_lanes=vector_ops.DS_LANES,
    flat=memory_ops.FLAT,
    buffer=memory_ops.BUFFER,
    control=CONTROL,
    unimplemented=UNIMPLEMENTED,
    hardware_registers={1: "mode", 15: "apertures", 23: "zero", 24: "zero", 29: "short_cycles"},  # 23 and 24 are HW_ID.
    ids_in_trap_registers=False,
    permutes_in_halves=True,
    mode_bits=0x3FF,
    max_scratch_wave_bytes=0x7FFF * 256,
)
