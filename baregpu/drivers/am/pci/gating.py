"""Clock gating: idle parts stop their clocks, which leaves more of the power limit for work."""

from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.gfx import Gfx

OVERRIDES = (
    "GFXIP_CGCG",
    "GFXIP_CGLS",
    "GFXIP_MGCG",
    "GFXIP_FGCG",
    "GFXIP_REPEATER_FGCG",
    "GRBM_CGTT_SCLK",
    "RLC_CGTT_SCLK",
)
IDLE_INTERRUPTS = ("CNTX_BUSY", "CNTX_EMPTY", "CMP_BUSY", "GFX_IDLE")
HDP_MEMORIES = ("ATOMIC", "RC")


def gate_graphics(chip: Chip, gfx: Gfx) -> None:
    """gfx_v11_0_update_gfx_clock_gating, without the 3D pipeline."""
    gc = chip.gc
    with gfx.safe_mode():
        gc.update("RLC_CGTT_MGCG_OVERRIDE", PERFMON_CLOCK_STATE=0, **{f"{name}_OVERRIDE": 0 for name in OVERRIDES})
        gc.update(
            "RLC_CGCG_CGLS_CTRL", CGCG_EN=1, CGCG_GFX_IDLE_THRESHOLD=0x36, CGLS_EN=1, CGLS_REP_COMPANSAT_DELAY=0xF
        )
        gc.update("CP_RB_WPTR_POLL_CNTL", POLL_FREQUENCY=0x100, IDLE_POLL_COUNT=0x90)
        # These interrupts go to the RLC, which learns from them when to gate.
        gc.update("CP_INT_CNTL", **{f"{name}_INT_ENABLE": 1 for name in IDLE_INTERRUPTS})
        for engine in range(chip.discovery.copy_engines):
            gc.update(f"SDMA{engine}_RLC_CGCG_CTRL", CGCG_INT_ENABLE=1)


def gate_memory_paths(chip: Chip) -> None:
    """mmhub_v3_0_set_clockgating, mmhub_v4_1_0_set_clockgating, athub_v3_0.c and hdp_v6_0_update_clock_gating."""
    hub = chip.block("MMHUB")
    if "MM_ATC_L2_MISC_CG" in hub:
        hub.update("MM_ATC_L2_MISC_CG", ENABLE=1, MEM_LS_ENABLE=1)
    else:
        for name in ("DAGB0_CNTL_MISC2", "DAGB1_CNTL_MISC2"):
            hub.update(name, DISABLE_RDRET_TAP_CHAIN_FGCG=0, DISABLE_WRRET_TAP_CHAIN_FGCG=0)
    chip.block("ATHUB").update("ATHUB_MISC_CNTL", CG_ENABLE=1, CG_MEM_LS_ENABLE=1)

    def power_modes(level: int, *modes: str) -> dict[str, int]:
        return {f"{memory}_MEM_POWER_{mode}_EN": level for memory in HDP_MEMORIES for mode in modes}

    # The mode may change only while the clock is forced on and every mode is off.
    hdp = chip.block("HDP")
    hdp.update("HDP_CLK_CNTL", RC_MEM_CLK_SOFT_OVERRIDE=1)
    hdp.update("HDP_MEM_POWER_CTRL", **power_modes(0, "CTRL", "LS", "DS", "SD"))
    hdp.update("HDP_MEM_POWER_CTRL", **power_modes(1, "CTRL", "SD"))
    hdp.update("HDP_CLK_CNTL", RC_MEM_CLK_SOFT_OVERRIDE=0)
