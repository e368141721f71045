"""BAR 0. Every access passes here: to be traced, remembered for reports, and checked for a lost card."""

import struct
from collections.abc import Callable

from baregpu.autogen import nv_regs as regs
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BYTES
from baregpu.host.clock import Clock
from baregpu.host.memory import Registers
from baregpu.host.pci.mmio import ALL_ONES, BaseMmio, describe

REGISTER_SECONDS = 2.0
"""For a state machine in hardware: the longest that nova-core allows one."""
REFUSAL_MASK, REFUSAL = 0xFFF00000, 0xBAD00000


def refused(value: int) -> bool:
    """Whether a read gave an error code of the chip's register bus: that unit is locked, off or absent."""
    return value & REFUSAL_MASK == REFUSAL


class Mmio(BaseMmio):
    """Fields take numbers or NVIDIA's names: `write(regs.PBUS_BAR1_BLOCK, MODE="PHYSICAL", PTR=0)`."""

    def __init__(self, window: Registers, clock: Clock, card: str) -> None:
        super().__init__(clock, card)
        self.window = window

    def read(self, register: NvRegister) -> int:
        return self._was_read(register, register.offset, self.peek(register.offset))

    def field(self, register: NvRegister, name: str) -> int:
        return register[name].decode(self.read(register))

    def fact(self, register: NvRegister, name: str) -> int:
        """As `field`, where to take an error code for data would mislead the boot."""
        value = self.read(register)
        if refused(value):
            raise DeviceUnavailable(f"the card refuses to show {register.name} ({value:#x}); power-cycle the machine")
        return register[name].decode(value)

    def write(self, register: NvRegister, value: int = 0, /, **fields: int | str) -> None:
        """`value`, with these fields replaced."""
        if fields:
            value = register.update(value, **fields)
        self._will_write(register, value)
        self.poke(register.offset, value)

    def update(self, register: NvRegister, /, **fields: int | str) -> None:
        """Change these fields, and keep the rest."""
        self.write(register, self.read(register), **fields)

    def wait(
        self, register: NvRegister, /, *, what: str, seconds: float = REGISTER_SECONDS, **fields: int | str
    ) -> int:
        """Poll until the fields have these values. An error code never passes, whatever its bits."""

        def matches(value: int) -> bool:
            return register.update(value, **fields) == value and not refused(value)

        return self.wait_until(register, matches, what=what, seconds=seconds)

    def wait_until(
        self, register: NvRegister, test: Callable[[int], object], *, what: str, seconds: float = REGISTER_SECONDS
    ) -> int:
        return self.poll(register, lambda: self.read(register), test, what, seconds)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Whole words of a window, such as PROM or PRAMIN. They stay out of the trace."""
        words = [self.peek(place) for place in range(offset, offset + size, WORD_BYTES)]
        if ALL_ONES in words:
            self.check_on_bus()
        return struct.pack(f"<{len(words)}I", *words)

    def poke(self, offset: int, value: int) -> None:
        """A word of a window, or a doorbell. It stays out of the trace."""
        if self.lost:
            raise DeviceUnavailable(self.lost)
        self.window.write32(offset, value)

    def peek(self, offset: int) -> int:
        """A read that is neither recorded nor checked."""
        if self.lost:
            raise DeviceUnavailable(self.lost)
        return self.window.read32(offset)

    def status(self, *registers: NvRegister) -> list[str]:
        """For reports, without disturbing the history."""
        return [describe(register, self.peek(register.offset)) for register in registers]

    def _read_witness(self) -> int:
        return self.peek(regs.PMC_BOOT_0.offset)
