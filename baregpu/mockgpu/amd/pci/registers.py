"""A chip's registers: which exist, what they hold, and who reacts to them."""

from collections.abc import Callable

from baregpu.core.registers import WORD_BITS, WORD_BYTES, Register
from baregpu.mockgpu.amd.pci.asic import Asic, bindings
from baregpu.mockgpu.pci.core import ALL_ONES, UnknownRegister
from baregpu.mockgpu.pci.state import State


class RegisterFile:
    """Registers go by their names in Linux's headers. One with a copy for each queue, pipe or VMID has banks."""

    def __init__(self, asic: Asic, state: State) -> None:
        self.layouts: dict[str, Register] = {}
        self.addresses: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.blocks: dict[str, str] = {}
        self.banks: dict[str, Callable[[], str]] = {}
        """For a banked register: the bank that is selected now."""
        self.readers: dict[str, Callable[[], int]] = {}
        self.writers: dict[str, Callable[[int], None]] = {}
        """Each takes the place of the plain store. It may raise Refused."""
        self._asic, self._state = asic, state
        for block_name, block in asic.blocks.items():
            for register in bindings(block.registers).REGISTERS if block.registers else ():
                if register.name.startswith(block.prefix):
                    self.layouts[register.name] = register
                    self.add(register.name, register.address(block.bases), block_name)

    def add(self, name: str, address: int, block: str) -> None:
        """Of several names for one address, the first counts."""
        self.addresses[name] = address
        self.names.setdefault(address, name)
        self.blocks[name] = block

    def name_at(self, address: int) -> str:
        if name := self.names.get(address):
            return name
        base, block, segment = max(
            (base, name, segment)
            for name, block in self._asic.blocks.items()
            for segment, base in enumerate(block.bases)
            if base <= address and block.registers
        )
        raise UnknownRegister(
            f"the mock has no register at word {address:#x} (byte {address * WORD_BYTES:#x}; "
            f"the nearest segment is {block}'s number {segment}, at offset {address - base:#x})"
        )

    def load(self, name: str) -> int:
        """As the CPU reads it."""
        if reader := self.readers.get(name):
            return reader()
        return self.get(name, self._bank(name))

    def store(self, name: str, value: int) -> None:
        """As the CPU writes it."""
        if writer := self.writers.get(name):
            writer(value)
        else:
            self.set(name, value, self._bank(name))

    def get(self, name: str, bank: str = "") -> int:
        return self._state[name + bank]

    def set(self, name: str, value: int, bank: str = "") -> None:
        self._state[name + bank] = value

    def field(self, name: str, field: str, bank: str = "") -> int:
        _, shift, width = self.layouts[name].fields[field]
        return self._state[name + bank] >> shift & (1 << width) - 1

    def update(self, name: str, bank: str = "", /, **fields: int) -> None:
        self.set(name, self.layouts[name].update(self.get(name, bank), **fields), bank)

    def pair(self, low: str, high: str, bank: str = "") -> int:
        return self._state[high + bank] << WORD_BITS | self._state[low + bank]

    def set_pair(self, low: str, high: str, value: int, bank: str = "") -> None:
        self.set(low, value & ALL_ONES, bank)
        self.set(high, value >> WORD_BITS & ALL_ONES, bank)

    def watch(self, name: str, react: Callable[[], None]) -> None:
        """Store as usual, then react."""

        def write(value: int) -> None:
            self.set(name, value, self._bank(name))
            react()

        self.writers[name] = write

    def read_only(self, *names: str) -> None:
        for name in names:
            self.writers[name] = lambda value: None

    def _bank(self, name: str) -> str:
        selected = self.banks.get(name)
        return selected() if selected else ""
