"""An NVIDIA GPU as an HCQ device, over any transport."""

import functools
import hashlib
import weakref

from baregpu.drivers.nv.copy_kernel import load_copy_kernel
from baregpu.drivers.nv.cubin import Cubin
from baregpu.drivers.nv.kernel import NvKernel
from baregpu.drivers.nv.methods import TIMESTAMP_OFFSET
from baregpu.drivers.nv.program import Program
from baregpu.drivers.nv.queue import NvQueue
from baregpu.drivers.nv.transport import Channel, Transport
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.sensors import Sensors
from baregpu.hcq.transport import TransportDevice
from baregpu.host.interface import Host


class NvDevice(TransportDevice[Channel]):
    transport: Transport
    ticks_per_second = 1e9
    timestamp_offset = TIMESTAMP_OFFSET

    def __init__(self, host: Host, name: str, transport: Transport) -> None:
        super().__init__(host, name, transport.card.generation.chip)
        self.transport = transport
        self.card = transport.card
        # Kernels of one image share its code and its variables.
        self._programs: weakref.WeakValueDictionary[bytes, Program] = weakref.WeakValueDictionary()

    @functools.cached_property
    def copy_kernel(self) -> Kernel | None:
        return load_copy_kernel(self)

    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        channel = self.open_channel(kind, ring_bytes)
        return NvQueue(self, kind, channel)

    def load_kernel(self, image: bytes, name: str) -> Kernel:
        digest = hashlib.sha256(image).digest()
        program = self._programs.get(digest)
        cubin = program.cubin if program else Cubin(image, self.chip)
        info = cubin.kernel(name)
        program = program or self._programs.setdefault(digest, Program(self, cubin))
        return NvKernel(self, self.card, program, info)

    def drop_caches(self) -> None:
        for queue in self.queues:
            assert isinstance(queue, NvQueue)
            queue.drop_local_memory()
        super().drop_caches()

    def sensors(self) -> Sensors:
        # NVIDIA has not published the calls that read clocks, temperature and power.
        total = self.transport.vram_bytes()
        return Sensors(memory_used_bytes=total - self.free_bytes(host=False), memory_total_bytes=total)

    def report(self) -> list[str]:
        return [] if self._forked else self.transport.report()
