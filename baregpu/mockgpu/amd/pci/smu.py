"""The power-management processor (SMU): features, clocks, tables and the mode-1 reset."""

from collections.abc import Callable
from functools import partial

from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.mockgpu.amd.pci.asic import bindings
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.hub import Hub
from baregpu.mockgpu.pci.core import ALL_ONES, Refused

# Each mailbox: message, argument, response.
MAILBOX = tuple(f"MP1_SMN_C2PMSG_{number}" for number in (66, 82, 90))
DEBUG_MAILBOX = tuple(f"MP1_SMN_C2PMSG_{number}" for number in (75, 53, 54))
DEBUG_MODE1_RESET = 2  # DEBUGSMC_MSG_Mode1Reset in smu_v13_0_0_ppt.c and smu_v14_0_2_ppt.c
FLAGS = "MP1_FIRMWARE_FLAGS"
ALL_FEATURES = (1 << 64) - 1
LEVEL_COUNT = 0xFF  # In place of a level, this asks how many there are (smu_v13_0_get_dpm_level_count).
FINE_GRAINED = 1 << 31
HALF_MASK = 0xFFFF
OTHER_TABLE_BYTES = 1024
OTHER_CLOCK_LEVELS = (500, 1500)


class Smu:
    def __init__(self, core: Core, hub: Hub, reset: Callable[[], None]) -> None:
        self.busy: Callable[[], bool] = lambda: False
        """Whether a queue has work, for the metrics."""
        self._core, self._state, self._registers = core, core.state, core.registers
        self._hub, self._reset = hub, reset
        self._api = api = bindings(core.asic.smu_interface)
        prefix = "PPSMC_MSG_"
        self._names = {value: name.removeprefix(prefix) for name, value in vars(api).items() if name.startswith(prefix)}
        self._levels = {
            api.PPCLK_GFXCLK: (500, core.card.engine_clock_mhz),
            api.PPCLK_UCLK: (96, 456, 772, core.card.memory_clock_mhz),
            api.PPCLK_FCLK: (601, 1000, 1600, 2301),
        }
        self._handlers = self._list_handlers()
        registers = core.registers
        registers.add(FLAGS, (api.MP1_Public | api.smnMP1_FIRMWARE_FLAGS) // WORD_BYTES, "MP1")
        registers.readers[FLAGS] = lambda: int(self.running)
        registers.writers[MAILBOX[0]] = self._message
        registers.writers[DEBUG_MAILBOX[0]] = self._debug_message

    @property
    def running(self) -> bool:
        return bool(self._state["smu version"])

    @property
    def accepts_firmware(self) -> bool:
        return not self.running or bool(self._state["smu unloading"])

    @property
    def has_powered_graphics(self) -> bool:
        return bool(self._state["graphics powered"])

    @property
    def graphics_asleep(self) -> bool:
        return bool(self._state["gfxoff allowed"]) and not self.busy()

    def start(self, version: int) -> None:
        self._state["smu version"], self._state["smu unloading"] = version or 1, 0
        self._state["allowed features"] = ALL_FEATURES
        self._state["power limit"] = self._core.asic.power_limit_watts
        self._registers.set(MAILBOX[2], self._api.PPSMC_Result_OK)

    def pretend_booted(self, version: int) -> None:
        """As amdgpu leaves it."""
        self.start(version)
        self._state["features"], self._state["graphics powered"] = ALL_FEATURES, 1

    def _list_handlers(self) -> dict[str, Callable[[int], int | None]]:
        """Each takes the argument, and may return a new one. The chip's other messages are accepted and do nothing."""
        state = self._state
        handlers: dict[str, Callable[[int], int | None]] = {
            "TestMessage": lambda argument: argument + 1 & ALL_ONES,
            "GetSmuVersion": lambda _: state["smu version"],
            "GetDriverIfVersion": lambda _: self._core.asic.smu_interface_version,
            "EnableAllSmuFeatures": self._enable_features,
            "DisableAllSmuFeatures": lambda _: state.__setitem__("features", 0),
            "TransferTableSmu2Dram": self._export_table,
            "TransferTableDram2Smu": self._import_table,
            "GetDpmFreqByIndex": self._level,
            "GetMinDpmFreq": lambda argument: self._clock_levels(argument)[0],
            "GetMaxDpmFreq": lambda argument: self._clock_levels(argument)[-1],
            "GetDcModeMaxDpmFreq": lambda argument: self._clock_levels(argument)[-1],
            "GetPptLimit": lambda _: state["power limit"],
            "SetPptLimit": partial(state.__setitem__, "power limit"),
            "AllowGfxOff": lambda _: state.__setitem__("gfxoff allowed", 1),
            "DisallowGfxOff": lambda _: state.__setitem__("gfxoff allowed", 0),
            "PrepareMp1ForUnload": lambda _: state.__setitem__("smu unloading", 1),
            "Mode1Reset": self._wrong_reset,
        }
        for half, shift in (("Low", 0), ("High", WORD_BITS)):
            handlers[f"SetDriverDramAddr{half}"] = partial(self._set_half, "table address", shift)
            handlers[f"SetAllowedFeaturesMask{half}"] = partial(self._set_half, "allowed features", shift)
            handlers[f"EnableSmuFeatures{half}"] = partial(self._switch_features, True, shift)
            handlers[f"DisableSmuFeatures{half}"] = partial(self._switch_features, False, shift)
            handlers[f"GetRunningSmuFeatures{half}"] = partial(self._running_features, shift)
        for limit in ("SoftMin", "SoftMax", "HardMin", "HardMax"):
            handlers[f"Set{limit}ByFreq"] = partial(self._limit_clock, limit)
        return handlers

    def _hears(self, name: str, mailbox: tuple[str, ...]) -> bool:
        core = self._core
        core.counters.smu_messages += 1
        core.record("smu", name, self._registers.get(mailbox[1]))
        if not self.running:
            core.log("SMU", f"{name}: no answer: its firmware is not loaded (psp_load_smu_fw)")
        elif core.injected("smu-silent", core.counters.smu_messages):
            core.log("SMU", f"{name}: no answer, as fault=smu-silent asks")
        elif self._registers.get(mailbox[2]):
            core.refuse("SMU", f"{name} is ignored: {mailbox[2]} still holds the last response (smu_cmn.c clears it)")
        else:
            return True
        return False

    def _message(self, message: int) -> None:
        api, (own, argument, response) = self._api, MAILBOX
        name = self._names.get(message, f"{message:#x}")
        self._registers.set(own, message)
        if not self._hears(name, MAILBOX):
            return
        status = api.PPSMC_Result_OK
        if message not in self._names:
            self._core.refuse("SMU", f"there is no message {name} ({self._core.asic.smu_interface}'s ppsmc.h)")
            status = api.PPSMC_Result_UnknownCmd
        elif handler := self._handlers.get(name):
            try:
                if (result := handler(self._registers.get(argument))) is not None:
                    self._registers.set(argument, result)
            except Refused as refusal:
                self._core.refuse("SMU", f"{name}: {refusal}")
                status = api.PPSMC_Result_CmdRejectedPrereq
        self._registers.set(response, status)

    def _debug_message(self, message: int) -> None:
        resets = message == DEBUG_MODE1_RESET
        if self._hears("DebugMode1Reset" if resets else f"Debug{message:#x}", DEBUG_MAILBOX):
            if resets:
                self._reset()
            self._registers.set(DEBUG_MAILBOX[2], self._api.PPSMC_Result_OK)

    def _wrong_reset(self, argument: int) -> None:
        raise Refused("this chip is reset through the debug mailbox (smu_v13_0_0_mode1_reset)")

    def _set_half(self, key: str, shift: int, value: int) -> None:
        self._state[key] = self._state[key] & ~(ALL_ONES << shift) | value << shift

    def _running_features(self, shift: int, argument: int) -> int:
        return self._state["features"] >> shift & ALL_ONES

    def _switch_features(self, on: bool, shift: int, mask: int) -> None:
        features = self._state["features"]
        self._state["features"] = features | mask << shift if on else features & ~(mask << shift)

    def _enable_features(self, argument: int) -> None:
        self._table_address()
        self._state["features"], self._state["graphics powered"] = self._state["allowed features"], 1

    def _table_address(self) -> int:
        if not (address := self._state["table address"]):
            raise Refused("SetDriverDramAddrHigh and Low must come first (smu_smc_hw_setup)")
        self._hub.read(address, WORD_BYTES)
        return address

    def _check_table(self, argument: int) -> int:
        if (table := argument & HALF_MASK) >= self._api.TABLE_COUNT:
            raise Refused(f"there is no table {table} (smu_cmn_update_table)")
        return table

    def _export_table(self, argument: int) -> None:
        metrics = self._check_table(argument) == self._api.TABLE_SMU_METRICS
        self._hub.write(self._table_address(), self._metrics() if metrics else bytes(OTHER_TABLE_BYTES))

    def _import_table(self, argument: int) -> None:
        self._check_table(argument)
        self._table_address()

    def _clock_levels(self, argument: int) -> tuple[int, ...]:
        """In MHz, of the clock that the upper half of an argument names."""
        if (clock := argument >> 16) >= self._api.PPCLK_COUNT:
            raise Refused(f"there is no clock {clock} (PPCLK_e)")
        if not self._state["features"]:
            raise Refused("clocks have levels only after EnableAllSmuFeatures (smu_cmn_clk_dpm_is_enabled)")
        return self._levels.get(clock, OTHER_CLOCK_LEVELS)

    def _level(self, argument: int) -> int:
        levels, index = self._clock_levels(argument), argument & HALF_MASK
        if index == LEVEL_COUNT:
            return len(levels) | (FINE_GRAINED if argument >> 16 == self._api.PPCLK_GFXCLK else 0)
        if index >= len(levels):
            raise Refused(
                f"the clock has {len(levels)} levels, so none is number {index} (smu_v13_0_set_single_dpm_table)"
            )
        return levels[index]

    def _limit_clock(self, limit: str, argument: int) -> None:
        self._clock_levels(argument)
        self._state[f"{limit} {argument >> 16}"] = argument & HALF_MASK

    def _frequency(self, clock: int, busy: bool) -> int:
        levels, state = self._levels.get(clock, OTHER_CLOCK_LEVELS), self._state
        wanted = max(levels[-1] if busy else 0, state[f"SoftMin {clock}"], state[f"HardMin {clock}"])
        ceiling = min(state[f"{limit} {clock}"] or levels[-1] for limit in ("SoftMax", "HardMax"))
        return max(levels[0], min(wanted, ceiling, levels[-1]))

    def _metrics(self) -> bytes:
        """Made-up figures: one set while a queue has work, and one at rest."""
        api, busy = self._api, self.busy()
        table = api.SmuMetricsExternal_t()
        metrics = table.SmuMetrics
        for clock in range(api.PPCLK_COUNT):
            metrics.CurrClock[clock] = self._frequency(clock, busy)
        for name, clock in (("Gfxclk", api.PPCLK_GFXCLK), ("Fclk", api.PPCLK_FCLK), ("Memclk", api.PPCLK_UCLK)):
            for moment in ("PreDs", "PostDs"):
                setattr(metrics, f"Average{name}Frequency{moment}", metrics.CurrClock[clock])
        metrics.AverageGfxclkFrequencyTarget = metrics.CurrClock[api.PPCLK_GFXCLK]
        metrics.AverageGfxActivity, metrics.AverageUclkActivity = (100, 50) if busy else (0, 0)
        metrics.AverageSocketPower = metrics.AverageTotalBoardPower = self._state["power limit"] if busy else 20
        for sensor, idle, loaded in ((api.TEMP_EDGE, 35, 60), (api.TEMP_HOTSPOT, 42, 80), (api.TEMP_MEM, 48, 74)):
            metrics.AvgTemperature[sensor] = loaded if busy else idle
        metrics.AvgVoltage[0] = 950 if busy else 700
        metrics.AvgFanRpm, metrics.AvgFanPwm = (1700, 50) if busy else (0, 0)
        metrics.MetricsCounter = self._core.counters.smu_messages
        return bytes(table)
