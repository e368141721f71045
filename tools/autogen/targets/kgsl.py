"""Qualcomm's kernel driver for Adreno."""

from tools.autogen.records import Records
from tools.autogen.tables import Constants
from tools.autogen.target import Target
from tools.autogen.targets.packages import MESA_FREEDRENO

# Left out: the calls that came after Linux 4.9, sparse memory, and the oldest calls.
_UNUSED = (
    "SPARSE_(BIND|UNBIND|PHYS_|VIRT_)|FAULT_(TYPE|REPORT)|TIMELINE|RECURRING|AUX_|DCVS|CALIBRATED|RANGE_OP|BIND_"
    "|CFF|CMDWINDOW|_OLD"
)

TARGETS = {
    "kgsl": Target(
        "The ioctls of /dev/kgsl-3d0. Their layouts are the same on x86-64 and AArch64.",
        MESA_FREEDRENO,
        ("src/freedreno/vulkan/msm_kgsl.h",),
        (
            Constants(rf"(?!\w*({_UNUSED}|GROUP_BV_))(IOCTL_)?KGSL_\w+"),
            Records(
                r"kgsl_(devinfo|devmemstore|shadowprop|version"
                r"|device_(getproperty|waittimestamp_ctxtid|constraint\w*)"
                r"|drawctxt_(create|destroy)|cmdstream_\w+_ctxtid|map_user_mem|sharedmem_free"
                r"|gpumem_(alloc|alloc_id|free_id|get_info|sync_cache\w*)|gpuobj_\w+|gpu_event_timestamp"
                r"|gpu_command|command_\w+|cmd_syncpoint_timestamp|perfcounter_(get|put|read))"
            ),
        ),
        # From kgsl_pwrctrl.h of Linux 4.9; later kernels take a percentage instead.
        overlay="#define KGSL_CONSTRAINT_PWR_MAXLEVELS 2\n",
        prelude="#define __user\n#define __pad padding\n",  # Python mangles a name with two underscores.
    ),
}
