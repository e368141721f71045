"""From a fused kernel to machine code: the steps in order, each verified, behind the disk cache."""

import msgpack

from baregpu.compiler.graph.node import ROUTINES, Node, format_graph
from baregpu.compiler.ssa.ir import format_ssa, verify_ssa
from baregpu.compiler.ssa.lower import lower_tile
from baregpu.compiler.ssa.targets import PRINTERS, host_vector_bytes, llvm_target, machine_code, toolchain_key
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.loops import build_loops
from baregpu.compiler.tile.matmul import build_matmul
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.routines import build_routine
from baregpu.compiler.tile.schedule import MatmulSchedule, Schedule, default_schedule
from baregpu.compiler.tile.text import format_tile
from baregpu.compiler.tile.verify import verify_tile
from baregpu.core import settings
from baregpu.core.chips import Chip
from baregpu.core.image import KernelImage
from baregpu.native import llvm
from baregpu.native.cache import cached, source_digest


def compile_kernel(kernel: Node, chip: Chip) -> KernelImage:
    """A kernel of a `Plan`. Its arguments are the slot that it writes, those that it reads, and its symbols."""

    def build() -> bytes:
        image = compile_tile(schedule_kernel(kernel, chip), chip)
        return bytes(msgpack.packb((image.name, image.code, image.grid, image.block)))

    graph = format_graph([kernel])
    if settings.debugging("ir"):
        settings.log("ir", f"tensor graph\n{graph}")
    key = f"{source_digest('compiler', 'core', 'native')} {toolchain_key(chip)} {chip.plain_kernels}\n{graph}"
    entry = build() if settings.debugging("ir") or settings.debugging("asm") else cached("kernels", key, build)
    return KernelImage(*msgpack.unpackb(entry, use_list=False))


def schedule_kernel(kernel: Node, chip: Chip, schedule: Schedule | None = None) -> TileKernel:
    fused = Fused(kernel)
    if kernel.op in ROUTINES:
        return build_routine(fused, chip)
    schedule = schedule or default_schedule(fused, chip, host_vector_bytes())
    if settings.debugging("ir"):
        settings.log("ir", str(schedule))
    return build_matmul(fused, schedule) if isinstance(schedule, MatmulSchedule) else build_loops(fused, schedule, chip)


def compile_tile(kernel: TileKernel, chip: Chip) -> KernelImage:
    verify_tile(kernel, chip)
    function = lower_tile(kernel, chip)
    verify_ssa(function)
    ir = PRINTERS[chip.vendor](function).module()
    if settings.debugging("ir"):
        settings.log("ir", f"tile IR\n{format_tile(kernel)}")
        settings.log("ir", f"SSA\n{format_ssa(function)}")
    if settings.debugging("asm"):
        settings.log("asm", llvm.compile_assembly(ir, llvm_target(chip)))
    return KernelImage(kernel.name, machine_code(ir, chip), kernel.grid, kernel.block)
