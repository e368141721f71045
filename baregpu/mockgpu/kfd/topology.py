"""The files that amdkfd and amdgpu put in sysfs (kfd_topology.c, amdgpu_discovery.c)."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from baregpu.autogen import kfd
from baregpu.core.units import KIB
from baregpu.mockgpu.amd.card import VENDOR_ID
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kfd.gpu import (
    SDMA_QUEUES_PER_ENGINE,
    SYSTEM_MEMORY_BYTES,
    Gpu,
    Kernel,
)
from baregpu.mockgpu.kfd.render import DRM_MAJOR

TOPOLOGY_ROOTS = ("/sys/devices/virtual/kfd/kfd/topology", "/sys/class/kfd/kfd/topology")
CPU_NODE = 0
FIRST_SIMD_ID = 0x80001000
PCIE_WEIGHT, XGMI_WEIGHT = 20, 15
HIVE_ID = 0x5EED_0000_0942
PCIE_MEGABYTES_PER_SECOND = 32000
GC_HWID, SDMA0_HWID, NBIF_HWID = 11, 42, 108  # soc15_hw_ip.h
DISPLAY_CLASS, ACCELERATOR_CLASS = 0x030000, 0x120000
FIRST_HWMON = 2  # The numbers are shared with the machine's other sensors.
# Made up, in hwmon's units: hertz, millidegrees and microwatts (amdgpu_pm.c).
IDLE_READINGS = {
    **{"name": "amdgpu", "freq1_label": "sclk", "freq1_input": 500_000_000},
    **{"freq2_label": "mclk", "freq2_input": 96_000_000, "temp2_label": "junction", "temp2_input": 44_000},
    **{"power1_label": "PPT", "power1_average": 17_000_000},
}
EDGE_READINGS = {"temp1_label": "edge", "temp1_input": 38_000}  # An MI300 has none (smu_v13_0_6_read_sensor).

# A node's properties in the order of node_show. The CPU's node has them too, mostly as zeros.
_NODE_PROPERTIES = """
    cpu_cores_count simd_count mem_banks_count caches_count io_links_count p2p_links_count cpu_core_id_base
    simd_id_base max_waves_per_simd lds_size_in_kb gds_size_in_kb num_gws wave_front_size array_count
    simd_arrays_per_engine cu_per_simd_array simd_per_cu max_slots_scratch_cu gfx_target_version vendor_id
    device_id location_id domain drm_render_minor hive_id num_sdma_engines num_sdma_xgmi_engines
    num_sdma_queues_per_engine num_cp_queues
"""


def publish(host: MockHost, gpus: Sequence[Gpu], kernel: Kernel, vram_used: Callable[[Gpu], int]) -> None:
    host.add_text("/proc/sys/kernel/osrelease", f"{kernel.release}.0\n")
    host.add_folder("/sys/module/amdgpu")
    for root in TOPOLOGY_ROOTS:
        host.add_text(f"{root}/generation_id", f"{len(gpus) + 1}\n")
        host.add_text(f"{root}/system_properties", _lines({"platform_oem": 0, "platform_id": 0, "platform_rev": 0}))
        _publish_cpu_node(host, f"{root}/nodes/{CPU_NODE}", gpus, kernel)
        for gpu in gpus:
            _publish_gpu_node(host, f"{root}/nodes/{gpu.node}", gpu, gpus, kernel)
    for gpu in gpus:
        folder = f"/sys/bus/pci/devices/{gpu.pci_address}"
        _publish_device(host, folder, gpu, partial(vram_used, gpu))
        host.add_link(f"{folder}/subsystem", "/sys/bus/pci")
        for name, minor in ((f"card{gpu.index}", gpu.index), (f"renderD{gpu.render_minor}", gpu.render_minor)):
            _publish_drm_minor(host, folder, name, minor)


def _publish_drm_minor(host: MockHost, device: str, name: str, minor: int) -> None:
    """libdrm finds a descriptor's card through /sys/dev/char (drm_sysfs.c)."""
    folder = f"{device}/drm/{name}"
    host.add_text(f"{folder}/dev", f"{DRM_MAJOR}:{minor}\n")
    host.add_text(f"{folder}/uevent", f"MAJOR={DRM_MAJOR}\nMINOR={minor}\nDEVNAME=dri/{name}\nDEVTYPE=drm_minor\n")
    host.add_link(f"{folder}/device", device)
    host.add_link(f"/sys/class/drm/{name}", folder)
    host.add_link(f"/sys/dev/char/{DRM_MAJOR}:{minor}", folder)


