"""The graphics core: its manager (RLC), its constants, and the command processors (gfx_v11_0.c, gfx_v12_0.c)."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from baregpu.autogen import amd_doorbell
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.nbio import DOORBELL_BYTES
from baregpu.drivers.am.transport import PRIVATE_APERTURE, SHARED_APERTURE

AUTOLOAD_SECONDS = 5.0
SETTLE_SECONDS = 0.05
"""For the MEC's reset and start. amdgpu pauses less, but then starts MES before it loads a queue."""
APERTURE_SHIFT = 48
VMIDS = 16
NO_VMID = 0xF
READ_TIMEOUT = 0xFF
INSTRUCTION_PREFETCH = 3
MEC = 1
"""Its number among the micro-engines."""
PIPES = {"PFP": 2, "ME": 2, "MEC": 4}
"""Those that have a start address, on every chip."""
CUS_PER_WGP = 2


class Gfx(ABC):
    def __init__(self, chip: Chip, entry_points: Mapping[str, int]) -> None:
        self.powered = False
        self._chip = chip
        self._gc = chip.gc
        self._entry_points = entry_points

    @contextlib.contextmanager
    def selected(self, engine: int = 0, pipe: int = 0, queue: int = 0, vmid: int = 0) -> Iterator[None]:
        """Choose whose copy of the banked registers appears (soc21_grbm_select)."""
        with self._chip.mmio.lock:
            self._gc.write("GRBM_GFX_CNTL", MEID=engine, PIPEID=pipe, QUEUEID=queue, VMID=vmid)
            try:
                yield
            finally:
                self._gc.write("GRBM_GFX_CNTL", 0)

    @contextlib.contextmanager
    def safe_mode(self) -> Iterator[None]:
        """The RLC keeps every clock running meanwhile (gfx_v11_0_set_safe_mode)."""
        self._gc.write("RLC_SAFE_MODE", CMD=1, MESSAGE=1)
        self._gc.wait_for("RLC_SAFE_MODE", "the RLC's safe mode", CMD=0)
        try:
            yield
        finally:
            self._gc.write("RLC_SAFE_MODE", CMD=1)

    def wait_for_autoload(self) -> None:
        """gfx_v11_0_wait_for_rlc_autoload_complete."""
        self._gc.wait_for("RLC_RLCS_BOOTLOAD_STATUS", "the RLC's autoload", AUTOLOAD_SECONDS, BOOTLOAD_COMPLETE=1)
        self._gc.wait("CP_STAT", lambda busy: not busy, "an idle command processor", AUTOLOAD_SECONDS)
        self.powered = True

    def point_at_firmware(self) -> None:
        """Give each pipe its start address, and reset it so that it takes that (gfx_v11_0_config_gfx_rs64)."""
        for processor in PIPES:
            self._restart_pipes(processor)

    def set_constants(self) -> None:
        """gfx_v11_0_init_golden_registers, gfx_v11_0_constants_init."""
        gc, soc = self._gc, self._chip.family.soc
        self._apply_golden_settings()
        gc.update("GRBM_CNTL", READ_TIMEOUT=READ_TIMEOUT)
        for vmid in range(VMIDS):
            with self.selected(vmid=vmid):
                gc.write(
                    "SH_MEM_CONFIG",
                    ADDRESS_MODE=soc.SH_MEM_ADDRESS_MODE_64,
                    ALIGNMENT_MODE=soc.SH_MEM_ALIGNMENT_MODE_UNALIGNED,
                    INITIAL_INST_PREFETCH=INSTRUCTION_PREFETCH,
                )
                gc.write(
                    "SH_MEM_BASES",
                    SHARED_BASE=SHARED_APERTURE >> APERTURE_SHIFT,
                    PRIVATE_BASE=PRIVATE_APERTURE >> APERTURE_SHIFT,
                )

    def start_rlc(self) -> None:
        """The autoload has started it; this adds what gfx_v11_0_rlc_init and gfx_v11_0_rlc_resume do."""
        self._gc.update("RLC_CNTL", RLC_ENABLE_F32=1)
        self._gc.update("RLC_SPM_MC_CNTL", RLC_SPM_VMID=NO_VMID)
        self._gc.update("RLC_SRM_CNTL", SRM_ENABLE=1, AUTO_INCR_ADDR=1)

    def start_mec(self) -> None:
        """gfx_v11_0_cp_resume, and the interrupts of amdgpu_amdkfd_gfx_v11.c. The graphics pipes stay halted."""
        gc = self._gc
        gc.write("CP_MEC_DOORBELL_RANGE_LOWER", amd_doorbell.AMDGPU_NAVI10_DOORBELL_KIQ * DOORBELL_BYTES)
        gc.write("CP_MEC_DOORBELL_RANGE_UPPER", amd_doorbell.AMDGPU_NAVI10_DOORBELL_USERQUEUE_END * DOORBELL_BYTES)
        self._run_mec(True)
        self._chip.clock.sleep(SETTLE_SECONDS)
        gc.wait_for("CP_MEC_RS64_CNTL", "the MEC's start", MEC_HALT=0, MEC_PIPE0_ACTIVE=1)
        for pipe in range(self._chip.family.compute_pipes):
            gc.update(
                f"CP_ME1_PIPE{pipe}_INT_CNTL",
                TIME_STAMP_INT_ENABLE=1,
                GENERIC0_INT_ENABLE=1,
                OPCODE_ERROR_INT_ENABLE=1,
                PRIV_REG_INT_ENABLE=1,
            )

    def reset_mec(self) -> None:
        """Once its queues are gone. `start_mec` follows."""
        self._run_mec(False)
        self._reset_command_processor()
        self._restart_pipes("MEC")

    def wait_for_waves(self) -> None:
        self._gc.wait_for("GRBM_STATUS", "the end of all waves", SPI_BUSY=0)

    def count_compute_units(self) -> int:
        """Without those that the factory turned off (gfx_v11_0_get_cu_info)."""
        gc, shaders = self._gc, self._chip.discovery.shaders
        fused, user = self._chip.family.disabled_arrays
        disabled = gc.field(fused, "SA_DISABLE") | gc.field(user, "SA_DISABLE")
        present = (1 << shaders.gc_num_wgp0_per_sa + shaders.gc_num_wgp1_per_sa) - 1
        count = 0
        for number in range(shaders.gc_num_se * shaders.gc_num_sa_per_se):
            if not disabled >> number & 1:
                engine, array = divmod(number, shaders.gc_num_sa_per_se)
                gc.write("GRBM_GFX_INDEX", SE_INDEX=engine, SA_INDEX=array, INSTANCE_BROADCAST_WRITES=1)
                inactive = gc.field("CC_GC_SHADER_ARRAY_CONFIG", "INACTIVE_WGPS")
                inactive |= gc.field("GC_USER_SHADER_ARRAY_CONFIG", "INACTIVE_WGPS")
                count += CUS_PER_WGP * (present & ~inactive).bit_count()
        gc.write("GRBM_GFX_INDEX", SE_BROADCAST_WRITES=1, SA_BROADCAST_WRITES=1, INSTANCE_BROADCAST_WRITES=1)
        return count

    def report(self) -> list[str]:
        """Until the core is up, only what amdgpu reads then too: anything else might hang the bus."""
        lines = self._gc.status("RLC_RLCS_BOOTLOAD_STATUS", "CP_STAT", "GFX_IMU_GFX_RESET_CTRL")
        if not self.powered:
            return lines
        return lines + self._gc.status(
            *("RLC_CNTL", "RLC_STAT", "RLC_GPM_STAT"),
            *("GRBM_STATUS", "GRBM_STATUS2", "CP_CPC_STATUS", "CP_CPC_BUSY_STAT", "CP_CPC_STALLED_STAT1"),
            *("CP_CPF_STATUS", "CP_CPF_STALLED_STAT1", "CP_MEC_RS64_CNTL", "CP_MEC_RS64_INSTR_PNTR", "CP_PQ_STATUS"),
        )

    @abstractmethod
    def _apply_golden_settings(self) -> None: ...

    def _reset_command_processor(self) -> None:  # noqa: B027
        """Whatever the chip needs beyond a reset of the pipes."""

    def _set_bits(self, name: str, mask: int, bits: int) -> None:
        """Golden settings come without field names."""
        self._gc.write(name, self._gc.read(name) & ~mask | bits)

    def _restart_pipes(self, processor: str) -> None:
        unit, control = ("MEC_RS64", "CP_MEC_RS64_CNTL") if processor == "MEC" else (processor, "CP_ME_CNTL")
        start = f"CP_{unit}_PRGRM_CNTR_START"
        pipes = range(PIPES[processor])
        for pipe in pipes:
            with self.selected(MEC if processor == "MEC" else 0, pipe):
                self._gc.write_pair(start, f"{start}_HI", self._entry_points[processor] >> 2)
        for level in (1, 0):
            self._gc.update(control, **{f"{processor}_PIPE{pipe}_RESET": level for pipe in pipes})

    def _run_mec(self, running: bool) -> None:
        """gfx_v11_0_cp_compute_enable."""
        fields = {"MEC_INVALIDATE_ICACHE": not running, "MEC_HALT": not running}
        for pipe in range(PIPES["MEC"]):
            fields |= {f"MEC_PIPE{pipe}_RESET": not running, f"MEC_PIPE{pipe}_ACTIVE": running}
        self._gc.update("CP_MEC_RS64_CNTL", **fields)


