"""Launch descriptors of versions 3, 4 and 5 (clc7c0qmd.h, clcbc0qmd.h and clcec0qmd.h), read into one form."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from baregpu.core.nvidia_bits import NamedBits
from baregpu.core.units import KIB, align_up, ceil_div
from baregpu.mockgpu.nv.card import WARP_THREADS, Card
from baregpu.mockgpu.nv.cubin import Triple
from baregpu.mockgpu.nv.failures import LaunchError
from baregpu.mockgpu.nv.semaphores import Release, structure_bytes

ADDRESS_SHIFT = 8
BANKS = 8
RELEASES = 3
DEPENDENTS = 2
BANK_ALIGNMENT = 64  # NVK's nvk_min_cbuf_alignment
CONFIGURATION_UNIT_BYTES = 4 * KIB  # The field holds one more than the number of these (NVK's qmd.rs).
LOCAL_ALIGNMENT = 16
# The CUDA programming guide and cuda_occupancy.h.
MAX_REGISTERS = 255
MAX_BARRIERS = 16
REGISTER_GRANULE = 8
SM_PARTITIONS = 4
PARTITION_REGISTERS = 16384

# Each version's name for a field, reduced to one name for all. A _SHIFTEDn in it says what the field counts in.
_SPELLINGS = (
    (r"_SHIFTED\d", ""),
    (r"^CTA_RASTER_", "GRID_"),
    (r"^REGISTER_COUNT_V", "REGISTER_COUNT"),
    (r"^RELEASE(?:_SEMAPHORE)?(\d)_(\w+)", r"RELEASE_\2_\1"),
    (r"^DEPENDENT_QMD(\d)_(\w+)", r"DEPENDENT_QMD_\2_\1"),
    (r"_ADDRESS_", "_ADDR_"),
)
_UNMODELLED = re.compile(
    r"IS_QUEUE|CTA_LAUNCH_QUEUE|REQUIRE_SCHEDULING_PCAS|DEPENDENCE_COUNTER|\w+_LATCH_VALID|\w+_DISABLE_MASK\w+"
    r"|GRID_\w+_RESUME|ENABLE_PROGRAM_PRE_EXIT|PRE_EXIT_AT_LAST_CTA_LAUNCH|NUM_SUB_TASKS_PER_TASK"
)
# What differs between two launches of one kernel. The rest is decoded once.
_VARYING = re.compile(
    r"GRID_(WIDTH|HEIGHT|DEPTH)|(RELEASE_(ADDR|PAYLOAD)|CONSTANT_BUFFER_ADDR)_(LOWER|UPPER)_\d|DEPENDENT_QMD_POINTER_\d"
)


class _Place(NamedTuple):
    name: str
    shift: int
    mask: int
    scale: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """The part of a QMD that launches of one kernel have in common."""

    has_grid: bool
    program: int
    block: Triple
    registers: int
    barriers: int
    shared_bytes: int
    local_low_bytes: int
    local_high_bytes: int
    bank_bytes: dict[int, int]
    """Of each valid constant bank."""
    invalidated_banks: tuple[int, ...]
    invalidates_instructions: bool
    invalidates_constants: bool
    invalidates_data: bool
    releases: dict[int, Release]
    """Each one that is enabled, without its address and payload."""
    dependents: tuple[int, ...]


class Qmd(NamedTuple):
    shape: Shape
    grid: Triple
    banks: dict[int, int]
    """The address of each valid constant bank."""
    releases: list[Release]
    dependents: list[int]
    """The QMDs that it schedules when it ends."""


class QmdFormat:
    def __init__(self, card: Card) -> None:
        module = importlib.import_module(f"baregpu.autogen.nv_qmd{card.qmd_version}")
        self.size: int = module.SIZE
        self._card = card
        self._layout: NamedBits = module.QMD
        self._places = {
            _common_name(name): _Place(
                name, shift, (1 << width) - 1, int(scale[1]) if (scale := re.search(r"_SHIFTED(\d)", name)) else 0
            )
            for name, (shift, width) in self._layout.places.items()
        }
        self._fixed = ~self._mask(filter(_VARYING.fullmatch, self._places))
        self._unmodelled = tuple(filter(_UNMODELLED.fullmatch, self._places))
        self._shape = functools.lru_cache(maxsize=4096)(self._decode_shape)
        # A replay launches the very same descriptors again.
        self.decode = functools.lru_cache(maxsize=4096)(self._decode)

    def _decode(self, data: bytes) -> Qmd:
        bits = int.from_bytes(data, "little")
        shape = self._shape(bits & self._fixed)
        banks = {bank: self._wide(bits, "CONSTANT_BUFFER_ADDR", f"_{bank}") for bank in shape.bank_bytes}
        for bank, address in banks.items():
            if address % BANK_ALIGNMENT:
                raise LaunchError(
                    f"constant bank {bank} at {address:#x} is not aligned to {BANK_ALIGNMENT} bytes "
                    "(NVK's nvk_min_cbuf_alignment)"
                )
        releases = [
            form._replace(
                address=self._wide(bits, "RELEASE_ADDR", f"_{index}"),
                payload=self._wide(bits, "RELEASE_PAYLOAD", f"_{index}"),
            ).checked(LaunchError)
            for index, form in shape.releases.items()
        ]
        dependents = [self._get(bits, f"DEPENDENT_QMD_POINTER_{index}") << ADDRESS_SHIFT for index in shape.dependents]
        grid = self._get(bits, "GRID_WIDTH"), self._get(bits, "GRID_HEIGHT"), self._get(bits, "GRID_DEPTH")
        return Qmd(shape, grid, banks, releases, dependents)

    def _decode_shape(self, bits: int) -> Shape:
        get, card = functools.partial(self._get, bits), self._card
        if get("QMD_MAJOR_VERSION") != card.qmd_version:
            raise LaunchError(
                f"QMD_MAJOR_VERSION is {get('QMD_MAJOR_VERSION')}, where class {card.compute_class:#x} "
                f"has {card.qmd_version} (cl{card.compute_class:x}qmd.h)"
            )
        if stray := bits & ~self._layout.mask:
            raise LaunchError(f"bit {stray.bit_length() - 1} is set, which is reserved or the mock does not model")
        for name in self._unmodelled:
            self._require(bits, name, 0)
        kind = self._require(bits, "QMD_TYPE", "GRID_CTA", "GRID_NULL") if "QMD_TYPE" in self._places else "GRID_CTA"
        dependents = tuple(index for index in range(DEPENDENTS) if get(f"DEPENDENT_QMD_ENABLE_{index}"))
        for index in dependents:
            self._require(bits, f"DEPENDENT_QMD_ACTION_{index}", "QMD_SCHEDULE", "QMD_INVALIDATE_COPY_SCHEDULE")
        banks = [bank for bank in range(BANKS) if get(f"CONSTANT_BUFFER_VALID_{bank}")]
        shape = Shape(
            has_grid=kind == "GRID_CTA",
            program=self._wide(bits, "PROGRAM_ADDR", ""),
            block=(get("CTA_THREAD_DIMENSION0"), get("CTA_THREAD_DIMENSION1"), get("CTA_THREAD_DIMENSION2")),
            registers=get("REGISTER_COUNT"),
            barriers=get("BARRIER_COUNT"),
            shared_bytes=get("SHARED_MEMORY_SIZE"),
            local_low_bytes=get("SHADER_LOCAL_MEMORY_LOW_SIZE"),
            local_high_bytes=get("SHADER_LOCAL_MEMORY_HIGH_SIZE"),
            bank_bytes={bank: get(f"CONSTANT_BUFFER_SIZE_{bank}") for bank in banks},
            invalidated_banks=tuple(bank for bank in banks if get(f"CONSTANT_BUFFER_INVALIDATE_{bank}")),
            invalidates_instructions=bool(get("INVALIDATE_INSTRUCTION_CACHE")),
            invalidates_constants=bool(get("INVALIDATE_SHADER_CONSTANT_CACHE")),
            invalidates_data=bool(get("INVALIDATE_SHADER_DATA_CACHE")),
            releases={index: self._release(bits, index) for index in range(RELEASES) if get(f"RELEASE_ENABLE_{index}")},
            dependents=dependents,
        )
        if shape.has_grid:
            _check_resources(shape)
            self._check_shared(bits, shape.shared_bytes)
        return shape

    def _release(self, bits: int, index: int) -> Release:
        self._require(bits, f"RELEASE_TRAP_TYPE_{index}", "TRAP_NONE")
        reduces = self._get(bits, f"RELEASE_REDUCTION_ENABLE_{index}")
        return Release(
            0,
            0,
            8 if self._get(bits, f"RELEASE_PAYLOAD64B_{index}") else 4,
            structure_bytes(self._named(bits, f"RELEASE_STRUCTURE_SIZE_{index}"), LaunchError),
            self._named(bits, f"RELEASE_REDUCTION_OP_{index}") if reduces else None,
            self._named(bits, f"RELEASE_REDUCTION_FORMAT_{index}") == "SIGNED",
        )

    def _check_shared(self, bits: int, size: int) -> None:
        least, most = (self._get(bits, f"{bound}_SM_CONFIG_SHARED_MEM_SIZE") for bound in ("MIN", "MAX"))
        largest = self._card.shared_configurations[-1]
        allowed = min(max(most - 1, 0) * CONFIGURATION_UNIT_BYTES, largest)
        if least > most or (least - 1) * CONFIGURATION_UNIT_BYTES > largest:
            raise LaunchError(
                f"MIN_SM_CONFIG_SHARED_MEM_SIZE is {least} and the maximum {most}, which leaves no size for an SM's "
                f"shared memory, of at most {largest} bytes (NVK's qmd.rs)"
            )
        if size > allowed:
            raise LaunchError(
                f"SHARED_MEMORY_SIZE is {size}, but MAX_SM_CONFIG_SHARED_MEM_SIZE {most} gives this chip's SMs "
                f"{allowed} bytes (SKEDCHECK18_L1_CONFIG_TOO_SMALL)"
            )

    def _get(self, bits: int, name: str) -> int:
        _, shift, mask, scale = self._places[name]
        return (bits >> shift & mask) << scale

    def _wide(self, bits: int, name: str, suffix: str) -> int:
        return self._get(bits, f"{name}_UPPER{suffix}") << 32 | self._get(bits, f"{name}_LOWER{suffix}")

    def _named(self, bits: int, name: str) -> str | int:
        value, names = self._get(bits, name), self._layout.values.get(self._places[name].name, {})
        return next((key for key, known in names.items() if known == value and key not in ("FALSE", "TRUE")), value)

    def _require(self, bits: int, name: str, *allowed: str | int) -> str | int:
        if (value := self._named(bits, name)) not in allowed:
            raise LaunchError(f"{self._places[name].name}={value} is reserved, or the mock does not model it")
        return value

    def _mask(self, names: Iterable[str]) -> int:
        return sum(self._places[name].mask << self._places[name].shift for name in names)


def _common_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _check_resources(shape: Shape) -> None:
    """A block that no SM can hold."""
    if not 0 < shape.registers <= MAX_REGISTERS:
        raise LaunchError(f"REGISTER_COUNT is {shape.registers}, and not 1 to {MAX_REGISTERS} (the programming guide)")
    if shape.barriers > MAX_BARRIERS:
        raise LaunchError(f"BARRIER_COUNT is {shape.barriers}, and a block has {MAX_BARRIERS} (the PTX ISA)")
    warps = ceil_div(shape.block[0] * shape.block[1] * shape.block[2], WARP_THREADS)
    needed = ceil_div(warps, SM_PARTITIONS) * WARP_THREADS * align_up(shape.registers, REGISTER_GRANULE)
    if needed > PARTITION_REGISTERS:
        raise LaunchError(
            f"a block of {shape.block} with REGISTER_COUNT {shape.registers} needs {needed} of the "
            f"{PARTITION_REGISTERS} registers in a quarter of an SM (cuda_occupancy.h)"
        )
    if (shape.local_low_bytes | shape.local_high_bytes) % LOCAL_ALIGNMENT:
        raise LaunchError(f"a SHADER_LOCAL_MEMORY size is no multiple of {LOCAL_ALIGNMENT} (NVK's qmd.rs)")
