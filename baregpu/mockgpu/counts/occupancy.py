"""How many workgroups of a kernel fit on one unit of a chip at once."""

from baregpu.core.units import KIB, align_up, ceil_div
from baregpu.mockgpu.amd.card import Card as AmdCard
from baregpu.mockgpu.counts.results import Occupancy, tightest
from baregpu.mockgpu.nv.card import WARP_THREADS
from baregpu.mockgpu.nv.card import Card as NvidiaCard
from baregpu.mockgpu.ptx.launch import RESERVED_SHARED_BYTES

# LLVM's AMDGPUBaseInfo.cpp: getLocalMemorySize and getMaxWorkGroupsPerCU
LDS_BYTES_PER_CU = 64 * KIB
BARRIERS_PER_CU = 16

# The CUDA toolkit's cuda_occupancy.h
BLOCKS_PER_SM = {(8, 6): 16, (8, 9): 24, (9, 0): 32, (12, 0): 24}
SM_PARTITIONS = 4
REGISTERS_PER_PARTITION = 16 * KIB
REGISTER_GRANULE = 256
SHARED_GRANULE_BYTES = 128


def on_amd(card: AmdCard, threads: int, wave_size: int, vgprs: int, lds_bytes: int, *, wgp_mode: bool) -> Occupancy:
    units, waves = 1 + wgp_mode, ceil_div(threads, wave_size)
    simds = units * card.simds_per_compute_unit
    waves_in_registers = card.vgprs_per_simd // align_up(vgprs * wave_size // 32, card.vgpr_granule)
    limits = {"registers": simds * waves_in_registers // waves}
    if lds_bytes:
        limits["shared memory"] = units * LDS_BYTES_PER_CU // lds_bytes
    if waves > 1:
        limits["barriers"] = units * BARRIERS_PER_CU
    return tightest("WGP" if wgp_mode else "CU", waves, simds * card.waves_per_simd, limits)


def on_nvidia(card: NvidiaCard, threads: int, registers: int | None, shared_bytes: int) -> Occupancy:
    """`shared_bytes` are the kernel's own, without the reserved ones."""
    warps = ceil_div(threads, WARP_THREADS)
    block_bytes = align_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRANULE_BYTES)
    limits = {
        "shared memory": max(card.shared_configurations) // block_bytes,
        "workgroups": BLOCKS_PER_SM[card.compute_capability],
    }
    if registers:
        warps_in_registers = REGISTERS_PER_PARTITION // align_up(registers * WARP_THREADS, REGISTER_GRANULE)
        limits["registers"] = SM_PARTITIONS * warps_in_registers // warps
    return tightest("SM", warps, card.warps_per_sm, limits)
