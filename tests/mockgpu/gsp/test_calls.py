"""Static info, and RM's calls over RPC."""

import ctypes
import struct

import pytest

from baregpu.autogen import nv_gsp, nv_gsp_rm, nv_rm, nv_rpc
from tests.mockgpu.gsp.rig import CLIENT, DEVICE, PAGE, RESERVED, SUBDEVICE, TABLES, Failure, binding
from tests.mockgpu.nv.rig import until


def test_static_info_leads_to_the_firmwares_own_client(cold, chip):
    rig = cold(chip).boot()
    info = nv_gsp.GspStaticConfigInfo.from_buffer_copy(rig.call("GET_GSP_STATIC_INFO", nv_gsp.GspStaticConfigInfo()))
    free, kept = info.fbRegionInfoParams.fbRegion[: info.fbRegionInfoParams.numFBRegions]
    assert (free.reserved, kept.base, kept.limit + 1) == (0, free.limit + 1, info.fb_length)
    assert kept.base <= info.bar1PdeBase < info.bar2PdeBase < RESERVED
    assert bytes(info.gpuNameString).rstrip(b"\0").decode() == rig.card.name
    name = "NV2080_CTRL_CMD_INTERNAL_STATIC_KGR_GET_INFO"
    graphics = rig.control(info.hInternalSubdevice, name, client=info.hInternalClient).engineInfo[0].infoList
    assert graphics[nv_rm.NV2080_CTRL_GR_INFO_INDEX_SM_VERSION].data == rig.card.sm_version
    rig.call("UPDATE_BAR_PDE", struct.pack("<I4xQQ", 1, 0x1232, 47 if chip == "sm_89" else 56))
    assert struct.unpack_from("<Q", rig.vram, info.bar2PdeBase) == (0x1232,)


def test_the_first_copy_engines_share_the_graphics_runlist(rig):
    table = rig.control(SUBDEVICE, "NV2080_CTRL_CMD_FIFO_GET_DEVICE_INFO_TABLE")
    runlists = [tuple(entry.engineData[2:4]) for entry in table.entries[: table.numEntries]]
    assert runlists[:5] == [(1, 0), (9, 0), (10, 0), (11, 1), (12, 2)]


QUERY = "NV2080_CTRL_CMD_CE_GET_FAULT_METHOD_BUFFER_SIZE"
BOOST, Boost = "NV2080_CTRL_CMD_INTERNAL_PERF_BOOST_SET_2X", nv_rpc.NV2080_CTRL_INTERNAL_PERF_BOOST_SET_PARAMS_2X
REFUSALS = [
    (lambda rig: rig.call("MAP_MEMORY_DMA", b""), "UNKNOWN_FUNCTION", "MAP_MEMORY_DMA"),
    (lambda rig: rig.call("GET_GSP_STATIC_INFO", bytes(8)), "MESSAGE_FORMAT", "GspStaticConfigInfo has"),
    (lambda rig: rig.call("GSP_RM_ALLOC", bytes(36)), "MESSAGE_FORMAT", "4 bytes follow"),
    (lambda rig: rig.alloc(DEVICE, 0xC9C0), "INVALID_CLASS", "ADA_COMPUTE_A"),
    (lambda rig: rig.alloc(SUBDEVICE, nv_rm.HOPPER_USERMODE_A), "NOT_SUPPORTED", "kernel's half"),
    (lambda rig: rig.alloc(DEVICE, nv_rm.FERMI_VASPACE_A, bytes(56)), "PARAM_STRUCT", "takes 48 bytes"),
    (lambda rig: rig.alloc(CLIENT, nv_rm.NV20_SUBDEVICE_0), "OBJECT_PARENT", "cannot be its parent"),
    (lambda rig: rig.alloc(CLIENT, nv_rm.NV01_DEVICE_0, handle=DEVICE), "DUPLICATE", "is taken"),
    (lambda rig: rig.control(SUBDEVICE, QUERY, client=5), "INVALID_CLIENT", "no client"),
    (lambda rig: rig.control(DEVICE, QUERY), "NOT_SUPPORTED", "no such control"),
    (lambda rig: rig.control(SUBDEVICE, "NV2080_CTRL_CMD_GR_GET_INFO"), "NOT_SUPPORTED", "pointers"),
    (lambda rig: rig.control(SUBDEVICE, "NV2080_CTRL_CMD_MC_GET_ARCH_INFO"), "NOT_SUPPORTED", "kernel's half"),
    (lambda rig: rig.control(SUBDEVICE, "NV2080_CTRL_CMD_GR_GET_ZCULL_INFO"), "NOT_SUPPORTED", "ZCULL_INFO"),
    (lambda rig: rig.control(SUBDEVICE, BOOST, Boost(flags=3)), "INVALID_ARGUMENT", "unknown command"),
    (lambda rig: rig.control(SUBDEVICE, BOOST, Boost(flags=2, duration=3601)), "INVALID_ARGUMENT", "over an hour"),
    (lambda rig: rig.space(numEntries=4), "INVALID_ARGUMENT", "has 2 entries"),
    (lambda rig: rig.space(physAddress=TABLES + 16), "INVALID_ADDRESS", "not aligned"),
    (lambda rig: rig.space(physAddress=RESERVED - PAGE), "INVALID_ADDRESS", "outside the VRAM"),
]


