"""Channel groups and their context shares (kernel_channel_group_api.c, kernel_ctxshare.c)."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.failures import Failure
from baregpu.mockgpu.nv.wiring import Context
from baregpu.mockgpu.nvrm import engines
from baregpu.mockgpu.nvrm.objects import Device, Resource, Site
from baregpu.mockgpu.nvrm.spaces import VaSpace, space_or_default
from baregpu.mockgpu.nvrm.status import Failed

if TYPE_CHECKING:
    from baregpu.mockgpu.nvrm.channels import GpuChannel

SUBCONTEXTS = 64
SYNC, ASYNC, SPECIFIED, ASYNC_PREFER_LOWER = range(4)  # NV_CTXSHARE_ALLOCATION_FLAGS_SUBCONTEXT_*


class Group(Resource):
    parents = (Device,)
    parameters = "NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS"
    interfaces = (0xA06C,)

    def __init__(self, site: Site, params: rm.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS) -> None:
        super().__init__(site)
        self.engine = params.engineType
        if self.engine not in engines.engines(self.adapter.card):
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"the GPU has no engine {self.engine} (kchangrpapiConstruct)")
        self.space: VaSpace | None = None
        if params.hVASpace or self.device.va_mode != rm.NV_DEVICE_ALLOCATION_VAMODE_MULTIPLE_VASPACES:
            self.space = space_or_default(self, params.hVASpace)
        self.error_handle = params.hObjectError
        self.context = Context() if self.engine == engines.GRAPHICS else None
        self.subcontexts: set[int] = set()
        self.channels: list[GpuChannel] = []
        self.failure: Failure | None = None
        self.failure_lock = threading.RLock()
        """Guards `channels` and `failure`. A failing channel takes only this, so the others' holders may join it."""


class ContextShare(Resource):
    parents = (Group,)
    parameters = "NV_CTXSHARE_ALLOCATION_PARAMETERS"

    def __init__(self, site: Site, params: rm.NV_CTXSHARE_ALLOCATION_PARAMETERS) -> None:
        super().__init__(site)
        assert isinstance(site.parent, Group)
        self.group = site.parent
        self.space = space_or_default(self, params.hVASpace)
        check_page_directory(self.space)
        choices = {
            SYNC: range(1),
            ASYNC: range(SUBCONTEXTS)[::-1],
            SPECIFIED: range(SUBCONTEXTS)[params.subctxId : params.subctxId + 1],
            ASYNC_PREFER_LOWER: range(1, SUBCONTEXTS),
        }.get(params.flags)
        if choices is None:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"unknown flags {params.flags:#x} (kctxshareInitCommon)")
        free = [choice for choice in choices if choice not in self.group.subcontexts]
        if not free:
            raise Failed(nv.NV_ERR_NO_MEMORY, "the group has no such subcontext left (kctxshareInitCommon)")
        self._subcontext = params.subctxId = free[0]
        self.group.subcontexts.add(self._subcontext)

    def destroy(self) -> None:
        self.group.subcontexts.remove(self._subcontext)


def check_page_directory(space: VaSpace) -> None:
    if not space.has_page_directory:
        reason = f"{space} has no page directory: {space.directory_source} must come first (kctxshareInitCommon)"
        raise Failed(nv.NV_ERR_INVALID_STATE, reason)
