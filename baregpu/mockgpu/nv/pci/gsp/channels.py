"""Channels whose memory the driver brings by physical address (_kchannelSendChannelAllocRpc, r570_chan_alloc)."""

import contextlib
from typing import Any

from baregpu.autogen import nv_570
from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.failures import Failure, LaunchError, Xid
from baregpu.mockgpu.nv.pci.gsp import facts
from baregpu.mockgpu.nv.pci.gsp.context import check_context, make_golden_context
from baregpu.mockgpu.nv.pci.gsp.manager import control, manager_of
from baregpu.mockgpu.nv.pci.gsp.spaces import DriverSpace
from baregpu.mockgpu.nv.pci.physical import Aperture, Unreachable
from baregpu.mockgpu.nv.wiring import USERD_BYTES
from baregpu.mockgpu.nvrm import engines, objects
from baregpu.mockgpu.nvrm.channels import NOTIFICATION_BYTES, ComputeObject, CopyObject, GpuChannel
from baregpu.mockgpu.nvrm.faults import FAULT_TYPES, decode_fault
from baregpu.mockgpu.nvrm.gpu import PAGE
from baregpu.mockgpu.nvrm.groups import Group
from baregpu.mockgpu.nvrm.objects import Site
from baregpu.mockgpu.nvrm.spaces import VaSpace
from baregpu.mockgpu.nvrm.status import Failed, put_text

CHANNEL_IDS = range(1, 2048)  # The firmware has the first (r570_fifo).
IDS_PER_USERD_PAGE = 8
INSTANCE_BYTES, RAMFC_BYTES = 0x1000, 0x200
USERD_POINTER_ALIGNMENT = 0x100
APERTURES = {rpc.ADDR_SYSMEM: Aperture.SYSTEM, rpc.ADDR_FBMEM: Aperture.VRAM}
SCOPE_GROUP = 1  # RC_NOTIFIER_SCOPE_TSG
STUBBED_ENGINE = engines.FIRST_COPY + facts.STUBBED_COPY_ENGINE
SOURCE = "(r570_chan_alloc)"


