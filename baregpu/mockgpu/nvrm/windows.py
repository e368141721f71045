"""Mappings for the CPU: an ioctl leaves a context in a file, and mmap on that file uses it (mapping_cpu.c)."""

from __future__ import annotations

import errno
import itertools
from typing import NamedTuple

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import CpuAddress, align_up, format_bytes
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.nvrm.gpu import PAGE
from baregpu.mockgpu.nvrm.memory import DriverPages, Memory
from baregpu.mockgpu.nvrm.objects import Client, Device, Resource, Subdevice
from baregpu.mockgpu.nvrm.process import Adapter
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.nvrm.usermode import Usermode


class Window(NamedTuple):
    """nv_alloc_mapping_context_t, in whole pages."""

    owner: Resource
    pages: DriverPages | Usermode
    offset: int
    size: int

    @property
    def adapter(self) -> Adapter | None:
        """Whose node maps it. For system memory that is the control node."""
        return self.owner.adapter if isinstance(self.pages, Usermode) or self.pages.in_vram else None

    def open(self) -> int:
        """Take its room in the BAR. The result is what the caller names it by."""
        base = self.owner.adapter.gpu.bar1.start
        if not isinstance(self.owner, Memory):
            return base
        if adapter := self.adapter:
            if self.size > (free := adapter.card.bar_bytes - adapter.bar1_used):
                reason = f"{format_bytes(self.size)} of BAR1 asked, {format_bytes(free)} free (kbusMapFbAperture)"
                raise Failed(nv.NV_ERR_NO_MEMORY, reason)
            adapter.bar1_used += self.size
        address = next(each for each in itertools.count(base, PAGE) if each not in self.owner.windows)
        self.owner.windows[address] = self.size
        return address

    def map(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        if offset:
            raise Refusal(errno.EINVAL, "the offset must be zero (nvidia_mmap_helper)")
        if self.owner.client.objects.get(self.owner.handle) is not self.owner:
            raise Refusal(errno.EINVAL, f"{self.owner} was freed; the mock does not model mapping it after that")
        if self.adapter and size != self.size:
            raise Refusal(errno.ENXIO, f"exactly {self.size} bytes must be mapped, not {size} (nvidia_mmap_helper)")
        if self.offset + size > self.pages.size:
            raise Refusal(errno.ERANGE, f"{size} bytes are more than the memory has (nvidia_mmap_helper)")
        return self.pages.map_for_cpu(self.offset, size, at)


def plan_window(client: Client, args: rm.NVOS33_PARAMETERS) -> Window:
    owner = client.lookup(args.hMemory)
    _check_device(client, args.hDevice, owner)
    pages = owner.backing if isinstance(owner, Memory) else owner
    if not isinstance(pages, DriverPages | Usermode):
        raise Failed(nv.NV_ERR_NOT_SUPPORTED, f"{owner} cannot be mapped (memMap)")
    if args.offset >= pages.size:
        raise Failed(nv.NV_ERR_INVALID_BASE, f"the offset lies beyond its {pages.size} bytes (memMap)")
    if not args.length or args.offset + args.length > pages.size:
        raise Failed(nv.NV_ERR_INVALID_LIMIT, f"the length is zero, or ends beyond its {pages.size} bytes (memMap)")
    start = args.offset - args.offset % PAGE
    return Window(owner, pages, start, align_up(args.offset + args.length, PAGE) - start)


def close_window(client: Client, args: rm.NVOS34_PARAMETERS) -> None:
    owner = client.lookup(args.hMemory)
    _check_device(client, args.hDevice, owner)
    if isinstance(owner, Usermode):
        return
    if not isinstance(owner, Memory) or args.pLinearAddress not in owner.windows:
        reason = f"{owner} has no mapping that RM named {args.pLinearAddress:#x} (refFindCpuMapping)"
        raise Failed(nv.NV_ERR_OBJECT_NOT_FOUND, reason)
    owner.unmap_window(args.pLinearAddress)


def _check_device(client: Client, handle: int, owner: Resource) -> None:
    device = client.lookup(handle)
    if not isinstance(device, Device | Subdevice) or owner is client or device.adapter is not owner.adapter:
        raise Failed(nv.NV_ERR_INVALID_OBJECT_PARENT, f"{device} is not the device of {owner} (serverMap_Prologue)")
