"""The GSP and SEC2 as processors. Each has a falcon core and a RISC-V core, of which one runs at a time.

The sources are nova-core's falcon.rs and falcon/hal/ga102.rs, and NVIDIA's kernel_falcon_ga102.c.
"""

from contextlib import suppress
from typing import NamedTuple

from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceTimeout
from baregpu.core.nvidia_bits import NvRegister
from baregpu.drivers.nv.pci.images.program import BLOCK_BYTES, FalconProgram, Segment
from baregpu.drivers.nv.pci.mmio import Mmio, refused
from baregpu.host.pci.mmio import halves

RESET_READY_SECONDS = 150e-6
PROPAGATION_READS = 10
PROPAGATION_SECONDS = 10e-6
PROGRAM_SECONDS = 10.0
"""nova-core allows 2 s, and NVIDIA's driver at least 4 s."""
RISCV_SECONDS = 5.0
DMA_CONTEXT = 0
SUSPENDED = 0x80000000
"""What the GSP's operating system leaves in mailbox 0."""


class Staged(NamedTuple):
    """A program whose signed image lies in host memory."""

    name: str
    program: FalconProgram
    address: int


class Falcon:
    def __init__(self, mmio: Mmio, name: str, base: int) -> None:
        self.name = name
        self._mmio = mmio
        self._base = base
        self._registers: dict[str, NvRegister] = {}

    def __getitem__(self, register: NvRegister) -> NvRegister:
        """This processor's own copy of a register that all of them have."""
        if register.name not in self._registers:
            name = f"{self.name}_{register.name.partition('_')[2]}"
            self._registers[register.name] = NvRegister(
                name, self._base + register.offset, register.places, register.values
            )
        return self._registers[register.name]

    def reset(self) -> None:
        """Afterwards the falcon core is chosen, stopped, and has clean memories (kflcnReset_TU102)."""
        mmio, control = self._mmio, self[regs.PRISCV_RISCV_BCR_CTRL]
        self._reset_engine()
        if mmio.field(control, "CORE_SELECT") != control.value("CORE_SELECT", "FALCON"):
            mmio.write(control, CORE_SELECT="FALCON")
            mmio.wait(control, what=f"{self.name}'s switch to its falcon core", VALID="TRUE")
            self._await_scrubbing()
        mmio.write(self[regs.PFALCON_FALCON_RM], mmio.read(regs.PMC_BOOT_0))

    def reset_into_riscv(self, arguments: int) -> None:
        """Afterwards the RISC-V core waits for SEC2 to start it, with the address of its arguments in the mailboxes."""
        self._reset_engine()
        self._mmio.write(self[regs.PRISCV_RISCV_BCR_CTRL], CORE_SELECT="RISCV", VALID="TRUE", BRFETCH="TRUE")
        self._post(arguments)

    def run(self, staged: Staged, argument: int = 0) -> int:
        """Run a signed program to its end, and return mailbox 0 (kgspExecuteHsFalcon_GA102)."""
        mmio, program = self._mmio, staged.program
        self.reset()
        self.allow_physical_dma()
        mmio.update(self[regs.PFALCON_FBIF_TRANSCFG.at(DMA_CONTEXT)], TARGET="COHERENT_SYSMEM", MEM_TYPE="PHYSICAL")
        self._fetch(staged.address, program.code, tag=program.entry, IMEM=1, SEC=1)
        self._fetch(staged.address, program.data, tag=0)

        # The boot ROM checks the signature once the core starts.
        mmio.write(self[regs.PFALCON2_FALCON_BROM_PARAADDR], program.signature_offset)
        mmio.write(self[regs.PFALCON2_FALCON_BROM_ENGIDMASK], program.engine_mask)
        mmio.write(self[regs.PFALCON2_FALCON_BROM_CURR_UCODE_ID], VAL=program.ucode_id)
        mmio.write(self[regs.PFALCON2_FALCON_MOD_SEL], ALGO="RSA3K")
        mmio.write(self[regs.PFALCON_FALCON_BOOTVEC], program.entry)
        self._post(argument)
        self.start()
        self.await_halt(staged.name)
        return self.mailbox()

    def allow_physical_dma(self) -> None:
        """Without a bound context (kflcnDisableCtxReq_TU102)."""
        self._mmio.update(self[regs.PFALCON_FBIF_CTL], ALLOW_PHYS_NO_CTX="ALLOW")
        self._mmio.write(self[regs.PFALCON_FALCON_DMACTL], 0)

    def start(self) -> None:
        """Secure code that has run may have locked CPUCTL, and left its alias open."""
        aliased = self._mmio.field(self[regs.PFALCON_FALCON_CPUCTL], "ALIAS_EN")
        control = regs.PFALCON_FALCON_CPUCTL_ALIAS if aliased else regs.PFALCON_FALCON_CPUCTL
        self._mmio.write(self[control], STARTCPU="TRUE")

    def await_halt(self, program: str) -> None:
        what = f"the end of {program} on {self.name}"
        self._mmio.wait(self[regs.PFALCON_FALCON_CPUCTL], what=what, seconds=PROGRAM_SECONDS, HALTED="TRUE")

    def await_riscv(self, app_version: int) -> None:
        """It may already have suspended itself again, to wait for the sequencer (kgspBootstrap_TU102 of driver 580)."""
        self._mmio.write(self[regs.PFALCON_FALCON_OS], app_version)
        self._mmio.wait_until(
            self[regs.PRISCV_RISCV_CPUCTL],
            lambda _: self.riscv_runs() or self.mailbox() == SUSPENDED,
            what=f"the start of {self.name}'s RISC-V core",
            seconds=RISCV_SECONDS,
        )

    def await_suspension(self) -> None:
        mailbox, what = self[regs.PFALCON_FALCON_MAILBOX0], f"{self.name}'s suspension"
        self._mmio.wait_until(mailbox, lambda value: value == SUSPENDED, what=what, seconds=RISCV_SECONDS)

    def riscv_runs(self) -> bool:
        value = self._mmio.read(self[regs.PRISCV_RISCV_CPUCTL])
        return bool(regs.PRISCV_RISCV_CPUCTL["ACTIVE_STAT"].decode(value)) and not refused(value)

    def mailbox(self) -> int:
        return self._mmio.read(self[regs.PFALCON_FALCON_MAILBOX0])

    def mailboxes(self) -> list[str]:
        return self._mmio.status(self[regs.PFALCON_FALCON_MAILBOX0], self[regs.PFALCON_FALCON_MAILBOX1])

    def report(self) -> list[str]:
        registers = regs.PFALCON_FALCON_CPUCTL, regs.PRISCV_RISCV_CPUCTL, regs.PFALCON_FALCON_HWCFG2
        return [*self.mailboxes(), *self._mmio.status(*(self[register] for register in registers))]

    def _post(self, value: int) -> None:
        low, high = halves(value)
        self._mmio.write(self[regs.PFALCON_FALCON_MAILBOX0], low)
        self._mmio.write(self[regs.PFALCON_FALCON_MAILBOX1], high)

    def _reset_engine(self) -> None:
        mmio, engine = self._mmio, self[regs.PFALCON_FALCON_ENGINE]
        with suppress(DeviceTimeout):  # The hardware does not always say so (kflcnPreResetWait_GA102).
            what = f"{self.name}'s readiness for a reset"
            mmio.wait(self[regs.PFALCON_FALCON_HWCFG2], what=what, seconds=RESET_READY_SECONDS, RESET_READY=1)
        for level in (1, 0):
            mmio.update(engine, RESET=level)
            for _ in range(PROPAGATION_READS):  # NVIDIA's way to let it spread; Linux sleeps.
                mmio.read(engine)
            mmio.clock.sleep(PROPAGATION_SECONDS)
        self._await_scrubbing()

    def _await_scrubbing(self) -> None:
        what = f"the scrubbing of {self.name}'s memories"
        self._mmio.wait(self[regs.PFALCON_FALCON_HWCFG2], what=what, MEM_SCRUBBING="DONE")

    def _fetch(self, image: int, segment: Segment, tag: int, **kind: int) -> None:
        """A block's offset from the base is also its virtual address, so the base lies `tag` bytes before it."""
        mmio, command = self._mmio, self[regs.PFALCON_FALCON_DMATRFCMD]
        target, source = self[regs.PFALCON_FALCON_DMATRFMOFFS], self[regs.PFALCON_FALCON_DMATRFFBOFFS]
        transfer = command.encode(SIZE="256B", CTXDMA=DMA_CONTEXT, **kind)
        low, high = halves((image + segment.offset - tag) // BLOCK_BYTES)
        mmio.write(self[regs.PFALCON_FALCON_DMATRFBASE], low)
        mmio.write(self[regs.PFALCON_FALCON_DMATRFBASE1], BASE=high)
        for done in range(0, segment.size, BLOCK_BYTES):
            mmio.write(target, segment.target + done)
            mmio.write(source, tag + done)
            mmio.write(command, transfer)
            mmio.wait(command, what=f"{self.name}'s DMA from host memory", IDLE=1)
