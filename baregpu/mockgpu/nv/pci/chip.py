"""The blocks of one chip, wired together: register accesses, power-on and reset."""

from collections.abc import Callable

from baregpu.core.units import MIB
from baregpu.mockgpu.nv.pci.board import Board
from baregpu.mockgpu.nv.pci.booter import Sec2
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.fmc import ChainOfTrust
from baregpu.mockgpu.nv.pci.fsp import Fsp
from baregpu.mockgpu.nv.pci.fwsec import Fwsec
from baregpu.mockgpu.nv.pci.gsp import Gsp
from baregpu.mockgpu.nv.pci.mmu import Mmu
from baregpu.mockgpu.nv.pci.processor import GspProcessor
from baregpu.mockgpu.nv.pci.registers import Window
from baregpu.mockgpu.pci.core import Refused, UnknownRegister

REFUSED_READ = 0xBADF1100
"""The chip's bus answers with a code of this form where no unit does."""
LEFTOVER_WPR2_BYTES = 192 * MIB


class Chip:
    def __init__(self, core: Core) -> None:
        self._core, self._ports = core, core.registers.ports
        self._board = Board(core)
        self.mmu = Mmu(core)
        self.processor = GspProcessor(core, self.mmu.memory)
        self.processor.firmware = self.gsp = Gsp(core, self.mmu, self.processor)
        self._loader: Fsp | Sec2
        if core.asic.has_fsp:
            self._loader = Fsp(core, self._board, ChainOfTrust(core, self.mmu.memory, self.processor))
        else:
            Fwsec(core, self._board, self.processor)
            self._loader = Sec2(core, self._board, self.mmu.memory, self.processor)
        core.transact(self._take_up_state)

    def read(self, address: int) -> int:
        """A register, by its offset in BAR0."""
        return self._core.transact(self._read, address)

    def write(self, address: int, value: int) -> None:
        port = self._ports.get(address)
        if port and port.doorbell:
            self._guarded(port.name, port.write, value)
        else:
            self._core.transact(self._write, address, value)

    def read_instance_bar(self, offset: int) -> int:
        return self._core.transact(self._guarded, "BAR2", self.mmu.read_instance_bar, offset)

    def write_instance_bar(self, offset: int, value: int) -> None:
        self._core.transact(self._guarded, "BAR2", self.mmu.write_instance_bar, offset, value)

    def reset(self) -> None:
        """Back to how the card's own firmware leaves it. Its engines have stopped before anything else changes."""
        self.halt()
        self._core.transact(self._reset)

    def halt(self) -> None:
        self._core.transact(self.processor.stop)

    def close(self) -> None:
        self.halt()
        self._core.transact(self._core.state.close)

    def _read(self, address: int) -> int:
        self._core.counters.register_reads += 1
        if port := self._ports.get(address):
            return self._guarded(port.name, port.read)
        window = self._window(address)
        return self._guarded(window.name, window.read, address - window.span.start)

    def _write(self, address: int, value: int) -> None:
        if port := self._ports.get(address):
            self._core.counters.register_writes += 1
            self._core.record("write", port.name, value)
            self._guarded(port.name, port.write, value)
        else:
            window = self._window(address)
            self._guarded(window.name, window.write, address - window.span.start, value)

    def _guarded(self, name: str, access: Callable[..., int | None], *arguments: int) -> int:
        try:
            return access(*arguments) or 0
        except Refused as refusal:
            self._core.refuse("FSP" if name.startswith("PFSP") else name.partition(".")[0], refusal)
            return REFUSED_READ

    def _window(self, address: int) -> Window:
        try:
            return self._core.registers.window_at(address)
        except UnknownRegister as error:
            self._core.refuse("chip", error)
            raise

    def _take_up_state(self) -> None:
        core = self._core
        if not core.state["powered"]:
            self._power_on()
            if core.slot.options.boot == "nvidia":
                self._board.pretend_booted()
                self.processor.activate()
                self.mmu.bind_bar1()
                core.wpr2 = range(max(core.vram.size - LEFTOVER_WPR2_BYTES, 0), core.vram.size - MIB)
        self._fill_vram()

    def _reset(self) -> None:
        core = self._core
        core.counters.resets += 1
        core.record("reset", "card")
        core.state.clear()
        self._power_on()
        # In a transaction of its own, so that a process that dies before it ends leaves it to the next one.
        core.afterwards(lambda: core.transact(self._fill_vram))

    def _power_on(self) -> None:
        self._core.state["powered"] = 1
        for block in (self._board, self.mmu, self.processor, self._loader):
            block.power_on()

    def _fill_vram(self) -> None:
        if not self._core.state["vram filled"]:
            self._core.vram.lose_contents(keep_zeros=False)
            self._core.state["vram filled"] = 1
