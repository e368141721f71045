"""The controls that describe the driver and its GPUs (ctrl0000, ctrl0080, ctrl2080)."""

import ctypes
import itertools
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_status as nv
from baregpu.core.units import KIB, MIB
from baregpu.mockgpu.nv.card import SMS_PER_TPC, VENDOR_ID, WARP_THREADS, Card, timer_nanoseconds
from baregpu.mockgpu.nvrm import engines, procfs
from baregpu.mockgpu.nvrm.gpu import HOPPER, Link, peer_link
from baregpu.mockgpu.nvrm.groups import SUBCONTEXTS
from baregpu.mockgpu.nvrm.objects import Client, Device, Resource, Subdevice, control
from baregpu.mockgpu.nvrm.process import Adapter
from baregpu.mockgpu.nvrm.status import Failed, not_modelled, put_text

COMMON_CLASSES = (
    *(rm.FERMI_CONTEXT_SHARE_A, rm.FERMI_VASPACE_A, rm.KEPLER_CHANNEL_GROUP_A),
    *(rm.NV01_MEMORY_LOCAL_USER, rm.NV01_MEMORY_SYSTEM, rm.NV01_MEMORY_VIRTUAL, rm.GT200_DEBUGGER),
)
CORES_PER_SM = 128
TENSOR_CORES_PER_SM = 4
MAX_INFO_ENTRIES = 256
NO_NUMA_NODE = -1
P2P_CAPS_BITS = {"WRITE": 0, "READ": 1, "NVLINK": 3, "ATOMICS": 4, "PCI": 6, "PCI_BAR1": 13}  # ctrl0000system.h


def classes(card: Card) -> list[int]:
    return sorted((*COMMON_CLASSES, *card.channel_classes, *card.usermode_classes, card.compute_class, card.copy_class))


def _fill_ids(field: Any, adapters: Iterable[Adapter]) -> None:
    ids = [adapter.gpu.gpu_id for adapter in adapters]
    field[:] = ids + [rm.NV0000_CTRL_GPU_INVALID_ID] * (len(field) - len(ids))


def _attached(client: Client, gpu_id: int) -> Adapter:
    for adapter in client.process.adapters.values():
        if adapter.gpu.gpu_id == gpu_id and adapter.attached:
            return adapter
    reason = f"no attached GPU has the id {gpu_id:#x}; opening its node attaches one (gpumgrGetGpuFromId)"
    raise Failed(nv.NV_ERR_INVALID_ARGUMENT, reason)


def _answer(entries: Any, count: int, prefix: str, values: Mapping[str, int]) -> None:
    """Fill in a list of indices and data."""
    known = {getattr(rm, prefix + name): value for name, value in values.items()}
    if not 0 < count <= len(entries):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"the list cannot have {count} entries (ctrlxxxx.h)")
    for entry in entries[:count]:
        if entry.index not in known:
            raise not_modelled(f"the {prefix}* with the number {entry.index:#x}")
        entry.data = known[entry.index]


@control(rm.NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION_V2)
def _get_version(client: Client, params: Any) -> None:
    version = client.process.options.nvidia
    put_text(params.driverVersionBuffer, version)
    put_text(params.titleBuffer, procfs.title(version))


@control(rm.NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION)
def _get_version_strings(client: Client, params: rm.NV0000_CTRL_SYSTEM_GET_BUILD_VERSION_PARAMS) -> None:
    version = client.process.options.nvidia
    texts = [f"{text}\0".encode() for text in (version, "", procfs.title(version))]
    pointers = params.pDriverVersionBuffer, params.pVersionBuffer, params.pTitleBuffer
    if not all(pointers):
        params.sizeOfStrings = max(map(len, texts))
        return
    if params.sizeOfStrings < max(map(len, texts)):
        raise Failed(nv.NV_ERR_INVALID_PARAM_STRUCT, "sizeOfStrings is too small (rmapi_deprecated_control.c)")
    for pointer, text in zip(pointers, texts, strict=True):
        client.process.write(pointer, text)


@control(rm.NV0000_CTRL_CMD_GPU_GET_PROBED_IDS)
def _get_probed_ids(client: Client, params: Any) -> None:
    _fill_ids(params.gpuIds, client.process.adapters.values())
    _fill_ids(params.excludedGpuIds, ())


@control(rm.NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS)
def _get_attached_ids(client: Client, params: rm.NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS) -> None:
    _fill_ids(params.gpuIds, (adapter for adapter in client.process.adapters.values() if adapter.attached))


