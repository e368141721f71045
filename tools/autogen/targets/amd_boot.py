"""What a driver and an AMD card exchange in memory: tables, firmware, commands and descriptors."""

from tools.autogen.records import Records
from tools.autogen.tables import Constants
from tools.autogen.target import Target
from tools.autogen.targets.packages import AMD, LINUX_SOURCE

KERNEL_TYPES = """
#include <stdbool.h>
#include <stdint.h>
typedef uint8_t u8, __u8;
typedef uint16_t u16, __le16;
typedef uint32_t u32, __le32;
typedef uint64_t u64, __le64;
#define __packed __attribute__((packed))
#define __counted_by(member)
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
"""


def kernel_target(
    summary: str, headers: str, constants: str, records: str = "", excerpts: dict[str, str] | None = None
) -> Target:
    """From headers of the kernel's own. `headers` and both patterns are lists, separated by white space."""
    return Target(
        summary,
        LINUX_SOURCE,
        tuple(f"{AMD}/{header}" for header in headers.split()),
        (Constants("|".join(constants.split())), *([Records("|".join(records.split()))] if records else [])),
        prelude=KERNEL_TYPES,
        excerpts=tuple((f"{AMD}/{header}", "|".join(names.split())) for header, names in (excerpts or {}).items()),
    )


def smu(version: str, interface: str, common: str) -> Target:
    return kernel_target(
        f"The messages and tables of the power controller, SMU {version.replace('_', '.')}.",
        f"pm/swsmu/inc/pmfw_if/smu_v{version}_ppsmc.h pm/swsmu/inc/pmfw_if/{interface}.h",
        r"""
        PPSMC_\w+  DEBUGSMC_\w+  PPCLK_\w+  FEATURE_\w+_BIT  NUM_FEATURES  TABLE_\w+  TEMP_\w+  SVI_PLANE_\w+
        THROTTLER_\w+  PPT_THROTTLER_\w+  WORKLOAD_\w+  POWER_SOURCE_\w+  IH_INTERRUPT_\w+  \w+_VERSION
        MP1_Public  smnMP1_\w+  SMU1\d_\w+
        """,
        "SmuMetrics(External)?_t  DriverInfoTable_t",
        {f"pm/swsmu/inc/{common}.h": r"MP1_Public  smnMP1_\w+  SMU1\d_\w+"},
    )


def soc(name: str, gfx: str) -> Target:
    return kernel_target(
        f"Memory types, shader memory modes and interrupt sources of gfx{gfx}.",
        f"include/{name}_enum.h include/ivsrcid/gfx/irqsrcs_gfx_{gfx}_0_0.h",
        r"MTYPE_(?!RESERVED)\w+  SH_MEM_\w+  SQ_IND_CMD_\w+  \w+__SRCID__\w+",
    )


def mqd(version: int) -> Target:
    return Target(
        f"The descriptors of gfx{version}'s hardware queues.",
        LINUX_SOURCE,
        (f"{AMD}/include/v{version}_structs.h",),
        (Records(f"v{version}_(compute|sdma)_mqd"),),
        prelude=KERNEL_TYPES,
    )


TARGETS = {
    "amd_discovery": kernel_target(
        "The table in which a card lists its hardware blocks, and their ids.",
        "include/discovery.h include/soc15_hw_ip.h",
        r"""
        \w+_(SIGNATURE|TABLE_ID|HWID)  PSP_HEADER_SIZE  DISCOVERY_TMR_\w+
        IP_DISCOVERY  GC  \w+_INFO  TOTAL_TABLES
        """,
        r"""
        binary_header(_v2)?  ip_discovery_header  die_header  ip(_v\d)?  gc_info_v\d_\d  harvest_table
        mall_info_v\d_\d
        """,
        {"amdgpu/amdgpu_discovery.h": r"DISCOVERY_TMR_\w+"},
    ),
    "amd_ucode": kernel_target(
        "The headers of firmware files.",
        "",
        r"PSP_FW_TYPE_\w+  TA_FW_TYPE_\w+  RS64_FW_\w+",
        r"(common|smc|psp|ta|gfx|mes|rlc|sdma|imu)_firmware_header\w*  smc_soft_pptable_entry",
        {
            "amdgpu/amdgpu_ucode.h": r"""
                (common|smc|psp|ta|gfx|mes|rlc|sdma|imu)_firmware_header\w*  smc_soft_pptable_entry
                psp_fw_\w+  ta_fw_type  RS64_FW_\w+
            """
        },
    ),
    "amd_psp": kernel_target(
        "The commands of the security processor and of its boot loader.",
        "amdgpu/psp_gfx_if.h",
        r"GFX_\w+  PSP_\w+  TEE_\w+  MBOX_\w+  FRAME_TYPE_\w+  BOOTCFG_\w+  BOOT_CONFIG_\w+",
        "psp_gfx_(cmd_resp|rb_frame)",
        {
            "amdgpu/amdgpu_psp.h": r"""
                psp_(bootloader_cmd|ring_type|reg_prog_id)  PSP_(\w+_BUFFER_SIZE|1_MEG|TMR_ALIGNMENT)  MBOX_\w+
            """
        },
    ),
    "amd_vm": kernel_target(
        "The bits of page-table entries. A MASK places a memory type.",
        "",
        r"AMDGPU_P[TD]E_(?!DEFAULT|\w+VG10)\w+  AMDGPU_VM_(PDB\d|PTB)",
        excerpts={"amdgpu/amdgpu_vm.h": r"AMDGPU_P[TD]E_\w+  amdgpu_vm_level"},
    ),
    "amd_ih": kernel_target(
        "The clients of the interrupt ring, and the sources that all generations share.",
        "include/ivsrcid/vmc/irqsrcs_vmc_1_0.h include/ivsrcid/thm/irqsrcs_thm_9_0.h",
        r"SOC21_IH_CLIENTID_\w+  \w+__SRCID__\w+  IH_RING_SIZE",
        excerpts={"include/soc15_ih_clientid.h": "soc21_ih_clientid", "amdgpu/amdgpu_ih.h": "IH_RING_SIZE"},
    ),
    "amd_doorbell": kernel_target(
        "Which doorbell belongs to which queue, from gfx10 on. An index counts 64-bit doorbells.",
        "",
        r"AMDGPU_NAVI10_DOORBELL\w+",
        excerpts={"amdgpu/amdgpu_doorbell.h": "AMDGPU_NAVI10_DOORBELL_ASSIGNMENT"},
    ),
    "smu_13_0_0": smu("13_0_0", "smu13_driver_if_v13_0_0", "smu_v13_0"),
    "smu_14_0_2": smu("14_0_2", "smu14_driver_if_v14_0", "smu_v14_0"),
    "soc21": soc("soc21", "11"),
    "soc24": soc("soc24", "12"),
    "mqd_v11": mqd(11),
    "mqd_v12": mqd(12),
}
