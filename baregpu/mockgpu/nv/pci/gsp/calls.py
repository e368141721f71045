"""The RPCs of the running firmware. Each takes a message's payload, and gives that of the reply (rpc.c)."""

import ctypes
from collections.abc import Callable
from typing import Any

from baregpu.autogen import nv_570
from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_gsp_rm as internal
from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.pci.gsp import facts, sensors, spaces  # noqa: F401  # sensors registers its controls
from baregpu.mockgpu.nv.pci.gsp.arguments import parse
from baregpu.mockgpu.nv.pci.gsp.channels import FirmwareChannel, FirmwareCopyObject, GraphicsObject
from baregpu.mockgpu.nv.pci.gsp.manager import CONTROLS, INTERNAL_CLIENT, Manager
from baregpu.mockgpu.nv.pci.gsp.queues import Record
from baregpu.mockgpu.nv.pci.physical import Aperture
from baregpu.mockgpu.nvrm import objects, server
from baregpu.mockgpu.nvrm.objects import Client, Device, Resource, class_name
from baregpu.mockgpu.nvrm.status import Failed, not_modelled
from baregpu.mockgpu.pci.core import Refused

ALLOC, CONTROL = gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_ALLOC, gsp.NV_VGPU_MSG_FUNCTION_GSP_RM_CONTROL
HEADERS: dict[int, Any] = {ALLOC: gsp.rpc_gsp_rm_alloc_v03_00, CONTROL: gsp.rpc_gsp_rm_control_v03_00}
CONTROL_NAMES = internal.CONTROL_NAMES | rpc.CONTROL_NAMES
FLAG_SERIALIZED = 2  # RMAPI_RPC_FLAGS_SERIALIZED
CLASS_FAMILY, THREE_D = 0xFF00, 0x97
SHARED_CLASSES = (
    *(rm.NV01_DEVICE_0, rm.NV20_SUBDEVICE_0, rm.NV01_MEMORY_VIRTUAL),
    *(rm.KEPLER_CHANNEL_GROUP_A, rm.FERMI_CONTEXT_SHARE_A, rm.GT200_DEBUGGER),
)
SHARED_CONTROLS = (
    # The export tables of g_*_nvoc.c mark these ROUTE_TO_PHYSICAL.
    *(rm.NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE, rm.NVA06C_CTRL_CMD_PREEMPT),
    *(rm.NV83DE_CTRL_CMD_DEBUG_SET_EXCEPTION_MASK, rm.NV906F_CTRL_CMD_GET_MMU_FAULT_INFO),
    *(rm.NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES, rm.NV83DE_CTRL_CMD_DEBUG_CLEAR_ALL_SM_ERROR_STATES),
    # The kernel's half passes these on by hand.
    *(rm.NVA06C_CTRL_CMD_BIND, rm.NVA06F_CTRL_CMD_BIND, rm.NVA06C_CTRL_CMD_SET_TIMESLICE),
    *(rm.NVA06F_CTRL_CMD_STOP_CHANNEL, rm.NV906F_CTRL_CMD_RESET_CHANNEL, rm.NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS),
    # tinygrad sends these to real cards, though it does not read a control's status.
    *(rm.NV2080_CTRL_CMD_PERF_BOOST, rm.NV2080_CTRL_CMD_GR_GET_TPC_MASK, rm.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO),
)
"""Where the firmware does what the kernel's half does on the mock."""
WITH_POINTERS = (
    *(rm.NV2080_CTRL_CMD_GR_GET_INFO, rm.NV0080_CTRL_CMD_GPU_GET_CLASSLIST),
    *(rm.NV0080_CTRL_CMD_FIFO_GET_CHANNELLIST, rm.NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION),
)


def function_name(function: int) -> str:
    name = gsp.FUNCTION_NAMES.get(function, f"function {function:#x}")
    return name.removeprefix("NV_VGPU_MSG_FUNCTION_").removeprefix("NV_VGPU_MSG_EVENT_")


def describe(message: Record) -> str:
    """The function, with its class or control."""
    name = function_name(message.function)
    if not (header := _header(message)):
        return name
    if message.function == ALLOC:
        return f"{name} {class_name(header.hClass)}"
    return f"{name} {CONTROL_NAMES.get(header.cmd) or server.control_name(header.cmd)}"


