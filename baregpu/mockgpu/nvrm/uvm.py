"""/dev/nvidia-uvm (uvm.c). Its ioctls are bare numbers, which say nothing of their arguments' size."""

from __future__ import annotations

import ctypes
import errno
from collections.abc import Callable
from typing import Any

from baregpu.autogen import nv_status as nv
from baregpu.autogen import nv_uvm as uvm
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.ioctl import Argument
from baregpu.mockgpu.nvrm import nvproxy
from baregpu.mockgpu.nvrm.escapes import NvidiaFile
from baregpu.mockgpu.nvrm.process import DriverFile, Process
from baregpu.mockgpu.nvrm.status import Failed, reporting
from baregpu.mockgpu.nvrm.uvm_space import UvmSpace

CALLS: dict[int, Callable[[UvmSpace, Any], None]] = {
    uvm.UVM_REGISTER_GPU: UvmSpace.register_gpu,
    uvm.UVM_UNREGISTER_GPU: UvmSpace.unregister_gpu,
    uvm.UVM_REGISTER_GPU_VASPACE: UvmSpace.register_space,
    uvm.UVM_UNREGISTER_GPU_VASPACE: UvmSpace.unregister_space,
    uvm.UVM_REGISTER_CHANNEL: UvmSpace.register_channel,
    uvm.UVM_UNREGISTER_CHANNEL: UvmSpace.unregister_channel,
    uvm.UVM_ENABLE_PEER_ACCESS: UvmSpace.enable_peer_access,
    uvm.UVM_DISABLE_PEER_ACCESS: UvmSpace.disable_peer_access,
    uvm.UVM_CREATE_EXTERNAL_RANGE: UvmSpace.create_range,
    uvm.UVM_VALIDATE_VA_RANGE: UvmSpace.validate_range,
    uvm.UVM_MAP_EXTERNAL_ALLOCATION: UvmSpace.map,
    uvm.UVM_UNMAP_EXTERNAL: UvmSpace.unmap,
    uvm.UVM_FREE: UvmSpace.free_range,
    uvm.UVM_PAGEABLE_MEM_ACCESS: lambda space, args: setattr(args, "pageableMemAccess", False),
}


class UvmFile(DriverFile):
    """It is blank, or has an address space, or holds the process's mm for the file that has one."""

    def __init__(self, process: Process) -> None:
        with process.lock:
            super().__init__(process, "nvidia-uvm")
        self.space: UvmSpace | None = None

    def ioctl(self, request: int, argument: Argument) -> int:
        name = uvm.NAMES.get(request, f"ioctl {request:#x}")
        with self.system_call(name), self.own_process().lock:
            if request == uvm.UVM_DEINITIALIZE:
                return 0
            if request not in (*CALLS, uvm.UVM_INITIALIZE, uvm.UVM_MM_INITIALIZE):
                raise Refusal(errno.ENOSYS, "the driver lacks this ioctl, or the mock does not model it")
            args = self._arguments(name, argument)
            with reporting(self.host.log, name, args, "rmStatus"):
                self._call(request, args)
        return 0

    def argument_bytes(self, request: int) -> int:
        layout = getattr(self.process.abi, f"{uvm.NAMES.get(request)}_PARAMS", None)
        return ctypes.sizeof(layout) if layout else 0

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        raise Refusal(errno.EINVAL, "the mock does not model managed memory")

    def release(self) -> None:
        if self.space:
            self.space.release()
        elif isinstance(self.held, UvmFile) and self.held.space:
            self.held.space.shut_down()

    def _arguments(self, name: str, argument: Argument) -> Any:
        layout = getattr(self.process.abi, f"{name}_PARAMS")
        # The real driver cannot know. It would write its status beside the caller's, and say nothing.
        if (size := ctypes.sizeof(argument)) != ctypes.sizeof(layout):
            reason = f"driver {self.process.options.nvidia} copies {ctypes.sizeof(layout)} bytes in and out, not {size}"
            raise Refusal(errno.EFAULT, f"{reason} (uvm_api.h)")
        args = layout.from_address(ctypes.addressof(argument))
        if self.process.sandboxed and getattr(args, "rmCtrlFd", -1) >= 0:
            nvproxy.check_descriptor(self.host.find_file(args.rmCtrlFd), NvidiaFile)
        return args

    def _call(self, request: int, args: Any) -> None:
        if request == uvm.UVM_INITIALIZE:
            self._initialize(args.flags)
        elif request == uvm.UVM_MM_INITIALIZE:
            self._hold_mm(self.host.find_file(args.uvmFd), args)
        elif self.space:
            CALLS[request](self.space, args)
        else:
            raise Failed(nv.NV_ERR_ILLEGAL_ACTION, "UVM_INITIALIZE must come first on this file (uvm_api.h)")

    def _initialize(self, flags: int) -> None:
        if self.process.sandboxed:
            flags |= uvm.UVM_INIT_FLAGS_MULTI_PROCESS_SHARING_MODE  # nvproxy/uvm.go
        if flags & ~uvm.UVM_INIT_FLAGS_MASK or self.held or (self.space and self.space.flags != flags):
            reason = "the flags are unknown, or the file was initialised in another way (uvm_api_initialize)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        self.space = self.space or UvmSpace(self.process, flags)

    def _hold_mm(self, first: object, args: uvm.UVM_MM_INITIALIZE_PARAMS) -> None:
        if not isinstance(first, UvmFile) or not first.space:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "uvmFd is no initialised file of UVM (uvm_api_mm_initialize)")
        if not first.space.needs_mm:
            args.rmStatus = nv.NV_WARN_NOTHING_TO_DO
        elif self.space or self.held:
            raise Failed(nv.NV_ERR_IN_USE, "it takes a second, blank file (uvm_fd_type_init)")
        else:
            first.space.hold_mm()
            self.hold(first)
