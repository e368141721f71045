"""Two ranks on this machine, which talk through shared memory alone."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

from tests.machines import run_command

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
TWO_BOXES = {"MPIR_CVAR_NUM_CLIQUES": "2"}
"""MPICH then treats the two ranks as being on two machines."""


def run_ranks(arguments, timeout=100, **variables):
    """mpiexec has a deadline of its own, so that no rank outlives a test that fails."""
    launcher = ["-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", MPIEXEC]
    launcher += ["-launcher", "fork", "-localhost", "127.0.0.1", "-n", "2", sys.executable]
    variables = LOCAL | {"MPIEXEC_TIMEOUT": str(timeout)} | variables
    result = run_command([*launcher, *arguments], timeout + 10, **variables)
    assert "APPLICATION TIMED OUT" not in result.stdout + result.stderr
    return result


def run_source(source, **variables):
    start = "import os, sys, time, baregpu as bg\nfrom baregpu import distributed as dist\n"
    return run_ranks(["-c", start + textwrap.dedent(source)], **variables)
