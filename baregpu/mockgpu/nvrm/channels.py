"""Channels and their engine objects (kernel_channel.c, channel_descendant.c). The hardware is in mockgpu.nv."""

from __future__ import annotations

import ctypes
from typing import Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.channel import Channel
from baregpu.mockgpu.nv.failures import Failure, explain
from baregpu.mockgpu.nv.wiring import USERD_BYTES, Wiring
from baregpu.mockgpu.nvrm import engines, events
from baregpu.mockgpu.nvrm.groups import ContextShare, Group, check_page_directory
from baregpu.mockgpu.nvrm.memory import Backing, DescribedMemory, Memory
from baregpu.mockgpu.nvrm.objects import Device, Resource, Site, class_name
from baregpu.mockgpu.nvrm.spaces import VaSpace
from baregpu.mockgpu.nvrm.status import Failed, not_modelled

CHANNEL_IDS = range(8, 512)  # RM and UVM have the first few.
GPFIFO_ENTRY_BYTES = 8
TOKEN_RUNLIST_SHIFT = 16
TOKEN_RUNLIST_DOORBELL = 1 << 30  # kfifoGenerateWorkSubmitTokenHal_GB202
PREEMPTION_SECONDS = 0.25  # Much less than RM waits, so that a test of an endless kernel is quick.
NOTIFIED = 0xFFFF
NOTIFICATION_BYTES = 16


