"""The state that a compute dispatch starts from: the SP_CS_* registers and the descriptors, decoded."""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.units import KIB, ceil_div
from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.engine.runner import Geometry
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.instruction import COMPONENTS, FIRST_SHARED
from baregpu.mockgpu.ir3.layout import LANES, MAX_CONSTANT_BYTES, MAX_DESCRIPTORS

# The Adreno 630's, from Mesa's freedreno_devices.py and ir3_compiler.c
MAX_THREADS = 1024
MAX_SHARED_BYTES = 32 * KIB
MAX_WAVES = 16
WAVE_GRANULE = 2
REGISTER_FILE_VECTORS = 96
BRANCH_STACK_ENTRIES = 256

MAX_CODE_BYTES = 2 << 20
NO_WINDOW = 1 << 62  # No address reaches shared or private memory.


class Image(NamedTuple):
    """A texture or a UAV of one level, whose texels lie in rows. A buffer is one row."""

    address: int
    format: str  # Its name in a6xx_format, without FMT6_
    width: int
    height: int = 1
    pitch: int = 0  # In bytes
    swizzle: str = "xyzw"  # Of x, y, z, w, 0 and 1. UAVs ignore it.


class Sampler(NamedTuple):
    wraps: tuple[str, str] = ("CLAMP_TO_BORDER", "CLAMP_TO_BORDER")  # S and T, named as in a6xx_tex_clamp
    linear: bool = False  # XY_MAG
    normalized: bool = False  # Unless UNNORM_COORDS
    border: tuple[int, int, int, int] = (0, 0, 0, 0)  # The first four words of its border colour's entry


class UniformBuffer(NamedTuple):
    address: int
    vectors: int  # Of 16 bytes


