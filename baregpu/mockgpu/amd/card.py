"""The facts of each AMD card."""

import dataclasses
import time
from dataclasses import dataclass

from baregpu.core.chips import GFX942, GFX1100, GFX1201, Chip
from baregpu.core.errors import Error
from baregpu.core.units import GIB, MIB, ceil_div
from baregpu.mockgpu.spec import Options

VENDOR_ID = 0x1002
SMALL_BAR_BYTES = 256 * MIB
CDNA_MAJOR = 9
CLOCK_HZ = 100_000_000
"""The rate of the counter behind timestamps."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    chip: Chip
    device_id: int
    gfx_version: tuple[int, int, int]
    """Of the instruction set."""
    gc_version: tuple[int, int, int]
    sdma_version: tuple[int, int, int]
    nbio_version: tuple[int, int, int]
    xccs: int
    """Dies, each with its own command processor, shader engines and L2."""
    compute_units: int
    arrays_per_engine: int
    compute_units_per_array: int
    simds_per_compute_unit: int
    waves_per_simd: int
    vgprs_per_simd: int
    """Of 32 lanes each."""
    vgpr_granule: int
    """The hardware allocates a wave those registers in blocks of this many."""
    sdma_engines: int
    xgmi_sdma_engines: int
    """Further ones, meant for copies to peers."""
    engine_clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int
    vram_bytes: int
    bar_bytes: int

    @property
    def cdna(self) -> bool:
        return self.gfx_version[0] == CDNA_MAJOR

    @property
    def engines_per_xcc(self) -> int:
        return ceil_div(self.compute_units // self.xccs, self.arrays_per_engine * self.compute_units_per_array)

    @property
    def shader_engines(self) -> int:
        return self.xccs * self.engines_per_xcc

    @property
    def visible_vram_bytes(self) -> int:
        return min(self.vram_bytes, self.bar_bytes)

    @property
    def large_bar(self) -> bool:
        return self.bar_bytes >= self.vram_bytes


RX_7900_XTX = Card(
    chip=GFX1100,
    device_id=0x744C,
    gfx_version=(11, 0, 0),
    gc_version=(11, 0, 0),
    sdma_version=(6, 0, 0),
    nbio_version=(4, 3, 0),
    xccs=1,
    compute_units=96,
    arrays_per_engine=2,
    compute_units_per_array=8,
    simds_per_compute_unit=2,
    waves_per_simd=16,
    vgprs_per_simd=1536,
    vgpr_granule=24,
    sdma_engines=2,
    xgmi_sdma_engines=0,
    engine_clock_mhz=2500,
    memory_clock_mhz=1250,
    memory_bus_bits=384,
    vram_bytes=24 * GIB,
    bar_bytes=32 * GIB,
)
RX_9070_XT = dataclasses.replace(
    RX_7900_XTX,
    chip=GFX1201,
    device_id=0x7550,
    gfx_version=(12, 0, 1),
    gc_version=(12, 0, 1),
    sdma_version=(7, 0, 1),
    nbio_version=(6, 3, 1),
    compute_units=64,
    engine_clock_mhz=2460,
    memory_clock_mhz=1258,
    memory_bus_bits=256,
    vram_bytes=16 * GIB,
    bar_bytes=16 * GIB,
)
MI300X = Card(
    chip=GFX942,
    device_id=0x74A1,
    gfx_version=(9, 4, 2),
    gc_version=(9, 4, 3),
    sdma_version=(4, 4, 2),
    nbio_version=(7, 9, 0),
    xccs=8,
    compute_units=304,
    arrays_per_engine=1,
    compute_units_per_array=10,
    simds_per_compute_unit=4,
    waves_per_simd=8,
    vgprs_per_simd=1024,
    vgpr_granule=16,
    sdma_engines=2,
    xgmi_sdma_engines=14,
    engine_clock_mhz=2100,
    memory_clock_mhz=1300,
    memory_bus_bits=8192,
    vram_bytes=192 * GIB,
    bar_bytes=256 * GIB,
)
CARDS = {card.chip.name: card for card in (RX_7900_XTX, RX_9070_XT, MI300X)}


def build_card(chip: str, options: Options) -> Card:
    card = CARDS[chip]
    if options.cus and options.cus % card.xccs:
        raise Error(f"MOCKGPU_OPTIONS: {chip} has {card.xccs} equal XCCs; make cus={options.cus} a multiple of that")
    vram_bytes = options.vram or card.vram_bytes
    return dataclasses.replace(
        card,
        compute_units=options.cus or card.compute_units,
        vram_bytes=vram_bytes,
        bar_bytes=SMALL_BAR_BYTES if options.bar == "small" else 1 << (vram_bytes - 1).bit_length(),
    )


def clock_counter() -> int:
    return time.monotonic_ns() * CLOCK_HZ // 1_000_000_000
