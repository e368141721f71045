"""One GPU behind KFD."""

from baregpu.autogen import kfd
from baregpu.core.errors import DeviceFault, OutOfMemory
from baregpu.core.units import GpuAddress, format_bytes
from baregpu.drivers.am.generation import GENERATIONS
from baregpu.drivers.am.kfd.channel import Doorbells, KfdChannel
from baregpu.drivers.am.kfd.events import Events
from baregpu.drivers.am.kfd.memory import KfdRegion, Memory
from baregpu.drivers.am.kfd.process import process_on
from baregpu.drivers.am.kfd.topology import Node
from baregpu.drivers.am.transport import PRIVATE_APERTURE, SHARED_APERTURE, Card, Channel, Transport
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.queue import QueueKind
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory


class KfdTransport(Transport):
    def __init__(self, host: Host, node: Node, mixed: bool = False) -> None:
        """`mixed` says that the machine has GPUs of other drivers, which must be able to pin our host memory."""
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
        self._mixed = mixed
        self.flushes_peers = not self.card.generation.cdna and node.properties.get("p2p_links_count", 0) > 0
        self._registers: KfdRegion | None = None
        self._flush_registers: dict[KfdTransport, GpuAddress] = {}
        self._process = process_on(host)
        self._memory = Memory(host, self._process, node.gpu_id, self._process.attach(host, node))
        self._events = Events(self._process, self._memory, node.gpu_id, host.clock)
        self._doorbells = Doorbells(self._process)

    def allocate(self, size: int, host: bool) -> Region:
        # Unlike GTT, user pages have no limit but the machine's, at which Linux starts killing processes.
        if host and self._mixed and size > (available_memory(self._host) or size):
            raise OutOfMemory(f"no {format_bytes(size)} of host memory left")
        return self._memory.allocate(size, host, user_pages=self._mixed)

    def map_host(self, region: Region) -> Window:
        if isinstance(region, KfdRegion) and region.process is self._process:
            return self._memory.share(region)
        assert region.cpu_address is not None
        return self._memory.pin(region.cpu_address, region.size)

    def reaches(self, peer: object) -> bool:
        return isinstance(peer, KfdTransport) and self._node.link_to(peer._node) is not None

    def map_peer(self, peer: object, region: Region) -> Window:
        assert isinstance(peer, KfdTransport) and isinstance(region, KfdRegion)
        through_bar = self._node.link_to(peer._node) != kfd.HSA_IOLINK_TYPE_XGMI
        register = self._flush_register_of(peer) if through_bar else None
        return self._memory.share(region)._replace(flush_register=register)

    def _flush_register_of(self, peer: "KfdTransport") -> GpuAddress:
        with self._process.lock:
            if peer not in self._flush_registers:
                peer._registers = peer._registers or peer._memory.allocate_registers()
                page = self._memory.share(peer._registers).address
                self._flush_registers[peer] = GpuAddress(page + kfd.KFD_MMIO_REMAP_HDP_MEM_FLUSH_CNTL)
            return self._flush_registers[peer]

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
