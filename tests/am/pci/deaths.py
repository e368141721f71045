"""Kills a process after the Nth register write, and sees whether the next computes. Run as a program, since it forks.

usage: python -m tests.am.pci.deaths CHIP OPTIONS STRIDE
"""

import glob
import os
import signal
import sys
import tempfile
import traceback

from baregpu.drivers.am.pci.gpu import Gpu
from tests.am.pci.machines import Machines, assert_computes, counters


def live(chip, options):
    """One whole process."""
    machines = Machines(chip)
    card = machines.open(options)
    assert_computes(card)
    card.close()
    assert counters(card).refusals == 0, card.host.kernel_log()
    machines.end_processes()


def in_child(chip, options):
    """Its exit code."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    try:
        live(chip, options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def ends_of_steps(chip, options):
    """The count of writes after each step of a boot. This also loads all that the children need."""
    machines, run, ends = Machines(chip), Gpu._step, []
    host = machines.host(options)

    def counting(gpu, name, action):
        run(gpu, name, action)
        ends.append(host.cards[0].counters.register_writes)

    Gpu._step = counting
    assert_computes(machines.open_on(host))
    machines.end_processes()
    Gpu._step = run
    return ends


def main(chip, options, stride):
    """With a stride of 0, N lies in the middle of each step."""
    ends = ends_of_steps(chip, options)
    middles = {(start + end + 1) // 2 for start, end in zip([0, *ends], ends, strict=False) if start < end}
    points = range(1, ends[-1], stride) if stride else sorted(middles)
    killed = 0
    for writes in points:
        with tempfile.TemporaryDirectory() as state:
            # The count of a whole life varies a little with the interrupts, so the last points may come too late.
            first = in_child(chip, f"{options},state={state},fault=die@{writes}")
            assert first in (0, -signal.SIGKILL), f"before write {writes}"
            killed += first != 0
            assert in_child(chip, f"{options},state={state}") == 0, f"after a death at write {writes}"
            assert not glob.glob(f"{state}/*/shm/*"), "DMA memory was not given back"
    print(killed)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
