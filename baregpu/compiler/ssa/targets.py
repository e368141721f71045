"""What differs between LLVM's targets."""

import math
from typing import ClassVar

import msgpack

from baregpu.compiler.ssa.ir import Code, Value
from baregpu.compiler.ssa.llvm_ir import LlvmPrinter
from baregpu.compiler.tile.expr import Array, Space
from baregpu.core.chips import Chip
from baregpu.core.image import CPU_LAYOUT_SECTION, ArgKind
from baregpu.native import llvm

ARGUMENT_BYTES = 8
"""Pointers and integers alike."""


def _declaration(number: int, parameter: Array | None, pointer: str) -> str:
    if parameter is None:
        return f"i64 %argument{number}"
    return f"{pointer} noalias {'' if parameter.writable else 'readonly '}%argument{number}"


class AmdgpuPrinter(LlvmPrinter):
    pointer_types: ClassVar = {Space.GLOBAL: "ptr addrspace(1)", Space.SHARED: "ptr addrspace(3)"}

    UNUSED_INPUTS = ("dispatch-ptr", "dispatch-id", "queue-ptr", "implicitarg-ptr")
    SWIZZLE_KEEP_ALL = 0x1F
    SWIZZLE_XOR_SHIFT = 10
    """ds_swizzle's bit mode reads lane (own & and_mask | or_mask) ^ xor_mask, in fields of five bits."""

    def module(self) -> str:
        function = self.function
        pointer, threads = self.pointer_types[Space.GLOBAL], math.prod(function.block)
        parameters = ", ".join(_declaration(n, each, pointer) for n, each in enumerate(function.parameters))
        shared = [
            f"@{array.name} = internal addrspace(3) global [{array.size * array.dtype.itemsize} x i8] poison, "
            f"align {array.alignment}"
            for array in function.shared
        ]
        attributes = " ".join(f'"amdgpu-no-{name}"' for name in self.UNUSED_INPUTS)
        return "\n".join(
            [
                *shared,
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
        if value.op is Code.SHUFFLE:
            pattern = value.arg << self.SWIZZLE_XOR_SHIFT | self.SWIZZLE_KEEP_ALL
            return self.assign(f"call i32 @llvm.amdgcn.ds.swizzle({self.typed(value.operands[0])}, i32 {pattern})")
        unit = "workgroup" if value.op is Code.GROUP_ID else "workitem"
        return self.assign(f"call i32 @llvm.amdgcn.{unit}.id.{'xyz'[value.arg]}()")


class CpuPrinter(LlvmPrinter):
    """Writes the format that `CPU_LAYOUT_SECTION` describes."""

    pointer_types: ClassVar = {Space.GLOBAL: "ptr"}

    def module(self) -> str:
        function = self.function
        symbol = f"kernel.{function.name}"  # never the name of something in libc
        ids = ["i32 %group0", "i32 %group1", "i32 %group2"]
        parameters = [_declaration(n, each, "ptr") for n, each in enumerate(function.parameters)]
        loads, arguments, slots = [], [], []
        for number, parameter in enumerate(function.parameters):
            kind, offset = "i64" if parameter is None else "ptr", number * ARGUMENT_BYTES
            loads.append(f"  %slot{number} = getelementptr i8, ptr %arguments, i64 {offset}")
            loads.append(f"  %argument{number} = load {kind}, ptr %slot{number}")
            arguments.append(f"{kind} %argument{number}")
            access = ArgKind.VALUE if parameter is None else ArgKind.WRITE if parameter.writable else ArgKind.READ
            slots.append((offset, ARGUMENT_BYTES, access.value))
        entry = {"symbol": symbol, "block": function.block, "args": slots}
        layout = msgpack.packb({"machine": llvm.host_target().cache_key, "kernels": {function.name: entry}})
        escaped = "".join(f"\\{byte:02X}" for byte in layout)
        return "\n".join(
            [
                f'@layout = constant [{len(layout)} x i8] c"{escaped}", section "{CPU_LAYOUT_SECTION}"',
                f"define internal void @body({', '.join(parameters + ids)}) alwaysinline #0 {{",
                "entry:",
                self.code(),
                "}",
                f"define void @{symbol}({', '.join(['ptr %arguments', *ids])}) #0 {{",
                *loads,
                f"  call void @body({', '.join(arguments + ids)})",
                "  ret void",
                "}",
                f'attributes #0 = {{ nounwind "min-legal-vector-width"="{8 * host_vector_bytes()}" }}',
            ]
        )

    def special(self, value: Value) -> str:
        """Threads became loops, and the verifier lets a barrier through only where a thread is alone."""
        return f"%group{value.arg}" if value.op is Code.GROUP_ID else ""


def host_vector_bytes() -> int:
    features = llvm.host_target().features.split(",")
    return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


def llvm_target(chip: Chip) -> llvm.Target:
    return llvm.host_target() if chip.vendor == "cpu" else llvm.amdgpu_target(chip.name)


PRINTERS: dict[str, type[LlvmPrinter]] = {"cpu": CpuPrinter, "amd": AmdgpuPrinter}
