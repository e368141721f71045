"""Whether mpiexec started this process, and if so, starting MPI."""

import ctypes
import importlib
import os
import sys
import threading
from typing import Any

from baregpu.core.errors import Error

SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
"""Set by the launchers of MPICH and its kin, and of Open MPI."""
PMIX_VARIABLE = "PMIX_RANK"
"""Set by launchers that speak PMIx, such as Slurm's. They tell the size to MPI alone."""
MPI_MODULE = "mpi4py.MPI"


def start_mpi(seconds: float) -> Any:
    """mpi4py's `MPI`, or None for a process that is alone. Alone, it never loads the library."""
    size = next((int(text) for name in SIZE_VARIABLES if (text := os.environ.get(name, "")).isdecimal()), None)
    mpi: Any = sys.modules.get(MPI_MODULE)
    if mpi is None or not mpi.Is_initialized():
        if size == 1 or (size is None and PMIX_VARIABLE not in os.environ):
            return None
        mpi = mpi or _import_mpi()
        _initialise(mpi, seconds)
    if mpi.Is_finalized():
        raise Error("this program has finalised MPI; use bg.distributed before MPI.Finalize()")
    if size is not None and size != mpi.COMM_WORLD.size:
        raise Error(
            f"mpiexec started {size} ranks, but {mpi.get_vendor()[0]}, which mpi4py uses, sees {mpi.COMM_WORLD.size}; "
            "use the mpiexec that belongs to that library"
        )
    return mpi if mpi.COMM_WORLD.size > 1 else None


def _import_mpi() -> Any:
    try:
        importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
    except ImportError:
        raise Error(
            "a job of several ranks needs the package mpi4py; "
            "install baregpu with its `mpi` extra: pip install '.[mpi]'"
        ) from None
    try:
        return importlib.import_module(MPI_MODULE)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"mpi4py cannot start ({cause}); install your system's MPI, or: pip install mpich") from None


def _initialise(mpi: Any, seconds: float) -> None:
    """MPICH waits for ever for a rank that ended before this call. Unlike mpi4py, ctypes frees the GIL."""

    def give_up() -> None:
        late = f"not all ranks joined within {seconds:g} s; one has ended, or needs a longer join_timeout in init()"
        print(f"baregpu: {late}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        status = ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, (ctypes.c_int * 1)())
    finally:
        timer.cancel()
    if status != mpi.SUCCESS:
        raise Error(f"MPI_Init_thread failed with status {status}; check that mpiexec runs other programs")
