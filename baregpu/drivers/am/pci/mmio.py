"""Registers by name. Every access passes here: to be traced, remembered for reports, and checked for a lost card."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.registers import WORD_BYTES, Register
from baregpu.host.clock import Clock
from baregpu.host.memory import Registers
from baregpu.host.pci.mmio import BaseMmio, describe, halves

REGISTER_SECONDS = 1.0
"""For a state machine in hardware. amdgpu allows 0.1 s."""


def fixed_register(name: str, address: int) -> Register:
    """One whose place is known without the discovery table."""
    return Register(name, address, 0, {})


MEMORY_SIZE = fixed_register("RCC_CONFIG_MEMSIZE", 0xDE3)
"""In MiB."""


class Mmio(BaseMmio):
    """The register BAR. Addresses count words."""

    def __init__(self, window: Registers, clock: Clock, card: str) -> None:
        super().__init__(clock, card)
        self.indirect: Block | None = None
        """The index and data pair that reaches registers beyond the BAR."""
        self._window = window
        self._words = window.mapping.size // WORD_BYTES

    def read(self, register: Register, address: int | None = None) -> int:
        address = register.offset if address is None else address
        return self._was_read(register, address, self.peek(address))

    def write(self, register: Register, value: int, address: int | None = None) -> None:
        self._will_write(register, value)
        self._poke(register.offset if address is None else address, value)

    def peek(self, address: int) -> int:
        """A read that is neither recorded nor checked."""
        if self.lost:
            raise DeviceUnavailable(self.lost)
        if address < self._words:
            return self._window.read32(address * WORD_BYTES)
        with self.lock:
            return self.peek(self._aim_at(address))

    def _read_witness(self) -> int:
        return self.peek(MEMORY_SIZE.offset)

    def _poke(self, address: int, value: int) -> None:
        if self.lost:
            raise DeviceUnavailable(self.lost)
        if address < self._words:
            self._window.write32(address * WORD_BYTES, value)
        else:
            with self.lock:
                data = self._aim_at(address)
                self._poke(data, value)
                self.peek(data)

    def _aim_at(self, address: int) -> int:
        """Returns the data register's address (amdgpu_device_indirect_rreg)."""
        assert self.indirect is not None
        index = self.indirect.address("INDEX")
        self._poke(index, address * WORD_BYTES)
        self.peek(index)
        return self.indirect.address("DATA")


@dataclass(frozen=True)
class Block:
    """The registers of one hardware block, or those among them whose names share a prefix."""

    mmio: Mmio
    table: ModuleType
    bases: Sequence[int]
    prefix: str = ""

    def within(self, prefix: str) -> Block:
        return replace(self, prefix=self.prefix + prefix)

    def __getitem__(self, name: str) -> Register:
        register: Register = getattr(self.table, self.prefix + name)
        return register

    def __contains__(self, name: str) -> bool:
        return hasattr(self.table, self.prefix + name)

    def default(self, name: str) -> int:
        """The value after reset."""
        value: int = getattr(self.table, f"{self.prefix}{name}_DEFAULT")
        return value

    def address(self, name: str) -> int:
        register = self[name]
        if register.segment >= len(self.bases):
            raise DeviceUnavailable(
                f"the card's IP discovery table does not say where {register.name} is; use it through amdgpu"
            )
        return register.address(self.bases)

    def read(self, name: str) -> int:
        return self.mmio.read(self[name], self.address(name))

    def field(self, name: str, field: str) -> int:
        return self[name][field].decode(self.read(name))

    def write(self, name: str, value: int = 0, /, **fields: int) -> None:
        """`value`, with these fields replaced."""
        register = self[name]
        self.mmio.write(register, register.update(value, **fields), self.address(name))

    def update(self, name: str, /, **fields: int) -> None:
        """Change these fields, and keep the rest."""
        self.write(name, self.read(name), **fields)

    def write_pair(self, low: str, high: str, value: int) -> None:
        for name, word in zip((low, high), halves(value), strict=True):
            self.write(name, word)

    def wait(self, name: str, test: Callable[[int], object], what: str, seconds: float = REGISTER_SECONDS) -> int:
        """Poll until `test(value)`, and return that value."""
        return self.mmio.poll(self[name], lambda: self.read(name), test, what, seconds)

    def wait_for(self, name: str, what: str, seconds: float = REGISTER_SECONDS, /, **fields: int) -> None:
        """Poll until the fields have these values."""
        self.wait(name, lambda value: self[name].update(value, **fields) == value, what, seconds)

    def status(self, *names: str) -> list[str]:
        """For reports, without disturbing the history. Names that this chip lacks are left out."""
        present = [name for name in names if name in self]
        return [describe(self[name], self.mmio.peek(self.address(name))) for name in present]
