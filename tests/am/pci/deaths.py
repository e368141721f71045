"""Kills a process after the Nth register write, and sees whether the next computes. Run as a program, since it forks.

usage: python -m tests.am.pci.deaths CHIP OPTIONS STRIDE
"""

import functools
import sys

from baregpu.drivers.am.pci.gpu import Gpu
from tests.am.pci.machines import Machines, assert_computes, counters
from tests.deaths import sweep


def live(chip, options):
    """One whole process."""
    machines = Machines(chip)
    card = machines.open(options)
    assert_computes(card)
    card.close()
    assert counters(card).refusals == 0, card.host.kernel_log()
    machines.end_processes()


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


if __name__ == "__main__":
    chip, options, stride = sys.argv[1:]
    print(sweep(functools.partial(live, chip), options, ends_of_steps(chip, options), int(stride)))
