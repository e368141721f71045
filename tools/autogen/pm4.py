"""The order of words in the PM4 packets that a compute queue takes (gfx_v11_0.c, nvd.h).

Addresses are whole byte addresses: the low bits that a packet reserves must be zero.
"""

from tools.autogen.packets import Operand, Word

ADDRESS = Operand("address", 2)
WAIT_CONTROL = Word("PACKET3_WAIT_REG_MEM__", "FUNCTION MEM_SPACE OPERATION CACHE_POLICY")
WAIT_POLLING = Word("PACKET3_WAIT_REG_MEM__", "POLL_INTERVAL OPTIMIZE_ACE_OFFLOAD_MODE")

GCR_CNTL = Word(
    "PACKET3_ACQUIRE_MEM_GCR_CNTL_",
    "GLI_INV:2 GL1_RANGE:2 GLM_WB:1 GLM_INV:1 GLK_WB:1 GLK_INV:1 GLV_INV:1 GL1_INV:1 GL2_US:1"
    " GL2_RANGE:2 GL2_DISCARD:1 GL2_INV:1 GL2_WB:1 SEQ:2",
)

LAYOUTS: dict[str, tuple[Word | Operand, ...]] = {
    "DISPATCH_DIRECT": (Operand("dim_x"), Operand("dim_y"), Operand("dim_z"), Operand("initiator")),
    "ATOMIC_MEM": (
        Word("PACKET3_ATOMIC_MEM__", "ATOMIC COMMAND CACHE_POLICY"),
        ADDRESS,
        Operand("src_data", 2),
        Operand("cmp_data", 2),
        Word("PACKET3_ATOMIC_MEM__", "LOOP_INTERVAL"),
    ),
    "WRITE_DATA": (
        Word("PACKET3_WRITE_DATA__", "DST_SEL ADDR_INCR WR_CONFIRM CACHE_POLICY"),
        ADDRESS,
    ),
    "WAIT_REG_MEM": (WAIT_CONTROL, ADDRESS, Operand("reference"), Operand("mask"), WAIT_POLLING),
    "WAIT_REG_MEM64": (
        WAIT_CONTROL,
        ADDRESS,
        Operand("reference", 2),
        Operand("mask", 2),
        WAIT_POLLING,
    ),
    "INDIRECT_BUFFER": (
        ADDRESS,
        Word(
            "PACKET3_INDIRECT_BUFFER__",
            "IB_SIZE CHAIN OFFLOAD_POLLING VALID VMID CACHE_POLICY PRIV",
        ),
    ),
    "COPY_DATA": (
        Word(
            "PACKET3_COPY_DATA__",
            "SRC_SEL DST_SEL SRC_CACHE_POLICY COUNT_SEL WR_CONFIRM DST_CACHE_POLICY PQ_EXE_STATUS",
        ),
        Operand("src", 2),
        Operand("dst", 2),
    ),
    "EVENT_WRITE": (Word("PACKET3_EVENT_WRITE__", "EVENT_TYPE EVENT_INDEX"),),
    "RELEASE_MEM": (
        Word(
            "PACKET3_RELEASE_MEM_",
            "EVENT_TYPE:6 EVENT_INDEX:4 GCR_GLM_WB GCR_GLM_INV GCR_GLV_INV GCR_GL1_INV GCR_GL2_US"
            " GCR_GL2_RANGE:2 GCR_GL2_DISCARD GCR_GL2_INV GCR_GL2_WB GCR_SEQ:2 CACHE_POLICY:2"
            " EXECUTE",
        ),
        Word("PACKET3_RELEASE_MEM_", "DST_SEL:2 INT_SEL:3 DATA_SEL:3"),
        ADDRESS,
        Operand("data", 2),
        Operand("int_ctxid"),
    ),
    "DMA_DATA": (
        Word(
            "PACKET3_DMA_DATA_",
            "ENGINE:1 SRC_CACHE_POLICY:2 DST_SEL:2 DST_CACHE_POLICY:2 SRC_SEL:2 CP_SYNC",
        ),
        Operand("src", 2),
        Operand("dst", 2),
        Word("PACKET3_DMA_DATA_CMD_", "BYTE_COUNT:26 SAS DAS SAIC DAIC RAW_WAIT DIS_WC"),
    ),
    "ACQUIRE_MEM": (
        Operand("coher_cntl"),
        Operand("coher_size", 2),
        Operand("coher_base", 2),
        Word("PACKET3_ACQUIRE_MEM__", "POLL_INTERVAL"),
        GCR_CNTL,
    ),
    "SET_SH_REG": (Word("PACKET3_SET_SH_REG__", "REG_OFFSET VMID_SHIFT INDEX"),),
    "SET_UCONFIG_REG": (Word("PACKET3_SET_UCONFIG_REG__", "REG_OFFSET"),),
}