def stated_size(message: Record) -> int:
    """Of the whole payload, by its start."""
    if header := _header(message):
        return ctypes.sizeof(header) + int(header.paramsSize)
    if message.function == gsp.NV_VGPU_MSG_FUNCTION_SET_REGISTRY:
        return parse(gsp.PACKED_REGISTRY_TABLE, message.payload, exact=False).size
    return 0


def with_status(message: Record, status: int) -> bytes:
    if not (header := _header(message)):
        return message.payload
    header.status = status
    return bytes(header) + message.payload[ctypes.sizeof(header) :]


def _header(message: Record) -> Any:
    layout = HEADERS.get(message.function)
    return (
        layout.from_buffer_copy(message.payload) if layout and len(message.payload) >= ctypes.sizeof(layout) else None
    )


def _split(layout: Any, payload: bytes) -> tuple[Any, bytes]:
    header = parse(layout, payload, exact=False)
    data = payload[ctypes.sizeof(layout) :]
    if len(data) != header.paramsSize:
        raise Refused(f"paramsSize is {header.paramsSize}, but {len(data)} bytes follow (rpcWriteCommonHeader)")
    if header.flags & FLAG_SERIALIZED:
        raise not_modelled("serialised parameters")
    header.status = nv.NV_OK
    return header, data


def _parameters(manager: Manager, layout: Any, data: bytes, status: int) -> Any:
    size = ctypes.sizeof(layout) if layout else 0
    if len(data) != size:
        raise Failed(status, f"firmware 570.144 takes {size} bytes of parameters, not {len(data)} (_rmapiRmControl)")
    if not layout:
        return None
    params = layout.from_buffer_copy(data)
    manager.core.record_members(params)
    return params


def _allocate(manager: Manager, payload: bytes) -> bytes:
    header, data = _split(gsp.rpc_gsp_rm_alloc_v03_00, payload)
    if header.hClass in (rm.NV01_ROOT, rm.NV01_ROOT_CLIENT):
        _parameters(manager, nv_570.NV0000_ALLOC_PARAMETERS, data, nv.NV_ERR_INVALID_PARAM_STRUCT)
        if not header.hClient or header.hClient in manager.clients:
            reason = f"the client handle {header.hClient:#x} is zero or taken (serverAllocClient)"
            raise Failed(nv.NV_ERR_INSERT_DUPLICATE_NAME, reason)
        Client(manager, None, header.hClient).insert()
        return bytes(header) + data
    parent = manager.client(header.hClient).lookup(header.hParent)
    kind = _kind(header.hClass, manager.core.card)
    if not header.hObject:
        raise Failed(nv.NV_ERR_INVALID_OBJECT_HANDLE, "the caller chooses each handle (rpcRmApiAlloc_GSP)")
    site = server.site_for(kind, parent, header.hObject, header.hClass)
    layout = (
        getattr(manager.abi, kind.parameters) if kind.parameters and (data or not kind.parameters_optional) else None
    )
    params = _parameters(manager, layout, data, nv.NV_ERR_INVALID_PARAM_STRUCT)
    kind(site, params).insert()
    return bytes(header) + bytes(params or b"")


def _kind(number: int, card: Card) -> type[Resource]:
    if number in SHARED_CLASSES:
        return server.KINDS[number]
    if number in card.channel_classes:
        return FirmwareChannel
    kinds: dict[int, type[Resource]] = {
        rm.FERMI_VASPACE_A: spaces.DriverSpace,
        card.compute_class: GraphicsObject,
        card.compute_class & CLASS_FAMILY | THREE_D: GraphicsObject,
        card.copy_class: FirmwareCopyObject,
    }
    if number in kinds:
        return kinds[number]
    if number in (rm.NV01_MEMORY_LOCAL_USER, rm.NV01_MEMORY_SYSTEM, *card.usermode_classes):
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, "only the kernel's half of RM has this class (resource_list.h)")
    raise Failed(nv.NV_ERR_INVALID_CLASS, "the GPU lacks it (g_gpu_class_list.c), or the mock does not model it")


