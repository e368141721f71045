"""What counting needs to know of AMD's kernels."""

import functools
import math

from baregpu.mockgpu.amd.card import CARDS
from baregpu.mockgpu.counts import occupancy
from baregpu.mockgpu.counts.results import KernelCounts, Kind, Log, Resources
from baregpu.mockgpu.counts.tally import Site, Tally
from baregpu.mockgpu.rdna.kernel import Kernel
from baregpu.mockgpu.rdna.launch import Launch

SECTOR_BYTES = 128  # A line of the vector caches
CHIPS = {"RDNA3": "gfx1100", "RDNA4": "gfx1201", "CDNA3": "gfx942"}
CROSSED_LOADS = ("RDNA3", "CDNA3")

# The first match counts, and the rest are scalar. "wait" also has the hints, which do no work either.
_PREFIXES: dict[Kind, tuple[str, ...]] = {
    "matrix": ("v_wmma", "v_mfma"),
    "shuffle": ("ds_bpermute", "ds_permute", "ds_swizzle"),
    "barrier": ("s_barrier", "buffer_gl", "buffer_inv", "buffer_wb", "global_inv", "global_wb"),
    "wait": ("s_wait", "s_nop", "s_delay_alu", "s_clause", "s_sleep", "s_setprio", "s_set_inst_prefetch", "v_nop"),
    "branch": ("s_branch", "s_cbranch", "s_setpc", "s_swappc", "s_call", "s_endpgm"),
    "vector": ("v_",),
    "shared": ("ds_",),
    "scratch": ("scratch_",),
    "global": ("global_", "buffer_", "flat_"),
}


def tally_for(launch: Launch, kernel: Kernel, log: Log) -> Tally:
    isa, threads = launch.architecture.name, math.prod(launch.block)
    resources = Resources(
        instruction_set=isa,
        workgroups=math.prod(end - start for start, end in zip(launch.start, launch.grid, strict=True)),
        threads=threads,
        registers=launch.vgprs,
        scratch_bytes=launch.scratch_wave_bytes // launch.wave_size,
        shared_bytes=launch.lds_bytes,
        occupancy=occupancy.on_amd(
            CARDS[CHIPS[isa]], threads, launch.wave_size, launch.vgprs, launch.lds_bytes, wgp_mode=launch.wgp_mode
        ),
    )
    name = log.kernel_at(launch.program_address)
    counts = KernelCounts(name=name, resources=resources, sector_bytes=SECTOR_BYTES)
    return Tally(counts, kernel, functools.partial(_site, kernel), crossed_loads=isa in CROSSED_LOADS)


def _site(kernel: Kernel, label: int) -> Site:
    name, address = kernel.describe(label)
    kind = next((kind for kind, prefixes in _PREFIXES.items() if name.startswith(prefixes)), None)
    return Site(label, name, f"entry{address - kernel.address:+#x}", kind or "scalar")
