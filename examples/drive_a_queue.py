"""Drive an AMD GPU by hand: upload on the copy queue, run a kernel on the compute queue, and download.

MOCKGPU=gfx1100 python examples/drive_a_queue.py amd:0 gfx1100
"""

import sys

import llvmlite.binding as llvm
import numpy as np

import baregpu as bg

COUNT, BLOCK = 4096, 64
SOURCE = f"""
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


def code_object(chip: str) -> bytes:
    """Any compiler will do. On NVIDIA, load a cubin instead; all else stays the same."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(cpu=chip, codemodel="default")
    module = llvm.parse_assembly(SOURCE)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(module))


if len(sys.argv) != 3:
    sys.exit("usage: drive_a_queue.py DEVICE CHIP, as `baregpu devices` lists them")
dev = bg.device(sys.argv[1])
kernel = dev.load(code_object(sys.argv[2]), "scale")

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
