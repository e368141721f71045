"""What differs between LLVM's targets."""

import math
from typing import ClassVar

from baregpu.compiler.ssa.cpu import CpuPrinter
from baregpu.compiler.ssa.cpu import host_vector_bytes as host_vector_bytes
from baregpu.compiler.ssa.ir import Code, Value
from baregpu.compiler.ssa.llvm_ir import LlvmPrinter
from baregpu.compiler.ssa.nvptx import SPECIFIC_TARGET, NvptxPrinter
from baregpu.compiler.tile.expr import Space
from baregpu.core.chips import Chip
from baregpu.native import llvm, nvjitlink
from baregpu.native.cache import source_digest
from baregpu.native.threads import core_count


class AmdgpuPrinter(LlvmPrinter):
    pointer_types: ClassVar = {Space.GLOBAL: "ptr addrspace(1)", Space.SHARED: "ptr addrspace(3)"}
    quick_exp2 = "@llvm.amdgcn.exp2"

    UNUSED_INPUTS = ("dispatch-ptr", "dispatch-id", "queue-ptr", "implicitarg-ptr")
    SWIZZLE_KEEP_ALL = 0x1F
    SWIZZLE_XOR_SHIFT = 10
    """ds_swizzle's bit mode reads lane (own & and_mask | or_mask) ^ xor_mask, in fields of five bits."""

    def module(self) -> str:
        function = self.function
        threads = math.prod(function.block)
        parameters = ", ".join(self.declarations())
        attributes = " ".join(f'"amdgpu-no-{name}"' for name in self.UNUSED_INPUTS)
        return "\n".join(
            [
                *self.shared_globals(),
                f"define amdgpu_kernel void @{function.name}({parameters}) #0 !reqd_work_group_size !0 {{",
                "entry:",
                self.code(),
                "}",
                f'attributes #0 = {{ nounwind {attributes} "amdgpu-flat-work-group-size"="{threads},{threads}" }}',
                f"!0 = !{{{', '.join(f'i32 {size}' for size in function.block)}}}",
                "!llvm.module.flags = !{!1}",
                '!1 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
            ]
        )

    def special(self, value: Value) -> str:
        if value.op is Code.BARRIER:
            self.lines += [
                '  fence syncscope("workgroup") release',
                "  call void @llvm.amdgcn.s.barrier()",
                '  fence syncscope("workgroup") acquire',
            ]
            return ""
        if value.op is Code.SHUFFLE and value.arg > self.SWIZZLE_KEEP_ALL:
            return self._shuffle_across_halves(value)
        if value.op is Code.SHUFFLE:
            pattern = value.arg << self.SWIZZLE_XOR_SHIFT | self.SWIZZLE_KEEP_ALL
            return self.assign(f"call i32 @llvm.amdgcn.ds.swizzle({self.typed(value.operands[0])}, i32 {pattern})")
        unit = "workgroup" if value.op is Code.GROUP_ID else "workitem"
        return self.assign(f"call i32 @llvm.amdgcn.{unit}.id.{'xyz'[value.arg]}()")

    def _shuffle_across_halves(self, value: Value) -> str:
        """ds_swizzle stays within 32 lanes. ds_bpermute takes the source lane's number times four."""
        low = self.assign("call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)")
        lane = self.assign(f"call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 {low})")
        source = self.assign(f"shl i32 {self.assign(f'xor i32 {lane}, {value.arg}')}, 2")
        return self.assign(f"call i32 @llvm.amdgcn.ds.bpermute(i32 {source}, {self.typed(value.operands[0])})")


def llvm_target(chip: Chip, ir: str = "") -> llvm.Target:
    if chip.vendor == "cpu":
        return llvm.host_target()
    if chip.vendor == "nv":
        return llvm.nvptx_target(chip.name + "a" * ir.startswith(SPECIFIC_TARGET))
    # LLVM 22 takes the mask in `a * b & 255` for an addend when it forms v_dot4.
    # Emulators lack the instructions that address half a register.
    return llvm.amdgpu_target(chip.name, "-dot7-insts,-real-true16" if chip.plain_kernels else "-dot7-insts")


def toolchain_key(chip: Chip) -> str:
    """All that a kernel's code depends on, beside its IR and the compiler's source."""
    if chip.vendor == "qcom":
        return f"{chip.name} {source_digest('autogen/ir3.py')}"
    key = llvm_target(chip).cache_key
    if chip.vendor == "cpu":
        return f"{key} {core_count()} cores"  # which default schedules divide their work among
    return f"{key} nvJitLink {nvjitlink.version()}" if chip.vendor == "nv" else key


def machine_code(ir: str, chip: Chip) -> bytes:
    """A file in the vendor's format."""
    target = llvm_target(chip, ir)
    if chip.vendor == "nv":
        return nvjitlink.link(llvm.compile_assembly(ir, target), target.cpu)
    return llvm.compile_object(ir, target)


PRINTERS: dict[str, type[LlvmPrinter]] = {"cpu": CpuPrinter, "amd": AmdgpuPrinter, "nv": NvptxPrinter}
