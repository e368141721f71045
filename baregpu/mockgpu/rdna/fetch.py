"""Finds a kernel's instructions by following its control flow. It only reads lengths, branches and modes."""

import hashlib
from collections.abc import Container
from typing import NamedTuple

from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault
from baregpu.mockgpu.rdna import mode as modes
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.encoding import bits, signed
from baregpu.mockgpu.rdna.layout import WORD

MAX_INSTRUCTIONS = 1 << 18
MAX_INSTRUCTION_BYTES = 12
MAX_DISTANCE = 1 << 48  # From a kernel's entry to any code that it runs
_ENDS_OF_FLOW = ("s_endpgm", "s_branch", "s_code_end", "s_trap", "s_setpc_b64")
_COMPUTED_JUMPS = ("s_setpc_b64", "s_swappc_b64", "s_setreg_b32")


def label_at(offset: int, mode: int) -> int:
    """One number for an instruction's distance from the kernel's entry, and the mode in which it runs."""
    return (offset + MAX_DISTANCE) << modes.BITS | mode


def place_of(label: int) -> tuple[int, int]:
    """The offset and the mode."""
    return (label >> modes.BITS) - MAX_DISTANCE, label & (1 << modes.BITS) - 1


class Fetched(NamedTuple):
    raw: int
    size: int  # 0 if it cannot be fetched
    offset: int
    mode: int
    following: int | None = None  # The label that it falls through to, or that a call returns to
    target: int | None = None  # The label that it branches to, if its own words say
    leaves: bool = False  # Registers decide where it leads, or in which mode


class Code:
    """What can be reached from one label without a computed jump, and is not `known` already. In address order."""

    def __init__(
        self, isa: Architecture, space: AddressSpace, entry: int, start: int, known: Container[int] = ()
    ) -> None:
        self.isa, self.entry, self.start = isa, entry, start
        self.instructions: dict[int, Fetched] = {}
        self.faults: dict[int, MemoryFault] = {}
        self._window_start, self._window = 0, b""
        pending: list[int | None] = [start]
        while pending:
            label = pending.pop()
            if label is None or label in self.instructions or label in known:
                continue
            if len(self.instructions) == MAX_INSTRUCTIONS:
                raise InvalidLaunch(f"the kernel at {entry:#x} has more than {MAX_INSTRUCTIONS} instructions")
            self.instructions[label] = fetched = self._fetch(space, label)
            pending += (fetched.target, fetched.following)
        self._window = b""
        self.instructions = dict(sorted(self.instructions.items()))
        self._runs = self._contiguous_runs()

    def digest(self) -> str:
        rows = [(label, fetched.raw, fetched.size) for label, fetched in self.instructions.items()]
        return hashlib.sha256(repr((self.start, rows)).encode()).hexdigest()

    def is_current(self, space: AddressSpace) -> bool:
        """Whether fetching again would give the same."""
        try:
            return not self.faults and all(space.read(at, len(run), Access.EXECUTE) == run for at, run in self._runs)
        except MemoryFault:
            return False

    def _fetch(self, space: AddressSpace, label: int) -> Fetched:
        offset, mode = place_of(label)
        address = self.entry + offset
        try:
            if not 0 <= address - self._window_start <= len(self._window) - MAX_INSTRUCTION_BYTES:
                length = min(space.find(address, Access.EXECUTE).end - address, 4096)
                self._window_start, self._window = address, space.read(address, length, Access.EXECUTE)
            start = address - self._window_start
            data = self._window[start : start + MAX_INSTRUCTION_BYTES]
            while len(data) < (size := WORD * self.isa.word_count(raw := int.from_bytes(data, "little"))):
                data = space.read(address, size, Access.EXECUTE)
        except MemoryFault as fault:
            self.faults[label] = fault
            return Fetched(0, 0, offset, mode)
        return with_flow(self.isa, raw & (1 << 8 * size) - 1, offset, mode, size)

    def _contiguous_runs(self) -> list[tuple[int, bytearray]]:
        runs: list[tuple[int, bytearray]] = []
        start = end = None
        for raw, size, offset, *_ in self.instructions.values():
            if offset == start:  # The same instruction, in another mode
                continue
            if offset != end:
                runs.append((self.entry + offset, bytearray()))
            runs[-1][1].extend(raw.to_bytes(size, "little"))
            start, end = offset, offset + size
        return runs


def with_flow(isa: Architecture, raw: int, offset: int, mode: int, size: int) -> Fetched:
    """An instruction, with the labels that it leads to."""
    encoding, end = isa.format_of(raw), offset + size
    if not raw or encoding not in isa.opcode_fields:  # Zero is no instruction.
        return Fetched(raw, size, offset, mode)
    name = isa.control.get(encoding, {}).get(bits(raw, *isa.opcode_fields[encoding]))
    if name is None:
        return Fetched(raw, size, offset, mode, label_at(end, mode))
    following = None if name in _ENDS_OF_FLOW else label_at(end, modes.after(mode, name, raw, isa.mode_bits))
    branches = "branch" in name or name == "s_call_b64"
    target = label_at(end + WORD * signed(raw & 0xFFFF, 16), mode) if branches else None
    return Fetched(raw, size, offset, mode, following, target, name in _COMPUTED_JUMPS)
