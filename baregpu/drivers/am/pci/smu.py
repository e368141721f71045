"""The power manager: features, clocks, sensors and resets (amdgpu_smu.c, smu_v13_0_0_ppt.c, smu_v14_0_2_ppt.c)."""

import ctypes
from dataclasses import replace

from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.mmio import fixed_register
from baregpu.hcq.sensors import Sensors
from baregpu.host.pci.mmio import halves

# The mailboxes.
MESSAGE = "C2PMSG_66"
ARGUMENT = "C2PMSG_82"
RESPONSE = "C2PMSG_90"
DEBUG_MESSAGE = "C2PMSG_75"
DEBUG_ARGUMENT = "C2PMSG_53"
DEBUG_RESPONSE = "C2PMSG_54"

DEBUG_MODE1_RESET = 2
INTERRUPTS_ENABLED = 1
SMU_SECONDS = 5.0
PROBE_SECONDS = 0.1
CLOCKS = ("GFXCLK", "SOCCLK", "UCLK", "FCLK")
CLOCK_SHIFT = 16
COUNT_LEVELS = 0xFF
NO_LIMIT = 0xFFFF


class Refused(DeviceUnavailable):
    """The SMU answered, but with an error."""


class Smu:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._abi = abi = chip.family.smu
        self._mailboxes = chip.block("MP1").within("MP1_SMN_")
        self._flags = fixed_register("MP1_FIRMWARE_FLAGS", (abi.MP1_Public | abi.smnMP1_FIRMWARE_FLAGS) // WORD_BYTES)
        self._table = chip.layout.smu_table
        self._unanswered = False
        self._facts: list[str] = []

    def is_running(self) -> bool:
        """smu_v13_0_check_fw_status."""
        return bool(self._chip.mmio.read(self._flags) & INTERRUPTS_ENABLED)

    def can_reset(self) -> bool:
        """No source says that the flag outlives amdgpu's unload, so an answer counts too."""
        if self.is_running():
            return True
        self._post("GetSmuVersion", 0)
        try:
            self._mailboxes.wait(RESPONSE, bool, "the SMU's answer", PROBE_SECONDS)
        except DeviceTimeout:
            return False
        return True

    def reset_card(self) -> None:
        """A mode-1 reset, of all but the bus interface. No access is allowed meanwhile (smu_v13_0_0_mode1_reset)."""
        # amdgpu clears the response last. Here that comes first, so that no write can meet the reset.
        self._mailboxes.write(DEBUG_RESPONSE, 0)
        self._mailboxes.write(DEBUG_ARGUMENT, 0)
        self._mailboxes.write(DEBUG_MESSAGE, DEBUG_MODE1_RESET)
        self._chip.clock.sleep(self._chip.family.reset_seconds)
        self._unanswered = False

    def connect(self) -> None:
        """Await the firmware, and tell it where tables pass through (smu_start_smc_engine, smu_smc_hw_setup)."""
        self._chip.clock.wait_until(self.is_running, seconds=SMU_SECONDS, what="the SMU firmware's start")
        version, interface = self.send("GetSmuVersion"), self.send("GetDriverIfVersion")
        self._facts = [f"SMU firmware {version:#x}, interface {interface:#x}"]
        for name, place in (("Driver", self._table), ("Tools", self._chip.layout.smu_log)):
            low, high = halves(self._chip.mc_address(place.address))
            self.send(f"Set{name}DramAddrHigh", high)
            self.send(f"Set{name}DramAddrLow", low)

    def enable_features(self) -> None:
        """This also powers the graphics core (smu_smc_hw_setup). The power-play table stays the one it booted with."""
        self.send("EnableAllSmuFeatures")
        if not self._running_features():
            raise DeviceUnavailable("the SMU runs none of its features")

    def keep_graphics_powered(self) -> None:
        """With GFXOFF, an idle core would lose its queues and stop answering (smu_v13_0_gfx_off_control)."""
        self._request("DisallowGfxOff")

    def raise_clocks(self) -> None:
        """As amdgpu's performance level "high". Limits on power and heat still hold."""
        features = self._running_features()
        self._facts.append(f"SMU features {features:#x}")
        for clock in self._managed_clocks(features):
            # The top bit of each answer is a flag (smu_v13_0_get_dpm_freq_by_index).
            if levels := self._request("GetDpmFreqByIndex", clock | COUNT_LEVELS) & COUNT_LEVELS:
                highest = self._request("GetDpmFreqByIndex", clock | levels - 1) & NO_LIMIT
                if highest:
                    self._limit(clock, highest, highest)

    def release_clocks(self) -> None:
        """Let an idle card slow down."""
        for clock in self._managed_clocks(self._running_features()):
            self._limit(clock, 0, NO_LIMIT)

    def sensors(self) -> Sensors:
        abi = self._abi
        metrics = abi.SmuMetrics_t.from_buffer_copy(self._fetch(abi.TABLE_SMU_METRICS, ctypes.sizeof(abi.SmuMetrics_t)))
        clocks = Sensors(core_mhz=metrics.CurrClock[abi.PPCLK_GFXCLK], memory_mhz=metrics.CurrClock[abi.PPCLK_UCLK])
        return replace(clocks, temperature_c=metrics.AvgTemperature[abi.TEMP_EDGE], power_w=metrics.AverageSocketPower)

    def send(self, message: str, argument: int = 0) -> int:
        """Returns the SMU's result (smu_cmn.c)."""
        mailboxes, abi = self._mailboxes, self._abi
        with self._chip.mmio.lock:
            if self._unanswered:
                mailboxes.wait(RESPONSE, bool, "the SMU's answer to an earlier message", SMU_SECONDS)
            self._post(message, argument)
            self._unanswered = True
            response = mailboxes.wait(RESPONSE, bool, f"the SMU's answer to {message}", SMU_SECONDS)
            self._unanswered = False
            if response != abi.PPSMC_Result_OK:
                names = [name for name, value in vars(abi).items() if "_Result_" in name and value == response]
                raise Refused(f"the SMU answered {message}({argument:#x}) with {names[0] if names else hex(response)}")
            return mailboxes.read(ARGUMENT)

    def report(self) -> list[str]:
        return [*self._facts, *self._mailboxes.status(MESSAGE, ARGUMENT, RESPONSE, DEBUG_RESPONSE)]

    def _post(self, message: str, argument: int) -> None:
        self._chip.mmio.note(f"SMU message {message}({argument:#x})")
        self._mailboxes.write(RESPONSE, 0)
        self._mailboxes.write(ARGUMENT, argument)
        self._mailboxes.write(MESSAGE, getattr(self._abi, f"PPSMC_MSG_{message}"))

    def _request(self, message: str, argument: int = 0) -> int:
        """A message without which the card still computes correctly. A refusal is noted, and gives 0."""
        try:
            return self.send(message, argument)
        except Refused as error:
            self._chip.notes.append(str(error))
            return 0

    def _running_features(self) -> int:
        return self.send("GetRunningSmuFeaturesHigh") << 32 | self.send("GetRunningSmuFeaturesLow")

    def _managed_clocks(self, features: int) -> list[int]:
        """As messages name them."""
        managed = [name for name in CLOCKS if features >> getattr(self._abi, f"FEATURE_DPM_{name}_BIT") & 1]
        return [getattr(self._abi, f"PPCLK_{name}") << CLOCK_SHIFT for name in managed]

    def _limit(self, clock: int, lowest: int, highest: int) -> None:
        """In MHz (smu_v13_0_set_soft_freq_limited_range)."""
        self._request("SetSoftMaxByFreq", clock | highest)
        self._request("SetSoftMinByFreq", clock | lowest)

    def _fetch(self, table: int, size: int) -> bytes:
        with self._chip.mmio.lock:
            self.send("TransferTableSmu2Dram", table)
            return self._chip.vram.read(self._table.address, size)
