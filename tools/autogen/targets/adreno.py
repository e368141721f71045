"""Adreno's registers, descriptors and packets."""

from tools.autogen.freedreno import Descriptor, Payloads, RegisterFile, RegisterXml, Stated, ValueNames, Values
from tools.autogen.targets.packages import MESA_FREEDRENO

XML = "src/freedreno/registers/adreno"

COMPUTE = (
    r"SP_CS_(?!WIE_|BINDLESS)\w+|SP_(UPDATE|MODE)_CNTL|SP_PERFCTR_SHADER_MASK|SP_PS_INSTR_SIZE|SP_REG_PROG_ID_\d"
    r"|HLSQ_SHARED_CONSTS|TPL1_(MODE_CNTL|CS_BORDER_COLOR_BASE)"
)
SET_UP = (
    r"(TPL1|GRAS|SP|HLSQ|VPC|RB)_DBG_ECO_CNTL|PC_(MODE|POWER)_CNTL|VFD_POWER_CNTL|SP_CHICKEN_BITS|SP_NC_MODE_CNTL_2"
    r"|UCHE_(CLIENT_PF|UNKNOWN_0E12)|TPL1_UNKNOWN_B605|HLSQ_UNKNOWN_BE0[01]|SP_UNKNOWN_A9A8|SP_GFX_USIZE"
    r"|RB_(RBP|MODE|CCU)_CNTL"
)
PROCESSOR = r"CP_ALWAYS_ON_COUNTER|CP_SCRATCH_\d"

TARGETS = {
    "a6xx": RegisterXml(
        "The registers of Adreno 6xx that compute uses, and its descriptors.",
        MESA_FREEDRENO,
        tuple(f"{XML}/{name}.xml" for name in ("adreno_common", "a6xx_enums", "a6xx_descriptors", "a6xx")),
        generation=6,
        variants=("DESC_SINGLE_PLANE", "DESC_BUFFER"),
        contents=(
            Values("a6xx_threadsize a3xx_threadmode a6xx_const_ram_mode a6xx_isam_mode a6xx_coord_round"),
            Values("a6xx_nearest_mode a6xx_tile_mode a3xx_color_swap a6xx_tex_type a6xx_tex_swiz a6xx_tex_filter"),
            Values("a6xx_tex_clamp"),
            Values("a6xx_format", r"FMT6_((8|16|32)_)(\1|\1{3})?(UNORM|UINT|SINT|FLOAT)"),
            ValueNames("FORMAT_NAMES", "a6xx_format"),
            Descriptor("TEX_SAMP", "A6XX_TEX_SAMP"),
            Descriptor("TEX_MEMOBJ", "A6XX_TEX_MEMOBJ"),
            Descriptor("UBO", "A6XX_UBO"),
            RegisterFile("A6XX", "|".join((COMPUTE, SET_UP, PROCESSOR)), arrays=("CP_SCRATCH",)),
        ),
    ),
    "adreno_pm4": RegisterXml(
        "PM4, the packets of Adreno 6xx's command processor.",
        MESA_FREEDRENO,
        (f"{XML}/adreno_pm4.xml",),
        generation=6,
        variants=("SET_RENDER_MODE", "SOURCE_REG", "PRED_TEST"),
        contents=(
            Values("adreno_pm4_packet_type", "CP_TYPE[47]_PKT"),
            # From src/freedreno/common/freedreno_pm4.h. A parity bit makes the count of ones odd, with its field.
            Stated(
                "TYPE4",
                {"COUNT": (0, 7), "COUNT_PARITY": (7, 1), "REG": (8, 19), "REG_PARITY": (27, 1), "TYPE": (28, 4)},
            ),
            Stated(
                "TYPE7",
                {"COUNT": (0, 14), "COUNT_PARITY": (15, 1), "OPCODE": (16, 7), "OPCODE_PARITY": (23, 1)}
                | {"TYPE": (28, 4)},
            ),
            Values("vgt_event_type", r"\w+_TS|CACHE_INVALIDATE|PC_CCU_\w+|DEBUG_LABEL|\w+_COMPUTE_CTRS"),
            ValueNames("EVENT_NAMES", "vgt_event_type"),
            Values("a6xx_state_block a6xx_state_type a6xx_state_src cp_cond_function poll_memory_type compare_mode"),
            Values("a6xx_marker", r"RM6_\w+"),
            Payloads(
                "CP_INDIRECT_BUFFER CP_SET_MARKER CP_EVENT_WRITE CP_LOAD_STATE6 CP_EXEC_CS CP_EXEC_CS_INDIRECT"
                " CP_MEM_WRITE CP_MEM_TO_MEM CP_MEMCPY CP_MEM_TO_REG CP_REG_TO_MEM CP_REG_RMW CP_WAIT_REG_MEM"
                " CP_WAIT_MEM_GTE CP_COND_WRITE5 CP_COND_EXEC CP_REG_TEST CP_COND_REG_EXEC CP_SET_DRAW_STATE",
                bare="CP_NOP CP_WAIT_FOR_IDLE CP_WAIT_FOR_ME CP_WAIT_MEM_WRITES CP_RUN_OPENCL CP_CONTEXT_REG_BUNCH"
                " CP_SET_MODE CP_SKIP_IB2_ENABLE_GLOBAL CP_SKIP_IB2_ENABLE_LOCAL",
                borrowed={"CP_LOAD_STATE6_FRAG": "CP_LOAD_STATE6", "CP_INDIRECT_BUFFER_CHAIN": "CP_INDIRECT_BUFFER"},
                limits={"CP_REG_TEST": 1, "CP_COND_REG_EXEC": 2, "CP_SET_DRAW_STATE": 3},
            ),
        ),
    ),
}
