"""A mock card with no behaviour of its own. The tests do its DMA for it, through `card.bus`."""

from baregpu.core.units import GIB, MIB
from baregpu.host.pci import sysfs
from baregpu.host.pci.claim import claim
from baregpu.mockgpu.amd.pci.device import AmdDevice
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.pci.config import Bar, Identity
from baregpu.mockgpu.pci.device import PciDevice
from baregpu.mockgpu.pci.kernel import PciKernel
from baregpu.mockgpu.spec import parse_options

FIRST, SECOND = "0000:03:00.0", "0000:06:00.0"
VRAM_BYTES = 3 * GIB
FIRMWARE = bytes(range(256)) * 64
ONES = 0xFFFFFFFF


class Toy(PciDevice):
    switch, audio = AmdDevice.switch, AmdDevice.audio

    def __init__(self, slot):
        self.vram = slot.storage.memory("vram", VRAM_BYTES)
        self.words = slot.storage.memory("registers", 4096).view().cast("Q")
        self.resets = 0
        self.config_writes = []
        size = 256 * MIB if slot.options.bar == "small" else 4 * GIB
        sizes = [256 * MIB << order for order in range(6)]
        bars = [Bar(0, size, True, self.vram, sizes), Bar(2, 2 * MIB, True), Bar(5, MIB)]
        super().__init__(slot, Identity(0x1002, 0x744C, revision=0xC8, subsystem_vendor=0x1DA2), bars)

    def read_register(self, bar, offset):
        return self.words[offset // 4] & ONES

    def write_register(self, bar, offset, value, width):
        self.words[offset // 4] = value

    def reset(self):
        self.resets += 1

    def attach(self):
        self.config.write_listeners.append(lambda *write: self.config_writes.append(write))

    def detach(self):
        pass

    def firmware_files(self):
        return {"amdgpu/toy.bin": lambda: FIRMWARE}


def build(options="", cards=1):
    host = MockHost()
    host.kernel = PciKernel(host, parse_options(options))
    host.kernel.install(dict.fromkeys(range(cards), Toy))
    return host


def take(host, address=FIRST, **arguments):
    return claim(host, sysfs.describe(host, address), **arguments)
