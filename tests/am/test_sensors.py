"""Sensors through amdgpu's files."""

from baregpu.drivers.am.kfd.sensors import read_sensors
from baregpu.drivers.am.kfd.topology import Node, gpu_nodes
from baregpu.hcq.sensors import Sensors
from tests.am.test_probe import PCI, Files

GIB = 1 << 30


def test_each_card_has_its_own_readings(machine):
    first, second = machine("gfx1100,gfx1201")
    held = second.alloc(GIB)
    idle, busy = (read_sensors(first.host, node) for node in gpu_nodes(first.host))
    assert (idle.core_mhz, idle.memory_mhz, idle.temperature_c, idle.power_w) == (500, 96, 38, 17)
    assert idle.memory_total_bytes == 24 * GIB
    assert idle.memory_used_bytes < held.nbytes <= busy.memory_used_bytes < busy.memory_total_bytes == 16 * GIB


def test_readings_that_are_missing_or_fail_are_left_out():
    device = f"{PCI}/0000:03:00.0"
    monitor, node = f"{device}/hwmon/hwmon7", Node(1, {"location_id": 3 << 8}, 0)
    files = {
        f"{monitor}/power1_input": "304500000\n",
        f"{monitor}/freq2_input": "",
        f"{device}/mem_info_vram_used": "0",
    }
    failing = [f"{monitor}/{name}" for name in ("freq1_input", "temp1_input", "temp2_input", "power1_average")]
    host = Files(files, forbidden=[*failing, f"{device}/mem_info_vram_total"])
    assert read_sensors(host, node) == Sensors(power_w=304.5, memory_used_bytes=0)


def test_an_mi300x_has_only_a_junction_temperature(machine):
    (gpu,) = machine("gfx942")
    assert read_sensors(gpu.host, *gpu_nodes(gpu.host)).temperature_c == 44
