"""What a driver exchanges with the firmware of NVIDIA's cards: the VBIOS, the FSP, and GSP 570.144."""

from tools.autogen.ranges import Words
from tools.autogen.records import Records
from tools.autogen.tables import Constants, Names
from tools.autogen.target import Target
from tools.autogen.targets.amd_boot import KERNEL_TYPES
from tools.autogen.targets.packages import LINUX_SOURCE, NOUVEAU, NVIDIA_INTERNALS

SDK = "src/common/sdk/nvidia/inc"
NVIDIA = "src/nvidia"
FSP = f"{NVIDIA}/arch/nvalloc/common/inc/fsp"
GSP_SOURCE = f"{NVIDIA}/src/kernel/gpu/gsp"
# nouveau has a header under r570 only where it differs from that under r535.
R535, R570 = (f"{NOUVEAU}/nvkm/subdev/gsp/rm/{release}/nvrm" for release in ("r535", "r570"))
NOUVEAU_TYPES = KERNEL_TYPES + "#include <nvrm/nvtypes.h>\n#define BIT(n) (1u << (n))\n#define NVBIT BIT\n"


def _any(names: str) -> str:
    return "|".join(names.split())


BIT_TABLE = _any(r"BIT_(?:HEADER|TOKEN|DATA)_\w+ FALCON_UCODE_(?:TABLE|ENTRY|DESC_[HV])\w+ BCRT30_\w+")
FWSEC = _any(r"FALCON_APPLICATION_\w+ FWSECLIC_\w+ NV_VBIOS_FWSECLIC_\w+")
VBIOS = Target(
    "A card's ROM: PCI images, the BIT table, and the descriptor and commands of FWSEC.",
    NVIDIA_INTERNALS,
    (f"{NVIDIA}/inc/kernel/platform/pci_exp_table.h",),
    (
        Constants(rf"{BIT_TABLE}|{FWSEC}|(OFFSETOF_|NV_)?PCI_\w+|NV_BCRT_\w+|NV_ROM_DIRECTORY_IDENTIFIER"),
        Words("VDESC", "NV_BIT_FALCON_UCODE_DESC_HEADER_"),
        Words("FWSECLIC", "NV_VBIOS_"),
        Records(rf"{BIT_TABLE}|{FWSEC}|PCI_EXP_ROM_STANDARD|PCI_DATA_STRUCT|NV_PCI_DATA_EXT_STRUCT"),
    ),
    include=(SDK,),
    # NVIDIA unpacks the bios_ types into words. These are their sizes in the ROM.
    prelude='#include "nvtypes.h"\n#include "nvmisc.h"\n'
    + "".join(f"typedef NvU{bits} bios_U{bits:03};\n" for bits in (8, 16, 32)),
    excerpts=(
        (f"{GSP_SOURCE}/arch/turing/kernel_gsp_frts_tu102.c", FWSEC),
        (f"{GSP_SOURCE}/arch/turing/kernel_gsp_vbios_tu102.c", r"NV_BCRT_\w+|NV_ROM_DIRECTORY_IDENTIFIER"),
        (f"{GSP_SOURCE}/kernel_gsp_fwsec.c", rf"{BIT_TABLE}|NV_BIT_FALCON_\w+"),
    ),
    packed=(f"{GSP_SOURCE}/kernel_gsp_fwsec.c",),
)

FSP_MESSAGES = Target(
    "The messages of the FSP, the security processor of Hopper and Blackwell.",
    NVIDIA_INTERNALS,
    (
        *(f"{FSP}/fsp_{name}.h" for name in ("emem_channels", "mctp_format", "nvdm_format")),
        f"{FSP}/nvdm_payload_cmd_response.h",
        f"{NVIDIA}/inc/kernel/gpu/fsp/kern_fsp_retval.h",
    ),
    (
        Constants(r"NVDM_TYPE_\w+|FSP_(OK|ERR_\w+|EMEM_CHANNEL_\w+)"),
        Names("ERROR_NAMES", r"FSP_(OK|ERR_\w+)"),
        Words("MCTP_HEADER MCTP_MSG_HEADER"),
        Records("NVDM_PAYLOAD_(COT|COMMAND_RESPONSE)"),
    ),
    include=(SDK, FSP.removesuffix("/fsp")),
    prelude='#include "nvtypes.h"\n',
    excerpts=((f"{NVIDIA}/generated/g_kern_fsp_nvoc.h", "nvdm_payload_cot|NVDM_PAYLOAD_COT"),),
    packed=(f"{NVIDIA}/generated/g_kern_fsp_nvoc.h",),
)

