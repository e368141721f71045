"""A card over bare PCIe as an HCQ device."""

import atexit
from dataclasses import replace

from baregpu.drivers.nv.device import NvDevice
from baregpu.drivers.nv.pci.transport import PciTransport
from baregpu.drivers.nv.transport import Channel
from baregpu.hcq.bare_device import BareDevice
from baregpu.hcq.sensors import Sensors
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo


class PciDevice(NvDevice, BareDevice[Channel]):
    transport: PciTransport

    def __init__(self, host: Host, name: str, info: PciInfo) -> None:
        super().__init__(host, name, PciTransport(host, info))
        atexit.register(self.close)

    def release_card(self) -> None:
        self.transport.close()

    def sensors(self) -> Sensors:
        self.check_usable()
        vram = super().sensors()
        return replace(
            self.transport.sensors.read(),
            memory_used_bytes=vram.memory_used_bytes,
            memory_total_bytes=vram.memory_total_bytes,
        )