class GpuChannel(Resource):
    """A channel as the kernel driver has it. The firmware's differs in its id, its memory and whom it tells."""

    parents = (Device, Group)
    parameters = "NV_CHANNEL_ALLOC_PARAMS"
    interfaces = (0x906F, 0xA06F, 0xC36F)

    def __init__(self, site: Site, params: Any) -> None:
        super().__init__(site)
        adapter, process = self.adapter, self.process
        self.share = params.hContextShare
        self.group = group = self._find_group(params)
        self.space = self._find_space(params)
        self._check_gpfifo(params.gpFifoOffset, params.gpFifoEntries)
        self.id = params.cid = free_id = self._choose_id(params)
        self._notifier: Backing | None = None
        self._held: set[Backing] = set()
        userd_host_address = self._take_memory(params)
        self.token = engines.runlist(group.engine) << TOKEN_RUNLIST_SHIFT | free_id
        if adapter.card.compute_capability >= (12, 0):
            self.token |= TOKEN_RUNLIST_DOORBELL
        self.token_notifier = rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_WORK_SUBMIT_TOKEN
        self.on_runlist = False
        self.context_bound = False
        """UVM has mapped the buffers of its context."""
        self.classes: list[int] = []
        self.copy_engine = group.engine

        self.hardware = Channel(
            Wiring(
                name=f"channel {free_id:#x}",
                card=adapter.card,
                space=self.space.tables.space,
                fabric=process.host.fabric,
                gpfifo_address=params.gpFifoOffset,
                gpfifo_entries=params.gpFifoEntries,
                userd_host_address=userd_host_address,
                classes=self.classes,
                context=group.context,
                interrupt=self._interrupt,
                on_failure=self._fail,
            )
        )
        if adapter.unseen_doorbells:
            self.hardware.poll_doorbell()
        for backing in self._held:
            backing.users[self] = self._halt
        adapter.channels = {**adapter.channels, free_id: self}
        with group.failure_lock:
            group.channels.append(self)

    def notify(self, index: int, info32: int, info16: int = 0) -> None:
        """Fill an NvNotification, its status last (notifyFillNvNotification)."""
        with self.group.failure_lock:
            record = rm.NvNotification(info32=info32, info16=info16)
            record.timeStamp = rm.NvNotification_timeStamp.from_buffer_copy(ctypes.c_uint64(timer_nanoseconds()))
            for record.status in (0, NOTIFIED):
                self._write_notifier(index * NOTIFICATION_BYTES, bytes(record))

    def remove(self, error: int = rm.ROBUST_CHANNEL_PREEMPTIVE_REMOVAL) -> None:
        """Take it off the hardware for good (kchannelCtrlCmdStopChannel)."""
        self._preempt()
        if not self.group.failure:
            self.notify(rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_ERROR, error, self.group.engine)

    def destroy(self) -> None:
        self._halt()
        with self.group.failure_lock:
            self.group.channels.remove(self)
        self.adapter.channels = {key: each for key, each in self.adapter.channels.items() if each is not self}
        for backing in self._held:
            backing.put(self)

    def _choose_id(self, params: Any, choices: range = CHANNEL_IDS) -> int:
        for choice in choices:
            if choice not in self.adapter.channels:
                return choice
        raise Failed(nv.NV_ERR_NO_MEMORY, f"all {len(choices)} channels are in use (kfifoChidMgrAllocChid)")

    def _take_memory(self, params: Any) -> int:
        """Find what the parameters name, and give the host address of USERD."""
        userd, offset = self._find_userd(params)
        self._notifier = self._find_notifier(params.hObjectError or self.group.error_handle)
        self._held = {userd, self._notifier or userd}
        userd.write(offset, bytes(USERD_BYTES))  # kfifoSetupUserD
        return userd.address + offset

    def _write_notifier(self, offset: int, record: bytes) -> None:
        if self._notifier and offset + len(record) <= self._notifier.size:
            self._notifier.write(offset, record)

    def _preempt(self) -> None:
        """A waiting channel leaves at once. A kernel runs on, until it ends or RM loses patience and kills it."""
        self.hardware.stopped = True
        self.hardware.wake()
        self.hardware.join(PREEMPTION_SECONDS)
        self.hardware.stop()
        self.hardware.join()

    def _halt(self) -> None:
        self._preempt()
        with self.group.failure_lock:
            self._notifier = None

    def _interrupt(self, number: int | None) -> None:
        """The host's own interrupts are reported as those of its runlist's engine (intr.c)."""
        copies = number == self.adapter.card.copy_class
        self._raise_non_stall(self.copy_engine if copies else self.group.engine)

    def _raise_non_stall(self, engine: int) -> None:
        events.raise_non_stall(self.adapter, engine)

    def _fail(self, error: Exception) -> None:
        """Robust-channel recovery, which takes the whole group down (krcErrorSetNotifier)."""
        host, group = self.process.host, self.group
        failure = explain(error, host.buffers)
        with group.failure_lock:
            if group.failure:
                return
            group.failure = failure
            place = self.adapter.gpu.pci_address.removesuffix(".0")
            host.log.add(f"NVRM: Xid (PCI:{place}): {failure.xid:d}, channel {self.id:#x}: {failure.text}")
            for channel in group.channels:
                channel.hardware.stop()
            for channel in group.channels:
                channel.notify(rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_ERROR, failure.xid, group.engine)
        self._report(failure)

    def _report(self, failure: Failure) -> None:
        events.notify_subdevices(self.adapter, rm.NV2080_NOTIFIERS_RC_ERROR, failure.xid)

    def _find_group(self, params: Any) -> Group:
        if not isinstance(self.parent, Group):
            if self.share:
                raise _invalid("a channel without a group can have no context share")
            own = rm.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS(hVASpace=params.hVASpace, engineType=params.engineType)
            group = Group(Site(self.device, 0, rm.KEPLER_CHANNEL_GROUP_A), own)
            self.needs = group.needs
            return group
        if params.hVASpace:
            raise _invalid("hVASpace must be zero, since the group or the context share has the address space")
        if params.engineType not in (rm.NV2080_ENGINE_TYPE_NULL, self.parent.engine):
            raise _invalid(f"the engine {params.engineType} is not the group's, {self.parent.engine}")
        if any(bool(other.share) != bool(self.share) for other in self.parent.channels):
            raise _invalid("either all channels of a group have a context share, or none has")
        return self.parent

    def _find_space(self, params: Any) -> VaSpace:
        if self.share:
            share = self.client.find(self.share, ContextShare)
            if share.group is not self.group:
                raise Failed(nv.NV_ERR_INVALID_OBJECT_PARENT, f"{share} is another group's (kchannelConstruct)")
            self.needs.append(share)
            return share.space
        if not self.group.space:
            raise _invalid("neither a context share nor the group gives it an address space")
        check_page_directory(self.group.space)
        return self.group.space

    def _check_gpfifo(self, address: int, entries: int) -> None:
        """Hardware holds the address without its low bits, and the size as a logarithm."""
        if entries < 2 or entries & (entries - 1):
            reason = f"gpFifoEntries is {entries}, which is no power of two (GP_BASE_HI in dev_pbdma.ref)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
        too_high = address + entries * GPFIFO_ENTRY_BYTES > self.adapter.gpu.channel_address_limit
        if address % GPFIFO_ENTRY_BYTES or too_high:
            reason = f"the GPFIFO at {address:#x} is misaligned, or too high (GP_BASE in dev_pbdma.ref)"
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)

    def _find_userd(self, params: Any) -> tuple[Backing, int]:
        if not params.hUserdMemory[0]:
            raise not_modelled("a USERD that RM allocates; name memory in hUserdMemory[0]")
        memory = self.client.find(params.hUserdMemory[0], Memory, nv.NV_ERR_OBJECT_NOT_FOUND)
        offset = params.userdOffset[0]
        if offset % USERD_BYTES or offset + USERD_BYTES > memory.backing.size:
            reason = (
                f"USERD needs {USERD_BYTES} aligned bytes of {memory}, not {offset:#x} (kchannelCreateUserdMemDesc)"
            )
            raise Failed(nv.NV_ERR_INVALID_ADDRESS if offset % USERD_BYTES else nv.NV_ERR_INVALID_ARGUMENT, reason)
        if isinstance(memory, DescribedMemory):
            self.needs.append(memory)
        return memory.backing, offset

    def _find_notifier(self, handle: int) -> Backing | None:
        if not handle:
            return None
        memory = self.client.objects.get(handle)
        if not isinstance(memory, Memory):
            raise Failed(nv.NV_ERR_INVALID_STATE, f"the error notifier {handle:#x} is no memory (kchannelConstruct)")
        _ = memory.backing.address  # Make its pages now, and not on the thread of a channel that fails.
        return memory.backing


