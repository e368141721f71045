"""NVIDIA's kernel driver: the resource manager (RM), unified memory (UVM) and status codes."""

from baregpu.autogen.nv_abi import BRANCHES
from tools.autogen.branches import Branched
from tools.autogen.ranges import Words
from tools.autogen.records import Records
from tools.autogen.tables import Constants, Names
from tools.autogen.target import Target
from tools.autogen.targets.nvidia_changes import CHANGES, LATER_CLASSES
from tools.autogen.targets.packages import NVIDIA

SDK = "src/common/sdk/nvidia/inc"
UNIX = "src/nvidia/arch/nvalloc/unix/include"

CLASS_HEADERS = (
    "0000 0005 003e 0040 0070 0071 0080 2080 2080_notification 50a0 83de 9067 90f1 a06c b0b5sw "
    "c361 c461 c561 c661 c46f c56f c86f c6b5 c7b5 c8b5 c6c0 c7c0 c9c0 cbc0"
)
CONTROL_HEADERS = {
    "0000": "client gpu system",
    "0080": "fb fifo gpu gr host perf",
    "2080": "bus ce event fb fifo gpu gr mc perf rc thermal tmr",
    "83de": "debug",
    "a06f": "gpfifo",
}
HEADERS = (
    *(f"{UNIX}/{name}.h" for name in ("nv-ioctl", "nv-ioctl-numbers", "nv_escape", "nv-unix-nvos-params-wrappers")),
    *(f"{SDK}/{name}.h" for name in ("nvos", "nvlimits", "nvgputypes", "nverror", "alloc/alloc_channel")),
    *(f"{SDK}/class/cl{name}.h" for name in CLASS_HEADERS.split()),
    *(f"{SDK}/ctrl/ctrl{n}/ctrl{n}{name}.h" for n, names in CONTROL_HEADERS.items() for name in names.split()),
    *(f"{SDK}/ctrl/ctrl{name}.h" for name in ("906f", "a06c", "c36f")),
)

