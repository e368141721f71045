"""Allocation and controls: what RM checks before an object sees the call (alloc_free.c, control.c)."""

import contextlib
import ctypes
from typing import Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nvrm import nvproxy, queries, scheduling  # noqa: F401  # scheduling registers its controls
from baregpu.mockgpu.nvrm.channels import ComputeObject, CopyObject, GpuChannel
from baregpu.mockgpu.nvrm.events import Event
from baregpu.mockgpu.nvrm.faults import Debugger
from baregpu.mockgpu.nvrm.groups import ContextShare, Group
from baregpu.mockgpu.nvrm.memory import DescribedMemory, SystemMemory, VideoMemory
from baregpu.mockgpu.nvrm.objects import CONTROLS, Client, Device, Resource, Site, Subdevice, class_name
from baregpu.mockgpu.nvrm.process import Process
from baregpu.mockgpu.nvrm.spaces import VaSpace, VirtualRange
from baregpu.mockgpu.nvrm.status import Failed, not_modelled
from baregpu.mockgpu.nvrm.usermode import HopperUsermode, Usermode

KINDS: dict[int, type[Resource]] = {
    rm.NV01_DEVICE_0: Device,
    rm.NV20_SUBDEVICE_0: Subdevice,
    rm.NV01_MEMORY_LOCAL_USER: VideoMemory,
    rm.NV01_MEMORY_SYSTEM: SystemMemory,
    rm.NV01_MEMORY_VIRTUAL: VirtualRange,
    rm.FERMI_VASPACE_A: VaSpace,
    rm.KEPLER_CHANNEL_GROUP_A: Group,
    rm.FERMI_CONTEXT_SHARE_A: ContextShare,
    rm.GT200_DEBUGGER: Debugger,
    rm.NV01_EVENT: Event,
    rm.NV01_EVENT_OS_EVENT: Event,
}


def control_name(command: int) -> str:
    return rm.CONTROL_NAMES.get(command, f"control {command:#x}")


def control_layout(process: Process, command: int) -> Any:
    """The struct of its parameters, or None."""
    name = control_name(command)
    names = f"{name.replace('_CMD_', '_')}_PARAMS", f"{name}_PARAMS"
    return getattr(process.abi, names[0], None) or getattr(process.abi, names[1], None)


def allocate(client: Client, args: rm.NVOS21_PARAMETERS | rm.NVOS64_PARAMETERS) -> None:
    process, parent = client.process, client.lookup(args.hObjectParent or client.handle)
    if process.sandboxed:
        nvproxy.check_class(args.hClass)
    kind = _kind(args.hClass, None if parent is client else parent.adapter.card)
    site = site_for(kind, parent, args.hObjectNew, args.hClass)
    made = None
    try:
        with _allocation_parameters(process, kind, args.pAllocParms, args.paramsSize) as params:
            made = kind(site, params)
            made.insert()
    except Failed:
        if made:  # The parameters could not be written back.
            made.free()
        raise
    args.hObjectNew = site.handle


def describe_memory(client: Client, parent: int, handle: int, address: int, limit: int, *, read_only: bool) -> None:
    site = site_for(DescribedMemory, client.lookup(parent), handle, rm.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR)
    DescribedMemory(site, address, limit, read_only=read_only).insert()


def control(client: Client, args: rm.NVOS54_PARAMETERS) -> None:
    process = client.process
    if process.sandboxed:
        nvproxy.check_control(args.cmd)
    if args.cmd not in CONTROLS:
        raise not_modelled("this control")
    layout = control_layout(process, args.cmd)
    size = ctypes.sizeof(layout) if layout else 0
    if args.paramsSize != size or bool(args.params) != bool(size):
        reason = f"driver {process.options.nvidia} takes {size} bytes, not {args.paramsSize} at {args.params:#x}"
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"{reason} (_rmapiRmControl)")
    target = control_target(client, args.hObject, args.cmd)
    with process.parameters(args.params, layout) if layout else contextlib.nullcontext() as params:
        CONTROLS[args.cmd](target, params)


def control_target(client: Client, handle: int, command: int) -> Resource:
    target = client.lookup(handle)
    if command >> 16 not in target.interfaces:
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, f"{target} has no such control (resControlLookup)")
    return target


def _kind(number: int, card: Card | None) -> type[Resource]:
    if number in KINDS:
        return KINDS[number]
    if card and number in card.channel_classes:
        return GpuChannel
    if card and number in card.usermode_classes:
        return HopperUsermode if number >= rm.HOPPER_USERMODE_A else Usermode
    if card and number in (card.compute_class, card.copy_class):
        return ComputeObject if number == card.compute_class else CopyObject
    if number == rm.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR:
        reason = "this escape does not pin a process's pages; NV_ESC_RM_ALLOC_MEMORY does (osmemdesc.c)"
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, reason)
    reason = f"the parent's GPU lacks {class_name(number)} (g_gpu_class_list.c), or the mock does not model it"
    raise Failed(nv.NV_ERR_INVALID_CLASS, reason)


def site_for(kind: type[Resource], parent: Resource, handle: int, number: int) -> Site:
    if not isinstance(parent, kind.parents):
        raise Failed(nv.NV_ERR_INVALID_OBJECT_PARENT, f"{parent} cannot be its parent (resource_list.h)")
    return Site(parent, parent.client.new_handle(handle), number)


def _allocation_parameters(
    process: Process, kind: type[Resource], address: int, size: int
) -> contextlib.AbstractContextManager[Any]:
    if not kind.parameters or (not address and kind.parameters_optional):
        return contextlib.nullcontext()
    if not address:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"it needs {kind.parameters} (rmapiParamsCopyInit)")
    layout = getattr(process.abi, kind.parameters)
    # RM ignores the stated size. It would read and write its own struct over the caller's, and say nothing.
    if size not in (0, ctypes.sizeof(layout)):
        reason = f"driver {process.options.nvidia} copies {ctypes.sizeof(layout)} bytes in and out, not {size}"
        raise Failed(nv.NV_ERR_INVALID_PARAM_STRUCT, f"{reason} (rmapiParamsCopyInit)")
    return process.parameters(address, layout)
