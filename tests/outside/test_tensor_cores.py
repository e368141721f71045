"""tinygrad's tensor-core kernels are right on real cards. On the mock they are right only if its layouts are theirs."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from tests.machines import run_python
from tests.outside.amd_clang import launch, own_device

M, N, K = 64, 96, 128
TYPES = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}
CASES = [
    *((chip, given, "float") for chip in ("gfx1100", "gfx1201", "gfx942") for given in ("half", "bfloat16")),
    *(("gfx1100", "half", "half"), ("gfx1201", "half", "half"), ("gfx1201", "bfloat16", "bfloat16")),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    path = tmp_path_factory.mktemp("tinygrad") / "programs"
    script = f"""
        import pickle
        from tinygrad import Tensor, dtypes
        from tinygrad.codegen import to_program
        from tinygrad.helpers import Target
        from tinygrad.renderer.llvmir import AMDLLVMRenderer

        programs = {{}}
        for chip, given, result in {CASES}:
            a, b = (Tensor.empty(*shape, dtype=getattr(dtypes, given)) for shape in {(M, K), (K, N)})
            kernel = a.matmul(b, dtype=getattr(dtypes, result)).schedule_linear().src[-1].src[0]
            program = to_program(kernel, AMDLLVMRenderer(Target("AMD", arch=chip)))
            info, source, image = program.arg, program.src[-2].arg, program.src[-1].arg
            programs[chip, given, result] = (source, image, info.function_name, info.global_size, info.local_size)
        with open({str(path)!r}, "wb") as file:
            pickle.dump(programs, file)
    """
    run_python(script, DEV="NULL", CACHELEVEL="0")
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize(("chip", "given", "result"), CASES)
def test_matmul(programs, chip, given, result):
    source, image, name, grid, block = programs[chip, given, result]
    assert "amdgcn.wmma" in source or "amdgcn.mfma" in source
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (M, K)), rng.integers(-2, 3, (K, N))  # Even bf16 holds the sums.
    out = np.zeros((M, N), TYPES[result])
    with own_device(chip, "sanitize") as device:
        launch(device, image, name, out, a.astype(TYPES[given]), b.astype(TYPES[given]), grid=grid, block=block)
    np.testing.assert_array_equal(out.astype(np.int64), a @ b)