@control(rm.NV0000_CTRL_CMD_GPU_ATTACH_IDS, rm.NV0000_CTRL_CMD_GPU_DETACH_IDS)
def _attach_ids(client: Client, params: Any) -> None:
    """On Linux only opening and closing a node attaches and detaches."""
    if params.gpuIds[0] != rm.NV0000_CTRL_GPU_ATTACH_ALL_PROBED_IDS:
        for gpu_id in itertools.takewhile(lambda each: each != rm.NV0000_CTRL_GPU_INVALID_ID, params.gpuIds):
            _attached(client, gpu_id)


@control(rm.NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2)
def _get_id_info(client: Client, params: rm.NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS) -> None:
    params.deviceInstance = params.gpuInstance = _attached(client, params.gpuId).instance or 0
    params.subDeviceInstance, params.boardId, params.numaId = 0, params.gpuId, NO_NUMA_NODE


@control(rm.NV0000_CTRL_CMD_GPU_GET_PCI_INFO)
def _get_pci_address(client: Client, params: rm.NV0000_CTRL_GPU_GET_PCI_INFO_PARAMS) -> None:
    buses = {gpu.gpu_id: gpu.pci_bus for gpu in client.process.adapters}
    if params.gpuId not in buses:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"no GPU has the id {params.gpuId:#x} (gpu_mgr.c)")
    params.domain, params.bus, params.slot = 0, buses[params.gpuId], 0


@control(rm.NV0000_CTRL_CMD_SYSTEM_GET_P2P_CAPS_V2)
def _get_peer_capabilities(client: Client, params: Any) -> None:
    if not 0 < params.gpuCount <= len(params.gpuIds):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"there cannot be {params.gpuCount} GPUs (CliGetSystemP2pCaps)")
    cards = [_attached(client, gpu_id).card for gpu_id in dict.fromkeys(params.gpuIds[: params.gpuCount])]
    if len(cards) != 2:
        raise not_modelled("the peer capabilities of other than two GPUs")
    link = peer_link(cards[0], cards[1], client.process.options)
    supported = {Link.NVLINK: ("NVLINK", "ATOMICS"), Link.PCIE: ("PCI", "PCI_BAR1")}
    params.p2pCaps = params.p2pOptimalReadCEs = params.p2pOptimalWriteCEs = 0
    params.p2pCapsStatus[:] = [rm.NV0000_P2P_CAPS_STATUS_NOT_SUPPORTED] * len(params.p2pCapsStatus)
    for name in ("READ", "WRITE", *supported[link]) if link else ():
        params.p2pCapsStatus[getattr(rm, f"NV0000_CTRL_P2P_CAPS_INDEX_{name}")] = rm.NV0000_P2P_CAPS_STATUS_OK
        params.p2pCaps |= 1 << P2P_CAPS_BITS[name]


@control(rm.NV0080_CTRL_CMD_GPU_GET_CLASSLIST)
def _get_classes(device: Device, params: rm.NV0080_CTRL_GPU_GET_CLASSLIST_PARAMS) -> None:
    numbers = classes(device.adapter.card)
    if params.classList:
        if params.numClasses < len(numbers):
            raise Failed(nv.NV_ERR_INVALID_PARAM_STRUCT, f"there are {len(numbers)} classes (gpuGetClassList)")
        device.process.write(params.classList, struct.pack(f"<{len(numbers)}I", *numbers))
    params.numClasses = len(numbers)


@control(rm.NV0080_CTRL_CMD_GPU_GET_CLASSLIST_V2)
def _get_classes_inline(device: Device, params: Any) -> None:
    numbers = classes(device.adapter.card)
    params.numClasses, params.classList[: len(numbers)] = len(numbers), numbers


@control(rm.NV0080_CTRL_CMD_GPU_GET_NUM_SUBDEVICES)
def _count_subdevices(device: Device, params: rm.NV0080_CTRL_GPU_GET_NUM_SUBDEVICES_PARAMS) -> None:
    params.numSubDevices = 1


@control(rm.NV0080_CTRL_CMD_GPU_GET_VIRTUALIZATION_MODE, rm.NV2080_CTRL_CMD_GPU_QUERY_COMPUTE_MODE_RULES)
def _answer_none(target: Resource, params: ctypes.Structure) -> None:
    ctypes.memset(ctypes.addressof(params), 0, ctypes.sizeof(params))


@control(
    *(rm.NV2080_CTRL_CMD_PERF_BOOST, rm.NV0080_CTRL_CMD_PERF_CUDA_LIMIT_SET_CONTROL),
    *(rm.NV2080_CTRL_CMD_FB_FLUSH_GPU_CACHE, rm.NV2080_CTRL_CMD_TIMER_SET_GR_TICK_FREQ),
    *(rm.NV2080_CTRL_CMD_RC_SOFT_DISABLE_WATCHDOG, rm.NV2080_CTRL_CMD_RC_RELEASE_WATCHDOG_REQUESTS),
)
def _accept(target: Resource, params: object) -> None:
    """The mock has no clocks, caches or watchdog for these to change."""


