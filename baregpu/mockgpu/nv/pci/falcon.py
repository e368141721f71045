"""A falcon: one of the chip's small processors, with its memories, its DMA engine and its reset."""

from collections.abc import Callable
from functools import partial

from baregpu.autogen import nv_regs as regs
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.falcon_memory import BLOCK_BYTES, BLOCKS, FalconMemory
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory, Unreachable
from baregpu.mockgpu.nv.pci.registers import ignore
from baregpu.mockgpu.pci.core import Refused

MAILBOX0, MAILBOX1 = regs.PFALCON_FALCON_MAILBOX0, regs.PFALCON_FALCON_MAILBOX1
BOOTVEC, CPUCTL, HWCFG2 = regs.PFALCON_FALCON_BOOTVEC, regs.PFALCON_FALCON_CPUCTL, regs.PFALCON_FALCON_HWCFG2
IRQSTAT, IRQMASK, ENGINE = regs.PFALCON_FALCON_IRQSTAT, regs.PFALCON_FALCON_IRQMASK, regs.PFALCON_FALCON_ENGINE
DMACTL, DMA_COMMAND = regs.PFALCON_FALCON_DMACTL, regs.PFALCON_FALCON_DMATRFCMD
TRANSCFG, FBIF_CTL, BCR_CTRL = regs.PFALCON_FBIF_TRANSCFG, regs.PFALCON_FBIF_CTL, regs.PRISCV_RISCV_BCR_CTRL
IMEMC, DMEMC = regs.PFALCON_FALCON_IMEMC, regs.PFALCON_FALCON_DMEMC
PLAIN = (
    *(MAILBOX0, MAILBOX1, BOOTVEC, FBIF_CTL, TRANSCFG, IMEMC, DMEMC, regs.PFALCON_FALCON_IMEMT),
    *(regs.PFALCON_FALCON_OS, regs.PFALCON_FALCON_RM, regs.PFALCON_FALCON_DEBUGINFO, regs.PFALCON_FALCON_IRQDEST),
    *(regs.PFALCON_FALCON_DMATRFBASE, regs.PFALCON_FALCON_DMATRFBASE1, regs.PFALCON_FALCON_INTR_RETRIGGER),
    *(regs.PFALCON_FALCON_DMATRFMOFFS, regs.PFALCON_FALCON_DMATRFFBOFFS),
    *(regs.PFALCON2_FALCON_MOD_SEL, regs.PFALCON2_FALCON_BROM_CURR_UCODE_ID),
    *(regs.PFALCON2_FALCON_BROM_ENGIDMASK, regs.PFALCON2_FALCON_BROM_PARAADDR),
    *(regs.PRISCV_RISCV_IRQMASK, regs.PRISCV_RISCV_IRQDEST),
)
AINCR = 1 << 25
"""Of IMEMC and DMEMC (nouveau's gm200_flcn_pio_dmem_rd_init)."""
SCRUB_POLLS = 2

# Latches, which no register shows as they are.
STALE = "has run since its reset"
BUSY = "runs"
SCRUBBING = "polls until it is scrubbed"
DMA_UNSEEN = "has DMA that nobody waited for"
DMA_STUCK = "has DMA that never ends"
ALIASED = "starts through CPUCTL_ALIAS"
RISCV_ACTIVE = "runs on RISC-V"
LATCHES = (STALE, BUSY, DMA_UNSEEN, DMA_STUCK, ALIASED, RISCV_ACTIVE)


def elements(register: NvRegister) -> list[NvRegister]:
    return [register.at(index) for index in range(register.count)] if register.count > 1 else [register]


