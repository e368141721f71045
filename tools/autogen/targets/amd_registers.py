"""The registers of AMD's hardware blocks.

Each list holds regular expressions, separated by white space. Both generations of a block share
one list, and take the names that their own header has.
"""

from collections.abc import Mapping

from tools.autogen.tables import Constants, Registers, Segments
from tools.autogen.target import Part, Target
from tools.autogen.targets.packages import AMD, LINUX_SOURCE

HUB = r"""
    (GC|MM)MC_VM_(AGP|FB|SYSTEM_APERTURE|XGMI_LFB)_\w+  (GC|MM)MC_VM_MX_L1_TLB_CNTL
    (GC|MM)VM_CONTEXT\d+_(CNTL|PAGE_TABLE_\w+)  (GC|MM)VM_CONTEXTS_DISABLE
    (GC|MM)VM_INVALIDATE_ENG\d+_\w+
    (GC|MM)VM_L2_(CNTL\d?|STATUS|PROTECTION_FAULT_\w+|CONTEXT1?_IDENTITY_\w+|BANK_SELECT_RESERVED_CID2?)
"""
GC = r"""
    COMPUTE_\w+  SCRATCH_REG\d  SH_MEM_\w+
    GRBM_(CNTL|GFX_CNTL|GFX_INDEX|SOFT_RESET|STATUS\d?|STATUS_SE\d|READ_ERROR2?)
    CP_(HQD|MQD)_\w+  CP_HPD_STATUS0  CP_PQ_(STATUS|WPTR_POLL_CNTL1?)
    CP_(STAT|BUSY_STAT|STALLED_STAT\d|DEBUG|DEVICE_ID|MAX_CONTEXT|SOFT_RESET_CNTL|VMID_RESET|UNMAPPED_DOORBELL)
    CP_CP[CF]_(STATUS|BUSY_STAT2?|STALLED_STAT1)  CP[CFG]_UTCL1_STATUS  CP[CG]_PSP_DEBUG  CPF_GCR_CNTL
    CP_INT_CNTL(_RING\d)?  CPC_INT_(CNTL|STATUS)  CP_ME1_PIPE\d_INT_(CNTL|STATUS)
    CP_(ME|MEC|MES|GFX|MEC_RS64|MEC_ISA)_CNTL  CP_GFX_(INDEX_MUTEX|ERROR)
    CP_(PFP|ME|MES|MEC_RS64)_PRGRM_CNTR_START(_HI)?  CP_(MEC1|MEC_RS64|MES)_INSTR_PNTR  CP_MEC_ME1_HEADER_DUMP
    CP_(CPC_IC|MEC_DC)_(BASE|OP)_\w+  CP_MEC_MDBASE_(LO|HI)
    CP_(MEC|RB)_DOORBELL_RANGE_\w+  CP_RB_WPTR_(POLL_CNTL|DELAY)
    RLC_(CNTL|STAT|GPM_STAT|SAFE_MODE|SRM_CNTL|SPM_MC_CNTL|PG_CNTL|PG_DELAY_3|CP_SCHEDULERS|CSIB_\w+)
    RLC_(CGCG_CGLS_CTRL(_3D)?|CGTT_MGCG_OVERRIDE|RLCS_BOOTLOAD_STATUS|GPM_THREAD_ENABLE|UTCL1_STATUS)
    RLC_(GPU_CLOCK_COUNT_[LM]SB|CAPTURE_GPU_CLOCK_COUNT)  GFX_IMU_(GFX_RESET_CTRL|CORE_CTRL|SCRATCH_0)
    SDMA[01]_(CNTL|F32_CNTL|MCU_CNTL|FREEZE|CHICKEN_BITS|WATCHDOG_CNTL|STATUS\d?_REG|INT_STATUS|VM_CNTL)
    SDMA[01]_(UTCL1_(CNTL|PAGE|RD_STATUS|WR_STATUS)|RLC_CGCG_CTRL|SEM_WAIT_FAIL_TIMER_CNTL|UCODE_(CHECKSUM|REV))
    SDMA[01]_(QUEUE_RESET_REQ|QUEUE_STATUS0|RB_RPTR_FETCH(_HI)?|IC_OP_CNTL)
    SDMA[01]_QUEUE[0-7]_(RB_\w+|IB_\w+|DOORBELL\w*|MINOR_PTR_UPDATE|CONTEXT_STATUS|PREEMPT|SCHEDULE_CNTL|DUMMY_REG)
    SPI_(COMPUTE_QUEUE_RESET|GDBG_PER_VMID_CNTL)  SQ_(CMD|IND_INDEX|IND_DATA)  SQC_CACHES
    TCP_CNTL2?  TA_CNTL(2|_AUX)  GB_ADDR_CONFIG  DB_MEM_CONFIG  CB_HW_CONTROL_1  GL2C_CTRL[35]  CGTT_GS_NGG_CLK_CTRL
    GDS_(VMID\d+_(BASE|SIZE)|(GWS|OA)_VMID\d+|COMPUTE_MAX_WAVE_ID)
    (GRBM_)?(CC_GC|GC_USER)_(SA_UNIT_DISABLE|SHADER_ARRAY_CONFIG)  (CC|GC_USER)_RB_BACKEND_DISABLE
    CGTS_(USER_)?TCC_DISABLE  PA_SC_TILE_STEERING_OVERRIDE
"""
MMHUB = r"MM_ATC_L2_MISC_CG  DAGB[01]_CNTL_MISC2"
MP = r"MP(0|1|ASP)_SMN_(C2PMSG_\d+|IH_SW_INT(_CTRL)?)"
NBIO = r"""
    BIF_BX0_(PCIE_(INDEX|DATA)2?(_HI)?|BIF_DOORBELL_(INT_)?CNTL|BIF_FB_EN|INTERRUPT_CNTL2?|REMAP_HDP_\w+)
    BIF_BX0_(BIOS|DRIVER)_SCRATCH_\d+
    BIF_BX_PF0_(MM_(INDEX(_HI)?|DATA)|RSMU_\w+|DOORBELL_SELFRING_\w+|GPU_HDP_FLUSH_(REQ|DONE)|HDP_\w+_CNTL)
    BIF_CFG_DEV0_EPF0_(DEVICE_CNTL2|PCIE_LTR_CAP)
    RCC_DEV0_EPF0_RCC_(CONFIG_MEMSIZE|DOORBELL_APER_EN|IOV_FUNC_IDENTIFIER)  RCC_DEV0_EPF2_STRAP2
    RCC_STRAP0_RCC_(BIF_STRAP[235]|DEV0_EPF0_STRAP0)  RCC_EP_DEV0_0_EP_PCIE_TX_LTR_CNTL
    (GDC_S2A0_)?S2A_DOORBELL_ENTRY_\d+_CTRL
    CPM_CONTROL  PCIE_CNTL2  (PSWUSP0_)?PCIE_LC_(CNTL[2347]?|RXRECOVER_RXSTANDBY_CNTL)  REGS_ROM_OFFSET_CTRL
"""
OSSSYS = r"""
    IH_(RB|DOORBELL|RING1_CLIENT_CFG)_\w+  IH_VMID_\d+_LUT(_MM)?
    IH_(CNTL2?|STATUS|CHICKEN|CLK_CTRL|MEM_POWER_CTRL|INT_FLOOD_CNTL|MSI_STORM_CTRL|STORM_CLIENT_LIST_CNTL)
    IH_RETRY_INT_CAM_CNTL
"""
HDP = r"HDP_(CLK_CNTL|MEM_POWER_CTRL|MISC_CNTL|HOST_PATH_CNTL|MMHUB_CNTL|NONSURFACE_\w+)"
ATHUB = r"ATHUB_(MISC_CNTL|MEM_POWER_LS)"
SMUIO = r"GOLDEN_TSC_COUNT_(LOWER|UPPER)  ROM_(INDEX|DATA)"
THM = r"THM_THERMAL_INT_(CTRL|ENA)  CG_(THERMAL_STATUS|MULT_THERMAL_STATUS)"

