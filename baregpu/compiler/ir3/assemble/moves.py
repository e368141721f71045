"""Copies between registers, private memory and constants."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from baregpu.compiler.ir3.assemble.code import Block, Operand, Operation
from baregpu.compiler.ir3.assemble.steps import MOVES
from baregpu.compiler.ir3.machine import BYTE_OFFSETS, Immediate
from baregpu.compiler.ir3.opcodes import OPCODES

SLOT_BYTES = 4
LOADS = (OPCODES["ldp.u32"], OPCODES["ldp.u16"])
STORES = (OPCODES["stp.u32"], OPCODES["stp.u16"])


@dataclass(frozen=True, slots=True)
class Slot:
    """A word of the thread's private memory."""

    index: int


Home = int | Slot
Location = Operand | Slot


@dataclass(frozen=True, slots=True)
class Reserved:
    """The registers that a kernel gives up in order to spill."""

    zero: int
    """ldp and stp have no form without a register for the address."""
    ferries: tuple[int, int]
    """A full and a half one, for what goes into a slot and is not in a register."""


class Writer:
    def __init__(self, reserved: Reserved | None) -> None:
        self.reserved = reserved
        self.blocks: list[Block] = []
        self.begin(Block())
        self.private_bytes = 0

    def begin(self, block: Block) -> None:
        self.blocks.append(block)
        self.emit = block.operations.append

    def copy(self, home: Home, source: Location, half: bool) -> None:
        if isinstance(home, Slot):
            if not isinstance(source, int):
                assert self.reserved
                self.copy(self.reserved.ferries[half], source, half)
                source = self.reserved.ferries[half]
            self._access(Operation(STORES[half], None, [source], [source]), home)
        elif isinstance(source, Slot):
            self._access(Operation(LOADS[half], home), source)
        else:
            self.emit(Operation(MOVES[half], home, [source], [source] if isinstance(source, int) else []))

    def copy_at_once(self, copies: dict[Home, tuple[Location, bool]], spare: Callable[[bool], Home]) -> None:
        """Every source is read before its place is written. `spare` gives a place in which to break a cycle."""
        copies = {home: copy for home, copy in copies.items() if home != copy[0]}
        readers = Counter(source for source, _ in copies.values())
        ready = [home for home in reversed(copies) if not readers[home]]
        while copies:
            if not ready:
                reader, (home, half) = next(iter(copies.items()))
                assert isinstance(home, Home)
                copies[reader] = (spare(half), half)
                self.copy(spare(half), home, half)
                ready.append(home)
            home = ready.pop()
            source, half = copies.pop(home)
            self.copy(home, source, half)
            readers[source] -= 1
            if isinstance(source, Home) and source in copies and not readers[source]:
                ready.append(source)

    def _access(self, access: Operation, slot: Slot) -> None:
        assert self.reserved
        address, base = slot.index * SLOT_BYTES, self.reserved.zero
        self.private_bytes = max(self.private_bytes, address + SLOT_BYTES)
        access.sources.insert(0, base)
        access.reads.append(base)
        if address + SLOT_BYTES < BYTE_OFFSETS.stop:
            access.offset = address
            self.emit(access)
        else:
            self.copy(base, Immediate(address), False)
            self.emit(access)
            self.copy(base, Immediate(0), False)
