"""From a fused kernel to machine code: the steps in order, each verified, behind the disk cache."""

from dataclasses import astuple
from typing import NamedTuple

import msgpack

from baregpu.compiler.graph.memory import ALIGNMENT
from baregpu.compiler.graph.node import Node, format_graph
from baregpu.compiler.ssa.ir import Function, format_ssa, verify_ssa
from baregpu.compiler.ssa.lower import lower_tile
from baregpu.compiler.ssa.targets import PRINTERS, llvm_target, machine_code, toolchain_key
from baregpu.compiler.templates import TEMPLATES
from baregpu.compiler.templates.schedule import Schedule
from baregpu.compiler.tile.fused import Fused
from baregpu.compiler.tile.program import TileKernel
from baregpu.compiler.tile.text import format_tile
from baregpu.compiler.tile.verify import verify_tile
from baregpu.core import settings
from baregpu.core.chips import Chip
from baregpu.core.errors import CompileError
from baregpu.core.image import KernelImage
from baregpu.core.units import align_up
from baregpu.native import llvm
from baregpu.native.cache import cached, source_digest


class Launch(NamedTuple):
    image: KernelImage
    workspaces: tuple[tuple[int, int], ...]
    """Its last arguments, as offset and length within the step's workspace."""
    auxiliary: bool


def compile_kernel(kernel: Node, chip: Chip, schedule: Schedule | None = None) -> tuple[Launch, ...]:
    """A kernel of a `Plan`. Its arguments are the slots that it writes, those that it reads, and its symbols."""

    def build() -> bytes:
        parts = schedule_kernel(kernel, chip, schedule)
        places, end = {}, 0
        for workspace in dict.fromkeys(workspace for part in parts for workspace in part.workspaces):
            places[workspace] = (end, workspace.size * workspace.dtype.itemsize)
            end = align_up(sum(places[workspace]), ALIGNMENT)
        launches = [
            (astuple(compile_tile(part, chip)), [places[each] for each in part.workspaces], part.auxiliary)
            for part in parts
        ]
        return bytes(msgpack.packb(launches))

    graph = format_graph([kernel])
    if settings.debugging("ir"):
        settings.log("ir", f"tensor graph\n{graph}")
    toolchain = f"{source_digest('compiler', 'core', 'native')} {toolchain_key(chip)} {chip.plain_kernels}"
    key = f"{toolchain} {schedule}\n{graph}"
    entry = build() if settings.debugging("ir") or settings.debugging("asm") else cached("kernels", key, build)
    return tuple(Launch(KernelImage(*image), *rest) for image, *rest in msgpack.unpackb(entry, use_list=False))


def default_schedule(fused: Fused, chip: Chip) -> Schedule:
    return next(schedule for template in TEMPLATES if (schedule := template.default(fused, chip)) is not None)


def schedule_kernel(kernel: Node, chip: Chip, schedule: Schedule | None = None) -> list[TileKernel]:
    fused = Fused(kernel)
    schedule = schedule or default_schedule(fused, chip)
    if problem := schedule.problem(fused, chip):
        raise CompileError(f"kernel {fused.name!r} on {chip.name} cannot have {schedule}: {problem}")
    if settings.debugging("ir"):
        settings.log("ir", str(schedule))
    return schedule.build(fused, chip)


def compile_tile(kernel: TileKernel, chip: Chip) -> KernelImage:
    verify_tile(kernel, chip)
    function = lower_tile(kernel, chip)
    verify_ssa(function)
    if settings.debugging("ir"):
        settings.log("ir", f"tile IR\n{format_tile(kernel)}")
        settings.log("ir", f"SSA\n{format_ssa(function)}")
    code = _adreno_code(function, chip) if chip.vendor == "qcom" else _llvm_code(function, chip)
    return KernelImage(kernel.name, code, function.grid, kernel.block, function.dynamic_shared_bytes)


def _adreno_code(function: Function, chip: Chip) -> bytes:
    from baregpu.compiler.ir3.pipeline import adreno_code  # No other chip should wait for this import.

    return adreno_code(function, chip)


def _llvm_code(function: Function, chip: Chip) -> bytes:
    ir = PRINTERS[chip.vendor](function).module()
    if settings.debugging("asm"):
        settings.log("asm", llvm.compile_assembly(ir, llvm_target(chip, ir)))
    return machine_code(ir, chip)
