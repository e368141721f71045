"""The AMD driver runs what clang and lld make of OpenCL C. Needs clang-19 and lld-19."""

import subprocess

import numpy as np
import pytest

from baregpu.drivers.am import probe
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


@pytest.fixture(params=["gfx1100", "gfx1201"])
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
        flags = f"-O2 -mcode-object-version=6 -mcpu={gpu.chip.name[:5]}-generic"
    target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={gpu.chip.name}", "-nogpulib", "-cl-std=CL2.0"]
    subprocess.run(["clang-19", *target, *flags.split(), "-c", source, "-o", image], check=True)
    if linked:
        subprocess.run(["ld.lld-19", "-shared", image, "-o", image := tmp_path / "kernel.hsaco"], check=True)
    kernel, out = gpu.load(image.read_bytes(), "mirror"), gpu.alloc(4 * 3 * 40)
    gpu.submit(gpu.commands().dispatch(kernel, [out, np.int32(10)], (3,), (40,), shared_bytes=160)).wait(60)
    threads = np.arange(40)[::-1]
    expected = 10 * np.array([2, 3, 5, 7])[threads % 4] + threads + 100 + 120
    assert np.frombuffer(out.read(), np.int32).tolist() == expected.tolist() * 3
