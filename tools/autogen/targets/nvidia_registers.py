"""The registers of NVIDIA's GPUs from Ampere on, and what their MMU reads.

NVIDIA publishes a register under the first chip that has it, and again only where it changes. So one module
serves all generations, and a register that moved has the chip in its name.
"""

from tools.autogen.ranges import NvRegisters, Words
from tools.autogen.tables import Constants, Names
from tools.autogen.target import Target
from tools.autogen.targets.packages import NVIDIA_INTERNALS

PUBLISHED = "src/common/inc/swref/published"
HWREF = "kernel-open/nvidia-uvm/hwref"

# Offsets into BAR 0.
ABSOLUTE = """
PMC_BOOT_0 PMC_BOOT_1 PMC_BOOT_42 PMC_ENABLE PMC_DEVICE_ENABLE
PBUS_SW_SCRATCH PBUS_BAR0_WINDOW PBUS_BAR1_BLOCK PBUS_BAR2_BLOCK PBUS_BIND_STATUS XAL_EP_BAR0_WINDOW
PTIMER_TIME_0 PTIMER_TIME_1 PDISP_VGA_WORKSPACE_BASE CE_GRCE_MASK
UFLUSH_FB_FLUSH UFLUSH_L2_SYSMEM_INVALIDATE UFLUSH_L2_PEERMEM_INVALIDATE UFLUSH_L2_FLUSH_DIRTY
PFB_NISO_FLUSH_SYSMEM_ADDR PFB_NISO_FLUSH_SYSMEM_ADDR_HI
PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_LO PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_HI
PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_LO PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_HI
PFB_HSHUB0_PCIE_FLUSH_SYSMEM_ADDR_LO PFB_HSHUB0_PCIE_FLUSH_SYSMEM_ADDR_HI
PFB_HSHUB0_EG_PCIE_FLUSH_SYSMEM_ADDR_LO PFB_HSHUB0_EG_PCIE_FLUSH_SYSMEM_ADDR_HI
PFB_PRI_MMU_LOCAL_MEMORY_RANGE PFB_PRI_MMU_WPR2_ADDR_LO PFB_PRI_MMU_WPR2_ADDR_HI
PFB_PRI_MMU_LOCK_CFG_PRIV_LEVEL_MASK PFB_PRI_MMU_LOCK_ADDR_LO PFB_PRI_MMU_LOCK_ADDR_HI
FUSE_OPT_SECURE_GSP_DEBUG_DIS FUSE_STATUS_OPT_DISPLAY
FUSE_OPT_FPF_NVDEC_UCODE1_VERSION FUSE_OPT_FPF_SEC2_UCODE1_VERSION FUSE_OPT_FPF_GSP_UCODE1_VERSION
PGC6_AON_SECURE_SCRATCH_GROUP_05_PRIV_LEVEL_MASK PGC6_AON_SECURE_SCRATCH_GROUP_05_0_GFW_BOOT
PGC6_AON_SECURE_SCRATCH_GROUP_20_CC USABLE_FB_SIZE_IN_MB PGC6_BSI_SECURE_SCRATCH_14 PGC6_BSI_VPR_SECURE_SCRATCH_15
PGSP_FALCON_MAILBOX0 PGSP_FALCON_MAILBOX1 PGSP_FALCON_ENGINE PGSP_MAILBOX PGSP_QUEUE_HEAD PSEC_FALCON_ENGINE
PFSP_EMEMC PFSP_EMEMD PFSP_QUEUE_HEAD PFSP_QUEUE_TAIL PFSP_MSGQ_HEAD PFSP_MSGQ_TAIL
PFSP_FALCON_COMMON_SCRATCH_GROUP_2 PFSP_FALCON_COMMON_SCRATCH_GROUP_3
THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE
"""
# These three groups become offsets from a falcon's base, such as NV_PGSP_BASE.
FALCON = """
IRQSCLR IRQSTAT IRQMSET IRQMCLR IRQMASK IRQDEST INTR_RETRIGGER MAILBOX0 MAILBOX1 OS RM DEBUGINFO CPUCTL CPUCTL_ALIAS
BOOTVEC HWCFG HWCFG1 HWCFG2 DMACTL DMATRFBASE DMATRFBASE1 DMATRFMOFFS DMATRFCMD DMATRFFBOFFS ENGINE
IMEMC IMEMD IMEMT DMEMC DMEMD
"""
FBIF = "PFALCON_FBIF_TRANSCFG PFALCON_FBIF_CTL"
SECOND = """
PFALCON2_FALCON_MOD_SEL PFALCON2_FALCON_BROM_CURR_UCODE_ID PFALCON2_FALCON_BROM_ENGIDMASK PFALCON2_FALCON_BROM_PARAADDR
PRISCV_RISCV_IRQMASK PRISCV_RISCV_IRQDEST PRISCV_RISCV_CPUCTL PRISCV_RISCV_BCR_CTRL
"""
# These become offsets into BAR 0.
VIRTUAL_FUNCTION = """
TIME_0 TIME_1 DOORBELL PRIV_DOORBELL PRIV_L2_SYSMEM_INVALIDATE PRIV_L2_PEERMEM_INVALIDATE
PRIV_CPU_INTR_TOP PRIV_CPU_INTR_TOP_EN_SET PRIV_CPU_INTR_TOP_EN_CLEAR
PRIV_CPU_INTR_LEAF PRIV_CPU_INTR_LEAF_EN_SET PRIV_CPU_INTR_LEAF_EN_CLEAR PRIV_CPU_INTR_LEAF_TRIGGER
PRIV_MMU_INVALIDATE_PDB PRIV_MMU_INVALIDATE_UPPER_PDB PRIV_MMU_INVALIDATE
PRIV_MMU_FAULT_ADDR_LO PRIV_MMU_FAULT_ADDR_HI PRIV_MMU_FAULT_INST_LO PRIV_MMU_FAULT_INST_HI PRIV_MMU_FAULT_INFO
PRIV_MMU_FAULT_STATUS PRIV_BAR1_BLOCK PRIV_BAR2_BLOCK PRIV_BIND_STATUS
PRIV_FUNC_BAR1_BLOCK_LOW_ADDR PRIV_FUNC_BAR1_BLOCK_HIGH_ADDR
PRIV_FUNC_BAR2_BLOCK_LOW_ADDR PRIV_FUNC_BAR2_BLOCK_HIGH_ADDR
PRIV_FUNC_L2_SYSMEM_INVALIDATE PRIV_FUNC_L2_SYSMEM_INVALIDATE_COMPLETED
"""

