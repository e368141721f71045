"""One card over bare PCIe."""

import contextlib
import threading

from baregpu.autogen import nv_regs as regs
from baregpu.autogen import nv_rm
from baregpu.core.errors import DeviceFault, DeviceUnavailable
from baregpu.drivers.nv.pci.channel import PciChannel, Services
from baregpu.drivers.nv.pci.fifo import Fifo
from baregpu.drivers.nv.pci.gpu import Gpu
from baregpu.drivers.nv.pci.models import REGISTER_BAR
from baregpu.drivers.nv.pci.queries import FirmwareGpu
from baregpu.drivers.nv.pci.report import report
from baregpu.drivers.nv.pci.sensors import SensorPage
from baregpu.drivers.nv.rm.groups import GRAPHICS
from baregpu.drivers.nv.transport import Channel, Transport
from baregpu.hcq.bare_memory import BareMemoryTransport
from baregpu.hcq.queue import QueueKind
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo

USERMODE = regs.VIRTUAL_FUNCTION_DOORBELL.offset - nv_rm.NVC361_NOTIFY_CHANNEL_PENDING
LISTEN_SECONDS = 0.5


class PciTransport(BareMemoryTransport[Channel], Transport):
    def __init__(self, host: Host, info: PciInfo) -> None:
        self._channels: list[PciChannel] = []
        self.gpu = gpu = Gpu(host, info)
        gpu.start()
        self.memory = gpu.memory
        with gpu.stage("make RM's objects"):
            self._objects = FirmwareGpu(gpu.rpc, gpu.static_info)
        with gpu.stage("make the golden context"):
            fifo = Fifo(self._objects, gpu.memory)
            usermode = gpu.function.map_registers(REGISTER_BAR, USERMODE, nv_rm.NVC361_NV_USERMODE__SIZE)
        self.card = self._objects.card
        self._services = Services(fifo, gpu.rpc, host.clock, usermode, gpu.abandon)
        self.sensors = SensorPage(self._objects, gpu.function, host.clock)
        self._closing = threading.Event()
        threading.Thread(target=self._listen, name=f"GSP of {info.address}", daemon=True).start()

    def vram_bytes(self) -> int:
        return self.gpu.memory.total_bytes

    def open_channel(self, kind: QueueKind, ring_bytes: int) -> Channel:
        if not self._channels:  # Not in the boot, so that `baregpu smi` shows the clocks of a card at rest.
            self._objects.raise_clocks()
        channel = PciChannel(self._services, GRAPHICS if kind == "compute" else self._objects.copy_engine, ring_bytes)
        self._channels.append(channel)
        return channel

    def poll_fault(self) -> DeviceFault | None:
        rpc = self.gpu.rpc
        rpc.watch()
        return next(filter(None, (channel.fault() for channel in self._channels)), None) if rpc.events.errors else None

    def report(self) -> list[str]:
        channels = [] if self._closing.is_set() else [channel.describe() for channel in self._channels]
        return [*report(self.gpu), "channels:", *(f"  {line}" for line in channels)]

    def close(self) -> None:
        """Abandon queued work, unload the firmware and let others have the card."""
        self._closing.set()
        self.gpu.close(self._stop_channels)

    def _stop_channels(self) -> None:
        for channel in self._channels:
            channel.stop()
        self._services.fifo.close()

    def _listen(self) -> None:
        """The firmware also speaks while the program does not use the card, and must find room in its queue."""
        with contextlib.suppress(DeviceUnavailable):  # every later call raises it again
            while not self._closing.wait(LISTEN_SECONDS):
                self.gpu.rpc.poll()
