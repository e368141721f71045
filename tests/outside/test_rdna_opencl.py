"""OpenCL kernels from another compiler, clang 19, run correctly on the engine."""

import subprocess

import numpy as np
import pytest

from tests.mockgpu.rdna.harness import ARCHITECTURES, Machine, from_elf

# Without a device library, the work-item functions come from clang's builtins.
SOURCE = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define THREAD __builtin_amdgcn_workitem_id_x()
#define INDEX (__builtin_amdgcn_workgroup_id_x() * 64 + THREAD)
#define BARRIER __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); \\
                __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")

kernel void matmul(global const float *a, global const float *b, global float *c, int n) {
  local float left[16][16], right[16][16];
  int x = THREAD, y = __builtin_amdgcn_workitem_id_y();
  int column = __builtin_amdgcn_workgroup_id_x() * 16 + x, row = __builtin_amdgcn_workgroup_id_y() * 16 + y;
  float sum = 0;
  for (int k = 0; k < n; k += 16) {
    left[y][x] = row < n && k + x < n ? a[row * n + k + x] : 0;
    right[y][x] = column < n && k + y < n ? b[(k + y) * n + column] : 0;
    BARRIER;
    for (int j = 0; j < 16; j++) sum += left[y][j] * right[j][x];
    BARRIER;
  }
  if (row < n && column < n) c[row * n + column] = sum;
}

kernel void histogram(global const uchar *bytes, global int *bins) {
  local int own[64];
  own[THREAD] = 0;
  BARRIER;
  __sync_fetch_and_add(&own[bytes[INDEX] / 4], 1);
  BARRIER;
  __sync_fetch_and_add(&bins[THREAD], own[THREAD]);
}

kernel void sort_rows(global short *rows, int n) {
  short own[100];
  global short *row = rows + INDEX * n;
  for (int i = 0; i < n; i++) {
    int j = i;
    for (; j > 0 && own[j - 1] > row[i]; j--) own[j] = own[j - 1];
    own[j] = row[i];
  }
  for (int i = 0; i < n; i++) row[i] = own[i];
}

constant int primes[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71};

kernel void mixed_types(global const long *a, global long *whole, global double *real, global half4 *small) {
  long x = a[INDEX];
  int prime = primes[(ulong)x % 20];
  whole[INDEX] = x / prime + (char)x;
  real[INDEX] = __builtin_sqrt(__builtin_fabs((double)x)) / prime;
  small[INDEX] = small[INDEX].wzyx / (half)prime;
}

// All of this is the same for every thread, so RDNA4 computes it with scalar instructions.
kernel void uniform(global const char *restrict steps, global float *restrict out, float scale, long stride) {
  int group = __builtin_amdgcn_workgroup_id_y() + 3 * __builtin_amdgcn_workgroup_id_z();
  float x = steps[group * stride] * scale;
  out[group] = __builtin_fmaxf(__builtin_floorf(x), -20.0f) + __builtin_amdgcn_sqrtf(x * x);
}

kernel void softmax(global float *rows) {
  local float partial[64];
  float e = __builtin_expf(rows[INDEX]);
  partial[THREAD] = e;
  for (int step = 32; step; step /= 2) {
    BARRIER;
    if (THREAD < step) partial[THREAD] += partial[THREAD + step];
  }
  BARRIER;
  rows[INDEX] = __builtin_logf(e / partial[0]);
}
"""
RNG = np.random.default_rng(0)


def compile_opencl(folder, source, chip, level="-O2"):
    path = folder / "kernels.hsaco"
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", "-nogpulib"]
    subprocess.run(
        ["clang-19", "-x", "cl", "-cl-std=CL2.0", *target, level, "-", "-o", path], input=source.encode(), check=True
    )
    return path


@pytest.fixture(scope="module", params=[f"{chip} -O{level}" for chip in ARCHITECTURES for level in "123"])
def run(request, tmp_path_factory):
    image = compile_opencl(tmp_path_factory.mktemp("opencl"), SOURCE, *request.param.split()).read_bytes()
    return lambda name, *arguments, **options: Machine().run(from_elf(image, name), *arguments, **options)


def test_matmul(run):
    a, b = RNG.integers(-9, 9, (2, 70, 70)).astype(np.float32)
    run("matmul", a, b, c := np.zeros_like(a), np.int32(70), groups=(5, 5, 1), threads=(16, 16, 1))
    np.testing.assert_array_equal(c, a @ b)


def test_histogram(run):
    data = RNG.integers(0, 256, 6400, np.uint8)
    run("histogram", data, bins := np.zeros(64, np.int32), groups=100)
    np.testing.assert_array_equal(bins, np.bincount(data // 4))


def test_sort_in_private_memory(run):
    rows = RNG.integers(-30000, 30000, (256, 77), np.int16)
    expected = np.sort(rows)
    run("sort_rows", rows, np.int32(77), groups=4)
    np.testing.assert_array_equal(rows, expected)


def test_mixed_types_and_a_constant_table(run):
    a, small = RNG.integers(-(2**62), 2**62, 256), RNG.standard_normal((256, 4)).astype(np.float16)
    prime = np.array([n for n in range(2, 72) if all(n % d for d in range(2, n))])[a.view(np.uint64) % 20]
    quotients = small[:, ::-1] / prime[:, None].astype(np.float16)
    run("mixed_types", a, whole := np.zeros_like(a), real := np.zeros(256), small, groups=4)
    np.testing.assert_array_equal(whole, np.sign(a) * (abs(a) // prime) + a.astype(np.int8))
    np.testing.assert_array_equal(real, np.sqrt(abs(a.astype(float))) / prime)
    np.testing.assert_array_max_ulp(small, quotients, 1)  # What OpenCL allows a half division


def test_softmax(run):
    rows = RNG.standard_normal((5, 64)).astype(np.float32)
    expected = rows - np.log(np.exp(rows.astype(float)).sum(1, keepdims=True))
    run("softmax", rows, groups=5)
    np.testing.assert_allclose(rows, expected, rtol=1e-6)


def test_uniform_arithmetic(run):
    steps = RNG.integers(-128, 128, (12, 5), np.int8)
    run("uniform", steps, out := np.zeros(12, np.float32), np.float32(0.25), np.int64(5), groups=(1, 3, 4))
    x = steps[:, 0] / 4
    np.testing.assert_allclose(out, np.maximum(np.floor(x), -20) + abs(x), atol=1e-5)