# Oldest first: where two headers define a macro, the later one counts.
REGISTER_HEADERS = {
    "nv_ref": "PMC_BOOT",
    "maxwell/gm107/dev_bus": "PBUS_(?:BAR0_WINDOW|BIND_STATUS)",
    "maxwell/gm107/dev_flush": "UFLUSH",
    "maxwell/gm107/dev_nv_xve": r"PCFG\b",
    "maxwell/gm107/dev_ram": "PRAMIN",
    "pascal/gp102/dev_fb": "PFB",
    "volta/gv100/dev_timer": r"PTIMER_TIME_\d",
    "turing/tu102/dev_bus": "PBUS",
    "turing/tu102/dev_ext_devices": "PROM",
    "turing/tu102/dev_fb": "PFB_PRI_MMU_WPR2",
    "turing/tu102/dev_vm": "VIRTUAL_FUNCTION",
    "ampere/ga100/dev_boot": "PMC_(?:DEVICE_)?ENABLE",
    "ampere/ga100/dev_bus": "PBUS_SW_SCRATCH",
    "ampere/ga100/dev_fb": "PFB",
    "ampere/ga100/dev_fuse": "FUSE",
    "ampere/ga102/dev_falcon_v4": "PFALCON",
    "ampere/ga102/dev_falcon_v4_addendum": "PFALCON",
    "ampere/ga102/dev_falcon_second_pri": "(?:PFALCON2|FALCON2)",
    "ampere/ga102/dev_fbif_v4": "PFALCON",
    "ampere/ga102/dev_gc6_island": "PGC6",
    "ampere/ga102/dev_gc6_island_addendum": "(?:PGC6|USABLE)",
    "ampere/ga102/dev_gsp": "PGSP",
    "ampere/ga102/dev_gsp_addendum": "PGSP",
    "ampere/ga102/dev_riscv_pri": "(?:PRISCV|FALCON2)",
    "ampere/ga102/dev_sec_pri": "PSEC",
    "ada/ad102/dev_gc6_island": "PGC6",
    "ada/ad102/dev_gc6_island_addendum": "PGC6",
    "hopper/gh100/dev_falcon_v4": "PFALCON_FALCON_HWCFG2",
    "hopper/gh100/dev_fb": "PFB",
    "hopper/gh100/dev_fsp_pri": "PFSP",
    "hopper/gh100/dev_gc6_island": "PGC6",
    "hopper/gh100/dev_gc6_island_addendum": "PGC6",
    "hopper/gh100/dev_gsp": "PGSP_FALCON_ENGINE",
    "hopper/gh100/dev_riscv_pri": "PRISCV_RISCV_CPUCTL",
    "hopper/gh100/dev_therm": "THERM",
    "hopper/gh100/dev_therm_addendum": "THERM",
    "hopper/gh100/dev_vm": "VIRTUAL_FUNCTION_PRIV_(?:FUNC|CPU_INTR_LEAF)",
    "hopper/gh100/dev_xtl_ep_pri": "EP_PCFGM",
    "hopper/gh100/pri_nv_xal_ep": "XAL_EP_BAR0_WINDOW",
}
BLOCKS = ("PGSP", "PSEC", "PRAMIN", "PCFG", "EP_PCFGM", "VIRTUAL_FUNCTION_FULL_PHYS_OFFSET")
EXTENTS = "".join(
    f"#define NV_{block}_BASE (0 ? NV_{block})\n#define NV_{block}_SIZE ((1 ? NV_{block}) - (0 ? NV_{block}) + 1)\n"
    for block in BLOCKS
)
# What branch 550 does not publish. From Linux: nova-core's regs.rs, and nouveau's include/nvhw/ref and subdev/vfn.
LATER_REGISTERS = """
#define NV_PROM_BASE NV_PROM_DATA(0)
#define NV_PMC_BOOT_42_ARCHITECTURE 29:24
#define NV_PMC_BOOT_42_CHIP_ID 29:20
#define NV_PMC_BOOT_42_ARCHITECTURE_GB100 0x1A
#define NV_PMC_BOOT_42_ARCHITECTURE_GB200 0x1B
#define NV_PDISP_VGA_WORKSPACE_BASE 0x625F04
#define NV_PDISP_VGA_WORKSPACE_BASE_STATUS 3:3
#define NV_PDISP_VGA_WORKSPACE_BASE_ADDR 31:8
#define NV_PFALCON_FALCON_HWCFG1 0x12C
#define NV_PFALCON_FALCON_HWCFG1_CORE_REV 3:0
#define NV_PFALCON_FALCON_HWCFG1_SECURITY_MODEL 5:4
#define NV_PFALCON_FALCON_HWCFG1_CORE_REV_SUBVERSION 7:6
#define NV_PFALCON_FALCON_IMEMC__SIZE_1 4
#define NV_PFALCON_FALCON_IMEMD__SIZE_1 4
#define NV_PFALCON_FALCON_IMEMT__SIZE_1 4
#define NV_PFALCON_FALCON_DMEMC__SIZE_1 8
#define NV_PFALCON_FALCON_DMEMD__SIZE_1 8
#define NV_PFALCON2_FALCON_BROM_PARAADDR__SIZE_1 1
#define NV_PFALCON_FALCON_ENGINE 0x3C0
#define NV_PFALCON_FALCON_ENGINE_RESET 0:0
#define NV_PFALCON_FBIF_TRANSCFG_TARGET_LOCAL_FB 0
#define NV_PFALCON_FBIF_TRANSCFG_TARGET_NONCOHERENT_SYSMEM 2
#define NV_VIRTUAL_FUNCTION_DOORBELL_VECTOR 11:0
#define NV_VIRTUAL_FUNCTION_DOORBELL_RUNLIST_ID 22:16
#define NV_VIRTUAL_FUNCTION_DOORBELL_RUNLIST_DOORBELL 30:30
#define NV_CE_GRCE_MASK 0x1040D8
#define NV_CE_GRCE_MASK_VALUE 9:0
#define NV_GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE 0xAD00BC
#define NV_GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE_STATUS 31:0
#define NV_GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE_STATUS_SUCCESS 0xFF
""" + "".join(
    f"#define NV_PFB_{hub}_PCIE_FLUSH_SYSMEM_ADDR_{half} {low + step:#x}\n"
    f"#define NV_PFB_{hub}_PCIE_FLUSH_SYSMEM_ADDR_{half}_ADR {bits}\n"
    for hub, low in {"FBHUB0": 0x8A1D58, "HSHUB0": 0x870E50, "HSHUB0_EG": 0x8706C0}.items()
    for half, step, bits in (("LO", 0, "31:0"), ("HI", 4, "19:0"))
)


