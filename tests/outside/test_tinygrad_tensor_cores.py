"""tinygrad's kernels for NVIDIA's tensor cores are right on real cards, so they check the layouts of the mock's mma."""

import sys

from tests.machines import run_command
from tests.mockgpu.run.launch import MOCK_RUN

PROGRAM = """
from tests.outside.peer import nvrtc
from tests.outside.peer.confine import confine
confine("NVK")
nvrtc.prepare()
import numpy as np
from tinygrad import Context, Tensor, dtypes

for name, depth in (("half", 64), ("half", 24), ("bfloat16", 64), ("float", 64), ("fp8e4m3", 64)):
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 64, depth)).astype(np.float32)
    left, right = (Tensor(x).cast(name).realize() for x in (a, b))
    with Context(DEBUG=4):
        assert np.array_equal(left.matmul(right.T, dtype=dtypes.float).numpy(), a @ b.T), name
"""
FORMS = [
    "k16.row.col.f32.f16",
    "k8.row.col.f32.f16",
    "k16.row.col.f32.bf16",
    "k8.row.col.f32.tf32",
    "k32.row.col.f32.e4m3",
]


def test_its_matrix_products_are_right():
    result = run_command([*MOCK_RUN, sys.executable, "-c", PROGRAM], MOCKGPU="sm_89", ALLOW_TF32="1")
    assert result.returncode == 0, result.stderr
    assert [form for form in FORMS if f"mma.sync.aligned.m16n8{form}" in result.stdout] == FORMS