def _publish_cpu_node(host: MockHost, folder: str, gpus: Sequence[Gpu], kernel: Kernel) -> None:
    properties = _blank_properties(kernel) | {
        "cpu_cores_count": os.cpu_count() or 1,
        "mem_banks_count": 1,
        "io_links_count": len(gpus),
        "max_engine_clk_ccompute": 3000,
    }
    _publish_node(host, folder, 0, "", properties)
    _publish_bank(host, folder, kfd.HSA_MEM_HEAP_TYPE_SYSTEM, SYSTEM_MEMORY_BYTES, 64, 3200)
    for gpu in gpus:
        _publish_link(host, f"{folder}/io_links/{gpu.index}", CPU_NODE, gpu.node, PCIE_WEIGHT)


def _publish_gpu_node(host: MockHost, folder: str, gpu: Gpu, gpus: Sequence[Gpu], kernel: Kernel) -> None:
    card = gpu.card
    major, minor, stepping = card.gfx_version
    hive = [peer for peer in gpus if peer is not gpu and peer.shares_hive(gpu)]
    peers = [peer for peer in gpus if peer is not gpu and peer not in hive and peer.open_to_peers]
    properties = _blank_properties(kernel) | {
        "simd_count": card.compute_units * card.simds_per_compute_unit,
        "mem_banks_count": 1,
        "io_links_count": 1 + len(hive),
        "hive_id": HIVE_ID if hive else 0,
        "p2p_links_count": len(peers),
        "simd_id_base": FIRST_SIMD_ID + gpu.index * card.compute_units,
        "max_waves_per_simd": card.waves_per_simd,
        "lds_size_in_kb": card.chip.max_shared_bytes // KIB,
        "wave_front_size": card.chip.wave_size,
        "array_count": card.shader_engines * card.arrays_per_engine,
        "simd_arrays_per_engine": card.arrays_per_engine,
        "cu_per_simd_array": card.compute_units_per_array,
        "simd_per_cu": card.simds_per_compute_unit,
        "max_slots_scratch_cu": card.simds_per_compute_unit * card.waves_per_simd,
        "gfx_target_version": major * 10000 + minor * 100 + stepping,
        "vendor_id": VENDOR_ID,
        "device_id": card.device_id,
        "location_id": gpu.pci_bus << 8,
        "drm_render_minor": gpu.render_minor,
        "num_sdma_engines": card.sdma_engines,
        "num_sdma_xgmi_engines": card.xgmi_sdma_engines,
        "num_sdma_queues_per_engine": SDMA_QUEUES_PER_ENGINE - gpu.reserved_sdma_queues,
        "num_cp_queues": 24 if card.cdna else 8,
        "max_engine_clk_fcompute": card.engine_clock_mhz,
        "local_mem_size": 0,
        "fw_version": 166 if card.cdna else 2280,
        "capability": kfd.HSA_CAP_DOORBELL_TYPE_2_0 << kfd.HSA_CAP_DOORBELL_TYPE_TOTALBITS_SHIFT,
        "sdma_fw_version": 21,
        "unique_id": gpu.gpu_id << 32 | card.device_id,
        "max_engine_clk_ccompute": 3000,
    }
    if kernel.publishes_queue_sizes:
        sizes = {"cwsr_size": gpu.wave_save_bytes, "ctl_stack_size": gpu.control_stack_bytes}
        properties |= sizes | {"debug_prop": 0, "num_xcc": card.xccs}
    _publish_node(host, folder, gpu.gpu_id, "ip discovery", properties)
    heap = kfd.HSA_MEM_HEAP_TYPE_FB_PUBLIC if card.large_bar else kfd.HSA_MEM_HEAP_TYPE_FB_PRIVATE
    _publish_bank(host, folder, heap, card.vram_bytes, card.memory_bus_bits, card.memory_clock_mhz)
    _publish_link(host, f"{folder}/io_links/0", gpu.node, CPU_NODE, PCIE_WEIGHT)
    for number, peer in enumerate(hive, 1):
        _publish_link(host, f"{folder}/io_links/{number}", gpu.node, peer.node, XGMI_WEIGHT, xgmi=True)
    for number, peer in enumerate(peers):
        _publish_link(host, f"{folder}/p2p_links/{number}", gpu.node, peer.node, 2 * PCIE_WEIGHT)


