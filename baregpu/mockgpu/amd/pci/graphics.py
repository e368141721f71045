"""The graphics core (GC) as a whole: its power, the RLC that boots it, and the resets of its engines."""

from functools import partial
from typing import Any

from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.pci.asic import bindings
from baregpu.mockgpu.amd.pci.compute import Mec
from baregpu.mockgpu.amd.pci.queue import Links, Queue
from baregpu.mockgpu.amd.pci.sdma import CopyEngine
from baregpu.mockgpu.amd.pci.smu import Smu
from baregpu.mockgpu.pci.core import Refused

BOOT_STATUS = "RLC_RLCS_BOOTLOAD_STATUS"
_ALWAYS_ON = ("SCRATCH_REG", "GRBM_GFX_")
_IMU_RUNNING = 0x1F  # GFX_IMU_GFX_RESET_CTRL, as imu_v11_0_wait_for_reset_status wants it.


class Graphics:
    def __init__(self, links: Links, smu: Smu) -> None:
        self._core, self._registers, self._smu = links.core, links.core.registers, smu
        self._mec = Mec(links)
        self._copy_engines = [CopyEngine(links, number) for number in range(links.core.card.sdma_engines)]
        self._queues: list[Queue[Any]] = [*self._mec.queues.values()]
        self._queues += [queue for engine in self._copy_engines for queue in engine.queues]
        registers = self._registers
        registers.readers[BOOT_STATUS] = self._read_boot_status
        registers.readers["GFX_IMU_GFX_RESET_CTRL"] = lambda: 0 if self._unbooted() else _IMU_RUNNING
        registers.readers["CP_STAT"] = self._read_processor_status
        registers.readers["GRBM_STATUS"] = partial(self._read_busy, "GRBM_STATUS", "GUI_ACTIVE")
        registers.readers["CC_GC_SHADER_ARRAY_CONFIG"] = self._read_inactive_processors
        registers.writers["GRBM_SOFT_RESET"] = self._soft_reset
        registers.writers["RLC_CAPTURE_GPU_CLOCK_COUNT"] = self._capture_clock
        registers.watch("RLC_SAFE_MODE", lambda: registers.update("RLC_SAFE_MODE", CMD=0))

    def power_on(self) -> None:
        defaults = vars(bindings(self._core.asic.blocks["GC"].registers))
        for name in self._registers.layouts:
            if name.startswith("GCVM_") and f"{name}_DEFAULT" in defaults:
                self._registers.set(name, defaults[f"{name}_DEFAULT"])
        self._registers.update("RLC_CNTL", RLC_ENABLE_F32=1)
        self._mec.power_on()
        for engine in self._copy_engines:
            engine.power_on()

    def pretend_booted(self) -> None:
        """As amdgpu leaves it."""
        self._core.state["amdgpu's queues"] = self._core.state["autoload awaited"] = 1
        self._registers.set("CP_HQD_ACTIVE", 1, next(iter(self._mec.queues)))
        self._registers.update("SDMA0_QUEUE0_RB_CNTL", RB_ENABLE=1)
        self._registers.set("SCRATCH_REG0", 0xDEADBEEF)  # From gfx_v11_0_ring_test_ring.

    def busy(self) -> bool:
        return any(queue.busy for queue in self._queues)

    def halt(self) -> None:
        """Stop the queues' threads, and leave their registers as they are."""
        for queue in self._queues:
            queue.halt()

    def check_access(self, name: str, *, write: bool) -> None:
        if self._smu.graphics_asleep:
            raise Refused(f"{name} is out of reach: after AllowGfxOff, an idle core is off (amdgpu_gfx_off_ctrl)")
        if write and not name.startswith(_ALWAYS_ON) and (reason := self._unbooted() or self._unawaited()):
            raise Refused(f"the write to {name} is lost, as the core is not up: {reason}")

    def _unbooted(self) -> str:
        if not self._core.state["autoloaded"]:
            return "the PSP has not started the RLC's autoload (psp_rlc_autoload_start)"
        if not self._smu.has_powered_graphics:
            return "the SMU has not had EnableAllSmuFeatures (smu_hw_init comes before gfx_v11_0_hw_init)"
        if self._core.injected("rlc-silent"):
            return "the RLC never finishes, as fault=rlc-silent asks"
        return ""

    def _unawaited(self) -> str:
        """The autoload takes time. Here it lasts until the driver looks at one of the two registers that tell."""
        if self._core.state["autoload awaited"]:
            return ""
        return "nobody waited for the RLC's autoload (gfx_v11_0_wait_for_rlc_autoload_complete)"

    def _read_processor_status(self) -> int:
        if not self._unbooted():
            self._core.state["autoload awaited"] = 1
        return self._read_busy("CP_STAT", "CP_BUSY")

    def _read_boot_status(self) -> int:
        if reason := self._unbooted():
            if self._core.state["psp ring bytes"]:  # Before that, a driver only wants to know if the card is cold.
                self._core.log("RLC", f"not booted: {reason}")
            return 0
        self._core.state["autoload awaited"] = 1
        steps = ("GFX_INIT_DONE", "RLC_GPM_IRAM_LOADED", "RLC_GPM_IRAM_DONE", "BOOTLOAD_COMPLETE")
        return self._registers.layouts[BOOT_STATUS].encode(**dict.fromkeys(steps, 1))

    def _read_busy(self, name: str, field: str) -> int:
        return self._registers.layouts[name][field].encode(any(queue.busy for queue in self._mec.queues.values()))

    def _read_inactive_processors(self) -> int:
        """Of the selected shader array. With `cus=N`, the last arrays lack some."""
        card, field = self._core.card, partial(self._registers.field, "GRBM_GFX_INDEX")
        before = (field("SE_INDEX") * card.arrays_per_engine + field("SA_INDEX")) * card.compute_units_per_array
        active = min(max(card.compute_units - before, 0), card.compute_units_per_array) // 2
        inactive = self._registers.layouts["CC_GC_SHADER_ARRAY_CONFIG"]["INACTIVE_WGPS"]
        return inactive.mask & ~inactive.encode((1 << active) - 1)

    def _capture_clock(self, value: int) -> None:
        self._registers.set_pair("RLC_GPU_CLOCK_COUNT_LSB", "RLC_GPU_CLOCK_COUNT_MSB", clock_counter())

    def _soft_reset(self, value: int) -> None:
        fields = self._registers.layouts["GRBM_SOFT_RESET"].decode(value & ~self._registers.get("GRBM_SOFT_RESET"))
        self._registers.set("GRBM_SOFT_RESET", value)
        if fields["SOFT_RESET_CP"] or fields["SOFT_RESET_CPC"]:
            self._mec.reset()
        for engine in self._copy_engines:
            if fields[f"SOFT_RESET_{engine.name}"]:
                engine.reset()
