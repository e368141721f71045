"""What a workgroup's size leaves each thread. The figures are those of Mesa's ir3.c and freedreno_devices.py."""

import math

from baregpu.core.adreno_image import MAX_VECTORS
from baregpu.core.errors import CompileError
from baregpu.core.image import Signature
from baregpu.core.units import ceil_div

WAVE_SIZE = 64
VECTOR = 4
FILE_VECTORS = 96
"""The vectors per thread that an SP holds, to be divided among its pairs of waves."""
MAX_PAIRS = 8
MIN_VECTORS = 4
"""Enough for the widest store beside the registers that spilling needs."""
MAX_HALVES = 192
BRANCH_STACK_ENTRIES = 256
"""Of an SP, for all its waves."""


def _pairs(signature: Signature) -> int:
    block = signature.required_block
    return ceil_div(math.prod(block) if block else signature.max_block_threads, 2 * WAVE_SIZE)


def registers_per_thread(signature: Signature, max_vectors: int) -> int:
    """All the waves of a workgroup must fit one SP at once, or a barrier would never open."""
    vectors = min(max_vectors, MAX_VECTORS, FILE_VECTORS // _pairs(signature))
    if vectors < MIN_VECTORS:
        raise CompileError(f"kernel {signature.name!r} needs at least {MIN_VECTORS} vectors of registers per thread")
    return vectors * VECTOR


def same_occupancy(registers: int) -> int:
    """The most registers with which an SP runs as many waves as with these."""
    pairs = min(MAX_PAIRS, FILE_VECTORS // ceil_div(registers, VECTOR))
    return FILE_VECTORS // max(pairs, 1) * VECTOR


def check_branch_stack(signature: Signature, depth: int) -> None:
    limit = BRANCH_STACK_ENTRIES // (2 * _pairs(signature)) // 2 * 2  # a wave's entries come in twos
    if depth > limit:
        raise CompileError(
            f"kernel {signature.name!r} nests {depth} divergent loops and branches; its block allows {limit}"
        )
