"""Linux's interfaces to userspace."""

from tools.autogen.records import Records
from tools.autogen.tables import Constants
from tools.autogen.target import Target
from tools.autogen.targets.packages import LINUX_UAPI

UAPI_FOLDERS = ("usr/include", "usr/include/x86_64-linux-gnu")

TARGETS = {
    "kfd": Target(
        "The ioctls of /dev/kfd, and the flags of its topology in sysfs.",
        LINUX_UAPI,
        ("usr/include/linux/kfd_ioctl.h", "usr/include/linux/kfd_sysfs.h"),
        (
            Constants(r"(?!KFD_(EC|DBG|IOC_DBG|SMI)_)(AMDKFD|KFD|HSA|NUM_OF)_\w+"),
            Constants(r"EC_QUEUE_\w+"),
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
            Records(r"drm_(version_t|amdgpu_(info|info_device|info_hw_ip|memory_info))"),
        ),
        include=UAPI_FOLDERS,
    ),
    "vfio": Target(
        "The ioctls of /dev/vfio, for PCI devices behind a type-1 IOMMU.",
        LINUX_UAPI,
        ("usr/include/linux/vfio.h",),
        (
            Constants(r"(?!\w*_(SPAPR|EEH|CCW|AP|GFX|MIG|MIGRATION|STATE)_)VFIO_\w+"),
            Records(
                r"vfio_(group_status|device_info|region_info|irq_info|irq_set|info_cap_header)"
                r"|vfio_iommu_type1_(info|info_cap_iova_range|info_dma_avail|dma_map|dma_unmap)"
            ),
        ),
        include=UAPI_FOLDERS,
    ),
    "io_uring": Target(
        "io_uring's registered buffers, which pin pages.",
        LINUX_UAPI,
        ("usr/include/linux/io_uring.h",),
        (
            Constants(r"IORING_REGISTER_BUFFERS\w*"),
            Records(r"io_uring_(params|rsrc_register|rsrc_update2)|io_[sc]qring_offsets"),
        ),
        include=UAPI_FOLDERS,
    ),
    "pci_regs": Target(
        "PCI configuration space.",
        LINUX_UAPI,
        ("usr/include/linux/pci_regs.h",),
        (Constants(r"PCI_(?!(CB|AGP|X|VC|DPC|DOE|PTM|TPH|EA|VPD|PWR|SRIOV|NPEM|EXP_SLT\w+)_)\w+"),),
        include=UAPI_FOLDERS,
    ),
}
