"""The exact Debian packages that the bindings come from."""

from dataclasses import replace

from tools.autogen.debian import Package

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
    files=("drivers/gpu/drm/amd/*.h", "drivers/gpu/drm/nouveau/*.h"),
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
NVIDIA = Package(
    "nvidia-open-gpu-kernel-modules",
    "trixie",
    "550.163.01-2",
    "332c3f50b08af9269a4c80910a793989b701a953608c80c75f2ec1433ec16450",
    files=(
        "src/common/sdk/nvidia/inc/*.h",
        "src/nvidia/arch/nvalloc/unix/include/*.h",
        "kernel-open/common/inc/*.h",
        "kernel-open/nvidia-uvm/uvm_*.h",
    ),
    component="contrib",
    source=True,
)
NVIDIA_INTERNALS = replace(
    NVIDIA,
    files=(
        "src/common/sdk/nvidia/inc/*.h",
        "src/common/inc/*.h",
        "src/common/shared/*.h",
        "src/common/uproc/*.h",
        "src/nvidia/arch/*.h",
        "src/nvidia/inc/*.h",
        "src/nvidia/kernel/inc/*.h",
        "src/nvidia/generated/g_*.h",
        "src/nvidia/src/kernel/gpu/gsp/*.c",
        "kernel-open/nvidia-uvm/hwref/*.h",
    ),
)
MESA = Package(
    "mesa",
    "sid",
    "26.1.6-1",
    "5296b88a0f1e012e2cb9ada150a2bbadf728ca81e5a4fb2ab43c83a4d2158606",
    files=("src/nouveau/headers/*.h",),
    source=True,
)
MESA_FREEDRENO = replace(MESA, files=("src/freedreno/*.xml", "src/freedreno/*msm_kgsl.h"))

AMD = "drivers/gpu/drm/amd"  # in LINUX_SOURCE
NOUVEAU = "drivers/gpu/drm/nouveau"  # too
