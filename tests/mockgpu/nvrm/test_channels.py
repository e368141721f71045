"""Channels: their set-up, the doorbell, events and failures."""

import ctypes
import threading

import pytest

from baregpu.autogen import nv_rm as rm
from tests.mockgpu.nvrm.rig import (
    FIRST_ASYNC_COPY,
    INTERRUPT,
    MIB,
    PAGE,
    Channel,
    acquire,
    check,
    copy,
    escape,
    method,
    refused,
    release,
    until,
)

MMU_FAULT, PBDMA_ERROR, REMOVED = 31, 32, 45
NON_STALL = rm.NV01_EVENT_NONSTALL_INTR | rm.NV01_EVENT_WITHOUT_EVENT_DATA


@pytest.fixture
def channel_threads():
    """Those of this test. The suite's own machine has channels too."""
    others = set(threading.enumerate())
    return lambda: [thread for thread in set(threading.enumerate()) - others if "mockgpu channel" in thread.name]


def test_the_order_of_the_set_up(host, gpu):
    channel = Channel(gpu)
    with refused(host, "INVALID_STATE", "no runlist"):
        channel.token()
    channel.add_objects()
    assert channel.token() == channel.notifications[1].info32
    with refused(host, "INVALID_STATE", "UVM_REGISTER_CHANNEL"):
        channel.schedule()
    with refused(host, "INVALID_ADDRESS", "context's buffers"):
        channel.register(base=1 << 32, length=2 * MIB)
    channel.register()
    with refused(host, "INVALID_CHANNEL", "is registered"):
        channel.register()
    channel.schedule()
    assert channel.run() == 0


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"gpFifoEntries": 24}, "INVALID_ARGUMENT", "power of two"),
        ({"gpFifoOffset": 4}, "INVALID_ARGUMENT", "misaligned"),
        ({"userdOffset": (256,)}, "INVALID_ADDRESS", "512 aligned"),
        ({"hVASpace": 1}, "INVALID_ARGUMENT", "hVASpace must be zero"),
        ({"engineType": FIRST_ASYNC_COPY}, "INVALID_ARGUMENT", "not the group's"),
    ],
)
def test_bad_channels(host, gpu, fields, status, reason):
    with refused(host, status, reason):
        Channel(gpu, **fields)


def test_context_shares(host, client, gpu):
    group = gpu.group()
    share = client.alloc(group, rm.FERMI_CONTEXT_SHARE_A, rm.NV_CTXSHARE_ALLOCATION_PARAMETERS(gpu.space, 1))
    assert Channel(gpu, group=group, hContextShare=share).start().run() == 0
    with refused(host, "INVALID_ARGUMENT", "all channels of a group"):
        Channel(gpu, group=group)
    with refused(host, "INVALID_OBJECT_PARENT", "another group's"):
        Channel(gpu, hContextShare=share)


def test_objects_must_be_on_the_channels_runlist(host, client, gpu):
    channel = Channel(gpu, FIRST_ASYNC_COPY)
    for number in rm.HOPPER_COMPUTE_A, rm.HOPPER_DMA_COPY_A:
        with refused(host, "INVALID_STATE", "off the runlist"):
            client.alloc(channel.handle, number)
    (source, before), (destination, after) = gpu.buffer(), gpu.buffer()
    before[3] = 9
    assert channel.start().run(copy(destination, source, PAGE)) == 0
    assert after[3] == 9


def test_work_waits_for_the_schedule(gpu, channel):
    address, words = gpu.buffer()
    channel.schedule(enable=False)
    channel.submit(release(address, 1))
    assert Channel(gpu).start().run() == 0
    assert words[0] == 0
    channel.schedule()
    until(lambda: words[0])


def test_a_wrong_token_rings_nothing(host, gpu, channel):
    gpu.doorbell.write32(rm.NVC361_NOTIFY_CHANNEL_PENDING, channel.token() + (1 << 16))
    assert "no channel's token" in host.kernel_log()[-1]