class Gfx11(Gfx):
    def _apply_golden_settings(self) -> None:
        self._set_bits("TCP_CNTL", 0x20000000, 0x20000000)

    def _reset_command_processor(self) -> None:
        """The compute part of gfx_v11_0_soft_reset."""
        self._gc.update("GRBM_SOFT_RESET", SOFT_RESET_CP=1, SOFT_RESET_CPC=1)
        self._chip.clock.sleep(SETTLE_SECONDS)
        self._gc.update("GRBM_SOFT_RESET", SOFT_RESET_CP=0, SOFT_RESET_CPC=0)


class Gfx12(Gfx):
    def _apply_golden_settings(self) -> None:
        self._set_bits("DB_MEM_CONFIG", 0x8000, 0x8000)
        if self._chip.block("NBIF").field("RCC_STRAP0_RCC_DEV0_EPF0_STRAP0", "STRAP_ATI_REV_ID_DEV0_F0") == 0:
            self._set_bits("DB_MEM_CONFIG", 0xF, 0xF)
            self._set_bits("CB_HW_CONTROL_1", 0x03000000, 0x03000000)
            self._set_bits("GL2C_CTRL5", 0x70, 0x20)


GFX: Mapping[str, type[Gfx]] = {"gfx1100": Gfx11, "gfx1201": Gfx12}
