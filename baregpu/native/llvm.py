"""Compiles LLVM IR text to object files and assembly.

A fatal error inside LLVM aborts the process. The IR is verified first, but it is the caller's duty
to use only what the target can select.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as binding

from baregpu.core.errors import CompileError
from baregpu.native.cache import cached

LOCK = threading.RLock()
"""Target machines and the JIT are not thread-safe."""


@dataclass(frozen=True, slots=True)
class Target:
    triple: str
    cpu: str
    features: str = ""

    @property
    def cache_key(self) -> str:
        return f"{llvmlite.__version__} {self.triple} {self.cpu} {self.features}"


@dataclass(frozen=True, slots=True)
class Effort:
    """How hard LLVM tries, 0 to 3: in the IR passes (0 runs none), and in the back end."""

    passes: int = 2
    codegen: int = 2


DEFAULT_EFFORT = Effort()


@functools.cache
def host_target() -> Target:
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def amdgpu_target(chip: str, features: str = "") -> Target:
    return Target("amdgcn-amd-amdhsa", chip, features)


def nvptx_target(chip: str) -> Target:
    """For `compile_assembly` only, which gives PTX.

    LLVM pads loads to aligned vectors. From PTX 8.3 on it marks the padding, for sanitizers. sm_120 needs 8.7.
    """
    return Target("nvptx64-nvidia-cuda", chip, "+ptx87")


def compile_object(ir: str, target: Target, effort: Effort = DEFAULT_EFFORT) -> bytes:
    """A position-independent, relocatable ELF object."""
    with LOCK:
        machine = target_machine(target, effort.codegen)
        with _optimised(ir, machine, effort) as module:
            return bytes(machine.emit_object(module))


def compile_cached(ir: str, target: Target, effort: Effort = DEFAULT_EFFORT) -> bytes:
    """`compile_object` through the disk cache. Where making the IR is slow too, use `cached` with a cheaper key."""
    return cached("objects", f"{target.cache_key} {effort} {ir}", lambda: compile_object(ir, target, effort))


def compile_assembly(ir: str, target: Target, effort: Effort = DEFAULT_EFFORT) -> str:
    with LOCK:
        machine = target_machine(target, effort.codegen)
        with _optimised(ir, machine, effort) as module:
            return str(machine.emit_assembly(module))


@functools.cache
def target_machine(target: Target, codegen: int) -> Any:
    if target == host_target():
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    if target == nvptx_target("sm_120"):
        # LLVM would pack floats in pairs for instructions that this chip lacks, and nvJitLink would split again.
        binding.set_option("baregpu", "-nvptx-no-f32x2=1")
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=codegen, reloc="pic", codemodel="small"
    )


def _optimised(ir: str, machine: Any, effort: Effort) -> Any:
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        # A context of its own, so that types and constants go when the module does.
        module = binding.parse_assembly(header + ir, binding.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM refused the IR: {' '.join(str(error).split())}") from None
    if effort.passes:
        tuning = binding.create_pipeline_tuning_options(speed_level=effort.passes)
        # Our generators vectorise and unroll for themselves.
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_interleaving = tuning.loop_unrolling = False
        builder = binding.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
    return module
