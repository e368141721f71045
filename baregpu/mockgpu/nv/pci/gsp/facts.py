"""What the firmware tells of the card: its static info, and the queries that only a kernel driver makes."""

import ctypes
from typing import Any

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_gsp_rm as internal
from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.pci.gsp import manager as handles
from baregpu.mockgpu.nv.pci.gsp.manager import Manager, control
from baregpu.mockgpu.nvrm import engines, objects, queries
from baregpu.mockgpu.nvrm.gpu import HOPPER
from baregpu.mockgpu.nvrm.objects import Subdevice
from baregpu.mockgpu.nvrm.status import Failed, put_text

METHOD_BUFFER_BYTES = 0x5000
# A driver must ask for vectors and register bases, so these are made up.
GSP_VECTOR, NO_VECTOR = 0x9B, 0xFFFFFFFF
RUNLISTS, RUNLIST_BYTES = 0xC00000, 0x400
ENGINE_CAPS_BITS = 32
STUBBED_COPY_ENGINE = 4
"""Only an update of the mapping tells which logical engines get hardware (kernel_ce.c), so this one is made up."""
PHYSICAL_COPY_CAPS = b"\x83\x03"
"""GRCE, SHARED and those for block-linear copies. The kernel's half adds the others (kceAssignCeCaps)."""


def non_stall_vector(engine: int) -> int:
    return 0 if engine == engines.GRAPHICS else engine - engines.FIRST_COPY + 2


def static_info(manager: Manager) -> gsp.GspStaticConfigInfo:
    card, gpu, usable = manager.core.card, manager.adapter.gpu, manager.usable
    info = gsp.GspStaticConfigInfo(fb_length=card.vram_bytes, fb_bus_width=card.memory_bus_bits)
    info.l2_cache_size, info.bIsMigSupported = card.l2_bytes, card.architecture == HOPPER
    info.bVbiosValid = info.bSplitVasBetweenServerClientRm = True
    put_text(info.gpuNameString, card.name)
    put_text(info.gpuShortNameString, manager.core.asic.name.upper())
    info.gpuNameString_Unicode[: len(card.name)] = list(map(ord, card.name))
    info.gidInfo.length, info.gidInfo.data[: len(gpu.uuid)] = len(gpu.uuid), list(gpu.uuid)
    for engine in engines.engines(card):
        info.engineCaps[engine // ENGINE_CAPS_BITS] |= 1 << engine % ENGINE_CAPS_BITS
    info.fbRegionInfoParams.numFBRegions = 2
    free, kept = info.fbRegionInfoParams.fbRegion[:2]
    free.limit, free.supportCompressed, free.supportISO = usable.stop - 1, True, True
    kept.base, kept.limit, kept.reserved = usable.stop, card.vram_bytes - 1, card.vram_bytes - usable.stop
    info.bar1PdeBase, info.bar2PdeBase = manager.bar_directories
    info.hInternalClient, info.hInternalDevice = handles.INTERNAL_CLIENT, handles.INTERNAL_DEVICE
    info.hInternalSubdevice = handles.INTERNAL_SUBDEVICE
    info.fwWprLayoutOffset.nonWprHeapOffset = manager.handover.reserved.start
    info.fwWprLayoutOffset.frtsOffset = manager.handover.frts_offset
    return info


def _clear(params: Any) -> None:
    ctypes.memset(ctypes.addressof(params), 0, ctypes.sizeof(params))


def _interrupt_source(engine: int) -> int:
    if engine == engines.GRAPHICS:
        return internal.MC_ENGINE_IDX_GR0
    return internal.MC_ENGINE_IDX_CE0 + engine - engines.FIRST_COPY


@control(internal.NV2080_CTRL_CMD_FIFO_GET_DEVICE_INFO_TABLE, internal.NV2080_CTRL_FIFO_GET_DEVICE_INFO_TABLE_PARAMS)
def _list_engines(subdevice: Subdevice, params: Any) -> None:
    """RM's own numbers for these engines are those of NV2080_ENGINE_TYPE_*."""
    if params.baseIndex % len(params.entries):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "baseIndex must be a multiple of the table's size (ctrl2080fifo.h)")
    present = engines.engines(subdevice.adapter.card)[params.baseIndex :]
    params.numEntries, params.bMore = len(present), False
    for entry, engine in zip(params.entries, present, strict=False):
        _clear(entry)
        runlist, instance = engines.runlist(engine), max(engine - engines.FIRST_COPY, 0)
        data = {
            "ENG_DESC": engine,
            "RM_ENGINE_TYPE": engine,
            "RUNLIST": runlist,
            "RUNLIST_PRI_BASE": RUNLISTS + runlist * RUNLIST_BYTES,
            "MC": _interrupt_source(engine),
            "INSTANCE_ID": instance,
            "IS_HOST_DRIVEN_ENGINE": True,
        }
        for name, value in data.items():
            entry.engineData[getattr(internal, f"ENGINE_INFO_TYPE_{name}")] = value
        entry.numPbdmas, entry.pbdmaIds[0] = 1, runlist
        put_text(entry.engineName, "GR0" if engine == engines.GRAPHICS else f"CE{instance}")