@dataclass(slots=True, kw_only=True)
class Launch:
    """Registers are numbered as in the instruction set, and are None for 0xfc.

    In place of a descriptor, a string says why it cannot be used. That is an error only if a wave uses it.
    """

    program_address: int  # SP_CS_BASE
    program_bytes: int  # SP_CS_INSTR_SIZE * 128
    entry: int = 0  # SP_CS_PROGRAM_COUNTER_OFFSET, in instructions
    grid: tuple[int, int, int]  # In workgroups
    block: tuple[int, int, int]  # SP_CS_NDRANGE_0
    full_vectors: int  # SP_CS_CNTL_0.FULLREGFOOTPRINT
    half_vectors: int = 0  # HALFREGFOOTPRINT
    merged_registers: bool = True  # MERGEDREGS
    branch_stack: int = 0  # BRANCHSTACK, bits 13 to 19
    wave_size: int = 64  # THREADSIZE
    constants: bytes = b""  # The constant file, as far as CONSTLEN
    constant_demotion: bool = True  # SP_MODE_CNTL.CONSTANT_DEMOTION_ENABLE
    isam_uses_sampler: bool = False  # ISAMMODE_CL
    thread_id_register: int | None = None  # LOCALIDREGID
    thread_index_register: int | None = None  # LINEARLOCALIDREGID
    # These three have an effect only if they name shared registers.
    group_id_register: int | None = None  # WGIDCONSTID
    group_size_register: int | None = None  # WGSIZECONSTID
    group_offset_register: int | None = None  # WGOFFSETCONSTID
    shared_bytes: int = 0  # From SP_CS_CNTL_1.SHARED_SIZE
    private_address: int = 0  # SP_CS_PVT_MEM_BASE
    private_bytes: int = 0  # MEMSIZEPERITEM, in bytes
    private_waves: int = 0  # How many times 64 threads the area has room for
    private_per_wave: bool = False  # PERWAVEMEMLAYOUT
    textures: tuple[Image | str, ...] = ()
    samplers: tuple[Sampler | str, ...] = ()
    uavs: tuple[Image | str, ...] = ()
    uniform_buffers: tuple[UniformBuffer | str, ...] = ()

    def check(self) -> None:
        """Raise InvalidLaunch unless the engine can run this."""
        tables = (self.textures, self.samplers, self.uavs, self.uniform_buffers)
        problems = {
            f"there is no wave{self.wave_size}": self.wave_size not in (LANES, 2 * LANES),
            f"a workgroup of {self.block} is not 1 to {MAX_THREADS} threads": (
                min(self.block) < 1 or math.prod(self.block) > MAX_THREADS
            ),
            f"{self.full_vectors} full and {self.half_vectors} half vectors of registers are more than a thread has": (
                max(self.full_vectors, self.half_vectors) > FIRST_SHARED // COMPONENTS or not self.waves_in_registers()
            ),
            f"{len(self.constants)} bytes of constants are more than {MAX_CONSTANT_BYTES}": (
                len(self.constants) > MAX_CONSTANT_BYTES
            ),
            f"{self.shared_bytes} bytes of shared memory are not 0 to {MAX_SHARED_BYTES}": (
                not 0 <= self.shared_bytes <= MAX_SHARED_BYTES
            ),
            f"a program of {self.program_bytes} bytes is not within the engine's 8 to {MAX_CODE_BYTES}": (
                not 8 <= self.program_bytes <= MAX_CODE_BYTES
            ),
            f"the entry, instruction {self.entry}, is outside the program": self.entry >= self.program_bytes // 8,
            f"there are more than {MAX_DESCRIPTORS} descriptors of one kind": max(map(len, tables)) > MAX_DESCRIPTORS,
        }
        for message, found in problems.items():
            if found:
                raise InvalidLaunch(message)

    def vectors(self) -> int:
        """What a thread takes of the register file."""
        return self.full_vectors + (0 if self.merged_registers else ceil_div(self.half_vectors, 2))

    def waves_in_registers(self) -> int:
        """How many one SP has room for (Mesa's ir3_get_reg_dependent_max_waves)."""
        return REGISTER_FILE_VECTORS // max(1, self.vectors() * self.wave_size // LANES) * WAVE_GRANULE

    def wave_limits(self) -> dict[str, int]:
        """How many waves an SP can hold at once, by each thing that limits them."""
        stacks = BRANCH_STACK_ENTRIES // max(1, self.branch_stack) // WAVE_GRANULE * WAVE_GRANULE
        return {"waves": MAX_WAVES, "registers": self.waves_in_registers(), "branch stack": stacks}

    def waves(self) -> int:
        """Of a workgroup."""
        return ceil_div(math.prod(self.block), self.wave_size)

    def geometry(self) -> Geometry:
        """A wave of 128 threads runs as two of 64."""
        return Geometry(
            start=(0, 0, 0),
            counts=self.grid,
            lanes=LANES,
            wave_bytes=layout.REGISTERS + layout.ROW * COMPONENTS * self.vectors(),
            common_offset=0,
            common_bytes=0,  # Waves read the constants where they are.
            own_offset=layout.THREADS,
            own_images=_wave_images(self.block),
            shared_bytes=self.shared_bytes,
            shared_window=NO_WINDOW,
            private_address=self.private_address,
            private_lane_bytes=self.private_bytes,
            private_waves=self.private_waves,
            private_window=NO_WINDOW,
        )


@functools.lru_cache(maxsize=256)
def _wave_images(block: tuple[int, int, int]) -> tuple[bytes, ...]:
    """For each wave: its sets of lanes, and rows of its threads' x, y, z and index."""
    width, height, _ = block
    images = []
    for first in range(0, math.prod(block), LANES):
        lanes = (1 << min(LANES, math.prod(block) - first)) - 1
        head = struct.pack("5QI", lanes, lanes, layout.ALL_LANES, lanes, layout.ALL_LANES, layout.NOWHERE)
        ids = [(n % width, n // width % height, n // (width * height), n) for n in range(first, first + LANES)]
        rows = b"".join(struct.pack(f"{LANES}I", *row) for row in zip(*ids, strict=True))
        images.append(head.ljust(layout.THREAD_IDS - layout.THREADS, b"\0") + rows)
    return tuple(images)
