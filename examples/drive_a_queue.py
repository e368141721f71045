"""Drive a GPU by hand: upload on the copy queue, run a kernel on the compute queue, and download.

MOCKGPU=gfx1100 python examples/drive_a_queue.py amd:0 gfx1100
MOCKGPU=sm_90 python examples/drive_a_queue.py nv:0 sm_90
"""

import sys

import llvmlite.binding as llvm
import numpy as np

import baregpu as bg
from baregpu.native import nvjitlink

COUNT, BLOCK = 4096, 64
AMD_SOURCE = f"""
define amdgpu_kernel void @scale(ptr addrspace(1) %data, float %factor) {{
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %first = mul i32 %group, {BLOCK}
  %index = add i32 %first, %thread
  %place = getelementptr float, ptr addrspace(1) %data, i32 %index
  %old = load float, ptr addrspace(1) %place
  %new = fmul float %old, %factor
  store float %new, ptr addrspace(1) %place
  ret void
}}
"""
NVIDIA_SOURCE = f"""
.version 7.8
.target sm_86
.address_size 64
.visible .entry scale(.param .u64 data, .param .f32 factor) {{
  .reg .b32 %group, %thread, %index;
  .reg .b64 %place;
  .reg .f32 %value, %factor;
  mov.u32 %group, %ctaid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %index, %group, {BLOCK}, %thread;
  ld.param.u64 %place, [data];
  ld.param.f32 %factor, [factor];
  mad.wide.u32 %place, %index, 4, %place;
  ld.global.f32 %value, [%place];
  mul.f32 %value, %value, %factor;
  st.global.f32 [%place], %value;
  ret;
}}
"""


def kernel_image(chip: str) -> bytes:
    """Any compiler will do. Nothing else differs between the vendors."""
    if chip.startswith("sm_"):
        return nvjitlink.link(NVIDIA_SOURCE, chip)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(cpu=chip, codemodel="default")
    module = llvm.parse_assembly(AMD_SOURCE)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(module))


if len(sys.argv) != 3:
    sys.exit("usage: drive_a_queue.py DEVICE CHIP, as `baregpu devices` lists them")
dev = bg.device(sys.argv[1])
kernel = dev.load(kernel_image(sys.argv[2]), "scale")

values = np.arange(COUNT, dtype=np.float32)
staging, data = dev.alloc(values.nbytes, host=True), dev.alloc(values.nbytes, name="data")
staging.write(values)

# Only signals order one queue after the other.
stage = dev.signal()
upload = dev.commands("copy").copy(data, staging).signal(stage, 1)
compute = dev.commands().wait(stage, 1)
start = compute.timestamp()
compute.dispatch(kernel, [data, np.float32(2.5)], grid=(COUNT // BLOCK, 1, 1), block=(BLOCK, 1, 1))
end = compute.timestamp()
compute.signal(stage, 2)
download = dev.commands("copy").wait(stage, 2).copy(staging, data)

dev.submit(compute)  # it waits on the GPU, and the host goes on
dev.submit(upload)
dev.submit(download).wait(timeout=10)

result = np.frombuffer(staging.read(), np.float32)
print(f"{np.count_nonzero(result == 2.5 * values)} of {COUNT} values are right")
print(f"the kernel took {(end.seconds - start.seconds) * 1e6:.1f} us by the device's clock")
