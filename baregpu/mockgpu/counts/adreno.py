"""What counting needs to know of Adreno's kernels."""

import math

from baregpu.core.units import KIB, align_up
from baregpu.mockgpu.counts.results import InstructionCounts, KernelCounts, Kind, Log, Occupancy, Resources, tightest
from baregpu.mockgpu.counts.tally import Site, Tally
from baregpu.mockgpu.ir3.instruction import COMPONENTS, INSTRUCTION_BYTES, Instruction
from baregpu.mockgpu.ir3.kernel import Kernel
from baregpu.mockgpu.ir3.launch import MAX_SHARED_BYTES, MAX_WAVES, WAVE_GRANULE, Launch

SECTOR_BYTES = 64

# The first match counts.
_PREFIXES: dict[Kind, tuple[str, ...]] = {
    "wait": ("nop", "sleep"),
    "barrier": ("bar", "fence", "dc", "icinv", "tcinv"),
    "shuffle": ("shfl",),
    "scratch": ("ldp", "stp"),
    "global": ("ldg", "stg", "ldc", "ldib", "stib", "resinfo", "atomic.g", "atomic.b"),
    "shared": ("ldl", "stl", "atomic"),
}
_CATEGORIES: dict[int, Kind] = {0: "branch", 5: "global"}


class AdrenoTally(Tally):
    """A repeated instruction counts once for each time that it runs, and the nops of (nopN) as instructions."""

    def __init__(self, launch: Launch, kernel: Kernel, log: Log) -> None:
        resources = Resources(
            instruction_set="ir3",
            workgroups=math.prod(launch.grid),
            threads=math.prod(launch.block),
            registers=COMPONENTS * launch.vectors(),
            scratch_bytes=launch.private_bytes,
            shared_bytes=launch.shared_bytes,
            occupancy=_occupancy(launch),
        )
        name = log.kernel_at(launch.program_address)
        self._instructions = kernel.instructions
        super().__init__(KernelCounts(name=name, resources=resources, sector_bytes=SECTOR_BYTES), kernel, self._site)

    def _site(self, label: int) -> Site:
        instruction = self._instructions[label]
        return Site(label, instruction.name, f"entry{label * INSTRUCTION_BYTES:+#x}", _kind(instruction))

    def expanded(self, label: int, counts: InstructionCounts) -> list[InstructionCounts]:
        instruction, times = self._instructions[label], counts.executions
        counts.executions *= instruction.repeat + 1
        nops = InstructionCounts("nop", counts.place, "wait", times * instruction.nops, 0, counts.in_main_loop)
        return [counts, nops] if instruction.nops else [counts]


def _kind(instruction: Instruction) -> Kind:
    named = (kind for kind, prefixes in _PREFIXES.items() if instruction.name.startswith(prefixes))
    return next(named, _CATEGORIES.get(instruction.category, "vector"))


def _occupancy(launch: Launch) -> Occupancy:
    """As Mesa's ir3_get_reg_independent_max_waves has it: a workgroup takes waves in pairs."""
    waves = align_up(launch.waves(), WAVE_GRANULE)
    limits = {why: count // waves for why, count in launch.wave_limits().items()}
    if launch.shared_bytes:
        limits["shared memory"] = MAX_SHARED_BYTES // align_up(launch.shared_bytes, KIB)
    return tightest("SP", waves, MAX_WAVES, limits)
