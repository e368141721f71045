"""Ampere and Ada: FWSEC, from the VBIOS, raises WPR2; then the booter, on SEC2, fills it and starts the GSP.

The sources are nova-core's gsp/hal/tu102.rs and NVIDIA's kgspBootstrap_TU102 and kgspTeardown_TU102.
"""

from collections.abc import Sequence

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BYTES, Field
from baregpu.drivers.nv.pci import layout
from baregpu.drivers.nv.pci.boot_memory import BootMemory
from baregpu.drivers.nv.pci.falcon import Falcon, Staged
from baregpu.drivers.nv.pci.images import vbios
from baregpu.drivers.nv.pci.images.files import Firmware
from baregpu.drivers.nv.pci.images.program import FalconProgram
from baregpu.drivers.nv.pci.loader import OWN_BOOT_SECONDS, Loader, Step
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.pci.models import Model
from baregpu.drivers.nv.pci.sequencer import Sequencer

FRTS_STATUS, FRTS_ERROR = regs.PBUS_SW_SCRATCH.at(0x0E), Field("FRTS_ERR_CODE", 16, 16)
SB_STATUS, SB_ERROR = regs.PBUS_SW_SCRATCH.at(0x15), Field("SB_ERR_CODE", 0, 16)
GSP_FUSES, SEC2_FUSES = regs.FUSE_OPT_FPF_GSP_UCODE1_VERSION, regs.FUSE_OPT_FPF_SEC2_UCODE1_VERSION
UNLOAD_FOR_GOOD = 0xFF << 32 | 0xFF
"""In the mailboxes, instead of the address of a state to suspend to."""


class Booter(Loader):
    def __init__(self, mmio: Mmio, model: Model, memory: BootMemory) -> None:
        super().__init__(mmio, model, memory)
        self._sec2 = Falcon(mmio, "SEC2", regs.NV_PSEC_BASE)
        self._vbios_version = "not read"

    def await_own_boot(self) -> None:
        """It shows its progress only once it has lowered that register's protection (nova-core's gpu/hal/tu102.rs)."""
        mmio, what = self._mmio, "the end of the card's own boot (GFW)"
        protection = regs.PGC6_AON_SECURE_SCRATCH_GROUP_05_PRIV_LEVEL_MASK
        progress = regs.PGC6_AON_SECURE_SCRATCH_GROUP_05_0_GFW_BOOT
        mmio.wait(protection, what=what, seconds=OWN_BOOT_SECONDS, READ_PROTECTION_LEVEL0="ENABLE")
        mmio.wait(progress, what=what, seconds=OWN_BOOT_SECONDS, PROGRESS="COMPLETED")

    def sign_of_use(self) -> str | None:
        return "the GSP runs" if self.gsp.riscv_runs() else None

    def prepare(self, firmware: Firmware, meta: gsp.GspFwWprMeta, vram_bytes: int, libos: int) -> None:
        assert firmware.booters is not None
        layout.choose_places(meta, self._model, vram_bytes, layout.vga_workspace(self._mmio, vram_bytes))
        self._meta, self._libos, self._frts_offset = self._memory.put(bytes(meta)), libos, meta.frtsOffset
        bios = vbios.parse(lambda offset, size: self._mmio.read_bytes(regs.NV_PROM_BASE + offset, size))
        self._vbios_version = bios.version
        self._frts = self._stage("FWSEC-FRTS", bios.fwsec.frts(meta.frtsOffset, meta.frtsSize), GSP_FUSES)
        self._secure_boot = self._stage("FWSEC-SB", bios.fwsec.secure_boot(), GSP_FUSES)
        self._load = self._stage("booter_load", firmware.booters.load, SEC2_FUSES)
        self._unload = self._stage("booter_unload", firmware.booters.unload, SEC2_FUSES)
        self._sequencer = Sequencer(self._mmio, self.gsp, self._sec2, libos, firmware.bootloader.app_version)

    def boot(self) -> Sequence[Step]:
        return (
            ("run FWSEC-FRTS", self._raise_wpr2),
            ("reset the GSP into RISC-V", lambda: self.gsp.reset_into_riscv(self._libos)),
            ("run the booter", lambda: self._run(self._sec2, self._load, self._meta)),
        )

    def run_sequence(self, payload: bytes) -> None:
        self._sequencer.run(payload)

    def unload(self) -> Sequence[Step]:
        return (
            ("run FWSEC-SB", lambda: self._run_fwsec(self._secure_boot, SB_STATUS, SB_ERROR)),
            ("run booter_unload", lambda: self._run(self._sec2, self._unload, UNLOAD_FOR_GOOD)),
        )

    def mailboxes(self) -> list[str]:
        return [*self.gsp.mailboxes(), *self._sec2.mailboxes()]

    def report(self) -> list[str]:
        status = self._mmio.status(FRTS_STATUS, SB_STATUS, regs.PGC6_BSI_SECURE_SCRATCH_14)
        return [f"VBIOS {self._vbios_version}", *self.gsp.report(), *self._sec2.report(), *status]

    def _stage(self, name: str, program: FalconProgram, fuses: NvRegister) -> Staged:
        """Each revoked version of a program has burnt one more bit of its fuse, which so selects the signature."""
        offset = fuses.offset + (program.ucode_id - 1) * WORD_BYTES
        fuse = NvRegister(fuses.name.replace("UCODE1", f"UCODE{program.ucode_id}"), offset, fuses.places, {})
        return Staged(name, program, self._memory.put(program.signed(self._mmio.fact(fuse, "DATA").bit_length())))

    def _raise_wpr2(self) -> None:
        self._run_fwsec(self._frts, FRTS_STATUS, FRTS_ERROR)
        region = layout.wpr2(self._mmio)
        if region is None:
            raise DeviceUnavailable("FWSEC-FRTS ended, but WPR2 is still down")
        if region.start != self._frts_offset:
            raise DeviceUnavailable(f"FWSEC-FRTS raised WPR2 at {region.start:#x}, not at {self._frts_offset:#x}")

    def _run_fwsec(self, staged: Staged, status: NvRegister, error: Field) -> None:
        self._run(self.gsp, staged, 0)
        if code := error.decode(self._mmio.read(status)):
            raise DeviceUnavailable(f"{staged.name} failed with error {code:#x}")

    def _run(self, falcon: Falcon, staged: Staged, argument: int) -> None:
        if code := falcon.run(staged, argument):
            raise DeviceUnavailable(f"{staged.name} failed, or its signature was rejected: it left {code:#x}")