UNCHANGED = _any(
    r"""
    PACKED_REGISTRY_\w+ GSP_SEQ_BUF_\w+ GSP_SEQUENCER_BUFFER_CMD msgq[TR]xHeader Libos\w+ RM_RISCV_UCODE_DESC
    rpc_(?:unloading|run_cpu|message)_\w+ GSP_MSG_QUEUE_ELEMENT GSP_FW_HEAP_PARAM_(?:SIZE_PER_GB_FB|CLIENT_ALLOC_SIZE)
    NV2080_CTRL_GPU_SET_POWER_STATE_GPU_LEVEL_0
    """
)
FUNCTIONS, EVENTS = r"NV_VGPU_MSG_FUNCTION_\w+", r"NV_VGPU_MSG_EVENT_\w+"
GSP = Target(
    "GSP 570.144: firmware files, boot arguments, queues, RPCs and events.",
    LINUX_SOURCE,
    (
        *(f"{R570}/{name}.h" for name in ("engine", "gsp", "rpcfn", "msgfn")),
        *(f"{R535}/{name}.h" for name in ("alloc", "ctrl", "bar")),
    ),
    (
        Constants(
            rf"{FUNCTIONS}|{EVENTS}|GSP_(SEQ|DMA)_\w+|LIBOS_\w+|GPU_STATE_FLAGS_\w+|NV_RPC_UPDATE_PDE_BAR_\w+"
            # Not the least sizes of the heap: nouveau's are those of a build that measures coverage.
            r"|GSP_FW_(?!HEAP_SIZE_OVERRIDE)\w+"
            r"|NV2080_CTRL_GPU_SET_POWER_STATE_\w+"
        ),
        Names("FUNCTION_NAMES", rf"{FUNCTIONS}|(?!\w+FIRST_EVENT){EVENTS}"),
        Records(
            r"nvfw_\w+|Gsp(StaticConfigInfo|SystemInfo|FwWprMeta)|GSP_(ARGUMENTS_CACHED|FMC_BOOT_PARAMS)|rpc_(?!generic)\w+"
            rf"|{UNCHANGED}"
        ),
    ),
    include=(f"{NOUVEAU}/include",),
    prelude=NOUVEAU_TYPES,
    excerpts=(
        (f"{NOUVEAU}/include/nvfw/fw.h", "nvfw_bin_hdr"),
        (f"{NOUVEAU}/include/nvfw/hs.h", "nvfw_hs_(?:load_)?header_v2"),
        (f"{R535}/gsp.h", UNCHANGED),
        (f"{R535}/event.h", r"rpc_\w+"),
        (f"{R535}/fbsr.h", r"pte_desc|rpc_\w+"),
        (f"{R570}/fifo.h", r"rpc_\w+"),
    ),
)

FIFO = _any(
    r"""
    NV2080_CTRL_(?:CMD_)?(?:FIFO_|CE_GET_FAULT|GPU_PROMOTE)\w+ ENGINE_INFO_TYPE NVA06F_CTRL_\w+
    """
)
INTERRUPTS = r"NV2080_(?:CTRL_(?:CMD_)?INTERNAL_)?INTR_\w+"
GSP_CONTROLS = Target(
    "The classes and controls of GSP 570.144 that only a kernel driver uses. The others are in nv_rm and nv_570.",
    LINUX_SOURCE,
    (*(f"{R570}/{name}.h" for name in ("engine", "client", "fifo", "gr")), f"{R535}/vmm.h", f"{R535}/ce.h"),
    (
        Constants(
            r"NV\w{4}_CTRL_(?!DMA_SET_PAGE_DIRECTORY_FLAGS)\w+|(RM|NV2080)_ENGINE_TYPE_\w+|MC_ENGINE_IDX_\w+"
            r"|ENGINE_INFO_TYPE_\w+|ERROR_NOTIFIER_TYPE_\w+|SPLIT_VAS_\w+|GMMU_FMT_\w+|NV2080_INTR_\w+|KGRAPHICS_\w+"
            r"|NV01_MEMORY_LIST_\w+|NV_VASPACE_ALLOCATION_\w+"
        ),
        Names("CONTROL_NAMES", r"NV\w{4}_CTRL_CMD_\w+"),
        Words("NV_KERNELCHANNEL_ALLOC_INTERNALFLAGS NV0080_CTRL_DMA_SET_PAGE_DIRECTORY_FLAGS"),
        Records(r"NV\w{4}_CTRL_\w+|NVC0B5_ALLOCATION_PARAMETERS"),
    ),
    include=(f"{NOUVEAU}/include",),
    prelude=NOUVEAU_TYPES,
    excerpts=(
        (f"{R535}/fifo.h", FIFO),
        (f"{R535}/gsp.h", INTERRUPTS),
        (f"{R535}/gr.h", r"NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ID_\w+"),
        (f"{R535}/fbsr.h", r"NV01_MEMORY_LIST_\w+"),
    ),
)

