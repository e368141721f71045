"""One rank. tests/outside/test_mpi.py has two."""

import sys

import pytest

import baregpu as bg
from baregpu import distributed as dist
from tests.distributed import checks
from tests.machines import run_command


def test_a_process_alone_is_one_rank_and_needs_no_mpi():
    assert checks.main([["cpu"]]) == "rank 0 is 0 of 1 in its box\n"
    dist.barrier()
    assert "mpi4py" not in sys.modules


def test_a_job_without_mpi4py_names_the_extra():
    source = "import sys; sys.modules['mpi4py'] = None; import baregpu; baregpu.distributed.rank()"
    assert "install baregpu with its `mpi` extra" in run_command(["-c", source], PMI_SIZE="2").stderr


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dist.all_reduce(x, "average"), ValueError, "average"),
        (lambda x: dist.all_reduce(x > 0), TypeError, "not defined for bool"),
        (lambda x: dist.all_reduce(x.numpy()), TypeError, "not ndarray"),
        (lambda x: dist.all_gather([]), ValueError, "at least one"),
        (lambda x: dist.all_gather(x, axis=1), (ValueError, IndexError), "axis 1"),
        (lambda x: dist.broadcast(x, root=1), ValueError, "from 0 to 0, not 1"),
        (lambda x: dist.init(timeout=0), ValueError, "above 0"),
        (lambda x: bg.jit(dist.all_reduce)(x), bg.Error, "inside a jitted function"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(bg.zeros(2, device="cpu"))