def _control(manager: Manager, payload: bytes) -> bytes:
    header, data = _split(gsp.rpc_gsp_rm_control_v03_00, payload)
    client, command = manager.client(header.hClient), header.cmd
    if command in CONTROLS:
        layout, handler = CONTROLS[command]
    elif command in SHARED_CONTROLS:
        layout, handler = server.control_layout(manager, command), objects.CONTROLS[command]
    elif command in WITH_POINTERS:
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, "its pointers lead into the CPU's memory (embeddedParamCopyIn)")
    elif command in objects.CONTROLS:
        reason = "the kernel's half of RM answers this: it lacks ROUTE_TO_PHYSICAL (rmresControl_Prologue)"
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, reason)
    else:
        raise not_modelled("this control")
    params = _parameters(manager, layout, data, nv.NV_ERR_INVALID_ARGUMENT)
    handler(server.control_target(client, header.hObject, command), params)
    return bytes(header) + bytes(params or b"")


def _free(manager: Manager, payload: bytes) -> bytes:
    params = parse(gsp.rpc_free_v03_00, payload).params
    target = manager.client(params.hRoot).lookup(params.hObjectOld)
    if target.handle == INTERNAL_CLIENT:
        raise not_modelled("freeing the firmware's own client")
    target.free()
    return payload


def _get_static_info(manager: Manager, payload: bytes) -> bytes:
    parse(gsp.GspStaticConfigInfo, payload)
    return bytes(facts.static_info(manager))


def _set_page_directory(manager: Manager, payload: bytes) -> bytes:
    call = parse(rpc.rpc_set_page_directory_v1E_05, payload)
    manager.core.record_members(call.params, internal.NV0080_CTRL_DMA_SET_PAGE_DIRECTORY_PARAMS.__name__)
    spaces.set_page_directory(manager.client(call.hClient).find(call.hDevice, Device), call.params)
    return payload


def _unset_page_directory(manager: Manager, payload: bytes) -> bytes:
    call = parse(rpc.rpc_unset_page_directory_v1E_05, payload)
    spaces.unset_page_directory(manager.client(call.hClient).find(call.hDevice, Device), call.params)
    return payload


def _update_bar_directory(manager: Manager, payload: bytes) -> bytes:
    """The first entry of a BAR's top directory is the driver's (kbusPatchBar2Pdb_GSPCLIENT)."""
    info = parse(gsp.rpc_update_bar_pde_v15_00, payload).info
    _, shift = spaces.ROOTS[manager.core.asic.mmu_version]
    if info.barType >= gsp.NV_RPC_UPDATE_PDE_BAR_INVALID or info.entryLevelShift != shift:
        reason = f"it takes BAR1 or BAR2, and the top level's shift of {shift} (r535_bar_bar2_update_pde)"
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
    entry = bytes(ctypes.c_uint64(info.entryValue))
    manager.mmu.memory.write(Aperture.VRAM, manager.bar_directories[info.barType], entry)
    return payload


def _unload(manager: Manager, payload: bytes) -> bytes:
    if parse(gsp.rpc_unloading_guest_driver_v1F_07, payload).bInPMTransition:
        raise not_modelled("suspending")
    manager.stop_work()
    return payload


FUNCTIONS: dict[int, Callable[[Manager, bytes], bytes]] = {
    ALLOC: _allocate,
    CONTROL: _control,
    gsp.NV_VGPU_MSG_FUNCTION_FREE: _free,
    gsp.NV_VGPU_MSG_FUNCTION_GET_GSP_STATIC_INFO: _get_static_info,
    gsp.NV_VGPU_MSG_FUNCTION_SET_PAGE_DIRECTORY: _set_page_directory,
    gsp.NV_VGPU_MSG_FUNCTION_UNSET_PAGE_DIRECTORY: _unset_page_directory,
    gsp.NV_VGPU_MSG_FUNCTION_UPDATE_BAR_PDE: _update_bar_directory,
    gsp.NV_VGPU_MSG_FUNCTION_UNLOADING_GUEST_DRIVER: _unload,
}
