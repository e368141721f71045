"""The page of shared data, which the firmware refreshes while polling is on (gpu_user_shared_data.c, cl00de.h)."""

import ctypes

from baregpu.autogen import nv_rm as rm
from baregpu.autogen import nv_rpc as rpc
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.pci.gsp.manager import Manager, control, manager_of
from baregpu.mockgpu.nv.pci.physical import Aperture
from baregpu.mockgpu.nvrm.gpu import PAGE
from baregpu.mockgpu.nvrm.objects import Subdevice
from baregpu.mockgpu.nvrm.status import Failed
from baregpu.mockgpu.worker import Worker

# The readings are made up: one set at rest, and the card's limits while a channel has work.
# A boost raises only the clocks.
IDLE_CLOCK_MHZ, IDLE_MEMORY_CLOCK_MHZ, IDLE_WATTS, IDLE_CELSIUS, BUSY_CELSIUS = 210, 405, 20, 35, 60
STEPS_PER_DEGREE = 256  # NvTemp
SHORTEST_PERIOD_MILLISECONDS = 10


class Poller(Worker):
    """The first readings come some time after the control has returned."""

    def __init__(self, manager: Manager, address: int, mask: int, milliseconds: int) -> None:
        core = manager.core
        super().__init__("GSP sensors", lambda error: core.transact(core.refuse, "GSP's shared data", error))
        self._manager, self._address, self._mask = manager, address, mask
        self._seconds = max(milliseconds, SHORTEST_PERIOD_MILLISECONDS) / 1000
        self.start()

    def work(self) -> None:
        self.pause(0)  # A new worker starts with a wake-up.
        self.pause(SHORTEST_PERIOD_MILLISECONDS / 1000)
        while not self.stopped:
            for name, reading in self._measure().items():
                place = self._address + vars(rpc.RUSD_SENSORS)[name].offset
                self._manager.mmu.memory.write(Aperture.SYSTEM, place, bytes(reading))
            self.pause(self._seconds)

    def _measure(self) -> dict[str, ctypes.Structure]:
        card, now = self._manager.core.card, timer_nanoseconds()
        busy = not all(channel.hardware.idle for channel in self._manager.adapter.channels.values())
        readings: dict[str, ctypes.Structure] = {}
        if self._mask & rpc.RUSD_POLL_CLOCK:
            fast = busy or self._manager.boosted
            engine = card.engine_clock_mhz if fast else IDLE_CLOCK_MHZ
            memory = card.memory_clock_mhz if fast else IDLE_MEMORY_CLOCK_MHZ
            readings["clocks"] = rpc.RUSD_CLOCKS(now, engine, memory, engine, engine)
        if self._mask & rpc.RUSD_POLL_THERMAL:
            celsius = BUSY_CELSIUS if busy else IDLE_CELSIUS
            readings["gpuTemperature"] = rpc.RUSD_TEMPERATURE(now, celsius * STEPS_PER_DEGREE)
        if self._mask & rpc.RUSD_POLL_POWER:
            watts = card.power_limit_watts if busy else IDLE_WATTS
            readings["averagePower"] = readings["instantPower"] = rpc.RUSD_POWER(now, watts * 1000)
        return readings


@control(rpc.NV2080_CTRL_CMD_INTERNAL_INIT_USER_SHARED_DATA, rpc.NV2080_CTRL_INTERNAL_INIT_USER_SHARED_DATA_PARAMS)
def _take_page(subdevice: Subdevice, params: rpc.NV2080_CTRL_INTERNAL_INIT_USER_SHARED_DATA_PARAMS) -> None:
    manager = manager_of(subdevice)
    manager.check_memory("the shared data", Aperture.SYSTEM, params.physAddr, ctypes.sizeof(rpc.RUSD_SENSORS), PAGE)
    manager.stop_polling()
    manager.shared_data = params.physAddr


@control(rpc.NV2080_CTRL_CMD_INTERNAL_USER_SHARED_DATA_SET_DATA_POLL, rpc.NV2080_CTRL_RUSD_POLL_PARAMS)
def _set_polling(subdevice: Subdevice, params: rpc.NV2080_CTRL_RUSD_POLL_PARAMS) -> None:
    manager = manager_of(subdevice)
    if manager.shared_data is None:
        raise Failed(nv.NV_ERR_INVALID_STATE, "INIT_USER_SHARED_DATA must come first (gpuCreateRusdMemory)")
    manager.stop_polling()
    if params.polledDataMask:
        manager.poller = Poller(manager, manager.shared_data, params.polledDataMask, params.pollFrequencyMs)


@control(rpc.NV2080_CTRL_CMD_INTERNAL_PERF_BOOST_SET_2X, rpc.NV2080_CTRL_INTERNAL_PERF_BOOST_SET_PARAMS_2X)
def _boost(subdevice: Subdevice, params: rpc.NV2080_CTRL_INTERNAL_PERF_BOOST_SET_PARAMS_2X) -> None:
    """The mock has two levels of clocks, and keeps a boost until it is cleared."""
    flags, endless = rm.NV2080_CTRL_PERF_BOOST_FLAGS, params.duration == rm.NV2080_CTRL_PERF_BOOST_DURATION_INFINITE
    command = flags["CMD"].decode(params.flags)
    too_long = params.duration > rm.NV2080_CTRL_PERF_BOOST_DURATION_MAX and not endless
    if too_long or command > flags.value("CMD", "BOOST_TO_MAX"):
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, "an unknown command, or a boost of over an hour (ctrl2080perf.h)")
    manager_of(subdevice).boosted = command != flags.value("CMD", "CLEAR")
