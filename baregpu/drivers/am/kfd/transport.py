"""One GPU behind KFD."""

from baregpu.core.errors import DeviceFault
from baregpu.drivers.am.generation import GENERATIONS
from baregpu.drivers.am.kfd.channel import Doorbells, KfdChannel
from baregpu.drivers.am.kfd.events import Events
from baregpu.drivers.am.kfd.memory import KfdRegion, Memory
from baregpu.drivers.am.kfd.process import process_on
from baregpu.drivers.am.kfd.topology import Node
from baregpu.drivers.am.transport import PRIVATE_APERTURE, SHARED_APERTURE, Card, Channel, Transport
from baregpu.hcq.allocator import Region
from baregpu.hcq.queue import QueueKind
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory


class KfdTransport(Transport):
    def __init__(self, host: Host, node: Node) -> None:
        self.card = Card(
            GENERATIONS[node.chip],
            node.compute_units,
            node.shader_engines,
            scratch_waves_per_cu=node.properties["max_slots_scratch_cu"],
            shared_aperture=SHARED_APERTURE,
            private_aperture=PRIVATE_APERTURE,
            has_trap_handler=True,  # KFD installs the one that saves waves
            xccs=node.xccs,
        )
        self._host = host
        self._node = node
        self._process = process_on(host)
        self._memory = Memory(host, self._process, node.gpu_id, self._process.attach(host, node))
        self._events = Events(self._process, self._memory, node.gpu_id, host.clock)
        self._doorbells = Doorbells(self._process)

    def allocate(self, size: int, host: bool) -> Region:
        return self._memory.allocate(size, host)

    def free(self, region: Region) -> None:
        assert isinstance(region, KfdRegion)
        self._memory.free(region)

    def free_bytes(self, host: bool) -> int:
        return (available_memory(self._host) or 0) if host else self._memory.free_vram()

    def open_channel(self, kind: QueueKind, ring_bytes: int) -> Channel:
        return KfdChannel(
            self._process, self._memory, self._events, self._doorbells, self._node, self.card, kind, ring_bytes
        )

    def poll_fault(self) -> DeviceFault | None:
        return self._events.poll_fault()
