"""What the compiler, the drivers and the mock must agree on about each chip."""

from dataclasses import dataclass
from typing import Literal

from baregpu.core.units import KIB


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    vendor: Literal["cpu", "amd", "nv", "qcom"]
    wave_size: int
    """Threads that run in lockstep in the kernels that we compile."""
    max_block_threads: int
    max_shared_bytes: int
    """Per workgroup."""


CPU = Chip("cpu", "cpu", wave_size=1, max_block_threads=1024, max_shared_bytes=0)
GFX1100 = Chip("gfx1100", "amd", wave_size=32, max_block_threads=1024, max_shared_bytes=64 * KIB)
GFX1201 = Chip("gfx1201", "amd", wave_size=32, max_block_threads=1024, max_shared_bytes=64 * KIB)

CHIPS = {chip.name: chip for chip in (CPU, GFX1100, GFX1201)}
"""The chips that the whole stack supports."""
