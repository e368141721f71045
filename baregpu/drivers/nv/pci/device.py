"""A card over bare PCIe as an HCQ device."""

import atexit
from dataclasses import replace

from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.drivers.nv.device import NvDevice
from baregpu.drivers.nv.pci.transport import PciTransport
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo


class PciDevice(NvDevice):
    transport: PciTransport

    def __init__(self, host: Host, name: str, info: PciInfo) -> None:
        super().__init__(host, name, PciTransport(host, info))
        atexit.register(self.close)

    def close(self) -> None:
        """Abandon queued work, stop the card and let others have it. A forked child leaves it to the parent."""
        atexit.unregister(self.close)
        self.failure = self.failure or DeviceUnavailable(f"{self.name} was shut down, as it is when the process ends")
        self.transport.close()

    def poll_fault(self) -> DeviceFault | None:
        try:
            return super().poll_fault()
        except DeviceUnavailable as error:
            self.failure = DeviceUnavailable(f"{self.name}: {error}")
            raise

    def sensors(self) -> Sensors:
        self.check_usable()
        vram = super().sensors()
        return replace(
            self.transport.sensors.read(),
            memory_used_bytes=vram.memory_used_bytes,
            memory_total_bytes=vram.memory_total_bytes,
        )