ESCAPES = r"NV_ESC_\w+"
CLASSES = (
    r"NV01_(ROOT(_CLIENT|_NON_PRIV)?|DEVICE_0|EVENT(_OS_EVENT)?|MEMORY_(SYSTEM(_OS_DESCRIPTOR)?|LOCAL_USER|VIRTUAL))"
    r"|NV20_SUBDEVICE_0|NV50_MEMORY_VIRTUAL|GT200_DEBUGGER|FERMI_(CONTEXT_SHARE|VASPACE)_A|KEPLER_CHANNEL_GROUP_A"
    r"|(VOLTA|TURING|AMPERE|ADA|HOPPER|BLACKWELL)_(USERMODE|CHANNEL_GPFIFO|DMA_COPY|COMPUTE)_[AB]"
)
# By class: each command comes with its parameters.
COMMANDS = {
    "0000": "SYSTEM_GET_BUILD_VERSION SYSTEM_GET_BUILD_VERSION_V2 SYSTEM_GET_FABRIC_STATUS GPU_GET_ATTACHED_IDS "
    "GPU_GET_PROBED_IDS GPU_GET_ID_INFO_V2 GPU_ATTACH_IDS GPU_DETACH_IDS GPU_GET_PCI_INFO CLIENT_GET_ADDR_SPACE_TYPE "
    "SYSTEM_GET_P2P_CAPS_V2",
    "0080": "GPU_GET_CLASSLIST GPU_GET_CLASSLIST_V2 GPU_GET_NUM_SUBDEVICES GPU_GET_VIRTUALIZATION_MODE "
    "FIFO_GET_CHANNELLIST PERF_CUDA_LIMIT_SET_CONTROL",
    "2080": "GPU_GET_NAME_STRING GPU_GET_SHORT_NAME_STRING GPU_GET_GID_INFO GPU_GET_INFO_V2 GPU_GET_ENGINES_V2 "
    "GPU_QUERY_COMPUTE_MODE_RULES GR_GET_INFO GR_GET_GPC_MASK GR_GET_TPC_MASK GR_SET_CTXSW_PREEMPTION_MODE "
    "GR_GET_CTX_BUFFER_SIZE FB_GET_INFO_V2 FB_FLUSH_GPU_CACHE MC_GET_ARCH_INFO BUS_GET_PCI_INFO BUS_GET_INFO_V2 "
    "BUS_GET_PCI_BAR_INFO CE_GET_ALL_CAPS CE_GET_CAPS_V2 EVENT_SET_NOTIFICATION PERF_BOOST PERF_GET_CURRENT_PSTATE "
    "RC_GET_WATCHDOG_INFO RC_SOFT_DISABLE_WATCHDOG RC_RELEASE_WATCHDOG_REQUESTS TIMER_GET_TIME "
    "TIMER_GET_GPU_CPU_TIME_CORRELATION_INFO TIMER_SET_GR_TICK_FREQ FIFO_DISABLE_CHANNELS THERMAL_SYSTEM_EXECUTE_V2",
    "83DE": "DEBUG_SET_EXCEPTION_MASK DEBUG_READ_ALL_SM_ERROR_STATES DEBUG_CLEAR_ALL_SM_ERROR_STATES "
    "DEBUG_READ_MMU_FAULT_INFO",
    "906F": "RESET_CHANNEL GET_MMU_FAULT_INFO GET_CLASS_ENGINEID",
    "A06C": "GPFIFO_SCHEDULE SET_TIMESLICE PREEMPT BIND",
    "A06F": "GPFIFO_SCHEDULE BIND STOP_CHANNEL",
    "C36F": "GPFIFO_GET_WORK_SUBMIT_TOKEN GPFIFO_SET_WORK_SUBMIT_TOKEN_NOTIF_INDEX",
}
CONTROLS = "|".join(f"NV{n}_CTRL_(CMD_)?({'|'.join(names.split())})" for n, names in COMMANDS.items())
CONSTANTS = (
    r"NV_IOCTL_(MAGIC|BASE)|NV_RM_API_VERSION_\w+|NV_MAX_(SUB)?DEVICES|NV01_NULL_OBJECT|NV01_EVENT_\w+"
    r"|NVOS32_(TYPE|ALLOC_FLAGS|DESCRIPTOR_TYPE)_\w+|NVOS32_FUNCTION_ALLOC_(SIZE|OS_DESCRIPTOR)|NVOS(54|64)_FLAGS_\w+"
    r"|NV_(DEVICE|VASPACE)_ALLOCATION_\w+|NV_CHANNELGPFIFO_NOTIFICATION_TYPE_\w+|NVB0B5_ALLOCATION_\w+"
    r"|NVC361_(NV_USERMODE__SIZE|TIME_[01]|NOTIFY_CHANNEL_PENDING)|NV2080_ENGINE_TYPE_(NULL|GRAPHICS|GR0|COPY\d)"
    r"|NV2080_NOTIFIERS_(CE\d|GR0|GRAPHICS|RC_ERROR|FIFO_EVENT_MTHD)|ROBUST_CHANNEL_(?!LAST_)\w+"
    r"|NV0000_CTRL_GPU_(INVALID_ID|MAX_\w+_GPUS|ATTACH_ALL_PROBED_IDS)|NV0080_CTRL_GPU_CLASSLIST_MAX_SIZE"
    r"|NV0080_CTRL_GPU_VIRTUALIZATION_MODE_\w+|NV2080_GPU_MAX_(GID|NAME_STRING)_LENGTH"
    r"|NV2080_CTRL_GPU_GET_NAME_STRING_FLAGS_TYPE_\w+|NV2080_CTRL_GPU_INFO_INDEX_GPU_SMC_MODE"
    r"|NV2080_CTRL_GPU_INFO_GPU_SMC_MODE_\w+|NV2080_CTRL_GPU_COMPUTE_MODE_RULES_\w+"
    r"|NV2080_CTRL_GR_INFO_(INDEX_(?!MAX$)\w+|SM_VERSION_\w+)|NV2080_CTRL_FB_INFO_(INDEX_(?!MAX$)\w+|MAX_LIST_SIZE)"
    r"|NV2080_CTRL_MC_ARCH_INFO_(ARCHITECTURE_\w+|IMPLEMENTATION_(GA|AD|GH)\w+)|NV2080_CTRL_CE_CAPS_TBL_SIZE"
    r"|NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_\w+|NV2080_CTRL_PERF_(BOOST_DURATION|PSTATES)_\w+"
    r"|NV2080_TIMER_GPU_CPU_TIME_CPU_CLK_ID_\w+|NV2080_CTRL_SET_CTXSW_PREEMPTION_MODE_\w+"
    r"|NV2080_CTRL_THERMAL_SYSTEM_\w+|NV83DE_CTRL_DEBUG_(SET_EXCEPTION_MASK_(?!PARAMS)\w+|MAX_SMS_PER_CALL)"
    r"|NVA06C_CTRL_CMD_PREEMPT_MAX_MANUAL_TIMEOUT_US|NV0000_CTRL_P2P_CAPS_INDEX_\w+|NV0000_P2P_CAPS_STATUS_\w+"
)
WORDS = (
    "NVOS02_FLAGS NVOS04_FLAGS NVOS32_ATTR NVOS32_ATTR2 NVOS33_FLAGS NVOS46_FLAGS NV_CTXSHARE_ALLOCATION_FLAGS "
    "NV2080_CTRL_PERF_BOOST_FLAGS NV2080_GPU_CMD_GPU_GET_GID_FLAGS NV2080_CTRL_FB_FLUSH_GPU_CACHE_FLAGS "
    "NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_FLAGS"
)
STRUCTS = (
    r"nv_ioctl_(card_info|register_fd|rm_api_version|(alloc|free)_os_event|sys_params|wait_open_complete|xfer)_t"
    r"|nv_ioctl_nvos\d+_parameters_with_fd|NVOS(00|02|21|32|33|34|41|46|47|54|64)_PARAMETERS|NvNotification|NvUnixEvent"
    r"|NV(0000|0005|0080|2080|83DE)_ALLOC_PARAMETERS|NV_(MEMORY|MEMORY_VIRTUAL|OS_DESC_MEMORY)_ALLOCATION_PARAMS"
    r"|NV(B0B5|_VASPACE|_CTXSHARE|_CHANNEL_GROUP|_CHANNELGPFIFO|_GR)_ALLOCATION_PARAMETERS|NV_CHANNEL_ALLOC_PARAMS"
    r"|NV_HOPPER_USERMODE_A_PARAMS|NV2080_CTRL_(GR|FB|GPU|BUS)_INFO"
)
UVM_CALLS = (
    r"UVM_((DE|MM_)?INITIALIZE|(UN)?REGISTER_(GPU|GPU_VASPACE|CHANNEL)|CREATE_EXTERNAL_RANGE|MAP_EXTERNAL_ALLOCATION"
    r"|UNMAP_EXTERNAL|FREE|(EN|DIS)ABLE_PEER_ACCESS|PAGEABLE_MEM_ACCESS|VALIDATE_VA_RANGE)"
)
STATUSES = r"NV_(OK|ERR_\w+|WARN_\w+)"

