"""Kills a process after the Nth register write, from its boot to its unload. Run as a program, since it forks.

usage: python -m tests.nv.pci.deaths OPTIONS CHIP:STRIDE...
"""

import functools
import sys

from baregpu.drivers.nv.pci.gpu import Gpu
from tests.conformance.kernels import assert_works
from tests.deaths import sweep
from tests.nv.pci.machines import Machines, counters


def live(chip, options):
    """One whole process."""
    machines = Machines(chip)
    card = machines.open(options)
    assert_works(card)
    card.close()
    assert counters(card.host).refusals == 0, card.host.kernel_log()
    machines.end_processes()


def ends_of_steps(chip, options):
    """The count of writes after each step. This also loads all that the children need."""
    machines, begin, ends = Machines(chip), Gpu._begin, []
    host = machines.host(options)
    Gpu._begin = lambda gpu, name: (ends.append(counters(host).register_writes), begin(gpu, name))
    assert_works(machines.open_on(host))
    machines.end_processes()
    Gpu._begin = begin
    return [*ends, counters(host).register_writes]


if __name__ == "__main__":
    options, *plans = sys.argv[1:]
    for chip, stride in (plan.split(":") for plan in plans):
        print(sweep(functools.partial(live, chip), options, ends_of_steps(chip, options), int(stride)), flush=True)
