"""SEC2 and its booters, which load GSP-RM into WPR2 and take it out again, on Ampere and Ada."""

from baregpu.autogen import nv_regs as regs
from baregpu.mockgpu.nv.pci import firmware, signing, wpr
from baregpu.mockgpu.nv.pci.board import Board
from baregpu.mockgpu.nv.pci.boot_rom import Program, authenticate
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.falcon import ALIASED, BUSY, MAILBOX0, RISCV_ACTIVE, Falcon
from baregpu.mockgpu.nv.pci.handover import Handover
from baregpu.mockgpu.nv.pci.physical import PhysicalMemory
from baregpu.mockgpu.nv.pci.processor import GspProcessor
from baregpu.mockgpu.nv.pci.registers import ignore
from baregpu.mockgpu.pci.core import Refused

HANDOFF = regs.PGC6_BSI_SECURE_SCRATCH_14
PLAIN_UNLOAD = 0xFF << 32 | 0xFF
"""In the mailboxes. Anything else is the address of a state to suspend to."""
FAILED = 0x29
"""No source lists the booters' codes."""


class Sec2:
    def __init__(self, core: Core, board: Board, memory: PhysicalMemory, gsp: GspProcessor) -> None:
        self._core, self._board, self._memory, self._gsp = core, board, memory, gsp
        self._falcon = Falcon(core, memory, "SEC2", regs.NV_PSEC_BASE)
        self._falcon.run = self._run
        self._falcon.before_use = gsp.before_use = board.need_booted
        core.registers.add(HANDOFF.name, HANDOFF.offset, write=ignore)

    def power_on(self) -> None:
        self._falcon.power_on()

    def _run(self) -> None:
        core, falcon = self._core, self._falcon
        argument, name = falcon.mailboxes, "resume"
        if not falcon[ALIASED]:  # Or else what the booter left behind runs.
            program = authenticate(falcon, self._board, self._programs())
            name = program.name
            core.counters.firmware_loads += 1
            core.record("firmware", name, program.code.size)
        stage = {"booter_load": "booter", "booter_unload": "unload"}.get(name, name)
        if core.injected(f"{stage}-silent"):
            falcon[BUSY] = True
            return
        falcon[MAILBOX0] = FAILED
        try:
            if stage == "resume":
                core.state[HANDOFF.name] = HANDOFF.encode(BOOT_STAGE_3_HANDOFF=1)
            if core.injected(f"{stage}-refused"):
                raise Refused(f"it fails, as fault={stage}-refused asks")
            if stage == "booter":
                self._load(argument)
            elif stage == "unload":
                self._unload(argument)
            else:
                self._gsp.resume()
        except Refused as refusal:
            raise Refused(f"{name}: {refusal}") from None
        falcon[MAILBOX0] = 0

    def _programs(self) -> list[Program]:
        return [
            Program(
                name=name,
                address=firmware.BOOTER_CODE_ADDRESS,
                code=seals[f"{name} code"],
                data=seals[f"{name} data"],
                patched=(),
                signature_offset=signing.BOOTER_SIGNATURE_OFFSET,
                signatures={version: seals[f"{name} signature {version}"] for version in signing.BOOTER_FUSE_VERSIONS},
                engine=firmware.BOOTER_ENGINE,
                ucode=firmware.BOOTER_UCODE_ID,
            )
            for seals, _ in signing.releases(self._core.asic)
            for name in signing.BOOTERS
        ]

    def _load(self, address: int) -> None:
        core, gsp = self._core, self._gsp
        if not core.wpr2:
            raise Refused("FWSEC has not set up FRTS and WPR2 (kgspBootstrap_TU102)")
        if len(core.wpr2) > wpr.FRTS_BYTES:
            raise Refused("WPR2 holds a GSP's firmware already; it takes an unload or a reset (kgspIsWpr2Up)")
        gsp.need_arguments("kgspBootstrap_TU102")
        meta = wpr.read_meta(self._memory, address)
        core.record_members(meta)
        wpr.check_layout(core, meta)
        wpr.check_images(core, self._memory, meta)
        core.wpr2 = range(meta.gspFwWprStart, meta.gspFwWprEnd)
        self._falcon[ALIASED] = True
        gsp.launch(Handover(gsp.mailboxes, range(meta.gspFwRsvdStart, meta.fbSize), meta.frtsOffset))

    def _unload(self, argument: int) -> None:
        core, gsp = self._core, self._gsp
        if argument != PLAIN_UNLOAD:
            raise Refused("both mailboxes must hold 0xff; the mock cannot suspend (kgspExecuteBooterUnloadIfNeeded)")
        if not core.wpr2:
            raise Refused("WPR2 is down already (kgspExecuteBooterUnloadIfNeeded)")
        if gsp.running:
            raise Refused("GSP-RM still runs in WPR2 (kgspUnloadRm)")
        gsp.stop()
        gsp[RISCV_ACTIVE], core.wpr2, core.state[HANDOFF.name] = False, range(0), 0
        core.record("stage", "WPR2 down")