def test_a_plain_store_rings_the_doorbell(gpu, channel):
    page = gpu.view(gpu.usermode, 0x10000, vram=True).cast("I")
    address, words = gpu.buffer()
    for value, each in enumerate((channel, Channel(gpu).start()), 1):
        each.queue(release(address, value))
        page[rm.NVC361_NOTIFY_CHANNEL_PENDING // 4] = each.token()
        until(lambda value=value: words[0] == value)


def test_a_non_stall_interrupt_wakes_one_poll_of_its_engine_and_of_the_host(gpu, channel):
    notifiers = rm.NV2080_NOTIFIERS_GR0, rm.NV2080_NOTIFIERS_CE2, rm.NV2080_NOTIFIERS_FIFO_EVENT_MTHD
    files = [gpu.event(index | NON_STALL) for index in notifiers]
    channel.run(INTERRUPT)
    assert [file.wait_readable(0) for file in files] == [True, False, True]
    Channel(gpu, FIRST_ASYNC_COPY).start().run(INTERRUPT)
    assert [file.wait_readable(0) for file in files] == [False, True, True]
    channel.submit(INTERRUPT)
    assert files[0].wait_readable(30)


def test_events_have_an_order(host, client, gpu):
    arming = {"event": rm.NV2080_NOTIFIERS_RC_ERROR, "action": rm.NV2080_CTRL_EVENT_SET_NOTIFICATION_ACTION_REPEAT}
    with refused(host, "INVALID_STATE", "no event yet"):
        gpu.query("EVENT_SET_NOTIFICATION", **arming)
    with refused(host, "OBJECT_NOT_FOUND", "NV_ESC_ALLOC_OS_EVENT"):
        client.alloc(gpu.subdevice, rm.NV01_EVENT_OS_EVENT, rm.NV0005_ALLOC_PARAMETERS(data=gpu.file.fd))
    gpu.event(rm.NV2080_NOTIFIERS_RC_ERROR)
    gpu.query("EVENT_SET_NOTIFICATION", **arming)
    with refused(host, "INVALID_STATE", "already armed"):
        gpu.query("EVENT_SET_NOTIFICATION", **arming)


def test_a_failure_raises_an_event_with_data(gpu, channel):
    file, event = gpu.event(rm.NV2080_NOTIFIERS_RC_ERROR), rm.NvUnixEvent()
    gpu.query("EVENT_SET_NOTIFICATION", event=rm.NV2080_NOTIFIERS_RC_ERROR, action=1)
    assert channel.run(method(7, 0x100, 0)) == PBDMA_ERROR
    assert file.wait_readable(30) and file.wait_readable(0)
    check(escape(file, "RM_GET_EVENT_DATA", rm.NVOS41_PARAMETERS(pEvent=ctypes.addressof(event))).status)
    assert (event.info32, file.wait_readable(0)) == (PBDMA_ERROR, False)


def test_a_page_fault_takes_down_its_group_and_no_other(host, client, gpu, channel):
    sibling, stranger = Channel(gpu, group=channel.group).start(), Channel(gpu).start()
    params = rm.NV83DE_ALLOC_PARAMETERS(hAppClient=client.root, hClass3dObject=channel.compute)
    debugger = client.alloc(gpu.device, rm.GT200_DEBUGGER, params)
    page = gpu.map(gpu.memory(), kind=client.abi.UvmGpuMappingTypeReadOnly)
    assert channel.run(release(page + 64, 1)) == MMU_FAULT
    assert f"Xid (PCI:0000:03:00): 31, channel 0x8: write fault at {page + 64:#x}" in host.kernel_log()[-1]
    assert (sibling.run(), sibling.error.status, stranger.run()) == (MMU_FAULT, 0xFFFF, 0)
    info = client.control(channel.handle, "NV906F_CTRL_CMD_GET_MMU_FAULT_INFO")
    assert (info.addrHi << 32 | info.addrLo, info.faultType) == (page, 6)
    assert client.control(debugger, "NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES", numSMsToRead=100).mmuFault.valid
    entry = client.control(debugger, "NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO").mmuFaultInfoList[0]
    assert (entry.faultAddress, entry.faultType, entry.accessType) == (page, 6, 1)


def test_unregistering_a_channel_stops_it(channel_threads, client, gpu, channel):
    channel.submit(acquire(gpu.buffer()[0], 1))
    assert channel_threads()
    client.uvm("UNREGISTER_CHANNEL", hClient=client.root, hChannel=channel.handle)
    assert (channel.error.info32, channel_threads()) == (REMOVED, [])


def test_closing_the_file_that_holds_the_mm_stops_all_channels(client, channel):
    client.mm_file.close()
    assert channel.run() == REMOVED


def test_the_end_of_the_process_stops_its_channels(channel_threads, host, gpu, channel):
    channel.submit(acquire(gpu.buffer()[0], 1))
    assert channel_threads()
    host.exit_process()
    assert channel_threads() == []
