"""/dev/nvidiactl and /dev/nvidiaN, whose ioctls NVIDIA calls escapes (nv.c, escape.c, osapi.c)."""

from __future__ import annotations

import ctypes
import errno
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping, Registers
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.nv.card import VENDOR_ID
from baregpu.mockgpu.nvrm import nvproxy, procfs, server, spaces, windows
from baregpu.mockgpu.nvrm.events import Mailbox, OsEvent
from baregpu.mockgpu.nvrm.gpu import Gpu
from baregpu.mockgpu.nvrm.objects import Client, class_name
from baregpu.mockgpu.nvrm.process import DriverFile, Process
from baregpu.mockgpu.nvrm.status import Failed, not_modelled, put_text, reporting
from baregpu.mockgpu.nvrm.usermode import Usermode, UsermodeRegisters

CONTROL_NODE, GPU_NODE, ANY_NODE = "/dev/nvidiactl", "a GPU's node", None
CLIENT_CLASSES = (rm.NV01_ROOT, rm.NV01_ROOT_NON_PRIV, rm.NV01_ROOT_CLIENT)
EVENT_CLASSES = (rm.NV01_EVENT, rm.NV01_EVENT_OS_EVENT)


class Escape(NamedTuple):
    node: str | None
    handler: Callable[[NvidiaFile, Any], None]
    layouts: tuple[str, ...]


ESCAPES: dict[int, Escape] = {}


def _escape(number: int, node: str | None, *layouts: str) -> Callable[[Callable[[Any, Any], None]], None]:
    return lambda handler: ESCAPES.update({number: Escape(node, handler, layouts)})


