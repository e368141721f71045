"""A driver for QEMU's teaching device (docs/specs/edu.txt), on the real host layer. It runs only in the guest."""

from baregpu.host.linux import LinuxHost
from baregpu.host.pci import sysfs
from baregpu.host.pci.claim import claim

HOST = LinuxHost()

IDENTITY, INVERTER, RAISE_INTERRUPT, ACKNOWLEDGE = 0x00, 0x04, 0x60, 0x64
DMA_SOURCE, DMA_DESTINATION, DMA_COUNT, DMA_COMMAND = 0x80, 0x88, 0x90, 0x98
START, TO_HOST = 1, 2
BUFFER = 0x40000


class Edu:
    def __init__(self, address):
        self.function = claim(HOST, sysfs.describe(HOST, address))
        self.registers = self.function.map_registers(0)
        # It has no reset, and takes no orders while a dead owner's transfer is pending.
        self.finish()
        self.function.set_bus_master(True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.function.release()

    def start(self, source, destination, size):
        """The device acts a tenth of a second later."""
        for register, value in ((DMA_SOURCE, source), (DMA_DESTINATION, destination), (DMA_COUNT, size)):
            self.registers.write64(register, value)
        self.registers.write32(DMA_COMMAND, START | (TO_HOST if source == BUFFER else 0))

    def copy(self, source, destination, size):
        for ends in ((source, BUFFER), (BUFFER, destination)):
            self.start(*ends, size)
            self.finish()

    def finish(self):
        HOST.clock.wait_until(lambda: not self.registers.read32(DMA_COMMAND) & START, seconds=10, what="the DMA")

    def interrupt(self):
        self.registers.write32(RAISE_INTERRUPT, 1)
        self.registers.write32(ACKNOWLEDGE, 1)
