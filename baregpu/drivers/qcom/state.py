"""The state that every command starts by setting, since nothing survives another context or a nap of the GPU."""

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as cp
from baregpu.drivers.qcom import pm4
from baregpu.drivers.qcom.pm4 import fields

BORDER_COLOUR_BYTES = 128
"""One colour in every format. Ours is all zeros."""

# What Qualcomm's driver writes on this chip to the blocks that kernels use; few of the bits have a known meaning.
# From Mesa's freedreno_devices.py, and turnip's tu6_init_static_regs.
TUNING = (
    (a6xx.UCHE_UNKNOWN_0E12, 0x10000001),
    (a6xx.UCHE_CLIENT_PF, 0x4),
    (a6xx.SP_DBG_ECO_CNTL, 0),
    (a6xx.SP_CHICKEN_BITS, 0x1430),
    (a6xx.SP_UNKNOWN_A9A8, 0),
    (a6xx.TPL1_DBG_ECO_CNTL, 0x108000),
    (a6xx.TPL1_UNKNOWN_B605, 0x44),
    (a6xx.SP_REG_PROG_ID_3, 0xFC),
    (a6xx.HLSQ_UNKNOWN_BE00, 0x80),
    (a6xx.HLSQ_UNKNOWN_BE01, 0),
    (a6xx.HLSQ_DBG_ECO_CNTL, 0x80000),
)


def barrier(scrap: int) -> bytes:
    """`scrap` is the address of a word that nobody reads. The events count only once the GPU has gone idle."""
    return pm4.flush_then_write(scrap, 0) + pm4.INVALIDATE_CACHE + pm4.WAIT_FOR_IDLE


def preamble(scrap: int, border_colour: int) -> bytes:
    modes = pm4.set_registers(
        fields(a6xx.SP_NC_MODE_CNTL_2, F16_NO_INF=0),
        fields(a6xx.SP_PERFCTR_SHADER_MASK, CS=1),
        fields(a6xx.HLSQ_SHARED_CONSTS, ENABLE=0),
        fields(a6xx.SP_MODE_CNTL, CONSTANT_DEMOTION_ENABLE=1, ISAMMODE=a6xx.ISAMMODE_GL),
        fields(
            a6xx.TPL1_MODE_CNTL,
            ISAMMODE=a6xx.ISAMMODE_GL,
            NEARESTMIPSNAP=a6xx.CLAMP_ROUND_TRUNCATE,
            DESTDATATYPEOVERRIDE=1,
        ),
        (a6xx.TPL1_CS_BORDER_COLOR_BASE, border_colour),
    )
    return b"".join(
        [
            pm4.set_registers((a6xx.SP_UPDATE_CNTL, a6xx.SP_UPDATE_CNTL.mask)),
            barrier(scrap),
            pm4.set_registers(*TUNING),
            modes,
            # A dispatch would run the groups of state that another process has left enabled.
            pm4.packet(cp.CP_SET_DRAW_STATE, DISABLE_ALL_GROUPS=1),
            pm4.packet(cp.CP_SET_MARKER, MODE=cp.RM6_COMPUTE),
            pm4.WAIT_FOR_IDLE,
        ]
    )
