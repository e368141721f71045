"""What later branches of NVIDIA's driver changed in the names that we bind. Debian has only 550."""

from tools.autogen.branches import Change


def _after(branch: int, struct: str, member: str, added: str) -> Change:
    return Change(branch, struct, rf"\b{member}\b[^;\n]*;", rf"\g<0> {added}")


def _without(branch: int, struct: str, member: str) -> Change:
    return Change(branch, struct, rf".*\b{member}\b[^;\n]*;", "")


def _value(branch: int, macro: str, value: int | str) -> Change:
    return Change(branch, macro, rf"{macro}\b.*", f"{macro} {value}")


CHANGES = (
    _after(570, "NV_CHANNEL_ALLOC_PARAMS", "hmacNonce", "NvU32 tpcConfigID;"),
    _after(570, "NV0000_ALLOC_PARAMETERS", "processName", "NV_DECLARE_ALIGNED(NvP64 pOsPidInfo, 8);"),
    _after(570, "NV0000_CTRL_SYSTEM_GET_BUILD_VERSION_V2_PARAMS", "versionBuffer", "char driverBranch[256];"),
    _after(570, "NV0080_CTRL_GPU_GET_VIRTUALIZATION_MODE_PARAMS", "virtualizationMode", "NvBool isGridBuild;"),
    _value(570, "NV0080_CTRL_GPU_CLASSLIST_MAX_SIZE", 100),
    _value(570, "NV2080_CTRL_FB_INFO_MAX_LIST_SIZE", 57),
    _value(570, "NV2080_GPU_MAX_ENGINES_LIST_SIZE", 84),
    _value(570, "NVOS32_ATTR2_SMMU_ON_GPU", "9:8"),
    _value(570, "ROBUST_CHANNEL_KEY_ROTATION_ERROR", 151),
    _value(580, "NV0080_CTRL_GPU_CLASSLIST_MAX_SIZE", 200),
    _value(580, "NV2080_CTRL_FB_INFO_MAX_LIST_SIZE", 128),
    _value(580, "NV2080_CTRL_GPU_INFO_MAX_LIST_SIZE", 70),
    _after(580, "NV0000_CTRL_GPU_GET_PROBED_IDS_PARAMS", "excludedGpuIds", "NvU32 gpuFlags[32];"),
    _without(580, "NVOS32_PARAMETERS", "alignOutputFlags"),
    _without(580, "NVOS32_PARAMETERS", "alignBank"),
    _after(580, "NVOS46_PARAMETERS", "flags", "NvV32 flags2; NvV32 kindOverride;"),
    _after(580, "NV_VASPACE_ALLOCATION_PARAMETERS", "vaBase", "NvU32 pasid;"),
    _after(580, "NVA06F_CTRL_GPFIFO_SCHEDULE_PARAMS", "bSkipSubmit", "NvBool bSkipEnable;"),
    _value(610, "NV2080_CTRL_GPU_INFO_MAX_LIST_SIZE", 72),
    _after(610, "NV_CHANNEL_ALLOC_PARAMS", "hVASpace", "NvHandle hHandleVASpace;"),
    _without(610, "UVM_FREE_PARAMS", "length"),
    _without(610, "UVM_UNREGISTER_CHANNEL_PARAMS", "gpuUuid"),
)

# A number never changes its meaning, so every branch's bindings have these.
LATER_CLASSES = """
#define BLACKWELL_USERMODE_A 0xC761
#define BLACKWELL_CHANNEL_GPFIFO_A 0xC96F
#define BLACKWELL_CHANNEL_GPFIFO_B 0xCA6F
#define BLACKWELL_DMA_COPY_A 0xC9B5
#define BLACKWELL_DMA_COPY_B 0xCAB5
#define BLACKWELL_COMPUTE_A 0xCDC0
#define BLACKWELL_COMPUTE_B 0xCEC0
#define NV2080_CTRL_MC_ARCH_INFO_ARCHITECTURE_GB100 0x1A0
#define NV2080_CTRL_MC_ARCH_INFO_ARCHITECTURE_GB200 0x1B0
"""
