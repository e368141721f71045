"""The AMD driver runs what clang and lld make of OpenCL C and HIP. Needs clang-19 and lld-19."""

import subprocess

import numpy as np
import pytest

from baregpu.core.errors import CompileError
from baregpu.drivers.am import probe
from baregpu.drivers.am.code_object import CodeObject
from baregpu.drivers.am.generation import GENERATIONS
from baregpu.mockgpu.machine import create_host

SOURCE = """
constant int primes[] = {2, 3, 5, 7};
global int total = 100;
global int *global where = &total;

kernel void mirror(global int *out, local int *shared, int factor) {
    int thread = __builtin_amdgcn_workitem_id_x(), size = __builtin_amdgcn_workgroup_size_x();
    shared[thread] = factor * primes[thread & 3] + thread;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    out[__builtin_amdgcn_workgroup_id_x() * size + thread] =
        shared[size - 1 - thread] + *where + __builtin_amdgcn_grid_size_x();
}
"""


HIP_SOURCE = """
#define DEVICE __attribute__((device))
DEVICE int offset = 1000;
__attribute__((constant)) int primes[] = {2, 3, 5, 7};
extern __attribute__((shared)) int exchange[];

DEVICE __attribute__((noinline)) int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
DEVICE __attribute__((noinline)) int prime(int n) { return primes[n & 3]; }
DEVICE int (*functions[])(int) = {fibonacci, prime};
DEVICE __attribute__((noinline)) void put(int *anywhere, int value) { *anywhere = value; }
struct Scale { char unused; long factor; };

extern "C" __attribute__((global)) void calls(int *out, unsigned *facts, Scale scale) {
    int thread = __builtin_amdgcn_workitem_id_x(), size = __builtin_amdgcn_workgroup_size_x(), own;
    put(&own, functions[thread & 1](thread % 9));
    put(&exchange[thread], own * scale.factor + offset);
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    out[__builtin_amdgcn_workgroup_id_x() * size + thread] = exchange[size - 1 - thread];
    if (thread == 0 && __builtin_amdgcn_workgroup_id_x() == 0) {
        facts[0] = ((const unsigned *)__builtin_amdgcn_dispatch_ptr())[3];  // grid_size_x
        facts[1] = facts[2] = (unsigned long)exchange >> 32;
#ifdef QUEUE_POINTER  // From version 5 on, clang 19 reads it from a register that it does not ask for.
        facts[1] = ((const unsigned *)__builtin_amdgcn_queue_ptr())[16];  // group_segment_aperture_base_hi
#endif
        facts[3] = __builtin_amdgcn_wavefrontsize();
    }
}
"""
GENERIC = {"gfx1100": "gfx11-generic", "gfx1201": "gfx12-generic"}


@pytest.fixture(params=["gfx1100", "gfx1201", "gfx942"])
def gpu(request):
    host = create_host(request.param, "")
    yield probe(host)[0].open()
    host.exit_process()


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("flags", ["-O2", "-O2 -g", "-O0", "-O2 -mcode-object-version=4", "generic"])
def test_a_kernel_from_clang(gpu, tmp_path, flags, linked):
    source, image = tmp_path / "kernel.cl", tmp_path / "kernel.o"
    source.write_text(SOURCE)
    if flags == "generic":
        # clang 19 has no generic target for gfx942.
        flags = f"-O2 -mcode-object-version=6 -mcpu={GENERIC.get(gpu.chip.name, gpu.chip.name)}"
    target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={gpu.chip.name}", "-nogpulib", "-cl-std=CL2.0"]
    subprocess.run(["clang-19", *target, *flags.split(), "-c", source, "-o", image], check=True)
    if linked:
        subprocess.run(["ld.lld-19", "-shared", image, "-o", image := tmp_path / "kernel.hsaco"], check=True)
    kernel, out = gpu.load(image.read_bytes(), "mirror"), gpu.alloc(4 * 3 * 40)
    gpu.submit(gpu.commands().dispatch(kernel, [out, np.int32(10)], (3,), (40,), shared_bytes=160)).wait(60)
    threads = np.arange(40)[::-1]
    expected = 10 * np.array([2, 3, 5, 7])[threads % 4] + threads + 100 + 120
    assert np.frombuffer(out.read(), np.int32).tolist() == expected.tolist() * 3


@pytest.mark.parametrize(
    "flags",
    [
        "-O0",
        "-O1 -mcode-object-version=4 -DQUEUE_POINTER -mwavefrontsize64",
        "-O2 -mcode-object-version=6 -mllvm -amdgpu-kernarg-preload-count=2",
        "-O3 -mwavefrontsize64 --offload-arch=gfx1030",
    ],
)
def test_a_hip_bundle_with_calls_and_a_dynamic_stack(gpu, tmp_path, flags):
    source, image = tmp_path / "kernel.hip", tmp_path / "kernel.co"
    source.write_text(HIP_SOURCE)
    target = [f"--offload-arch={gpu.chip.name}", "--offload-device-only", "-nogpulib", "-nogpuinc", "-w"]
    subprocess.run(["clang-19", *target, *flags.split(), source, "-o", image], check=True)
    kernel, out, facts = gpu.load(image.read_bytes(), "calls"), gpu.alloc(4 * 2 * 70), gpu.alloc(16)
    scale = np.array((0, 10), np.dtype([("unused", "i1"), ("factor", "i8")], align=True))[()]
    gpu.submit(gpu.commands().dispatch(kernel, [out, facts, scale], (2,), (70,), shared_bytes=280)).wait(60)
    fibonacci, primes = [0, 1, 1, 2, 3, 5, 8, 13, 21], [2, 3, 5, 7]
    own = [primes[thread % 9 & 3] if thread & 1 else fibonacci[thread % 9] for thread in range(70)]
    assert np.frombuffer(out.read(), np.int32).tolist() == [10 * value + 1000 for value in own[::-1]] * 2
    wave = 64 if "wavefrontsize64" in flags else gpu.chip.wave_size
    assert np.frombuffer(facts.read(), np.uint32).tolist() == [140, 1 << 16, 1 << 16, wave]


def test_code_for_memory_without_ecc_is_refused(tmp_path):
    source, image = tmp_path / "kernel.cl", tmp_path / "kernel.o"
    source.write_text("kernel void empty() {}")
    target = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx942:sramecc-", "-nogpulib"]
    subprocess.run(["clang-19", *target, "-c", source, "-o", image], check=True)
    with pytest.raises(CompileError, match="gfx942:sramecc-"):
        CodeObject(image.read_bytes(), GENERATIONS["gfx942"])
