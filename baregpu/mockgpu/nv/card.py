"""The facts of each NVIDIA card. Classes are those of g_gpu_class_list.c, and names those of g_nv_name_released.h."""

import dataclasses
import time
from dataclasses import dataclass

from baregpu.core.chips import SM_86, SM_89, SM_90, SM_120, Chip
from baregpu.core.units import GIB, KIB, MIB
from baregpu.mockgpu.spec import Options

VENDOR_ID = 0x10DE
SMALL_BAR_BYTES = 256 * MIB
SMS_PER_TPC = 2
WARP_THREADS = 32
TIMER_STEP_NANOSECONDS = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    chip: Chip
    name: str
    device_id: int
    architecture: int
    implementation: int
    """With `architecture`, as NV2080_CTRL_CMD_MC_GET_ARCH_INFO gives them."""
    sm_version: int
    """As NV2080_CTRL_GR_INFO_INDEX_SM_VERSION gives it."""
    compute_capability: tuple[int, int]
    channel_classes: tuple[int, ...]
    usermode_classes: tuple[int, ...]
    """Oldest first, like `channel_classes`."""
    compute_class: int
    copy_class: int
    qmd_version: int
    tpcs_of_gpcs: tuple[int, ...]
    """The working TPCs of each working GPC. Real cards differ in which ones are fused off."""
    max_gpcs: int
    max_tpcs_per_gpc: int
    """With `max_gpcs`, what the whole die has: NV2080_CTRL_GR_INFO_INDEX_LITTER_NUM_*."""
    warps_per_sm: int
    shared_configurations: tuple[int, ...]
    """The sizes that an SM's shared memory can be given, in bytes (the CUDA programming guide)."""
    copy_engines: int
    l2_bytes: int
    engine_clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int
    power_limit_watts: int
    vram_bytes: int
    bar_bytes: int
    """Of BAR1, the window on VRAM."""

    @property
    def gpcs(self) -> int:
        return len(self.tpcs_of_gpcs)

    @property
    def tpcs(self) -> int:
        return sum(self.tpcs_of_gpcs)

    @property
    def sms(self) -> int:
        return self.tpcs * SMS_PER_TPC

    @property
    def channel_class(self) -> int:
        return self.channel_classes[-1]

    @property
    def large_bar(self) -> bool:
        return self.bar_bytes >= self.vram_bytes


RTX_3090 = Card(
    chip=SM_86,
    name="NVIDIA GeForce RTX 3090",
    device_id=0x2204,
    architecture=0x170,
    implementation=2,
    sm_version=0x806,
    compute_capability=(8, 6),
    channel_classes=(0xC36F, 0xC46F, 0xC56F),
    usermode_classes=(0xC361, 0xC461, 0xC561),
    compute_class=0xC7C0,
    copy_class=0xC7B5,
    qmd_version=3,
    tpcs_of_gpcs=(5, 6, 6, 6, 6, 6, 6),
    max_gpcs=7,
    max_tpcs_per_gpc=6,
    warps_per_sm=48,
    shared_configurations=tuple(size * KIB for size in (0, 8, 16, 32, 64, 100)),
    copy_engines=5,
    l2_bytes=6 * MIB,
    engine_clock_mhz=1695,
    memory_clock_mhz=9751,
    memory_bus_bits=384,
    power_limit_watts=350,
    vram_bytes=24 * GIB,
    bar_bytes=32 * GIB,
)
RTX_4090 = dataclasses.replace(
    RTX_3090,
    chip=SM_89,
    name="NVIDIA GeForce RTX 4090",
    device_id=0x2684,
    architecture=0x190,
    sm_version=0x809,
    compute_capability=(8, 9),
    compute_class=0xC9C0,
    tpcs_of_gpcs=(5, 5, 6, 6, 6, 6, 6, 6, 6, 6, 6),
    max_gpcs=12,
    l2_bytes=72 * MIB,
    engine_clock_mhz=2520,
    memory_clock_mhz=10501,
    power_limit_watts=450,
)
H100 = dataclasses.replace(
    RTX_3090,
    chip=SM_90,
    name="NVIDIA H100 80GB HBM3",
    device_id=0x2330,
    architecture=0x180,
    implementation=0,
    sm_version=0x900,
    compute_capability=(9, 0),
    channel_classes=(*RTX_3090.channel_classes, 0xC86F),
    usermode_classes=(*RTX_3090.usermode_classes, 0xC661),
    compute_class=0xCBC0,
    copy_class=0xC8B5,
    qmd_version=4,
    tpcs_of_gpcs=(8, 8, 8, 8, 8, 8, 9, 9),
    max_gpcs=8,
    max_tpcs_per_gpc=9,
    warps_per_sm=64,
    shared_configurations=tuple(size * KIB for size in (0, 8, 16, 32, 64, 100, 132, 164, 196, 228)),
    copy_engines=10,
    l2_bytes=50 * MIB,
    engine_clock_mhz=1980,
    memory_clock_mhz=2619,
    memory_bus_bits=5120,
    power_limit_watts=700,
    vram_bytes=80 * GIB,
    bar_bytes=128 * GIB,
)
RTX_5090 = dataclasses.replace(
    RTX_3090,
    chip=SM_120,
    name="NVIDIA GeForce RTX 5090",
    device_id=0x2B85,
    architecture=0x1B0,
    sm_version=0xA04,
    compute_capability=(12, 0),
    channel_classes=(*H100.channel_classes, 0xC96F, 0xCA6F),
    usermode_classes=(*H100.usermode_classes, 0xC761),
    compute_class=0xCEC0,
    copy_class=0xCAB5,
    qmd_version=5,
    tpcs_of_gpcs=(7, 7, 7, 8, 8, 8, 8, 8, 8, 8, 8),
    max_gpcs=12,
    max_tpcs_per_gpc=8,
    copy_engines=8,
    l2_bytes=96 * MIB,
    engine_clock_mhz=2407,
    memory_clock_mhz=14001,
    memory_bus_bits=512,
    power_limit_watts=575,
    vram_bytes=32 * GIB,
)
CARDS = {card.chip.name: card for card in (RTX_3090, RTX_4090, H100, RTX_5090)}


def build_card(chip: str, options: Options) -> Card:
    card = CARDS[chip]
    vram_bytes = options.vram or card.vram_bytes
    bar_bytes = SMALL_BAR_BYTES if options.bar == "small" else 1 << (vram_bytes - 1).bit_length()
    return dataclasses.replace(card, vram_bytes=vram_bytes, bar_bytes=bar_bytes)


def timer_nanoseconds() -> int:
    """PTIMER, which timestamps and the usermode page show. Its low five bits are zero (dev_timer.ref)."""
    return time.monotonic_ns() // TIMER_STEP_NANOSECONDS * TIMER_STEP_NANOSECONDS