def _blank_properties(kernel: Kernel) -> dict[str, int]:
    sizes = ["cwsr_size", "ctl_stack_size"] if kernel.publishes_queue_sizes else []
    return dict.fromkeys(_NODE_PROPERTIES.split() + sizes, 0)


def _publish_node(host: MockHost, folder: str, gpu_id: int, name: str, properties: dict[str, int]) -> None:
    host.add_text(f"{folder}/gpu_id", f"{gpu_id}\n")
    host.add_text(f"{folder}/name", f"{name}\n")
    host.add_text(f"{folder}/properties", _lines(properties))
    for kind in ("caches", "io_links", "p2p_links"):
        host.add_folder(f"{folder}/{kind}")


def _publish_bank(host: MockHost, node: str, heap: int, size: int, width: int, clock: int) -> None:
    properties = {"heap_type": heap, "size_in_bytes": size, "flags": 0, "width": width, "mem_clk_max": clock}
    host.add_text(f"{node}/mem_banks/0/properties", _lines(properties))


def _publish_link(host: MockHost, folder: str, source: int, target: int, weight: int, *, xgmi: bool = False) -> None:
    properties = {
        "type": kfd.HSA_IOLINK_TYPE_XGMI if xgmi else kfd.HSA_IOLINK_TYPE_PCIEXPRESS,
        "version_major": 0,
        "version_minor": 0,
        "node_from": source,
        "node_to": target,
        "weight": weight,
        "min_latency": 0,
        "max_latency": 0,
        "min_bandwidth": 0,
        "max_bandwidth": PCIE_MEGABYTES_PER_SECOND,
        "recommended_transfer_size": 0,
        "flags": kfd.HSA_IOLINK_FLAGS_ENABLED,
    }
    host.add_text(f"{folder}/properties", _lines(properties))


def _publish_device(host: MockHost, folder: str, gpu: Gpu, vram_used: Callable[[], int]) -> None:
    card = gpu.card
    class_code = ACCELERATOR_CLASS if card.cdna else DISPLAY_CLASS
    host.add_text(f"{folder}/vendor", f"{VENDOR_ID:#06x}\n")
    host.add_text(f"{folder}/device", f"{card.device_id:#06x}\n")
    host.add_text(f"{folder}/class", f"{class_code:#08x}\n")
    host.add_text(
        f"{folder}/uevent",
        f"DRIVER=amdgpu\nPCI_CLASS={class_code:X}\nPCI_ID={VENDOR_ID:04X}:{card.device_id:04X}\n"
        f"PCI_SLOT_NAME={gpu.pci_address}\n",
    )
    host.add_text(f"{folder}/mem_info_vram_total", f"{card.vram_bytes}\n")
    host.add_text(f"{folder}/mem_info_vis_vram_total", f"{card.visible_vram_bytes}\n")
    host.add_text(f"{folder}/mem_info_vram_used", lambda: f"{vram_used()}\n")
    for name, reading in (IDLE_READINGS | ({} if gpu.card.cdna else EDGE_READINGS)).items():
        host.add_text(f"{folder}/hwmon/hwmon{FIRST_HWMON + gpu.index}/{name}", f"{reading}\n")
    blocks = (("GC", GC_HWID, card.gc_version), ("SDMA0", SDMA0_HWID, card.sdma_version))
    for name, hardware_id, version in (*blocks, ("NBIF", NBIF_HWID, card.nbio_version)):
        for block in (name, hardware_id):
            for part, number in zip(("major", "minor", "revision"), version, strict=True):
                host.add_text(f"{folder}/ip_discovery/die/0/{block}/0/{part}", f"{number}\n")


def _lines(properties: dict[str, int]) -> str:
    return "".join(f"{name} {value}\n" for name, value in properties.items())