class FirmwareChannel(GpuChannel):
    def __init__(self, site: Site, params: Any) -> None:
        self._manager = manager_of(site.parent)
        self._checked_context: object = False
        super().__init__(site, params)
        self.context_bound = True  # Drivers schedule first, and promote later.
        self._manager.channels[self.id] = self

    def ring(self) -> None:
        """The engine loads the context for the first work, and again after a promotion."""
        context = self._manager.contexts.get(self.group)
        if context is not self._checked_context and self.adapter.card.compute_class in self.classes:
            try:
                check_context(self, golden=False)
            except Failed as failure:
                self._fail(LaunchError(str(failure)))
            self._checked_context = context
        self.hardware.ring()

    def check_userd(self) -> None:
        """Only a channel that runs needs a whole one: tinygrad's golden channel has less."""
        _, address = self._userd
        if address % USERD_BYTES or self._userd_bytes < USERD_BYTES:
            reason = f"the USERD of {self} must have {USERD_BYTES} aligned bytes (kfifoGetUserdSizeAlign)"
            raise Failed(nv.NV_ERR_INVALID_STATE, reason)

    def lose_memory(self, addresses: range) -> None:
        aperture, address = self._userd
        if aperture is Aperture.SYSTEM and address in addresses:
            self.hardware.stop()
            self.hardware.join()

    def destroy(self) -> None:
        """The engine saves its context as the channel leaves."""
        if self._checked_context and not self.hardware.stopped:
            try:
                check_context(self, golden=False)
            except Failed as failure:
                self._fail(LaunchError(f"the channel must be freed before its context: {failure}"))
        super().destroy()
        del self._manager.channels[self.id]

    def _find_space(self, params: Any) -> VaSpace:
        space = super()._find_space(params)
        if not isinstance(space, DriverSpace):
            reason = f"the firmware has no default address space; name one in hVASpace {SOURCE}"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        return space

    def _choose_id(self, params: Any, choices: range = CHANNEL_IDS) -> int:
        """The driver names its choice as a place among pages of USERDs."""
        flags = rm.NVOS04_FLAGS.decode(params.flags)
        if not flags["CHANNEL_USERD_INDEX_PAGE_FIXED"]:
            return super()._choose_id(params, choices)
        if flags["CHANNEL_USERD_INDEX_FIXED"]:
            reason = "USERD_INDEX_FIXED and USERD_INDEX_PAGE_FIXED exclude each other (kfifoChidMgrAllocChid)"
            raise Failed(nv.NV_ERR_INVALID_STATE, reason)
        wanted = flags["CHANNEL_USERD_INDEX_PAGE_VALUE"] * IDS_PER_USERD_PAGE + flags["CHANNEL_USERD_INDEX_VALUE"]
        if wanted not in choices or wanted in self.adapter.channels:
            reason = f"the channel id {wanted} is taken, the firmware's own, or too high (kfifoChidMgrAllocChid)"
            raise Failed(nv.NV_ERR_NO_MEMORY, reason)
        return wanted

    def _take_memory(self, params: Any) -> int:
        memory = self._manager.mmu.memory
        self._instance = self._place("instanceMem", params, INSTANCE_BYTES, PAGE)
        if self._place("ramfcMem", params, RAMFC_BYTES, PAGE) != self._instance:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"ramfcMem must be the start of the instance block {SOURCE}")
        self._place("mthdbufMem", params, facts.METHOD_BUFFER_BYTES, PAGE)
        self._userd = self._place("userdMem", params, 1, USERD_POINTER_ALIGNMENT)
        self._userd_bytes = params.userdMem.size
        for other in self._manager.channels.values():
            if self._instance == other._instance or self._userd == other._userd:
                reason = f"channel {other.id:#x} has the same instance block or USERD {SOURCE}"
                raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        self._error_notifier: tuple[Aperture, int] | None = None
        self._notifier_bytes = params.errorNotifierMem.size
        if params.errorNotifierMem.addressSpace:
            self._error_notifier = self._place("errorNotifierMem", params, NOTIFICATION_BYTES, NOTIFICATION_BYTES)
        memory.write(*self._instance, bytes(INSTANCE_BYTES))
        if self._userd[0] is Aperture.VRAM:  # The CPU clears one in system memory (kfifoSetupUserD).
            memory.write(*self._userd, bytes(min(self._userd_bytes, USERD_BYTES)))
        return memory.host_address(*self._userd, USERD_POINTER_ALIGNMENT)

    def _place(self, name: str, params: Any, size: int, alignment: int) -> tuple[Aperture, int]:
        given = getattr(params, name)
        if given.addressSpace not in APERTURES or given.size < size:
            reason = f"{name} needs an address space, and at least {size:#x} bytes {SOURCE}"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        self._manager.check_memory(name, APERTURES[given.addressSpace], given.base, given.size, alignment)
        return APERTURES[given.addressSpace], given.base

    def _write_notifier(self, offset: int, record: bytes) -> None:
        if self._error_notifier and offset + len(record) <= self._notifier_bytes:
            aperture, address = self._error_notifier
            with contextlib.suppress(Unreachable):  # The bus has logged it.
                self._manager.mmu.memory.write(aperture, address + offset, record)

    def _raise_non_stall(self, engine: int) -> None:
        self._manager.core.transact(self._manager.interrupts.trigger, facts.non_stall_vector(engine))

    def _report(self, failure: Failure) -> None:
        """The driver learns only what firmware could know. The mock's own diagnosis is in the kernel log."""
        manager, engine = self._manager, self.group.engine
        manager.core.counters.faults += 1
        event = gsp.rpc_rc_triggered_v17_02(nv2080EngineType=engine, chid=self.id, exceptType=failure.xid)
        event.scope, text = SCOPE_GROUP, f"{failure.xid.name}: channel {self.id:#010x}"
        if failure.fault and failure.xid is Xid.MMU_FAULT:
            page, name = decode_fault(self, failure.fault)
            event.mmuFaultAddrHi, event.mmuFaultAddrLo = divmod(page, 1 << 32)
            event.mmuFaultType = FAULT_TYPES[name]
            text += f" faulted @ {page:#x}. Fault is of type {name}"
            assert isinstance(self.space, DriverSpace)
            if (miss := self.space.translator.misses.get(failure.fault.address)) and miss.mistake:
                manager.core.transact(manager.core.refuse, "MMU", f"{failure.fault.address:#x}: {miss}")
            manager.event(gsp.NV_VGPU_MSG_EVENT_MMU_FAULT_QUEUED, b"")
        log = gsp.rpc_os_error_log_v17_00(exceptType=failure.xid, runlistId=engines.runlist(engine), chid=self.id)
        put_text(log.errString, text)
        manager.event(gsp.NV_VGPU_MSG_EVENT_OS_ERROR_LOG, bytes(log))
        manager.event(gsp.NV_VGPU_MSG_EVENT_RC_TRIGGERED, bytes(event))


