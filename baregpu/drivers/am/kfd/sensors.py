"""A card's clocks, temperature, power and memory, from amdgpu's files in sysfs (amdgpu_pm.c, amdgpu_vram_mgr.c)."""

from baregpu.drivers.am.kfd.topology import Node
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host
from baregpu.host.pci import sysfs

HERTZ_PER_MHZ = 1e6
MILLIDEGREES = 1e3
MICROWATTS = 1e6


def read_sensors(host: Host, node: Node) -> Sensors:
    """Needs no permission, and does not open the card."""
    device = f"{sysfs.DEVICES}/{node.pci_address}"
    names = host.list_dir(f"{device}/hwmon") if host.exists(f"{device}/hwmon") else []

    def monitored(unit: float, *files: str) -> float | None:
        readings = (_read(host, f"{device}/hwmon/{name}/{file}") for name in names for file in files)
        return next((reading / unit for reading in readings if reading is not None), None)

    return Sensors(
        core_mhz=monitored(HERTZ_PER_MHZ, "freq1_input"),
        memory_mhz=monitored(HERTZ_PER_MHZ, "freq2_input"),
        temperature_c=monitored(MILLIDEGREES, "temp1_input", "temp2_input"),  # the edge, else the hot spot
        power_w=monitored(MICROWATTS, "power1_average", "power1_input"),
        memory_used_bytes=_read(host, f"{device}/mem_info_vram_used"),
        memory_total_bytes=_read(host, f"{device}/mem_info_vram_total"),
    )


def _read(host: Host, path: str) -> int | None:
    """amdgpu leaves out the files of missing sensors, and fails reads while the card sleeps or is being reset."""
    try:
        return int(host.read_text(path))
    except (OSError, ValueError):
        return None