class EngineObject(Resource):
    parents = (GpuChannel,)
    parameters_optional = True

    def __init__(self, site: Site, engine: int) -> None:
        super().__init__(site)
        assert isinstance(site.parent, GpuChannel)
        self.channel, self.engine = site.parent, engine
        if engine not in engines.engines(self.adapter.card):
            raise Failed(nv.NV_ERR_INVALID_CLASS, f"the GPU has no engine {engine} (chandesConstruct)")
        own = self.channel.group.engine
        if engines.runlist(engine) != engines.runlist(own) or (engine == engines.GRAPHICS and own != engine):
            what = f"{class_name(site.number)} is for the engine {engine}"
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{what}, off the runlist of the channel's {own} (kfifoRunlistSetId)")
        self.channel.on_runlist = True
        self.channel.classes.append(site.number)

    def destroy(self) -> None:
        self.channel.classes.remove(self.number)


class ComputeObject(EngineObject):
    parameters = "NV_GR_ALLOCATION_PARAMETERS"

    def __init__(self, site: Site, params: rm.NV_GR_ALLOCATION_PARAMETERS | None) -> None:
        super().__init__(site, engines.GRAPHICS)


class CopyObject(EngineObject):
    parameters = "NVB0B5_ALLOCATION_PARAMETERS"

    def __init__(self, site: Site, params: rm.NVB0B5_ALLOCATION_PARAMETERS | None) -> None:
        """Version 0 numbers the copy engines from zero. Without parameters it is the first, a GRCE."""
        params = params or rm.NVB0B5_ALLOCATION_PARAMETERS()
        engine = params.engineType + (0 if params.version else engines.FIRST_COPY)
        if params.version > rm.NVB0B5_ALLOCATION_PARAMETERS_VERSION_1 or engine < engines.FIRST_COPY:
            raise Failed(
                nv.NV_ERR_INVALID_CLASS, "the parameters name no copy engine (kceGetEngineDescFromAllocParams)"
            )
        super().__init__(site, engine)
        self.channel.copy_engine = engine


def _invalid(reason: str) -> Failed:
    return Failed(nv.NV_ERR_INVALID_ARGUMENT, f"{reason} (kchannelConstruct)")
