"""The ranks of a job, and keeping them in step.

Before any data moves, each rank tells all others what it is about to do. A rank that ends says so in the same way.
So a difference raises on every rank, where MPI alone would hang or mix up the data.
"""

import atexit
import contextlib
import hashlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np

from baregpu.core.errors import Error

TEXT_BYTES = 232
INTENT = np.dtype([("digest", "S16"), ("length", "<i8"), ("text", f"S{TEXT_BYTES}")])
"""What must be equal on all ranks, a length that may differ, and the start of the former, for messages."""
ENDING = "ended"
SPIN_SECONDS = 0.02
NAP_SECONDS = 0.001


class Job:
    def __init__(self, mpi: Any, timeout: float) -> None:
        self.mpi, self.timeout = mpi, timeout
        self.everyone = mpi.COMM_WORLD.Dup()  # apart from the program's own messages
        self.everyone.Set_errhandler(mpi.ERRORS_RETURN)
        self.rank: int = self.everyone.rank
        self.size: int = self.everyone.size
        self.box = self.everyone.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.leaders = self.everyone.Split(0 if self.box.rank == 0 else mpi.UNDEFINED, self.rank)
        """The first rank of each box. Null on the others."""
        leader_of = self.everyone.allgather(self.box.bcast(self.rank))
        self.boxes = [[r for r in range(self.size) if leader_of[r] == leader] for leader in sorted(set(leader_of))]
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._failure: str | None = None
        self._unfinished: list[Any] = []
        """Requests that were given up. MPI may still write to their memory, which they keep alive."""
        self._earlier_hook, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._leave)

    @contextlib.contextmanager
    def collective(self, what: str, length: int = 0) -> Iterator[list[int]]:
        """Enters once all ranks do the same `what`, and gives each one's `length`."""
        if os.getpid() != self._process:
            raise Error("a forked process is no rank; call bg.distributed in the process that mpiexec started")
        with self._lock:
            if self._failure is not None:
                raise Error(f"rank {self.rank} is out of step since {self._failure}; start the job again")
            with self._in_step(what):
                intents = self._exchange(what, length, self.timeout)
            if len(set(intents["digest"])) > 1:
                raise _disagreement(intents)
            with self._in_step(what):
                yield intents["length"].tolist()

    def wait(self, request: Any) -> None:
        """For data, which MPI moves only while it is asked."""
        self._poll(request, self.timeout, patient=False)

    @contextlib.contextmanager
    def _in_step(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = f"{type(error).__name__} in {what[:TEXT_BYTES]}"
            if isinstance(error, self.mpi.Exception | TimeoutError):
                raise Error(f"rank {self.rank}, in {what[:TEXT_BYTES]}: {' '.join(str(error).split())}") from None
            raise

    def _exchange(self, what: str, length: int, seconds: float) -> np.ndarray[Any, Any]:
        text = what.encode()
        own = np.array([(hashlib.sha256(text).digest(), length, text)], INTENT)
        intents = np.empty(self.size, INTENT)
        self._poll(self.everyone.Iallgather(own.view(np.uint8), intents.view(np.uint8)), seconds, patient=True)
        return intents

    def _poll(self, request: Any, seconds: float, *, patient: bool) -> None:
        self._unfinished.append(request)
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > seconds:
                raise TimeoutError(
                    f"no answer from the others in {seconds:g} s; if they need longer, see init(timeout=)"
                )
            if patient and waited > SPIN_SECONDS:
                time.sleep(NAP_SECONDS)
            else:
                os.sched_yield()
        self._unfinished.pop()

    def _uncaught(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._earlier_hook(kind, error, traceback)
        if not hasattr(sys, "ps1"):  # an interactive session goes on
            self._failure = f"an uncaught {kind.__name__}"

    def _leave(self) -> None:
        """Answers each collective with "ended" until all ranks do. Those that still work have no deadline."""
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if self._failure is None and self._lock.locked():
            self._failure = "it ended while one of its threads was in a collective"
        if self._failure is not None:
            print(f"baregpu: rank {self.rank} ends the job: {self._failure}", file=sys.stderr, flush=True)
            # MPI_Abort then takes the place of MPI_Finalize, after the devices have been shut down.
            importlib.import_module("mpi4py.run").set_abort_status(1)
            return
        while len(set(self._exchange(ENDING, 0, float("inf"))["digest"])) > 1:
            pass


def _disagreement(intents: np.ndarray[Any, Any]) -> Exception:
    texts = [text.decode(errors="replace") for text in intents["text"]]
    if ENDING in texts:
        waiting = next(rank for rank, text in enumerate(texts) if text != ENDING)
        return Error(f"rank {texts.index(ENDING)} has ended, but rank {waiting} calls {texts[waiting]}")
    other = next(rank for rank, digest in enumerate(intents["digest"]) if digest != intents["digest"][0])
    return ValueError(f"the ranks disagree: rank 0 calls {texts[0]}, and rank {other} calls {texts[other]}")
