"""The usermode region: the doorbell of all channels, and the timer (usermode_api.c, clc361.h)."""

from __future__ import annotations

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping, Registers
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nvrm.objects import Resource, Site, Subdevice
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.pages import Pages

TOKEN_CHANNEL_MASK = 0xFFF  # NV_VIRTUAL_FUNCTION_DOORBELL_VECTOR
TIMER_SHIFTS = {rm.NVC361_TIME_0: 0, rm.NVC361_TIME_1: 32}


class Usermode(Resource):
    parents = (Subdevice,)
    size = rm.NVC361_NV_USERMODE__SIZE

    def __init__(self, site: Site, params: rm.NV_HOPPER_USERMODE_A_PARAMS | None) -> None:
        super().__init__(site)
        if params and params.bPriv:
            status = nv.NV_ERR_INSUFFICIENT_PERMISSIONS if params.bBar1Mapping else nv.NV_ERR_INVALID_PARAMETER
            raise Failed(status, "only the kernel may have the privileged region (usrmodeConstruct)")

    def map_for_cpu(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        pages = Pages(self.size, shared=True)
        try:
            return pages.map_for_cpu(size, at, offset)
        finally:
            pages.release()

    def expect_plain_stores(self) -> None:
        self.adapter.unseen_doorbells = True
        for channel in self.adapter.channels.values():
            channel.hardware.poll_doorbell()

    def ring(self, token: int) -> None:
        channel = self.adapter.channels.get(token & TOKEN_CHANNEL_MASK)
        if channel and channel.token == token:
            channel.hardware.ring()
        else:
            self.process.host.log.add(f"NVRM: the doorbell ignores {token:#x}, which is no channel's token")


class HopperUsermode(Usermode):
    parameters, parameters_optional = "NV_HOPPER_USERMODE_A_PARAMS", True


class UsermodeRegisters(Registers):
    def __init__(self, mapping: Mapping, usermode: Usermode, start: int) -> None:
        super().__init__(mapping)
        self._usermode = usermode
        self._start = start

    def read32(self, offset: int) -> int:
        stored = super().read32(offset)
        shift = TIMER_SHIFTS.get(self._start + offset)
        return stored if shift is None else timer_nanoseconds() >> shift & 0xFFFFFFFF

    def write32(self, offset: int, value: int) -> None:
        super().write32(offset, value)
        if self._start + offset == rm.NVC361_NOTIFY_CHANNEL_PENDING:
            self._usermode.ring(value)