@control(
    internal.NV2080_CTRL_CMD_INTERNAL_INTR_GET_KERNEL_TABLE, internal.NV2080_CTRL_INTERNAL_INTR_GET_KERNEL_TABLE_PARAMS
)
def _list_interrupts(subdevice: Subdevice, params: Any) -> None:
    rows = [(internal.MC_ENGINE_IDX_GSP, GSP_VECTOR, NO_VECTOR)]
    rows += [
        (_interrupt_source(each), NO_VECTOR, non_stall_vector(each)) for each in engines.engines(subdevice.adapter.card)
    ]
    _clear(params)
    params.tableLen = len(rows)
    for entry, row in zip(params.table, rows, strict=False):
        entry.engineIdx, entry.vectorStall, entry.vectorNonStall = row


@control(
    internal.NV2080_CTRL_CMD_CE_GET_FAULT_METHOD_BUFFER_SIZE,
    internal.NV2080_CTRL_CE_GET_FAULT_METHOD_BUFFER_SIZE_PARAMS,
)
def _get_method_buffer_size(subdevice: Subdevice, params: Any) -> None:
    params.size = METHOD_BUFFER_BYTES


@control(
    internal.NV2080_CTRL_CMD_GPU_GET_CONSTRUCTED_FALCON_INFO,
    internal.NV2080_CTRL_GPU_GET_CONSTRUCTED_FALCON_INFO_PARAMS,
)
def _list_falcons(subdevice: Subdevice, params: Any) -> None:
    """The mock has no video engines."""
    _clear(params)


@control(rpc.NV2080_CTRL_CMD_INTERNAL_STATIC_KGR_GET_INFO, rpc.NV2080_CTRL_INTERNAL_STATIC_GR_GET_INFO_PARAMS)
def _get_graphics_info(subdevice: Subdevice, params: Any) -> None:
    _clear(params)
    entries = params.engineInfo[0].infoList
    for index, entry in enumerate(entries):
        entry.index = index
    for name, value in queries.graphics_info(subdevice.adapter.card).items():
        entries[getattr(rm, f"NV2080_CTRL_GR_INFO_INDEX_{name}")].data = value


@control(internal.NV2080_CTRL_CMD_GPU_GET_FERMI_GPC_INFO, internal.NV2080_CTRL_GPU_GET_FERMI_GPC_INFO_PARAMS)
def _get_gpc_mask(subdevice: Subdevice, params: Any) -> None:
    objects.CONTROLS[rm.NV2080_CTRL_CMD_GR_GET_GPC_MASK](subdevice, params)


@control(internal.NV2080_CTRL_CMD_GPU_GET_FERMI_TPC_INFO, internal.NV2080_CTRL_GPU_GET_FERMI_TPC_INFO_PARAMS)
def _get_tpc_mask(subdevice: Subdevice, params: Any) -> None:
    objects.CONTROLS[rm.NV2080_CTRL_CMD_GR_GET_TPC_MASK](subdevice, params)


@control(rpc.NV2080_CTRL_CMD_CE_GET_PHYSICAL_CAPS, rm.NV2080_CTRL_CE_GET_CAPS_V2_PARAMS)
def _get_copy_caps(subdevice: Subdevice, params: Any) -> None:
    objects.CONTROLS[rm.NV2080_CTRL_CMD_CE_GET_CAPS_V2](subdevice, params)
    _keep_physical(params.capsTbl)


@control(rpc.NV2080_CTRL_CMD_CE_GET_ALL_PHYSICAL_CAPS, rm.NV2080_CTRL_CE_GET_ALL_CAPS_PARAMS)
def _get_all_copy_caps(subdevice: Subdevice, params: Any) -> None:
    objects.CONTROLS[rm.NV2080_CTRL_CMD_CE_GET_ALL_CAPS](subdevice, params)
    for table in params.capsTbl:
        _keep_physical(table)


def _keep_physical(table: Any) -> None:
    table[:] = [caps & mask for caps, mask in zip(table, PHYSICAL_COPY_CAPS, strict=True)]


@control(rpc.NV2080_CTRL_CMD_CE_UPDATE_CLASS_DB, rpc.NV2080_CTRL_CE_UPDATE_CLASS_DB_PARAMS)
def _list_stubbed_copy_engines(subdevice: Subdevice, params: Any) -> None:
    params.stubbedCeMask = 1 << STUBBED_COPY_ENGINE


@control(rpc.NV2080_CTRL_CMD_INTERNAL_GPU_GET_SMC_MODE, rpc.NV2080_CTRL_INTERNAL_GPU_GET_SMC_MODE_PARAMS)
def _get_partitioning(subdevice: Subdevice, params: Any) -> None:
    params.smcMode = queries.partitioning_mode(subdevice.adapter.card)


@control(rpc.NV2080_CTRL_CMD_INTERNAL_BUS_FLUSH_WITH_SYSMEMBAR, None)
def _flush(subdevice: Subdevice, params: None) -> None:
    """The mock's writes arrive at once."""
