"""What Linux tells about the GPU without opening it."""

import re

from baregpu.core.chips import A630
from baregpu.core.units import KIB
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host

DEVICE_NODE = "/dev/kgsl-3d0"
GPU = "/sys/class/kgsl/kgsl-3d0"
ALLOCATED_BYTES = "/sys/class/kgsl/kgsl/page_alloc"
PAGE_FAULT_POLICY = f"{GPU}/ft_pagefault_policy"
HALT_ON_PAGE_FAULT = 2
"""A bit of that policy: KGSL_FT_PAGEFAULT_GPUHALT_ENABLE."""
DRM_DRIVER = "/sys/bus/platform/drivers/adreno"


def driven_by_drm(host: Host) -> bool:
    return host.exists(DRM_DRIVER) and any(name.endswith(".gpu") for name in host.list_dir(DRM_DRIVER))


def other_generation(chip: str) -> str | None:
    """The refusal, if it is one. Even the other 6xx differ in their register files and in the settings they need."""
    return None if chip == A630.name else f"baregpu drives only the Adreno 630, not the Adreno {chip[1:]}"


def halts_on_page_fault(host: Host) -> bool:
    return bool((_number(host, PAGE_FAULT_POLICY) or 0) & HALT_ON_PAGE_FAULT)


def total_memory(host: Host) -> int | None:
    found = re.search(r"^MemTotal: *(\d+)", host.optional_text("/proc/meminfo"), re.MULTILINE)
    return int(found[1]) * KIB if found else None


def sensors(host: Host) -> Sensors:
    hertz, millidegrees = _number(host, f"{GPU}/gpuclk"), _number(host, f"{GPU}/temp")
    return Sensors(
        core_mhz=None if hertz is None else hertz / 1e6,
        temperature_c=None if millidegrees is None else millidegrees / 1e3,
        memory_used_bytes=_number(host, ALLOCATED_BYTES),
        memory_total_bytes=total_memory(host),
    )


def _number(host: Host, path: str) -> int | None:
    try:
        return int(host.optional_text(path), 0)
    except ValueError:
        return None
