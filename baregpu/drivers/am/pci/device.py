"""A card over bare PCIe as an HCQ device: all that no kernel driver is there to do for it."""

import atexit

from baregpu.drivers.am.device import AmdDevice
from baregpu.drivers.am.pci.transport import PciTransport
from baregpu.drivers.am.transport import Channel
from baregpu.hcq.bare_device import BareDevice
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo


class PciDevice(AmdDevice, BareDevice[Channel]):
    transport: PciTransport
    restarts_together = True

    def __init__(self, host: Host, name: str, info: PciInfo) -> None:
        super().__init__(host, name, PciTransport(host, info))
        atexit.register(self.close)

    def release_card(self) -> None:
        self.transport.close()

    def wait_for_users(self, buffer: Buffer) -> None:
        # A kernel that faults can run to its end, so its output must not pass for a result.
        super().wait_for_users(buffer)
        if self.transport.faulted():
            self.check_fault()

    def sensors(self) -> Sensors:
        self.check_usable()
        return self.transport.sensors()

    def report(self) -> list[str]:
        return [] if self._forked else self.transport.report()