class GraphicsObject(ComputeObject):
    """The first one, of the compute or the 3D class, makes the golden context from which all others start."""

    def __init__(self, site: Site, params: rm.NV_GR_ALLOCATION_PARAMETERS | None) -> None:
        manager = manager_of(site.parent)
        assert isinstance(site.parent, GpuChannel)
        buffers = manager.global_buffers or make_golden_context(site.parent)
        super().__init__(site, params)
        manager.global_buffers = buffers


class FirmwareCopyObject(CopyObject):
    def __init__(self, site: Site, params: rm.NVB0B5_ALLOCATION_PARAMETERS | None) -> None:
        if isinstance(site.parent, GpuChannel) and site.parent.group.engine == STUBBED_ENGINE:
            reason = "this copy engine has no hardware, so it has no class (NV2080_CTRL_CMD_CE_UPDATE_CLASS_DB)"
            raise Failed(nv.NV_ERR_INVALID_CLASS, reason)
        super().__init__(site, params)


@control(
    rpc.NVA06C_CTRL_CMD_INTERNAL_PROMOTE_FAULT_METHOD_BUFFERS,
    rpc.NVA06C_CTRL_INTERNAL_PROMOTE_FAULT_METHOD_BUFFERS_PARAMS,
)
def _promote_method_buffers(group: Group, params: Any) -> None:
    """A group runs without them too: tinygrad promotes none."""
    buffers, source = params.methodBufferMemdesc, "(kchangrpapiConstruct)"
    if params.numValidEntries > len(buffers):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"a group has only {len(buffers)} run queues {source}")
    for buffer in buffers[: params.numValidEntries]:
        if buffer.addressSpace not in APERTURES or buffer.size < facts.METHOD_BUFFER_BYTES:
            reason = f"a method buffer needs an address space, and {facts.METHOD_BUFFER_BYTES:#x} bytes {source}"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        aperture = APERTURES[buffer.addressSpace]
        manager_of(group).check_memory("a method buffer", aperture, buffer.base, buffer.size, PAGE)


@control(rm.NVA06C_CTRL_CMD_GPFIFO_SCHEDULE, nv_570.NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS)
@control(rm.NVA06F_CTRL_CMD_GPFIFO_SCHEDULE, nv_570.NVA06F_CTRL_GPFIFO_SCHEDULE_PARAMS)
def _schedule(target: Group | FirmwareChannel, params: Any) -> None:
    for channel in target.channels if isinstance(target, Group) else [target]:
        assert isinstance(channel, FirmwareChannel)
        channel.check_userd()
    objects.CONTROLS[rm.NVA06F_CTRL_CMD_GPFIFO_SCHEDULE](target, params)


@control(rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN, rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS)
def _get_token(channel: FirmwareChannel, params: rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS) -> None:
    """The firmware gives the token for its own doorbell, without the runlist (kfifoGenerateWorkSubmitTokenHal)."""
    params.workSubmitToken = channel.id
