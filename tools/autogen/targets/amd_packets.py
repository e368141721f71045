"""The command packets of AMD's engines."""

from tools.autogen import pm4
from tools.autogen.packets import MacroBits, Pm4Packets, SdmaPackets, Word
from tools.autogen.tables import Constants, Enumeration
from tools.autogen.target import Target
from tools.autogen.targets.packages import AMD, LINUX_SOURCE

TARGETS = {
    "pm4": Target(
        "PM4, the packets of AMD's command processors, from gfx10 on.",
        LINUX_SOURCE,
        (f"{AMD}/amdgpu/nvd.h", f"{AMD}/include/soc21_enum.h"),
        (
            Constants(r"PACKET_TYPE\d|CP_PACKET2|PACKET3_\w+"),
            Constants(r"MTYPE_(C_\w+|UC)|TC_OP_ATOMIC_(SWAP|CMPSWAP|ADD|SUB|UMAX)(_RTN)?_(32|64)"),
            Enumeration("VGT_EVENT_TYPE"),
            Pm4Packets(pm4.LAYOUTS),
        ),
        overlay=pm4.OVERLAY,
    ),
    "pm4_gfx9": Target(
        "The PM4 packets of gfx9 that later generations lack, or lay out differently.",
        LINUX_SOURCE,
        (f"{AMD}/amdgpu/soc15d.h",),
        (Pm4Packets(pm4.GFX9_LAYOUTS),),
        overlay=pm4.GFX9_OVERLAY,
    ),
    "sdma_v6": Target(
        "The packets of AMD's copy engines, versions 6 and 7.",
        LINUX_SOURCE,
        (f"{AMD}/amdgpu/sdma_v6_0_0_pkt_open.h",),
        (
            Constants(r"SDMA_(OP|SUBOP)_\w+"),
            MacroBits(
                "GCR_CONTROL",
                Word(
                    "SDMA_GCR_",
                    "GLI_INV GL1_RANGE GLM_WB GLM_INV GLK_WB GLK_INV GLV_INV GL1_INV GL2_US"
                    " GL2_RANGE GL2_DISCARD GL2_INV GL2_WB SEQ RANGE_IS_PA",
                ),
            ),
            # Version 7's eighth word of a linear copy, present if the header's cpv is set (sdma_v7_0.c).
            MacroBits("DCC", Word("SDMA_DCC_", "DATA_FORMAT NUM_TYPE READ_CM WRITE_CM MAX_COM MAX_UCOM")),
            SdmaPackets(
                {
                    "NOP": ("NOP",),
                    "COPY_LINEAR": ("COPY", "COPY_LINEAR"),
                    "COPY_LINEAR_SUBWIN": ("COPY", "COPY_LINEAR_SUB_WIND"),
                    "WRITE_UNTILED": ("WRITE", "WRITE_LINEAR"),
                    "INDIRECT": ("INDIRECT",),
                    "FENCE": ("FENCE",),
                    "TRAP": ("TRAP",),
                    "POLL_REGMEM": ("POLL_REGMEM",),
                    "COND_EXE": ("COND_EXE",),
                    "ATOMIC": ("ATOMIC",),
                    "CONSTANT_FILL": ("CONST_FILL",),
                    "TIMESTAMP_GET": ("TIMESTAMP", "TIMESTAMP_GET"),
                    "TIMESTAMP_GET_GLOBAL": ("TIMESTAMP", "TIMESTAMP_GET_GLOBAL"),
                    "SRBM_WRITE": ("SRBM_WRITE",),
                    "GCR_REQ": ("GCR_REQ",),
                }
            ),
        ),
        # The cache request that a user's queue may make (ROCr's sdma_registers.h).
        overlay="#define SDMA_SUBOP_USER_GCR 1",
    ),
}
