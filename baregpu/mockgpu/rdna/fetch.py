"""Finds a kernel's instructions by following its control flow. It only reads lengths and branches."""

import hashlib
from typing import NamedTuple

from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.memory import Access, AddressSpace, MemoryFault
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.encoding import bits, signed
from baregpu.mockgpu.rdna.layout import WORD

MAX_INSTRUCTIONS = 1 << 18
MAX_INSTRUCTION_BYTES = 12
AMBIGUOUS_MODE = -1
_ENDS_OF_FLOW = ("s_endpgm", "s_branch", "s_code_end", "s_trap")


class Fetched(NamedTuple):
    raw: int
    size: int  # 0 if it cannot be fetched
    denormal_mode: int  # The upper half of FLOAT_MODE here, or AMBIGUOUS_MODE


class Code:
    """The instructions that can be reached from an entry point, by their distance from it."""

    def __init__(self, isa: Architecture, space: AddressSpace, entry: int, denormal_mode: int) -> None:
        self.isa, self.entry = isa, entry
        self.instructions: dict[int, Fetched] = {}
        self.faults: dict[int, MemoryFault] = {}
        self._window_start, self._window = 0, b""
        pending = [(0, denormal_mode)]
        while pending:
            self._follow(space, *pending.pop(), pending)
        self._window = b""
        self.instructions = dict(sorted(self.instructions.items()))
        self._runs = self._contiguous_runs()

    def digest(self) -> str:
        rows = [(offset, *fetched) for offset, fetched in self.instructions.items()]
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    def is_current(self, space: AddressSpace) -> bool:
        """Whether fetching again would give the same."""
        try:
            return not self.faults and all(space.read(at, len(run), Access.EXECUTE) == run for at, run in self._runs)
        except MemoryFault:
            return False

    def _follow(self, space: AddressSpace, offset: int, mode: int, pending: list[tuple[int, int]]) -> None:
        while True:
            if seen := self.instructions.get(offset):
                if seen.denormal_mode in (mode, AMBIGUOUS_MODE):
                    return
                mode = AMBIGUOUS_MODE
            elif len(self.instructions) == MAX_INSTRUCTIONS:
                raise InvalidLaunch(f"the kernel at {self.entry:#x} has more than {MAX_INSTRUCTIONS} instructions")
            raw, size = (seen.raw, seen.size) if seen else self._fetch(space, offset)
            self.instructions[offset] = Fetched(raw, size, mode)
            offset += size
            encoding = self.isa.format_of(raw)
            if not raw or encoding not in self.isa.opcode_fields:  # Zero is no instruction.
                return
            if encoding == "SOPP":
                name = self.isa.control["SOPP"].get(bits(raw, *self.isa.opcode_fields["SOPP"]), "")
                if "branch" in name:
                    pending.append((branch_target(offset, raw & 0xFFFF), mode))
                if name in _ENDS_OF_FLOW:
                    return
                if name == "s_denorm_mode":
                    mode = raw & 0xF

    def _fetch(self, space: AddressSpace, offset: int) -> tuple[int, int]:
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
            self.faults[offset] = fault
            return 0, 0
        return raw & (1 << 8 * size) - 1, size

    def _contiguous_runs(self) -> list[tuple[int, bytearray]]:
        runs: list[tuple[int, bytearray]] = []
        end = None
        for offset, (raw, size, _) in self.instructions.items():
            if offset != end:
                runs.append((self.entry + offset, bytearray()))
            runs[-1][1].extend(raw.to_bytes(size, "little"))
            end = offset + size
        return runs


def branch_target(following: int, immediate: int) -> int:
    return following + WORD * signed(immediate, 16)
