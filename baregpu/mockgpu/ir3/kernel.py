"""A kernel's program, and what its failures mean."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping

from baregpu.autogen import ir3
from baregpu.core.encodings import find
from baregpu.mockgpu.engine.errors import Finding, IllegalInstruction
from baregpu.mockgpu.engine.program import Program
from baregpu.mockgpu.engine.runner import WaveFailure
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.ir3.control import Trouble
from baregpu.mockgpu.ir3.decoder import decode
from baregpu.mockgpu.ir3.handlers import IR3
from baregpu.mockgpu.ir3.hazards import find_hazards
from baregpu.mockgpu.ir3.instruction import INSTRUCTION_BYTES, Instruction, Refused
from baregpu.mockgpu.ir3.lowering import lower, translate
from baregpu.mockgpu.ir3.settings import Settings
from baregpu.mockgpu.memory import MemoryFault

_TROUBLES = {
    Trouble.NO_JOIN: "{wave} would park lanes at {later:#x}, where no (jp) wakes them",
    Trouble.STACK_FULL: "{wave} would park lanes at more places than the {stack} of BRANCHSTACK",
    Trouble.PREDICATED: "{wave} is predicated, and no source says what a branch does then",
    Trouble.STILL_PARKED: "{wave} still has parked lanes",
    Trouble.BAD_INDEX: "{wave} picks a descriptor that the dispatch lacks, or that the engine cannot use",
    Trouble.OUTSIDE_PROGRAM: "{wave} ran past the last instruction of SP_CS_INSTR_SIZE",
}


class Kernel(Program):
    """`check` is called between compilations, and may raise to abandon them."""

    def __init__(self, code: bytes, settings: Settings, check: Callable[[], None]) -> None:
        self._words, self._settings = memoryview(code).cast("Q"), settings
        key = f"{settings} {hashlib.sha256(code).hexdigest()}"
        super().__init__(
            IR3,
            key,
            lambda: translate(self.instructions, settings, self._hazards),
            check,
            checked=settings.sanitize,
            counted=settings.counted,
        )

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        return [decode(word) for word in self._words]

    @functools.cached_property
    def _hazards(self) -> Mapping[int, tuple[str, str]]:
        return (
            find_hazards(self.instructions, self._settings.entry, self._settings.merged)
            if self._settings.sanitize
            else {}
        )

    def name_of(self, label: int) -> str:
        if not 0 <= label < len(self._words):
            return "no instruction"
        name, category, *_ = self.instructions[label]
        return name or self._later_name(label) or f"an unknown instruction of category {category}"

    def _later_name(self, label: int) -> str:
        later = find(ir3.LATER.values(), self._words[label])
        return later.name if later else ""

    def describe(self, start: int, label: int) -> str:
        """`start` is where the program lies."""
        offset = label * INSTRUCTION_BYTES
        return f"{self.name_of(label)} at {start + offset:#x} (entry{offset:+#x})"

    def explain(self, failure: WaveFailure, start: int) -> MemoryFault | IllegalInstruction | Finding:
        label, fault = failure.label, failure.fault
        name, address = self.name_of(label), start + label * INSTRUCTION_BYTES
        if fault:
            return MemoryFault(fault.address, fault.access, fault.reason, f"{name} at {address:#x}, {failure.wave}")
        if failure.status == Status.NOT_AWAITED:
            kind, detail = self._hazards[label]
            wave = failure.wave.rpartition(", lane")[0]
            return Finding(kind, f"{name} at {address:#x} (instruction {label}), {wave}: {detail}", address=address)
        if failure.status == Status.OUTSIDE_REGISTERS:
            return IllegalInstruction(name, address, f"{failure.wave} writes beyond its registers or constants")
        if failure.details == Trouble.REFUSED:
            try:
                lower(self.instructions, label, self._settings)
            except Refused as refusal:
                return IllegalInstruction(f"{name} [{self._words[label]:016x}]", address, str(refusal))
        distance = self.instructions[label].distance if label < len(self._words) else None
        later = address + max(1, distance or 0) * INSTRUCTION_BYTES
        reason = _TROUBLES[Trouble(failure.details)]
        reason = reason.format(wave=failure.wave, later=later, stack=self._settings.branch_stack)
        if failure.details == Trouble.NO_JOIN and self._settings.sanitize:
            return Finding("missing join", f"{name} at {address:#x}: {reason}; put one there", address=address)
        return IllegalInstruction(name, address, reason)
