"""The controls that start, pause and stop channels (kernel_channel.c, kernel_channel_group_api.c)."""

from typing import Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nvrm import engines
from baregpu.mockgpu.nvrm.channels import NOTIFICATION_BYTES, EngineObject, GpuChannel
from baregpu.mockgpu.nvrm.groups import Group
from baregpu.mockgpu.nvrm.objects import Device, Subdevice, control
from baregpu.mockgpu.nvrm.status import Failed, not_modelled

CONTEXT_BYTES = 16 << 20
"""The buffers of a compute context. A real card's size depends on the chip and on the preemption mode."""
UINT32_BYTES = 4


def _members(target: Group | GpuChannel) -> list[GpuChannel]:
    return target.channels if isinstance(target, Group) else [target]


@control(rm.NVA06C_CTRL_CMD_GPFIFO_SCHEDULE, rm.NVA06F_CTRL_CMD_GPFIFO_SCHEDULE)
def _schedule(target: Group | GpuChannel, params: Any) -> None:
    for channel in _members(target):
        if channel.space.external and channel.group.engine == engines.GRAPHICS and not channel.context_bound:
            reason = f"UVM_REGISTER_CHANNEL must come first for {channel} (kchannelIsSchedulable)"
            raise Failed(nv.NV_ERR_INVALID_STATE, reason)
    for channel in _members(target):
        channel.on_runlist = True
        if not params.bEnable:
            channel.hardware.disable()
        elif not params.bSkipSubmit and not getattr(params, "bSkipEnable", False):
            channel.hardware.enable()


@control(rm.NVA06C_CTRL_CMD_BIND, rm.NVA06F_CTRL_CMD_BIND)
def _bind(target: Group | GpuChannel, params: rm.NVA06F_CTRL_BIND_PARAMS) -> None:
    for channel in _members(target):
        if params.engineType != channel.group.engine:
            reason = f"the engine {params.engineType} is not the group's, {channel.group.engine} (kfifoRunlistSetId)"
            raise Failed(nv.NV_ERR_INVALID_STATE, reason)
        channel.on_runlist = True


@control(rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN)
def _get_token(channel: GpuChannel, params: rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS) -> None:
    if not channel.on_runlist and channel.adapter.card.compute_capability < (12, 0):
        reason = "the channel has no runlist: give it an object, or bind it (kfifoGenerateWorkSubmitTokenHal_GA100)"
        raise Failed(nv.NV_ERR_INVALID_STATE, reason)
    params.workSubmitToken = channel.token
    channel.notify(channel.token_notifier, channel.token)


@control(rm.NVC36F_CTRL_CMD_GPFIFO_SET_WORK_SUBMIT_TOKEN_NOTIF_INDEX)
def _set_token_notifier(channel: GpuChannel, params: Any) -> None:
    if params.index == rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_ERROR:
        reason = (
            f"the first {NOTIFICATION_BYTES} bytes are for errors (kchannelCtrlCmdGpfifoSetWorkSubmitTokenNotifIndex)"
        )
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)
    channel.token_notifier = params.index


@control(rm.NVA06C_CTRL_CMD_PREEMPT)
def _preempt(group: Group, params: rm.NVA06C_CTRL_PREEMPT_PARAMS) -> None:
    """A group that stays on its runlist resumes at once, so nothing shows."""
    if params.bManualTimeout and params.timeoutUs > rm.NVA06C_CTRL_CMD_PREEMPT_MAX_MANUAL_TIMEOUT_US:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "the timeout is more than a second (ctrla06c.h)")


@control(rm.NVA06C_CTRL_CMD_SET_TIMESLICE)
def _set_timeslice(group: Group, params: rm.NVA06C_CTRL_TIMESLICE_PARAMS) -> None:
    """Every channel has a thread of its own."""


@control(rm.NVA06F_CTRL_CMD_STOP_CHANNEL)
def _stop(channel: GpuChannel, params: rm.NVA06F_CTRL_STOP_CHANNEL_PARAMS) -> None:
    channel.remove()


@control(rm.NV906F_CTRL_CMD_RESET_CHANNEL)
def _reset(channel: GpuChannel, params: rm.NV906F_CTRL_CMD_RESET_CHANNEL_PARAMS) -> None:
    for member in channel.group.channels:
        member.remove(rm.ROBUST_CHANNEL_RESETCHANNEL_VERIF_ERROR)


@control(rm.NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS)
def _disable_channels(subdevice: Subdevice, params: rm.NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS) -> None:
    if params.pRunlistPreemptEvent:
        raise Failed(nv.NV_ERR_INSUFFICIENT_PERMISSIONS, "only the kernel may pass an event (kernel_fifo_ctrl.c)")
    if params.numChannels > len(params.hChannelList):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "numChannels is more than the list holds (ctrl2080fifo.h)")
    if params.bRewindGpPut:
        raise not_modelled("bRewindGpPut")
    handles = list(zip(params.hClientList, params.hChannelList, strict=True))[: params.numChannels]
    for channel in [subdevice.process.client(client).find(handle, GpuChannel) for client, handle in handles]:
        if params.bDisable:
            channel.hardware.disable()
        else:
            channel.hardware.enable()


@control(rm.NV906F_CTRL_GET_CLASS_ENGINEID)
def _get_class_engine(channel: GpuChannel, params: rm.NV906F_CTRL_GET_CLASS_ENGINEID_PARAMS) -> None:
    child = channel.client.find(params.hObject, EngineObject)
    if child.channel is not channel:
        raise Failed(nv.NV_ERR_OBJECT_NOT_FOUND, f"{child} is another channel's (kchannelFindChildByHandle)")
    params.classEngineID = params.classID = child.number
    params.engineID = child.engine


@control(rm.NV0080_CTRL_CMD_FIFO_GET_CHANNELLIST)
def _get_channel_list(device: Device, params: rm.NV0080_CTRL_FIFO_GET_CHANNELLIST_PARAMS) -> None:
    for offset in range(0, params.numChannels * UINT32_BYTES, UINT32_BYTES):
        handle = int.from_bytes(device.process.read(params.pChannelHandleList + offset, UINT32_BYTES), "little")
        channel = device.client.find(handle, GpuChannel)
        device.process.write(params.pChannelList + offset, channel.id.to_bytes(UINT32_BYTES, "little"))


@control(rm.NV2080_CTRL_CMD_GR_SET_CTXSW_PREEMPTION_MODE)
def _set_preemption_mode(subdevice: Subdevice, params: rm.NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS) -> None:
    target = subdevice.client.lookup(params.hChannel)
    known = params.cilpPreemptMode <= rm.NV2080_CTRL_SET_CTXSW_PREEMPTION_MODE_COMPUTE_CILP
    if not isinstance(target, Group | GpuChannel) or not known:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "it takes a channel or a group, and a known mode (ctrl2080gr.h)")


@control(rm.NV2080_CTRL_CMD_GR_GET_CTX_BUFFER_SIZE)
def _get_context_size(subdevice: Subdevice, params: rm.NV2080_CTRL_GR_GET_CTX_BUFFER_SIZE_PARAMS) -> None:
    subdevice.client.find(params.hChannel, GpuChannel)
    params.totalBufferSize = CONTEXT_BYTES
