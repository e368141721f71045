"""Every generated module, and the exact packages that they come from."""

from tools.autogen import pm4
from tools.autogen.debian import Package
from tools.autogen.packets import MacroBits, Pm4Packets, SdmaPackets, Word
from tools.autogen.records import Records
from tools.autogen.tables import Constants, EnumBits, Enumeration, Registers, Segments
from tools.autogen.target import Target

# The older ABI: newer kernels only give meaning to its padding, so it works on both.
LINUX_UAPI = Package(
    "linux-libc-dev",
    "trixie",
    "6.12.117-1",
    "8b4848725a2705e5b1612f2135c44300716690ba762368ab87df127e9a5ed416",
    files=("usr",),
)
LINUX_SOURCE = Package(
    "linux-source-7.2",
    "sid",
    "7.2.13-1",
    "30a8c5fc63f9028a62e6d7b3f7f43bee67425dbce2a05fceba83f9b87c92083d",
    files=("drivers/gpu/drm/amd/*.h",),
    inner_tarball=True,
    successors=r"^linux-source-[0-9.]+$",
)
HSA = Package(
    "libhsa-runtime-dev",
    "trixie",
    "6.1.2-3",
    "210550164784b6f12067b6cfd8a9386f6855d12a5fdd768b14839c85c35e48c0",
    files=("usr/include",),
)
LLVM = Package(
    "llvm-19-dev",
    "trixie",
    "1:19.1.7-3+b1",
    "b518fad63beae8e64ec40766c634d00b64ec4ca91ed6d32b3c93efafc1b9e20d",
    files=("usr/include",),
)

UAPI_FOLDERS = ("usr/include", "usr/include/x86_64-linux-gnu")
CPLUSPLUS = ("-xc++", "-std=c++17")
AMD = "drivers/gpu/drm/amd"


def register_block(block: str, pattern: str, bases: str = "", segments: int = 0) -> Target:
    """Registers of a block such as gc_11_0_0. `bases` is a header that places its segments."""
    family = block.split("_")[0]
    stem = f"{AMD}/include/asic_reg/{family}/{block}"
    return Target(
        f"Registers of {block}.",
        LINUX_SOURCE,
        (f"{stem}_offset.h", f"{stem}_sh_mask.h", *([f"{AMD}/include/{bases}"] if bases else [])),
        (
            *([Segments(f"{family.upper()}_BASE__INST0_SEG", segments)] if bases else []),
            Registers(pattern),
        ),
    )