def _prefixed(prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split())


REGISTERS = Target(
    "NVIDIA's registers. A falcon's (PFALCON, PRISCV) count from its base, all others from the start of BAR 0.",
    NVIDIA_INTERNALS,
    (),
    (
        Constants(
            rf"NV_({'|'.join(BLOCKS)})_(BASE|SIZE)|NV_PROM_BASE|NV_XAL_EP_BAR0_WINDOW_BASE_SHIFT"
            r"|NV_PFB_NISO_FLUSH_SYSMEM_ADDR_SHIFT|NV_PBUS_BAR\d_(WINDOW_BASE|BLOCK_PTR)_SHIFT"
        ),
        NvRegisters(ABSOLUTE),
        NvRegisters(_prefixed("PFALCON_FALCON_", FALCON)),
        NvRegisters(FBIF, "NV_PGSP_FBIF_BASE - NV_PGSP_BASE"),
        NvRegisters(SECOND, "NV_FALCON2_GSP_BASE - NV_PGSP_BASE"),
        NvRegisters(_prefixed("VIRTUAL_FUNCTION_", VIRTUAL_FUNCTION), "NV_VIRTUAL_FUNCTION_FULL_PHYS_OFFSET_BASE"),
    ),
    excerpts=tuple((f"{PUBLISHED}/{header}.h", rf"NV_{start}\w*") for header, start in REGISTER_HEADERS.items()),
    overlay=EXTENTS + LATER_REGISTERS,
)

