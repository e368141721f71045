"""A card over bare PCIe as an HCQ device: all that no kernel driver is there to do for it."""

import atexit

from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.drivers.am.device import AmdDevice
from baregpu.drivers.am.pci.transport import PciTransport
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo


class PciDevice(AmdDevice):
    transport: PciTransport
    restarts_together = True

    def __init__(self, host: Host, name: str, info: PciInfo) -> None:
        super().__init__(host, name, PciTransport(host, info))
        atexit.register(self.close)

    def close(self) -> None:
        """Abandon queued work, stop the card and let others have it."""
        atexit.unregister(self.close)
        self.failure = self.failure or DeviceUnavailable(f"{self.name} was shut down, as it is when the process ends")
        self.transport.close()

    def poll_fault(self) -> DeviceFault | None:
        try:
            return super().poll_fault()
        except DeviceUnavailable as error:
            self.failure = DeviceUnavailable(f"{self.name}: {error}")
            raise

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
