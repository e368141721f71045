"""What differs between the chips: classes, the QMD's version, and where machine code looks in constant bank 0."""

import dataclasses
import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from baregpu.core.chips import SM_86, SM_89, SM_90, SM_120, Chip
from baregpu.core.units import KIB


class ClusterSlots(NamedTuple):
    size: int
    inverse_size: int
    """Like `size` and `grid`, one for each axis, but as floats."""
    grid: int
    blocks: int


@dataclass(frozen=True, kw_only=True)
class BankLayout:
    """Offsets into constant bank 0, as nvdisasm shows them in the compiler's output.

    All else stays zero, also the descriptor of global loads and stores, where zero selects the usual caching.
    """

    block: int
    grid: int
    shared_window: int
    local_window: int
    stack_pointer: int
    dynamic_shared_bytes: int
    reserved_shared_bytes: int
    sm_count: int
    user_constants: int
    """The address of bank 3, for pointers to `__constant__` variables."""
    own_address: int
    own_address_bias: int
    """`own_address` holds the bank's address plus this, for pointers to `__grid_constant__` parameters."""
    parameters: int
    shared_scratch: int | None = None
    """Where cooperative groups may keep their barriers. From sm_90 on that is at 0, and before, behind all else."""
    clusters: ClusterSlots | None = None


AMPERE_BANK = BankLayout(
    block=0x0,
    grid=0xC,
    shared_window=0x18,
    local_window=0x20,
    stack_pointer=0x28,
    dynamic_shared_bytes=0x2C,
    reserved_shared_bytes=0x114,
    sm_count=0x10C,
    user_constants=0x50,
    own_address=0x40,
    own_address_bias=0,
    parameters=0x160,
    shared_scratch=0x124,
)
HOPPER_BANK = dataclasses.replace(
    AMPERE_BANK,
    user_constants=0xD0,
    own_address=0x198,
    own_address_bias=0x210,
    parameters=0x210,
    shared_scratch=None,
    clusters=ClusterSlots(size=0x144, inverse_size=0x150, grid=0x15C, blocks=0x188),
)
BLACKWELL_BANK = BankLayout(
    block=0x360,
    grid=0x370,
    shared_window=0x2F0,
    local_window=0x2F8,
    stack_pointer=0x37C,
    dynamic_shared_bytes=0x2AC,
    reserved_shared_bytes=0x16C,
    sm_count=0x2D0,
    user_constants=0x120,
    own_address=0x348,
    own_address_bias=0x380,
    parameters=0x380,
    clusters=ClusterSlots(size=0x2A0, inverse_size=0x2B0, grid=0x2C0, blocks=0x2CC),
)


@dataclass(frozen=True, kw_only=True)
class Generation:
    chip: Chip
    sm_version: int
    """As RM states it."""
    channel_class: int
    usermode_class: int
    """The one that libcuda takes, and so the one that gVisor allows. It need not be the chip's newest."""
    compute_class: int
    copy_class: int
    qmd_version: int
    bank: BankLayout
    blocks_per_sm: int
    shared_configurations: tuple[int, ...]
    """The sizes that an SM's shared memory can be given; the rest is its L1 cache (the CUDA programming guide)."""

    @property
    def sass_version(self) -> int:
        return (self.sm_version >> 8) << 4 | self.sm_version & 0xF

    def methods(self, number: int) -> ModuleType:
        """The bindings of one of its classes."""
        return importlib.import_module(f"baregpu.autogen.nv_{number:x}")


def _kibibytes(*sizes: int) -> tuple[int, ...]:
    return tuple(size * KIB for size in sizes)


AMPERE = Generation(
    chip=SM_86,
    sm_version=0x806,
    channel_class=0xC56F,
    usermode_class=0xC461,
    compute_class=0xC7C0,
    copy_class=0xC7B5,
    qmd_version=3,
    bank=AMPERE_BANK,
    blocks_per_sm=16,
    shared_configurations=_kibibytes(8, 16, 32, 64, 100),
)
ADA = dataclasses.replace(AMPERE, chip=SM_89, sm_version=0x809, compute_class=0xC9C0, blocks_per_sm=24)
HOPPER = Generation(
    chip=SM_90,
    sm_version=0x900,
    channel_class=0xC86F,
    usermode_class=0xC661,
    compute_class=0xCBC0,
    copy_class=0xC8B5,
    qmd_version=4,
    bank=HOPPER_BANK,
    blocks_per_sm=32,
    shared_configurations=_kibibytes(8, 16, 32, 64, 100, 132, 164, 196, 228),
)
BLACKWELL = Generation(
    chip=SM_120,
    sm_version=0xA04,
    channel_class=0xCA6F,
    usermode_class=0xC661,
    compute_class=0xCEC0,
    copy_class=0xCAB5,
    qmd_version=5,
    bank=BLACKWELL_BANK,
    blocks_per_sm=24,
    shared_configurations=AMPERE.shared_configurations,
)
GENERATIONS = {generation.sm_version: generation for generation in (AMPERE, ADA, HOPPER, BLACKWELL)}
GENERATIONS[0xC00] = BLACKWELL  # ctrl2080gr.h says that RM will come to call it 12.0.
