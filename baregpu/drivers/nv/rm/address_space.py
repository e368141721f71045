"""The GPU's address space. RM makes it, and nvidia-uvm writes its page tables (uvm_map_external.c)."""

import contextlib
import ctypes
import threading
from typing import Any

from baregpu.autogen import nv_status
from baregpu.core.errors import OutOfMemory
from baregpu.core.units import GIB, MIB, GpuAddress
from baregpu.drivers.nv.rm.client import Client
from baregpu.drivers.nv.rm.files import UVM_NODE, ioctl, open_node
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.interface import Handle, RmError, check
from baregpu.drivers.nv.transport import ADDRESS_LIMIT
from baregpu.hcq.ranges import RangeAllocator, Run
from baregpu.host.interface import DeviceFile, Host

CONTEXT_AREA = Run(32 * GIB, 32 * GIB)
"""Where nvidia-uvm puts the buffers of every channel's context. Nothing lies below, so small numbers fault."""
STAGGER_BYTES = 56 * GIB
"""Cards start this far apart, so that an address of one faults on another. Eight large ones cannot share 40 bits."""
HUGE_PAGE_BYTES = 2 * MIB
GUARD_BYTES = HUGE_PAGE_BYTES
"""Left unmapped after each range, so that running off its end faults."""


class AddressSpace:
    """It has files of its own, so it shares nothing with another card's, or with libcuda's."""

    def __init__(self, host: Host, client: Client, gpu: Gpu, undo: contextlib.ExitStack) -> None:
        abi = self._abi = client.abi
        self._lock = threading.Lock()
        self._addresses = RangeAllocator(CONTEXT_AREA.end, ADDRESS_LIMIT - CONTEXT_AREA.end)
        skipped = gpu.instance * STAGGER_BYTES % (ADDRESS_LIMIT - CONTEXT_AREA.end)
        self._skipped = self._addresses.reserve(CONTEXT_AREA.end, skipped) if skipped else None
        self._uuid = abi.NvProcessorUuid.from_buffer_copy(gpu.uuid())
        self._owner = {"rmCtrlFd": client.control_file.fd, "hClient": client.client}
        self._file, keeper = (undo.enter_context(contextlib.closing(open_node(host, UVM_NODE))) for _ in range(2))
        # With HMM, a stray GPU address would reach whatever this process has at that CPU address.
        self._call("INITIALIZE", flags=abi.UVM_INIT_FLAGS_DISABLE_HMM)
        try:
            self._call("MM_INITIALIZE", keeper, uvmFd=self._file.fd)
        except RmError as error:
            if error.status != nv_status.NV_WARN_NOTHING_TO_DO:
                raise
        self._call("REGISTER_GPU", gpu_uuid=self._uuid, rmCtrlFd=-1)
        flags = (
            abi.NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED | abi.NV_VASPACE_ALLOCATION_FLAGS_ENABLE_PAGE_FAULTING
        )
        self.handle = client.alloc(gpu.device, abi.FERMI_VASPACE_A, abi.NV_VASPACE_ALLOCATION_PARAMETERS(flags=flags))
        self._call("REGISTER_GPU_VASPACE", gpuUuid=self._uuid, hVaSpace=self.handle, **self._owner)

    def admit(self, peer: "AddressSpace", *, over_pcie: bool) -> None:
        """Allow for mappings of another GPU's VRAM. Over NVLink, to register it is enough (uvm_va_space.c)."""
        self._call("REGISTER_GPU", gpu_uuid=peer._uuid, rmCtrlFd=-1)
        if over_pcie:
            self._call("ENABLE_PEER_ACCESS", gpuUuidA=self._uuid, gpuUuidB=peer._uuid)

    def map(self, memory: Handle, size: int, *, cached: bool, peer: "AddressSpace | None" = None) -> GpuAddress:
        """With `peer`, the handle is of that one's client."""
        abi = self._abi
        attributes = abi.UvmGpuMappingAttributes(
            gpuUuid=self._uuid,
            gpuMappingType=abi.UvmGpuMappingTypeReadWriteAtomic,
            gpuCachingType=abi.UvmGpuCachingTypeDefault if cached else abi.UvmGpuCachingTypeForceUncached,
        )
        with self._lock, contextlib.ExitStack() as undo:
            run = self._allocate(size + GUARD_BYTES)
            undo.callback(self._addresses.free, run)
            # First, since Ctrl-C is raised as the call returns. A range left behind would fail every later `map`.
            undo.callback(self._free_range_if_any, run.address, size)
            self._call("CREATE_EXTERNAL_RANGE", base=run.address, length=size)
            self._call(
                "MAP_EXTERNAL_ALLOCATION",
                base=run.address,
                length=size,
                hMemory=memory,
                perGpuAttributes=(attributes,),
                gpuAttributesCount=1,
                **(peer or self)._owner,
            )
            undo.pop_all()
        return GpuAddress(run.address)

    def unmap(self, address: GpuAddress, size: int) -> None:
        with self._lock:
            self._free_range(address, size)
            self._addresses.free(Run(address, size + GUARD_BYTES))

    def register(self, channel: Handle) -> None:
        """Before the channel is scheduled: this maps its context."""
        area = {"base": CONTEXT_AREA.address, "length": CONTEXT_AREA.size}
        self._call("REGISTER_CHANNEL", gpuUuid=self._uuid, hChannel=channel, **area, **self._owner)

    def unregister(self, channel: Handle) -> None:
        """This also takes the channel off its engine."""
        gpu = {"gpuUuid": self._uuid} if hasattr(self._abi.UVM_UNREGISTER_CHANNEL_PARAMS, "gpuUuid") else {}
        self._call("UNREGISTER_CHANNEL", hClient=self._owner["hClient"], hChannel=channel, **gpu)

    def _allocate(self, size: int) -> Run:
        try:
            return self._addresses.allocate(size, HUGE_PAGE_BYTES)
        except OutOfMemory:
            if self._skipped is None:
                raise
        skipped, self._skipped = self._skipped, None
        self._addresses.free(skipped)
        return self._addresses.allocate(size, HUGE_PAGE_BYTES)

    def _free_range_if_any(self, address: int, size: int) -> None:
        with contextlib.suppress(RmError):
            self._free_range(address, size)

    def _free_range(self, address: int, size: int) -> None:
        self._call("FREE", base=address, **({"length": size} if hasattr(self._abi.UVM_FREE_PARAMS, "length") else {}))

    def _call(self, name: str, file: DeviceFile | None = None, /, **members: Any) -> None:
        name = f"UVM_{name}"
        parameters: ctypes.Structure = getattr(self._abi, f"{name}_PARAMS")(**members)
        ioctl(file or self._file, name, getattr(self._abi, name), parameters)
        check(name, parameters.rmStatus, parameters)