@control(rm.NV2080_CTRL_CMD_GPU_GET_NAME_STRING)
def _get_name(subdevice: Subdevice, params: rm.NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS) -> None:
    if params.gpuNameStringFlags != rm.NV2080_CTRL_GPU_GET_NAME_STRING_FLAGS_TYPE_ASCII:
        raise not_modelled("names in UTF-16")
    put_text(params.gpuNameString.ascii, subdevice.adapter.card.name)


@control(rm.NV2080_CTRL_CMD_GPU_GET_GID_INFO)
def _get_uuid(subdevice: Subdevice, params: rm.NV2080_CTRL_GPU_GET_GID_INFO_PARAMS) -> None:
    gpu = subdevice.adapter.gpu
    binary = rm.NV2080_GPU_CMD_GPU_GET_GID_FLAGS.named(params.flags)["FORMAT"] == "BINARY"
    data = gpu.uuid if binary else f"{gpu.uuid_text}\0".encode()
    params.length = len(data)
    ctypes.memmove(params.data, data, len(data))


def partitioning_mode(card: Card) -> int:
    """Of MIG, which RM calls SMC."""
    if card.architecture == HOPPER:
        return rm.NV2080_CTRL_GPU_INFO_GPU_SMC_MODE_DISABLED
    return rm.NV2080_CTRL_GPU_INFO_GPU_SMC_MODE_UNSUPPORTED


@control(rm.NV2080_CTRL_CMD_GPU_GET_INFO_V2)
def _get_gpu_info(subdevice: Subdevice, params: Any) -> None:
    mode = partitioning_mode(subdevice.adapter.card)
    _answer(params.gpuInfoList, params.gpuInfoListSize, "NV2080_CTRL_GPU_INFO_INDEX_", {"GPU_SMC_MODE": mode})


@control(rm.NV2080_CTRL_CMD_GPU_GET_ENGINES_V2)
def _get_engines(subdevice: Subdevice, params: Any) -> None:
    present = engines.engines(subdevice.adapter.card)
    params.engineCount, params.engineList[: len(present)] = len(present), present


@control(rm.NV2080_CTRL_CMD_MC_GET_ARCH_INFO)
def _get_architecture(subdevice: Subdevice, params: rm.NV2080_CTRL_MC_GET_ARCH_INFO_PARAMS) -> None:
    card = subdevice.adapter.card
    params.architecture, params.implementation = card.architecture, card.implementation
    params.revision = procfs.REVISION


@control(rm.NV2080_CTRL_CMD_BUS_GET_PCI_INFO)
def _get_pci_ids(subdevice: Subdevice, params: rm.NV2080_CTRL_BUS_GET_PCI_INFO_PARAMS) -> None:
    device_id = subdevice.adapter.card.device_id
    params.pciDeviceId, params.pciExtDeviceId = device_id << 16 | VENDOR_ID, device_id
    params.pciSubSystemId, params.pciRevisionId = VENDOR_ID, procfs.REVISION


@control(rm.NV2080_CTRL_CMD_BUS_GET_PCI_BAR_INFO)
def _get_bars(subdevice: Subdevice, params: rm.NV2080_CTRL_BUS_GET_PCI_BAR_INFO_PARAMS) -> None:
    windows = subdevice.adapter.gpu.registers, subdevice.adapter.gpu.bar1
    params.pciBarCount = len(windows)
    for bar, window in zip(params.pciBarInfo, windows, strict=False):
        bar.barSize, bar.barSizeBytes, bar.barOffset = len(window) // MIB, len(window), window.start


def graphics_info(card: Card) -> dict[str, int]:
    """By the ends of the names NV2080_CTRL_GR_INFO_INDEX_*."""
    return {
        "SM_VERSION": card.sm_version,
        "MAX_WARPS_PER_SM": card.warps_per_sm,
        "MAX_THREADS_PER_WARP": WARP_THREADS,
        "SHADER_PIPE_COUNT": card.gpcs,
        "SHADER_PIPE_SUB_COUNT": card.tpcs,
        "LITTER_NUM_GPCS": card.max_gpcs,
        "LITTER_NUM_TPC_PER_GPC": card.max_tpcs_per_gpc,
        "LITTER_NUM_SM_PER_TPC": SMS_PER_TPC,
        "GPU_CORE_COUNT": card.sms * CORES_PER_SM,
        "TENSOR_CORE_COUNT": card.sms * TENSOR_CORES_PER_SM,
        "MAX_SUBCONTEXT_COUNT": SUBCONTEXTS,
    }


