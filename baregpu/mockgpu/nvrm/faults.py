"""What a client can learn of a failure, besides its error notifier (ctrl906f.h, ctrl83dedebug.h)."""

import ctypes

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.memory import Access, FaultReason, MemoryFault
from baregpu.mockgpu.nv.failures import Xid
from baregpu.mockgpu.nvrm.channels import ComputeObject, GpuChannel
from baregpu.mockgpu.nvrm.gpu import PAGE
from baregpu.mockgpu.nvrm.groups import Group
from baregpu.mockgpu.nvrm.objects import Device, Resource, Site, control
from baregpu.mockgpu.nvrm.status import Failed, put_text

FAULT_TYPES = {  # NV_PFAULT_FAULT_TYPE_* of dev_fault.h
    "FAULT_PDE": 0,
    "FAULT_PDE_SIZE": 1,
    "FAULT_PTE": 2,
    "FAULT_VA_LIMIT_VIOLATION": 3,
    "FAULT_PRIV_VIOLATION": 5,
    "FAULT_RO_VIOLATION": 6,
    "FAULT_UNSUPPORTED_APERTURE": 10,
    "FAULT_UNSUPPORTED_KIND": 12,
    "FAULT_REGION_VIOLATION": 13,
}
ACCESS_READ, ACCESS_WRITE = 0, 1
# The errors in an SM's HWW_WARP_ESR, as nouveau's gf100_mp_warp_error lists them.
ILLEGAL_INSTRUCTION_ENCODING = 0x09
WARP_ERRORS = {FaultReason.SHARED_BOUNDS: 0x0E, FaultReason.PRIVATE_BOUNDS: 0x0E, FaultReason.MISALIGNED: 0x0F}


class Debugger(Resource):
    parents = (Device,)
    parameters = "NV83DE_ALLOC_PARAMETERS"
    interfaces = (0x83DE,)

    def __init__(self, site: Site, params: rm.NV83DE_ALLOC_PARAMETERS) -> None:
        super().__init__(site)
        if params.hDebuggerClient_Obsolete:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "hDebuggerClient_Obsolete must be zero (ksmdbgssnConstruct)")
        target = self.process.client(params.hAppClient).find(params.hClass3dObject, ComputeObject)
        self.needs.append(target)
        self.channel = target.channel
        self.cleared = False


def _page_fault(group: Group) -> MemoryFault | None:
    return group.failure.fault if group.failure and group.failure.xid is Xid.MMU_FAULT else None


def decode_fault(channel: GpuChannel, fault: MemoryFault) -> tuple[int, str]:
    """The page, which is all that the MMU reports, and the level at which its walk ended."""
    page = fault.address - fault.address % PAGE
    if fault.reason is FaultReason.PERMISSION:
        return page, "FAULT_RO_VIOLATION"
    return page, f"FAULT_{channel.space.miss_kind(fault.address)}"


@control(rm.NV906F_CTRL_CMD_GET_MMU_FAULT_INFO)
def _get_fault_info(channel: GpuChannel, params: rm.NV906F_CTRL_GET_MMU_FAULT_INFO_PARAMS) -> None:
    ctypes.memset(ctypes.addressof(params), 0, ctypes.sizeof(params))
    if fault := _page_fault(channel.group):
        page, name = decode_fault(channel, fault)
        params.addrHi, params.addrLo = divmod(page, 1 << 32)
        params.faultType = FAULT_TYPES[name]
        put_text(params.faultString, name)


@control(rm.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO)
def _read_faults(debugger: Debugger, params: rm.NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_PARAMS) -> None:
    fault = _page_fault(debugger.channel.group)
    params.count = int(fault is not None)
    if fault:
        entry = params.mmuFaultInfoList[0]
        entry.faultAddress, name = decode_fault(debugger.channel, fault)
        entry.faultType = FAULT_TYPES[name]
        entry.accessType = ACCESS_WRITE if fault.access & Access.WRITE else ACCESS_READ


@control(rm.NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES)
def _read_sm_errors(debugger: Debugger, params: rm.NV83DE_CTRL_DEBUG_READ_ALL_SM_ERROR_STATES_PARAMS) -> None:
    """Every warp's error shows in the first SM."""
    if params.numSMsToRead > rm.NV83DE_CTRL_DEBUG_MAX_SMS_PER_CALL:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "numSMsToRead is more than one call can read (ctrl83dedebug.h)")
    group = debugger.channel.group
    ctypes.memset(params.smErrorStateArray, 0, ctypes.sizeof(params.smErrorStateArray))
    params.mmuFault.valid = _page_fault(group) is not None
    failure = None if debugger.cleared or params.startingSM or not params.numSMsToRead else group.failure
    if failure and failure.xid is Xid.GR_EXCEPTION:
        state = params.smErrorStateArray[0]
        state.hwwWarpEsr = WARP_ERRORS[failure.fault.reason] if failure.fault else ILLEGAL_INSTRUCTION_ENCODING


@control(rm.NV83DE_CTRL_CMD_DEBUG_CLEAR_ALL_SM_ERROR_STATES)
def _clear_sm_errors(debugger: Debugger, params: rm.NV83DE_CTRL_DEBUG_CLEAR_ALL_SM_ERROR_STATES_PARAMS) -> None:
    debugger.cleared = debugger.channel.group.failure is not None


@control(rm.NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK)
def _set_exception_mask(debugger: Debugger, params: rm.NV83DE_CTRL_DEBUG_SET_EXCEPTION_MASK_PARAMS) -> None:
    """Whatever the mask, every exception ends in recovery."""