class Falcon:
    """Indexing gives its registers and latches, without side effects. A program runs to its end when started."""

    def __init__(self, core: Core, memory: PhysicalMemory, name: str, base: int) -> None:
        self.name, self.base = name, base
        self.memory = FalconMemory(core.slot.storage, name.lower())
        self.run: Callable[[], None] = ignore
        """Stands for whatever program it was started on."""
        self.before_use: Callable[[], None] = ignore
        """Raises Refused while the falcon is not the driver's yet."""
        self._core, self._physical = core, memory
        self._cleared = [element for register in PLAIN for element in elements(register)]
        for register in self._cleared:
            self._add(register)
        self._add_control()
        for index in range(IMEMC.count):
            self._add(regs.PFALCON_FALCON_IMEMD.at(index), lambda: 0, partial(self._write_code, index))
        for index in range(DMEMC.count):
            port = DMEMC.at(index)
            self._add(
                regs.PFALCON_FALCON_DMEMD.at(index), partial(self._read_data, port), partial(self._write_data, port)
            )

    def __getitem__(self, key: NvRegister | str) -> int:
        return self._core.state[self._key(key)]

    def __setitem__(self, key: NvRegister | str, value: int) -> None:
        self._core.state[self._key(key)] = value

    @property
    def mailboxes(self) -> int:
        return self[MAILBOX1] << 32 | self[MAILBOX0]

    @mailboxes.setter
    def mailboxes(self, value: int) -> None:
        self[MAILBOX1], self[MAILBOX0] = divmod(value, 1 << 32)

    def power_on(self) -> None:
        """The card's own firmware has used it."""
        self._clear()
        self[STALE] = True

    def _key(self, key: NvRegister | str) -> str:
        return f"{self.name} {key}" if isinstance(key, str) else f"{self.name}.{key.name}"

    def _add(
        self, register: NvRegister, read: Callable[[], int] | None = None, write: Callable[[int], None] | None = None
    ) -> None:
        self._core.registers.add(
            self._key(register),
            self.base + register.offset,
            read=partial(self._load, register, read or partial(self.__getitem__, register)),
            write=partial(self._store, write or partial(self.__setitem__, register)),
        )

    def _load(self, register: NvRegister, read: Callable[[], int]) -> int:
        return read()

    def _store(self, write: Callable[[int], None], value: int) -> None:
        write(value)

    def _add_control(self) -> None:
        add, hardware = self._add, regs.PFALCON_FALCON_HWCFG1
        add(regs.PFALCON_FALCON_HWCFG, lambda: regs.PFALCON_FALCON_HWCFG.encode(IMEM_SIZE=BLOCKS), ignore)
        add(hardware, lambda: hardware.encode(CORE_REV=6, SECURITY_MODEL=3), ignore)
        add(HWCFG2, self._configuration, ignore)
        add(ENGINE, write=self._write_engine)
        add(BCR_CTRL, lambda: BCR_CTRL.update(self[BCR_CTRL], VALID=1))
        add(
            DMACTL,
            lambda: DMACTL.update(self[DMACTL], DMEM_SCRUBBING=(busy := self._poll_scrubbing()), IMEM_SCRUBBING=busy),
        )
        add(DMA_COMMAND, self._poll_dma, self._transfer)
        add(CPUCTL, lambda: CPUCTL.encode(HALTED=not self[BUSY], ALIAS_EN=self[ALIASED]), partial(self._start, False))
        add(regs.PFALCON_FALCON_CPUCTL_ALIAS, lambda: 0, partial(self._start, True))
        add(regs.PRISCV_RISCV_CPUCTL, self._riscv_status, ignore)
        add(IRQSTAT, write=ignore)
        add(IRQMASK, write=ignore)
        add(regs.PFALCON_FALCON_IRQSCLR, lambda: 0, lambda bits: self.__setitem__(IRQSTAT, self[IRQSTAT] & ~bits))
        add(regs.PFALCON_FALCON_IRQMSET, lambda: 0, lambda bits: self.__setitem__(IRQMASK, self[IRQMASK] | bits))
        add(regs.PFALCON_FALCON_IRQMCLR, lambda: 0, lambda bits: self.__setitem__(IRQMASK, self[IRQMASK] & ~bits))

    def _configuration(self) -> int:
        return HWCFG2.encode(RISCV=1, RESET_READY=1, MEM_SCRUBBING=self._poll_scrubbing())

    def _riscv_status(self) -> int:
        return regs.PRISCV_RISCV_CPUCTL.encode(ACTIVE_STAT=self[RISCV_ACTIVE], HALTED=not self[RISCV_ACTIVE])

    def _write_engine(self, value: int) -> None:
        self.before_use()
        held = ENGINE["RESET"].decode(value)
        if held:
            self._reset()
        elif self[ENGINE]:
            self[SCRUBBING] = SCRUB_POLLS
        self[ENGINE] = held

    def _reset(self) -> None:
        self._core.reset_engine(self.name)
        self._clear()

    def _clear(self) -> None:
        """The choice of core outlives a reset: drivers make it anew after each (kflcnSwitchToFalcon)."""
        keys: list[NvRegister | str] = [*self._cleared, *LATCHES, IRQSTAT, IRQMASK]
        for key in keys:
            self[key] = 0
        self[DMACTL] = DMACTL.encode(REQUIRE_CTX=1)
        self.memory.scrub()

    def _poll_scrubbing(self) -> bool:
        if self[SCRUBBING] and not self._core.injected("scrub-silent"):
            self[SCRUBBING] -= 1
        return bool(self[SCRUBBING])

    def _need_ready(self) -> None:
        self.before_use()
        if self[ENGINE]:
            raise Refused("it is held in reset (kflcnResetHw)")
        if self[SCRUBBING]:
            raise Refused("it is still scrubbing its memories (kflcnWaitForResetToFinish)")

    def _need_loadable(self) -> None:
        self._need_ready()
        if self[STALE]:
            raise Refused("it takes a program only after a reset (kflcnReset)")

    def _poll_dma(self) -> int:
        self[DMA_UNSEEN] = False
        return DMA_COMMAND.encode(IDLE=not self[DMA_STUCK], FULL=self[DMA_STUCK])

    def _transfer(self, value: int) -> None:
        if self[DMA_STUCK]:
            return
        self[DMA_STUCK] = True
        if self._core.injected("dma-silent"):
            return
        self._need_loadable()
        command = DMA_COMMAND.decode(value)
        if command["WRITE"] or command["SIZE"] != DMA_COMMAND.value("SIZE", "256B"):
            raise Refused(f"the mock's DMA only reads, in blocks of {BLOCK_BYTES} bytes")
        offset, place = self[regs.PFALCON_FALCON_DMATRFFBOFFS], self[regs.PFALCON_FALCON_DMATRFMOFFS]
        if (offset | place) % BLOCK_BYTES:
            raise Refused(f"DMA moves aligned blocks, and not {offset:#x} to {place:#x} (FLCN_BLK_ALIGNMENT)")
        base = self[regs.PFALCON_FALCON_DMATRFBASE1] & regs.PFALCON_FALCON_DMATRFBASE1["BASE"].mask
        base = (base << 32 | self[regs.PFALCON_FALCON_DMATRFBASE]) * BLOCK_BYTES
        try:
            block = self._physical.read(self._aperture(command["CTXDMA"]), base + offset, BLOCK_BYTES)
        except Unreachable as error:
            raise Refused(f"its DMA never ends: {error}") from None
        if command["IMEM"]:
            self.memory.write_code(place, block, offset // BLOCK_BYTES, secure=bool(command["SEC"]))
        else:
            self.memory.write_data(place, block)
        self[DMA_STUCK], self[DMA_UNSEEN] = False, True

    def _aperture(self, context: int) -> Aperture:
        if DMACTL["REQUIRE_CTX"].decode(self[DMACTL]) or not FBIF_CTL["ALLOW_PHYS_NO_CTX"].decode(self[FBIF_CTL]):
            raise Refused("its DMA waits for a context that nobody has bound (kflcnDisableCtxReq)")
        setting = TRANSCFG.decode(self[TRANSCFG.at(context)])
        if setting["MEM_TYPE"] != TRANSCFG.value("MEM_TYPE", "PHYSICAL"):
            raise Refused(f"FBIF_TRANSCFG({context}) asks for virtual addresses (kgspExecuteHsFalcon_GA102)")
        return Aperture.VRAM if setting["TARGET"] == TRANSCFG.value("TARGET", "LOCAL_FB") else Aperture.SYSTEM

    def _step(self, port: NvRegister, increment: int) -> int:
        """The address that a port points at. It moves on if it was told to."""
        control, mask = self[port], port["OFFS"].mask | port["BLK"].mask
        if control & increment:
            self[port] = control & ~mask | control + WORD_BYTES & mask
        return control & mask

    def _write_code(self, index: int, value: int) -> None:
        self._need_loadable()
        port, tag = IMEMC.at(index), self[regs.PFALCON_FALCON_IMEMT.at(index)]
        place, secure = self._step(port, port["AINCW"].mask), bool(port["SECURE"].decode(self[port]))
        self.memory.write_code(place, value.to_bytes(WORD_BYTES, "little"), tag, secure=secure)

    def _write_data(self, port: NvRegister, value: int) -> None:
        self._need_loadable()
        self.memory.write_data(self._step(port, port["AINCW"].mask), value.to_bytes(WORD_BYTES, "little"))

    def _read_data(self, port: NvRegister) -> int:
        return int.from_bytes(self.memory.data(self._step(port, AINCR), WORD_BYTES), "little")

    def _start(self, aliased: bool, value: int) -> None:
        if not CPUCTL["STARTCPU"].decode(value):
            return
        self._need_ready()
        if aliased != self[ALIASED]:
            raise Refused("CPUCTL's ALIAS_EN tells which of two registers starts it (kflcnStartCpu)")
        if BCR_CTRL["CORE_SELECT"].decode(self[BCR_CTRL]):
            raise Refused("its RISC-V core is selected, so the falcon core does not start (kflcnSwitchToFalcon)")
        if self[DMA_UNSEEN] or self[DMA_STUCK]:
            raise Refused("it was started before its DMA was idle (s_dmaTransfer_GA102)")
        self[IRQSTAT] |= IRQSTAT["HALT"].mask
        self.run()
