"""What differs between the chips that the driver knows, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from baregpu.autogen import amdgpu_elf, gc_9_4_3, gc_11_0_0, gc_12_0_0
from baregpu.core.chips import GFX942, GFX1100, GFX1201, Chip
from baregpu.core.registers import Register
from baregpu.core.units import KIB, MIB


@dataclass(frozen=True)
class Generation:
    chip: Chip
    gc: ModuleType
    """The generated table of its compute registers."""
    elf_machines: Sequence[int]
    """Code objects for any of these run on it."""
    ticks_per_second: float
    vgpr_bytes_per_cu: int
    lds_granule: int
    """The unit of COMPUTE_PGM_RSRC2.LDS_SIZE."""
    scratch_granule: int
    """The unit of COMPUTE_TMPRING_SIZE.WAVESIZE."""
    max_cp_dma_bytes: int
    privileged_waves: bool
    """gfx11.0 must start waves with PRIV set, or saving them fails (kfd_debug.h, kfdtest's Dispatch.cpp)."""
    has_l1_and_metadata_caches: bool
    """gfx12 reserves the bits that control them (PAL's gfx12CmdUtil.cpp)."""
    cp_dma_bypasses_l2: bool
    """On gfx12 the command processor reaches memory behind L2 (PAL's gfx12Barrier.cpp)."""
    marks_system_fences: bool
    """Whether an SDMA fence says that it writes to host memory (ROCr's BuildFenceCommand)."""
    max_sdma_bytes: int = 256 * MIB
    cdna: bool = False
    """Compute queues take AQL, since PM4 would reach only one XCC. SDMA has neither cache requests nor memory types."""

    def register(self, name: str) -> Register:
        register: Register = getattr(self.gc, name)
        return register


GENERATIONS: Mapping[str, Generation] = {
    "gfx1100": Generation(
        GFX1100,
        gc_11_0_0,
        elf_machines=(amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX1100, amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX11_GENERIC),
        ticks_per_second=100e6,
        vgpr_bytes_per_cu=384 * KIB,
        lds_granule=512,
        scratch_granule=256,
        max_cp_dma_bytes=32 * KIB - 32,  # far less than the field holds (Mesa's radv_cp_dma.c)
        privileged_waves=True,
        has_l1_and_metadata_caches=True,
        cp_dma_bypasses_l2=False,
        marks_system_fences=False,
    ),
    "gfx1201": Generation(
        GFX1201,
        gc_12_0_0,
        elf_machines=(amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX1201, amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX12_GENERIC),
        ticks_per_second=100e6,
        vgpr_bytes_per_cu=384 * KIB,
        lds_granule=512,
        scratch_granule=256,
        max_cp_dma_bytes=32 * KIB - 32,
        privileged_waves=False,
        has_l1_and_metadata_caches=False,
        cp_dma_bypasses_l2=True,
        marks_system_fences=True,
    ),
    "gfx942": Generation(
        GFX942,
        gc_9_4_3,
        elf_machines=(amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX942, amdgpu_elf.EF_AMDGPU_MACH_AMDGCN_GFX9_4_GENERIC),
        ticks_per_second=100e6,
        vgpr_bytes_per_cu=512 * KIB,
        lds_granule=512,
        scratch_granule=1024,
        max_cp_dma_bytes=32 * MIB,
        privileged_waves=False,
        has_l1_and_metadata_caches=False,
        cp_dma_bypasses_l2=False,
        marks_system_fences=False,
        max_sdma_bytes=4 * MIB,  # all that Linux 6.12 and ROCr 6.3 ask of SDMA 4.4.2
        cdna=True,
    ),
}
