"""Kills a process after the Nth register write of a bare card, and sees whether the next computes. It forks."""

import glob
import os
import signal
import tempfile
import traceback


def in_child(live, options):
    """Its exit code."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    try:
        live(options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def sweep(live, options, ends, stride):
    """How many died. `ends` counts the writes after each step. With a stride of 0, N lies in the middle of each."""
    middles = {(start + end + 1) // 2 for start, end in zip([0, *ends], ends, strict=False) if start < end}
    points = range(1, ends[-1], stride) if stride else sorted(middles)
    killed = 0
    for writes in points:
        with tempfile.TemporaryDirectory() as state:
            # The count of a whole life varies a little with the interrupts, so the last points may come too late.
            first = in_child(live, f"{options},state={state},fault=die@{writes}")
            assert first in (0, -signal.SIGKILL), f"before write {writes}"
            killed += first != 0
            assert in_child(live, f"{options},state={state}") == 0, f"after a death at write {writes}"
            assert not glob.glob(f"{state}/*/shm/*"), "DMA memory was not given back"
    return killed
