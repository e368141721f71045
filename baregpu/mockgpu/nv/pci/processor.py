"""The GSP: a falcon whose other core, a RISC-V, runs GSP-RM."""

from collections.abc import Callable

from baregpu.autogen import nv_gsp
from baregpu.autogen import nv_regs as regs
from baregpu.core.nvidia_bits import NvRegister
from baregpu.mockgpu.nv.pci import falcon
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.falcon import BCR_CTRL, BOOTVEC, HWCFG2, IRQSTAT, MAILBOX0, MAILBOX1, RISCV_ACTIVE, Falcon
from baregpu.mockgpu.nv.pci.handover import Firmware, Handover
from baregpu.mockgpu.nv.pci.physical import PhysicalMemory
from baregpu.mockgpu.pci.core import ALL_ONES, Refused

SUSPENDED = 0x80000000
"""LIBOS_INTERRUPT_PROCESSOR_SUSPENDED, in MAILBOX0."""
PRIV_ERROR = 0xBADF4100
"""What the GSP's registers read as while FSP keeps them from the CPU."""
LOCKDOWN_POLLS = 5
HELPER_ADDRESS, HELPER_ARGUMENT = 0x200, 0xFE
"""Of the falcon program that GSP-RM has the CPU start. Both are made up."""
HELPER_CONTEXT = falcon.TRANSCFG.encode(MEM_TYPE="PHYSICAL")
POLL_MICROSECONDS = 100_000

ASLEEP = "is suspended"
SEEN = "has been seen active"
HELPED = "has run the sequencer's program"
MASKED = "is hidden from the CPU"
LOCKDOWN = "polls until lockdown ends"
LOCKED = "stays in lockdown"
PARAMETERS = "has FMC's parameters at"