def test_refusals_name_their_cause_and_do_no_harm(rig):
    for attempt, status, reason in REFUSALS:
        with pytest.raises(Failure, match=status):
            attempt(rig)
        assert reason in rig.log.splitlines()[-1]
    assert rig.device.counters.refusals == len(REFUSALS)
    assert rig.control(SUBDEVICE, QUERY).size


def test_freeing_takes_the_children_along(rig):
    rig.free(DEVICE)
    with pytest.raises(Failure, match="OBJECT_NOT_FOUND"):
        rig.free(SUBDEVICE)


def test_a_shared_space_gets_its_directory_with_the_reserved_range(rig):
    space = rig.alloc(DEVICE, nv_rm.FERMI_VASPACE_A, binding("NV_VASPACE_ALLOCATION_PARAMETERS")())
    params = nv_gsp_rm.NV90F1_CTRL_VASPACE_COPY_SERVER_RESERVED_PDES_PARAMS(0, 0, 1 << 29, 1 << 32, (9 << 29) - 1, 1)
    top = params.levels[0]
    top.physAddress, top.size, top.aperture, top.pageShift = rig.page_tables(), 16, 1, 47
    with pytest.raises(Failure):
        rig.control(space, "NV90F1_CTRL_CMD_VASPACE_COPY_SERVER_RESERVED_PDES", params)
    top.pageShift = 56
    rig.control(space, "NV90F1_CTRL_CMD_VASPACE_COPY_SERVER_RESERVED_PDES", params)
    assert rig.device.counters.refusals == 1


def test_only_the_polled_sensors_are_written(rig):
    page = rig.take(PAGE)
    rig.vram[page : page + PAGE] = bytes(PAGE)
    polling = "NV2080_CTRL_CMD_INTERNAL_USER_SHARED_DATA_SET_DATA_POLL"
    thermal = nv_rpc.NV2080_CTRL_RUSD_POLL_PARAMS(nv_rpc.RUSD_POLL_THERMAL, 100)
    with pytest.raises(Failure, match="INVALID_STATE"):
        rig.control(SUBDEVICE, polling, thermal)
    rig.control(SUBDEVICE, "NV2080_CTRL_CMD_INTERNAL_INIT_USER_SHARED_DATA", physAddr=rig.bars[1] + page)
    rig.control(SUBDEVICE, polling, thermal)

    def read():
        return nv_rpc.RUSD_SENSORS.from_buffer_copy(rig.vram[page : page + ctypes.sizeof(nv_rpc.RUSD_SENSORS)])

    until(lambda: read().gpuTemperature.timestamp)
    assert (read().gpuTemperature.temperature, read().clocks.timestamp) == (35 * 256, 0)
