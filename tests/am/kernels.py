"""Small kernels in LLVM IR, compiled as our compiler does it: to relocatable objects."""

import functools

import numpy as np

from baregpu.native import llvm

GENERIC = {"gfx1100": "gfx11-generic", "gfx1201": "gfx12-generic", "gfx942": "gfx9-4-generic"}

DECLARATIONS = """
declare i32 @llvm.amdgcn.workitem.id.x()
declare ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()
declare ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
declare void @llvm.amdgcn.s.barrier()
"""

STORE = """
define amdgpu_kernel void @store(ptr addrspace(1) %out, i32 %value) {
  store i32 %value, ptr addrspace(1) %out
  ret void
}
"""

VERSION_6 = """
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 600}
"""

ENDLESS = """
define amdgpu_kernel void @endless(ptr addrspace(1) %flag) {
  br label %loop
loop:
  %value = load volatile i32, ptr addrspace(1) %flag
  %stop = icmp eq i32 %value, 1
  br i1 %stop, label %done, label %loop
done:
  ret void
}
"""

GLOBALS = """
@counter = addrspace(1) global i32 40
@table = internal addrspace(4) constant [4 x i32] [i32 2, i32 3, i32 5, i32 7]
@pointer = addrspace(1) global ptr addrspace(1) @counter

define amdgpu_kernel void @add(i32 %index) {
  %entry = getelementptr i32, ptr addrspace(4) @table, i32 %index
  %step = load i32, ptr addrspace(4) %entry
  %old = load i32, ptr addrspace(1) @counter
  %new = add i32 %old, %step
  store i32 %new, ptr addrspace(1) @counter
  ret void
}

define amdgpu_kernel void @get(ptr addrspace(1) %out) {
  %address = load ptr addrspace(1), ptr addrspace(1) @pointer
  %value = load i32, ptr addrspace(1) %address
  store i32 %value, ptr addrspace(1) %out
  ret void
}
"""


def dump(source, words):
    """Copies the start of the dispatch packet, or of the hidden arguments."""
    body = "".join(
        f"""
  %from{i} = getelementptr i32, ptr addrspace(4) %base, i32 {i}
  %word{i} = load i32, ptr addrspace(4) %from{i}
  %to{i} = getelementptr i32, ptr addrspace(1) %out, i32 {i}
  store i32 %word{i}, ptr addrspace(1) %to{i}"""
        for i in range(words)
    )
    return f"""
define amdgpu_kernel void @dump(ptr addrspace(1) %out) {{
  %base = call ptr addrspace(4) @llvm.amdgcn.{source}.ptr(){body}
  ret void
}}
"""


def stack(words):
    """out[thread] = thread + 1, by way of the last word of a private array."""
    return f"""
define amdgpu_kernel void @stack(ptr addrspace(1) %out, i32 %index) {{
  %array = alloca [{words} x i32], addrspace(5)
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %value = add i32 %thread, 1
  %last = getelementptr i32, ptr addrspace(5) %array, i32 {words - 1}
  store volatile i32 %value, ptr addrspace(5) %last
  %chosen = getelementptr i32, ptr addrspace(5) %array, i32 %index
  %read = load volatile i32, ptr addrspace(5) %chosen
  %to = getelementptr i32, ptr addrspace(1) %out, i32 %thread
  store i32 %read, ptr addrspace(1) %to
  ret void
}}
"""


REVERSE = """
@fixed = internal addrspace(3) global [3 x i32] undef

define amdgpu_kernel void @reverse(ptr addrspace(3) align 4 %shared, ptr addrspace(1) %out, i32 %stride) {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %mine = mul i32 %thread, %stride
  %slot = getelementptr i32, ptr addrspace(3) %shared, i32 %mine
  store i32 %thread, ptr addrspace(3) %slot
  store volatile i32 1000, ptr addrspace(3) @fixed
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  %other = sub i32 63, %thread
  %theirs = mul i32 %other, %stride
  %source = getelementptr i32, ptr addrspace(3) %shared, i32 %theirs
  %value = load i32, ptr addrspace(3) %source
  %base = load volatile i32, ptr addrspace(3) @fixed
  %sum = add i32 %value, %base
  %to = getelementptr i32, ptr addrspace(1) %out, i32 %thread
  store i32 %sum, ptr addrspace(1) %to
  ret void
}
"""


@functools.cache
def compiled(ir, chip="gfx1100"):
    return llvm.compile_object(DECLARATIONS + ir, llvm.amdgpu_target(chip))


def load(gpu, ir, name):
    return gpu.load(compiled(ir, gpu.chip.name), name)


def words(buffer):
    return np.frombuffer(buffer.read(), np.uint32).tolist()
