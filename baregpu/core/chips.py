"""What the compiler, the drivers and the mock must agree on about each chip."""

from dataclasses import dataclass, replace
from typing import Literal

from baregpu.core.units import KIB, MIB


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    vendor: Literal["cpu", "amd", "nv", "qcom"]
    wave_size: int
    """Threads that run in lockstep in the kernels that we compile."""
    max_block_threads: int
    max_shared_bytes: int
    """Per workgroup."""
    max_groups_yz: int = 1 << 32
    """Workgroups of a grid along y, and along z."""
    max_groups_x: int = 1 << 32
    max_block_z: int = 1024
    max_static_shared_bytes: int | None = None
    """The part that a kernel may declare itself, if that differs."""
    plain_kernels: bool = False
    """For an emulator that can run no more: kernels with one barrier at most, and no operations across lanes."""
    longest_column: int = 128
    """Of the reductions over another axis than the last that are joined into one kernel. A GPU's workgroup holds
    all the columns that share a sector; the cpu's prefetchers lose track of longer ones."""
    shuffles: bool = True
    """Whether our back end lets the threads of a wave exchange registers."""


CPU = Chip("cpu", "cpu", wave_size=1, max_block_threads=1024, max_shared_bytes=0, max_static_shared_bytes=4 * MIB)
"""Its shared arrays lie on a thread's stack, so a dispatch can add none."""
GFX1100 = Chip("gfx1100", "amd", wave_size=32, max_block_threads=1024, max_shared_bytes=64 * KIB, longest_column=1024)
GFX1201 = replace(GFX1100, name="gfx1201", max_groups_yz=1 << 16)  # Those two ids share a register.
GFX942 = replace(GFX1100, name="gfx942", wave_size=64)
# Compute capabilities, as the CUDA programming guide lists them.
SM_86 = Chip(
    "sm_86",
    "nv",
    wave_size=32,
    max_block_threads=1024,
    max_shared_bytes=99 * KIB,
    max_groups_yz=65535,
    max_groups_x=(1 << 31) - 1,
    max_block_z=64,
    max_static_shared_bytes=48 * KIB,
    longest_column=4096,
)
SM_89 = replace(SM_86, name="sm_89")
SM_90 = replace(SM_86, name="sm_90", max_shared_bytes=227 * KIB)
SM_120 = replace(SM_86, name="sm_120")
# Mesa's freedreno_devices.py, and the limits that turnip reports.
A630 = Chip(
    "a630",
    "qcom",
    wave_size=64,
    max_block_threads=1024,
    max_shared_bytes=32 * KIB,
    max_groups_yz=65535,
    max_groups_x=65535,
    longest_column=1024,
    shuffles=False,
)

CHIPS = {chip.name: chip for chip in (CPU, GFX1100, GFX1201, GFX942, SM_86, SM_89, SM_90, SM_120, A630)}
"""The chips that the compiler supports."""
