"""Mock machines with one bare NVIDIA card."""

import pytest

from baregpu.drivers.nv import probe
from baregpu.drivers.nv.pci.gpu import Gpu
from baregpu.host.clock import Clock
from baregpu.host.pci import sysfs
from tests.am.pci import machines

VENDOR = 0x10DE
CHIPS = ADA, HOPPER, BLACKWELL = "sm_89", "sm_90", "sm_120"


class LeapingClock(Clock):
    """The mock's boot takes polls, not time. So each pause counts as a long one, and deadlines come at once."""

    def __init__(self):
        self._leapt = 0.0

    def now(self):
        return self._leapt

    def sleep(self, seconds):
        self._leapt += 0.1


class Machines(machines.Machines):
    def host(self, options="", doomed=False):
        host = super().host(options)
        if doomed:
            host.clock = LeapingClock()
        return host

    def open_on(self, host):
        self.devices.append(probe(host)[0].open())
        return self.devices[-1]

    def boot_on(self, host):
        """Only as far as a running GSP, without RM's objects and channels."""
        gpu = Gpu(host, sysfs.scan(host, VENDOR)[0])
        self.devices.append(gpu)
        gpu.start()
        return gpu


def counters(host):
    return host.cards[0].counters


def only_on(*chips):
    return pytest.mark.parametrize("machines", chips, indirect=True)
