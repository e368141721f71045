"""Two ranks under MPICH's mpiexec."""

import re

import numpy as np
import pytest

from tests.distributed import checks
from tests.distributed.launch import TWO_BOXES, run_ranks, run_source
from tests.distributed.test_example import STEPS, alone
from tests.machines import ROOT


def test_two_ranks_in_one_box():
    result = run_ranks(["-m", checks.__name__, "amd:0,amd:1", "cpu"], MOCKGPU="gfx1100*2")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"rank {n} is {n} of 2 in its box" for n in range(2)]


def test_two_boxes():
    result = run_ranks(["-m", checks.__name__, "cpu", "cpu"], **TWO_BOXES)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"rank {n} is 0 of 1 in its box" for n in range(2)]


def test_the_example_on_two_ranks_with_two_cards_each():
    arguments = [ROOT / "examples/train_data_parallel.py", "--steps", str(STEPS), "--device", "amd:0,amd:1,amd:2,amd:3"]
    result = run_ranks(arguments, MOCKGPU="gfx1100*4", MOCKGPU_OPTIONS="sanitize,seed=2")
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(
        [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)], alone()[0], rtol=1e-5
    )
    assert f"{alone()[1]:.1%}" in result.stdout


FAULT = "d = bg.device('amd:0'); b = d.alloc(64); b.address = 1 << 40; d.submit(d.commands().fill(b, 0)).wait()"


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("1 / 0", "rank 1 ends the job: an uncaught ZeroDivisionError"),
        ("sys.exit()", "rank 1 has ended, but rank 0 calls barrier()"),
        ("os.kill(os.getpid(), 9)", "Killed (signal 9)"),
        (FAULT, "rank 1 ends the job: an uncaught DeviceFault"),
        ("time.sleep(1000)", "rank 0, in barrier(): no answer from the others in 0.2 s"),
    ],
    ids=["exception", "exit", "kill", "fault", "stuck"],
)
def test_a_rank_that_dies_ends_the_job(death, message):
    timeout = 0.2 if "sleep" in death else 1000
    result = run_source(f"dist.init(timeout={timeout})\nif dist.rank():\n    {death}\ndist.barrier()", MOCKGPU="1")
    assert result.returncode != 0
    assert message in result.stdout + result.stderr


def test_a_rank_that_never_joins_ends_the_job():
    result = run_source("os.environ['PMI_RANK'] == '1' or dist.init(join_timeout=0.5)")
    assert result.returncode != 0
    assert "not all ranks joined within 0.5 s" in result.stderr


def test_a_rank_may_outlast_the_others_and_the_program_may_use_mpi_itself():
    result = run_source("""
        from mpi4py import MPI
        dist.init(timeout=0.01)
        assert MPI.COMM_WORLD.allreduce(dist.rank() + 1) == 3
        time.sleep(0.1 * dist.rank())
    """)
    assert (result.returncode, result.stderr) == (0, "")
