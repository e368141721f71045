"""What was counted of one dispatch. Instructions and accesses are a whole wave's, whichever lanes were active."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

CODE_BUFFER = "code of "  # What our driver calls a kernel's buffer, before the kernel's name
Kind = Literal["matrix", "vector", "scalar", "global", "shared", "scratch", "shuffle", "barrier", "branch", "wait"]


@dataclass(slots=True)
class Traffic:
    """Bytes of global memory. A sector is the least that a cache fetches."""

    requested: int = 0
    """As the lanes asked for them."""
    by_wave: int = 0
    """In whole sectors, for each instruction that a wave executed. This shows accesses that do not coalesce."""
    by_workgroup: int = 0
    """In whole sectors, each once for a workgroup: what a perfect first-level cache would let through."""
    distinct: int = 0
    """In whole sectors, each once: what a perfect last-level cache would let through."""
    widths: Counter[int] = field(default_factory=Counter)
    """Accesses, by the bits that each lane moves. Bulk copies have no width."""


@dataclass(slots=True)
class InstructionCounts:
    name: str
    place: str
    kind: Kind
    executions: int = 0
    bank_conflicts: int = 0
    in_main_loop: bool = False
    """That is the innermost loop that executed the most matrix instructions or, without any, most of all of them."""


@dataclass(frozen=True, slots=True)
class Occupancy:
    unit: str
    """What the figures are for: an SM, a CU, a WGP or an SP."""
    workgroups: int
    waves: int
    max_waves: int
    limited_by: tuple[str, ...]


def tightest(unit: str, waves: int, max_waves: int, limits: dict[str, int]) -> Occupancy:
    limits = {"waves": max_waves // waves, **limits}
    groups = min(limits.values())
    return Occupancy(unit, groups, groups * waves, max_waves, tuple(why for why in limits if limits[why] == groups))


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    instruction_set: str
    """That of the mix. For NVIDIA it is PTX, and not the machine code."""
    workgroups: int
    threads: int
    """Of a workgroup."""
    registers: int | None
    """Allocated to a thread. None if the mock cannot see the cubin's headers."""
    scratch_bytes: int | None
    """Allocated to a thread, for spills and for arrays that are not in registers."""
    shared_bytes: int
    occupancy: Occupancy


@dataclass(slots=True, kw_only=True)
class KernelCounts:
    name: str
    resources: Resources
    sector_bytes: int
    instructions: list[InstructionCounts] = field(default_factory=list)
    """Those that were executed, in the program's order."""
    loaded: Traffic = field(default_factory=Traffic)
    stored: Traffic = field(default_factory=Traffic)
    """An atomic counts as both."""
    scalar_loaded: Traffic = field(default_factory=Traffic)
    """Through AMD's scalar cache, which also serves the kernel's arguments. It is no part of `loaded`."""
    scratch_accesses: int = 0
    shared_accesses: int = 0
    shared_cycles: int = 0
    """A bank serves one word in each."""
    bank_conflicts: int = 0
    """The cycles beyond one for each phase of an access."""

    @property
    def mix(self) -> Counter[Kind]:
        return _mix(self.instructions)

    @property
    def main_loop(self) -> Counter[Kind]:
        return _mix(each for each in self.instructions if each.in_main_loop)


@dataclass(frozen=True, slots=True)
class Log:
    """Where the engines of a machine put their counts."""

    name_at: Callable[[int], str]
    """The name of the buffer at an address, or nothing."""
    kernels: list[KernelCounts] = field(default_factory=list)

    def kernel_at(self, address: int) -> str:
        return self.name_at(address).partition(CODE_BUFFER)[2] or f"at {address:#x}"


def _mix(instructions: Iterable[InstructionCounts]) -> Counter[Kind]:
    mix: Counter[Kind] = Counter()
    for instruction in instructions:
        mix[instruction.kind] += instruction.executions
    return Counter(dict(mix.most_common()))