RM = Branched(
    "The resource manager's escapes, classes and controls, where all branches of the driver agree.",
    NVIDIA,
    HEADERS,
    (
        Constants(f"{ESCAPES}|{CLASSES}|{CONTROLS}|{CONSTANTS}"),
        Names("ESCAPE_NAMES", ESCAPES),
        Names("CLASS_NAMES", CLASSES),
        Names("CONTROL_NAMES", CONTROLS),
        Words(WORDS),
        Records(f"{STRUCTS}|({CONTROLS})_PARAMS", aliases=True),
    ),
    include=(SDK, UNIX),
    overlay=LATER_CLASSES,
    branches=BRANCHES,
    changes=CHANGES,
)
UVM = Branched(
    "The ioctls of /dev/nvidia-uvm, where all branches of the driver agree.",
    NVIDIA,
    tuple(f"kernel-open/nvidia-uvm/uvm_{name}.h" for name in ("linux_ioctl", "ioctl", "types")),
    (
        Constants(rf"{UVM_CALLS}|UVM_INIT_FLAGS_\w+|UvmGpu(Mapping|Caching)Type\w+"),
        Names("NAMES", UVM_CALLS),
        Records(f"{UVM_CALLS}_PARAMS|NvProcessorUuid", aliases=True),
    ),
    include=("kernel-open/common/inc",),
    flags=("-D__linux__",),
    branches=BRANCHES,
    changes=CHANGES,
)

TARGETS: dict[str, Target] = {
    "nv_rm": RM,
    "nv_uvm": UVM,
    **{
        f"nv_{branch}": Branched(
            f"What differs between the branches of NVIDIA's driver, as {branch} has it.",
            NVIDIA,
            (),
            (),
            branch=branch,
            common=(("nv_rm", RM), ("nv_uvm", UVM)),
        )
        for branch in BRANCHES
    },
    "nv_status": Target(
        "The status codes of NVIDIA's driver.",
        NVIDIA,
        (f"{SDK}/nvstatus.h",),
        (Constants(STATUSES), Names("NAMES", STATUSES)),
        include=(SDK,),
    ),
}
