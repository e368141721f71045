"""FWSEC, the VBIOS's signed program for the GSP's falcon core: FRTS raises WPR2, and SB prepares an unload."""

import ctypes

from baregpu.autogen import nv_regs as regs
from baregpu.autogen import nv_vbios
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.pci import vbios
from baregpu.mockgpu.nv.pci.board import WORKSPACE_BYTES, WPR_GRANULE, Board
from baregpu.mockgpu.nv.pci.boot_rom import Program, authenticate
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.falcon import BUSY, MAILBOX0
from baregpu.mockgpu.nv.pci.processor import GspProcessor
from baregpu.mockgpu.nv.pci.signing import Seal
from baregpu.mockgpu.nv.pci.wpr import FRTS_BYTES, PAGE_BYTES, SCRUBBED_BYTES
from baregpu.mockgpu.pci.core import Refused

FRTS, SECURE_BOOT = 0x15, 0x19
READ_FROM_FLASH, IN_VRAM = 2, 2
FRTS_STATUS, SECURE_BOOT_STATUS = regs.PBUS_SW_SCRATCH.at(0xE), regs.PBUS_SW_SCRATCH.at(0x15)
FAILED = 0xBE
"""Made up: no source lists FWSEC's codes."""
SOURCE = "kgspExecuteFwsec_TU102"


class Fwsec:
    def __init__(self, core: Core, board: Board, gsp: GspProcessor) -> None:
        self._core, self._board, self._gsp = core, board, gsp
        ucode = vbios.fwsec(core.asic.name)
        self._program = Program(
            name="FWSEC",
            address=0,
            code=Seal.of(ucode.code),
            data=Seal.of(ucode.data),
            patched=(
                range(vbios.INIT_COMMAND, vbios.INIT_COMMAND + WORD_BYTES),
                range(vbios.COMMAND, vbios.COMMAND + vbios.COMMAND_BYTES),
            ),
            signature_offset=vbios.SIGNATURE,
            signatures={version: Seal.of(signature) for version, signature in ucode.signatures.items()},
            engine=vbios.FWSEC_ENGINE,
            ucode=vbios.FWSEC_UCODE_ID,
        )
        gsp.run = self._run

    def _run(self) -> None:
        core, gsp = self._core, self._gsp
        if gsp.memory.empty:  # It halts at once, and nova-core has it do so before the booter.
            if gsp.sequencing:
                gsp.run_helper()
            return
        authenticate(gsp, self._board, [self._program])
        core.counters.firmware_loads += 1
        core.record("firmware", "fwsec", self._program.code.size)
        if core.injected("fwsec-silent"):
            gsp[BUSY] = True
            return
        command = int.from_bytes(gsp.memory.data(vbios.INIT_COMMAND, WORD_BYTES), "little")
        if command not in (FRTS, SECURE_BOOT):
            gsp[MAILBOX0] = FAILED
            raise Refused(f"FWSEC: the DMEM mapper's init_cmd is {command:#x}, and neither FRTS nor SB ({SOURCE})")
        status, failed = (FRTS_STATUS, FAILED << 16) if command == FRTS else (SECURE_BOOT_STATUS, FAILED)
        gsp[MAILBOX0], core.state[status.name] = 0, failed
        self._obey(command)
        core.state[status.name] = 0

    def _obey(self, command: int) -> None:
        core = self._core
        request = nv_vbios.FWSECLIC_FRTS_CMD.from_buffer_copy(self._gsp.memory.data(vbios.COMMAND))
        flash, region = request.readVbiosDesc, request.frtsRegionDesc
        if core.injected("fwsec-refused"):
            raise Refused("FWSEC: it fails, as fault=fwsec-refused asks")
        if (flash.version, flash.size, flash.flags) != (1, ctypes.sizeof(flash), READ_FROM_FLASH):
            raise Refused(f"FWSEC: its command does not begin with a FWSECLIC_READ_VBIOS_DESC ({SOURCE})")
        if command == SECURE_BOOT:
            core.record("stage", "FWSEC-SB")
            return
        if (region.version, region.size, region.frtsRegionMediaType) != (1, ctypes.sizeof(region), IN_VRAM):
            raise Refused(f"FWSEC: its command has no FWSECLIC_FRTS_REGION_DESC for VRAM ({SOURCE})")
        if core.wpr2:
            raise Refused("FWSEC: WPR2 is up already; it takes an unload or a reset (kgspIsWpr2Up)")
        start, size = region.frtsRegionOffset4K * PAGE_BYTES, region.frtsRegionSize * PAGE_BYTES
        top = core.vram.size
        if (
            size != FRTS_BYTES
            or start % WPR_GRANULE
            or not top - SCRUBBED_BYTES <= start <= top - WORKSPACE_BYTES - size
        ):
            place = "1 MiB, aligned to 128 KiB, in the scrubbed top of VRAM and below the VGA workspace"
            raise Refused(f"FWSEC: FRTS must be {place}, and not {size:#x} bytes at {start:#x} (gsp_fw_wpr_meta.h)")
        core.wpr2 = range(start, start + size)
        core.record("stage", "FWSEC-FRTS", start)
