"""What a card shows before any driver's firmware runs: its identity, fuses, flash, and its own boot's progress."""

from functools import partial

from baregpu.autogen import nv_regs as regs
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.core.units import KIB, MIB
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.pci import firmware, signing, vbios
from baregpu.mockgpu.nv.pci.asic import REVISION
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.registers import ignore
from baregpu.mockgpu.pci.core import ALL_ONES, Refused

PROM_BYTES = MIB
WORKSPACE_BYTES = 128 * KIB
"""The VBIOS's own, at the top of VRAM."""
WPR_GRANULE = 128 * KIB
NO_WPR2_START = 0x1FFFFE00
BOOT_COMPLETE = 0xFF
POLLS_LEFT = "polls until the card has booted"
BOOT_POLLS = 2
FUSES_OF_ENGINE = 16
FUSES = {
    firmware.BOOTER_ENGINE: regs.FUSE_OPT_FPF_SEC2_UCODE1_VERSION,
    0x4: regs.FUSE_OPT_FPF_NVDEC_UCODE1_VERSION,
    vbios.FWSEC_ENGINE: regs.FUSE_OPT_FPF_GSP_UCODE1_VERSION,
}


class Board:
    def __init__(self, core: Core) -> None:
        self._core = core
        # A card of today has the newest versions, on which tinygrad counts.
        age = int(core.slot.options.fuses == "old")
        self._versions = {
            (firmware.BOOTER_ENGINE, firmware.BOOTER_UCODE_ID): signing.BOOTER_FUSE_VERSIONS[age],
            (vbios.FWSEC_ENGINE, vbios.FWSEC_UCODE_ID): vbios.FWSEC_FUSE_VERSIONS[-1 - age],
        }
        self._rom = b"" if core.injected("vbios") else vbios.build_rom(core.asic.name, core.card.device_id)
        self._add_identity()
        self._add_fuses()
        self._add_memory()
        self._add_progress()
        registers = core.registers
        registers.add_window("PROM", range(regs.NV_PROM_BASE, regs.NV_PROM_BASE + PROM_BYTES), self._read_rom)
        mirror = regs.NV_EP_PCFGM_BASE if core.asic.has_fsp else regs.NV_PCFG_BASE
        registers.add_window(
            "config space",
            range(mirror, mirror + regs.NV_PCFG_SIZE),
            lambda offset: core.config.read(offset, WORD_BYTES),
            lambda offset, value: core.afterwards(partial(core.config.write, offset, WORD_BYTES, value)),
        )

    def power_on(self) -> None:
        self._core.state[POLLS_LEFT] = BOOT_POLLS

    def pretend_booted(self) -> None:
        self._core.state[POLLS_LEFT] = 0

    def need_booted(self) -> None:
        """The mock has no time. The card's own firmware is done once a driver has waited for it."""
        if self._core.state[POLLS_LEFT]:
            source = "kfspWaitForSecureBoot" if self._core.asic.has_fsp else "kgspWaitForGfwBootOk"
            raise Refused(f"the card's own firmware is still booting ({source})")

    def fuse_version(self, engine: int, ucode: int) -> int:
        return self._versions.get((engine, ucode), 0)

    def _constant(self, register: NvRegister, value: int) -> None:
        self._core.registers.add_constant(register.name, register.offset, value)

    def _add_identity(self) -> None:
        card, add = self._core.card, self._core.registers.add
        chip = {"ARCHITECTURE": card.architecture >> 4, "IMPLEMENTATION": card.implementation}
        chip["MAJOR_REVISION"], chip["MINOR_REVISION"] = divmod(REVISION, 16)
        self._constant(regs.PMC_BOOT_0, regs.PMC_BOOT_0.encode(**chip))
        self._constant(regs.PMC_BOOT_1, 0)
        self._constant(regs.PMC_BOOT_42, regs.PMC_BOOT_42.encode(**chip))
        for register, shift in ((regs.PTIMER_TIME_0, 0), (regs.PTIMER_TIME_1, WORD_BITS)):
            add(register.name, register.offset, read=partial(_time, shift), write=ignore)
        for scratch in map(regs.PBUS_SW_SCRATCH.at, range(regs.PBUS_SW_SCRATCH.count)):
            add(scratch.name, scratch.offset)
        if self._core.asic.has_fsp:
            self._constant(regs.PGC6_AON_SECURE_SCRATCH_GROUP_20_CC, 0)

    def _add_fuses(self) -> None:
        self._constant(regs.FUSE_STATUS_OPT_DISPLAY, not self._core.asic.display)
        self._constant(regs.FUSE_OPT_SECURE_GSP_DEBUG_DIS, 1)
        for engine, first in FUSES.items():
            for index in range(FUSES_OF_ENGINE):
                burnt = (1 << self.fuse_version(engine, index + 1)) - 1  # One more fuse for each version.
                name = first.name.replace("UCODE1", f"UCODE{index + 1}")
                self._core.registers.add_constant(name, first.offset + index * WORD_BYTES, burnt)

    def _add_memory(self) -> None:
        core = self._core
        megabytes = core.vram.size // MIB
        local = regs.PFB_PRI_MMU_LOCAL_MEMORY_RANGE
        scale = max(megabytes.bit_length() - local["LOWER_MAG"].width, 0)
        self._constant(local, local.encode(LOWER_SCALE=scale, LOWER_MAG=megabytes >> scale))
        if core.asic.display:
            workspace = regs.PDISP_VGA_WORKSPACE_BASE
            self._constant(workspace, workspace.encode(STATUS=1, ADDR=core.vram.size - WORKSPACE_BYTES >> 16))
        self._constant(regs.PFB_PRI_MMU_LOCK_CFG_PRIV_LEVEL_MASK, 0)
        low, high = regs.PFB_PRI_MMU_WPR2_ADDR_LO, regs.PFB_PRI_MMU_WPR2_ADDR_HI
        readers = {
            # The card's firmware writes the size, so it is gone for a while after a reset.
            regs.USABLE_FB_SIZE_IN_MB: lambda: 0 if core.state[POLLS_LEFT] and core.counters.resets else megabytes,
            low: lambda: low.encode(VAL=core.wpr2.start >> 12) if core.wpr2 else NO_WPR2_START,
            high: lambda: high.encode(VAL=core.wpr2.stop - WPR_GRANULE >> 12) if core.wpr2 else 0,
        }
        for register, read in readers.items():
            core.registers.add(register.name, register.offset, read=read, write=ignore)

    def _add_progress(self) -> None:
        core = self._core
        progress = {
            "gh100": regs.THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE,
            "gb202": regs.GB202_THERM_I2CS_SCRATCH_FSP_BOOT_COMPLETE,
        }.get(core.asic.name, regs.PGC6_AON_SECURE_SCRATCH_GROUP_05_0_GFW_BOOT)
        core.registers.add(progress.name, progress.offset, read=self._poll_progress, write=ignore)
        if not core.asic.has_fsp:
            mask = regs.PGC6_AON_SECURE_SCRATCH_GROUP_05_PRIV_LEVEL_MASK
            self._constant(mask, mask["READ_PROTECTION"].mask)
            self._constant(regs.PGC6_BSI_VPR_SECURE_SCRATCH_15, 0)

    def _poll_progress(self) -> int:
        state = self._core.state
        if state[POLLS_LEFT] and not self._core.injected("gfw-silent"):
            state[POLLS_LEFT] -= 1
            if not state[POLLS_LEFT]:
                self._core.record("stage", "card booted")
        return 0 if state[POLLS_LEFT] else BOOT_COMPLETE

    def _read_rom(self, offset: int) -> int:
        return int.from_bytes(self._rom[offset : offset + WORD_BYTES].ljust(WORD_BYTES, b"\xff"), "little")


def _time(shift: int) -> int:
    return timer_nanoseconds() >> shift & ALL_ONES
