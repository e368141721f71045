"""The blocks of one chip, wired together: register accesses, power-on and reset."""

import time

from baregpu.autogen import amd_discovery, pci_regs
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.pci import discovery
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.doorbells import DOORBELL_BYTES, Doorbells
from baregpu.mockgpu.amd.pci.firmware import SMU_VERSIONS
from baregpu.mockgpu.amd.pci.graphics import Graphics
from baregpu.mockgpu.amd.pci.hub import Hub
from baregpu.mockgpu.amd.pci.interrupts import InterruptRing
from baregpu.mockgpu.amd.pci.nbio import Nbio
from baregpu.mockgpu.amd.pci.psp import Psp
from baregpu.mockgpu.amd.pci.queue import Links
from baregpu.mockgpu.amd.pci.smu import DEBUG_MAILBOX, Smu
from baregpu.mockgpu.pci.config import MSI, ConfigSpace
from baregpu.mockgpu.pci.core import ALL_ONES, Refused, UnknownRegister

RESET_SECONDS = 0.05
"""For so long after a mode-1 reset the chip does not answer. Linux allows a real one 0.5 to 1 s."""


class Chip:
    def __init__(self, core: Core, doorbells: Doorbells, config: ConfigSpace) -> None:
        self._core, self._registers, self._doorbells = core, core.registers, doorbells
        self._config = config
        self._awake_at = 0.0
        self._nbio = Nbio(core, self._read, self._write)
        self._hubs = mm_hub, gc_hub = Hub(core, "MM"), Hub(core, "GC")
        self._smu = Smu(core, mm_hub, self._mode1_reset)
        self._psp = Psp(core, mm_hub, self._smu, self._drop_translations)
        self._interrupts = InterruptRing(core, mm_hub, self._nbio, doorbells)
        self._graphics = Graphics(Links(core, gc_hub, self._nbio, doorbells, self._interrupts), self._smu)
        self._smu.busy = self._graphics.busy
        self._registers.readers["GOLDEN_TSC_COUNT_LOWER"] = lambda: clock_counter() & ALL_ONES
        self._registers.readers["GOLDEN_TSC_COUNT_UPPER"] = lambda: clock_counter() >> WORD_BITS
        core.transact(self._take_up_state)

    def read(self, address: int) -> int:
        """A register, by its address in words."""
        return self._core.transact(self._read_from_bus, address)

    def write(self, address: int, value: int) -> None:
        self._core.transact(self._write_from_bus, address, value)

    def ring(self, offset: int) -> None:
        """The doorbell at this byte was just stored to."""
        self._doorbells.announced = True
        if listener := self._doorbells.listeners.get(offset - offset % DOORBELL_BYTES):
            listener.announce(self._doorbells.values[offset // DOORBELL_BYTES])
        elif not self._core.transact(self._interrupts.rung, offset):
            self._core.log("doorbells", f"no queue that this process started listens at byte {offset:#x}")

    def reset(self, kind: str) -> None:
        """Back to how the boot firmware leaves the card."""
        self._core.transact(self._reset, kind)

    def halt(self) -> None:
        self._core.transact(self._graphics.halt)

    def close(self) -> None:
        self.halt()
        self._core.transact(self._core.state.close)

    def _take_up_state(self) -> None:
        core = self._core
        if not core.state["powered"]:
            self._power_on()
            if core.slot.options.boot == "amdgpu":
                self._psp.pretend_booted()
                self._smu.pretend_booted(SMU_VERSIONS[core.asic.generation])
                self._graphics.pretend_booted()
        self._fill_vram()

    def _read_from_bus(self, address: int) -> int:
        self._core.counters.register_reads += 1
        if self._resetting() and self._registers.names.get(address) != DEBUG_MAILBOX[2]:
            return ALL_ONES
        return self._read(address)

    def _write_from_bus(self, address: int, value: int) -> None:
        self._core.counters.register_writes += 1
        if self._resetting():
            reason = "the chip is still in reset (smu_v13_0_0_mode1_reset waits)"
            self._core.refuse("chip", f"the write to word {address:#x} is lost: {reason}")
        else:
            self._write(address, value)

    def _resetting(self) -> bool:
        if self._awake_at and time.monotonic() >= self._awake_at:
            self._awake_at = 0.0
        return bool(self._awake_at)

    def _name(self, address: int) -> str:
        try:
            return (
                self._registers.names.get(address) or self._nbio.remapped(address) or self._registers.name_at(address)
            )
        except UnknownRegister as error:
            self._core.refuse("chip", error)
            raise

    def _read(self, address: int) -> int:
        name = self._name(address)
        block = self._registers.blocks[name]
        try:
            if block == "GC":
                self._graphics.check_access(name, write=False)
            return self._registers.load(name)
        except Refused as refusal:
            self._core.refuse(block, refusal)
            return ALL_ONES

    def _write(self, address: int, value: int) -> None:
        name = self._name(address)
        block = self._registers.blocks[name]
        self._core.record("write", name, value)
        try:
            if block == "GC":
                self._graphics.check_access(name, write=True)
            self._registers.store(name, value)
        except Refused as refusal:
            self._core.refuse("PSP" if block == "MP0" else block, refusal)

    def _mode1_reset(self) -> None:
        if self._config.bus_master:
            self._core.refuse("SMU", "a mode-1 reset may cut DMA short while bus mastering is on (pci_clear_master)")
        self._reset("mode 1")
        self._core.afterwards(self._lose_configuration)
        self._awake_at = time.monotonic() + RESET_SECONDS

    def _reset(self, kind: str) -> None:
        self._core.counters.resets += 1
        self._core.record("reset", kind)
        self._graphics.halt()
        self._core.state.clear()
        self._power_on()
        # In a transaction of its own, so that a process that dies before it ends leaves it to the next one.
        self._core.afterwards(lambda: self._core.transact(self._fill_vram))

    def _power_on(self) -> None:
        self._core.state["powered"] = 1
        for block in (self._nbio, *self._hubs, self._psp, self._graphics):
            block.power_on()

    def _fill_vram(self) -> None:
        core = self._core
        if core.state["vram filled"]:
            return
        core.vram.lose_contents(keep_zeros=core.counters.resets > 0 and not core.injected("reset-loses-bars"))
        table = bytearray(discovery.build_table(core.card, core.asic))
        if core.injected("discovery"):
            table[len(table.rstrip(b"\0")) // 2] ^= 1
        core.vram.write(core.vram.size - amd_discovery.DISCOVERY_TMR_OFFSET, bytes(table))
        core.state["vram filled"] = 1

    def _drop_translations(self) -> None:
        for hub in self._hubs:
            hub.drop_translations()

    def _lose_configuration(self) -> None:
        """Linux restores all of it (amdgpu_device_mode1_reset). But tinygrad only turns bus mastering back on, and
        works on real cards; so what places the BARs survives, unless the fault asks for the worst."""
        if self._core.injected("reset-loses-bars"):
            self._config.reset()
        else:
            self._config.update(pci_regs.PCI_COMMAND, clear=pci_regs.PCI_COMMAND_MASTER)
            self._config.update(MSI + pci_regs.PCI_MSI_FLAGS, clear=pci_regs.PCI_MSI_FLAGS_ENABLE)
            self._config.write(MSI + pci_regs.PCI_MSI_ADDRESS_LO, WORD_BYTES, 0)