class GspProcessor(Falcon):
    firmware: Firmware

    def __init__(self, core: Core, memory: PhysicalMemory) -> None:
        super().__init__(core, memory, "GSP", regs.NV_PGSP_BASE)
        self._resumed: Callable[[], None] | None = None
        self._arguments = 0
        for register in falcon.elements(regs.PGSP_MAILBOX):
            core.registers.add(register.name, register.offset)

    @property
    def running(self) -> bool:
        return bool(self[RISCV_ACTIVE] and not self[ASLEEP])

    @property
    def sequencing(self) -> bool:
        return self._resumed is not None

    def power_on(self) -> None:
        super().power_on()
        self[MASKED] = self._core.asic.has_fsp

    def activate(self) -> None:
        self[BCR_CTRL] = BCR_CTRL.encode(CORE_SELECT="RISCV", BRFETCH=1)
        self[RISCV_ACTIVE], self[falcon.STALE], self[ASLEEP], self[MASKED] = True, True, False, False

    def launch(self, handover: Handover) -> None:
        """The booter or FMC starts GSP-RM."""
        self.activate()
        self.mailboxes, self._arguments = 0, handover.libos_arguments
        self._core.counters.gsp_boots += 1
        self._core.record("stage", "GSP started")
        try:
            self.firmware.start(handover)
        except Refused as refusal:
            self._core.refuse("GSP", refusal)
            self[RISCV_ACTIVE] = False

    def stop(self) -> None:
        self._resumed = None
        self.firmware.stop()

    # What GSP-RM asks for.

    def interrupt(self) -> None:
        self[IRQSTAT] |= IRQSTAT["SWGEN0"].mask

    def suspend(self) -> None:
        self.stop()
        self[MAILBOX0], self[ASLEEP], self[SEEN], self[LOCKDOWN] = SUSPENDED, True, True, 0
        self._core.record("stage", "GSP suspended")
        if self._core.asic.has_fsp:  # FMC takes WPR2 down and halts by itself (kgspTeardown_GH100).
            self[RISCV_ACTIVE], self._core.wpr2 = False, range(0)

    def sequence(self, resumed: Callable[[], None]) -> list[int]:
        """It uses every opcode. The mask and the value of its REG_MODIFY are equal, since tinygrad swaps them."""
        self._resumed = resumed
        self[MAILBOX0], self[ASLEEP], self[HELPED] = SUSPENDED, True, False
        self[SEEN] = self._core.injected("sequencer-early")
        mailbox, idle = self.base + MAILBOX0.offset, falcon.DMA_COMMAND["IDLE"].mask
        poll, write = nv_gsp.GSP_SEQ_BUF_OPCODE_REG_POLL, nv_gsp.GSP_SEQ_BUF_OPCODE_REG_WRITE
        steps = (
            (poll, mailbox, SUSPENDED, SUSPENDED, POLL_MICROSECONDS, 0),
            (write, mailbox, 0),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_CORE_RESET,),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_REG_MODIFY, self.base + falcon.TRANSCFG.offset, HELPER_CONTEXT, HELPER_CONTEXT),
            (poll, self.base + falcon.DMA_COMMAND.offset, idle, idle, 0, 0),
            (write, self.base + BOOTVEC.offset, HELPER_ADDRESS),
            (write, mailbox, HELPER_ARGUMENT),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_DELAY_US, 10),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_CORE_START,),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_CORE_WAIT_FOR_HALT,),
            (poll, mailbox, ALL_ONES, 0, POLL_MICROSECONDS, 0),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_REG_STORE, mailbox, 0),
            (nv_gsp.GSP_SEQ_BUF_OPCODE_CORE_RESUME,),
        )
        return [word for step in steps for word in step]

    # The sequencer's steps.

    def run_helper(self) -> None:
        source = "kgspExecuteSequencerBuffer"
        if self[falcon.STALE] or self[falcon.DMACTL] or not self[falcon.FBIF_CTL]:
            raise Refused(
                f"the sequencer's CORE_RESET resets the falcon and lets its DMA run without a context ({source})"
            )
        found = self[BOOTVEC], self[MAILBOX0], self[falcon.TRANSCFG.at(0)] & HELPER_CONTEXT
        if found != (HELPER_ADDRESS, HELPER_ARGUMENT, HELPER_CONTEXT):
            raise Refused(f"it was started before the sequencer's register writes were all done ({source})")
        self[MAILBOX0], self[HELPED], self[falcon.STALE] = 0, True, True

    def resume(self) -> None:
        """SEC2's part of CORE_RESUME."""
        source = "kgspExecuteSequencerCommand_GA102"
        if self._resumed is None or not self[HELPED]:
            raise Refused(f"the sequencer has not come to CORE_RESUME ({source})")
        self.need_arguments(source)
        if self.mailboxes != self._arguments:
            raise Refused(f"the GSP's mailboxes do not hold the address of its LibOS arguments again ({source})")
        resumed, self._resumed = self._resumed, None
        self.activate()
        self.mailboxes = 0
        self._core.record("stage", "GSP resumed")
        resumed()

    def need_arguments(self, source: str) -> None:
        if self[falcon.STALE] or self[falcon.ENGINE] or self[falcon.SCRUBBING]:
            raise Refused(f"the GSP must be fresh from a reset ({source})")
        if not self.mailboxes:
            raise Refused(f"the GSP's mailboxes lack the address of its LibOS arguments ({source})")

    def _riscv_status(self) -> int:
        """A suspended core is not active. On real cards tinygrad's one look comes before it suspends."""
        hidden = self[ASLEEP] and self[SEEN]
        self[SEEN] = True
        return super()._riscv_status() & ~(regs.PRISCV_RISCV_CPUCTL["ACTIVE_STAT"].mask * hidden)

    def _reset(self) -> None:
        if self[RISCV_ACTIVE] and not self.sequencing:
            self.stop()
        super()._reset()

    # Lockdown, since Hopper. GSP-RM runs at once; the registers go through their phases as they are polled.

    def lock_down(self, parameters: int) -> None:
        self[MASKED], self[LOCKDOWN], self[PARAMETERS] = False, LOCKDOWN_POLLS, parameters

    def stay_locked(self, mailboxes: int) -> None:
        self[LOCKED], self[LOCKDOWN], self.mailboxes = True, 0, mailboxes

    def _load(self, register: NvRegister, read: Callable[[], int]) -> int:
        if self[LOCKDOWN] and register in (HWCFG2, MAILBOX0):
            self[LOCKDOWN] -= 1
        if self[MASKED] or self[LOCKDOWN] >= LOCKDOWN_POLLS - 1:
            return PRIV_ERROR
        if not (self[LOCKDOWN] or self[LOCKED]):
            return read()
        if register is HWCFG2:
            return HWCFG2.update(read(), RISCV_BR_PRIV_LOCKDOWN=1)
        high, low = divmod(self.mailboxes if self[LOCKED] else self[PARAMETERS], 1 << 32)
        return {MAILBOX0: low, MAILBOX1: high}.get(register, PRIV_ERROR)

    def _store(self, write: Callable[[int], None], value: int) -> None:
        if not (self[MASKED] or self[LOCKDOWN] or self[LOCKED]):
            write(value)
