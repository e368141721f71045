"""amdgpu's render nodes, /dev/dri/renderD* (amdgpu_kms.c)."""

from __future__ import annotations

import ctypes
import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from baregpu.autogen import amdgpu_drm as drm
from baregpu.core.units import CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu import ioctl
from baregpu.mockgpu.amd.card import CLOCK_HZ, Card, clock_counter
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockFile, MockHost
from baregpu.mockgpu.kfd.gpu import PAGE, Gpu
from baregpu.mockgpu.kfd.memory import GTT_BYTES, PAGE_TABLE_RESERVE_BYTES, Memory
from baregpu.mockgpu.user_memory import Caller

if TYPE_CHECKING:
    from baregpu.mockgpu.kfd.process import Process

GPUVM_BASE = 0x10000  # AMDGPU_VA_RESERVED_BOTTOM
GPUVM_END = 1 << 47  # AMDGPU_GMC_HOLE_START
DRM_MAJOR = 226
# By the major version of the graphics block. A family's chips differ in their revisions (soc15.c, soc21.c, soc24.c).
FAMILIES = {9: drm.AMDGPU_FAMILY_AI, 11: drm.AMDGPU_FAMILY_GC_11_0_0, 12: drm.AMDGPU_FAMILY_GC_12_0_0}
EXTERNAL_REVISIONS = {9: 0x46, 11: 0x01, 12: 0x50}
DRIVER_VERSION = (3, 59, 0)  # KMS_DRIVER_MAJOR and so on, in amdgpu_drv.c
DRIVER_STRINGS = {"name": b"amdgpu", "date": b"0", "desc": b"AMD GPU"}
GB_ADDR_CONFIG = 0x263E
"""The one register that libdrm reads when it opens a card. It describes the tiling of images, and reads as zero."""


class RenderFile(MockFile):
    def __init__(self, host: MockHost, gpu: Gpu, current_process: Callable[[], Process]) -> None:
        super().__init__(host, f"renderD{gpu.render_minor}")
        self.gpu = gpu
        self._current_process = current_process

    def ioctl(self, request: int, argument: ioctl.Argument) -> int:
        with self.system_call(f"ioctl {request:#x}"):
            process, number = self._current_process(), ioctl.number(request)
            if number == ioctl.number(drm.DRM_IOCTL_VERSION):
                with ioctl.kernel_copy(request, argument, drm.drm_version_t, drm.DRM_IOCTL_VERSION) as version:
                    _version(version, process.user)
            elif number == ioctl.number(drm.DRM_IOCTL_AMDGPU_INFO):
                with ioctl.kernel_copy(request, argument, drm.drm_amdgpu_info, drm.DRM_IOCTL_AMDGPU_INFO) as args:
                    if not args.return_pointer or not args.return_size:
                        raise Refusal(errno.EINVAL, "there is no room for the answer (amdgpu_info_ioctl)")
                    process.user.write(args.return_pointer, self._info(args, process.memory)[: args.return_size])
            else:
                raise Refusal(errno.EINVAL, "of a render node's ioctls, the mock models only VERSION and AMDGPU_INFO")
        return 0

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        process = self._current_process()
        with process.lock:
            return process.memory.map_for_cpu(self, self.gpu, offset, size, at)

    def _info(self, args: drm.drm_amdgpu_info, memory: Memory) -> bytes:
        card, used = self.gpu.card, memory.vram_used(self.gpu)
        match args.query:
            case drm.AMDGPU_INFO_ACCEL_WORKING:
                return bytes(ctypes.c_uint32(1))
            case drm.AMDGPU_INFO_TIMESTAMP:
                return bytes(ctypes.c_uint64(clock_counter()))
            case drm.AMDGPU_INFO_VRAM_USAGE:
                return bytes(ctypes.c_uint64(used))
            case drm.AMDGPU_INFO_READ_MMR_REG:
                if (args.read_mmr_reg.dword_offset, args.read_mmr_reg.count) != (GB_ADDR_CONFIG, 1):
                    raise Refusal(errno.EFAULT, "of the registers that amdgpu shows, the mock has only GB_ADDR_CONFIG")
                return bytes(ctypes.c_uint32(0))
            case drm.AMDGPU_INFO_DEV_INFO:
                return bytes(_device_info(card))
            case drm.AMDGPU_INFO_MEMORY:
                usable = card.vram_bytes - PAGE_TABLE_RESERVE_BYTES
                visible = card.visible_vram_bytes
                heaps = drm.drm_amdgpu_memory_info(
                    vram=_heap(card.vram_bytes, usable, used),
                    cpu_accessible_vram=_heap(visible, min(visible, usable), used if card.large_bar else 0),
                    gtt=_heap(GTT_BYTES, GTT_BYTES, memory.gtt_used),
                )
                return bytes(heaps)
        raise Refusal(errno.EINVAL, f"the mock does not model the AMDGPU_INFO query {args.query:#x}")


def _version(args: drm.drm_version_t, user: Caller) -> None:
    """A caller asks twice: for the lengths, and then for the strings (drm_copy_field)."""
    args.version_major, args.version_minor, args.version_patchlevel = DRIVER_VERSION
    for field, text in DRIVER_STRINGS.items():
        address, room = getattr(args, field), getattr(args, f"{field}_len")
        setattr(args, f"{field}_len", len(text))
        if address:
            user.write(address, text[:room])


def _heap(total: int, usable: int, used: int) -> drm.drm_amdgpu_heap_info:
    return drm.drm_amdgpu_heap_info(
        total_heap_size=total, usable_heap_size=usable, heap_usage=used, max_allocation=usable * 3 // 4
    )


def _device_info(card: Card) -> drm.drm_amdgpu_info_device:
    info = drm.drm_amdgpu_info_device(
        device_id=card.device_id,
        external_rev=EXTERNAL_REVISIONS[card.gfx_version[0]],
        family=FAMILIES[card.gfx_version[0]],
        num_shader_engines=card.engines_per_xcc,
        num_shader_arrays_per_engine=card.arrays_per_engine,
        num_cu_per_sh=card.compute_units_per_array,
        cu_active_number=card.compute_units,
        gpu_counter_freq=CLOCK_HZ // 1000,
        max_engine_clock=card.engine_clock_mhz * 1000,
        max_memory_clock=card.memory_clock_mhz * 1000,
        virtual_address_offset=GPUVM_BASE,
        virtual_address_max=GPUVM_END,
        virtual_address_alignment=PAGE,
        gart_page_size=PAGE,
        vram_bit_width=card.memory_bus_bits,
        wave_front_size=card.chip.wave_size,
    )
    rows = len(info.cu_bitmap)
    for unit in range(card.compute_units // card.xccs):  # The first XCC's (gfx_v9_4_3_get_cu_info)
        array, bit = divmod(unit, card.compute_units_per_array)
        engine, place = divmod(array, card.arrays_per_engine)
        # Engines beyond the fourth continue in the spare columns (gfx_v11_0_get_cu_info).
        info.cu_bitmap[engine % rows][engine // rows * card.arrays_per_engine + place] |= 1 << bit
    return info
