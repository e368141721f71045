"""tinygrad's PCI access and firmware loading, on a mock machine. Its driver above them is untouched."""

import functools
import struct

from tinygrad.runtime.support import system
from tinygrad.runtime.support.am import amdev
from tinygrad.runtime.support.hcq import MMIOInterface
from tinygrad.runtime.support.nv import ip as nv_ip

from baregpu.host import firmware
from baregpu.host.pci import sysfs
from baregpu.host.pci.claim import claim

VRAM_BARS = {"AM": 0, "NV": 1}


class RegisterWindow:
    """The mock sees no plain loads and stores, so each becomes a call."""

    def __init__(self, read, write, nbytes, fmt, start=0):
        self.read, self.write, self.nbytes, self.fmt, self.start = read, write, nbytes, fmt, start
        self.width = struct.calcsize(fmt)

    def __len__(self):
        return self.nbytes // self.width

    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self.read(self.start + index * self.width)

    def __setitem__(self, index, value):
        self.write(self.start + index * self.width, value)

    def view(self, offset, size, fmt):
        assert fmt == self.fmt
        return RegisterWindow(self.read, self.write, size, fmt, self.start + offset)


class MockPciDevice:
    """In place of tinygrad's PCIDevice."""

    irq_poller = None  # as without VFIO, its default

    def __init__(self, host, prefix, address):
        self.pcibus, self.vram_bar = address, VRAM_BARS[prefix]
        self.function = claim(host, sysfs.describe(host, address))
        self.function.set_bus_master(True)  # tinygrad leaves it on when it ends, and its warm start counts on that

    def read_config(self, offset, size):
        return self.function.config.read(offset, size)

    def write_config_flush(self, offset, value, size):
        self.function.config.write(offset, size, value)
        self.read_config(offset, size)

    def bar_info(self, bar):
        return self.function.info.bars[bar][:2]

    def resize_bar(self, bar):
        self.function.resize_bar(bar)

    def reset(self):
        self.function.host.write_text(f"{self.function.info.folder}/reset", "1")

    def map_bar(self, bar, off=0, size=None, fmt="B"):
        if bar == self.vram_bar:
            mapping = self.function.map_memory(bar, off, size)
            return MMIOInterface(mapping.address, mapping.size, fmt)
        registers = self.function.map_registers(bar, off, size)
        write = {"I": registers.write32, "Q": registers.write64}[fmt]
        return RegisterWindow(registers.read32, write, self.bar_info(bar)[1], fmt)

    def alloc_sysmem(self, size, vaddr=0, contiguous=False):
        memory = self.function.allocate_dma(size)
        assert not contiguous or len(memory.runs) == 1
        return MMIOInterface(memory.mapping.address, size), list(memory.pages())


def connect(host):
    def list_devices(vendor, devices, base_class=None):
        return [
            (functools.partial(MockPciDevice, host), info.address)
            for info in sysfs.scan(host, vendor)
            if any(info.device & mask in known for mask, known in devices)
        ]

    system.System.list_devices = list_devices
    amdev.fetch_fw = nv_ip.fetch_fw = lambda folder, name, _sha256: firmware.load(host, f"{folder}/{name}").data
