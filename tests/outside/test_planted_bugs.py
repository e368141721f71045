"""The mistakes that people make in kernels, as clang and NVRTC compile them, and their mended twins."""

import functools
import re

import numpy as np
import pytest

import baregpu as bg
from baregpu.machine import mocked
from tests.outside import nvrtc
from tests.outside.amd_clang import Build, compile_kernels
from tests.outside.test_clang_corpus import KERNELS

PLANTED = (KERNELS / "planted.h").read_text()
HIP = """
#define DYNAMIC extern SHARED
#define FENCE __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent")
#define ADD(pointer, value) ATOMIC(fetch_add, pointer, value)
"""
CUDA = """
typedef unsigned char u8; typedef unsigned u32;
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define SHARED __shared__
#define DYNAMIC extern __shared__
#define THREAD threadIdx.x
#define GROUP blockIdx.x
#define INDEX (GROUP * blockDim.x + THREAD)
#define BARRIER __syncthreads()
#define FENCE __threadfence()
#define ADD atomicAdd
"""
# Unoptimised code reaches shared and private memory through generic pointers.
SETUPS = [
    ("gfx1100", "amd:0", "-O2", ""),
    ("gfx1201", "amd:0", "-O3", ",seed=5"),
    ("gfx942", "amd:0", "-O0", ""),
    ("sm_89", "nv:0", "O3", ",seed=2"),
    ("sm_89", "cuda:0", "G", ""),
]
THREAD = r"by [\w.]+ at [^,]+, workgroup \(\d, 0, 0\), wave \d, lane \d+"
SHAPES = {
    "out-of-bounds access": THREAD,
    "uninitialized read": THREAD,
    "race": f"{THREAD}, conflicts with the .*{THREAD}",
    "divergent barrier": r"workgroup \(\d, 0, 0\), wave \d, .*lane \d",
}
PLACES = {
    "byte_past": "0 bytes past the end of buffer 'out'",
    "byte_before": "1 bytes before buffer 'in'",
    "shared_past": "offset 129 of shared memory",
    "shared_before": "offset -1 of shared memory",
    "dynamic_past": "offset 131 of shared memory",
    "dynamic_before": "offset -1 of shared memory",
    "private_before": r"offset -\d+, outside the thread's scratch",
}
KINDS = {
    name: section.partition("\n")[0]
    for section in PLANTED.split("// Kind: ")[1:]
    for name in re.findall(r"^CASE\((\w+)", section, re.MULTILINE)
}


def image(chip, level, source, bug):
    if chip.startswith("sm"):
        return nvrtc.cubin(CUDA + source, chip, level, f"-DBUG={bug}")
    build = Build(chip, 64 if chip == "gfx942" else 32, "hip", level)
    return compile_kernels((KERNELS / "prelude.h").read_text() + HIP + source, build, f"-DBUG={bug}")


def run(device, image, name, groups=4, frees=False):
    out, numbers, zeros = buffers = [device.alloc(2048, name=each) for each in ("out", "in", "zeros")]
    numbers.write(np.arange(512, dtype=np.uint32).tobytes())
    zeros.write(bytes(2048))
    arguments = [out, np.uint64(numbers.address), zeros] if frees else buffers
    if frees:
        numbers.free()
    commands = device.commands()
    commands.dispatch(device.load(image, name), arguments, (groups,), (128,), shared_bytes=131 * ("dynamic" in name))
    device.submit(commands).wait(60)
    return zeros.read()


@pytest.fixture(scope="module", params=SETUPS, ids="-".join)
def planted(request):
    chip, name, level, seed = request.param
    with mocked(chip, f"sanitize{seed}"):
        yield [functools.partial(run, bg.device(name), image(chip, level, PLANTED, bug)) for bug in (1, 0)]


@pytest.mark.parametrize("name", KINDS)
def test_a_bug_is_reported_and_its_twin_then_runs(planted, name):
    buggy, mended = planted
    with pytest.raises(bg.SanitizerError, match=f"{PLACES.get(name, '')}.*{SHAPES[KINDS[name]]}") as caught:
        buggy(name)
    assert (caught.value.kind, caught.value.kernel) == (KINDS[name], name)
    mended(name)


def test_a_pointer_that_outlives_its_buffer(planted):
    _, mended = planted
    with pytest.raises(bg.SanitizerError, match=f"use after free .* the freed buffer 'in' .*{THREAD}"):
        mended("accumulates", frees=True)
    mended("accumulates")


ORDER_SHOWS = """
KERNEL order_shows(u32 *out, u32 *in, u32 *zeros) {
  for (u32 i = 0; i < in[100]; i++) {
    ADD((float *)zeros, 1e-3f * (INDEX + i));
    ((volatile u32 *)zeros)[1 + THREAD % 64] += INDEX * i;
  }
}
"""


@pytest.mark.parametrize("sanitize", ["", "sanitize,"])
@pytest.mark.parametrize(("chip", "name", "level"), [SETUPS[index][:3] for index in (0, 3, 4)])
def test_a_seed_repeats_lost_updates_and_sums_of_floats(chip, name, level, sanitize):
    """The loop is fused on the way, so the runs on one machine differ in how they are executed."""

    def results(seed, count):
        with mocked(chip, f"{sanitize}seed={seed}"):
            return {run(bg.device(name), image(chip, level, ORDER_SHOWS, 0), "order_shows", 16) for _ in range(count)}

    assert len(first := results(1, 12)) == 1
    assert results("01", 1) == first  # The same seed, on a new machine
    assert results(2, 1) != first
