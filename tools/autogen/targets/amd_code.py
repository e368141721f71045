"""AMD's code objects, and the HSA structures that launch them."""

from tools.autogen.records import Records
from tools.autogen.tables import Constants, EnumBits
from tools.autogen.target import Target
from tools.autogen.targets.packages import HSA, LLVM

CPLUSPLUS = ("-xc++", "-std=c++17")

# ROCr declares this packet inside a function (AqlQueue::ExecutePM4).
PM4_PACKET = """
#define HSA_AMD_PACKET_TYPE_PM4_IB 1
typedef struct {
    hsa_amd_vendor_packet_header_t header;
    uint32_t ib_jump_cmd[4];
    uint32_t dw_cnt_remain;
    uint32_t reserved[8];
    hsa_signal_t completion_signal;
} amd_aql_pm4_ib_t;
"""

TARGETS = {
    "hsa": Target(
        "AQL packets, queues and signals.",
        HSA,
        tuple(f"usr/include/hsa/{name}.h" for name in ("hsa", "hsa_ext_amd", "amd_hsa_queue", "amd_hsa_signal")),
        (
            Constants(r"HSA_(PACKET|FENCE_SCOPE|KERNEL_DISPATCH_PACKET|QUEUE_(TYPE|FEATURE))_\w+"),
            Constants(r"AMD_(SIGNAL_KIND_\w+|(QUEUE|SIGNAL)_ALIGN_BYTES)"),
            Constants(r"HSA_(AMD_PACKET_TYPE|SIGNAL_CONDITION)_\w+"),
            EnumBits("AMD_QUEUE_PROPERTIES"),
            Records(
                r"hsa_(kernel_dispatch|barrier_and|barrier_or|amd_barrier_value)_packet_t"
                r"|amd_(queue|signal|aql_pm4_ib)_t"
            ),
        ),
        overlay=PM4_PACKET,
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
        # The last is from LLVM 20.
        overlay="using namespace llvm::ELF;\n#define EF_AMDGPU_MACH_AMDGCN_GFX9_4_GENERIC 0x5f\n",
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