TARGETS = {
    "kfd": Target(
        "The ioctls of /dev/kfd, and the flags of its topology in sysfs.",
        LINUX_UAPI,
        ("usr/include/linux/kfd_ioctl.h", "usr/include/linux/kfd_sysfs.h"),
        (
            Constants(r"(?!KFD_(EC|DBG|IOC_DBG|SMI)_)(AMDKFD|KFD|HSA|NUM_OF)_\w+"),
            Records(r"kfd_(?!\w*(dbg|criu|snapshot))\w+"),
        ),
        include=UAPI_FOLDERS,
    ),
    "amdgpu_drm": Target(
        "Queries on amdgpu's render nodes.",
        LINUX_UAPI,
        ("usr/include/drm/amdgpu_drm.h", "usr/include/drm/drm.h"),
        (
            Constants(
                r"DRM_(IOCTL_(AMDGPU_INFO|VERSION|GET_CLIENT|BASE)|COMMAND_BASE|AMDGPU_INFO)"
                r"|AMDGPU_(INFO|FAMILY|HW_IP|VRAM_TYPE|IDS_FLAGS)_\w+"
            ),
            Records(r"drm_(version|client|amdgpu_(info|info_device|info_hw_ip|memory_info))"),
        ),
        include=UAPI_FOLDERS,
    ),
    "pm4": Target(
        "PM4, the packets of AMD's command processors, from gfx10 on.",
        LINUX_SOURCE,
        (f"{AMD}/amdgpu/nvd.h", f"{AMD}/include/soc21_enum.h"),
        (
            Constants(r"PACKET_TYPE\d|CP_PACKET2|PACKET3_\w+"),
            Constants(r"MTYPE_(C_\w+|UC)|TC_OP_ATOMIC_(SWAP|CMPSWAP|ADD|SUB|UMAX)(_RTN)?_(32|64)"),
            Enumeration("VGT_EVENT_TYPE"),
            Pm4Packets(pm4.LAYOUTS),
        ),
        overlay=pm4.OVERLAY,
    ),
    "sdma_v6": Target(
        "The packets of AMD's copy engines, version 6.",
        LINUX_SOURCE,
        (f"{AMD}/amdgpu/sdma_v6_0_0_pkt_open.h",),
        (
            Constants(r"SDMA_(OP|SUBOP)_\w+"),
            MacroBits(
                "GCR_CONTROL",
                Word(
                    "SDMA_GCR_",
                    "GLI_INV GL1_RANGE GLM_WB GLM_INV GLK_WB GLK_INV GLV_INV GL1_INV GL2_US"
                    " GL2_RANGE GL2_DISCARD GL2_INV GL2_WB SEQ RANGE_IS_PA",
                ),
            ),
            SdmaPackets(
                {
                    "NOP": ("NOP",),
                    "COPY_LINEAR": ("COPY", "COPY_LINEAR"),
                    "WRITE_UNTILED": ("WRITE", "WRITE_LINEAR"),
                    "INDIRECT": ("INDIRECT",),
                    "FENCE": ("FENCE",),
                    "TRAP": ("TRAP",),
                    "POLL_REGMEM": ("POLL_REGMEM",),
                    "COND_EXE": ("COND_EXE",),
                    "ATOMIC": ("ATOMIC",),
                    "CONSTANT_FILL": ("CONST_FILL",),
                    "TIMESTAMP_GET": ("TIMESTAMP", "TIMESTAMP_GET"),
                    "TIMESTAMP_GET_GLOBAL": ("TIMESTAMP", "TIMESTAMP_GET_GLOBAL"),
                    "SRBM_WRITE": ("SRBM_WRITE",),
                    "GCR_REQ": ("GCR_REQ",),
                }
            ),
        ),
        # The cache request that a user's queue may make (ROCr's sdma_registers.h).
        overlay="#define SDMA_SUBOP_USER_GCR 1",
    ),
    # Cards from gfx11 on report their segments in the discovery table, so Linux has no header of
    # their own. The two that packets address have not moved since gfx10.
    "gc_11_0_0": register_block("gc_11_0_0", r"COMPUTE_\w+", "navi10_ip_offset.h", segments=2),
    "hsa": Target(
        "AQL packets, queues and signals.",
        HSA,
        tuple(f"usr/include/hsa/{name}.h" for name in ("hsa", "amd_hsa_queue", "amd_hsa_signal")),
        (
            Constants(r"HSA_(PACKET|FENCE_SCOPE|KERNEL_DISPATCH_PACKET|QUEUE_(TYPE|FEATURE))_\w+"),
            Constants(r"AMD_(SIGNAL_KIND_\w+|(QUEUE|SIGNAL)_ALIGN_BYTES)"),
            EnumBits("AMD_QUEUE_PROPERTIES"),
            Records(r"hsa_(kernel_dispatch|barrier_and|barrier_or)_packet_t|amd_(queue|signal)_t"),
        ),
    ),
    "amdgpu_elf": Target(
        "The ELF constants of AMD code objects.",
        LLVM,
        ("usr/include/llvm-19/llvm/BinaryFormat/ELF.h",),
        (
            Constants(
                r"EM_AMDGPU|ELF(OSABI|ABIVERSION)_AMDGPU_\w+|NT_AMDGPU_METADATA|R_AMDGPU_\w+"
                r"|EF_AMDGPU_(MACH|MACH_AMDGCN_GFX\w+|FEATURE_\w+_V4)"
            ),
        ),
        include=("usr/include/llvm-19", "usr/include/llvm-c-19"),
        flags=CPLUSPLUS,
        overlay="using namespace llvm::ELF;",
    ),
    "amdhsa": Target(
        "The kernel descriptor of AMD code objects.",
        LLVM,
        ("usr/include/llvm-19/llvm/Support/AMDHSAKernelDescriptor.h",),
        (
            Constants(r"FLOAT_(ROUND|DENORM)_MODE_\w+"),
            EnumBits("COMPUTE_PGM_RSRC1"),
            EnumBits("COMPUTE_PGM_RSRC2"),
            EnumBits("COMPUTE_PGM_RSRC3"),
            EnumBits("KERNEL_CODE_PROPERTY"),
            EnumBits("KERNARG_PRELOAD_SPEC"),
            Records("kernel_descriptor_t"),
        ),
        flags=CPLUSPLUS,
        overlay="using namespace llvm::amdhsa;",
    ),
}