class NvidiaFile(DriverFile):
    def __init__(self, process: Process, gpu: Gpu | None) -> None:
        with process.lock:
            super().__init__(process, f"nvidia{gpu.minor if gpu else 'ctl'}")
            self.adapter = process.adapters[gpu] if gpu else None
            self.window: windows.Window | None = None
            self.mailbox = Mailbox()
            if self.adapter:
                self.adapter.open_nodes += 1
                process.number(self.adapter)

    def ioctl(self, request: int, argument: ioctl.Argument) -> int:
        number, size = ioctl.number(request), ioctl.size(request)
        with self.system_call(rm.ESCAPE_NAMES.get(number, f"ioctl {request:#x}")), self.own_process().lock:
            if self.process.sandboxed:
                nvproxy.check_escape(number)
            if number not in ESCAPES:
                raise Refusal(errno.EINVAL, "the driver lacks this escape, or the mock does not model it")
            if size > ctypes.sizeof(argument):
                raise Refusal(errno.EFAULT, f"the request is for {size} bytes, but got {ctypes.sizeof(argument)}")
            escape = ESCAPES[number]
            self.check_node(escape.node)
            escape.handler(self, self._layout(escape, size).from_address(ctypes.addressof(argument)))
        return 0

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        with self.own_process().lock:
            if not self.window:
                raise Refusal(errno.EINVAL, "NV_ESC_RM_MAP_MEMORY must name this file first (nvidia_mmap_helper)")
            return self.window.map(offset, size, at)

    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> Mapping:
        mapping = super().map(offset, size, at)
        if self.window and isinstance(self.window.pages, Usermode):
            with self.process.lock:
                self.window.pages.expect_plain_stores()
        return mapping

    def map_registers(self, offset: int, size: int, at: CpuAddress | None = None) -> Registers:
        mapping = super().map(offset, size, at)
        if self.window and isinstance(self.window.pages, Usermode):
            return UsermodeRegisters(mapping, self.window.pages, self.window.offset)
        return Registers(mapping)

    def wait_readable(self, seconds: float) -> bool:
        with self.system_call("poll"):
            self.own_process()
        return self.mailbox.poll(seconds)

    def when_readable(self, callback: Callable[[], None]) -> None:
        self.mailbox.listener = callback

    def release(self) -> None:
        process = self.process
        for client in [client for client in process.clients.values() if client.file is self]:
            client.free()
        for key in [key for key, event in process.os_events.items() if event.mailbox is self.mailbox]:
            process.os_events.pop(key).active = False
        if self.adapter:
            self.adapter.open_nodes -= 1

    def check_node(self, node: str | None) -> None:
        if node not in (ANY_NODE, GPU_NODE if self.adapter else CONTROL_NODE):
            raise Refusal(errno.EINVAL, f"only {node} takes this (NV_CTL_DEVICE_ONLY, NV_ACTUAL_DEVICE_ONLY)")

    def client(self, handle: int) -> Client:
        client = self.process.client(handle)
        if client.file is not (self.held or self):
            reason = "the client is another file's, which NV_ESC_REGISTER_FD has not tied to this (rmclientValidate)"
            raise Failed(nv.NV_ERR_INVALID_CLIENT, reason)
        return client

    def other_file(self, fd: int) -> NvidiaFile | None:
        file = self.host.find_file(fd)
        if self.process.sandboxed:
            nvproxy.check_descriptor(file, NvidiaFile)
        return file if isinstance(file, NvidiaFile) else None

    def reporting(self, call: str, args: ctypes.Structure, field: str = "status") -> AbstractContextManager[None]:
        return reporting(self.host.log, call, args, field)

    def _layout(self, escape: Escape, size: int) -> Any:
        if not escape.layouts:
            return rm.nv_ioctl_card_info_t * (size // ctypes.sizeof(rm.nv_ioctl_card_info_t))
        layouts = {ctypes.sizeof(layout := getattr(self.process.abi, name)): layout for name in escape.layouts}
        if size not in layouts:
            sizes = " or ".join(map(str, layouts))
            raise Refusal(
                errno.EINVAL, f"driver {self.process.options.nvidia} takes {sizes} bytes, not {size} (escape.c)"
            )
        return layouts[size]


@_escape(rm.NV_ESC_CHECK_VERSION_STR, CONTROL_NODE, "nv_ioctl_rm_api_version_t")
def _check_version(file: NvidiaFile, args: rm.nv_ioctl_rm_api_version_t) -> None:
    own, theirs = file.process.options.nvidia, bytes(args.versionString).partition(b"\0")[0].decode("latin-1")
    args.reply = rm.NV_RM_API_VERSION_REPLY_RECOGNIZED
    relaxed = args.cmd == rm.NV_RM_API_VERSION_CMD_RELAXED and theirs.startswith(own.partition(".")[0] + ".")
    if args.cmd == rm.NV_RM_API_VERSION_CMD_QUERY:
        put_text(args.versionString, own)
    elif theirs != own and not relaxed:
        put_text(args.versionString, own)
        raise Refusal(errno.EINVAL, f"the client has version {theirs!r}, the module {own} (RmPerformVersionCheck)")


@_escape(rm.NV_ESC_CARD_INFO, CONTROL_NODE)
def _list_cards(file: NvidiaFile, entries: Any) -> None:
    """It lists the cards of other containers too."""
    gpus = file.process.adapters
    ctypes.memset(entries, 0, ctypes.sizeof(entries))
    if len(entries) < len(gpus):
        raise Refusal(errno.EINVAL, f"there is room for {len(entries)} of {len(gpus)} cards (nvidia_read_card_info)")
    for entry, gpu in zip(entries, gpus, strict=False):
        entry.valid, entry.gpu_id, entry.minor_number = True, gpu.gpu_id, gpu.minor
        entry.pci_info = rm.nv_pci_info_t(bus=gpu.pci_bus, vendor_id=VENDOR_ID, device_id=gpu.card.device_id)
        entry.interrupt_line = procfs.FIRST_INTERRUPT + gpu.minor
        entry.reg_address, entry.reg_size = gpu.registers.start, len(gpu.registers)
        entry.fb_address, entry.fb_size = gpu.bar1.start, len(gpu.bar1)


@_escape(rm.NV_ESC_SYS_PARAMS, CONTROL_NODE, "nv_ioctl_sys_params_t")
def _set_system_parameters(file: NvidiaFile, args: rm.nv_ioctl_sys_params_t) -> None:
    """The size of a memory block matters only where VRAM is a NUMA node."""


@_escape(rm.NV_ESC_WAIT_OPEN_COMPLETE, ANY_NODE, "nv_ioctl_wait_open_complete_t")
def _wait_until_open(file: NvidiaFile, args: rm.nv_ioctl_wait_open_complete_t) -> None:
    args.rc, args.adapterStatus = 0, nv.NV_OK


@_escape(rm.NV_ESC_REGISTER_FD, ANY_NODE, "nv_ioctl_register_fd_t")
def _register(file: NvidiaFile, args: rm.nv_ioctl_register_fd_t) -> None:
    control = file.other_file(args.ctl_fd)
    if file.held:
        raise Refusal(errno.EINVAL, "the file is already registered (escape.c)")
    if not control or control.adapter or control.held or control is file:
        raise Refusal(errno.EINVAL, f"{args.ctl_fd} is not another, unregistered {CONTROL_NODE} (escape.c)")
    file.hold(control)


@_escape(rm.NV_ESC_RM_ALLOC, ANY_NODE, "NVOS21_PARAMETERS", "NVOS64_PARAMETERS")
def _allocate(file: NvidiaFile, args: rm.NVOS21_PARAMETERS | rm.NVOS64_PARAMETERS) -> None:
    process = file.process
    file.check_node(ANY_NODE if args.hClass in EVENT_CLASSES else CONTROL_NODE)
    with file.reporting(f"alloc {class_name(args.hClass)}", args):
        if args.hClass not in CLIENT_CLASSES:
            server.allocate(file.client(args.hRoot), args)
            return
        handle = next(each for each in process.client_handles if each not in process.clients)
        Client(process, file.held or file, handle).insert()
        args.hClass, args.hObjectNew = rm.NV01_ROOT_CLIENT, handle
        if args.pAllocParms:
            process.write(args.pAllocParms, bytes(ctypes.c_uint32(handle)))


@_escape(rm.NV_ESC_RM_FREE, CONTROL_NODE, "NVOS00_PARAMETERS")
def _free(file: NvidiaFile, args: rm.NVOS00_PARAMETERS) -> None:
    with file.reporting("free", args):
        file.client(args.hRoot).lookup(args.hObjectOld).free()


@_escape(rm.NV_ESC_RM_CONTROL, CONTROL_NODE, "NVOS54_PARAMETERS")
def _control(file: NvidiaFile, args: rm.NVOS54_PARAMETERS) -> None:
    with file.reporting(server.control_name(args.cmd), args):
        server.control(file.client(args.hClient), args)


@_escape(rm.NV_ESC_RM_ALLOC_MEMORY, GPU_NODE, "nv_ioctl_nvos02_parameters_with_fd")
def _describe_memory(file: NvidiaFile, outer: rm.nv_ioctl_nvos02_parameters_with_fd) -> None:
    args, flags = outer.params, rm.NVOS02_FLAGS.named(outer.params.flags)
    with file.reporting("NV_ESC_RM_ALLOC_MEMORY", args):
        if args.hClass != rm.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR:
            raise not_modelled(f"{class_name(args.hClass)} through this escape")
        if flags["LOCATION"] != "PCI" or flags["MAPPING"] != "NO_MAP":
            raise Failed(nv.NV_ERR_INVALID_FLAGS, "the flags must say PCI and NO_MAP (RmAllocOsDescriptor)")
        if flags["COHERENCY"] not in ("CACHED", "WRITE_BACK") or flags["PHYSICALITY"] == "CONTIGUOUS":
            reason = "a process's pages are cached, and not contiguous (osCreateOsDescriptorFromPageArray)"
            raise Failed(nv.NV_ERR_INVALID_FLAGS, reason)
        if not args.hObjectNew:
            raise Failed(nv.NV_ERR_INVALID_OBJECT_HANDLE, "the caller must choose the handle (RmAllocOsDescriptor)")
        read_only = "YES" in (flags["ALLOC_USER_READ_ONLY"], flags["ALLOC_DEVICE_READ_ONLY"])
        client = file.client(args.hRoot)
        server.describe_memory(
            client, args.hObjectParent, args.hObjectNew, args.pMemory, args.limit, read_only=read_only
        )


@_escape(rm.NV_ESC_RM_MAP_MEMORY, CONTROL_NODE, "nv_ioctl_nvos33_parameters_with_fd")
def _map_memory(file: NvidiaFile, outer: rm.nv_ioctl_nvos33_parameters_with_fd) -> None:
    args, target = outer.params, file.other_file(outer.fd)
    if file.process.sandboxed and target and target.window:
        raise Refusal(errno.EINVAL, "the file has served for a mapping before (nvproxy/frontend.go)")
    with file.reporting("NV_ESC_RM_MAP_MEMORY", args):
        window = windows.plan_window(file.client(args.hClient), args)
        if not target or target.adapter is not window.adapter:
            node = f"/dev/nvidia{window.adapter.gpu.minor}" if window.adapter else CONTROL_NODE
            reason = f"{window.owner} is mapped through an open {node} (nv_add_mapping_context_to_file)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        if target.window:
            raise Failed(nv.NV_ERR_STATE_IN_USE, "a file serves for one mapping only (nv_add_mapping_context_to_file)")
        args.pLinearAddress, target.window = window.open(), window


@_escape(rm.NV_ESC_RM_UNMAP_MEMORY, CONTROL_NODE, "NVOS34_PARAMETERS")
def _unmap_memory(file: NvidiaFile, args: rm.NVOS34_PARAMETERS) -> None:
    with file.reporting("NV_ESC_RM_UNMAP_MEMORY", args):
        windows.close_window(file.client(args.hClient), args)


@_escape(rm.NV_ESC_RM_MAP_MEMORY_DMA, CONTROL_NODE, "NVOS46_PARAMETERS")
def _map_dma(file: NvidiaFile, args: Any) -> None:
    with file.reporting("NV_ESC_RM_MAP_MEMORY_DMA", args):
        spaces.map_dma(file.client(args.hClient), args)


@_escape(rm.NV_ESC_RM_UNMAP_MEMORY_DMA, CONTROL_NODE, "NVOS47_PARAMETERS")
def _unmap_dma(file: NvidiaFile, args: rm.NVOS47_PARAMETERS) -> None:
    with file.reporting("NV_ESC_RM_UNMAP_MEMORY_DMA", args):
        spaces.unmap_dma(file.client(args.hClient), args)


@_escape(rm.NV_ESC_ALLOC_OS_EVENT, ANY_NODE, "nv_ioctl_alloc_os_event_t")
def _allocate_os_event(file: NvidiaFile, args: rm.nv_ioctl_alloc_os_event_t) -> None:
    file.other_file(args.fd)
    with file.reporting("NV_ESC_ALLOC_OS_EVENT", args, "Status"):
        if (args.hClient, args.fd) in file.process.os_events:
            raise Failed(nv.NV_ERR_INSUFFICIENT_RESOURCES, "the client has one for that file (allocate_os_event)")
        file.process.os_events[args.hClient, args.fd] = OsEvent(file.mailbox)


@_escape(rm.NV_ESC_FREE_OS_EVENT, ANY_NODE, "nv_ioctl_free_os_event_t")
def _free_os_event(file: NvidiaFile, args: rm.nv_ioctl_free_os_event_t) -> None:
    with file.reporting("NV_ESC_FREE_OS_EVENT", args, "Status"):
        if (args.hClient, args.fd) not in file.process.os_events:
            raise Failed(nv.NV_ERR_INVALID_EVENT, "the client has none for that file (free_os_event)")
        file.process.os_events.pop((args.hClient, args.fd)).active = False


@_escape(rm.NV_ESC_RM_GET_EVENT_DATA, ANY_NODE, "NVOS41_PARAMETERS")
def _get_event_data(file: NvidiaFile, args: rm.NVOS41_PARAMETERS) -> None:
    with file.reporting("NV_ESC_RM_GET_EVENT_DATA", args):
        event, args.MoreEvents = file.mailbox.fetch()
        file.process.write(args.pEvent, bytes(event))
