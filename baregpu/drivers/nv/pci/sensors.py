"""Clocks, temperature and power, which the GSP writes to a page of ours when asked (gpu_user_shared_data.c)."""

import contextlib
import threading
from typing import Any

from baregpu.autogen import nv_rpc
from baregpu.core.errors import DeviceTimeout
from baregpu.drivers.nv.pci.queries import FirmwareGpu
from baregpu.drivers.nv.rm.interface import RmError
from baregpu.hcq.sensors import Sensors
from baregpu.host.clock import Clock
from baregpu.host.memory import PAGE_BYTES
from baregpu.host.pci.function import PciFunction
from baregpu.native.fence import memory_fence

WANTED = nv_rpc.RUSD_POLL_CLOCK | nv_rpc.RUSD_POLL_POWER | nv_rpc.RUSD_POLL_THERMAL
FIRST_READING_SECONDS = 1.5
"""The firmware samples twice a second."""
NO_READING = (0, (1 << 64) - 1)
"""The timestamps of one that the board lacks, and of one that is being written."""
ATTEMPTS = 10
DEGREE = 256


class SensorPage:
    """Nothing is sent before the first `read`, so no computation depends on these controls."""

    def __init__(self, gpu: FirmwareGpu, function: PciFunction, clock: Clock) -> None:
        self._gpu = gpu
        self._function = function
        self._clock = clock
        self._lock = threading.Lock()
        self._page: nv_rpc.RUSD_SENSORS | None = None

    def read(self) -> Sensors:
        with self._lock:
            page = self._page or self._subscribe()
        clocks, heat = _settled(page.clocks), _settled(page.gpuTemperature)
        power = _settled(page.averagePower) or _settled(page.instantPower)
        return Sensors(
            core_mhz=clocks and clocks.graphicsMHz,
            memory_mhz=clocks and clocks.memoryMHz,
            temperature_c=heat and heat.temperature / DEGREE,
            power_w=power and power.gpuMilliwatts / 1000,
        )

    def _subscribe(self) -> nv_rpc.RUSD_SENSORS:
        memory = self._function.allocate_dma(PAGE_BYTES)
        page = self._page = nv_rpc.RUSD_SENSORS.from_address(memory.mapping.address)

        def sampled() -> bool:
            power = page.averagePower.timestamp or page.instantPower.timestamp
            return bool(page.clocks.timestamp and page.gpuTemperature.timestamp and power)

        with contextlib.suppress(RmError, DeviceTimeout):  # a board need not have every sensor
            self._gpu.ask("INTERNAL_INIT_USER_SHARED_DATA", physAddr=memory.address())
            self._gpu.ask("INTERNAL_USER_SHARED_DATA_SET_DATA_POLL", "RUSD_POLL", polledDataMask=WANTED)
            self._clock.wait_until(sampled, seconds=FIRST_READING_SECONDS, what="the first reading")
        return page


def _settled(live: Any) -> Any:
    """A copy that the firmware did not change meanwhile, or None."""
    for _ in range(ATTEMPTS):
        stamp = live.timestamp
        memory_fence()
        copy = type(live).from_buffer_copy(live)
        memory_fence()
        if stamp not in NO_READING and stamp == live.timestamp:
            return copy
    return None
