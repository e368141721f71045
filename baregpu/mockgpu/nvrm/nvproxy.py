"""What gVisor keeps from the driver, with the capabilities compute and utility (nvproxy's version.go).

These lists hold only what the mock would otherwise serve.
"""

import errno

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.nvrm.status import Failed

REASON = "gVisor does not pass it on (nvproxy/version.go)"
ESCAPES = (rm.NV_ESC_RM_GET_EVENT_DATA, rm.NV_ESC_RM_MAP_MEMORY_DMA, rm.NV_ESC_RM_UNMAP_MEMORY_DMA)
CLASSES = (rm.NV01_MEMORY_VIRTUAL, rm.VOLTA_USERMODE_A, rm.AMPERE_USERMODE_A)
CONTROLS = (
    rm.NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION_V2,
    rm.NV2080_CTRL_CMD_FB_FLUSH_GPU_CACHE,
    rm.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO,
    rm.NV906F_CTRL_CMD_GET_MMU_FAULT_INFO,
    rm.NVA06C_CTRL_CMD_BIND,
    rm.NVA06F_CTRL_CMD_BIND,
    rm.NVA06F_CTRL_CMD_STOP_CHANNEL,
    rm.NVC36F_CTRL_CMD_GPFIFO_SET_WORK_SUBMIT_TOKEN_NOTIF_INDEX,
)


def check_escape(number: int) -> None:
    if number in ESCAPES:
        raise Refusal(errno.EINVAL, REASON)


def check_class(number: int) -> None:
    if number in CLASSES:
        raise Failed(nv.NV_ERR_INVALID_CLASS, REASON)


def check_control(command: int) -> None:
    if command in CONTROLS:
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, REASON)


def check_descriptor(file: object, kind: type) -> None:
    """It translates each descriptor in a call, even those that the driver would ignore."""
    if not isinstance(file, kind):
        raise Refusal(errno.EINVAL, "a descriptor in the call is no open node of the driver (nvproxy/frontend.go)")
