"""This process's place in the job."""

import threading

from baregpu.distributed.job import Job
from baregpu.distributed.launch import start_mpi
from baregpu.tensor.context import refuse_while_recording

TIMEOUT_SECONDS = 600.0
JOIN_SECONDS = 120.0

_joined: list[Job | None] = []
_joining = threading.Lock()


def current_job(join_timeout: float = JOIN_SECONDS) -> Job | None:
    """None for a process that is alone."""
    with _joining:
        if not _joined:
            mpi = start_mpi(min(join_timeout, threading.TIMEOUT_MAX))
            _joined.append(mpi and Job(mpi, TIMEOUT_SECONDS))
        return _joined[0]


def init(*, timeout: float = TIMEOUT_SECONDS, join_timeout: float = JOIN_SECONDS) -> None:
    """Join the job, as the first call of any other function would, and say how many seconds to wait for other ranks."""
    for name, seconds in (("timeout", timeout), ("join_timeout", join_timeout)):
        if not seconds > 0:
            raise ValueError(f"{name} must be above 0, not {seconds}")
    if job := current_job(join_timeout):
        job.timeout = timeout


def rank() -> int:
    return job.rank if (job := current_job()) else 0


def world_size() -> int:
    return job.size if (job := current_job()) else 1


def local_rank() -> int:
    """Among the ranks on this machine."""
    return int(job.box.rank) if (job := current_job()) else 0


def local_size() -> int:
    return int(job.box.size) if (job := current_job()) else 1


def barrier() -> None:
    """Returns once all ranks have called it. It does not wait for devices."""
    refuse_while_recording("wait for other ranks")
    if job := current_job():
        with job.collective("barrier()"):
            pass
