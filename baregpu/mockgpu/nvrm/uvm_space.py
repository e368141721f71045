"""The address space of a UVM file, which all its GPUs share (uvm_va_space.c, uvm_map_external.c)."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

from baregpu.autogen import nv_status as nv
from baregpu.autogen import nv_uvm as uvm
from baregpu.core.units import align_up
from baregpu.mockgpu.nvrm import engines
from baregpu.mockgpu.nvrm.channels import GpuChannel
from baregpu.mockgpu.nvrm.gpu import HUGE_PAGE, PAGE, Link, peer_link
from baregpu.mockgpu.nvrm.groups import Group
from baregpu.mockgpu.nvrm.memory import Backing, Memory
from baregpu.mockgpu.nvrm.process import Adapter, Process
from baregpu.mockgpu.nvrm.scheduling import CONTEXT_BYTES
from baregpu.mockgpu.nvrm.spaces import VaSpace
from baregpu.mockgpu.nvrm.status import Failed

CPU_ADDRESS_BITS = 48


@dataclass(eq=False, slots=True)
class Range:
    start: int
    end: int
    group: Group | None = None
    """Whose context buffers lie here. Without one it is an external range."""


class Registration(NamedTuple):
    channel: GpuChannel
    context: Range | None


class UvmSpace:
    def __init__(self, process: Process, flags: int) -> None:
        self.flags = flags
        self.needs_mm = not flags & uvm.UVM_INIT_FLAGS_MULTI_PROCESS_SHARING_MODE
        self._process = process
        self._mm_held = self._shut_down = False
        self._gpus: dict[bytes, Adapter] = {}
        self._spaces: dict[Adapter, VaSpace] = {}
        self._pcie_peers: set[frozenset[Adapter]] = set()
        self._ranges: list[Range] = []
        self._channels: dict[tuple[int, int], Registration] = {}

    def hold_mm(self) -> None:
        if self._mm_held:
            status = nv.NV_ERR_PAGE_TABLE_NOT_AVAIL if self._shut_down else nv.NV_ERR_INVALID_STATE
            raise Failed(status, "it has been called before (uvm_api_mm_initialize)")
        self._mm_held = True

    def shut_down(self) -> None:
        """The file that held the mm was closed (uvm_va_space_mm_shutdown)."""
        self._shut_down = True
        for key in list(self._channels):
            self._drop_channel(key)

    def release(self) -> None:
        for adapter in list(self._spaces):
            self._drop_space(adapter)

    def register_gpu(self, args: uvm.UVM_REGISTER_GPU_PARAMS) -> None:
        uuid = bytes(args.gpu_uuid)
        adapter = next((each for gpu, each in self._process.adapters.items() if gpu.uuid == uuid), None)
        if not adapter:
            raise Failed(nv.NV_ERR_GPU_UUID_NOT_FOUND, f"no GPU has the UUID {uuid.hex()} (nvUvmInterfaceRegisterGpu)")
        if uuid in self._gpus:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "the GPU is already registered (uvm_va_space_register_gpu)")
        self._gpus[uuid] = adapter
        args.numaEnabled, args.numaNodeId = False, -1

    def unregister_gpu(self, args: uvm.UVM_UNREGISTER_GPU_PARAMS) -> None:
        adapter = self._gpu(args.gpu_uuid)
        if adapter in self._spaces:
            self._drop_space(adapter)
        for space in self._spaces.values():
            space.tables.unmap_if(lambda backing: backing.adapter is adapter)
        self._pcie_peers = {pair for pair in self._pcie_peers if adapter not in pair}
        del self._gpus[adapter.gpu.uuid]

    def register_space(self, args: uvm.UVM_REGISTER_GPU_VASPACE_PARAMS) -> None:
        adapter = self._gpu(args.gpuUuid)
        if self._shut_down or (self.needs_mm and not self._mm_held):
            reason = "a second file must take UVM_MM_INITIALIZE, and stay open (uvm_va_space_register_gpu_va_space)"
            raise Failed(nv.NV_ERR_PAGE_TABLE_NOT_AVAIL, reason)
        space = self._process.client(args.hClient).find(args.hVaSpace, VaSpace, nv.NV_ERR_INVALID_OBJECT)
        if space.adapter is not adapter:
            raise Failed(nv.NV_ERR_OTHER_DEVICE_FOUND, f"{space} is another GPU's (nvGpuOpsDupAddressSpace)")
        if not space.external:
            raise Failed(nv.NV_ERR_INVALID_FLAGS, f"{space} is not externally owned (nvGpuOpsDupAddressSpace)")
        if adapter in self._spaces or space.has_page_directory:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "the GPU or its space is already registered (check_gpu_va_space)")
        self._spaces[adapter], space.has_page_directory = space, True

    def unregister_space(self, args: uvm.UVM_UNREGISTER_GPU_VASPACE_PARAMS) -> None:
        self._drop_space(self._space(args.gpuUuid).adapter)

    def register_channel(self, args: uvm.UVM_REGISTER_CHANNEL_PARAMS) -> None:
        space, key = self._space(args.gpuUuid), (args.hClient, args.hChannel)
        channel = self._process.client(args.hClient).find(args.hChannel, GpuChannel)
        if self._shut_down:
            raise Failed(nv.NV_ERR_INVALID_STATE, "the file that held the mm is closed (uvm_user_channel.c)")
        if channel.space is not space:
            raise Failed(nv.NV_ERR_INVALID_CHANNEL, f"{channel} is in another address space (nvGpuOpsVerifyChannel)")
        if key in self._channels:
            raise Failed(nv.NV_ERR_INVALID_CHANNEL, "a channel with this handle is registered (uvm_user_channel.c)")
        context = self._place_context(channel.group, args) if channel.group.engine == engines.GRAPHICS else None
        self._channels[key], channel.context_bound = Registration(channel, context), True

    def unregister_channel(self, args: Any) -> None:
        if (args.hClient, args.hChannel) not in self._channels:
            raise Failed(nv.NV_ERR_INVALID_CHANNEL, "the channel is not registered (uvm_unregister_channel)")
        self._drop_channel((args.hClient, args.hChannel))

    def enable_peer_access(self, args: uvm.UVM_ENABLE_PEER_ACCESS_PARAMS) -> None:
        first, second = self._gpu(args.gpuUuidA), self._gpu(args.gpuUuidB)
        link, pair = self._link(first, second), frozenset((first, second))
        if first is second or pair in self._pcie_peers:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "the GPUs are one, or peers already (uvm_api_enable_peer_access)")
        if link is None:
            raise Failed(nv.NV_ERR_NOT_SUPPORTED, "the GPUs cannot be peers (parent_peers_init)")
        if link is Link.NVLINK:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "it is for peers over PCIe (uvm_gpu_retain_pcie_peer_access)")
        self._pcie_peers.add(pair)

    def disable_peer_access(self, args: uvm.UVM_DISABLE_PEER_ACCESS_PARAMS) -> None:
        pair = frozenset((self._gpu(args.gpuUuidA), self._gpu(args.gpuUuidB)))
        if pair not in self._pcie_peers:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "the GPUs are no peers over PCIe (uvm_api_disable_peer_access)")
        self._pcie_peers.remove(pair)
        for adapter in pair & self._spaces.keys():
            (other,) = pair - {adapter}
            self._spaces[adapter].tables.unmap_vram_of(other)

    def create_range(self, args: uvm.UVM_CREATE_EXTERNAL_RANGE_PARAMS) -> None:
        start, end = _whole_pages(args)
        if taken := self._overlapping(start, end):
            reason = f"it overlaps the range from {taken[0].start:#x} to {taken[0].end:#x} (uvm_range_tree_add)"
            raise Failed(nv.NV_ERR_UVM_ADDRESS_IN_USE, reason)
        bisect.insort(self._ranges, Range(start, end), key=lambda each: each.start)
        self._process.user.allocated(start, end - start, "UVM range")

    def validate_range(self, args: uvm.UVM_VALIDATE_VA_RANGE_PARAMS) -> None:
        self._exactly(args.base, args.length)

    def free_range(self, args: Any) -> None:
        found = self._exactly(args.base, getattr(args, "length", None))
        for space in self._spaces.values():
            space.tables.unmap(found.start, found.end)
        self._ranges.remove(found)
        self._process.user.freed(found.start, found.end - found.start)

    def map(self, args: uvm.UVM_MAP_EXTERNAL_ALLOCATION_PARAMS) -> None:
        """Pages of any size may be mapped in smaller pieces, down to 4 KiB."""
        start, end = self._inside_a_range(args)
        if not 0 < args.gpuAttributesCount <= len(args.perGpuAttributes):
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "gpuAttributesCount is out of range (uvm_map_external_allocation)")
        backing = self._process.client(args.hClient).find(args.hMemory, Memory).backing
        if args.offset % PAGE:
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, "the offset is misaligned (uvm_map_external_allocation_on_gpu)")
        if args.offset + args.length > backing.size:
            reason = f"the memory has only {backing.size} bytes (uvm_va_range_map_rm_allocation)"
            raise Failed(nv.NV_ERR_INVALID_OFFSET, reason)
        attributes = args.perGpuAttributes[: args.gpuAttributesCount]
        for space, each in [(self._check_mapping(each, backing, end), each) for each in attributes]:
            space.tables.unmap(start, end)
            read_only = each.gpuMappingType == uvm.UvmGpuMappingTypeReadOnly
            space.tables.map(start, args.length, backing, args.offset, read_only=read_only)

    def unmap(self, args: uvm.UVM_UNMAP_EXTERNAL_PARAMS) -> None:
        start, end = self._inside_a_range(args)
        if space := self._spaces.get(self._gpu(args.gpuUuid)):
            space.tables.unmap(start, end)

    def _gpu(self, uuid: uvm.NvUuid) -> Adapter:
        if bytes(uuid) not in self._gpus:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "UVM_REGISTER_GPU must come first (uvm_va_space_get_gpu_by_uuid)")
        return self._gpus[bytes(uuid)]

    def _link(self, first: Adapter, second: Adapter) -> Link | None:
        return peer_link(first.card, second.card, self._process.options)

    def _space(self, uuid: uvm.NvUuid) -> VaSpace:
        if (adapter := self._gpu(uuid)) not in self._spaces:
            raise Failed(nv.NV_ERR_INVALID_DEVICE, "UVM_REGISTER_GPU_VASPACE must come first (uvm_va_space.c)")
        return self._spaces[adapter]

    def _check_mapping(self, attributes: uvm.UvmGpuMappingAttributes, backing: Backing, end: int) -> VaSpace:
        mapping, caching = attributes.gpuMappingType, attributes.gpuCachingType
        if mapping >= uvm.UvmGpuMappingTypeCount or caching >= uvm.UvmGpuCachingTypeCount:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "unknown mapping or caching type (uvm_map_external_allocation)")
        space = self._space(attributes.gpuUuid)
        gpu = space.adapter.gpu
        if end > 1 << (gpu.address_bits if gpu.hopper_or_later else CPU_ADDRESS_BITS) - 1:
            raise Failed(nv.NV_ERR_OUT_OF_RANGE, f"{end:#x} is not a canonical address (uvm_gpu_can_address)")
        owner, pair = backing.adapter, frozenset((backing.adapter, space.adapter))
        # Registering two GPUs makes them peers if NVLink joins them (uvm_va_space.c).
        near = owner is space.adapter or pair in self._pcie_peers or self._link(owner, space.adapter) is Link.NVLINK
        if owner.gpu.uuid not in self._gpus or (backing.in_vram and not near):
            reason = "the memory's GPU is not registered, or is no peer of this one (set_ext_gpu_map_location)"
            raise Failed(nv.NV_ERR_INVALID_DEVICE, reason)
        return space

    def _overlapping(self, start: int, end: int) -> list[Range]:
        first = bisect.bisect_right(self._ranges, start, key=lambda each: each.end)
        return self._ranges[first : bisect.bisect_left(self._ranges, end, key=lambda each: each.start)]

    def _exactly(self, start: int, length: int | None) -> Range:
        for found in self._overlapping(start, start + 1):
            if found.start == start and length in (None, found.end - start) and not found.group:
                return found
        raise Failed(nv.NV_ERR_INVALID_ADDRESS, f"no external range has exactly these bounds at {start:#x} (uvm_free)")

    def _inside_a_range(self, args: Any) -> tuple[int, int]:
        start, end = _whole_pages(args)
        if not any(end <= found.end and not found.group for found in self._overlapping(start, start + 1)):
            reason = f"no range of UVM_CREATE_EXTERNAL_RANGE holds {start:#x} to {end:#x} (uvm_map_external.c)"
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, reason)
        return start, end

    def _place_context(self, group: Group, args: uvm.UVM_REGISTER_CHANNEL_PARAMS) -> Range:
        """The channels of a group share its buffers, which go into the first gap that the caller offers."""
        start, end = _whole_pages(args)
        if end > group.adapter.gpu.channel_address_limit:
            raise Failed(
                nv.NV_ERR_OUT_OF_RANGE, f"{end:#x} is too high for a context (uvm_register_channel_under_write)"
            )
        for channel, context in self._channels.values():
            if channel.group is group and context:
                return context
        start = align_up(start, HUGE_PAGE)
        while taken := self._overlapping(start, start + CONTEXT_BYTES):
            start = align_up(taken[-1].end, HUGE_PAGE)
        if start + CONTEXT_BYTES > end:
            reason = f"the range has no {CONTEXT_BYTES} free bytes for the context's buffers (create_va_range)"
            raise Failed(nv.NV_ERR_INVALID_ADDRESS, reason)
        context = Range(start, start + CONTEXT_BYTES, group)
        bisect.insort(self._ranges, context, key=lambda each: each.start)
        return context

    def _drop_channel(self, key: tuple[int, int]) -> None:
        channel, context = self._channels.pop(key)
        channel.remove()
        channel.context_bound = False
        if context and not any(other.context is context for other in self._channels.values()):
            self._ranges.remove(context)

    def _drop_space(self, adapter: Adapter) -> None:
        space = self._spaces.pop(adapter)
        for key in [key for key, each in self._channels.items() if each.channel.space is space]:
            self._drop_channel(key)
        space.tables.unmap_if(lambda backing: True)
        space.has_page_directory = False


def _whole_pages(args: Any) -> tuple[int, int]:
    if not args.base or not args.length or (args.base | args.length) % PAGE or args.base + args.length >= 1 << 64:
        reason = f"{args.length} bytes at {args.base:#x} are not whole pages of 4 KiB (uvm_api_range_invalid_4k)"
        raise Failed(nv.NV_ERR_INVALID_ADDRESS, reason)
    return args.base, args.base + args.length