# Those of gfx9 that differ, from soc15d.h.
GFX9_LAYOUTS: dict[str, tuple[Word | Operand, ...]] = {
    "PRED_EXEC": (Word("PACKET3_PRED_EXEC__", "EXEC_COUNT VIRTUAL_XCC_ID_SELECT"),),
    "RELEASE_MEM": (
        Word(
            "RELEASE_",
            "EVENT_TYPE:6 EVENT_INDEX:4 TCL1_VOL_ACTION_EN TC_VOL_ACTION_EN TC_WB_ACTION_EN TCL1_ACTION_EN"
            " TC_ACTION_EN TC_NC_ACTION_EN TC_MD_ACTION_EN",
        ),
        Word("", "DST_SEL:2 INT_SEL:3 DATA_SEL:3"),
        ADDRESS,
        Operand("data", 2),
        Operand("int_ctxid"),
    ),
    "ACQUIRE_MEM": (
        Word(
            "PACKET3_ACQUIRE_MEM_CP_COHER_CNTL_",
            "TC_NC_ACTION_ENA:1 TC_WC_ACTION_ENA:1 TCL1_VOL_ACTION_ENA:1 TC_WB_ACTION_ENA:1 TCL1_ACTION_ENA:1"
            " TC_ACTION_ENA:1 SH_KCACHE_ACTION_ENA:1 SH_KCACHE_VOL_ACTION_ENA:1 SH_ICACHE_ACTION_ENA:1"
            " SH_KCACHE_WB_ACTION_ENA:1",
        ),
        Operand("coher_size", 2),
        Operand("coher_base", 2),
        Word("PACKET3_ACQUIRE_MEM__", "POLL_INTERVAL"),
    ),
}
# soc15d.h gives the fields of RELEASE_MEM's first word no common prefix, and its DST_SEL only in a comment.
GFX9_OVERLAY = "#define RELEASE_EVENT_TYPE(x) EVENT_TYPE(x)\n#define RELEASE_EVENT_INDEX(x) EVENT_INDEX(x)\n" + "".join(
    f"#define RELEASE_{name}_ACTION_EN EOP_{name}_ACTION_EN\n"
    for name in ("TCL1_VOL", "TC_VOL", "TC_WB", "TCL1", "TC", "TC_NC", "TC_MD")
)
GFX9_OVERLAY += "#define DST_SEL(x) ((x) << 16)\n"

# What nvd.h gives only in comments, or not at all (kfd_pm4_headers_ai.h, Mesa's pkt3.json).
OVERLAY = """
#define PACKET3_DMA_DATA_CMD_BYTE_COUNT (1 << 0)
#define PACKET3_DMA_DATA_CMD_DIS_WC (1u << 31)
#define PACKET3_DMA_DATA__SEL__ADDRESS 0
#define PACKET3_DMA_DATA__SEL__GDS 1
#define PACKET3_DMA_DATA__SEL__ADDRESS_USING_L2 3
#define PACKET3_DMA_DATA__SRC_SEL__DATA 2
#define PACKET3_DMA_DATA__DST_SEL__NOWHERE 2
#define PACKET3_RELEASE_MEM__EVENT_INDEX__END_OF_PIPE 5
#define PACKET3_RELEASE_MEM__EVENT_INDEX__SHADER_DONE 6
#define PACKET3_RELEASE_MEM__DST_SEL__MEMORY_CONTROLLER 0
#define PACKET3_RELEASE_MEM__DST_SEL__TC_L2 1
#define PACKET3_RELEASE_MEM__INT_SEL__NONE 0
#define PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_ONLY 1
#define PACKET3_RELEASE_MEM__INT_SEL__SEND_INTERRUPT_AFTER_WRITE_CONFIRM 2
#define PACKET3_RELEASE_MEM__INT_SEL__SEND_DATA_AFTER_WRITE_CONFIRM 3
#define PACKET3_RELEASE_MEM__DATA_SEL__NONE 0
#define PACKET3_RELEASE_MEM__DATA_SEL__SEND_32_BIT_LOW 1
#define PACKET3_RELEASE_MEM__DATA_SEL__SEND_64_BIT_DATA 2
#define PACKET3_RELEASE_MEM__DATA_SEL__SEND_GPU_CLOCK_COUNTER 3
"""