@control(rm.NV2080_CTRL_CMD_GR_GET_INFO)
def _get_graphics_info(subdevice: Subdevice, params: rm.NV2080_CTRL_GR_GET_INFO_PARAMS) -> None:
    values = graphics_info(subdevice.adapter.card)
    layout = rm.NV2080_CTRL_GR_INFO * min(params.grInfoListSize, MAX_INFO_ENTRIES)
    with subdevice.process.parameters(params.grInfoList, layout) as entries:
        _answer(entries, params.grInfoListSize, "NV2080_CTRL_GR_INFO_INDEX_", values)


@control(rm.NV2080_CTRL_CMD_GR_GET_GPC_MASK)
def _get_gpc_mask(subdevice: Subdevice, params: rm.NV2080_CTRL_GR_GET_GPC_MASK_PARAMS) -> None:
    params.gpcMask = (1 << subdevice.adapter.card.gpcs) - 1


@control(rm.NV2080_CTRL_CMD_GR_GET_TPC_MASK)
def _get_tpc_mask(subdevice: Subdevice, params: rm.NV2080_CTRL_GR_GET_TPC_MASK_PARAMS) -> None:
    tpcs = subdevice.adapter.card.tpcs_of_gpcs
    params.tpcMask = (1 << tpcs[params.gpcId]) - 1 if params.gpcId < len(tpcs) else 0


@control(rm.NV2080_CTRL_CMD_FB_GET_INFO_V2)
def _get_memory_info(subdevice: Subdevice, params: Any) -> None:
    adapter, card = subdevice.adapter, subdevice.adapter.card
    sizes = {
        **dict.fromkeys(("RAM_SIZE", "TOTAL_RAM_SIZE", "USABLE_RAM_SIZE"), card.vram_bytes),
        "HEAP_SIZE": adapter.gpu.heap_bytes,
        "HEAP_FREE": adapter.gpu.heap_bytes - adapter.vram_used,
        "BAR1_SIZE": card.bar_bytes,
        "BAR1_AVAIL_SIZE": card.bar_bytes - adapter.bar1_used,
    }
    values = {name: size // KIB for name, size in sizes.items()}
    values |= {"BUS_WIDTH": card.memory_bus_bits, "L2CACHE_SIZE": card.l2_bytes}
    _answer(params.fbInfoList, params.fbInfoListSize, "NV2080_CTRL_FB_INFO_INDEX_", values)


@control(rm.NV2080_CTRL_CMD_CE_GET_CAPS_V2)
def _get_copy_caps(subdevice: Subdevice, params: rm.NV2080_CTRL_CE_GET_CAPS_V2_PARAMS) -> None:
    if params.ceEngineType not in engines.copy_engines(subdevice.adapter.card):
        raise Failed(
            nv.NV_ERR_NOT_SUPPORTED, f"{params.ceEngineType} is no copy engine of this GPU (kernel_ce_shared.c)"
        )
    params.capsTbl[:] = list(engines.copy_capabilities(params.ceEngineType))


@control(rm.NV2080_CTRL_CMD_CE_GET_ALL_CAPS)
def _get_all_copy_caps(subdevice: Subdevice, params: rm.NV2080_CTRL_CE_GET_ALL_CAPS_PARAMS) -> None:
    present = engines.copy_engines(subdevice.adapter.card)
    table = b"".join(map(engines.copy_capabilities, present)).ljust(ctypes.sizeof(params.capsTbl), b"\0")
    ctypes.memmove(params.capsTbl, table, len(table))
    params.present = (1 << len(present)) - 1


@control(rm.NV2080_CTRL_CMD_TIMER_GET_TIME)
def _get_time(subdevice: Subdevice, params: rm.NV2080_CTRL_TIMER_GET_TIME_PARAMS) -> None:
    params.time_nsec = timer_nanoseconds()


@control(rm.NV2080_CTRL_CMD_TIMER_GET_GPU_CPU_TIME_CORRELATION_INFO)
def _correlate(subdevice: Subdevice, params: rm.NV2080_CTRL_TIMER_GET_GPU_CPU_TIME_CORRELATION_INFO_PARAMS) -> None:
    if params.cpuClkId != rm.NV2080_TIMER_GPU_CPU_TIME_CPU_CLK_ID_PLATFORM_API:
        raise not_modelled("CPU clocks other than PLATFORM_API")
    for sample in params.samples[: params.sampleCount]:
        sample.cpuTime, sample.gpuTime = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW), timer_nanoseconds()