MORE_CONTROLS = (
    r"NV2080_CTRL_(CMD_)?(INTERNAL_(STATIC_KGR_GET_INFO|BUS_FLUSH_WITH_SYSMEMBAR|GPU_GET_SMC_MODE"
    r"|INIT_USER_SHARED_DATA)"
    r"|CE_GET_(ALL_)?PHYSICAL_CAPS|CE_UPDATE_CLASS_DB)"
)
METHOD_BUFFERS = r"NVA06C_CTRL_(CMD_)?INTERNAL_PROMOTE_FAULT_METHOD_BUFFERS"
# The one size here that differs in 570. It is redefined between the header that has it and those that use it.
GR_INFO_OF_570 = """
#include "ctrl/ctrl0080/ctrl0080gr.h"
#undef NV0080_CTRL_GR_INFO_MAX_SIZE
#define NV0080_CTRL_GR_INFO_MAX_SIZE 58
"""
# The sensors in NV00DE_SHARED_DATA (cl00de.h) as 570.144 places them, and its longer form of the request for them.
SENSORS_OF_570 = """
#define RUSD_POLL_CLOCK 0x1
#define RUSD_POLL_POWER 0x8
#define RUSD_POLL_THERMAL 0x10
typedef struct { NvU64 polledDataMask; NvU32 pollFrequencyMs; } NV2080_CTRL_RUSD_POLL_PARAMS;
typedef struct { NvU64 timestamp; NvU32 graphicsMHz, memoryMHz, videoMHz, smMHz; } RUSD_CLOCKS;
typedef struct { NvU64 timestamp; NvS32 temperature; } RUSD_TEMPERATURE;
typedef struct { NvU64 timestamp; NvU32 gpuMilliwatts, moduleMilliwatts, otherMilliwatts; } RUSD_POWER;
typedef struct {
    NvU8 unused0[72]; RUSD_CLOCKS clocks; NvU8 unused1[200]; RUSD_TEMPERATURE gpuTemperature; NvU8 unused2[56];
    RUSD_POWER averagePower, instantPower; NvU8 unused3[48];
} RUSD_SENSORS;
"""
IRREGULAR_CONTROLS = "NV2080_CTRL_CMD_INTERNAL_(USER_SHARED_DATA_SET_DATA_POLL|PERF_BOOST_SET_2X)"
"""Their parameters are not called after them."""
RPC = Target(
    "What nouveau's headers leave out of the GSP's protocol, from branch 550.",
    NVIDIA_INTERNALS,
    (*(f"{SDK}/ctrl/ctrl2080/ctrl2080{name}.h" for name in ("gpu", "ce", "internal")), f"{SDK}/ctrl/ctrla06c.h"),
    (
        Constants(
            r"NV_VGPU_MSG_(SIGNATURE_VALID|RESULT_(SUCCESS|RPC_\w+))|NV_VGPU_PTEDESC_IDR_\w+|MSGQ_\w+|ADDR_\w+"
            r"|GSP_SEQ_BUF_REG_SAVE_\w+|REGISTRY_TABLE_ENTRY_TYPE_\w+|LIBOS_MEMORY_REGION_\w+"
            rf"|{MORE_CONTROLS}|{METHOD_BUFFERS}|{IRREGULAR_CONTROLS}|RUSD_POLL_\w+"
        ),
        Names("CONTROL_NAMES", f"{MORE_CONTROLS}|{METHOD_BUFFERS}|{IRREGULAR_CONTROLS}"),
        Names("RESULT_NAMES", r"NV_VGPU_MSG_RESULT_(RPC|VMIOP)_\w+"),
        Words("NV_VGPU_MSG_HEADER_VERSION NV2080_CTRL_GPU_INITIALIZE_CTX"),
        Records(
            rf"rpc_\w+|({MORE_CONTROLS}|{METHOD_BUFFERS})_PARAMS|RUSD_SENSORS|NV2080_CTRL_RUSD_POLL_PARAMS"
            "|NV2080_CTRL_INTERNAL_PERF_BOOST_SET_PARAMS_2X",
            aliases=True,
        ),
    ),
    include=(SDK,),
    prelude=GR_INFO_OF_570,
    overlay=SENSORS_OF_570,
    excerpts=(
        (f"{NVIDIA}/kernel/inc/vgpu/rpc_headers.h", r"NV_VGPU_(?:MSG|PTEDESC)_\w+"),
        (f"{NVIDIA}/generated/g_sdk-structures.h", r"NV0080_CTRL_DMA_(?:UN)?SET_PAGE_DIRECTORY_PARAMS_v1E_05"),
        (
            f"{NVIDIA}/generated/g_rpc-structures.h",
            r"rpc_(?:(?:un)?set_page_directory_v1E_05|gsp_lockdown_notice_v17_00)",
        ),
        (f"{NVIDIA}/generated/g_mem_desc_nvoc.h", r"ADDR_(?:UNKNOWN|SYSMEM|FBMEM)"),
        (f"{NVIDIA}/arch/nvalloc/common/inc/rmgspseq.h", r"GSP_SEQ_BUF_REG_SAVE_\w+"),
        (f"{NVIDIA}/generated/g_os_nvoc.h", r"REGISTRY_TABLE_ENTRY_TYPE_\w+"),
        ("src/common/shared/msgq/inc/msgq/msgq.h", r"MSGQ_(?:FLAGS|MSG)_\w+"),
        ("src/common/shared/msgq/inc/msgq/msgq_priv.h", "MSGQ_VERSION"),
        ("src/common/uproc/os/common/include/libos_init_args.h", r"LIBOS_MEMORY_REGION_\w+"),
    ),
)

TARGETS = {"nv_vbios": VBIOS, "nv_fsp": FSP_MESSAGES, "nv_gsp": GSP, "nv_gsp_rm": GSP_CONTROLS, "nv_rpc": RPC}