# Values after reset, which Linux starts from. It keeps them in its C files, as regNAME_DEFAULT.
QUEUE_DEFAULTS = {  # gfx_v11_0.c, gfx_v12_0.c
    "CP_HQD_EOP_CONTROL": 0x6,
    "CP_MQD_CONTROL": 0x100,
    "CP_HQD_PQ_CONTROL": 0x308509,
    "CP_HQD_PERSISTENT_STATE": 0xBE05501,
    "CP_HQD_IB_CONTROL": 0x300000,
}
GFXHUB_DEFAULTS = {"GCVM_L2_CNTL3": 0x80120007, "GCVM_L2_CNTL4": 0xC1, "GCVM_L2_CNTL5": 0x3FE0}  # gfxhub_v12_0.c
MMHUB_DEFAULTS = {"MMVM_L2_CNTL3": 0x80100007, "MMVM_L2_CNTL4": 0xC1, "MMVM_L2_CNTL5": 0x3FE0}  # mmhub_v3_0.c, v4_1_0


def register_block(block: str, names: str, defaults: Mapping[str, int] | None = None) -> Target:
    """Registers of a block such as gc_11_0_0, and the values of some after reset."""
    family = block.split("_")[0]
    stem = f"{AMD}/include/asic_reg/{family.replace('osssys', 'oss')}/{block}"
    headers = [f"{stem}_offset.h", f"{stem}_sh_mask.h"]
    parts: list[Part] = [Registers("|".join(names.split()))]
    if family == "gc":
        # These cards report their segments in the discovery table, so Linux has no header of their
        # own. The two that packets address have not moved within gfx9, nor since gfx10.
        chip = "aldebaran" if block.startswith("gc_9") else "navi10"
        headers.append(f"{AMD}/include/{chip}_ip_offset.h")
        parts.insert(0, Segments("GC_BASE__INST0_SEG", 2))
    overlay = "".join(f"#define {name}_DEFAULT {value:#x}\n" for name, value in (defaults or {}).items())
    if defaults:
        parts.append(Constants("|".join(f"{name}_DEFAULT" for name in defaults)))
    return Target(f"Registers of {block}.", LINUX_SOURCE, tuple(headers), tuple(parts), overlay=overlay)


TARGETS = {
    block: register_block(block, names, defaults)
    for blocks, names, defaults in (
        # Navi 31's block, then Navi 48's
        ("gc_11_0_0 gc_12_0_0", GC + HUB, QUEUE_DEFAULTS | GFXHUB_DEFAULTS),
        ("mmhub_3_0_0 mmhub_4_1_0", MMHUB + HUB, MMHUB_DEFAULTS),
        ("mp_13_0_0 mp_14_0_2", MP, None),
        ("nbio_4_3_0 nbif_6_3_1", NBIO, None),
        ("osssys_6_0_0 osssys_7_0_0", OSSSYS, None),
        ("hdp_6_0_0 hdp_7_0_0", HDP, None),
        ("athub_3_0_0 athub_4_1_0", ATHUB, None),
        ("smuio_13_0_6 smuio_14_0_2", SMUIO, None),
        ("thm_13_0_2 thm_14_0_2", THM, None),
        # MI300, which only KFD drives
        ("gc_9_4_3", r"COMPUTE_\w+", None),
    )
    for block in blocks.split()
}