MMU = Target(
    "What NVIDIA's MMU reads: page tables of versions 2 and 3, and instance blocks; and the codes of its faults.",
    NVIDIA_INTERNALS,
    (),
    (
        Constants(r"NV_MMU_VER[23]_\w+(_SHIFT|__SIZE)|NV_MMU_PTE_KIND_\w+|NV_RAMIN_(ALLOC_SIZE|BASE_SHIFT)"),
        Constants(r"NV_PFAULT_(FAULT|ACCESS)_TYPE_\w+"),
        Names("FAULT_NAMES", r"NV_PFAULT_FAULT_TYPE_\w+"),
        Names("ACCESS_NAMES", r"NV_PFAULT_ACCESS_TYPE_\w+"),
        Words("VER2_PDE VER2_DUAL_PDE VER2_PTE VER3_PDE VER3_DUAL_PDE VER3_PTE", "NV_MMU_"),
        Words("RAMIN", "NV_"),
    ),
    excerpts=(
        (f"{HWREF}/turing/tu102/dev_mmu.h", r"NV_MMU_(?:VER2_\w+|PTE_KIND_(?:INVALID|PITCH|GENERIC_MEMORY\w*))"),
        (f"{PUBLISHED}/hopper/gh100/dev_mmu.h", r"NV_MMU_VER3_\w+"),
        (f"{PUBLISHED}/maxwell/gm107/dev_ram.h", r"NV_RAMIN_(?:ALLOC_SIZE|BASE_SHIFT|ADR_LIMIT)\w*"),
        (f"{PUBLISHED}/pascal/gp100/dev_ram.h", r"NV_RAMIN_\w+"),
        (f"{HWREF}/ampere/ga100/dev_fault.h", r"NV_PFAULT_(?:FAULT|ACCESS)_TYPE_\w+"),
    ),
)

TARGETS = {"nv_regs": REGISTERS, "nv_mmu": MMU}
