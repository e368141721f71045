import numpy as np
import pytest

from baregpu.core.errors import CompileError
from baregpu.native import fence, llvm
from baregpu.native.loader import address_of, load_ir
from baregpu.native.threads import ThreadPool

JOBS = """
define i64 @visit(ptr %rows, i64 %index, i64 %worker) {
  %visits = getelementptr [2 x i64], ptr %rows, i64 %index, i64 0
  %visitor = getelementptr [2 x i64], ptr %rows, i64 %index, i64 1
  atomicrmw add ptr %visits, i64 1 monotonic
  store i64 %worker, ptr %visitor
  ret i64 0
}

define i64 @give_up(ptr %calls, i64 %index, i64 %worker) {
  atomicrmw add ptr %calls, i64 1 monotonic
  ret i64 1
}
"""


@pytest.fixture(scope="module")
def jobs():
    return load_ir(JOBS, ["visit", "give_up"]).addresses


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_each_item_runs_exactly_once(jobs, workers, closed):
    pool = ThreadPool(workers)
    if closed:
        pool.close()
    for count in [0, 1, 2, 100_003, *np.random.default_rng(0).integers(0, 500, 200).tolist()]:
        rows = np.zeros((count + 1, 2), np.int64)
        pool.run(jobs["visit"], address_of(rows), count)
        assert rows[:, 0].tolist() == [1] * count + [0]
        assert rows[:, 1].max() < workers


def test_a_job_can_be_abandoned(jobs):
    pool, calls = ThreadPool(3), np.zeros(1, np.int64)
    pool.run(jobs["give_up"], address_of(calls), 10**12)
    assert 1 <= calls[0] <= 3


def test_bad_ir_and_missing_symbols_are_errors():
    with pytest.raises(CompileError, match="refused the IR"):
        load_ir("define nonsense", [])
    with pytest.raises(CompileError, match="cannot load"):
        load_ir(JOBS, ["absent"])


def test_the_aarch64_fence_reaches_devices():
    assert "dmb\tsy" in llvm.compile_assembly(fence.AARCH64_IR, llvm.Target("aarch64-unknown-linux-gnu", "generic"))
